"""Kernels that need an accelerator or another library: each costs what the plain ops that it replaces do."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchgen
from test_op_counts import KV, Q, aten, count, meta, sdpa
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphprof.meters.costs import rules
from graphprof.meters.costs.kernels import never_reaches_a_rule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


def price(name, result=None, **arguments):
    """By the op's rule, with the arguments placed as its schema has them. The rest get their defaults, or None."""
    namespace, _, op = name.rpartition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), op, None)
    if packet is None:
        pytest.skip(f"this torch has no {name}")
    schema = getattr(packet, "output_mask" if "output_mask" in packet.overloads() else "default")._schema
    assert set(arguments) <= {argument.name for argument in schema.arguments}
    values = {a: arguments.get(a.name, a.default_value) for a in schema.arguments}
    args, kwargs = [v for a, v in values.items() if not a.kwarg_only], {a.name: v for a, v in values.items()}
    is_free, rule = rules.find(name, schema, is_view=False)
    return (0, 0) if is_free else rule(tuple(args), kwargs, result)


def add(*costs):
    return tuple(map(sum, zip(*costs, strict=True)))


def backward(function, *shapes):
    out = function(*(randn(shape, requires_grad=True) for shape in shapes))
    out = out[0] if isinstance(out, tuple) else out
    return count(out.backward, torch.ones_like(out))


def native_ops():
    """Each op in torch's own list, with the backends that have a kernel for it. A CPU build lists them all."""
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    for entry in re.sub("#.*", "", text).split("\n- func: ")[1:]:
        name, _, overload = entry.partition("(")[0].partition(".")
        backends = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, ]+):", entry, re.MULTILINE)))
        op = getattr(getattr(aten, name), overload or "default")
        if not never_reaches_a_rule(op):
            yield name, op, set(backends)


def lacks_a_rule(name, op):
    return rules.find(name, op._schema, op.is_view or rules.only_looks(name)) == (False, None)


def test_every_kernel_that_only_an_accelerator_has_is_priced():
    ops = list(native_ops())
    portable = {name for name, _, backends in ops if any("CPU" in b or "Composite" in b for b in backends)}
    only = {name: op for name, op, on in ops if on & {"CUDA", "MPS", "XPU"} and name not in portable}
    assert {"_flash_attention_backward", "_cslt_sparse_mm", "batch_norm_stats", "_lstm_mps"} <= set(only)
    documented = r"\w+_ctc_loss|_foreach_\w+|_fused_(adam|adamw|sgd|adagrad)_|_cslt_sparse_mm_search"
    assert [name for name, op in only.items() if lacks_a_rule(name, op) and not re.fullmatch(documented, name)] == []


def test_every_product_attention_and_norm_is_priced():
    kinds = re.compile(r"mm(_|$)|matmul|linear(_|$)|conv(olution|\dd|_)|attention|_norm(_|$)|rnn|lstm|gru")
    missing = {name for name, op, _ in native_ops() if kinds.search(name) and lacks_a_rule(name, op)}
    assert missing <= {
        "_compute_linear_combination",  # A step of matrix_exp.
        "_cslt_sparse_mm_search",  # It times many products to choose a kernel.
        "_foreach_norm",
        "_sparse_mm_reduce_impl_backward",
        "mkldnn_linear_backward_input",  # These two run inside mkldnn_linear_backward.
        "mkldnn_linear_backward_weights",
    }


def test_fp4_products_count_both_values_of_a_pair():
    fp4, scale = {"dtype": torch.float4_e2m1fn_x2}, meta(128 * 4, dtype=torch.float8_e4m3fn)
    left, right = meta(128, 32, **fp4), meta(128, 32, **fp4).T
    assert count(torch._scaled_mm, left, right, scale, scale, out_dtype=torch.bfloat16) == (128 * 64 * 128, 0)
    grouped = price("_scaled_grouped_mm", meta(128, 16), self=left, mat2=meta(4, 32, 16, **fp4))
    assert grouped == (128 * 64 * 16, 0)
    assert price("_scaled_mm_v2", meta(128, 128), self=left, mat2=right) == (128 * 64 * 128, 0)


def test_two_of_four_products_count_the_stored_half():
    half, packed, marks, dense = 32 * 64 * 16 // 2, meta(32, 32), meta(32, 4, dtype=torch.int16), meta(64, 16)
    assert count(aten._sparse_semi_structured_mm, packed, marks, dense) == (half, 0)
    assert count(aten._sparse_semi_structured_addmm, meta(32), packed, marks, dense) == (half, 32 * 16)
    assert count(aten._sparse_semi_structured_linear, meta(16, 64), packed, marks, bias=meta(32)) == (half, 32 * 16)
    for shape in ((32, 16), (16, 32)):  # The result may be transposed.
        assert price("_cslt_sparse_mm", meta(*shape), dense_B=dense, bias=meta(32)) == (half, 32 * 16)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize(
    ("name", "heads_first"),
    [
        ("_flash_attention_backward", False),
        ("_efficient_attention_backward", False),
        ("_cudnn_attention_backward", True),
        ("_scaled_dot_product_fused_attention_overrideable_backward", True),
    ],
)
def test_attention_backward_costs_what_the_math_backend_does(name, heads_first, dropout_p):
    with sdpa_kernel(SDPBackend.MATH):
        macs, other = backward(sdpa(dropout_p=dropout_p), Q, KV, KV)
    q, kv = (meta(*shape) if heads_first else meta(*shape).transpose(1, 2) for shape in (Q, KV))
    # The CPU's dropout saves its mask already rescaled, where a fused kernel masks and rescales again.
    extra = 2 * 4 * 5 * 7 if dropout_p else 0
    assert price(name, query=q, key=kv, value=kv, dropout_p=dropout_p) == (macs, other + extra)


def test_variable_length_attention_costs_its_sequences():
    pytest.importorskip("torch.nn.attention.varlen")
    shapes = [[(1, 2, n, 8), (1, 2, m, 8), (1, 2, m, 8)] for n, m in ((3, 4), (5, 6))]
    forward = add(*(count(sdpa(), *map(randn, sample)) for sample in shapes))
    operands = {"query": meta(8, 2, 8), "key": meta(10, 2, 8), "value": meta(10, 2, 8)}
    starts_q, starts_k = torch.tensor([0, 3, 8]), torch.tensor([0, 4, 10])
    assert price("torch_attn._varlen_attn", **operands, cu_seq_q=starts_q, cu_seq_k=starts_k) == forward
    gradients = add(*(backward(sdpa(), *sample) for sample in shapes))
    assert price("torch_attn._varlen_attn_backward", **operands, cu_seq_q=starts_q, cu_seq_k=starts_k) == gradients
    for name in ("_flash_attention_backward", "_cudnn_attention_backward"):
        assert price(name, **operands, cum_seq_q=starts_q, cum_seq_k=starts_k, dropout_p=0.0) == gradients
    pages = {**operands, "key": meta(9, 16, 2, 8), "value": meta(9, 16, 2, 8), "seqused_k": torch.tensor([4, 6])}
    assert price("_flash_attention_forward", **pages, cum_seq_q=starts_q, dropout_p=0.0) == forward


def test_sync_batch_norm_costs_what_batch_norm_does():
    x, scale = meta(3, 4, 5), meta(4)
    steps = [
        price("batch_norm_stats", input=x),
        price("batch_norm_gather_stats_with_counts", input=x),
        price("batch_norm_elemt", input=x, weight=scale, bias=scale),
    ]
    assert add(*steps) == count(nn.BatchNorm1d(4), randn(3, 4, 5)) == (0, 7 * 60)
    steps = [price(f"batch_norm_backward_{step}", grad_out=x, input=x) for step in ("reduce", "elemt")]
    assert add(*steps) == backward(nn.BatchNorm1d(4), (3, 4, 5)) == (0, 10 * 60)
    assert price("_fused_rms_norm_backward", grad_out=x, input=x) == (0, 10 * 60)


def test_mps_and_rocm_products_cost_what_the_cpu_does():
    everything = [True] * 3
    x, weight, y = meta(2, 3, 4), meta(6, 4), meta(2, 3, 6)
    expected = backward(nn.Linear(4, 6), x.shape)
    assert price("linear_backward", self=x, grad_output=y, weight=weight, output_mask=everything) == expected
    expected = backward(torch.matmul, x.shape, (2, 4, 6))
    assert price("matmul_backward", grad=y, self=x, other=meta(2, 4, 6), mask=[True] * 2) == expected

    x, weight, y = meta(1, 4, 5, 5), meta(6, 4, 3, 3), meta(1, 6, 3, 3)
    expected = backward(nn.Conv2d(4, 6, 3), x.shape)
    for name in ("mps_convolution_backward", "_slow_conv2d_backward"):
        assert price(name, self=x, grad_output=y, weight=weight, output_mask=everything) == expected
    operands = {"input": x, "grad_output": y, "weight": weight, "output_mask": everything, "transposed": False}
    assert price("convolution_backward_overrideable", **operands) == expected
    expected = count(nn.Sequential(nn.Conv2d(4, 6, 3, bias=False), nn.ReLU()), randn(x.shape))
    assert price("miopen_convolution_relu", y, self=x, weight=weight) == expected

    transposed = nn.ConvTranspose2d(6, 4, 3, bias=False)
    for name in ("miopen_convolution_transpose", "_mps_convolution_transpose"):
        assert price(name, x, self=y, weight=weight) == count(transposed, randn(y.shape))
    operands = {"self": y, "grad_output": x, "weight": weight, "output_mask": [True] * 2}
    assert price("mps_convolution_transpose_backward", **operands) == backward(transposed, y.shape)


def test_recurrent_backward_kernels_double_the_products():
    lstm, x = nn.LSTM(4, 6, 2), meta(5, 2, 4)
    macs, other = count(lstm, randn(x.shape))
    assert backward(lstm, x.shape)[0] in (2 * macs, 2 * macs - 2 * 2 * 24 * 6)  # Unfused, the first state gets none.
    shared = {"input": x, "num_layers": 2, "bidirectional": False, "train": True, "dropout": 0.0}
    cudnn = {**shared, "weight": [meta(*p.shape) for p in lstm.parameters()], "mode": 2, "hidden_size": 6}
    assert price("miopen_rnn_backward", **cudnn, output_mask=[True] * 4) == (2 * macs, 2 * other)
    assert price("_cudnn_rnn_backward", **cudnn, proj_size=0, output_mask=[True] * 3 + [False]) == (macs, 2 * other)
    assert price("lstm_mps_backward", **shared, hx=[meta(2, 2, 6)], has_biases=True) == (2 * macs, 2 * other)
    assert price("_thnn_fused_lstm_cell_backward_impl", cx=meta(2, 6), has_bias=True) == (0, 2 * 12 * 21)
    assert price("_thnn_fused_gru_cell_backward", grad_hy=meta(2, 6), has_bias=False) == (0, 2 * 12 * 10)


def test_triangular_solves():
    matrix, solve = torch.eye(5), torch.linalg.solve_triangular
    assert count(solve, matrix, randn(2, 5, 3), upper=True) == (6 * 10, 30)
    assert count(solve, matrix, randn(3, 5), upper=True, left=False, unitriangular=True) == (3 * 10, 0)
    assert count(torch.triangular_solve, randn(5, 3), matrix) == (3 * 10, 15)
    assert count(torch.cholesky_solve, randn(5, 3), matrix) == (2 * 3 * 10, 30)


@pytest.mark.parametrize(
    ("function", "shapes", "flops"),
    [
        (lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), [(1, 1, 3, 3)], 32 * 36),
        (lambda x: F.interpolate(x, scale_factor=2, mode="linear"), [(1, 1, 3)], 4 * 6),
        (lambda x: F.pad(x, (1, 1), "reflect"), [(1, 1, 3)], 5),
        (lambda x, grid: F.grid_sample(x, grid, align_corners=True), [(1, 1, 3, 3), (1, 2, 2, 2)], 2 * 8 * 4),
    ],
)
def test_resampling_backward(function, shapes, flops):
    assert backward(function, *shapes) == (0, flops)
