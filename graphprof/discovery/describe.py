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
from graphprof.tracing.torchstate import loaded_torch

if TYPE_CHECKING:
    from torch import Tensor

_SETTING_NAMES = """in_features out_features in_channels out_channels kernel_size stride padding dilation groups
    num_features normalized_shape num_groups num_embeddings embedding_dim embed_dim num_heads input_size
    hidden_size num_layers bidirectional output_size"""
_is_setting = frozenset(_SETTING_NAMES.split()).__contains__
_SAMPLED = 16
_PLAIN = {int, bool, tuple, str}


def _first_weight(found: Found) -> Tensor | None:
    for _, module in found.modules():
        for weight in (*module._parameters.values(), *module._buffers.values()):
            if weight is not None:
                return weight
    return next((parameter for _, parameter in found.parameters()), None) if found.held_parameters else None


def first_weights(nodes: Sequence[Found]) -> list[Tensor]:
    """One weight from each node that has any."""
    return [weight for weight in map(_first_weight, nodes) if weight is not None]


class GpuFinder:
    """Gives the GPUs that the weights are on now, or None if there are no weights."""

    def __init__(self, nodes: Sequence[Found]) -> None:
        self._nodes = nodes
        self._sample: list[Found] | None = None

    def reset(self) -> None:
        self._sample = None

    def __call__(self) -> set[int] | None:
        if self._sample is None:  # The shallowest, and some from all over.
            nodes = [node for node in self._nodes if _first_weight(node) is not None]
            self._sample = nodes[:_SAMPLED] + nodes[:: len(nodes) // _SAMPLED + 1]
        weights = first_weights(self._sample)
        return {weight.get_device() for weight in weights if weight.is_cuda} if weights else None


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


def _devices(nodes: Sequence[Found]) -> list[str]:
    """A module without weights is on the device of its children if they agree, else on its parent's."""
    devices = ["" if w is None else "cpu" if w.is_cpu else str(w.device) for w in map(_first_weight, nodes)]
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
        if gpus := [device for device in {node.device for node in nodes} if device.startswith("cuda")]:
            names = sorted({torch.cuda.get_device_name(gpu) for gpu in gpus})
            settings.update(gpu=" / ".join(names), cuda=str(torch.version.cuda))
    return tuple(settings.items())
