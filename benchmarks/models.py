"""Real models: the slowdown of timing them, and how long a summary takes."""

import contextlib
import functools

import torch
import torchvision
import transformers
from floors import raw_facts
from timing import added, in_a_new_process, seconds, show

import graphprof


def narrow_gpt2():
    config = transformers.GPT2Config(
        n_layer=24, n_embd=128, n_head=4, vocab_size=1000, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval(), torch.randint(1000, (1, 32))


def vision(name):
    return lambda: (torchvision.models.get_model(name).eval(), torch.randn(1, 3, 224, 224))


MODELS = {"mobilenet_v3_small": vision("mobilenet_v3_small"), "narrow GPT-2": narrow_gpt2}


def while_attached(attach, model, x, runs):
    with attach():
        model(x)
        return seconds(lambda: [model(x) for _ in range(runs)])


class Captioner:
    """A pipeline of two stages."""

    def __init__(self):
        (self.eyes, self.image), (self.writer, self.tokens) = (make() for make in MODELS.values())

    def __call__(self, x):
        return self.eyes(self.image), self.writer(self.tokens)


@torch.no_grad()
def slowdown():
    rows = []
    for name, make in {**MODELS, "a pipeline of both": lambda: (Captioner(), None)}.items():
        model, x = make()
        contenders = {"plain": contextlib.nullcontext}
        contenders.update({n: functools.partial(graphprof.Profiler, model, layers=n) for n in (0, 2, None)})
        base, extras = added(contenders, 100, functools.partial(while_attached, model=model, x=x, runs=10))
        rows.append((name, f"{base * 100:.1f}", *(f"{extra / base:.1%}" for extra in extras.values())))
    show(rows, ["slowdown", "plain ms", "layers=0", "layers=2", "every layer"])


def with_flop_counter(model, x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_table()


def with_torchinfo(model, x):
    import torchinfo

    return str(torchinfo.summary(model, input_data=x, verbose=0))


@torch.no_grad()
def torchlens_seconds(name):
    import torchlens

    torch.set_num_threads(1)
    model, x = MODELS[name]()
    plain = min(seconds(lambda: model(x)) for _ in range(5))
    return min(seconds(lambda: str(torchlens.summary(model, x))) for _ in range(2)) - plain


@torch.no_grad()
def summary():
    rows = []
    untuned = {name: vision(name) for name in ("efficientnet_b0", "densenet121")}
    untuned["3 linear layers"] = lambda: (
        torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))),
        torch.ones(1, 8),
    )
    for name, make in {**MODELS, **untuned}.items():
        model, x = make()
        contenders = {
            "plain": functools.partial(model, x),
            "graphprof": lambda model=model, x=x: str(graphprof.summary(model, x)),
            "floor": functools.partial(raw_facts, model, x),
            "FlopCounterMode": functools.partial(with_flop_counter, model, x),
            "torchinfo": functools.partial(with_torchinfo, model, x),
        }
        ours, floor, *peers = added(contenders, 61)[1].values()
        # torchlens leaves torch's functions wrapped, so it gets a process of its own.
        lens = name in MODELS and in_a_new_process(f"import models; print(models.torchlens_seconds({name!r}))")
        times = [f"{time * 1e3:,.1f}" if time else "-" for time in (ours, floor, *peers, lens)]
        rows.append((name, *times, f"{min(peers) / ours:.2f}"))
    show(
        rows,
        [
            "ms over one forward",
            "graphprof",
            "floor: raw facts",
            "FlopCounterMode",
            "torchinfo",
            "torchlens",
            "best peer over graphprof",
        ],
    )
