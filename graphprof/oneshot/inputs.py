"""Copies of the inputs of a one-call run."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from graphprof.tracing.objects import state_of

Arguments = tuple[tuple[object, ...], dict[str, object]]
_MAX_NESTING = 64


class Copier:
    """Gives each run inputs of its own, on the model's device, since a model may change what it is given."""

    def __init__(self, device: torch.device | None, models: Sequence[object], unmoved: Sequence[object]) -> None:
        self._device, self._unmoved = device, set(map(id, unmoved))
        self._kept = {id(model): model for model in models}
        self._items: dict[int, list[object]] = {}

    def __call__(self, arguments: Arguments) -> Arguments:
        return self._copy(arguments, dict(self._kept), 0)

    def _copy(self, value: Any, memo: dict[int, Any], depth: int) -> Any:
        if type(value) in (int, float, str, bool, type(None)):
            return value
        if depth > _MAX_NESTING:
            raise ValueError(f"the input contains itself, or is nested more than {_MAX_NESTING} deep")
        # One object given twice stays one object: attention takes its fast path only if `query is key`.
        if id(value) not in memo:
            memo[id(value)] = self._make(value, memo, depth + 1)
        return memo[id(value)]

    def _make(self, value: Any, memo: dict[int, Any], depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            device = None if id(value) in self._unmoved else self._device
            twin: Any = value.detach().to(device or value.device, copy=True)
            return twin.requires_grad_() if value.requires_grad else twin
        if isinstance(value, nn.utils.rnn.PackedSequence):  # Its batch sizes must stay on the CPU.
            sizes = value.batch_sizes
            return type(value)(*(part if part is sizes else self._copy(part, memo, depth) for part in value))
        if isinstance(value, np.ndarray):
            return value.copy("K")
        if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return getattr(value, "_make", type(value))([self._copy(item, memo, depth) for item in value])
        if isinstance(value, dict):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = self._copy(item, memo, depth)
            return twin
        if isinstance(value, Iterator) and not hasattr(value, "read"):  # Every run must get all the items.
            if id(value) not in self._items:
                self._items[id(value)] = list(value)
            return iter([self._copy(item, memo, depth) for item in self._items[id(value)]])
        if callable(value) or type(value) is object:
            return value
        for item in state_of(value).values():  # Records and batch encodings: their tensors move too.
            if isinstance(item, torch.Tensor | dict | list | tuple):
                self._copy(item, memo, depth)
        with suppress(TypeError, RuntimeError, copy.Error):  # A lock or a connection goes as it is.
            return copy.deepcopy(value, memo)
        return value
