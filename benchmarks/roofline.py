"""How long the roofs take to measure, and how near a large product and a large copy come to them."""

import torch
from timing import seconds, show
from torch import nn

import graphprof
from graphprof.core.roofline import Roofs
from graphprof.meters.explain import roofs


class Products(nn.Module):
    def forward(self, x):
        return [x.to(dtype) @ x.to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]


def _fastest(work):
    return min(seconds(work) for _ in range(5))


def against_real_ops():
    paths = graphprof.summary(Products(), torch.ones(8, 8))._recording.paths
    roofs._peak_macs.cache_clear()
    roofs._bandwidth.cache_clear()
    times = [seconds(lambda: roofs.roofs_for(paths)) for _ in range(2)]
    print(f"Measuring the roofs of three dtypes took {times[0]:.2f} s, and {1e3 * times[1]:.2f} ms the second time.\n")

    found, rows = Roofs(roofs.roofs_for(paths)), []
    for dtype, size in (("float32", 1536), ("bfloat16", 512), ("float16", 512)):
        x, roof = torch.randn(size, size).to(getattr(torch, dtype)), found.of("cpu", dtype).macs_per_s
        rate = size**3 / _fastest(lambda x=x: nn.functional.linear(x, x))
        rows.append([f"{dtype} product of size {size}", f"{2 * roof / 1e9:.1f} GFLOP/s", f"{rate / roof:.0%}"])
    source, target = (torch.ones(8192, 8192) for _ in range(2))
    roof = found.of("cpu", "float32").bytes_per_s
    for name, moved, work in (
        ("copy of 268 MB", 2 * source.nbytes, lambda: target.copy_(source)),
        ("268 MB matrix times a vector", source.nbytes, lambda: source @ target[0]),
    ):
        rows.append([name, f"{roof / 1e9:.1f} GB/s", f"{moved / _fastest(work) / roof:.0%}"])
    show(rows, ["Op", "Roof", "Reached"])
