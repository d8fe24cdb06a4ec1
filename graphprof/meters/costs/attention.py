"""The cost of fused attention kernels, which is that of the ops that they replace."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from torch import Tensor

from graphprof.meters.costs.elementwise import (
    DROPOUT,
    NORM,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    Args,
    Cost,
    Formula,
    given,
    sample_shapes,
    table,
    total,
)

Sizes = tuple[int, int, int, int, int]  # heads, queries, keys, key width, value width


def _attend(heads: int, queries: int, keys: int, width: int, value_width: int, extra: int) -> Cost:
    """torch's math backend: scale q and k, multiply, softmax (plus `extra` for each score), multiply."""
    scores = heads * queries * keys
    return scores * (width + value_width), heads * (queries + keys) * width + scores * (SOFTMAX + extra)


def _score_flops(a: Args) -> int:
    masked = given(a, "attn_mask", "attn_bias", "bias", "mask") or a.get("is_causal") or a.get("custom_mask_type")
    return bool(masked) + DROPOUT * (a.get("dropout_p", 0) > 0)


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> list[Sizes]:
    """Operands of shape (batch, heads, length, width). Shared key heads work once for each query head."""
    samples = zip(*map(sample_shapes, (q, k, v)), strict=True)
    return [(prod(query[:-2]), query[-2], key[-2], query[-1], value[-1]) for query, key, value in samples]


def _sdpa(a: Args) -> list[Sizes]:
    return _heads_first(*(a[name] if name in a else a[at] for at, name in enumerate(("query", "key", "value"))))


def _one_of(a: Args, *names: str) -> Any:
    return next((a[name] for name in names if a.get(name) is not None and a[name].numel()), None)


def _varlen(a: Args) -> list[Sizes]:
    """Operands of shape (batch, length, heads, width), or sequences laid end to end with their offsets."""
    q, k, v = a["query"].shape, a["key"].shape, a["value"].shape
    starts = _one_of(a, "cum_seq_q", "cu_seqlens_q", "cu_seq_q")
    queries = [q[1]] * q[0] if starts is None else starts.diff().tolist()
    if (filled := _one_of(a, "seqused_k", "seqlen_k")) is not None:  # The keys are in a cache with room to spare.
        keys = filled.tolist()
    else:
        keys = [k[1]] * k[0] if starts is None else _one_of(a, "cum_seq_k", "cu_seqlens_k", "cu_seq_k").diff().tolist()
    return [(q[-2], n, m, q[-1], v[-1]) for n, m in zip(queries, keys, strict=True)]


def _cudnn(a: Args) -> list[Sizes]:
    return _sdpa(a) if a["query"].dim() == 4 else _varlen(a)


def _forward(sizes: Callable[[Args], list[Sizes]]) -> Formula:
    return lambda a, out: total(_attend(*sample, _score_flops(a)) for sample in sizes(a))


def _backward(sizes: Callable[[Args], list[Sizes]]) -> Formula:
    def formula(a: Args, out: object) -> Cost:
        extra = SOFTMAX_BACKWARD - SOFTMAX + DROPOUT * (a.get("dropout_p", 0) > 0)
        macs, other = total(_attend(*sample, extra) for sample in sizes(a))
        return 2 * macs, other

    return formula


def _multi_head(a: Args, out: Tensor) -> Cost:
    """Self-attention, the only kind that torch's layers send to these kernels."""
    width, heads = a["embed_dim"], a.get("num_head") or a["num_heads"]
    costs = []
    for shape in sample_shapes(a[0]):
        batch, length = prod(shape[:-2]), shape[-2]
        costs.append(_attend(batch * heads, length, length, width // heads, width // heads, _score_flops(a)))
        if a.get("need_weights"):  # Here the unfused layer scales q alone, and may average the heads.
            costs.append((0, batch * length * (a["average_attn_weights"] * heads * length - width)))
    return total([*costs, (4 * width * a[0].numel(), 4 * a[0].numel())])


def _encoder_layer(a: Args, out: Tensor) -> Cost:
    elements, hidden = a[0].numel(), a["ffn_weight_1"].shape[0]
    # The first bias and the activation; then the second bias, two residuals and two affine norms.
    other = 2 * hidden * (elements // a["embed_dim"]) + (3 + 2 * (NORM + 2)) * elements
    return total([_multi_head(a, out), (2 * hidden * elements, other)])


FORMULAS = table(
    {
        """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
        _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps
        _triton_scaled_dot_attention higher_order.flex_attention torchao.qscaled_dot_product""": _forward(_sdpa),
        """_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward
        _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward
        _scaled_dot_product_fused_attention_overrideable_backward
        higher_order.flex_attention_backward""": _backward(_sdpa),
        """_flash_attention_forward _flash_attention_forward_no_dropout_inplace _efficient_attention_forward
        torch_attn._varlen_attn torch_attn._varlen_attn_out""": _forward(_varlen),
        "_flash_attention_backward _efficient_attention_backward torch_attn._varlen_attn_backward": _backward(_varlen),
        "_cudnn_attention_forward": _forward(_cudnn),
        "_cudnn_attention_backward": _backward(_cudnn),
        "_native_multi_head_attention _triton_multi_head_attention": _multi_head,
        "_transformer_encoder_layer_fwd": _encoder_layer,
    }
)
