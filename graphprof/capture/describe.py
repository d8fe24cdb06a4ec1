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
_SETTINGS = frozenset(_SETTING_NAMES.split())
_PLAIN = (int, bool, tuple, str)


def first_weights(nodes: Sequence[Found]) -> list[tuple[int, Any]]:
    """One weight from each module that has any, with the index of the node that holds it."""
    weights = []
    for index, found in enumerate(nodes):
        for _, held in found.holds:
            if not hasattr(held, "_parameters"):
                weights.append((index, held))
            elif len(held._parameters) or len(held._buffers):
                for weight in (*held._parameters.values(), *held._buffers.values()):
                    if weight is not None:
                        weights.append((index, weight))
                        break
    return weights


def _details(state: dict[str, Any]) -> str:
    settings = [(key, state[key]) for key in filter(_SETTINGS.__contains__, list(state))]
    if "bias" in state["_parameters"]:
        settings.append(("bias", state["_parameters"]["bias"] is not None))
    return ", ".join([f"{key}={value}" for key, value in settings if type(value) in _PLAIN]) if settings else ""


def describe_nodes(nodes: Sequence[Found]) -> tuple[Node, ...]:
    """A node without weights is on the device of its children if they agree, else on its parent's."""
    devices = [""] * len(nodes)
    for index, weight in reversed(first_weights(nodes)):
        devices[index] = "cpu" if weight.is_cpu else str(weight.device)
    for index in reversed(range(len(nodes))):
        if not devices[index] and nodes[index].declares and nodes[index].holds:
            below = {devices[child] for child in nodes[index].declares} - {""}
            devices[index] = below.pop() if len(below) == 1 else ""
    described = []
    for index, found in enumerate(nodes):
        details = mode = ""
        if found.holds and found.holds[0][1] is found.model:
            details = "" if found.compiled else _details(found.model.__dict__)
            mode = "train" if getattr(found.model, "training", False) else "eval"
            for child in found.declares:
                devices[child] = devices[child] or devices[index]
        device = devices[index] or "cpu"
        described.append(Node(found.name, found.type, tuple(found.declares), device, details, mode, found.opaque))
    return tuple(described)


@cache
def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def configuration(nodes: Sequence[Node]) -> tuple[tuple[str, str], ...]:
    settings = {
        "graphprof": sys.modules["graphprof"].__version__,
        "python": platform.python_version(),
        "system": platform.system(),
        "cpu": _processor(),
        "cores": str(os.cpu_count()),
    }
    if torch := loaded_torch():
        settings.update(torch=str(torch.__version__), threads=str(torch.get_num_threads()))
        if gpus := {node.device for node in nodes if node.device.startswith("cuda")}:
            names = sorted({torch.cuda.get_device_name(gpu) for gpu in gpus})
            settings.update(gpu=" / ".join(names), cuda=str(torch.version.cuda))
    return tuple(settings.items())
