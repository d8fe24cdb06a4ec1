"""Copies of the inputs of a one-call run."""

from __future__ import annotations

import copy
import io
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from graphprof.oneshot.resources import LOCKS, is_resource
from graphprof.tracing.objects import SCALARS, state_of

Arguments = tuple[tuple[object, ...], dict[str, object]]
_MAX_NESTING = 64
_MOST_ITEMS, _MOST_PARTS = 100_000, 100_000
_CODE = (nn.Module, type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, partial)


def arguments_of(args: object, kwargs: Mapping[str, object] | None) -> Arguments:
    # A named tuple, such as a PackedSequence, is a value of its own.
    return args if type(args) is tuple else (args,), dict(kwargs or {})


def items_of(inputs: object, most: int | None) -> list[object]:
    """The first `most` of the items given as `inputs=`, or all."""
    if isinstance(inputs, str | bytes | Mapping | torch.Tensor | np.ndarray) or not _is_iterable(inputs):
        kind = type(inputs).__name__
        raise TypeError(f"inputs must be a list or another iterable of inputs, not a {kind}: pass one input as args")
    items = list(islice(cast(Iterable[object], inputs), most or _MOST_ITEMS + 1))
    if not items:
        raise ValueError("inputs is empty")
    if most is None and len(items) > _MOST_ITEMS:
        raise ValueError(f"inputs has more than {_MOST_ITEMS:,} items: say how many to use with repeats=")
    return items


def _is_iterable(thing: object) -> bool:
    """Without asking for an iterator, which would start a data loader's workers."""
    return hasattr(type(thing), "__iter__") or hasattr(type(thing), "__getitem__")


def _held_by(value: object, memo: dict[int, Any]) -> list[object] | None:
    """The arrays and packed sequences in an object, or None if it holds a queue, a file or the like.

    Its modules, locks and loggers are put in `memo`, so that no copy is made of them.
    """
    arrays: list[object] = []
    reached, seen = [value], {id(value)}
    for thing in islice(reached, _MOST_PARTS):
        if isinstance(thing, torch.Tensor | np.ndarray | nn.utils.rnn.PackedSequence):
            arrays.append(thing)
        elif isinstance(thing, (nn.Module, *LOCKS, logging.Logger)):
            memo[id(thing)] = thing
        elif is_resource(type(thing)) and not isinstance(thing, io.BytesIO | io.StringIO):
            return None
        elif id(thing) not in memo and not isinstance(thing, _CODE):
            items = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, list | tuple) else ()
            for item in (*items, *state_of(thing).values()):
                if type(item) not in SCALARS and id(item) not in seen:
                    seen.add(id(item))
                    reached.append(item)
    return arrays


class Copier:
    """Gives each run inputs of its own, on the model's device, since a model may change what it is given.

    replayed: where the items of each iterator among the inputs are kept, by its id.
    """

    def __init__(
        self,
        device: torch.device | None,
        models: Sequence[object],
        unmoved: Sequence[object],
        replayed: dict[int, list[object]],
    ) -> None:
        self._device, self._unmoved = device, set(map(id, unmoved))
        self._kept = {id(model): model for model in models}
        self._items = replayed
        self._files: dict[io.IOBase, int] = {}  # With the position that each was given at.

    def __call__(self, arguments: Arguments) -> Arguments:
        self.rewind()
        return self._copy(arguments, dict(self._kept), 0)

    def rewind(self) -> None:
        """An open file has no copy, so every run reads it from the same place."""
        for file, position in self._files.items():
            if not file.closed:
                file.seek(position)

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
            twin: Any = value.detach()
            twin = twin.clone() if device in (None, value.device) else twin.to(device, copy=True)
            return twin.requires_grad_() if value.requires_grad else twin
        if isinstance(value, nn.utils.rnn.PackedSequence):  # Its batch sizes must stay on the CPU.
            sizes = value.batch_sizes
            return type(value)(*(part if part is sizes else self._copy(part, memo, depth) for part in value))
        if isinstance(value, np.ndarray):
            return copy.deepcopy(value) if value.dtype.hasobject else value.copy("K")
        if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return getattr(value, "_make", type(value))([self._copy(item, memo, depth) for item in value])
        if isinstance(value, dict):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = self._copy(item, memo, depth)
            return twin
        # Every run must get all the items. A streamer, which the model puts items into, has none yet.
        if isinstance(value, Iterator) and not (hasattr(value, "read") or hasattr(value, "put")):
            if id(value) not in self._items:
                self._items[id(value)] = list(islice(value, _MOST_ITEMS + 1))
            if len(self._items[id(value)]) > _MOST_ITEMS:
                raise ValueError(f"an iterator in the input has more than {_MOST_ITEMS:,} items: pass a part of it")
            return iter([self._copy(item, memo, depth) for item in self._items[id(value)]])
        if isinstance(value, _CODE) or type(value) is object:
            return value
        held = _held_by(value, memo)
        if held is None and isinstance(value, io.IOBase) and not value.closed and value.readable():
            with suppress(OSError):  # A pipe has no position.
                self._files.setdefault(value, value.tell())
        if held is None or (callable(value) and not held):  # A callback is no data.
            return value
        for item in held:  # Records, graphs and batch encodings: their tensors move too.
            self._copy(item, memo, depth)
        with suppress(TypeError, ValueError, RuntimeError, copy.Error):  # A C handle goes as it is.
            return copy.deepcopy(value, memo)
        return value
