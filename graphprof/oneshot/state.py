"""Running a model without leaving a mark on it."""

from __future__ import annotations

import operator
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from graphprof.meters.memory import PLAIN
from graphprof.oneshot.placement import forked_random_state


def _set_training(module: nn.Module, training: bool) -> None:
    """Not through `train()`, whose overrides may merge or rescale weights."""
    if "training" in module.__dict__:
        module.__dict__["training"] = training
    else:
        module.training = training


def _has_values(tensor: Any) -> bool:
    real = type(tensor) is torch.Tensor or (tensor is not None and not nn.parameter.is_lazy(tensor))
    return real and not tensor.is_meta


class _Snapshot:
    """The attributes of some modules, and the values of their buffers."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules, self._classes = modules, list(map(type, modules))
        self._states = list(map(dict.copy, map(vars, modules)))
        self._buffers: list[dict[str, Any]] = [dict(module._buffers.items()) for module in modules]
        # A frozen TorchScript module has no flag.
        self.flags = [getattr(module, "training", None) for module in modules]
        held = [(at, tensor) for at, buffers in enumerate(self._buffers) if buffers for tensor in buffers.values()]
        # An embedding with a `max_norm` rescales its weight as it is read.
        held += [(at, modules[at].weight) for at, state in enumerate(self._states) if state.get("max_norm") is not None]
        self._values = [(at, tensor, alias := tensor.data, alias.clone()) for at, tensor in held if _has_values(tensor)]

    def restore(self) -> None:
        """A tensor goes back with the attributes that may describe it, such as a cache's length, or not at all.

        Other attributes stay as the run left them, since they may describe changes that it made to parameters.
        """
        modules = self._modules
        for module, training in zip(modules, self.flags, strict=True):
            if training is not None and module.__dict__.get("training") is not training:
                _set_training(module, training)
        changed = {at for at, tensor, alias, values in self._values if _restore(tensor, alias, values)}
        changed.update(_differing(self._states, list(map(vars, modules))))
        changed.update(_differing(self._buffers, [module._buffers for module in modules]))
        for at in changed:
            if type(modules[at]) is self._classes[at]:  # A lazy module cannot go back.
                _put_back(self._states[at], vars(modules[at]))
                _put_back(self._buffers[at], modules[at]._buffers)


def _put_back(before: dict[str, Any], now: Any) -> None:
    for name in [name for name, _ in now.items() if name not in before]:
        del now[name]
    for name, value in before.items():
        now[name] = value


def _differing(before: list[dict[str, Any]], after: list[Any]) -> Iterator[int]:
    """The positions of the mappings in which a tensor has been put in or taken out."""
    olds, news = (chain.from_iterable(map(operator.methodcaller("values"), side)) for side in (before, after))
    if list(map(len, before)) == list(map(len, after)) and all(map(operator.is_, olds, news)):
        return
    for at, (was, now) in enumerate(zip(before, after, strict=True)):
        if len(was) != len(now) or not all(map(operator.is_, was.values(), now.values())):
            pairs = [(was.get(name), value) for name, value in now.items()]
            if any(old is not new and (torch.is_tensor(old) or torch.is_tensor(new)) for old, new in pairs):
                yield at


@contextmanager
def preserved(modules: Sequence[nn.Module], training: bool | None) -> Iterator[None]:
    """Set the training flags, then put them back, with the modules' tensors and the random streams."""
    snapshot = _Snapshot(modules)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with forked_random_state():
            for module, flag in zip(modules, snapshot.flags, strict=True):
                if flag is not training and None not in (flag, training):
                    _set_training(module, bool(training))
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        snapshot.restore()


def _restore(tensor: torch.Tensor, alias: torch.Tensor, values: torch.Tensor) -> bool:
    """Writing through an alias leaves the version counter, and so any pending backward pass, as it was."""
    dense = type(tensor) in PLAIN and tensor.layout is torch.strided
    if dense and tensor.is_set_to(alias) and torch.equal(alias, values):
        return False
    with torch.inference_mode(alias.is_inference()):
        tensor.data = alias.copy_(values) if not dense or 0 not in alias.stride() else values
    return True
