"""The cost of each ONNX op. An op costs what its torch counterpart does, and a quantized one what its float one does.

A formula takes a `Step` and returns the MACs and the other FLOPs. docs/onnx.md lists the ops.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import log2, prod
from typing import Any, NamedTuple

from graphprof.meters.costs.elementwise import NORM, SOFTMAX, Cost, table

Shape = Sequence[int]


class Step(NamedTuple):
    """One execution of a node. Of an input in `READ_INPUTS`, `inputs` has the values in place of the shape."""

    attributes: Mapping[str, Any]
    inputs: Mapping[int, Shape]  # By position. Optional ones may be missing.
    out: Shape

    @property
    def outputs(self) -> int:
        return prod(self.out)

    def size(self, position: int) -> int:
        return prod(self.inputs[position]) if position in self.inputs else 0

    def given(self, *positions: int) -> int:
        return len(self.inputs.keys() & positions)

    def flag(self, *names: str) -> int:
        return any(self.attributes.get(name) for name in names)


Formula = Callable[[Step], Cost | None]


def _per_output(flops: int, *added: int) -> Formula:
    """Each of the inputs that are `added` costs one more, if it is given."""
    return lambda s: (0, (flops + s.given(*added)) * s.outputs)


def _per_input(flops: int) -> Formula:
    return lambda s: (0, flops * s.size(0))


def _matmul(*bias: int) -> Formula:
    def formula(s: Step) -> Cost:
        left = s.inputs[0]
        if s.flag("transBatchA"):
            left = (*left[1:-1], left[0], left[-1])
        inner = left[-2] if s.flag("transA") and len(left) > 1 else left[-1]
        scalings = (s.attributes.get("alpha", 1) != 1) + s.given(*bias) * (s.attributes.get("beta", 1) not in (0, 1))
        added = s.given(*bias) * (s.attributes.get("beta", 1) != 0)
        return s.outputs * inner, s.outputs * (added + scalings + s.flag("activation"))

    return formula


def _einsum(s: Step) -> Cost | None:
    """From left to right, as ONNX Runtime contracts. A pair that sums over nothing is a multiplication."""
    equation, _, result = s.attributes["equation"].decode().replace(" ", "").partition("->")
    operands = []
    for position, term in enumerate(equation.split(",")):
        shape, (before, _, after) = s.inputs[position], term.partition("...")
        labels = [*before, *map(str, range(len(shape) - len(before) - len(after), 0, -1)), *after]
        operands.append(dict(zip(labels, shape, strict=True)))
    explicit = b"->" in s.attributes["equation"]
    kept = set(result) if explicit else {label for label in equation if equation.count(label) == 1}
    kept |= {label for operand in operands for label in operand if label.isdigit()}
    left, macs, other = operands.pop(0), 0, 0
    if not operands:
        return 0, 0 if kept.issuperset(left) else prod(left.values())
    while operands:
        right = operands.pop(0)
        needed = kept.union(*operands)
        summed = (left.keys() & right.keys()) - needed
        for side in (left, right):  # What only one side has, and nothing needs, is summed first.
            other += 0 if side.keys() <= needed | summed else prod(side.values())
        sizes = {label: max(left.get(label, 0), right.get(label, 0)) for label in (*left, *right)}
        left = {label: size for label, size in sizes.items() if label in needed}
        work = prod(left.values()) * prod(sizes[label] for label in summed)
        macs, other = (macs + work, other) if summed else (macs, other + work)
    return macs, other


def _conv(weight: int, *added: int, transposed: bool = False) -> Formula:
    return lambda s: (
        (s.size(0) if transposed else s.outputs) * prod(s.inputs[weight][1:]),
        (s.given(*added) + s.flag("activation")) * s.outputs,
    )


def _recurrent(gates: int, flops: int) -> Formula:
    def formula(s: Step) -> Cost:
        ways, hidden = s.inputs[1][0], s.attributes["hidden_size"]
        steps = ways * (sum(s.inputs[4]) if s.given(4) else prod(s.inputs[0][:2]))
        return steps * gates * hidden * (s.inputs[0][2] + hidden), steps * hidden * (flops + 2 * gates * s.given(3))

    return formula


def _attend(rows: int, keys: int, width: int, value_width: int, key_rows: int, masked: int) -> Cost:
    """`rows` is batch x heads x queries, and `key_rows` is batch x heads x keys."""
    return rows * keys * (width + value_width), (rows + key_rows) * width + rows * keys * (SOFTMAX + bool(masked))


def _heads(s: Step, heads: int, keys: int, width: int, masked: int) -> Cost:
    """For an op whose result is (batch, queries, heads x value width)."""
    batch, queries, values = s.out
    return _attend(batch * heads * queries, keys, width, values // heads, batch * heads * keys, masked)


def _past(s: Step, cache: int, *length: int) -> int:
    """A cache that is a buffer of fixed size comes with its length."""
    if s.given(*length):
        return s.inputs[length[0]][0]
    return s.inputs[cache][-2] if s.given(cache) else 0


def _projecting_attention(masks: tuple[int, ...], *past: int) -> Formula:
    def formula(s: Step) -> Cost:
        (batch, length, _), projected, heads = s.inputs[0], s.inputs[1][1], s.attributes["num_heads"]
        width, masked = (projected - s.out[-1]) // 2 // heads, s.given(*masks) or s.flag("unidirectional")
        macs, other = _heads(s, heads, length + _past(s, *past), width, masked)
        return macs + s.size(0) * projected, other + s.given(2) * batch * length * projected

    return formula


def _multi_head_attention(s: Step) -> Cost:
    query, key, heads = s.inputs[0], s.inputs.get(1, s.inputs[0]), s.attributes["num_heads"]
    keys = key[2 if len(key) == 4 else 1]
    width = query[-1] // (heads if len(query) == 3 else 1)
    macs, other = _heads(s, heads, keys + _past(s, 6, 8), width, s.given(4, 5) or s.flag("unidirectional"))
    return macs, other + s.given(3) * (s.size(0) + (len(key) != 4) * (s.size(1) + s.size(2)))


def _group_query_attention(s: Step) -> Cost:
    heads = s.attributes["num_heads"]
    macs, other = _heads(s, heads, s.inputs[6][0], s.out[-1] // heads, True)
    return macs, other + s.flag("do_rotary") * 3 * s.outputs * (heads + s.attributes["kv_num_heads"]) // heads


def _attention(s: Step) -> Cost:
    query, masked = s.inputs[0], s.given(3) or s.flag("is_causal")
    keys = s.inputs[1][-2] + _past(s, 4)
    if len(query) == 4:
        return _attend(prod(query[:3]), keys, query[3], s.out[3], prod(query[:2]) * keys, masked)
    return _heads(s, s.attributes["q_num_heads"], keys, query[2] // s.attributes["q_num_heads"], masked)


def _rms_norm(scale: int, *added: int, skip: int = 0) -> Formula:
    return lambda s: (0, (4 + skip + s.given(*added)) * s.outputs + 2 * s.outputs // s.size(scale))


def _resize(s: Step) -> Cost | None:
    taps = {b"nearest": 0, b"linear": 2, b"cubic": 4}[s.attributes.get("mode", b"nearest").removeprefix(b"bi")]
    shrink = prod(max(1, old / new) for old, new in zip(s.inputs[0], s.out, strict=True)) if s.flag("antialias") else 1
    return 0, round(2 * taps ** (len(s.out) - 2 if len(s.out) > 2 else len(s.out)) * s.outputs * shrink)


def _grid_sample(s: Step) -> Cost | None:
    return _resize(s._replace(attributes={"mode": b"linear", **s.attributes}))


def _stft(s: Step) -> Cost:
    batch, frames, bins, _ = s.out
    length = s.inputs[3][0] if s.given(3) else s.size(2) or bins
    is_complex = list(s.inputs[0][2:]) == [2]
    return 0, round(batch * frames * length * ((5 if is_complex else 2.5) * log2(length) + s.given(2)))


def _linear_model(s: Step) -> Cost:
    rows = prod(s.inputs[0][:-1])
    return rows * len(s.attributes["coefficients"]), rows * len(s.attributes.get("intercepts", ()))


# On integers these only work out indices, which is free.
ARITHMETIC = table(
    {
        """Add Sub Mul Div Pow Mod Neg Abs Sign Reciprocal Sqrt Exp Log Erf Floor Ceil Round Clip Sin Cos Tan Asin Acos
        Atan Sinh Cosh Tanh Asinh Acosh Atanh Relu LeakyRelu PRelu ThresholdedRelu Elu Celu Selu Gelu Mish Swish
        Sigmoid HardSigmoid HardSwish Softplus Softsign Shrink""": _per_output(1),
        "Sum Mean Max Min": lambda s: (0, (len(s.inputs) - 1) * s.outputs),
        "ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin CumSum CumProd": _per_input(1),
        "ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum": _per_input(2),
        "ReduceLogSumExp": _per_input(4),
        "ScatterElements ScatterND": lambda s: (0, s.size(2) * (s.attributes.get("reduction", b"none") != b"none")),
    }
)

# Ops of ONNX Runtime's own domains have the prefix "ms." where a standard op of the same name differs.
FORMULAS = ARITHMETIC | table(
    {
        """MatMul MatMulInteger MatMulInteger16 QLinearMatMul FusedMatMul TransposeMatMul MatMulBnb4
        MatMulFpQ4""": _matmul(),
        "Gemm FusedGemm": _matmul(2),
        "DynamicQuantizeMatMul": _matmul(4),
        "MatMulNBits": _matmul(5),
        "QGemm MatMulIntegerToFloat": _matmul(6),
        "Einsum": _einsum,
        "Conv FusedConv NhwcConv": _conv(1, 2, 3),
        "ConvInteger": _conv(1),
        "QLinearConv": _conv(3, 8),
        "ConvTranspose": _conv(1, 2, transposed=True),
        "RNN": _recurrent(1, 2),
        "GRU": _recurrent(3, 10),
        "LSTM DynamicQuantizeLSTM": _recurrent(4, 13),
        "Attention": _attention,
        "ms.Attention": _projecting_attention((3, 5), 4, 6),
        "QAttention": _projecting_attention((5,), 8),
        "MultiHeadAttention": _multi_head_attention,
        "GroupQueryAttention": _group_query_attention,
        "LinearClassifier LinearRegressor": _linear_model,
        "QuickGelu QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu": _per_output(1),
        "BiasGelu FastGelu": _per_output(1, 1),
        "Scaler BatchNormalization": _per_output(2),
        "RotaryEmbedding LpNormalization Normalizer": _per_output(3),
        "Softmax LogSoftmax QLinearSoftmax": _per_output(SOFTMAX),
        "LayerNormalization InstanceNormalization GroupNormalization MeanVarianceNormalization": _per_output(
            NORM, 1, 2
        ),
        "SkipLayerNormalization": _per_output(NORM, 1, 2, 3, 4),
        "EmbedLayerNormalization QEmbedLayerNormalization": _per_output(NORM, 3, 4, 5, 6),
        "RMSNormalization SimplifiedLayerNormalization": _rms_norm(1),
        "SkipSimplifiedLayerNormalization": _rms_norm(2, 3, skip=1),
        "MaxPool AveragePool LpPool NhwcMaxPool QLinearAveragePool": lambda s: (
            0,
            s.outputs * prod(s.attributes["kernel_shape"]),
        ),
        "GlobalAveragePool GlobalMaxPool GlobalLpPool QLinearGlobalAveragePool Col2Im": _per_input(1),
        "Resize Upsample": _resize,
        "GridSample": _grid_sample,
        "STFT": _stft,
    }
)

# The inputs whose values a formula needs: lengths, all of them.
READ_INPUTS = {
    **dict.fromkeys(["RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"], 4),
    "ms.Attention": 6,
    "MultiHeadAttention": 8,
    "GroupQueryAttention": 6,
    "STFT": 3,
}

# By paragraph: factories; copies and layouts; indexing and selection; masks; sequences; casts; control flow.
_FREE = """
    Constant ConstantOfShape Range EyeLike OneHot RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    Bernoulli Multinomial HannWindow HammingWindow BlackmanWindow Shape Size

    Identity Dropout Reshape Flatten Squeeze Unsqueeze ExpandDims Transpose Expand Tile Concat QLinearConcat Split Pad
    CenterCropPad Trilu DepthToSpace SpaceToDepth ReverseSequence MaxUnpool ReorderInput ReorderOutput TensorScatter

    Slice Gather GatherElements GatherND GatherBlockQuantized Scatter Compress Where QLinearWhere NonZero TopK ArgMax
    ArgMin Hardmax Unique NonMaxSuppression ArrayFeatureExtractor ZipMap LabelEncoder OneHotEncoder Imputer

    Equal Greater GreaterOrEqual Less LessOrEqual IsNaN IsInf And Or Xor Not BitShift BitwiseAnd BitwiseOr BitwiseXor
    BitwiseNot Binarizer

    SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SplitToSequence
    ConcatFromSequence Optional OptionalGetElement OptionalHasElement

    Cast CastLike BitCast QuantizeLinear DequantizeLinear DynamicQuantizeLinear

    If Loop Scan
"""
FREE = frozenset(_FREE.split())
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")


def rule_name(domain: str, op_type: str) -> str:
    """The op's name in these tables. A custom op keeps its domain, so it never matches."""
    if domain not in _DOMAINS:
        return f"{domain}.{op_type}"
    return prefixed if domain == "com.microsoft" and (prefixed := f"ms.{op_type}") in FORMULAS else op_type
