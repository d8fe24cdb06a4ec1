"""What a one-call run must know of devices: where its inputs go, when its work is done, and their random state."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from graphprof.discovery.describe import first_weights
from graphprof.discovery.nodes import Found


def input_device(root: object, nodes: list[Found]) -> torch.device | None:
    if isinstance(root, torch.nn.Module):
        if "_hf_hook" in vars(root):
            return None  # accelerate places the inputs, and its offloaded weights read as "meta".
        if (first := next(root.parameters(), None)) is not None:
            return first.device
    return next((weight.device for weight in first_weights(nodes)), None)


def device_waiter(nodes: list[Found]) -> Callable[[], None]:
    """Gives a function that waits until the models' devices have done their work."""
    weights = first_weights(nodes) if torch.cuda.is_available() else []

    def wait() -> None:
        if torch.cuda.is_initialized():
            for gpu in {weight.device for weight in weights if weight.is_cuda} or [None]:
                torch.cuda.synchronize(gpu)

    return wait


def forked_random_state() -> AbstractContextManager[None]:
    """A block after which torch's generators are as before it."""
    return torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ())
