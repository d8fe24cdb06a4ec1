import asyncio
import gc
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import FakeClock, column, flushing_every, run_in_fake_time
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated import EVENT_S, LAUNCH_S, Event, SimulatedGpu

import graphprof
from graphprof.meters.allocator import AllocatorPeak

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MS = 1e-3


def near(expected, within=0.1 * MS):
    return pytest.approx(expected, abs=within)


class Step:
    def __init__(self, action, **dependencies):
        self.action, self.model_dependencies = lambda: action(), dependencies  # A kept method would become a node.

    def predict(self):
        return self.action()


def chain(**steps):
    """Calls the steps in turn, and gives the last one's result."""
    return Step(lambda: [step.predict() for step in steps.values()][-1], **steps)


class Kernel(torch.nn.Module):
    """A layer that launches one kernel where its weight is."""

    def __init__(self, gpu, seconds, weight=None):
        super().__init__()
        self.launch = lambda index: gpu.launch(seconds, index)
        self.register_buffer("weight", gpu.tensor() if weight is None else weight)

    def forward(self, x=None):
        return self.launch(self.weight.device.index or 0)

    def predict(self):
        return self()


@pytest.fixture
def gpu(clock, monkeypatch, request):
    gpu = SimulatedGpu(clock, monkeypatch, getattr(request, "param", "cuda"), count=1)
    gpu.tensor()
    return gpu


every_kind = pytest.mark.parametrize("gpu", ["cuda", "xpu", "mps"], indirect=True)


def service(gpu):
    return chain(tok=Step(lambda: gpu.sleep(5 * MS)), net=Kernel(gpu, 40 * MS), fetch=Step(gpu.synchronize))


def latencies(report):
    return [run.duration_ns / 1e9 for run in sorted(report._recording.timeline)]


def gap_kinds(report):
    return {gap.kind for gap in report.totals.gaps}


def trace_rows(report):
    rows = {}
    for event in json.loads(report.render("trace"))["traceEvents"]:
        if event["ph"] == "X":
            rows.setdefault(event["tid"], []).append((event["ts"], event["ts"] + event["dur"], event["name"]))
    return list(rows.values())


@every_kind
def test_a_kernel_is_billed_to_its_node_and_nothing_waits_before_the_report(clock, gpu):
    model = chain(
        before=Step(lambda: gpu.sleep(2)),
        heavy=Kernel(gpu, 5),
        plain=Step(lambda: gpu.launch(1) is None),
        fetch=Step(gpu.synchronize),
        after=Step(lambda: gpu.sleep(3)),
        tail=Kernel(gpu, 4),
    )
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
        assert gpu.waits == 1
    report = profiler.report()
    expected = {"Step": 0, "before": 2, "heavy": 5, "plain": 1, "fetch": 0, "after": 3, "tail": 4}
    assert column(report, "net_s") == near(expected)
    assert report.totals.total_s == near(clock.ns / 1e9)
    assert sum(column(report, "net_pct").values()) == pytest.approx(100)
    assert report.configuration["gpu"] == f"Simulated {gpu.kind}"
    assert not report.totals.gaps


def test_a_stage_that_launches_nothing_has_host_time_even_behind_a_kernel(clock, gpu):
    net = chain(a=Kernel(gpu, 3 * MS), b=Kernel(gpu, 37 * MS))
    model = chain(net=net, tok=Step(lambda: gpu.sleep(5 * MS)), fetch=Step(gpu.synchronize))
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
    report = profiler.report()
    assert [column(report, "total_s")[name] for name in ("Step", "net", "tok", "fetch")] == near([0.04, 0.04, 0.005, 0])
    assert column(report, "critical_pct")["tok"] == 0
    assert sum(column(report, "critical_pct").values()) == pytest.approx(100)
    assert [[name for *_, name in row] for row in trace_rows(report)][1] == ["tok"]


@pytest.mark.parametrize("flush_every", [None, 5])
def test_threads_on_one_stream_keep_their_own_latencies(clock, gpu, flush_every):
    model, waited = service(gpu), []

    def client():
        for _ in range(4):
            start = clock()
            model.predict()
            waited.append((clock() - start) / 1e9)

    with flushing_every(flush_every), graphprof.Profiler(model, clock=clock) as profiler:
        gpu.in_threads(*((2 * MS * at, client) for at in range(4)))
    report = profiler.report()
    assert sorted(latencies(report)) == near(sorted(waited))
    tok, net = report.graph.nodes["tok"], report.graph.nodes["net"]
    assert (tok["mean_s"], tok["std_s"]) == near((5 * MS, 0))
    assert net["total_s"] == near(sum(waited) - 16 * 5 * MS, 2 * MS)
    assert gap_kinds(report) == {"shared_stream"}


def test_host_work_beside_the_device_is_explained_and_not_taken_for_latency(clock, gpu):
    model = chain(tok=Step(lambda: gpu.sleep(5 * MS)), net=Kernel(gpu, 40 * MS))
    with graphprof.Profiler(model, clock=clock) as profiler:
        for _ in range(5):
            model.predict()
    report = profiler.report()
    assert "Net % adds up to 110" in str(report)
    assert sum(column(report, "critical_pct").values()) == pytest.approx(100)
    assert [report.what_if({"net": factor}) for factor in (1, 2)] == near([0.041, 0.021])


def test_profile_frees_its_events(clock, gpu):
    graphprof.profile(Kernel(gpu, MS), 0, clock=clock, repeats=2)
    gc.collect()
    assert gpu.events_freed == gpu.events_made > 0


def test_a_burst_comes_out_in_order(clock, gpu):
    model = chain(net=Kernel(gpu, 40 * MS), fetch=Step(gpu.synchronize))
    with graphprof.Profiler(model, clock=clock) as profiler:
        gpu.in_threads(*((2 * MS * at, model.predict) for at in range(4)))
    assert latencies(profiler.report()) == near([0.040, 0.078, 0.116, 0.154])


def test_a_call_that_leaves_its_result_on_a_shared_stream_lasts_until_that_is_ready(clock, gpu):
    model = Kernel(gpu, 40 * MS)
    with graphprof.Profiler(model, clock=clock) as profiler:
        waited = gpu.in_threads(*((2 * MS * at, lambda: (model(), gpu.synchronize())) for at in range(4)))
    assert latencies(profiler.report()) == near(waited)


def test_threads_with_streams_of_their_own_miss_nothing(clock, gpu):
    model = service(gpu)
    with graphprof.Profiler(model, clock=clock) as profiler:
        gpu.in_threads(*((2 * MS * at, lambda: (gpu.use_own_stream(), model.predict())) for at in range(4)))
    assert column(profiler.report(), "mean_s") == near({"Step": 0.045, "tok": 0.005, "net": 0.04, "fetch": 0})
    assert not profiler.report().totals.gaps


def test_tasks_on_one_stream_keep_their_own_latencies(clock, gpu):
    class Service:
        net = None

        async def predict(self, hit):
            await asyncio.sleep(5 * MS if hit else (self.net().ready_ns - clock()) / 1e9)

    async def traffic():
        await asyncio.gather(model.predict(False), model.predict(True), model.predict(False))

    model = Service()
    model.net = Kernel(gpu, 40 * MS)
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, traffic())
    assert latencies(profiler.report()) == near([0.04, 0.005, 0.08])


def test_a_stream_and_an_awaited_call_are_timed_by_their_results(clock, gpu):
    class Decoder:
        def stream(self):
            for _ in range(3):
                yield gpu.launch(10 * MS)

        async def predict(self):
            return gpu.launch(20 * MS)

    model = Decoder()
    with graphprof.Profiler(model, clock=clock) as profiler:
        gpu.in_threads((0, lambda: (list(model.stream()), run_in_fake_time(clock, model.predict()))))
    assert latencies(profiler.report()) == near([0.03, 0.02])
    assert not profiler.report().totals.gaps


def test_work_that_a_run_hands_to_a_pool_is_its_own(clock, gpu):
    net = Step(lambda: gpu.launch(40 * MS) is None)
    with ThreadPoolExecutor(1) as pool:
        model = Step(lambda: (pool.submit(net.predict).result(), gpu.synchronize()), net=net)
        with graphprof.Profiler(model, clock=clock) as profiler:
            model.predict()
    assert column(profiler.report(), "net_s") == near({"Step": 0, "net": 0.04})
    assert not profiler.report().totals.gaps


@pytest.mark.parametrize(("other_at", "gaps"), [(0, set()), (3 * MS, {"unclaimed_device_work"})])
def test_a_host_only_request_does_not_get_an_unwatched_threads_kernel(clock, gpu, other_at, gaps):
    model = chain(cache=Step(lambda: gpu.sleep(5 * MS)))
    with graphprof.Profiler(model, clock=clock) as profiler:
        gpu.in_threads((other_at, lambda: gpu.launch(0.2)), (MS, model.predict))
    assert column(profiler.report(), "total_s") == near({"Step": 0.005, "cache": 0.005})
    assert gap_kinds(profiler.report()) == gaps


@pytest.mark.parametrize(("waits", "expected"), [(True, 0.245), (False, 0.04)])
def test_earlier_work_counts_only_if_the_caller_waited_for_it(clock, gpu, waits, expected):
    model = service(gpu) if waits else Kernel(gpu, 40 * MS)
    with graphprof.Profiler(model, clock=clock) as profiler:
        gpu.launch(0.205)
        model.predict()
    assert profiler.report().totals.total_s == near(expected)
    assert not waits or profiler.report().graph.nodes["net"]["total_s"] == near(0.04)


def test_a_section_that_does_not_wait_has_the_work_that_it_launched(clock, gpu):
    with graphprof.Profiler(Kernel(gpu, 1), clock=clock) as profiler:
        gpu.in_threads((0, profiler.section("optimizer")(lambda: gpu.launch(0.2).grad)))
    assert profiler.report().graph.nodes["optimizer"]["total_s"] == near(0.2)


@pytest.mark.parametrize("waits_inside", [False, True])
def test_runs_that_are_queued_ahead_follow_each_other_in_a_trace(clock, gpu, waits_inside):
    model = chain(first=Step(gpu.synchronize if waits_inside else bool), net=Kernel(gpu, 40 * MS))
    with graphprof.Profiler(model, clock=clock) as profiler:
        for _ in range(5):
            model.predict()
    assert latencies(profiler.report()) == near([0.04] * 5)
    runs = [span for span in trace_rows(profiler.report())[0] if span[2] == "Step"]
    assert len(runs) == 5
    assert all(before[1] <= after[0] + 1e-3 for before, after in pairwise(runs))


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(["launch", "wait", "launch and work"]), st.integers(1, 9)), min_size=1),
    st.sampled_from([None, 2, 7]),
)
def test_time_is_conserved_whatever_the_device_has_reached_at_a_flush(steps, flush_every):
    with pytest.MonkeyPatch.context() as monkeypatch:
        gpu = SimulatedGpu(clock := FakeClock(), monkeypatch)
        gpu.tensor()
        actions = {
            "launch": lambda ms: lambda: gpu.launch(ms * MS),
            "wait": lambda ms: lambda: (gpu.synchronize(), gpu.sleep(ms * MS)),
            "launch and work": lambda ms: lambda: (gpu.launch(ms * MS), gpu.sleep(4 * MS)),
        }
        inner = chain(**{f"s{at}": Step(actions[kind](ms)) for at, (kind, ms) in enumerate(steps)})
        model = chain(inner=inner, last=Kernel(gpu, MS))
        with flushing_every(flush_every), graphprof.Profiler(model, clock=clock) as profiler:
            for _ in range(3):
                model.predict()
        report = profiler.report()
    assert report.totals.total_s == near(clock.ns / 1e9, 2 * MS)
    assert sum(column(report, "net_s").values()) == pytest.approx(report.totals.total_s, rel=1e-6)
    assert sum(column(report, "critical_pct").values()) == pytest.approx(100)
    for at, (kind, ms) in enumerate(steps):
        assert kind != "launch" or report.graph.nodes[f"s{at}"]["total_s"] == near(3 * ms * MS)


@pytest.mark.parametrize("in_one_run", [False, True])
def test_long_traffic_reuses_its_events_and_stays_sharp(clock, gpu, in_one_run):
    model = chain(host=Step(lambda: clock.spend(0.5)), kernel=Kernel(gpu, 0.3 * MS), rest=Step(lambda: clock.spend(MS)))
    with flushing_every(100), graphprof.Profiler(model, clock=clock) as profiler:
        serve = lambda: [model.predict() is None for _ in range(2_000)]  # noqa: E731
        (profiler.section("serve")(serve) if in_one_run else serve)()
    assert gpu.waits == 0
    assert gpu.events_made < 150
    kernel = profiler.report().graph.nodes["kernel"]
    assert (kernel["mean_s"], kernel["std_s"]) == near((0.3 * MS + LAUNCH_S, 0), 1e-6)


def decoder(gpu, seconds=2e-6):
    return torch.nn.Sequential(*(torch.nn.Sequential(*(Kernel(gpu, seconds) for _ in range(10))) for _ in range(5)))


@pytest.mark.parametrize(("seconds", "delay"), [(2e-6, 50 * EVENT_S), (10 * MS, 0)])
def test_a_layer_costs_one_event_and_the_report_knows_if_that_delayed_the_run(clock, gpu, seconds, delay):
    model = decoder(gpu, seconds)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model(None)
    assert gpu.events_recorded == 50 + 2  # The first boundary has one, and so has the anchor.
    overhead_ns = sum(path.timing.overhead_ns for path in profiler.report()._recording.paths)
    assert overhead_ns / 1e9 == near(delay, 3 * EVENT_S)


@every_kind
@pytest.mark.parametrize("seconds", [2e-6, MS])
def test_profile_takes_its_latency_from_runs_without_events(clock, gpu, seconds):
    model, start = decoder(gpu, seconds), clock()
    model(None)
    gpu.synchronize()
    stopwatch = (clock() - start) / 1e9
    report = graphprof.profile(model, 0, clock=clock, repeats=3)
    assert report.totals.total_s / report.totals.calls == pytest.approx(stopwatch, rel=1e-6)
    assert report.graph.nodes["2"]["total_s"] == pytest.approx(report.totals.total_s / 5, rel=0.03)


def test_a_model_is_followed_to_its_device_and_over_several(clock, monkeypatch):
    gpu = SimulatedGpu(clock, monkeypatch, count=3)
    first, second = Kernel(gpu, 0.2, torch.zeros(1)), Kernel(gpu, 0.3, torch.zeros(1))
    on_host = [True]

    def run():
        if not on_host:
            gpu.copy(first(), 2)
            return second()
        return None

    model = Step(run, first=first, second=second)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
        assert not gpu.events_recorded
        on_host.clear()
        first.weight, second.weight = gpu.tensor(1), gpu.tensor(2)
        model.predict()
    assert column(profiler.report(), "net_s") == near({"Step": 0, "first": 0.2, "second": 0.3})
    assert gpu.started == {1, 2}


def test_work_is_followed_to_a_device_that_holds_no_weights(clock, monkeypatch):
    gpu = SimulatedGpu(clock, monkeypatch, count=2)
    model = chain(net=Kernel(gpu, 0.1), wait=Step(gpu.synchronize), search=Step(lambda: {"ids": [gpu.launch(0.5, 1)]}))
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
    assert profiler.report().graph.nodes["search"]["total_s"] == near(0.5)


@every_kind
def test_an_offloaded_model_is_timed_where_it_runs(clock, gpu):
    hooks = pytest.importorskip("accelerate.hooks")
    net = Kernel(gpu, 0.2, torch.zeros(1, device="meta"))
    net._hf_hook = hooks.SequentialHook(hooks.AlignDevicesHook(), hooks.AlignDevicesHook(f"{gpu.kind}:0"))
    model = chain(net=net, fetch=Step(gpu.synchronize))
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
    assert profiler.report().totals.device_s == near({"cpu": 0, f"{gpu.kind}:0": 0.2})
    assert profiler.report().configuration["gpu"] == f"Simulated {gpu.kind}"


@pytest.mark.parametrize("in_module", [False, True])
def test_a_pipeline_that_holds_an_offloaded_model_gets_its_inputs_as_they_are(in_module):
    accelerate = pytest.importorskip("accelerate")

    class Pipeline(torch.nn.Module if in_module else object):
        def forward(self, x):
            return self.net(x / x.max().item())

        predict = forward

    model = Pipeline()
    model.net = accelerate.cpu_offload(torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.device("cpu"))
    report = graphprof.summary(model, torch.ones(3, 4))
    assert report.totals.macs == 24
    assert set(column(report, "device").values()) == {"cpu"}


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_model_on_the_second_device_does_not_start_the_first(clock, monkeypatch, device):
    gpu = SimulatedGpu(clock, monkeypatch, count=2)
    model = Kernel(gpu, 0.2, gpu.tensor(1))
    with graphprof.Profiler(model, clock=clock, device=device) as profiler:
        model()
    assert profiler.report().totals.total_s == near(0.2)
    del profiler
    gc.collect()
    assert gpu.events_freed == gpu.events_made > 0
    assert graphprof.profile(model, 0, clock=clock, repeats=2, device=device).totals.mean_s == near(0.2)
    assert gpu.started == {1}


def test_a_model_that_is_offloaded_to_the_current_device_is_timed_there(clock, monkeypatch):
    gpu, hooks = SimulatedGpu(clock, monkeypatch, count=2), pytest.importorskip("accelerate.hooks")
    gpu.current_device, gpu.started = 1, {1}
    net = Kernel(gpu, 0.2, torch.zeros(1, device="meta"))
    net._hf_hook, net.launch = hooks.AlignDevicesHook("cuda"), lambda _: gpu.launch(0.2, 1)
    with graphprof.Profiler(net, clock=clock) as profiler:
        net()
    assert profiler.report().totals.total_s == near(0.2)
    assert gpu.started == {1}


class HostLayer(torch.nn.Linear):
    def __init__(self, action):
        super().__init__(1, 1)
        self.action = action

    def forward(self, x=None):
        return self.action()


@every_kind
def test_a_model_on_the_cpu_records_no_event_while_the_program_uses_a_device(clock, gpu):
    model = torch.nn.Sequential(*(HostLayer(lambda: clock.spend(10 * MS)) for _ in range(3)))
    with graphprof.Profiler(model, clock=clock) as profiler:
        gpu.launch(15 * MS)
        model(None)
    assert column(profiler.report(), "net_s") == near({"Sequential": 0, "0": 0.01, "1": 0.01, "2": 0.01})
    assert graphprof.profile(model, 0, clock=clock, repeats=2).totals.mean_s == near(0.03)
    assert not gpu.events_made


def test_a_model_that_is_on_the_device_only_during_its_calls_is_timed_there(clock, gpu):
    model = torch.nn.Sequential(HostLayer(lambda: gpu.launch(0.2)), HostLayer(lambda: gpu.synchronize()))
    with graphprof.Profiler(model, clock=clock) as profiler:
        model(None)
        model(None)
    assert column(profiler.report(), "net_s") == near({"Sequential": 0, "0": 0.4, "1": 0})


def test_a_request_that_launches_nothing_has_host_times_while_earlier_work_ends(clock, gpu):
    hit = chain(lookup=Step(lambda: gpu.sleep(50 * MS)))
    model = Step(lambda: next(answers).predict(), net=(net := Kernel(gpu, 40 * MS)), hit=hit)
    answers = iter([net, hit])
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
        model.predict()
    assert sorted(latencies(profiler.report())) == near([0.04, 0.05])
    assert profiler.report().graph.nodes["lookup"]["total_s"] == near(0.05)
    assert sorted(len(row) for row in trace_rows(profiler.report())) == [2, 3]


def test_a_result_is_found_on_the_device_inside_an_object_of_any_class(clock, gpu):
    model = Step(lambda: SimpleNamespace(boxes=gpu.launch(40 * MS)))
    with graphprof.Profiler(model, clock=clock) as profiler:
        gpu.in_threads((0, model.predict))
    assert latencies(profiler.report()) == near([0.04])
    assert not profiler.report().totals.gaps


def test_a_kernel_that_is_launched_very_quickly_is_still_its_layers(clock, gpu):
    gpu.launch_s = 3e-6
    model = torch.nn.Sequential(Kernel(gpu, 0.1), Kernel(gpu, 0.2))
    with graphprof.Profiler(model, clock=clock) as profiler:
        model(None)
    assert column(profiler.report(), "net_s") == near({"Sequential": 0, "0": 0.1, "1": 0.2})


def test_times_are_right_when_the_first_event_waits_for_the_device(clock, gpu):
    gpu.new_streams_free_ns = 3_000_000  # Streams may share a queue in the hardware.
    model = service(gpu)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
        profiler.reset()
        model.predict()
    assert column(profiler.report(), "net_s") == near({"Step": 0, "tok": 0.005, "net": 0.04, "fetch": 0})


def test_times_are_right_when_another_thread_runs_just_after_the_first_event(clock, gpu, monkeypatch):
    record, delays = Event.record, [5 * MS]
    monkeypatch.setattr(Event, "record", lambda *args: (record(*args), clock.spend(delays.pop() if delays else 0)))
    model = chain(net=Kernel(gpu, 40 * MS), fetch=Step(gpu.synchronize), after=Step(lambda: gpu.sleep(MS)))
    with graphprof.Profiler(model, clock=clock) as profiler:
        gpu.in_threads((0, model.predict))
    assert column(profiler.report(), "net_s") == near({"Step": 0, "net": 0.04, "fetch": 0, "after": 0.001})
    assert not profiler.report().totals.gaps


@every_kind
def test_times_are_right_after_the_computer_has_slept(clock, gpu):
    model = service(gpu)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
        clock.spend(30)
        gpu.ahead_ns = 3600 * 10**9
        model.predict()
    first, second = sorted(profiler.report()._recording.timeline)
    assert (second.started_ns - first.started_ns) / 1e9 == near(30.045)


def test_requests_go_on_while_a_report_waits_for_the_device(clock, gpu):
    model, synchronize = Kernel(gpu, 1), Event.synchronize
    with ThreadPoolExecutor(1) as pool, graphprof.Profiler(model, clock=clock) as profiler:
        model()
        with pytest.MonkeyPatch.context() as patch, flushing_every(1):
            patch.setattr(Event, "synchronize", lambda event: (pool.submit(model).result(60), synchronize(event)))
            assert profiler.report().totals.calls == 1
    assert profiler.report().totals.calls > 1


def test_a_request_does_not_get_the_work_that_a_pool_launched_for_another(clock, gpu):
    net, tok = Kernel(gpu, 40 * MS), Step(lambda: gpu.sleep(5 * MS))

    def predict():
        if not gpu.stream().free_ns:
            pool.submit(net.predict).result()
            return gpu.synchronize()
        tok.predict()
        gpu.sleep(45 * MS)
        return net()

    with ThreadPoolExecutor(1) as pool, graphprof.Profiler(model := Step(predict, net=net, tok=tok), clock=clock) as p:
        gpu.in_threads((0, model.predict), (38 * MS, model.predict))
    assert p.report().graph.nodes["tok"]["total_s"] == near(5 * MS)


def test_a_report_during_graph_capture_touches_no_event(clock, gpu):
    model = Kernel(gpu, 1)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model()
        gpu.is_capturing = True
        profiler.report()
        gpu.is_capturing = False
    assert profiler.report().totals.total_s == near(1)


def test_naming_the_cpu_gives_host_times_and_naming_an_absent_device_is_an_error(clock, gpu):
    model = Kernel(gpu, 1)
    for device, expected in [("cpu", LAUNCH_S), ("cuda", 1), (torch.device("cuda:0"), 1)]:
        with graphprof.Profiler(model, clock=clock, device=device) as profiler:
            model()
        assert profiler.report().totals.total_s == near(expected)
        gpu.synchronize()
    for device in ("cuda:1", "mps"):
        with pytest.raises(ValueError, match="torch sees"):
            graphprof.Profiler(model, device=device)


def test_no_event_is_queued_during_graph_capture(clock, gpu):
    model = chain(inner=Kernel(gpu, 1))
    with graphprof.Profiler(model, clock=clock) as profiler:
        with profiler.section("capture"):
            gpu.is_capturing = True
            model.predict()
            gpu.is_capturing = False
        gpu.is_capturing = True
        model.predict()
        gpu.is_capturing = False
    assert column(profiler.report(), "calls") == {"Step": 1, "inner": 1, "capture": 1}


def test_the_compiler_does_not_trace_the_clock(clock, gpu):
    class Breaks(torch.nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    class Loop(torch.nn.Sequential):
        def forward(self, x):
            for layer in self:  # A break in a loop sends the whole function back to Python.
                x = layer(x)
            return x

    model = Loop(Breaks(2, 2), Breaks(2, 2))
    with graphprof.Profiler(model, clock=clock, device="cuda"):
        torch.compile(model, backend="eager")(torch.ones(2))
    assert gpu.events_recorded
    traced = [code.co_filename for ref in torch._dynamo.convert_frame.input_codes.seen if (code := ref())]
    assert __file__ in traced
    assert not [name for name in traced if Path(name).parent.name == "tracing"]


@pytest.mark.parametrize("runs_after", [0, 2])
def test_events_that_fail_raise_nothing_and_leave_a_gap(clock, gpu, runs_after):
    model = Kernel(gpu, 1)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model()
        gpu.error = "device-side assert triggered"
        for _ in range(runs_after):
            model()
    assert profiler.report().totals.calls == 1 + runs_after
    assert "device-side assert" in profiler.report().totals.gaps[0].text


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_forked_child_neither_uses_nor_frees_an_event(clock, gpu, device):
    model = chain(tok=Step(lambda: clock.spend(1)))
    profilers = [graphprof.Profiler(model, clock=clock, device=device)]
    model.predict()
    assert gpu.events_made
    for step in (bool, profilers[0].report, profilers[0].detach):
        step()
        if not (child := os.fork()):
            try:
                del step
                model.predict()
                profilers[0].report()
                profilers.pop().detach()
                gc.collect()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


@every_kind
def test_a_summary_leaves_the_devices_random_state_as_it_was(gpu):
    graphprof.summary(Step(lambda: gpu.random_states.__setitem__(0, 7)))
    assert gpu.random_states == [0]


class Memory:
    """Keeps a caching allocator's statistics."""

    def __init__(self, peak=0):
        self.stats = {"current": 0, "peak": peak, "allocated": 0, "freed": 0}

    def change(self, *amounts):
        for amount in amounts:
            self.stats["allocated" if amount > 0 else "freed"] += abs(amount)
            self.stats["current"] += amount
            self.stats["peak"] = max(self.stats["peak"], self.stats["current"])

    def nested(self):
        return {name: {"all": dict(self.stats)} for name in ("allocated_bytes", "requested_bytes")}


@pytest.mark.parametrize("earlier_peak", [0, 10**6])
@pytest.mark.parametrize("scratch", [0, 50])
def test_the_allocator_peak_has_scratch_memory_and_every_device_but_no_freed_argument(
    clock, monkeypatch, earlier_peak, scratch
):
    gpu, memories = SimulatedGpu(clock, monkeypatch, count=2), [Memory(earlier_peak), Memory(earlier_peak)]
    gpu.module.memory_stats_as_nested_dict = lambda index: memories[index].nested()
    gpu.started.update({0, 1})
    allocator = AllocatorPeak()
    allocator.begin()
    memories[0].change(100)
    for _ in range(3):  # Each op's argument is freed once the op has returned.
        memories[0].change(100, scratch, -scratch)
        allocator.after_op(0, 100)
        memories[0].change(-100)
    assert allocator.peak == 200 + scratch
    memories[1].change(4)
    allocator.note([gpu.tensor(1)], are_new=True)
    assert allocator.peak == 204 + scratch


def test_the_peak_of_an_allocator_without_statistics_is_unknown(gpu):
    def refuse(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    gpu.module.memory_stats_as_nested_dict = refuse
    allocator = AllocatorPeak()
    allocator.begin()
    allocator.note([gpu.tensor()], are_new=True)
    assert allocator.peak is None


@pytest.mark.parametrize("gpu", ["mps"], indirect=True)
def test_the_peak_on_mps_is_the_most_that_was_allocated_after_an_op(gpu):
    gpu.module.current_allocated_memory = iter([100, 300, 200]).__next__
    allocator = AllocatorPeak()
    allocator.begin()
    for _ in range(3):
        allocator.note([gpu.tensor()], are_new=True)
    assert allocator.peak == 300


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
