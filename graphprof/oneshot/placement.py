"""What a one-call run must know of devices: where its inputs go, when its work is done, and their random state."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch

from graphprof.discovery.devices import device_of
from graphprof.discovery.nodes import Found
from graphprof.tracing.accelerator import Accelerator


def input_device(root: object, nodes: list[Found]) -> torch.device | None:
    """That of the first weights. None leaves the inputs where they are."""
    for module in root.modules() if isinstance(root, torch.nn.Module) else ():
        if "_hf_hook" in vars(module):
            return None  # accelerate places the inputs, and its offloaded weights read as "meta".
        if (first := next(module.parameters(recurse=False), None)) is not None:
            return first.device
    for node in nodes:
        if any("_hf_hook" in vars(module) for _, module in node.modules()):
            return None
        if (device := device_of(node)) is not None:
            return device
    return None


def device_waiter(nodes: list[Found]) -> Callable[[], None]:
    """Gives a function that waits until the devices have done their work."""
    accelerator = Accelerator.of(torch)
    devices = cache(lambda: set(filter(None, map(device_of, nodes))))

    def wait() -> None:
        if accelerator and accelerator.may_be_in_use():
            indexes = {index for index in map(accelerator.index_of, devices()) if index is not None}
            for index in indexes or accelerator.in_use():
                accelerator.synchronize(index)

    return wait


def save_device_randomness() -> Callable[[], None]:
    """Gives a function that puts the devices' random streams back as they are now."""
    accelerator = Accelerator.of(torch)
    if accelerator is None or not accelerator.may_be_in_use():
        return lambda: None
    module = accelerator.module
    states = [module.get_rng_state(index) for index in range(module.device_count())]

    def restore() -> None:
        for index, state in enumerate(states):
            module.set_rng_state(state, index)

    return restore
