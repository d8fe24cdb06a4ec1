"""The cost of matrix products and convolutions.

A fused kernel costs exactly what the ops that it replaces would, so that a count does not depend on the
device or the grad mode that selected the kernel.
"""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from graphprof.meters.costs.elementwise import Args, Cost, Formula, first, given, sample_shapes, stored, table, total


def _then(formula: Formula, flops: int) -> Formula:
    """`formula` with an activation or a residual add fused onto its result."""

    def fused(a: Args, out: Tensor) -> Cost | None:
        cost = formula(a, out)
        return cost and (cost[0], cost[1] + flops * out.numel())

    return fused


# Matrix products


def _product(left: Tensor, right: Tensor, out: Tensor) -> int:
    if left.is_nested:
        return sum(prod(o) * s[-1] for o, s in zip(sample_shapes(out), sample_shapes(left), strict=True))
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


def values_per_element(x: Tensor) -> int:
    """torch keeps FP4 values in pairs."""
    return 2 if x.dtype is torch.float4_e2m1fn_x2 else 1


def _linear(a: Args, out: Tensor) -> Cost:
    """Read from the input and the result alone, as the weight may be packed."""
    out = first(out)
    return a[0].numel() * values_per_element(a[0]) * out.size(-1), given(a, "bias") * out.numel()


def _packed_linear(a: Args, out: Tensor) -> Cost:
    return _linear({0: a[0], "bias": a["W_prepack"].bias()}, out)


def _linear_backward(a: Args, out: Tensor) -> Cost:
    wanted, gradient = a["output_mask"], a["grad_output"].numel()
    return sum(wanted[:2]) * gradient * a["weight"].shape[1], wanted[2] * gradient


def _two_of_four(dense: str) -> Formula:
    """The sparse operand, on the left, stores half its entries."""

    def formula(a: Args, out: Tensor) -> Cost:
        added = _epilogue(a) if "beta" in a else given(a, "bias", "alpha")
        return out.numel() * a[dense].shape[0] // 2, added * out.numel()

    return formula


def _two_of_four_linear(a: Args, out: Tensor) -> Cost:
    macs, bias = _linear(a, out)
    return macs // 2, bias + (a.get("activation") not in (None, "none")) * out.numel()


def _substitute(a: Args, out: Tensor) -> Cost:
    """A triangular solve. Each unknown takes in those before it, and is divided by the diagonal."""
    solution = first(out)
    size = solution.shape[-2 if a.get("left", True) else -1]
    return solution.numel() * (size - 1) // 2, 0 if a.get("unitriangular") else solution.numel()


def _grouped(a: Args, out: Tensor) -> Cost:
    # Each row meets one group's matrix, unless the groups split the columns on the right.
    left = a[0].shape[1:] if (a[0].dim(), a[1].dim()) == (3, 2) else a[0].shape
    return prod(left) * values_per_element(a[0]) * a[1].shape[-1], given(a, "bias") * out.numel()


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
    wanted, gradient = a["output_mask"], a["grad_output"]
    macs = _conv_macs(a["input" if "input" in a else "self"], a["weight"], gradient, a.get("transposed", False))
    return sum(wanted[:2]) * macs, sum(wanted[2:]) * gradient.numel()


def _packed_conv(a: Args, out: Tensor) -> Cost:
    packed = next(value for value in a.values() if isinstance(value, torch.ScriptObject))
    weight, bias = packed.unpack()  # type: ignore[attr-defined]
    transposed = packed.transpose()  # type: ignore[attr-defined]
    return _conv({0: a[0], 1: weight, "bias": bias, "transposed": transposed}, out)


def _deformable_conv(a: Args, out: Tensor) -> Cost:
    # torchvision always passes a bias, of zeros if need be. Each sample is a bilinear interpolation.
    samples = out.numel() // out.shape[1] * a[0].shape[1] * prod(a[1].shape[2:])
    return _conv_macs(a[0], a[1], out, False), out.numel() + (8 + a["use_mask"]) * samples


FORMULAS = table(
    {
        """mm bmm mv dot vdot _int_mm hspmm _sparse_sparse_matmul
        _sparse_mm_reduce_impl""": lambda a, out: (_product(a[0], a[1], out), 0),
        "_foreach_mm": lambda a, out: (sum(map(_product, a[0], a[1], out)), 0),
        "matmul_backward": lambda a, out: (sum(a["mask"]) * a["grad"].numel() * a["self"].size(-1), 0),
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
        quantized.int4mm_packed_weight_cpu onednn.qlinear_pointwise onednn.linear_dynamic_fp16
        bitsandbytes.gemm_4bit bitsandbytes.gemv_4bit bitsandbytes.int8_linear_matmul bitsandbytes.int8_scaled_mm
        bitsandbytes.int8_mixed_scaled_mm torchao.int_matmul torchao.int_scaled_matmul torchao.da8w4_linear_cpu
        torchao.float8_linear_cpu torchao.mx_fp8_bf16 torchao.swizzle_mm torchao.swizzle_scaled_mm""": _linear,
        "bitsandbytes.int8_mm_dequant": lambda a, out: (0, given(a, "bias") * out.numel()),
        "linear_backward mkldnn_linear_backward": _linear_backward,
        "_sparse_semi_structured_mm _sparse_semi_structured_addmm": _two_of_four("mat2"),
        "_cslt_sparse_mm": _two_of_four("dense_B"),
        """_sparse_semi_structured_linear torchao.rowwise_scaled_linear_sparse_cutlass_f8f8
        float8_sparse.fp8_sparse_mm""": _two_of_four_linear,
        "linalg_solve_triangular triangular_solve": _substitute,
        "cholesky_solve _cholesky_solve_helper": lambda a, out: total([_substitute(a, out)] * 2),
        """quantized.linear quantized.linear_dynamic quantized.linear_dynamic_fp16
        quantized.linear_with_input_q_dq_qweight_dq_output_fp32""": _packed_linear,
        """quantized.linear_relu quantized.linear_relu_dynamic quantized.linear_relu_dynamic_fp16
        quantized.linear_leaky_relu quantized.linear_tanh""": _then(_packed_linear, 1),
        "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 transformers.grouped_mm_fallback": _grouped,
        "_trilinear": _trilinear,
        "_cdist_forward _euclidean_dist _pdist_forward": _distances,
        "affine_grid_generator cudnn_affine_grid_generator": lambda a, out: (out.numel() * a[0].shape[-1], 0),
        "cudnn_affine_grid_generator_backward": lambda a, out: (3 * a[0].numel(), 0),
        """convolution _convolution convolution_overrideable cudnn_convolution miopen_convolution
        mkldnn_convolution _mps_convolution _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d
        slow_conv_dilated3d _conv_depthwise2d conv_depthwise3d _nnpack_spatial_convolution
        miopen_depthwise_convolution""": _conv,
        """cudnn_convolution_transpose miopen_convolution_transpose _mps_convolution_transpose slow_conv_transpose2d
        slow_conv_transpose3d""": _transposed_conv,
        "cudnn_convolution_relu miopen_convolution_relu": _then(_conv, 1),
        "cudnn_convolution_add_relu miopen_convolution_add_relu": _then(_conv, 2),
        "conv_tbc": lambda a, out: (out.numel() * prod(a[1].shape[:2]), out.numel()),
        """convolution_backward convolution_backward_overrideable mps_convolution_backward
        _slow_conv2d_backward""": _conv_backward,
        "mps_convolution_transpose_backward": lambda a, out: _conv_backward({**a, "transposed": True}, out),
        **{
            f"quantized.conv{rank}d{kind} quantized.conv_transpose{rank}d{kind}": _packed_conv
            for rank in "123"
            for kind in ("", "_dynamic")
        },
        """quantized.conv1d_relu quantized.conv2d_relu quantized.conv3d_relu
        quantized.conv2d_add""": _then(_packed_conv, 1),
        "quantized.conv2d_add_relu": _then(_packed_conv, 2),
        "torchvision.deform_conv2d": _deformable_conv,
    }
)
