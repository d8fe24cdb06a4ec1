import asyncio
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import column
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import graphprof


class Calls(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args):
        return self.function(self, *args)


def test_a_layer_under_two_parents_or_run_three_times():
    layer = nn.Linear(4, 4)
    report = graphprof.summary(nn.Sequential(nn.Sequential(layer, layer), nn.Sequential(layer)), torch.ones(1, 4))
    assert (report.totals.params, report.totals.per_path_params, report.totals.macs) == (20, 60, 48)
    assert column(report, "macs") == {"Sequential": 48, "0": 32, "1": 16, "0.0": 48}
    assert report.table(columns="macs").to_dict()["macs"] == [48, 32, 32, 16, 16]


@pytest.mark.parametrize(("flops_per_mac", "flops"), [(2, 2 * 300 + 30), (1, 300 + 30)])
def test_a_single_linear_on_3d_input(flops_per_mac, flops):
    report = graphprof.summary(nn.Linear(10, 5), torch.ones(2, 3, 10), flops_per_mac=flops_per_mac)
    assert (report.totals.macs, report.totals.flops) == (300, flops)
    assert f"1 MAC = {flops_per_mac} FLOP" in str(report)


def test_figures_are_per_run_of_each_root():
    a, b = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 2))
    with graphprof.Profiler({"a": a, "b": b}) as profiler, profiler.metering():
        for model in (a, a, a, b, b):
            model(torch.ones(1, 4))
        with pytest.raises(RuntimeError):
            b(torch.ones(1, 5))
        assert column(profiler.report(), "macs") == {"a": 16, "b": 8, "b.0": 8}
    assert profiler.report().focus("b.0").totals.macs == 8
    assert profiler.summary()["Total duration (s)"] == [None] * 3


def test_timing_never_runs_under_the_meters(clock):
    model = Calls(lambda self, x: clock.spend(1) or x @ x)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model(torch.ones(2, 2))
        with profiler.metering(), profiler.metering():
            model(torch.ones(2, 2))
        graphprof.summary(model, torch.ones(2, 2))
        with profiler.section("timed"), pytest.raises(RuntimeError, match="being timed"), profiler.metering():
            pass
    node = profiler.report().graph.nodes["Calls"]
    assert (node["calls"], node["total_s"], node["macs"], node["flops_per_s"]) == (1, 1.0, 8, 16.0)
    assert list(profiler.summary())[7:] == ["Params", "MACs", "FLOPs", "Peak memory (B)"]


def test_reset_inside_a_metering_block_starts_afresh():
    model = nn.Linear(2, 2)
    with graphprof.Profiler(model) as profiler, profiler.metering():
        model(torch.ones(9, 2))
        profiler.reset()
        model(torch.ones(1, 2))
    assert (profiler.report().totals.macs, profiler.report().totals.params) == (4, 6)


def test_a_branch_that_was_only_timed_is_unknown():
    model = Calls(lambda self, x, rare: (self.rare if rare else self.usual)(x), rare=nn.Linear(2, 2), usual=nn.ReLU())
    with graphprof.Profiler(model) as profiler:
        model(torch.ones(2), True)
        with profiler.metering():
            model(torch.ones(2), False)
    assert [column(profiler.report(), "macs")[name] for name in ("rare", "usual")] == [None, 0]


def test_an_op_without_a_rule_is_named_until_it_has_one():
    @torch.library.custom_op("graphprof_meters::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    report = graphprof.summary(lambda x: twice(x), torch.ones(3))
    assert report.totals.unknown_ops == {"graphprof_meters.twice": 1}
    assert "lower bound; see graphprof.register_rule" in str(report)
    assert "graphprof_meters.twice" in report.summary(print_table=True)
    graphprof.register_rule("graphprof_meters.twice", lambda x, out: graphprof.OpCost(other_flops=x.numel()))
    totals = graphprof.summary(lambda x: twice(x), torch.ones(3)).totals
    assert (totals.flops, totals.unknown_ops) == (3, {})


def test_frozen_half_tied_and_unused_parameters():
    model = Calls(lambda self, x: self.b(self.a(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4), spare=nn.Linear(4, 1)).half()
    model.b.weight = model.a.weight
    model.a.bias.requires_grad_(False)
    report = graphprof.summary(model, torch.ones(1, 4).half())
    totals = report.totals
    assert (totals.params, totals.trainable_params, totals.param_bytes) == (29, 25, 58)
    assert (totals.tied, totals.per_path_params) == ((("a.weight", "b.weight"),), 45)
    assert (totals.unused, totals.unused_params) == (("spare.weight", "spare.bias"), 5)
    assert column(report, "net_params") == {"Calls": 0, "a": 20, "b": 4, "spare": 5}
    assert "spare" in report.table().to_dict()["name"]


@pytest.mark.parametrize(
    "use",
    [
        lambda self, x: x @ self.w.data,
        lambda self, x: x @ self.w.t(),
        lambda self, x: torch.cat([x, self.w]),
        lambda self, x: x @ self.w[:, :1],
    ],
)
def test_a_parameter_used_indirectly_has_run(use):
    assert graphprof.summary(Calls(use, w=nn.Parameter(torch.ones(2, 2))), torch.ones(2, 2)).totals.unused == ()


def quantize(model, dtype=torch.qint8):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.ao.quantization.quantize_dynamic(model, dtype=dtype)


@pytest.mark.parametrize(("dtype", "size"), [(torch.qint8, 1), (torch.float16, 2)])
def test_packed_weights_count_in_their_real_dtype(dtype, size):
    totals = graphprof.summary(quantize(nn.Sequential(nn.Linear(16, 8)), dtype), torch.ones(1, 16)).totals
    assert (totals.params, totals.trainable_params, totals.macs, totals.unused) == (136, 0, 128, ())
    assert totals.param_bytes == 128 * size + 8 * 4


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.LSTM(4, 6, 2), (3, 1, 4)), (nn.GRU(4, 6), (3, 1, 4)), (nn.LSTMCell(4, 6), (1, 4))]
)
def test_packed_recurrent_weights(layer, shape):
    model = nn.Sequential(layer)
    totals = graphprof.summary(quantize(model), torch.ones(shape)).totals
    assert (totals.params, totals.unused) == (sum(p.numel() for p in model.parameters()), ())


def test_packed_convolution_and_embedding_weights():
    quantized = torch.ao.nn.quantized
    image = torch.quantize_per_tensor(torch.ones(1, 2, 4, 4), 0.1, 0, torch.quint8)
    totals = graphprof.summary(quantized.Conv2d(2, 3, 3), image).totals
    assert (totals.params, totals.param_bytes) == (54 + 3, 54 + 12)
    totals = graphprof.summary(quantized.Embedding(10, 8), torch.tensor([1])).totals
    assert (totals.params, totals.param_bytes) == (80, 80)


def test_pruned_models_show_effective_counts():
    layer = prune.l1_unstructured(nn.Linear(10, 10), "weight", 0.6)
    report = graphprof.summary(layer, torch.ones(1, 10))
    assert (report.totals.params, report.totals.effective_params, report.totals.unused) == (110, 50, ())
    assert "50 after pruning" in report.overview()


@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), torch.optim.SGD])
def test_optimizer_state_is_the_same_before_and_after_its_first_step(make):
    model = nn.Linear(10, 10)
    optimizer = make(model.parameters())
    before = graphprof.summary(model, optimizer=optimizer).totals.optimizer_bytes
    assert not optimizer.state
    model(torch.ones(10)).sum().backward()
    optimizer.step()
    real = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    assert before == graphprof.summary(model, optimizer=optimizer).totals.optimizer_bytes == real


def test_views_and_in_place_results_are_not_counted_twice():
    model = nn.Sequential(nn.Linear(10, 100), nn.ReLU(inplace=True), nn.Flatten(0), nn.Tanh(), nn.BatchNorm1d(1))
    report = graphprof.summary(model[:4], torch.ones(1, 10))
    assert column(report, "output_bytes") == {"Sequential": 400, "0": 400, "1": 0, "2": 0, "3": 400}
    assert column(report, "peak_bytes") == {"Sequential": 800, "0": 400, "1": 0, "2": 0, "3": 400}
    assert graphprof.summary(model[4], torch.ones(2, 1)).totals.buffer_bytes == 4 + 4 + 8


def test_resnet18s_peak():
    model = pytest.importorskip("torchvision").models.resnet18()
    assert graphprof.summary(model).totals.peak_bytes == 6_422_528


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x.to_sparse(), 2 * 4 * 8 + 4 * 4),
        (lambda x: x.to_sparse_csr(), 5 * 8 + 4 * 8 + 4 * 4),
        (lambda x: x.to_mkldnn(), 64),
        (lambda x: torch.nested.nested_tensor([x, x[:2]]), 96),
    ],
)
def test_layouts_without_one_storage(function, size):
    assert size <= graphprof.summary(function, torch.eye(4)).totals.output_bytes <= size + 32


def in_pool(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@pytest.mark.parametrize("spawn", [in_pool, in_thread, lambda function: asyncio.run(asyncio.to_thread(function))])
def test_meters_follow_the_work_into_threads(spawn):
    model = Calls(lambda self, x: spawn(lambda: self.inner(x @ x)), inner=nn.Linear(4, 2))
    assert column(graphprof.summary(model, torch.ones(4, 4)), "net_macs") == {"Calls": 64, "inner": 32}


def test_meters_ignore_other_requests():
    class Service:
        async def predict(self, size):
            for _ in range(3):
                torch.ones(size, size) @ torch.ones(size, size)
                await asyncio.sleep(0)
                watched.add((size, torch._C._len_torch_dispatch_stack()))

    async def metered():
        with profiler.metering():
            await service.predict(2)

    async def traffic():
        await asyncio.gather(service.predict(7), metered(), service.predict(9))

    service, watched, handle = Service(), set(), asyncio.Handle._run
    with graphprof.Profiler(service) as profiler:
        asyncio.run(traffic())
    assert (profiler.report().totals.macs, profiler.report().totals.calls) == (24, 2)
    assert (watched, asyncio.Handle._run) == ({(7, 0), (2, 1), (9, 0)}, handle)


def test_a_pool_first_used_under_the_meters_is_timed_afterwards():
    with ThreadPoolExecutor(1) as pool:
        model = Calls(lambda self, x: pool.submit(self.inner, x).result(), inner=nn.ReLU())
        with graphprof.Profiler(model) as profiler:
            with profiler.metering():
                model(torch.ones(1))
            model(torch.ones(1))
        assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0
    assert profiler.report().graph.edges["Calls", "inner"]["calls"] == 1


def test_a_70b_llama_on_the_meta_device_takes_little_memory():
    pytest.importorskip("transformers")
    pytest.importorskip("resource")
    script = """
import resource, sys, torch, transformers, graphprof
config = transformers.LlamaConfig(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80,
                                  num_attention_heads=64, num_key_value_heads=8, vocab_size=32000)
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(config)
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
before = peak()
totals = graphprof.summary(model, torch.zeros(1, 2048, dtype=torch.long)).totals
print(totals.params, totals.macs, len(totals.unknown_ops), peak() - before)
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    params, macs, unknown, added = map(int, output.split())
    layer = 2 * 8192**2 + 2 * 8192 * 1024 + 3 * 8192 * 28672 + 2 * 2048 * 8192
    assert (params, unknown) == (68_976_648_192, 0)
    assert macs - 2048 * (80 * layer + 8192 * 32000) in (0, 2048 * 64)  # Some versions multiply out the rotary angles.
    assert added < 200e6


def test_parameters_that_discovery_cannot_see_belong_to_the_node_that_uses_them():
    hidden = nn.Parameter(torch.ones(4, 5))
    report = graphprof.summary(nn.Sequential(Calls(lambda self, x: x @ hidden)), torch.ones(4))
    assert column(report, "net_params") == {"Sequential": 0, "0": 20}


def test_metering_catches_up_with_replaced_layers():
    model = nn.Sequential(nn.Linear(4, 100))
    with graphprof.Profiler(model) as profiler:
        model[0] = nn.Linear(4, 2)
        with profiler.metering():
            model(torch.ones(4))
    assert (profiler.report().totals.params, profiler.report().graph.nodes["0~2"]["macs"]) == (10, 8)


def test_work_in_a_method_that_is_no_entry_is_not_passed_over():
    class Scorer(nn.Linear):
        def score(self, x):
            return self(x @ self.weight.t())

    model = Scorer(4, 4)
    for methods, macs, unknown in [([], 16, ["mm (outside any call)"]), (["score"], 32, [])]:
        with graphprof.Profiler(model, methods=methods) as profiler, profiler.metering():
            model.score(torch.ones(1, 4) * 2)
        assert (profiler.report().totals.macs, list(profiler.report().totals.unknown_ops)) == (macs, unknown)


def test_a_modules_own_call_method_counts():
    class Squaring(nn.Linear):
        def __call__(self, x):
            return super().__call__(x @ x)

    assert graphprof.summary(Squaring(4, 2), torch.ones(4, 4)).totals.macs == 64 + 32


def test_numpy_work_is_unknown_and_not_zero():
    class Projection:
        def __init__(self):
            self.matrix = np.ones((4, 4))

        def predict(self, x):
            return x @ self.matrix

    mixed = Calls(
        lambda self, x: self.net(torch.tensor(self.first.predict(x)).float()), first=Projection(), net=nn.Linear(4, 1)
    )
    report = graphprof.summary(mixed, np.ones(4))
    assert (column(report, "macs")["first"], report.totals.unknown_ops) == (None, {"Projection (outside torch)": 1})
    assert graphprof.summary(lambda x: x @ x, np.ones((2, 2))).totals.macs is None


@pytest.mark.parametrize("values", [False, True])
def test_modules_inside_function_transforms(values):
    model = Calls(lambda self, x: torch.func.vmap(self.inner)(x), inner=nn.Linear(4, 2))
    assert graphprof.summary(model, torch.ones(3, 4), values=values).totals.macs == 24


def test_a_checkpoints_replay_is_neither_a_run_nor_a_failure():
    model = Calls(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=nn.Linear(4, 4))
    with graphprof.Profiler(model) as profiler:
        model(torch.ones(4, requires_grad=True)).sum().backward()
        with profiler.section("step"):
            model(torch.ones(4, requires_grad=True)).sum().backward()
    assert profiler.report().totals.runs == 2
    assert set(column(profiler.report(), "errors").values()) == {0}


@pytest.mark.parametrize("workers", [("aaab", "aaab"), ("aab", "baa"), ("aab", "ab"), ("aa", "b")])
def test_merging_focused_reports_keeps_their_figures_per_run(workers):
    shared, focused = nn.Linear(2, 2), []
    roots = {"a": nn.Sequential(shared), "b": nn.Sequential(shared, shared, shared)}
    for runs in workers:
        with graphprof.Profiler(roots) as profiler, profiler.metering():
            for root in runs:
                roots[root](torch.ones(1, 2))
        focused.append(profiler.report().focus("a.0"))
    assert graphprof.merge(focused).totals.macs == 4 + 3 * 4


def test_a_tied_weight_is_not_pruned_by_its_second_holder():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    prune.l1_unstructured(model[1], "weight", 0.5)
    assert graphprof.summary(model, torch.ones(1, 4)).totals.effective_params == 24
