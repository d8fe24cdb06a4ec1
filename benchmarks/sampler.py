"""The `python` view against a stopwatch around each function, and what sampling costs a Python loop."""

import copy
import hashlib
import json
import statistics
import time
from collections import Counter

import torch
from tabulate import tabulate

import graphprof

NESTED, TEXT = [[(number, [str(number)]) for number in range(30)] for _ in range(10)], json.dumps([0.5] * 15_000)
DATA, MATRIX = bytes(1_500_000), torch.ones(300, 300)
RUNS = 150


def loop():
    for _ in range(100_000):
        pass


def digest():
    hashlib.md5(DATA).digest()


def nap():
    time.sleep(0.002)


# Python, a recursion, C with the GIL, C without it, a wait, and an op, which must get no row.
WORK = {
    "loop": loop,
    "deepcopy": lambda: copy.deepcopy(NESTED),
    "loads": lambda: json.loads(TEXT),
    "digest": digest,
    "nap": nap,
    "product": lambda: MATRIX @ MATRIX,
}


class Mixture:
    def __init__(self):
        self.seconds = Counter()

    def predict(self):
        for name, work in WORK.items():
            began = time.perf_counter()
            work()
            self.seconds[name] += time.perf_counter() - began


class Loop:
    def predict(self):
        began = time.perf_counter()
        for _ in range(30):
            loop()
        return time.perf_counter() - began


def against_a_stopwatch():
    model = Mixture()
    with graphprof.Profiler(model) as profiler:
        for _ in range(RUNS):
            model.predict()
        stopwatch = model.seconds.copy()
        with profiler.explaining():
            for _ in range(RUNS):
                model.predict()
    table, sampled = profiler.report().table("python", max_rows=None).to_dict(), Counter()
    for name, share in zip(table["name"], table["net_pct"], strict=True):
        sampled[name] += share
    rows = [(name, 100 * seconds / stopwatch.total(), sampled[name]) for name, seconds in stopwatch.items()]
    print(tabulate(rows, ["function", "stopwatch %", "python view %"], floatfmt=".1f"))

    model, ratios = Loop(), []
    with graphprof.Profiler(model) as profiler:
        for _ in range(15):
            plain = model.predict()
            with profiler.explaining():
                ratios.append(model.predict() / plain)
    print(f"\nA Python loop takes {statistics.median(ratios):.2f} times as long while it is explained.")
