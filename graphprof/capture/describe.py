"""Plain descriptions of live nodes and of the machine."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from graphprof.capture.discovery import Found
from graphprof.capture.torchstate import loaded_torch
from graphprof.core.recording import Node

_SETTING_NAMES = """in_features out_features in_channels out_channels kernel_size stride padding dilation groups
    num_features normalized_shape num_groups num_embeddings embedding_dim embed_dim num_heads input_size
    hidden_size num_layers bidirectional output_size"""
_is_setting = frozenset(_SETTING_NAMES.split()).__contains__
_PLAIN = {int, bool, tuple, str}


def _first_weight(found: Found) -> Any:
    for _, module in found.holds:
        for weight in (*module._parameters.values(), *module._buffers.values()):
            if weight is not None:
                return weight
    return found.parameters[0][1] if found.parameters else None


def first_weights(nodes: Sequence[Found]) -> list[Any]:
    """One weight from each node that has any."""
    return [weight for weight in map(_first_weight, nodes) if weight is not None]


def _details(state: dict[str, Any]) -> str:
    settings = []
    for key in list(filter(_is_setting, state)):
        if type(value := state[key]) in _PLAIN:
            settings.append(f"{key}={value}")
    if "bias" in state["_parameters"]:
        settings.append(f"bias={state['_parameters']['bias'] is not None}")
    return ", ".join(settings)


def describe_nodes(nodes: Sequence[Found]) -> tuple[Node, ...]:
    devices, described = _devices(nodes), []
    for found, device in zip(nodes, devices, strict=True):
        details = mode = ""
        if found.is_module:
            details = "" if found.compiled else _details(found.model.__dict__)
            mode = "train" if getattr(found.model, "training", False) else "eval"
        described.append(Node(found.name, found.type, found.declares, device or "cpu", details, mode, found.opaque))
    return tuple(described)


def _devices(nodes: Sequence[Found]) -> list[str]:
    """A module without weights is on the device of its children if they agree, else on its parent's."""
    devices = ["" if w is None else "cpu" if w.is_cpu else str(w.device) for w in map(_first_weight, nodes)]
    if {"", "cpu"}.issuperset(devices):
        return devices
    for index, found in reversed(list(enumerate(nodes))):
        if not devices[index] and found.holds:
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
