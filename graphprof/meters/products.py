"""The cost of ops that multiply and accumulate.

A fused kernel costs exactly what the ops that it replaces would, so that a count does not depend on the
device or the grad mode that selected the kernel.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

import torch
from torch import Tensor

from graphprof.meters.elementwise import (
    DROPOUT,
    NORM,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    Args,
    Cost,
    Formula,
    first,
    given,
    stored,
    table,
)


def _total(costs: Iterable[Cost]) -> Cost:
    listed = list(costs)
    return sum(macs for macs, _ in listed), sum(other for _, other in listed)


def _shapes(x: Tensor) -> Sequence[Sequence[int]]:
    """The shape of each sample of a nested tensor, or the one shape of any other."""
    return x._nested_tensor_size().tolist() if x.is_nested else [x.shape]


def _then(formula: Formula, flops: int) -> Formula:
    """`formula` with an activation or a residual add fused onto its result."""

    def fused(a: Args, out: Tensor) -> Cost | None:
        cost = formula(a, out)
        return cost and (cost[0], cost[1] + flops * out.numel())

    return fused


# Matrix products


def _product(left: Tensor, right: Tensor, out: Tensor) -> int:
    if left.is_nested:
        return sum(prod(o) * s[-1] for o, s in zip(_shapes(out), _shapes(left), strict=True))
    dense_left, dense_right = left.layout is torch.strided, right.layout is torch.strided
    if dense_right:
        return stored(left) * (right.shape[-1] if right.dim() > 1 else 1)
    if dense_left:
        return stored(right) * left.shape[-2]
    # Each entry in column k on the left meets each entry in row k on the right.
    columns, rows = (x.to_sparse_coo().coalesce().indices()[axis] for x, axis in ((left, 1), (right, 0)))
    return int(rows.bincount(minlength=left.shape[1])[columns].sum())


def _epilogue(a: Args) -> int:
    """FLOPs per element of `beta * input + alpha * product`."""
    beta = a.get("beta", 1)
    return (beta != 0) + (beta not in (0, 1)) + (a.get("alpha", 1) != 1)


def _add_product(a: Args, out: Tensor) -> Cost:
    return _product(a[1], a[2], out), _epilogue(a) * stored(out)


def _linear(a: Args, out: Tensor) -> Cost:
    """Read from the input and the result alone, as the weight may be packed."""
    return a[0].numel() * out.size(-1), given(a, "bias") * out.numel()


def _packed_linear(a: Args, out: Tensor) -> Cost:
    return _linear({0: a[0], "bias": a[1].bias()}, out)


def _grouped(a: Args, out: Tensor) -> Cost:
    # Each row meets one group's matrix, unless the groups split the columns on the right.
    left = a[0].shape[1:] if (a[0].dim(), a[1].dim()) == (3, 2) else a[0].shape
    return prod(left) * a[1].shape[-1], given(a, "bias") * out.numel()


def _trilinear(a: Args, out: Tensor) -> Cost:
    """Two contractions: the first operand with the second, then that result with the third."""
    shapes = [list(a[i].shape) for i in range(3)]
    rank = len(shapes[0]) + len(a["expand1"])
    for shape, name in zip(shapes, ("expand1", "expand2", "expand3"), strict=True):
        for dim in sorted(d % rank for d in a[name]):
            shape.insert(dim, 1)
    pair = torch.broadcast_shapes(shapes[0], shapes[1])
    summed = {d % rank for d in a["sumdim"]} & {d % rank for d in a["expand3"]}
    reduced = [1 if dim in summed else size for dim, size in enumerate(pair)]
    return prod(pair) + prod(torch.broadcast_shapes(reduced, shapes[2])), 0


def _distances(a: Args, out: Tensor) -> Cost:
    terms = out.numel() * a[0].shape[-1]
    return (terms, terms + out.numel()) if a.get("p", 2) == 2 else (0, 3 * terms + out.numel())


# Convolutions


def _conv_macs(x: Tensor, weight: Tensor, y: Tensor, transposed: bool) -> int:
    return (x if transposed else y).numel() * prod(weight.shape[1:])


def _conv(a: Args, out: Tensor) -> Cost:
    return _conv_macs(a[0], a[1], out, a.get("transposed", False)), given(a, "bias") * out.numel()


def _transposed_conv(a: Args, out: Tensor) -> Cost:
    return _conv({**a, "transposed": True}, out)


def _conv_backward(a: Args, out: Tensor) -> Cost:
    wanted = a["output_mask"]
    return sum(wanted[:2]) * _conv_macs(a[1], a[2], a[0], a["transposed"]), wanted[2] * a[0].numel()


def _packed_conv(a: Args, out: Tensor) -> Cost:
    packed = next(value for value in a.values() if isinstance(value, torch.ScriptObject))
    weight, bias = packed.unpack()  # type: ignore[attr-defined]
    transposed = packed.transpose()  # type: ignore[attr-defined]
    return _conv({0: a[0], 1: weight, "bias": bias, "transposed": transposed}, out)


def _deformable_conv(a: Args, out: Tensor) -> Cost:
    # torchvision always passes a bias, of zeros if need be. Each sample is a bilinear interpolation.
    samples = out.numel() // out.shape[1] * a[0].shape[1] * prod(a[1].shape[2:])
    return _conv_macs(a[0], a[1], out, False), out.numel() + (8 + a["use_mask"]) * samples


# Attention


def _attend(heads: int, queries: int, keys: int, width: int, value_width: int, extra: int) -> Cost:
    """torch's math backend: scale q and k, multiply, softmax (plus `extra` for each score), multiply."""
    scores = heads * queries * keys
    return scores * (width + value_width), heads * (queries + keys) * width + scores * (SOFTMAX + extra)


def _score_flops(a: Args) -> int:
    masked = given(a, "attn_mask", "attn_bias", "bias", "mask") or a.get("is_causal") or a.get("custom_mask_type")
    return bool(masked) + DROPOUT * (a.get("dropout_p", 0) > 0)


def _sdpa(a: Args, out: Tensor) -> Cost:
    """Operands of shape (batch, heads, length, width). Shared key heads work once for each query head."""
    return _total(
        _attend(prod(q[:-2]), q[-2], k[-2], q[-1], v[-1], _score_flops(a))
        for q, k, v in zip(_shapes(a[0]), _shapes(a[1]), _shapes(a[2]), strict=True)
    )


def _sdpa_backward(a: Args, out: Tensor) -> Cost:
    q, k, v = a["query"].shape, a["key"].shape, a["value"].shape
    extra = SOFTMAX_BACKWARD - SOFTMAX + DROPOUT * (a["dropout_p"] > 0)
    macs, other = _attend(prod(q[:-2]), q[-2], k[-2], q[-1], v[-1], extra)
    return 2 * macs, other


def _varlen_attention(a: Args, out: Tensor) -> Cost | None:
    """Operands of shape (batch, length, heads, width), or sequences laid end to end with their offsets."""
    q, k, v = a["query"].shape, a["key"].shape, a["value"].shape
    offsets = a.get("cum_seq_q", a.get("cu_seqlens_q")), a.get("cum_seq_k", a.get("cu_seqlens_k"))
    if given(a, "seqused_k", "seqlen_k", "block_table"):
        return None
    if offsets[0] is None:
        return _attend(q[0] * q[2], q[1], k[1], q[3], v[3], _score_flops(a))
    lengths = zip(*(x.diff().tolist() for x in offsets), strict=True)  # type: ignore[union-attr]
    return _total(_attend(q[-2], n, m, q[-1], v[-1], _score_flops(a)) for n, m in lengths)


def _multi_head(a: Args, out: Tensor) -> Cost:
    """Self-attention, the only kind that torch's layers send to these kernels."""
    width, heads = a["embed_dim"], a.get("num_head") or a["num_heads"]
    costs = []
    for shape in _shapes(a[0]):
        batch, length = prod(shape[:-2]), shape[-2]
        costs.append(_attend(batch * heads, length, length, width // heads, width // heads, _score_flops(a)))
        if a.get("need_weights"):  # Here the unfused layer scales q alone, and may average the heads.
            costs.append((0, batch * length * (a["average_attn_weights"] * heads * length - width)))
    return _total([*costs, (4 * width * a[0].numel(), 4 * a[0].numel())])


def _encoder_layer(a: Args, out: Tensor) -> Cost:
    elements, hidden = a[0].numel(), a["ffn_weight_1"].shape[0]
    # The first bias and the activation; then the second bias, two residuals and two affine norms.
    other = 2 * hidden * (elements // a["embed_dim"]) + (3 + 2 * (NORM + 2)) * elements
    return _total([_multi_head(a, out), (2 * hidden * elements, other)])


# Recurrent layers: the number of gates, and the FLOPs of one step for each hidden unit, biases aside.

_PLAIN, _LSTM, _GRU = (1, 2), (4, 13), (3, 10)


def _steps(cell: Cost, x: Tensor, hidden: int, biased: bool, layers: int = 1, ways: int = 1, proj: int = 0) -> Cost:
    (gates, flops), steps, state = cell, prod(x.shape[:-1]) * ways, proj or hidden
    inputs = x.shape[-1] + (layers - 1) * ways * state
    macs = hidden * (gates * (inputs + layers * state) + layers * proj)
    return steps * macs, steps * layers * hidden * (flops + 2 * gates * biased)


def _stack(cell: Cost, a: Args, hidden: int, biased: bool) -> Cost:
    layers, ways, proj = a["num_layers"], 1 + a["bidirectional"], a.get("proj_size", 0)
    between = (layers - 1) * ways * prod(a[0].shape[:-1]) * (proj or hidden)
    dropout = DROPOUT * between if a["train"] and a["dropout"] else 0
    return _total([_steps(cell, a[0], hidden, biased, layers, ways, proj), (0, dropout)])


def _cudnn_rnn(a: Args, out: Tensor) -> Cost:
    biased = any(weight.dim() == 1 for weight in a["weight"])
    return _stack((_PLAIN, _PLAIN, _LSTM, _GRU)[a["mode"]], a, a["hidden_size"], biased)


def _layers_of(cell: Cost) -> Formula:
    return lambda a, out: _stack(cell, a, first(a["hx"]).shape[-1], a["has_biases"])


def _quantized_cell(cell: Cost) -> Formula:
    return lambda a, out: _steps(cell, a[0], first(out).shape[-1], a["w_ih"].bias() is not None)


def _fused_gates(cell: Cost) -> Formula:
    return lambda a, out: (0, a[2].numel() * (cell[1] + cell[0] * given(a, "input_bias", "hidden_bias")))


ATTENTION = table(
    {
        """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
        _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps
        higher_order.flex_attention""": _sdpa,
        """_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward
        _scaled_dot_product_efficient_attention_backward
        _scaled_dot_product_cudnn_attention_backward""": _sdpa_backward,
        """_flash_attention_forward _flash_attention_forward_no_dropout_inplace
        _efficient_attention_forward""": _varlen_attention,
        "_cudnn_attention_forward": lambda a, out: (_sdpa if a[0].dim() == 4 else _varlen_attention)(a, out),
        "_native_multi_head_attention": _multi_head,
        "_transformer_encoder_layer_fwd": _encoder_layer,
    }
)

FORMULAS = ATTENTION | table(
    {
        "mm bmm mv dot vdot _int_mm hspmm _sparse_sparse_matmul _sparse_mm_reduce_impl": lambda a, out: (
            _product(a[0], a[1], out),
            0,
        ),
        "matmul quantized.matmul": lambda a, out: (
            _product(a[0], a[1], out) if out.is_nested else out.numel() * a[0].shape[-1],
            0,
        ),
        "addmm baddbmm addbmm addmv _sparse_addmm sspaddmm": _add_product,
        "_addmm_activation": _then(_add_product, 1),
        "addr": lambda a, out: (out.numel(), max(_epilogue(a) - 1, 0) * out.numel()),
        "sparse_sampled_addmm": lambda a, out: (stored(out) * a[1].shape[-1], _epilogue(a) * stored(out)),
        """linear mkldnn_linear _scaled_mm _scaled_mm_v2 _weight_int8pack_mm _weight_int4pack_mm
        _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit
        _mixed_dtypes_linear quantized.linear_dynamic_fp16_unpacked_weight
        onednn.qlinear_pointwise""": _linear,
        "quantized.linear quantized.linear_dynamic quantized.linear_dynamic_fp16": _packed_linear,
        """quantized.linear_relu quantized.linear_relu_dynamic quantized.linear_relu_dynamic_fp16
        quantized.linear_leaky_relu quantized.linear_tanh""": _then(_packed_linear, 1),
        "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 transformers.grouped_mm_fallback": _grouped,
        "_trilinear": _trilinear,
        "_cdist_forward _euclidean_dist _pdist_forward": _distances,
        "affine_grid_generator cudnn_affine_grid_generator": lambda a, out: (out.numel() * a[0].shape[-1], 0),
        """convolution _convolution convolution_overrideable cudnn_convolution miopen_convolution
        mkldnn_convolution _mps_convolution _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d
        slow_conv_dilated3d _conv_depthwise2d conv_depthwise3d _nnpack_spatial_convolution""": _conv,
        "cudnn_convolution_transpose slow_conv_transpose2d slow_conv_transpose3d": _transposed_conv,
        "cudnn_convolution_relu": _then(_conv, 1),
        "cudnn_convolution_add_relu": _then(_conv, 2),
        "conv_tbc": lambda a, out: (out.numel() * prod(a[1].shape[:2]), out.numel()),
        "convolution_backward": _conv_backward,
        **{
            f"quantized.conv{rank}d{kind} quantized.conv_transpose{rank}d{kind}": _packed_conv
            for rank in "123"
            for kind in ("", "_dynamic")
        },
        """quantized.conv1d_relu quantized.conv2d_relu quantized.conv3d_relu
        quantized.conv2d_add""": _then(_packed_conv, 1),
        "quantized.conv2d_add_relu": _then(_packed_conv, 2),
        "torchvision.deform_conv2d": _deformable_conv,
        "mkldnn_rnn_layer": lambda a, out: _steps(_LSTM, a[0], a["hidden_size"], a["has_biases"]),
        "_cudnn_rnn miopen_rnn": _cudnn_rnn,
        "quantized_lstm _lstm_mps": _layers_of(_LSTM),
        "quantized_gru": _layers_of(_GRU),
        "_thnn_fused_lstm_cell": _fused_gates(_LSTM),
        "_thnn_fused_gru_cell": _fused_gates(_GRU),
        "quantized.quantized_lstm_cell_dynamic": _quantized_cell(_LSTM),
        "quantized.quantized_gru_cell_dynamic": _quantized_cell(_GRU),
        """quantized.quantized_rnn_tanh_cell_dynamic
        quantized.quantized_rnn_relu_cell_dynamic""": _quantized_cell(_PLAIN),
    }
)
