"""Plain descriptions of live nodes and of the machine."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphprof.core.recording import Node
from graphprof.discovery.adapters import package_of
from graphprof.discovery.nodes import Found, in_declared_order
from graphprof.tracing.accelerator import Accelerator
from graphprof.tracing.torchstate import loaded_torch

if TYPE_CHECKING:
    from torch import device as Device

_SETTING_NAMES = """in_features out_features in_channels out_channels kernel_size stride padding dilation groups
    num_features normalized_shape num_groups num_embeddings embedding_dim embed_dim num_heads input_size
    hidden_size num_layers bidirectional batch_first output_size"""
_is_setting = frozenset(_SETTING_NAMES.split()).__contains__
_SAMPLED = 16
_PLAIN = {int, bool, tuple, str}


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


def _details(state: dict[str, Any]) -> str:
    settings = []
    for key in list(filter(_is_setting, state)):
        if type(value := state[key]) in _PLAIN:
            settings.append(f"{key}={value}")
    if "bias" in state["_parameters"]:
        settings.append(f"bias={state['_parameters']['bias'] is not None}")
    return ", ".join(settings)


def describe_nodes(nodes: Sequence[Found], roots: Sequence[int]) -> tuple[Node, ...]:
    """A node whose model is gone stays as it was last described."""
    current = in_declared_order(nodes, roots) if any(node.vacant for node in nodes) else range(len(nodes))
    described = []
    for index, (found, device) in enumerate(zip(nodes, _devices(nodes), strict=True)):
        details = mode = package = ""
        if (model := found.model()) is None and found.described:
            device, details, mode = found.described.device, found.described.details, found.described.mode
            package = found.described.package
        elif model is not None and found.is_module:
            details = "" if found.compiled else _details(model.__dict__)
            mode = "train" if getattr(model, "training", False) else "eval"
        elif model is not None:
            package = package_of(type(model))
        replaced = found.vacant and index not in current
        declares = () if replaced else found.declares
        found.described = Node(
            found.name, found.type, declares, device or "cpu", details, mode, found.opaque, replaced, package=package
        )
        described.append(found.described)
    return tuple(described)


@cache
def _device_name(device: Device | None) -> str:
    return "" if device is None else str(device)


def _devices(nodes: Sequence[Found]) -> list[str]:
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


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@cache
def _machine() -> dict[str, str]:
    return {
        "graphprof": sys.modules["graphprof"].__version__,
        "python": platform.python_version(),
        "system": platform.system(),
        "cpu": _processor(),
        "cores": str(os.cpu_count()),
    }


def configuration(nodes: Sequence[Node]) -> tuple[tuple[str, str], ...]:
    settings = dict(_machine())
    if torch := loaded_torch():
        settings.update(torch=str(torch.__version__), threads=str(torch.get_num_threads()))
        if accelerator := Accelerator.of(torch):
            settings.update(_accelerator_settings(accelerator, {node.device for node in nodes}))
    return tuple(settings.items())


def _accelerator_settings(accelerator: Accelerator, devices: set[str]) -> dict[str, str]:
    kind, places = accelerator.kind, [device.partition(":") for device in devices]
    indexes = [int(index or 0) for own_kind, _, index in places if own_kind == kind]
    if not indexes or not accelerator.may_be_in_use():  # Not so in a forked child.
        return {}
    version = getattr(accelerator.torch.version, kind, None)
    return {"gpu": " / ".join(sorted(set(map(accelerator.name, indexes)))), **({kind: version} if version else {})}
