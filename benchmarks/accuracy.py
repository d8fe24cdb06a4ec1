"""Check graphprof's MACs against the figures that torchvision publishes, and against other counters.

Nothing is downloaded.
"""

from __future__ import annotations

import contextlib
import copy
import io
from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate
from torchvision import models

import graphprof

FRAMES = 16  # The clip length at which torchvision's video figures hold.
WELL_KNOWN = ("alexnet", "resnet50", "mobilenet_v2", "convnext_tiny", "swin_t", "vit_b_16")


def graphprof_macs(model: torch.nn.Module, x: torch.Tensor) -> int:
    totals = graphprof.summary(model, x).totals
    if totals.unknown_ops:
        raise RuntimeError(f"no rule for {totals.unknown_ops}")
    return totals.macs


def flop_counter_macs(model: torch.nn.Module, x: torch.Tensor) -> int:
    from torch.utils.flop_counter import FlopCounterMode

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() // 2


def torchinfo_macs(model: torch.nn.Module, x: torch.Tensor) -> int:
    import torchinfo

    return torchinfo.summary(model, input_data=x, verbose=0).total_mult_adds


def torchlens_macs(model: torch.nn.Module, x: torch.Tensor) -> int:
    import torchlens

    with torch.no_grad():
        return int(torchlens.trace(model, x).total_macs_forward)


def torchmeter_macs(model: torch.nn.Module, x: torch.Tensor) -> int:
    from torchmeter import Meter

    meter = Meter(model, device="cpu")
    meter(x)
    return int(meter.cal.Macs.val)


# torchlens comes last, since it leaves torch's functions wrapped.
PEERS = {
    "FlopCounterMode": flop_counter_macs,
    "torchinfo": torchinfo_macs,
    "torchmeter": torchmeter_macs,
    "torchlens": torchlens_macs,
}


def build(name: str, size: list[int]) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model and an input for it, on the meta device."""
    options: dict[str, Any] = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    if name.startswith("vit"):
        options["image_size"] = size[-1]
    # RegNet works out its widths with tensors, whose values it needs.
    with torch.device("cpu" if name.startswith("regnet") else "meta"):
        model = models.get_model(name, **options)
    return model.to("meta").eval(), torch.empty(1, 3, *size, device="meta")


def sweep() -> None:
    """Every set of weights, at the crop size of its own transforms."""
    rows, counted = [], {}
    for name in models.list_models(models) + models.list_models(models.video):
        frames = [FRAMES] if name in models.list_models(models.video) else []
        for weights in models.get_model_weights(name):
            size = [*frames, *[weights.transforms().crop_size[0]] * 2]
            shape = "x".join(map(str, size))
            if (name, shape) not in counted:
                counted[name, shape] = graphprof_macs(*build(name, size)) / 1e9
            rows.append((name, weights.name, shape, weights.meta["_ops"], counted[name, shape]))
    differing = [row for row in rows if row[3] != round(row[4], 3)]
    print(f"{len(rows) - len(differing)} of {len(rows)} published figures agree to three decimals", end=" ")
    print(f"({len({row[0] for row in rows})} torchvision models).")
    if differing:
        headers = ["GMACs", "weights", "input", "torchvision", "graphprof"]
        print("\n" + tabulate(differing, headers, "github", ".3f"))


def attempt(counter: Callable[..., int], model: torch.nn.Module) -> float | str:
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return counter(copy.deepcopy(model), torch.randn(1, 3, 224, 224)) / 1e9
    except Exception as error:
        return type(error).__name__


def compare_peers() -> None:
    built = [models.get_model(name).eval() for name in WELL_KNOWN]
    columns: dict[str, Any] = {
        "GMACs on CPU": WELL_KNOWN,
        "torchvision": [models.get_model_weights(name).DEFAULT.meta["_ops"] for name in WELL_KNOWN],
    }
    for title, counter in {"graphprof": graphprof_macs, **PEERS}.items():
        columns[title] = [attempt(counter, model) for model in built]
    print("\n" + tabulate(columns, "keys", "github", ".3f"))


def accuracy() -> None:
    sweep()
    compare_peers()
