"""What `profile` reports beside a stopwatch, and how long it takes to say so."""

import contextlib
import copy
import io
import statistics

import torch
import transformers
from models import MODELS
from timing import seconds, show
from torch import nn

import graphprof


def narrow_llama():
    config = transformers.LlamaConfig(
        hidden_size=128, intermediate_size=256, num_hidden_layers=12, num_attention_heads=4, vocab_size=1000
    )
    return transformers.LlamaForCausalLM(config).eval(), torch.randint(1000, (1, 16))


def tiny_layers():
    return nn.Sequential(nn.Sequential(*(nn.ReLU() for _ in range(300))), nn.Linear(16, 4000)), torch.ones(1, 16)


def stopwatch(model, x, runs, child=None):
    """The median of a plain loop. A child is timed where it runs, by a wrapper on it alone."""
    if child is None:
        return statistics.median(seconds(lambda: model(x)) for _ in range(runs))
    times, module = [], model.get_submodule(child)

    def forward(*args, original=module.forward, **kwargs):
        results = []
        times.append(seconds(lambda: results.append(original(*args, **kwargs))))
        return results[0]

    module.forward = forward
    for _ in range(runs):
        model(x)
    del module.forward
    return statistics.median(times)


@torch.no_grad()
def against_a_stopwatch():
    cases = {
        "mobilenet_v3_small": (MODELS["mobilenet_v3_small"], ["features", "classifier"], 20),
        "narrow Llama": (narrow_llama, ["model", "lm_head"], 20),
        "300 ReLUs and a linear layer": (tiny_layers, ["0"], 100),
    }
    rows = []
    for name, (make, children, runs) in cases.items():
        model, x = make()
        ratios = {child: [] for child in [None, *children]}
        for _ in range(41):
            before = {child: stopwatch(model, x, runs, child) for child in reversed(ratios)}
            report = graphprof.profile(model, x, repeats=runs)
            for child, own in ratios.items():
                reported = report.graph.nodes[child]["p50_s"] if child else report.totals.p50_s
                own.append(2 * reported / (before[child] + stopwatch(model, x, runs, child)))
        for child, own in ratios.items():
            true = f"{before[child] * 1e3:.3f}"
            rows.append((f"its `{child}`" if child else name, true, f"{statistics.median(own) - 1:+.1%}"))
    show(rows, ["median latency", "stopwatch ms", "profile() is off by"])


def against_torchmeter():
    from torchmeter import Meter

    model, x = MODELS["mobilenet_v3_small"]()

    def with_torchmeter():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            meter = Meter(copy.deepcopy(model), device="cpu")
            meter(x)
            meter.ittp_warmup, meter.ittp_benchmark_time = 50, 100
            return meter.ittp

    works = [lambda: str(graphprof.profile(model, x, warmup=50, repeats=100)), with_torchmeter]
    works.append(torch.no_grad()(lambda: [model(x) for _ in range(150)]))
    ours, theirs, floor = map(
        statistics.median, zip(*([seconds(work) for work in works] for _ in range(5)), strict=True)
    )
    row = [f"{value:.2f}" for value in (ours, theirs, floor, theirs / ours)]
    show([row], ["graphprof s", "torchmeter s", "150 plain forwards s", "torchmeter over graphprof"])
