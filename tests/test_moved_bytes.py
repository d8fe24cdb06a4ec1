"""The bytes that ops read and write, against closed forms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, ones
from torch._subclasses import FakeTensorMode
from torch.ao import quantization

from graphprof.meters.dispatch import watch_ops

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


def moved(function, *args):
    amounts = []
    with torch.no_grad(), watch_ops(lambda op, *call: amounts.append(op.traffic(*call) if op.traffic else 0)):
        function(*args)
    return sum(amounts)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def mask(*shape):
    return torch.ones(shape, dtype=torch.bool)


# A function, what makes its arguments, and its bytes. A float takes 4, and an index 8.
CASES = {
    "add": (torch.add, lambda: (ones(6, 5), ones(6, 5)), 4 * 3 * 30),
    "half": (torch.neg, lambda: (ones(6, 5).half(),), 2 * 2 * 30),
    "square": (lambda x: x * x, lambda: (ones(30),), 4 * 2 * 30),
    "broadcast": (torch.add, lambda: (ones(6, 5), ones(5)), 4 * (30 + 5 + 30)),
    "expanded": (lambda x, y: x + y.expand(6, 5), lambda: (ones(6, 5), ones(5)), 4 * (30 + 5 + 30)),
    "views": (lambda x: x.view(5, 6).t()[1:].unsqueeze(0).detach().split(1), lambda: (ones(30),), 0),
    "view in place": (lambda x: x.t_().unsqueeze_(0), lambda: (ones(6, 5),), 0),
    "slice": (lambda x: x[:2, ::2].neg(), lambda: (ones(6, 10),), 4 * 2 * 10),
    "windows": (lambda x: x.unfold(0, 4, 1).sum(1), lambda: (ones(10),), 4 * (10 + 7)),
    "transposed": (lambda x: x.t().contiguous(), lambda: (ones(6, 5),), 4 * 2 * 30),
    "no elements": (lambda x: x.t().neg(), lambda: (ones(0, 5),), 0),
    "in place": (torch.Tensor.add_, lambda: (ones(30), ones(30)), 4 * 3 * 30),
    "out": (lambda x, y: torch.neg(x, out=y), lambda: (ones(30), ones(30)), 4 * 2 * 30),
    "foreach": (lambda x, y: torch._foreach_add_([x], [y]), lambda: (ones(30), ones(30)), 4 * 3 * 30),
    "copy": (torch.Tensor.copy_, lambda: (ones(6, 5), ones(5).half()), 4 * 30 + 2 * 5),
    "cast": (torch.Tensor.half, lambda: (ones(30),), (4 + 2) * 30),
    "cat": (lambda x, y: torch.cat([x, y]), lambda: (ones(20), ones(10)), 4 * 2 * 30),
    "fill": (lambda x: x.fill_(2), lambda: (ones(30),), 4 * 30),
    "zeros": (lambda x: x.new_zeros(7), lambda: (ones(30),), 4 * 7),
    "like": (torch.ones_like, lambda: (ones(30),), 4 * 30),
    "empty": (torch.empty_like, lambda: (ones(30),), 0),
    "sum": (torch.sum, lambda: (ones(30),), 4 * 31),
    "linear": (F.linear, lambda: (ones(2, 5), ones(3, 5), ones(3)), 4 * (10 + 15 + 3 + 6)),
    "unread addend": (lambda c, a: torch.addmm(c, a, a.t(), beta=0), lambda: (ones(2, 2), ones(2, 5)), 4 * (20 + 4)),
    "convolution": (F.conv2d, lambda: (ones(1, 2, 5, 5), ones(4, 2, 3, 3)), 4 * (50 + 72 + 36)),
    "embedding": (F.embedding, lambda: (ids(3), ones(1000, 8)), 8 * 3 + 4 * 2 * 24),
    "small table": (F.embedding, lambda: (ids(100), ones(2, 8)), 8 * 100 + 4 * (16 + 800)),
    "index": (lambda x, at: x[at], lambda: (ones(1000, 8), ids(3)), 8 * 3 + 4 * 2 * 24),
    "index_select": (lambda x, at: x.index_select(1, at), lambda: (ones(10, 80), ids(3)), 8 * 3 + 4 * 2 * 30),
    "gather": (lambda x, at: x.gather(1, at), lambda: (ones(10, 80), ids(10, 1)), (8 + 4 * 2) * 10),
    "scatter": (lambda x, at: x.scatter_(1, at, 1.0), lambda: (ones(10, 80), ids(10, 1)), (8 + 4) * 10),
    "cache update": (
        lambda cache, at, new: cache.index_copy_(1, at, new),
        lambda: (ones(2, 500, 8), ids(1), ones(2, 1, 8)),
        8 + 4 * 2 * 16,
    ),
    "index_add": (lambda x, at, y: x.index_add_(0, at, y), lambda: (ones(99, 8), ids(2), ones(2, 8)), 16 + 4 * 3 * 16),
    "index_put": (
        lambda x, at, y: x.__setitem__((slice(None), at), y),
        lambda: (ones(2, 500, 8), ids(3), ones(8)),
        8 * 3 + 4 * (8 + 48),
    ),
    "where": (torch.where, lambda: (mask(30), ones(30), ones(1)), 30 + 4 * (30 + 1 + 30)),
}


@pytest.mark.parametrize("kind", ["real", "meta", "fake"])
@pytest.mark.parametrize("case", CASES)
def test_an_op_moves_what_it_reads_and_writes(case, kind):
    function, make, expected = CASES[case]
    with {"real": torch.device("cpu"), "meta": torch.device("meta"), "fake": FakeTensorMode()}[kind]:
        assert moved(function, *make()) == expected


def test_fused_attention_moves_no_scores():
    q, k, v = (ones(1, 2, 64, 8) for _ in range(3))
    log_sums = 4 * 2 * 64
    assert moved(F.scaled_dot_product_attention, q, k, v) == 4 * q.nbytes + log_sums


def test_a_bag_reads_only_its_rows():
    arguments = ids(6), ones(10_000, 8), ids(1)
    assert 4 * (48 + 8) + 8 * 7 <= moved(F.embedding_bag, *arguments) < 500


@pytest.mark.parametrize(("layout", "indices"), [(torch.sparse_coo, 2 * 10), (torch.sparse_csr, 11 + 10)])
def test_a_sparse_tensor_moves_what_it_stores(layout, indices):
    sparse = torch.eye(10).to_sparse(layout=layout)
    assert moved(torch.mm, sparse, ones(10, 3)) == 8 * indices + 4 * (10 + 30 + 30)


@pytest.mark.parametrize(("dtype", "width"), [(torch.qint8, 1), (torch.float16, 2)])
def test_packed_weights_move_at_their_own_width(dtype, width):
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(32, 16)), dtype=dtype)
    assert moved(model, ones(2, 32)) == width * 32 * 16 + 4 * (64 + 16 + 32)


def test_a_quantized_convolution_and_embedding_move_bytes():
    image = torch.quantize_per_tensor(ones(1, 2, 5, 5), 1.0, 0, torch.quint8)
    assert moved(torch.ao.nn.quantized.Conv2d(2, 4, 3), image) == 50 + 72 + 4 * 4 + 36
    assert moved(torch.ao.nn.quantized.Embedding(1000, 16), ids(3)) == 3 * (8 + 16 + 8 + 4 * 16)


def test_weights_of_four_bits_move_half_a_byte():
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.zeros(32, 64, dtype=torch.int32), 1)
    product = torch.ops.aten._weight_int4pack_mm_for_cpu
    assert moved(product, ones(1, 64), packed, 32, ones(2, 32, 2)) == 32 * 64 // 2 + 4 * (64 + 128 + 32)


def test_one_token_reads_only_its_experts():
    with torch.device("meta"):
        rows, experts = ones(2, 16).bfloat16(), ones(64, 32, 16).bfloat16().mT
        offsets = torch.zeros(64, dtype=torch.int32)
    assert moved(torch._grouped_mm, rows, experts, offsets) == 2 * (32 + 2 * 512 + 64) + 4 * 64
