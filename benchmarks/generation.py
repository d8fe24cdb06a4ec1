"""A generation's phases against a stopwatch in a streamer. The models' weights are random."""

import time

import numpy as np
import torch
import transformers
from tabulate import tabulate

import graphprof

PROMPT_TOKENS, NEW_TOKENS, ROUNDS, RUNS = 64, 8, 5, 5
PHASES = "first_token_s", "prefill_s", "decode_s"
MODELS = {
    "distilgpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, pad_token_id=0)),
    "t5-small": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0)),
}


class Stopwatch:
    """A streamer. It is given the prompt, and then each new token."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        start, _, first, *_, last = self.times
        self.phases = first - start, first - start, last - first


def by_stopwatch(model, arguments):
    runs = []
    for _ in range(RUNS):
        model.generate(**arguments, streamer=(stopwatch := Stopwatch()))
        runs.append(stopwatch.phases)
    return np.mean(runs, axis=0)


def phases_of(report):
    return np.array([report.totals[phase] for phase in PHASES])


def one_round(model, arguments):
    """`profile` claims the times without graphprof. A live profiler claims those of the runs that it records."""
    before = by_stopwatch(model, arguments)
    profiled = phases_of(graphprof.profile(model, kwargs=arguments, method="generate", warmup=1, repeats=RUNS))
    alone = (before + by_stopwatch(model, arguments)) / 2
    with graphprof.Profiler(model) as profiler:
        attached = by_stopwatch(model, arguments)
    return 1000 * alone, profiled / alone, phases_of(profiler.report()) / attached


def against_a_stopwatch(names=tuple(MODELS)):
    prompt = torch.arange(3, 3 + PROMPT_TOKENS)[None]
    arguments = {"input_ids": prompt, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    rows = []
    for name in names:
        model = MODELS[name]().eval()
        model.generate(**arguments)
        medians = np.median([one_round(model, arguments) for _ in range(ROUNDS)], axis=0)
        rows += [[name, phase, *figures] for phase, figures in zip(PHASES, medians.T, strict=True)]
    headers = ["Model", "Phase", "Stopwatch (ms)", "profile / stopwatch", "Profiler / stopwatch"]
    print(tabulate(rows, headers, "github", floatfmt=("", "", ".1f", ".3f", ".3f")))
