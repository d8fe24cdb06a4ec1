import time

import pytest
import torch
from helpers import Model, column

import graphprof

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class SimulatedDevice:
    """Runs queued kernels one after another, while the host goes on."""

    def __init__(self, clock):
        self.clock, self.free_at, self.waits, self.in_capture = clock, 0, 0, False

    def launch(self, seconds):
        self.free_at = max(self.free_at, self.clock.ns) + round(seconds * 1e9)

    def synchronize(self):
        self.clock.ns = max(self.free_at, self.clock.ns)

    def mark(self):
        return Event(self, max(self.free_at, self.clock.ns))

    def anchor(self):
        return Event(self, self.clock.ns)

    def capturing(self):
        return self.in_capture


class Event:
    def __init__(self, device, ns):
        assert not device.in_capture
        self.device, self.ns = device, ns

    def query(self):
        assert not self.device.in_capture
        return self.ns <= self.device.clock.ns

    def synchronize(self):
        if not self.query():
            self.device.waits += 1
            self.device.clock.ns = self.ns

    def elapsed_time(self, other):
        assert self.query() and other.query()
        return (other.ns - self.ns) / 1e6


class Step:
    def __init__(self, action):
        self.action = action

    def predict(self, item=None):
        self.action()


@pytest.fixture
def device(clock):
    return SimulatedDevice(clock)


def test_a_kernel_is_billed_to_its_node_and_nothing_waits_before_the_report(clock, device):
    steps = {"heavy": Step(lambda: device.launch(5)), "light": Step(lambda: device.launch(1))}
    model = Model(
        clock, 2, **steps, fetch=Step(device.synchronize), after=Model(clock, 3), tail=Step(lambda: device.launch(4))
    )
    with graphprof.Profiler(model, clock=clock, device=device) as profiler:
        model.predict()
        assert device.waits == 0
    expected = {"Model": 2, "heavy": 5, "light": 1, "fetch": 0, "after": 3, "tail": 4}
    assert column(profiler.report(), "net_s") == pytest.approx(expected, abs=1e-6)
    assert profiler.report().totals.total_s == pytest.approx(clock.ns / 1e9)


@pytest.mark.parametrize("in_one_run", [False, True])
def test_long_traffic_is_folded_as_the_device_catches_up(clock, device, in_one_run):
    model = Model(clock, 0.001, kernel=Step(lambda: device.launch(0.003)), fetch=Step(device.synchronize))
    with graphprof.Profiler(model, clock=clock, device=device) as profiler:
        serve = lambda: [model.predict() for _ in range(35_000)]  # noqa: E731
        (profiler.section("serve")(serve) if in_one_run else serve)()
    assert device.waits == 0
    assert profiler.report().graph.nodes["kernel"]["total_s"] == pytest.approx(105, rel=1e-4)
    assert profiler.report().graph.nodes["kernel"]["p99_s"] == pytest.approx(0.003, rel=0.01)


def test_no_event_is_queued_during_graph_capture(clock, device):
    model = Model(clock, 1, inner=Model(clock, 1))
    with graphprof.Profiler(model, clock=clock, device=device) as profiler:
        with profiler.section("capture"):
            device.in_capture = True
            model.predict()
            device.in_capture = False
        device.in_capture = True
        model.predict()
        device.in_capture = False
    assert column(profiler.report(), "calls") == {"Model": 1, "inner": 1, "capture": 1}


def test_reports_carry_device_totals_and_the_configuration(clock):
    class Net(torch.nn.Linear):
        def forward(self, x):
            clock.spend(self.out_features)

    model = torch.nn.Sequential(Net(1, 2), Net(1, 3, device="meta"))
    report = graphprof.profile(model, 0, warmup=0, repeats=1, clock=clock)
    assert report.totals.device_s == {"cpu": 2.0, "meta": 3.0}
    assert report.configuration["torch"] == torch.__version__
    assert report.configuration["threads"] == str(torch.get_num_threads())


def lopsided():
    sizes = [(8, 8192), (8192, 8192), (8192, 8)]
    return torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes)).cuda(), torch.ones(8192, 8, device="cuda")


@needs_gpu
@torch.no_grad()
def test_gpu_net_times_add_up_and_the_heavy_matmul_is_billed_for_itself():
    model, x = lopsided()
    with graphprof.Profiler(model) as profiler:
        model(x)
        torch.cuda.synchronize()
        profiler.reset()
        start = time.perf_counter()
        for _ in range(10):
            model(x)
        torch.cuda.synchronize()
        wall = time.perf_counter() - start
    assert sum(column(profiler.report(), "net_s").values()) == pytest.approx(wall, rel=0.05)
    assert column(profiler.report(), "net_pct")["1"] > 80


@needs_gpu
@pytest.mark.parametrize(
    "model",
    [torch.nn.TransformerEncoderLayer(64, 4, batch_first=True), torch.nn.LSTM(16, 32, 2), torch.nn.Conv2d(3, 8, 3)],
)
def test_gpu_macs_equal_the_cpus(model):
    on_cpu, on_gpu = graphprof.summary(model.cpu()).totals, graphprof.summary(model.cuda()).totals
    assert (on_gpu.macs, on_gpu.unknown_ops) == (on_cpu.macs, {})
    assert on_gpu.allocator_peak_bytes >= on_gpu.output_bytes + on_gpu.param_bytes


@needs_gpu
@torch.no_grad()
def test_gpu_peak_after_a_reset_inside_metering_leaves_out_earlier_allocations():
    model, x = torch.nn.Linear(8, 8).cuda(), torch.ones(1, 8, device="cuda")
    model(x)
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    with graphprof.Profiler(model) as profiler, profiler.metering():
        profiler.reset()
        model(x)
    assert 0 < profiler.report().totals.allocator_peak_bytes < torch.cuda.memory_allocated() + 2**29


@needs_gpu
@torch.no_grad()
def test_gpu_graph_capture_keeps_working():
    model, x = lopsided()
    graph = torch.cuda.CUDAGraph()
    with graphprof.Profiler(model) as profiler:
        expected = model(x)
        with torch.cuda.graph(graph):
            result = model(x)
        graph.replay()
    torch.testing.assert_close(result, expected)
    assert profiler.report().totals.calls == 1
