"""Predicting latency if some nodes were faster."""

from __future__ import annotations

import math
from collections.abc import Mapping

from graphprof.core.analysis import Analysis
from graphprof.core.recording import NO_PARENT, Run


def what_if(analysis: Analysis, speedups: Mapping[str, float]) -> float:
    recording = analysis.recording
    factors = {}
    for name, factor in speedups.items():
        if isinstance(factor, bool) or not isinstance(factor, int | float) or not factor > 0:
            raise ValueError(f"the speed-up of {name!r} must be a number above 0, not {factor!r}")
        factors[analysis.node_named(name)] = factor
    latency_ns = analysis.whole.durations.mean_ns
    if latency_ns is None:
        raise ValueError(
            "what_if needs timed runs: use graphprof.profile(), or call the model outside metering()"
        )

    speeds: list[float] = []
    for path, outermost in zip(recording.paths, analysis.outermost, strict=True):
        inherited = 1.0 if path.parent == NO_PARENT else speeds[path.parent]
        speeds.append(inherited * (factors.get(path.node, 1.0) if outermost else 1.0))
    if not analysis.overlaps:
        before = analysis.root_ns
        after = math.fsum(cost.ns / speed for cost, speed in zip(analysis.own, speeds, strict=True))
    elif recording.timeline:
        before = sum(run.end_ns[0] - run.start_ns[0] for run in recording.timeline)
        after = math.fsum(_replay(run, speeds) for run in recording.timeline)
    else:
        raise ValueError("calls overlap, so what_if needs kept runs, and this report has none: see keep_runs")
    return latency_ns / 1e9 * after / before if before else 0.0


def _replay(run: Run, speeds: list[float]) -> float:
    """The root's new duration. A span's new duration depends only on its children's, so go bottom up."""
    children: list[list[int]] = [[] for _ in run.path]
    lengths = [0.0] * len(run.path)
    for span in reversed(range(len(run.path))):
        lengths[span] = _schedule(run, span, children[span][::-1], lengths, speeds[run.path[span]])
        parent = run.parent[span]
        if parent != NO_PARENT and run.end_ns[span] <= run.end_ns[parent]:
            children[parent].append(span)
    return lengths[0]


def _schedule(run: Run, span: int, children: list[int], lengths: list[float], speed: float) -> float:
    """Start each child once what it followed has ended, after the same gap of the caller's own work.

    A child follows the previous child of its own thread or task. The first one there, and any on the
    caller's track, follows all that had ended before it.
    """
    starts, ends = run.start_ns, run.end_ns
    finishing = sorted(children, key=lambda child: (ends[child], child), reverse=True)
    new_end: dict[int, float] = {}
    last_on_track: dict[int, int] = {}
    joined_at, new_joined_at = starts[span], 0.0
    for child in children:
        while finishing and finishing[-1] in new_end and ends[finishing[-1]] <= starts[child]:
            done = finishing.pop()
            joined_at, new_joined_at = ends[done], max(new_joined_at, new_end[done])
        track = run.track[child]
        previous = last_on_track.get(track) if track != run.track[span] else None
        after, new_after = (
            (joined_at, new_joined_at) if previous is None else (ends[previous], new_end[previous])
        )
        new_end[child] = new_after + max(starts[child] - after, 0) / speed + lengths[child]
        last_on_track[track] = child
    last = max((ends[child] for child in children), default=starts[span])
    return max(new_end.values(), default=0.0) + (ends[span] - last) / speed
