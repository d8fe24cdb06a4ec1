"""Timing contenders in turns, so that a drift of the machine touches all alike."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from tabulate import tabulate


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def added(contenders, rounds, measure=seconds):
    """The median time of each contender over the first's, which runs just before it, and the first's own."""
    (_, plain), *others = contenders.items()
    bases, extras = [], {name: [] for name, _ in others}
    for _ in range(rounds + 1):
        for name, work in others:
            bases.append(measure(plain))
            extras[name].append(measure(work) - bases[-1])
    return statistics.median(bases), {name: statistics.median(times[1:]) for name, times in extras.items()}


def in_a_new_process(code):
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, check=True)
    return float(done.stdout.split()[-1])


def show(rows, headers):
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n", flush=True)
