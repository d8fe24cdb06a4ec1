from itertools import combinations, pairwise

from helpers import FakeClock, Sleeper, run_in_fake_time
from hypothesis import given
from hypothesis import strategies as st

import graphprof
from graphprof.views.lanes import timelines
from graphprof.views.layout import lay_out

pairs = st.tuples(st.integers(0, 8), st.integers(0, 8)).filter(lambda edge: edge[0] != edge[1])


@given(st.lists(pairs, unique=True, max_size=16))
def test_no_box_overlaps_another_or_an_edge(edges):
    layout = lay_out(9, edges)
    for a, b in combinations(layout.boxes, 2):
        assert a.column != b.column or abs(a.y - b.y) > 0.999
    assert all(0.499 < box.y < layout.height - 0.499 for box in layout.boxes)
    for (source, target), route in zip(edges, layout.routes, strict=True):
        assert (route[0], route[-1]) == (layout.boxes[source], layout.boxes[target])
        assert {b.column - a.column for a, b in pairwise(route)} in ({1}, {-1})
        for place in route[1:-1]:
            assert all(abs(box.y - place.y) > 0.5 for box in layout.boxes if box.column == place.column)


def test_only_a_cycle_makes_an_edge_run_backwards_and_crossings_are_undone():
    layout = lay_out(5, [(0, 1), (0, 2), (1, 4), (2, 3), (4, 0)])
    assert [route[0].column > route[-1].column for route in layout.routes] == [False, False, False, False, True]
    y = [box.y for box in layout.boxes]
    assert (y[1] < y[2]) == (y[4] < y[3])
    assert [box.column for box in lay_out(3, [(0, 1), (0, 2), (2, 1)]).boxes] == [0, 2, 1]


def sleepers(inner):
    phases = st.lists(st.lists(inner, min_size=1, max_size=3), max_size=2)
    return st.tuples(st.integers(1, 9), phases)


@given(st.recursive(st.tuples(st.integers(1, 9), st.just([])), sleepers, max_leaves=8))
def test_calls_share_a_lane_only_in_turn_and_those_waited_for_are_the_critical_path(plan):
    def build(plan, name):
        named = [{f"{name}_{p}{c}": child for c, child in enumerate(phase)} for p, phase in enumerate(plan[1])]
        return Sleeper(plan[0], *({key: build(child, key) for key, child in phase.items()} for phase in named))

    clock, model = FakeClock(), build(plan, "m")
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, model.predict())
    analysis = profiler.report()._results.analysis
    ((_, run, lanes, waited),) = timelines(analysis)
    for a, b in combinations(range(len(lanes)), 2):
        assert lanes[a] != lanes[b] or run.end_ns[a] <= run.start_ns[b] or run.end_ns[b] <= run.start_ns[a]
    assert lanes[0] == 0 and all(lanes[span] > lanes[run.parent[span]] for span in range(1, len(lanes)))
    assert waited == [analysis.timings[path].critical_ns > 0 for path in run.path]
