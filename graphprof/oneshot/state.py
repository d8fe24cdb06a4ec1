"""Running a model without leaving a mark on it."""

from __future__ import annotations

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
    return tensor is not None and not nn.parameter.is_lazy(tensor) and not tensor.is_meta


@contextmanager
def preserved(modules: Sequence[nn.Module], training: bool | None) -> Iterator[None]:
    """Set the training flags, then put them back, with the buffers and the random streams."""
    flags = [module.training for module in modules]
    bound = [(module._buffers, dict(module._buffers.items())) for module in modules if len(module._buffers)]
    tensors: list[Any] = [tensor for _, buffers in bound for tensor in buffers.values()]
    # An embedding with `max_norm` rescales its weight as it is read.
    tensors += [module.weight for module in modules if module.__dict__.get("max_norm") is not None]
    saved = [(tensor, alias := tensor.data, alias.clone()) for tensor in filter(_has_values, tensors)]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            for module in modules if training is not None else ():
                _set_training(module, bool(training))
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, flag in zip(modules, flags, strict=True):
            _set_training(module, flag)
        for store, buffers in bound:
            for name, tensor in buffers.items():
                store[name] = tensor
        for tensor, alias, values in saved:
            _restore(tensor, alias, values)


def _restore(tensor: Any, alias: Any, values: Any) -> None:
    """Writing through an alias leaves the version counter, and so any pending backward pass, as it was."""
    dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if dense and tensor.is_set_to(alias) and torch.equal(alias, values):
        return
    with torch.inference_mode(alias.is_inference()):
        tensor.data = alias.copy_(values) if not dense or 0 not in alias.stride() else values
