"""Plain descriptions of live nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphprof.core.recording import Node
from graphprof.discovery.adapters import package_of
from graphprof.discovery.devices import device_names
from graphprof.discovery.nodes import Found, in_declared_order

_SETTING_NAMES = """in_features out_features in_channels out_channels kernel_size stride padding dilation groups
    num_features normalized_shape num_groups num_embeddings embedding_dim embed_dim num_heads input_size
    hidden_size num_layers bidirectional batch_first output_size"""
_is_setting = frozenset(_SETTING_NAMES.split()).__contains__
_PLAIN = {int, bool, tuple, str}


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
    for index, (found, device) in enumerate(zip(nodes, device_names(nodes), strict=True)):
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
