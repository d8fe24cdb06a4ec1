"""Single ops and layers against closed forms, and the same count however the code is run."""

import copy
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.ao import quantization
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from graphprof.meters.costs.rules import OpCost, find, register_rule
from graphprof.meters.dispatch import unwatched, watch_ops

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
aten = torch.ops.aten
GRAD_MODES = (torch.enable_grad, torch.no_grad, torch.inference_mode)


@dataclass
class Tally:
    macs: int = 0
    other: int = 0
    unknown: set = field(default_factory=set)
    ops: list = field(default_factory=list)

    def __call__(self, op, args, kwargs, out):
        self.ops.append(op)
        cost = (0, 0) if op.is_free else op.rule and op.rule(args, kwargs, out)
        if cost is None:
            self.unknown.add(op.name)
        else:
            self.macs += cost[0]
            self.other += cost[1]

    @property
    def names(self):
        return [op.name for op in self.ops]


def tally(fn, *args, **kwargs):
    with watch_ops(seen := Tally()):
        fn(*args, **kwargs)
    return seen


def count(fn, *args, **kwargs):
    seen = tally(fn, *args, **kwargs)
    assert not seen.unknown
    return seen.macs, seen.other


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, device="meta", dtype=dtype)


@contextmanager
def autocast(grad_mode):
    with grad_mode(), torch.autocast("cpu", torch.bfloat16):
        yield


def einsum(equation):
    return lambda *operands: torch.einsum(equation, *operands)


def sdpa(**options):
    return lambda *operands: F.scaled_dot_product_attention(*operands, **options)


def self_attention(mask=False, **options):
    class Layer(nn.MultiheadAttention):
        def forward(self, x):
            bias = x.new_ones(5, 5, dtype=torch.bool).triu(1) if mask else None
            return super().forward(x, x, x, attn_mask=bias, **options)

    return Layer(16, 2, batch_first=True)


def lstm_macs(inputs, hidden, state=None):
    return 4 * hidden * (inputs + (state or hidden)) + hidden * (state or 0)


ATTENTION_MACS = 10 * 4 * 16 * 16 + 2 * 2 * 5 * 5 * 16
Q, KV = (2, 4, 5, 8), (2, 4, 7, 8)
# name: (function, input shapes, MACs, other FLOPs or None where only their constancy is checked)
CASES = {
    "linear 3-D": (nn.Linear(4, 6), [(2, 3, 4)], 6 * 4 * 6, 36),
    "linear 1-D": (nn.Linear(4, 6, bias=False), [(4,)], 24, 0),
    "linear strided": (lambda x, w, b: F.linear(x.transpose(0, 1), w, b), [(2, 3, 4), (6, 4), (6,)], 144, 36),
    "matmul broadcast": (torch.matmul, [(2, 1, 3, 4), (5, 4, 6)], 10 * 3 * 4 * 6, 0),
    "mv": (torch.mv, [(3, 4), (4,)], 12, 0),
    "dot": (torch.dot, [(4,), (4,)], 4, 0),
    "addmv": (torch.addmv, [(3,), (3, 4), (4,)], 12, 3),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b), [(3, 5), (3, 4), (4, 5)], 60, 15),
    "addmm beta 0": (lambda *x: torch.addmm(*x, beta=0), [(3, 5), (3, 4), (4, 5)], 60, 0),
    "addbmm": (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 120, 15),
    "baddbmm": (torch.baddbmm, [(2, 3, 5), (2, 3, 4), (2, 4, 5)], 120, 30),
    "addr": (torch.addr, [(3, 4), (3,), (4,)], 12, 0),
    "einsum": (einsum("bij,bjk->bik"), [(2, 3, 4), (2, 4, 5)], 120, 0),
    "einsum rows": (einsum("ij,ij->i"), [(3, 4), (3, 4)], 12, 0),
    "einsum outer": (einsum("i,j->ij"), [(3,), (4,)], 0, 12),
    "einsum elementwise": (einsum("ij,ij->ij"), [(3, 4), (3, 4)], 0, 12),
    "bilinear": (nn.Bilinear(3, 4, 5), [(2, 3), (2, 4)], 2 * 5 * (3 * 4 + 4), 10),
    "conv1d": (nn.Conv1d(4, 6, 3, stride=2), [(2, 4, 9)], 48 * 4 * 3, 48),
    "conv2d grouped": (nn.Conv2d(4, 6, 3, groups=2, bias=False), [(1, 4, 5, 5)], 54 * 2 * 9, 0),
    "conv2d unbatched": (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), [(4, 5, 5)], 150 * 36, 150),
    "conv3d": (nn.Conv3d(2, 3, 2), [(1, 2, 3, 3, 3)], 24 * 2 * 8, 24),
    "conv transposed": (nn.ConvTranspose2d(4, 6, 3, 2, groups=2), [(1, 4, 5, 5)], 100 * 3 * 9, 6 * 11 * 11),
    "sdpa reference": (sdpa(), [(1, 12, 64, 64)] * 3, 6291456, 12 * 64 * 64 * (2 + 5)),
    "sdpa cross": (sdpa(), [Q, KV, KV], 2 * 8 * 35 * 8, 8 * 12 * 8 + 5 * 8 * 35),
    "sdpa causal": (sdpa(is_causal=True), [Q, Q, Q], 2 * 8 * 25 * 8, 8 * 10 * 8 + 6 * 8 * 25),
    "sdpa masked": (lambda q, m: sdpa()(q, q, q, m > 0), [Q, (5, 5)], 2 * 8 * 25 * 8, 8 * 10 * 8 + 6 * 8 * 25),
    "sdpa grouped, cached": (sdpa(enable_gqa=True), [(1, 4, 1, 8), *[(1, 2, 7, 8)] * 2], 2 * 4 * 7 * 8, None),
    "mha": (self_attention(), [(2, 5, 16)], ATTENTION_MACS, None),
    "mha heads": (self_attention(average_attn_weights=False), [(2, 5, 16)], ATTENTION_MACS, None),
    "mha masked": (self_attention(mask=True), [(2, 5, 16)], ATTENTION_MACS, None),
    "mha no weights": (self_attention(mask=True, need_weights=False), [(2, 5, 16)], ATTENTION_MACS, None),
    "encoder layer": (
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        [(2, 5, 16)],
        ATTENTION_MACS + 10 * 2 * 16 * 32,
        None,
    ),
    "lstm": (nn.LSTM(4, 6), [(5, 2, 4)], 10 * lstm_macs(4, 6), 10 * 6 * 21),
    "lstm stacked": (
        nn.LSTM(4, 6, 2, bias=False, batch_first=True, bidirectional=True),
        [(2, 5, 4)],
        20 * (lstm_macs(4, 6) + lstm_macs(12, 6)),
        40 * 6 * 13,
    ),
    "lstm projected": (nn.LSTM(4, 6, proj_size=3), [(5, 2, 4)], 10 * lstm_macs(4, 6, 3), 10 * 6 * 21),
    "gru": (nn.GRU(4, 6), [(5, 2, 4)], 10 * 3 * 6 * 10, 10 * 6 * 16),
    "rnn": (nn.RNN(4, 6), [(5, 2, 4)], 10 * 6 * 10, 10 * 6 * 4),
    "cdist small": (torch.cdist, [(3, 4), (5, 4)], 60, 75),
    "cdist by product": (torch.cdist, [(30, 4), (5, 4)], 600, 750),
    "fft": (torch.fft.rfft, [(3, 16)], 0, 3 * 40 * 4),
    "inverse fft": (lambda x: torch.fft.irfft(torch.fft.rfft(x)), [(3, 16)], 0, 2 * 3 * 40 * 4),
    "layer norm": (nn.LayerNorm(4), [(3, 4)], 0, 7 * 12),
    "rms norm": (nn.RMSNorm(4), [(3, 4)], 0, 4 * 12 + 2 * 3),
    "group norm": (nn.GroupNorm(2, 4, affine=False), [(3, 4, 2)], 0, 5 * 24),
    "instance norm": (nn.InstanceNorm1d(4), [(3, 4, 2)], 0, 5 * 24),
    "batch norm": (nn.BatchNorm1d(4), [(3, 4)], 0, 2 * 12),
    "weight norm": (nn.utils.parametrizations.weight_norm(nn.Linear(4, 6)), [(1, 4)], 24, 3 * 24 + 6 + 6),
    "views of a weight": (nn.MultiheadAttention(4, 1), [(3, 4), (2, 4), (2, 4)], 10 * 16 + 2 * 24, None),
    "reversed subtraction": (torch.rsub, [(3, 4), (3, 4)], 0, 12),
    "softmax": (nn.Softmax(-1), [(3, 4)], 0, 5 * 12),
    "dropout": (lambda x: F.dropout(x, 0.5), [(3, 4)], 0, 2 * 12),
    "activations": (nn.Sequential(nn.GELU(), nn.Hardswish(), nn.PReLU(), nn.ReLU6(True)), [(3, 4)], 0, 48),
    "max pool 1-D": (nn.MaxPool1d(2), [(1, 3, 8)], 0, 24),
    "max pool": (nn.MaxPool2d(3, 1), [(1, 2, 4, 4)], 0, 8 * 9),
    "adaptive pool": (nn.AdaptiveAvgPool2d(2), [(1, 2, 5, 4)], 0, 2 * 6 * 4),
    "bilinear resize": (nn.Upsample(scale_factor=2, mode="bilinear"), [(1, 1, 3, 3)], 0, 8 * 36),
    "bookkeeping": (lambda x: torch.cat([x, x])[(x[:, 0] > 0).long().cumsum(0) % 2].topk(1), [(3, 4)], 0, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_closed_form_in_every_mode_and_on_meta(name):
    fn, shapes, macs, other = CASES[name]
    fn = fn.eval() if isinstance(fn, nn.Module) else fn
    inputs = [randn(shape) for shape in shapes]
    cost = count(fn, *inputs)
    assert cost == (macs, cost[1] if other is None else other)
    for mode in GRAD_MODES:
        with mode():
            assert count(fn, *inputs) == cost, mode
    on_meta = copy.deepcopy(fn).to("meta") if isinstance(fn, nn.Module) else fn
    assert count(on_meta, *(x.to("meta") for x in inputs)) == cost


@pytest.mark.parametrize("name", CASES)
def test_autocast_keeps_the_count_and_watching_keeps_the_bits(name):
    fn, shapes, *_ = CASES[name]
    fn = fn.eval() if isinstance(fn, nn.Module) else fn
    inputs = [randn(shape) for shape in shapes]
    cost = count(fn, *inputs)
    for mode in GRAD_MODES:
        for context in (mode, lambda mode=mode: autocast(mode)):
            try:
                with context():
                    torch.manual_seed(0)
                    plain = fn(*inputs)
            except RuntimeError:
                assert "lstm" in name  # oneDNN has no bfloat16 LSTM for some CPUs.
                continue
            with context(), watch_ops(seen := Tally()):
                torch.manual_seed(0)
                watched = fn(*inputs)
            assert (seen.macs, seen.other) == cost
            torch.testing.assert_close(tree_leaves(watched), tree_leaves(plain), rtol=0, atol=0)


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("fn", [torch.linalg.pinv, torch.cov, lambda z: torch.linalg.vecdot(z, z)])
def test_lazy_conjugation_survives(fn, mode):
    z = randn(3, 4, dtype=torch.complex64)
    with mode():
        plain = fn(z)
        with watch_ops(Tally()):
            assert torch.equal(fn(z), plain)


def test_fused_layers_stay_fused_and_inference_mode_names_the_same_ops():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), randn(2, 5, 16)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert tally(layer, x).names == ["_transformer_encoder_layer_fwd"]
            assert "_native_multi_head_attention" in tally(self_attention().eval(), x).names
            assert [op.name for op in tally(layer.linear1, x).ops if not op.is_view] == ["addmm"]


def test_an_embedding_with_a_largest_norm_pays_for_the_rows_that_it_looks_up():
    assert count(nn.Embedding(10, 4, max_norm=1), torch.tensor([1, 2, 5])) == (0, 3 * 3 * 4)


def test_packed_sequences_count_their_real_steps():
    packed = nn.utils.rnn.pack_sequence([randn(5, 4), randn(2, 4)])
    assert count(nn.LSTM(4, 6), packed) == (7 * lstm_macs(4, 6), 7 * 6 * 21)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"dropout_p": 0.5}])
def test_cuda_attention_kernels_cost_what_the_math_backend_does(options):
    with sdpa_kernel(SDPBackend.MATH):
        expected = count(sdpa(**options), randn(Q), randn(KV), randn(KV))
    qkv = meta(*Q), meta(*KV), meta(*KV)
    assert count(aten._scaled_dot_product_flash_attention, *qkv, **options) == expected
    assert count(aten._scaled_dot_product_efficient_attention, *qkv, None, False, **options) == expected
    assert count(aten._scaled_dot_product_cudnn_attention, *qkv, None, False, **options) == expected
    rest = None, None, 5, 7, options.get("dropout_p", 0.0), "is_causal" in options, False
    assert count(aten._flash_attention_forward, *(x.transpose(1, 2) for x in qkv), *rest) == expected


@pytest.mark.parametrize(
    ("mode", "kind", "options"), [(1, nn.RNN, {}), (2, nn.LSTM, {"proj_size": 3}), (3, nn.GRU, {})]
)
def test_cudnn_rnn_costs_what_the_cpu_does(mode, kind, options):
    rnn, proj = kind(4, 6, 2, bidirectional=True, dropout=0.5, **options), options.get("proj_size", 0)
    weights = [meta(*p.shape) for p in rnn.parameters()]
    state = meta(4, 2, proj or 6), meta(4, 2, 6) if kind is nn.LSTM else None
    args = (meta(5, 2, 4), weights, len(weights) // 4, meta(1), *state, mode, 6, proj, 2, False, 0.5, True, True)
    assert count(aten._cudnn_rnn, *args, [], None) == count(rnn, randn(5, 2, 4))


def test_other_cuda_kernels_cost_what_the_cpu_does():
    gates = count(aten._thnn_fused_lstm_cell, meta(2, 24), meta(2, 24), meta(2, 6), meta(24), meta(24))
    assert gates[1] == count(nn.LSTMCell(4, 6), randn(2, 4))[1]
    assert count(aten.native_dropout, randn(3, 4), 0.5, True) == count(F.dropout, randn(3, 4))


def test_rules_of_kernels_that_only_cuda_can_run():
    def price(op, *args):
        return find(op.__name__, op.default._schema, is_view=False)[1](args, {}, None)

    assert price(aten._fused_rms_norm, meta(3, 4), [4], meta(4), None) == count(nn.RMSNorm(4), randn(3, 4))
    gates = price(aten._thnn_fused_gru_cell, meta(2, 18), meta(2, 18), meta(2, 6), meta(18), meta(18))
    assert gates[1] == count(nn.GRUCell(4, 6), randn(2, 4))[1]
    apart = [count(sdpa(), *[randn(1, 2, length, 8)] * 3) for length in (3, 5)]
    offsets, qkv = torch.tensor([0, 3, 8]), [meta(8, 2, 8)] * 3
    together = price(aten._flash_attention_forward, *qkv, offsets, offsets, 5, 5, 0.0, False, False)
    assert together == tuple(map(sum, zip(*apart, strict=True)))
    # Offsets with no values leave the cost unknown, and raise nothing.
    assert price(aten._flash_attention_forward, *qkv, *[offsets.to("meta")] * 2, 5, 5, 0.0, False, False) is None


def test_low_precision_and_grouped_products():
    x, int8 = randn(32, 64), torch.ones(16, 64, dtype=torch.int8)
    assert count(torch._int_mm, x.to(torch.int8), int8.T) == (32 * 64 * 16, 0)
    assert count(aten._weight_int8pack_mm, x, int8, randn(16)) == (32 * 64 * 16, 0)
    int4 = aten._convert_weight_to_int4pack_for_cpu(int8.int(), 1)
    assert count(aten._weight_int4pack_mm_for_cpu, x, int4, 32, randn(2, 16, 2)) == (32 * 64 * 16, 0)
    fp8, one = {"dtype": torch.float8_e4m3fn}, meta(dtype=torch.float32)
    assert count(torch._scaled_mm, meta(32, 64, **fp8), meta(16, 64, **fp8).T, one, one) == (32 * 64 * 16, 0)
    tokens, experts = meta(32, 64, dtype=torch.bfloat16), meta(4, 16, 64, dtype=torch.bfloat16).mT
    assert count(torch._grouped_mm, tokens, experts, meta(4, dtype=torch.int32)) == (32 * 64 * 16, 0)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize(
    "layer",
    [nn.Linear(4, 6), nn.LSTM(4, 6, 2, bidirectional=True), nn.GRU(4, 6), nn.LSTMCell(4, 6), nn.GRUCell(4, 6)],
    ids=lambda layer: type(layer).__name__,
)
def test_dynamic_quantization_keeps_the_count(layer, dtype):
    model, x = nn.Sequential(layer), randn(5, 4) if "Cell" in str(layer) else randn(5, 2, 4)
    quantized = quantization.quantize_dynamic(model, {type(layer)}, dtype)
    for mode in GRAD_MODES:
        with mode():
            assert any("quantized" in name for name in tally(quantized, x).names)
            assert count(quantized, x) == count(model, x)


def test_static_quantization_keeps_the_count():
    layers = (nn.Conv2d(4, 6, 3, groups=2), nn.ReLU(), nn.ConvTranspose2d(6, 2, 2), nn.MaxPool2d(2), nn.Flatten())
    model = nn.Sequential(quantization.QuantStub(), *layers, nn.Linear(8, 3), quantization.DeQuantStub()).eval()
    model.qconfig, x = quantization.default_qconfig, randn(1, 4, 5, 5)
    observed = quantization.prepare(quantization.fuse_modules(model, [["1", "2"]]))
    observed(x)
    quantized = quantization.convert(observed)
    assert "quantized.conv2d_relu" in tally(quantized, x).names
    assert count(quantized, x) == count(model, x)
    assert count(torch.ao.nn.quantized.Embedding(9, 4), torch.arange(3)) == (0, 0)


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_products_count_stored_entries(convert, mode):
    with mode():
        sparse = convert(torch.ones(4, 4).tril())
        assert count(torch.mm, sparse, randn(4, 3)) == (10 * 3, 0)
        assert count(torch.sparse.mm, sparse, randn(4, 3)) == (10 * 3, 0)
        assert count(torch.mm, randn(5, 4), sparse) == (5 * 10, 0)
        assert count(torch.sparse.mm, sparse, sparse)[0] == 4 * 1 + 3 * 2 + 2 * 3 + 1 * 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_cost_the_sum_of_their_samples(layout, mode):
    linear, samples = nn.Linear(8, 16), [randn(3, 8), randn(5, 8)]

    def block(x):
        heads = F.gelu(linear(x)).unflatten(-1, (2, 8)).transpose(-2, -3)
        return F.scaled_dot_product_attention(heads, heads, heads)

    with mode():
        nested = torch.nested.nested_tensor(samples, layout=layout)
        assert count(linear, nested) == (8 * 8 * 16, 8 * 16)
        if layout is torch.jagged:
            assert count(block, nested)[0] == sum(count(block, x)[0] for x in samples)
        else:
            assert count(torch.matmul, nested, nested.transpose(1, 2)) == (8 * (9 + 25), 0)


def test_an_encoder_that_drops_padding_counts_real_tokens():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    x, padding = randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.inference_mode():
        apart = count(encoder, x[:1])[0] + count(encoder, x[1:, :3])[0]
        assert count(encoder, x, src_key_padding_mask=padding)[0] == apart


def test_backward_doubles_the_products():
    model = nn.Sequential(nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), nn.MaxPool1d(1), nn.GELU())
    model.append(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True))
    x = randn(2, 5, 16, requires_grad=True)

    def step():
        model.zero_grad()
        x.grad = None
        F.cross_entropy(model(x).mean(1), torch.tensor([0, 1])).backward()

    fused = count(step)
    assert fused[0] == 3 * count(model, x)[0]
    with sdpa_kernel(SDPBackend.MATH):
        assert count(step) == fused


def test_op_traits():
    def run(x):
        x.t().relu_()
        torch.add(x, x, out=x)
        return x * torch.tensor(2.0)

    traits = {op.name: (op.is_view, op.allocates, op.is_free) for op in tally(run, randn(2, 2)).ops}
    assert traits == {
        "t": (True, False, True),
        "relu_": (False, False, False),
        "add": (False, False, False),
        "lift_fresh": (False, True, True),
        "mul": (False, True, False),
    }
    for backend in (nullcontext(), sdpa_kernel(SDPBackend.MATH)):
        with backend:
            assert sum(op.is_attention for op in tally(sdpa(), *[randn(Q)] * 3).ops) == 1


# Rules of one's own


@torch.library.custom_op("graphprof_test::gemm", mutates_args=())
def gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def test_an_op_is_unknown_until_it_has_a_rule():
    operands, packet = (randn(2, 3), randn(3, 4)), torch.ops.graphprof_test.gemm
    assert tally(gemm, *operands).unknown == {"graphprof_test.gemm"}
    assert tally(torch.linalg.qr, randn(3, 3)).unknown == {"linalg_qr"}
    for extra, op in enumerate([packet.default, packet, gemm, "graphprof_test::gemm", "graphprof_test.gemm"]):
        register_rule(op, lambda a, b, out, extra=extra: OpCost(out.numel() * a.shape[1], extra))
        assert count(gemm, *operands) == (24, extra)
    for broken in (lambda a, b, out: 1 / 0, lambda a, b, out: 24, lambda a, b, out: OpCost(-1), lambda: None):
        register_rule(gemm, broken)
        with pytest.raises(RuntimeError, match=r"rule registered for graphprof_test\.gemm"):
            count(gemm, *operands)
    register_rule(gemm, lambda a, b, out: None)
    assert tally(gemm, *operands).unknown == {"graphprof_test.gemm"}


@pytest.mark.parametrize(
    ("op", "rule", "error", "message"),
    [
        ("no::such", print, ValueError, "no op named"),
        ("aten", print, ValueError, "no op named"),
        (torch.mm, print, TypeError, "torch.ops"),
        ("mm", 3, TypeError, "must be a function"),
        ("linear", print, ValueError, "never be used"),
    ],
)
def test_register_rule_rejects_mistakes(op, rule, error, message):
    with pytest.raises(error, match=message):
        register_rule(op, rule)


# Ways of running


def test_scripted_counts_as_eager_on_every_repeat():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4), nn.Tanh()).eval(), randn(3, 4)
    scripted = torch.jit.script(model)
    for _ in range(4):
        assert count(scripted, x) == count(model, x)
        scripted(x)


def test_compiled_code_runs_eagerly_only_while_and_where_watched():
    events = []

    def backend(graph, inputs):
        events.append("compile")
        return lambda *args: (events.append("run"), graph(*args))[1]

    model, x = torch.compile(nn.Linear(4, 6), backend=backend, fullgraph=True), randn(3, 4)
    assert (count(model, x), events) == ((72, 18), [])
    model(x)
    with watch_ops(seen := Tally()):
        model(x)
        (other := threading.Thread(target=model, args=(x,))).start()
        other.join()
    model(x)
    assert (seen.macs, events) == (72, ["compile", "run", "run", "run"])


def test_dynamo_is_not_imported_but_may_be_during_a_watch():
    script = """if True:
        import sys, torch
        from graphprof.meters.dispatch import watch_ops
        names, graphs, finders = [], [], list(sys.meta_path)
        with watch_ops(lambda op, *_: names.append(op.name)):
            x = torch.ones(2) + 1
            assert "torch._dynamo" not in sys.modules
            f = torch.compile(lambda x: x.sin(), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
            f(x)
        assert names[-1] == "sin" and not graphs
        f(x)
        assert graphs and not any("graphprof" in type(finder).__module__ for finder in sys.meta_path)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("mode", GRAD_MODES)
def test_control_flow_counts_what_ran(mode):
    from torch._higher_order_ops import map, scan, while_loop

    x, w = randn(3, 4), randn(4, 4, requires_grad=True)
    with mode():
        for taken, macs in ((True, 48), (False, 96)):
            branches = lambda x, w: x @ w, lambda x, w: x @ w @ w
            assert count(torch.cond, torch.tensor(taken), *branches, (x, w)) == (macs, 0)
        assert count(while_loop, lambda i, x: i < 3, lambda i, x: (i + 1, x @ w), (torch.tensor(0), x))[0] == 144
        assert count(map, lambda row, w: row @ w, x, w) == (48, 0)
        # torch 2.9 runs the body of a scan once more, to learn its shapes.
        assert count(scan, lambda c, row: (c + row, row @ w), x[0], x)[0] in (48, 64)


def test_gradients_reach_the_weights_that_a_branch_closes_over():
    layer, x = nn.Linear(4, 6), randn(3, 4, requires_grad=True)
    with watch_ops(seen := Tally()):
        y = torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: layer(x), (x,))
    y.sum().backward()
    assert (seen.macs, seen.unknown) == (72, set())
    assert layer.bias.grad.tolist() == [3] * 6


def test_flex_attention_counts_the_full_square():
    from torch.nn.attention.flex_attention import flex_attention

    q = randn(1, 2, 16, 16)
    with torch.no_grad():
        assert count(flex_attention, q, q, q)[0] == count(sdpa(), q, q, q)[0]


@pytest.mark.parametrize("mode", GRAD_MODES)
def test_vmap_and_subclasses(mode):
    class Tagged(torch.Tensor):
        pass

    layer, x = nn.Linear(4, 6), randn(5, 3, 4)
    with mode():
        assert count(torch.vmap(layer), x)[0] == count(layer, x.as_subclass(Tagged))[0] == 360
    assert count(torch.func.grad(lambda x: layer(x).sum()), x)[0] == 720


def test_watches_nest_overlap_and_leave_nothing_behind():
    x, first, second = randn(2), Tally(), Tally()
    watches = watch_ops(first), watch_ops(second)
    for watch in watches:
        watch.__enter__()
    x.sin()
    with unwatched():
        x.tan()
    (other := threading.Thread(target=x.exp)).start()
    other.join()
    watches[0].__exit__(None, None, None)
    x.cos()
    watches[1].__exit__(None, None, None)
    with pytest.raises(RuntimeError, match="size"), watch_ops(first):
        torch.dot(x, x.new_empty(0))
    x.abs()
    assert (first.names, second.names) == (["sin", "new_empty"], ["sin", "cos"])
    assert torch._C._get_graph_executor_optimize()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
