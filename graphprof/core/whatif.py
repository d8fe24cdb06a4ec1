"""Predicting latency if some nodes were faster."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.critical import critical_below
from graphprof.core.recording import NO_PARENT, WAIT_TRACK, Run, Track


def what_if(analysis: Analysis, speedups: Mapping[str, float]) -> float:
    recording = analysis.recording
    factors = {}
    for name, factor in speedups.items():
        if isinstance(factor, bool) or not isinstance(factor, int | float) or not factor > 0:
            raise ValueError(f"the speed-up of {name!r} must be a number above 0, not {factor!r}")
        factors[analysis.node_named(name)] = factor
    latency_ns = analysis.whole.durations.mean_ns
    if latency_ns is None:
        raise ValueError("what_if needs timed runs: use graphprof.profile(), or call the model outside metering()")

    for node in factors:
        if not (share := analysis.share(node)).timed or not share.in_runs:
            name = recording.nodes[node].name
            raise ValueError(f"no run timed {name!r}, so its part in the latency is unknown: see the report's footer")

    timeline = [run for run in recording.timeline if run.path[0] not in analysis.apart]
    speeds: list[float] = []
    for index, path in enumerate(recording.paths):
        inherited = 1.0 if path.parent == NO_PARENT else speeds[path.parent]
        speeds.append(inherited * (factors.get(path.node, 1.0) if index in analysis.outermost else 1.0))
    if not analysis.overlaps or any(_has_producer(run, analysis) for run in timeline):
        before = analysis.root_ns
        after = math.fsum(cost.critical_ns / speed for cost, speed in zip(analysis.own, speeds, strict=True))
    elif timeline:
        before = sum(run.duration_ns for run in timeline)
        wait_speeds = _whole_speeds(analysis, speeds)
        after = math.fsum(_replay(run, speeds, wait_speeds) for run in timeline)
    else:
        raise ValueError("calls overlap, so what_if needs kept runs, and this report has none: see keep_runs")
    return latency_ns / 1e9 * after / before if before else 0.0


def _whole_speeds(analysis: Analysis, speeds: list[float]) -> list[float]:
    """How much faster each path is with all that it calls. A wait for a shared call shrinks by as much."""
    scaled = (round(cost.critical_ns / speed) for cost, speed in zip(analysis.own, speeds, strict=True))
    times = zip(critical_below(analysis), analysis.call_tree.sum_below(scaled), speeds, strict=True)
    return [old / new if new else math.inf if old else own for old, new, own in times]


def _has_producer(run: Run, analysis: Analysis) -> bool:
    """Whether a generator's steps wait for work that runs across them. That cannot be replayed step by step."""
    paths = analysis.recording.paths
    return any(
        parent != NO_PARENT and end > run.end_ns[parent] and paths[path].timing.waited_ns
        for path, parent, end in zip(run.path, run.parent, run.end_ns, strict=True)
    )


def _replay(run: Run, speeds: list[float], wait_speeds: list[float]) -> float:
    """The root's new duration. A span's new duration depends only on its children's, so go bottom up."""
    children: list[list[int]] = [[] for _ in run.path]
    lengths = [0.0] * len(run.path)
    for span in reversed(range(len(run.path))):
        speed = (wait_speeds if run.tracks[run.track[span]].name == WAIT_TRACK else speeds)[run.path[span]]
        lengths[span] = _schedule(run, span, children[span][::-1], lengths, speed)
        parent = run.parent[span]
        # Host work may run ahead of a caller whose device is still busy. That caller did not wait for it.
        if parent != NO_PARENT and run.start_ns[parent] <= run.start_ns[span] <= run.end_ns[span] <= run.end_ns[parent]:
            children[parent].append(span)
    return math.fsum(lengths[span] for span in run.roots)


class _Branch(NamedTuple):
    """A child on its caller's own track, or all the children on one other track."""

    ready: int  # When the caller started it or queued it.
    start: int
    end: int
    new_length: float
    track: Track


def _branches(run: Run, span: int, children: list[int], lengths: list[float], speed: float) -> list[_Branch]:
    branches: dict[int, _Branch] = {}
    for child in children:
        number, start, end = run.track[child], run.start_ns[child], run.end_ns[child]
        key, track = (~child, Track("")) if number == run.track[span] else (number, run.tracks[number])
        if (known := branches.get(key)) is None:
            ready = min(max(track.queued_ns, run.start_ns[span]), start) if track.pool else start
            branches[key] = _Branch(ready, start, end, lengths[child], track)
        else:
            longer = known.new_length + max(start - known.end, 0) / speed + lengths[child]
            branches[key] = known._replace(end=max(end, known.end), new_length=longer)
    return sorted(branches.values())


def _schedule(run: Run, span: int, children: list[int], lengths: list[float], speed: float) -> float:
    """A branch follows all that had ended when it was started, after the same gap of the caller's own work.

    A job in a pool then waits for the first free worker.
    """
    running: list[tuple[int, float]] = []
    pools: dict[int, tuple[list[int], list[float]]] = {}  # When the busy workers come free, then and now.
    joined, new_joined = run.start_ns[span], 0.0
    for ready, start, end, new_length, track in _branches(run, span, children, lengths, speed):
        while running and running[0][0] <= ready:
            joined, ended = heapq.heappop(running)
            new_joined = max(new_joined, ended)
        new_ready = new_joined + (ready - joined) / speed
        busy, new_busy = pools.setdefault(track.pool, ([], []))
        if track.pool and len(busy) >= max(track.workers, 1):
            ready, new_ready = max(ready, heapq.heappop(busy)), max(new_ready, heapq.heappop(new_busy))
        new_end = new_ready + max(start - ready, 0) / speed + new_length
        heapq.heappush(busy, end)
        heapq.heappush(new_busy, new_end)
        heapq.heappush(running, (end, new_end))
    last = max([joined, *(end for end, _ in running)])
    return max([new_joined, *(new_end for _, new_end in running)]) + (run.end_ns[span] - last) / speed
