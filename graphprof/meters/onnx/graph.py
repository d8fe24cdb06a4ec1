"""Reading an ONNX model's graph without its external data."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data")
_NAMES = {"float": "float32", "double": "float64"}


def load(source: str | bytes) -> ModelProto:
    """From a path or from bytes. Calls of the model's own functions are replaced by their bodies."""
    if isinstance(source, bytes):
        model = onnx.load_model_from_string(source)
    else:
        model = onnx.load_model(source, format="protobuf", load_external_data=False)
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model.graph):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.type == a.TENSOR)


def element_types(model: ModelProto) -> dict[str, int]:
    """Of the values whose type can be inferred. It empties the model's tensors, which inference would copy."""
    for tensor in _tensors(model):
        for field in _DATA_FIELDS:
            tensor.ClearField(field)
        tensor.data_location = TensorProto.EXTERNAL
    types = {}
    for graph in all_graphs(onnx.shape_inference.infer_shapes(model).graph):
        values = (*graph.input, *graph.value_info, *graph.output)
        types.update({value.name: value.type.tensor_type.elem_type for value in values})
    return types


def relocate_external_data(model: ModelProto, folder: str) -> str:
    """Give the folder that really holds the data files, and name them from there. In a hub's cache they are links."""
    entries = [entry for tensor in _tensors(model) for entry in tensor.external_data if entry.key == "location"]
    real = {name: os.path.realpath(os.path.join(folder, name)) for name in {entry.value for entry in entries}}
    home = os.path.commonpath(list(map(os.path.dirname, real.values()))) if real else folder
    for entry in entries:
        entry.value = os.path.relpath(real[entry.value], home)
    return home


def dtype_name(element_type: int) -> str:
    name = TensorProto.DataType.Name(element_type).lower()
    return _NAMES.get(name, name)


def is_float(element_type: int) -> bool:
    return re.search("float|complex", dtype_name(element_type)) is not None


def bits_of(element_type: int) -> int:
    width = re.search(r"\d+", dtype_name(element_type))
    return int(width[0]) if width else 8
