"""The weights in an ONNX graph. The format does not say which constants were parameters, so their use decides."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from graphprof.discovery.costs import WeightInfo
from graphprof.meters.onnx.graph import all_graphs, bits_of, dtype_name, is_float

# The inputs that hold statistics, tables, sizes, scales and zero points.
_NO_PARAMETERS = {
    "BatchNormalization": (3, 4),
    "Resize": (1, 2),
    "Upsample": (1,),
    "Where": (0, 1, 2),
    "RotaryEmbedding": (1, 2, 3),
    "GroupQueryAttention": (7, 8, 12, 13),
    "QuantizeLinear": (1, 2),
    "DequantizeLinear": (1, 2),
    "MatMulInteger": (2, 3),
    "ConvInteger": (2, 3),
    "DynamicQuantizeMatMul": (2, 3),
    "MatMulIntegerToFloat": (2, 3, 4, 5),
    "MatMulNBits": (2, 3, 4),
    "MatMulBnb4": (2,),
    "GatherBlockQuantized": (2, 3),
    "QLinearMatMul": (1, 2, 4, 5, 6, 7),
    "QLinearConv": (1, 2, 4, 5, 6, 7),
    "QGemm": (1, 2, 4, 5, 7, 8),
    "QAttention": (3, 4, 6, 7),
    "DynamicQuantizeLSTM": (8, 9, 10, 11),
    **dict.fromkeys(["QLinearAdd", "QLinearMul"], (1, 2, 4, 5, 6, 7)),
}
_QUANTIZED_BIASES = {("DequantizeLinear", 0), ("QLinearConv", 8), ("QGemm", 6)}
_PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm"}

Use = tuple[NodeProto, int]  # A node, and the position among its inputs.


def weights_of(main: GraphProto) -> Iterator[WeightInfo]:
    graphs = list(all_graphs(main))
    uses: dict[str, list[Use]] = {}
    nodes = [node for graph in graphs for node in graph.node]
    scales = {node.output[1] for node in nodes if node.op_type == "DynamicQuantizeLinear"}
    for node in nodes:
        # What multiplies an activation's scale is a weight's scale.
        for position, name in enumerate(node.input if node.op_type != "Mul" or scales.isdisjoint(node.input) else ()):
            uses.setdefault(name, []).append((node, position))
    has_initializers = any(graph.initializer for graph in graphs)
    for graph in graphs:
        for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
            yield from _weight(tensor.name, tensor, uses.get(tensor.name, []), True)
        for node in graph.node:
            for attribute in node.attribute:
                if node.op_type == "Constant" and attribute.type == AttributeProto.TENSOR:
                    # Some exporters keep all weights in nodes. The others keep masks and tables there.
                    own = uses.get(node.output[0], [])
                    is_learned = not has_initializers or any(user.op_type in _PRODUCTS for user, _ in own)
                    yield from _weight(node.output[0], attribute.t, own, is_learned)
                elif node.domain == "ai.onnx.ml" and attribute.floats and "hitrates" not in attribute.name:
                    count = len(attribute.floats)
                    yield WeightInfo(f"{node.output[0]}.{attribute.name}", "float32", (count,), 4 * count)


def _weight(name: str, tensor: TensorProto, uses: list[Use], may_be_learned: bool) -> Iterator[WeightInfo]:
    """Nothing for a scalar, or for the few integers of a shape."""
    shape, dtype = tuple(tensor.dims), dtype_name(tensor.data_type)
    size = -(-prod(shape) * bits_of(tensor.data_type) // 8)
    uses = [(node, position) for node, position in uses if _may_be_parameter(tensor, node, position)]
    if not (may_be_learned and uses and shape):
        if len(shape) > 1 or (prod(shape) > 1 and dtype != "int64") or prod(shape) > 8:
            yield WeightInfo(name, dtype, shape, size, "buffer")
        return
    node, position = uses[0]
    settings = {attribute.name: attribute.i for attribute in node.attribute}
    if position == 1 and node.op_type in ("MatMulNBits", "MatMulBnb4"):  # Bytes hold several elements each.
        shape, dtype = (settings["N"], settings["K"]), f"uint{settings.get('bits', 4)}"
    elif node.op_type == "GatherBlockQuantized" and dtype == "uint8":
        shape, dtype = (*shape[:-1], shape[-1] * 8 // settings.get("bits", 4)), f"uint{settings.get('bits', 4)}"
    yield WeightInfo(name, dtype, shape, size)


def _may_be_parameter(tensor: TensorProto, node: NodeProto, position: int) -> bool:
    if position in _NO_PARAMETERS.get(node.op_type, ()):
        return False
    if tensor.data_type == TensorProto.INT32:
        return (node.op_type, position) in _QUANTIZED_BIASES
    is_quantized = tensor.data_type != TensorProto.BOOL and bits_of(tensor.data_type) <= 16
    return tensor.data_type != TensorProto.STRING and (is_float(tensor.data_type) or is_quantized)
