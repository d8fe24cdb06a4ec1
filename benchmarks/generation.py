"""A generation's phases against a stopwatch in a streamer, without graphprof. The weights are random."""

import statistics
import time

import torch
import transformers
from tabulate import tabulate

import graphprof

PROMPT_TOKENS, NEW_TOKENS, ROUNDS, RUNS = 64, 8, 3, 3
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
    return [statistics.mean(phase) for phase in zip(*runs, strict=True)]


def by_profile(model, arguments):
    totals = graphprof.profile(model, kwargs=arguments, method="generate", warmup=0, repeats=RUNS).totals
    return [totals[phase] for phase in PHASES]


def by_profiler(model, arguments):
    with graphprof.Profiler(model) as profiler:
        for _ in range(RUNS):
            model.generate(**arguments)
    return [profiler.report().totals[phase] for phase in PHASES]


def against_a_stopwatch(names=tuple(MODELS)):
    prompt = torch.arange(3, 3 + PROMPT_TOKENS)[None]
    arguments = {"input_ids": prompt, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    rows = []
    for name in names:
        model = MODELS[name]().eval()
        model.generate(**arguments)
        # The three take turns, so that a change in the machine's speed meets them all.
        rounds = [[way(model, arguments) for way in (by_profile, by_stopwatch, by_profiler)] for _ in range(ROUNDS)]
        for at, phase in enumerate(PHASES):
            ratios = [statistics.median(ways[way][at] / ways[1][at] for ways in rounds) for way in (0, 2)]
            rows.append([name, phase, 1000 * statistics.median(ways[1][at] for ways in rounds), *ratios])
    headers = ["Model", "Phase", "Stopwatch (ms)", "profile / stopwatch", "Profiler / stopwatch"]
    print(tabulate(rows, headers, "github", floatfmt=("", "", ".1f", ".3f", ".3f")))
