"""Running a model without leaving a mark on it."""

from __future__ import annotations

import operator
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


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
    """A module's attributes and the values of its buffers."""

    __slots__ = ("buffers", "cls", "module", "state", "training", "values")

    def __init__(self, module: nn.Module) -> None:
        self.module, self.cls, self.state = module, type(module), module.__dict__.copy()
        self.training = getattr(module, "training", None)  # A frozen TorchScript module has no flag.
        self.buffers: dict[str, Any] = dict(module._buffers.items())
        tensors = [*self.buffers.values()]
        if self.state.get("max_norm") is not None:  # Such an embedding rescales its weight as it is read.
            tensors.append(module.weight)
        self.values = [(tensor, alias := tensor.data, alias.clone()) for tensor in tensors if _has_values(tensor)]

    def restore(self) -> None:
        """A tensor goes back with the attributes that may describe it, such as a cache's length, or not at all.

        Other attributes stay as the run left them, since they may describe changes that it made to parameters.
        """
        module, state = self.module, self.module.__dict__
        if self.training is not None:
            _set_training(module, self.training)
        changed = any([_restore(*saved) for saved in self.values]) or _differ(self.buffers, module._buffers)  # noqa: C419
        if (changed or _differ(self.state, state)) and type(module) is self.cls:  # A lazy module cannot go back.
            for name in state.keys() - self.state.keys():
                del state[name]
            state.update(self.state)
            for name in [name for name, _ in module._buffers.items() if name not in self.buffers]:
                del module._buffers[name]
            for name, tensor in self.buffers.items():
                module._buffers[name] = tensor


def _differ(before: dict[str, Any], after: Any) -> bool:
    """Whether a tensor has been put in or taken out."""
    if len(before) == len(after) and all(map(operator.is_, before.values(), after.values())):
        return False
    pairs = [(before.get(name), value) for name, value in after.items()]
    return any(old is not new and (torch.is_tensor(old) or torch.is_tensor(new)) for old, new in pairs)


@contextmanager
def preserved(modules: Sequence[nn.Module], training: bool | None) -> Iterator[None]:
    """Set the training flags, then put them back, with the modules' tensors and the random streams."""
    snapshots = [_Snapshot(module) for module in modules]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            for snapshot in snapshots:
                if training is not None and snapshot.training not in (None, training):
                    _set_training(snapshot.module, training)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for snapshot in snapshots:
            snapshot.restore()


def _restore(tensor: Any, alias: Any, values: Any) -> bool:
    """Writing through an alias leaves the version counter, and so any pending backward pass, as it was."""
    dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    if dense and tensor.is_set_to(alias) and torch.equal(alias, values):
        return False
    with torch.inference_mode(alias.is_inference()):
        tensor.data = alias.copy_(values) if not dense or 0 not in alias.stride() else values
    return True
