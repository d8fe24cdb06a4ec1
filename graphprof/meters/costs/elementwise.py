"""The cost of work that holds no product: elementwise ops, reductions, norms, pooling and resampling.

A formula takes an op's arguments, by position and by schema name, and its result. It returns the MACs and
the other FLOPs. docs/counting.md prints the same table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import log2, prod
from typing import Any

import torch
from torch import Tensor

from graphprof.tracing.shapes import arrays_in

Args = dict[int | str, Any]
Cost = tuple[int, int]
Formula = Callable[[Args, Any], Cost | None]

SOFTMAX = 5  # max, subtract, exp, sum, divide
SOFTMAX_BACKWARD = 4
NORM = 5  # mean 1, variance 2, subtract, divide
DROPOUT = 2  # mask, rescale


def table(rows: dict[str, Callable[..., Cost | None]]) -> dict[str, Callable[..., Cost | None]]:
    """Spread rows keyed by several op names into one row a name."""
    return {name: formula for names, formula in rows.items() for name in names.split()}


def first(out: Tensor | tuple[Tensor, ...] | list[Tensor]) -> Tensor:
    return out[0] if isinstance(out, (tuple, list)) else out


def total(costs: Iterable[Cost]) -> Cost:
    listed = list(costs)
    return sum(macs for macs, _ in listed), sum(other for _, other in listed)


def sample_shapes(x: Tensor) -> Sequence[Sequence[int]]:
    """The shape of each sample of a nested tensor, or the one shape of any other."""
    return x._nested_tensor_size().tolist() if x.is_nested else [x.shape]


def stored(x: Tensor) -> int:
    """The elements that a kernel visits: of a sparse tensor, only those it stores."""
    if x.layout is torch.strided or x.is_mkldnn:
        return x.numel()
    return (x._values() if x.is_sparse else x.values()).numel()


def floats(x: Tensor) -> int:
    """As `stored`, but arithmetic on indices and masks is bookkeeping and counts as none."""
    dtype = x.dtype
    return stored(x) if dtype.is_floating_point or dtype.is_complex or x.is_quantized else 0


def given(a: Args, *names: str) -> int:
    return len([name for name in names if a.get(name) is not None])


def per_output(flops: int) -> Formula:
    return lambda a, out: (0, flops * floats(first(out)))


def per_input(flops: int, which: int | str = 0) -> Formula:
    return lambda a, out: (0, flops * floats(a[which]))


def _norm(a: Args, out: Tensor) -> Cost:
    return 0, (NORM + given(a, "weight", "bias")) * a[0].numel()


def _batch_norm(a: Args, out: Tensor) -> Cost:
    # Running statistics and the affine part fold into one scale and one shift.
    return _norm(a, out) if a["training"] else (0, 2 * a[0].numel())


def _rms_norm(a: Args, out: Tensor) -> Cost:
    rows = a[0].numel() // prod(a["normalized_shape"])
    return 0, (3 + given(a, "weight")) * a[0].numel() + 2 * rows


def _pool(rank: int, source: int | None = None) -> Formula:
    def formula(a: Args, out: Tensor) -> Cost:
        kernel = a["kernel_size"]
        window = kernel[0] ** rank if len(kernel) == 1 else prod(kernel)
        return 0, window * (first(out) if source is None else a[source]).numel()

    return formula


def _adaptive_pool(a: Args, out: Tensor) -> Cost:
    rank, shape = len(a["output_size"]), first(out).shape
    # Neighbouring windows overlap where a size does not divide.
    spans = (
        sum(-(-(i + 1) * size // bins) - i * size // bins for i in range(bins))
        for size, bins in zip(a[0].shape[-rank:], shape[-rank:], strict=True)
    )
    return 0, prod(shape[:-rank]) * prod(spans)


def _grid_sample(a: Args, out: Tensor) -> Cost:
    taps = (2, 0, 4)[a.get("interpolation_mode", 0)] ** (out.dim() - 2)  # linear, nearest, cubic
    return 0, 2 * taps * out.numel()


def _antialiased(support: int) -> Formula:
    def formula(a: Args, out: Tensor) -> Cost:
        sizes = zip(a[0].shape[2:], out.shape[2:], strict=True)
        return 0, round(2 * out.numel() * prod(support * max(1, old / new) for old, new in sizes))

    return formula


def _fft(a: Args, out: Tensor) -> Cost:
    signal = a[0] if out.is_complex() else out
    length = prod(signal.shape[dim] for dim in a["dim"])
    return 0, round((5 if signal.is_complex() else 2.5) * signal.numel() * log2(length))


def _scatter(a: Args, out: Tensor) -> Cost:
    return 0, a["index"].numel() if floats(out) else 0


def _index_put(a: Args, out: Tensor) -> Cost:
    return 0, floats(a["values"]) if a["accumulate"] else 0


def _embedding_bag(a: Args, out: Tensor) -> Cost:
    elements = a["indices"].numel() * first(out).shape[-1]
    return (elements, 0) if given(a, "per_sample_weights") else (0, elements)


def _roi_align(a: Args, out: Tensor) -> Cost:
    """Four taps for each sample; without a fixed ratio, the samples in a bin follow the size of its box."""
    out, ratio = first(out), a["sampling_ratio"]
    if ratio > 0 or not out.numel():
        return 0, 8 * ratio**2 * out.numel()
    sides = (a["rois"][:, 3:] - a["rois"][:, 1:3]).cpu() * a["spatial_scale"]
    sides = sides.clamp(min=0 if a.get("aligned", True) else 1)
    samples = (sides / torch.tensor([a["pooled_width"], a["pooled_height"]])).ceil().prod(1).long().sum()
    return 0, 8 * int(samples) * prod(out.shape[1:])


def _reduce_across_ranks(position: int) -> Formula:
    """As for `sum`: 1 for each element that this rank puts in."""
    return lambda a, out: (0, sum(map(floats, arrays_in(a[position]))))


# Every other op that torch tags as pointwise costs 1 for each element of its result.
FORMULAS = table(
    {
        """hardswish floor_divide _prelu_kernel log_sigmoid_forward rrelu_with_noise elu celu gelu hardtanh
        leaky_relu threshold mish silu abs hardsigmoid softplus hardshrink softshrink elu_backward
        hardswish_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward softplus_backward
        log_sigmoid_backward mish_backward glu_backward hardshrink_backward softshrink_backward
        _prelu_kernel_backward rrelu_with_noise_backward
        quantized.add quantized.mul quantized.add_scalar quantized.mul_scalar quantized.cat_relu
        quantized.relu6 quantized.hardswish quantized.leaky_relu quantized.elu quantized.celu quantized.prelu
        quantized.sigmoid quantized.threshold quantized.clamp""": per_output(1),
        """addcmul addcdiv glu _add_relu native_dropout_backward _masked_scale quantized.add_relu quantized.mul_relu
        quantized.add_scalar_relu quantized.mul_scalar_relu""": per_output(2),
        "lerp linalg_cross polar": per_output(3),
        "native_dropout _fused_dropout": lambda a, out: (0, 0 if a.get("train") is False else DROPOUT * a[0].numel()),
        """sum nansum mean prod amax amin max min cumsum cumprod cummax cummin _sparse_sum
        segment_reduce""": per_input(1),
        "aminmax linalg_vector_norm linalg__powsum norm native_norm": per_input(2),
        "var std var_mean std_mean dist renorm": per_input(3),
        "embedding_renorm": lambda a, out: (0, 3 * a["indices"].numel() * a[0].shape[-1]),
        "logsumexp logcumsumexp _logcumsumexp": per_input(4),
        "trace": lambda a, out: (0, min(a[0].shape) * floats(out)),
        """_softmax _log_softmax _safe_softmax softmax log_softmax _sparse_softmax _sparse_log_softmax
        _nested_tensor_softmax_with_shape quantized.softmax""": per_input(SOFTMAX),
        "_masked_softmax": per_input(SOFTMAX + 1),
        "_softmax_backward_data _log_softmax_backward_data _masked_softmax_backward": per_input(SOFTMAX_BACKWARD),
        """native_layer_norm native_group_norm _batch_norm_with_update quantized.layer_norm
        quantized.group_norm quantized.instance_norm""": _norm,
        "native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm": _batch_norm,
        """_native_batch_norm_legit_no_training _batch_norm_no_update quantized_batch_norm
        quantized.batch_norm quantized.batch_norm1d quantized.batch_norm2d
        quantized.batch_norm3d""": per_input(2),
        """quantized.batch_norm_relu quantized.batch_norm1d_relu quantized.batch_norm2d_relu
        quantized.batch_norm3d_relu""": per_input(3),
        """native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
        batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward""": per_input(2 * NORM),
        # SyncBatchNorm's steps add up to a batch norm in training.
        "batch_norm_stats batch_norm_update_stats": per_input(3),
        "batch_norm_elemt": lambda a, out: (0, (NORM - 3 + given(a, "weight", "bias")) * a[0].numel()),
        "batch_norm_backward_reduce batch_norm_backward_elemt": per_input(NORM),
        "_fused_rms_norm": _rms_norm,
        "_fused_rms_norm_backward _weight_norm_interface_backward": per_input(2 * NORM),
        "_transform_bias_rescale_qkv": lambda a, out: (0, a[0].numel() + first(out).numel()),
        """c10d.allreduce c10d.allreduce_coalesced c10d.reduce _c10d_functional.all_reduce
        _c10d_functional.all_reduce_coalesced _c10d_functional.reduce_scatter_tensor
        _c10d_functional.reduce_scatter_tensor_coalesced _c10d_functional.reduce_scatter_tensor_out
        _c10d_functional_autograd.reduce_scatter_tensor""": _reduce_across_ranks(0),
        "c10d.reduce_scatter c10d._reduce_scatter_base c10d.reduce_scatter_tensor_coalesced": _reduce_across_ranks(1),
        "_weight_norm_interface": lambda a, out: (0, 3 * a[0].numel() + a[1].numel()),
        "quantized_max_pool1d quantized.max_pool1d": _pool(1),
        """avg_pool2d max_pool2d max_pool2d_with_indices fractional_max_pool2d mkldnn_max_pool2d
        quantized_max_pool2d quantized.max_pool2d""": _pool(2),
        """avg_pool3d max_pool3d_with_indices fractional_max_pool3d mkldnn_max_pool3d
        quantized_max_pool3d""": _pool(3),
        "avg_pool2d_backward": _pool(2, source=0),
        "avg_pool3d_backward": _pool(3, source=0),
        """_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d
        adaptive_max_pool2d adaptive_max_pool3d mkldnn_adaptive_avg_pool2d""": _adaptive_pool,
        """max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward
        adaptive_max_pool3d_backward embedding_dense_backward upsample_nearest1d_backward
        upsample_nearest2d_backward upsample_nearest3d_backward unfold_backward col2im max_pool2d_backward
        _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward
        reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
        replication_pad2d_backward replication_pad3d_backward""": per_input(1),
        "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward": per_output(1),
        "upsample_linear1d": per_output(4),
        "upsample_linear1d_backward": per_input(4),
        "upsample_trilinear3d_backward": per_input(16),
        "upsample_bicubic2d_backward": per_input(32),
        "upsample_bilinear2d": per_output(8),
        "upsample_bilinear2d_backward": per_input(8),
        "upsample_trilinear3d": per_output(16),
        "upsample_bicubic2d": per_output(32),
        "_upsample_bilinear2d_aa": _antialiased(2),
        "_upsample_bicubic2d_aa": _antialiased(4),
        "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler": _grid_sample,
        """grid_sampler_2d_backward grid_sampler_3d_backward
        cudnn_grid_sampler_backward""": lambda a, out: total([_grid_sample(a, a["grad_output"])] * 2),
        "_fft_c2c _fft_r2c _fft_c2r": _fft,
        "scatter_add scatter_reduce": _scatter,
        "scatter": lambda a, out: _scatter(a, out) if "reduce" in a else (0, 0),
        "index_add index_reduce": per_input(1, "source"),
        "index_put _index_put_impl _unsafe_index_put": _index_put,
        """_embedding_bag _embedding_bag_forward_only quantized.embedding_bag_byte
        quantized.embedding_bag_4bit quantized.embedding_bag_byte_rowwise_offsets
        quantized.embedding_bag_4bit_rowwise_offsets""": (_embedding_bag),
        """nll_loss_forward nll_loss2d_forward nll_loss_backward
        nll_loss2d_backward""": lambda a, out: (0, a["target"].numel()),
        "mse_loss smooth_l1_loss huber_loss": per_input(3),
        "mse_loss_backward smooth_l1_loss_backward huber_loss_backward": per_output(3),
        "binary_cross_entropy binary_cross_entropy_with_logits": per_input(8),
        "binary_cross_entropy_backward": per_output(8),
        "torchvision.roi_align torchvision.ps_roi_align": _roi_align,
    }
)
