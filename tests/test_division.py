"""How explained time divides, on made-up events and recordings."""

from types import SimpleNamespace

import pytest
import torch
from helpers import FakeClock, Model, record
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import graphprof
from graphprof.core.recording import Explanation, Sample
from graphprof.meters.explain import blocked
from graphprof.meters.explain.division import Call, Costs, PathSum, Segment, add_segments
from graphprof.meters.explain.optimes import COMPILED, Event, executed_ops, with_kernels

MS = 1_000_000
FREE = Costs()


def events(*rows):
    return executed_ops([Event(name, start * MS, end * MS) for name, start, end in rows])


def divide(net_ms, *threads, costs=FREE, samples=(), children=0, unhindered=1.0):
    """A thread is its segment's start, end and blocked time, and its ops. Gives the ops, Python and waiting."""
    call, sums = Call(0, None, None, net_ns=round(net_ms * MS), children=children), PathSum()
    add_segments(
        [([Segment(call, *(round(ms * MS) for ms in times), unhindered)], ops) for *times, ops in threads], costs
    )
    sums.add(call, costs)
    sums.add_samples(samples)
    explanation = sums.explanation(has_op_threads=bool(samples))
    return explanation.op_ns / MS, explanation.python_ns / MS, explanation.wait_ns / MS


def test_an_op_is_the_outermost_that_does_not_run_as_others():
    ops = events(
        ("a label", 0, 99),
        ("aten::conv2d", 1, 20),
        ("aten::convolution", 2, 19),
        ("aten::mkldnn_convolution", 3, 18),
        ("aten::linear", 30, 50),
        ("aten::addmm", 32, 49),
        ("aten::copy_", 33, 35),
        ("## Call CompiledFxGraph abc ##", 60, 90),
        ("aten::mm", 70, 80),
        ("autograd::engine::evaluate_function: AddBackward0", 91, 92),
    )
    own = {op.name: op.own_ns / MS for op in ops}
    assert own == {"conv2d": 2, "convolution": 17, "linear": 3, "addmm": 17, COMPILED: 20, "mm": 10}


def test_a_kernels_time_goes_to_the_op_that_launched_it():
    def raw(name, start, end, id=0, linked=0, device="CPU", is_label=False):
        fields = {"name": name, "start_ns": start, "end_ns": end, "duration_ns": end - start, "correlation_id": id}
        fields |= {"linked_correlation_id": linked, "is_user_annotation": is_label}
        fields["device_type"] = getattr(torch.autograd.DeviceType, device)
        return SimpleNamespace(**{key: lambda value=value: value for key, value in fields.items()})

    ops = executed_ops(
        with_kernels(
            [
                raw("aten::convolution", 0, 10, id=1),
                raw("aten::cudnn_convolution", 1, 9, id=2),
                raw("cudaLaunchKernel", 2, 3, id=1, linked=2),
                raw("a kernel", 500, 800, id=1, linked=2, device="CUDA"),
                raw("a label", 0, 900, linked=1, device="CUDA", is_label=True),
                raw("triton_poi_fused_add", 20, 30, id=3),
                raw("another kernel", 800, 850, id=2, linked=3, device="CUDA"),
            ]
        )
    )
    assert [(op.name, op.device_ns) for op in ops] == [("convolution", 300), (COMPILED, 50)]


def test_a_thread_divides_into_ops_python_and_waiting():
    assert divide(100, (0, 100, 30, events(("aten::mm", 10, 60)))) == (50, 20, 30)


def test_the_time_that_other_programs_took_is_left_out():
    assert divide(100, (0, 100, 30, events(("aten::mm", 10, 60))), unhindered=0.5) == (25, 10, 15)


def test_waiting_for_children_is_not_the_callers():
    assert divide(10, (0, 110, 100, [])) == (0, 10, 0)


def test_helpers_ops_count_once_where_they_overlap_and_the_wait_for_them_is_no_wait():
    helper = 0, 100, 75, events(("aten::mm", 0, 25))
    assert divide(100, (0, 100, 100, []), *[helper] * 4) == (25, 0, 75)


def test_being_blocked_inside_an_op_is_no_wait():
    assert divide(100, (0, 100, 30, events(("aten::mm", 0, 100)))) == (100, 0, 0)


@pytest.mark.parametrize(("sampled", "expected"), [((9, 0), (70, 30, 0)), ((0, 9), (70, 0, 30))])
def test_samples_tell_whether_it_was_blocked_inside_an_op_or_after(sampled, expected):
    samples = (Sample("f", "f.py", 1, *sampled),)
    assert divide(100, (0, 100, 30, events(("aten::mm", 0, 70))), samples=samples) == expected


def test_a_loop_of_tiny_ops_is_not_python_because_of_the_profiler():
    """Each op takes 1 us and its call 0.5 us. Recording adds 0.5 us inside its event and 1.5 us outside."""
    ops = executed_ops([Event("aten::add", 3_500 * at + 2_000, 3_500 * (at + 1)) for at in range(1_000)])
    costs = Costs(event_ns=2_000, outside_ns=1_500, between_ns=2_000)
    assert divide(3.5, (0, 3.5, 0, ops), costs=costs) == (1.5, 0, 0)


def test_the_cost_of_the_wrappers_is_taken_out():
    assert divide(10, (0, 10, 0, []), costs=Costs(inner_ns=MS, outer_ns=2 * MS), children=3) == (0, 3, 0)


@pytest.mark.parametrize(
    ("cpu", "ready", "expected"), [(25, 75, (0, 0.25)), (0, 10, (100 * MS, 0.9)), (25, 50, (50 * MS, 0.5))]
)
def test_waiting_for_a_processor_is_not_being_blocked(monkeypatch, cpu, ready, expected):
    now = SimpleNamespace(wall=0, cpu=0, ready=0)
    clocks = SimpleNamespace(perf_counter_ns=lambda: now.wall * MS, thread_time_ns=lambda: now.cpu * MS)
    monkeypatch.setattr(blocked, "time", clocks)
    monkeypatch.setattr(blocked, "_ready_ns", lambda: now.ready * MS)
    clock = blocked.BlockedClock()
    now.wall, now.cpu, now.ready = 100, cpu, ready
    assert clock.lap() == expected


TREES = st.recursive(st.just([]), lambda below: st.lists(below, max_size=4), max_leaves=12)
PARTS = st.integers(0, 10**7)


def timed_tree(tree, draw):
    def build(below):
        return Model(clock, draw(PARTS) / 1e9, **{str(at): build(child) for at, child in enumerate(below)})

    clock = FakeClock()
    return record(build(tree), clock, runs=2)._results.analysis.recording


@settings(max_examples=40)
@given(TREES, st.data())
def test_the_three_parts_add_up_to_the_net_time_of_every_row_or_are_unknown(tree, data):
    recording, draw = timed_tree(tree, data.draw), data.draw
    missed = draw(st.sets(st.sampled_from(range(len(recording.paths))), max_size=1))
    paths = [
        path if at in missed else replace(path, explanation=Explanation(1, draw(PARTS), draw(PARTS), draw(PARTS)))
        for at, path in enumerate(recording.paths)
    ]
    report = graphprof.Report(replace(recording, paths=tuple(paths)))
    options = {
        "view": st.sampled_from(["tree", "flat"]),
        "depth": st.none() | st.integers(0, 3),
        "fold": st.sampled_from([None, True, False]),
        "max_rows": st.none() | st.integers(3, 8),
    }
    table = report.table(columns=["net_s", "op_s", "python_s", "wait_s"], **draw(st.fixed_dictionaries(options)))
    _, *columns = table.to_dict().values()
    unknown = 0
    for net, *parts in zip(*columns, strict=True):
        if None in parts:
            unknown += 1
            assert parts == [None] * 3
        else:
            assert min(parts) >= 0
            assert sum(parts) == pytest.approx(net, abs=1e-15)
    if report._results.analysis.explained:
        assert unknown == any(recording.paths[at].timing.net_ns for at in missed)
