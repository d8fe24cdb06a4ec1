"""The device that each node computes on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from graphprof.discovery.nodes import Found
from graphprof.tracing.torchstate import loaded_torch

if TYPE_CHECKING:
    from torch import device as Device

_SAMPLED = 16


def _execution_device(module: Any) -> Device | None:
    """accelerate keeps an offloaded module's weights elsewhere, and its hook says where the module runs."""
    hook = vars(module).get("_hf_hook")
    for part in () if hook is None else getattr(hook, "hooks", (hook,)):
        if (device := getattr(part, "execution_device", None)) is not None:
            return loaded_torch().device(device)
    return None


def device_of(found: Found) -> Device | None:
    """Where a node computes, if it has weights or a hook that tell."""
    for _, module in found.modules():
        if "_hf_hook" in module.__dict__ and (device := _execution_device(module)) is not None:
            return device
        for weight in (*module._parameters.values(), *module._buffers.values()):
            if weight is not None:
                return weight.device
    return next((parameter.device for _, parameter in found.parameters()), None) if found.held_parameters else None


class GpuFinder:
    """Gives the devices that the nodes compute on now."""

    def __init__(self, nodes: Sequence[Found]) -> None:
        self._nodes = nodes
        self._sample: list[Found] | None = None

    def reset(self) -> None:
        self._sample = None

    def __call__(self) -> set[Device]:
        if self._sample is None:  # The shallowest, and some from all over.
            nodes = [node for node in self._nodes if device_of(node) is not None]
            self._sample = nodes[:_SAMPLED] + nodes[:: len(nodes) // _SAMPLED + 1]
        return {device for device in map(device_of, self._sample) if device is not None}


@cache
def _device_name(device: Device | None) -> str:
    return "" if device is None else str(device)


def device_names(nodes: Sequence[Found]) -> list[str]:
    """A module without weights is on the device of its children if they agree, else on its parent's."""
    devices = [_device_name(device) for device in map(device_of, nodes)]
    if {"", "cpu"}.issuperset(devices):
        return devices
    for index, found in reversed(list(enumerate(nodes))):
        if not devices[index] and found.held_modules:
            below = {devices[child] for child in found.declares} - {""}
            devices[index] = below.pop() if len(below) == 1 else ""
    for index, found in enumerate(nodes):
        for child in found.declares if found.is_module else ():
            devices[child] = devices[child] or devices[index]
    return devices
