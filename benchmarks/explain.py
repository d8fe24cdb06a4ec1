"""Op times beside torch.profiler's, and what each costs to get: `python benchmarks/explain.py`."""

import statistics
from collections import defaultdict
from functools import partial

import torch
from timing import added, show

import graphprof

ROUNDS, NEW_TOKENS, NOTABLE_PCT = 5, 20, 5


def distilgpt2():
    """With random weights, which take the same time."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model, prompt = GPT2LMHeadModel(GPT2Config(n_layer=6)).eval(), torch.arange(12)[None]
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return model, lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **lengths)


def vision(name):
    import torchvision

    model, image = torchvision.models.get_model(name).eval(), torch.ones(1, 3, 224, 224)
    return model, lambda: model(image)


def repeat(run, times):
    for _ in range(times):
        run()


def with_graphprof(model, run, fold=False):
    """From attaching to the text of the table."""
    with graphprof.Profiler(model) as profiler, profiler.explaining():
        run()
    table = profiler.report().table("ops", fold=fold, max_rows=None)
    str(table)
    return table


def with_torch(run, shapes=True):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=shapes) as trace:
        run()
    averages = trace.key_averages(group_by_input_shape=shapes)
    averages.table(sort_by="self_cpu_time_total")
    return averages


@torch.no_grad()
def against_torch_profiler():
    """An op's time includes what runs inside it, so it is held against torch.profiler's "CPU total"."""
    rows = []
    for name, runs in {"distilgpt2": 1, "resnet18": 5, "mobilenet_v2": 10}.items():
        model, once = distilgpt2() if name == "distilgpt2" else vision(name)
        run, ours, theirs = partial(repeat, once, runs), defaultdict(list), defaultdict(list)
        run()
        for _ in range(ROUNDS):
            table = with_graphprof(model, run, fold=True).to_dict()
            for op, seconds, pct in zip(table["name"], table["time_s"], table["time_pct"], strict=True):
                ours[op].append((seconds, pct))
            for event in with_torch(run, shapes=False):
                theirs[event.key.removeprefix("aten::")].append(event.cpu_time_total / 1e6 / runs)
        for op, times in ours.items():
            seconds, pct = map(statistics.median, zip(*times, strict=True))
            if pct > NOTABLE_PCT:
                peer = statistics.median(theirs[op])
                rows.append(
                    [name, op, f"{pct:.0f}%", f"{seconds * 1e3:.1f}", f"{peer * 1e3:.1f}", f"{seconds / peer:.2f}"]
                )
    show(rows, ["Model", "Op", "Of the time", "graphprof (ms)", "torch.profiler (ms)", "Ratio (0.9 to 1.1 wanted)"])


@torch.no_grad()
def cost_of_a_table():
    model, run = distilgpt2()
    contenders = {"plain": run, "ours": partial(with_graphprof, model, run), "theirs": partial(with_torch, run)}
    plain, extra = added(contenders, ROUNDS)
    row = [f"{seconds:.2f}" for seconds in (plain, extra["ours"], extra["theirs"], extra["ours"] / extra["theirs"])]
    show([row], ["distilgpt2's generate (s)", "graphprof adds", "torch.profiler adds", "Ratio (0.5 or less wanted)"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    against_torch_profiler()
    cost_of_a_table()
