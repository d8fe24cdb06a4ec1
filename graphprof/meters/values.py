"""Statistics of outputs, within a budget of scanned elements."""

from __future__ import annotations

from typing import Any

import torch

from graphprof.core.merge import add_values
from graphprof.core.recording import Values
from graphprof.meters.memory import has_storage

_CHUNK = 1 << 20  # The scan works in float64, so it takes a little at a time.


def _state(tensor: torch.Tensor) -> str:
    if tensor.is_meta:
        return "meta device"
    if not has_storage(tensor) or tensor.is_complex() or tensor.is_nested or tensor.layout is not torch.strided:
        return "unsupported"
    return "ok" if tensor.numel() else "empty"


def _scan(chunk: torch.Tensor) -> Values:
    chunk = chunk.cpu().double()
    finite = chunk[chunk.isfinite()]
    counts = chunk.numel(), int((chunk == 0).sum()), int(chunk.isnan().sum()), int(chunk.isinf().sum())
    figures = torch.stack([finite.mean(), finite.var(correction=0), *finite.aminmax()]) if len(finite) else None
    if figures is None or not figures.isfinite().all():
        return Values("not finite", *counts)
    return Values("ok", *counts, *figures.tolist())


class Scanner:
    def __init__(self, budget: int) -> None:
        self._left = budget

    def __call__(self, arrays: list[Any]) -> Values | None:
        parts = []
        for array in arrays:
            if not isinstance(array, torch.Tensor) and array.dtype.kind not in "biuf":
                parts.append(Values("unsupported"))
                continue
            tensor = array.detach() if isinstance(array, torch.Tensor) else torch.from_numpy(array.astype(float))
            if (state := _state(tensor)) != "ok" or tensor.numel() > self._left:
                parts.append(Values("over budget" if state == "ok" else state))
                continue
            self._left -= tensor.numel()
            parts += map(_scan, (tensor.dequantize() if tensor.is_quantized else tensor).flatten().split(_CHUNK))
        return add_values(parts) or Values("no tensor")
