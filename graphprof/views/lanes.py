"""Kept runs as timelines: each call below its caller, and calls that overlap below each other."""

from __future__ import annotations

import heapq
import math
from typing import NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.recording import NO_PARENT, Run
from graphprof.core.words import counted
from graphprof.views.units import human

_ROOTS = 6


class Timeline(NamedTuple):
    label: str
    run: Run
    lanes: list[int]  # For each span, its line from the top.
    waited: list[bool]  # For each span, whether it is on the run's critical path.


def timelines(analysis: Analysis) -> list[Timeline]:
    """The median and the slowest kept run of each root. The costliest root comes first."""
    by_root: dict[int, list[Run]] = {}
    for run in sorted(analysis.recording.timeline, key=lambda run: run.duration_ns):
        if run.path[0] not in analysis.apart:
            by_root.setdefault(analysis.node_of[run.path[0]], []).append(run)
    found = []
    for root in heapq.nlargest(_ROOTS, by_root, key=lambda root: analysis.share(root).total_ns):
        runs = by_root[root]
        kept = counted(len(runs), "kept run")
        chosen = {f"Median of {kept}": runs[(len(runs) - 1) // 2], f"Slowest of {kept}": runs[-1]}
        for words, run in (chosen if len(runs) > 1 else {"The one kept run": runs[0]}).items():
            name = f" of {analysis.recording.nodes[root].name}" if len(by_root) > 1 else ""
            children = _children(run)
            label = f"{words}{name}: {human(run.duration_ns / 1e9, 's')}"
            waited = _waited(analysis, run, children)
            found.append(Timeline(label, run, _lanes(run, children, waited), waited))
    return found


def _children(run: Run) -> list[list[int]]:
    """In the order of their starts. The last entry, at NO_PARENT, has the roots."""
    children: list[list[int]] = [[] for _ in range(len(run.path) + 1)]
    for span in sorted(range(len(run.path)), key=run.start_ns.__getitem__):
        children[run.parent[span]].append(span)
    return children


def _lanes(run: Run, children: list[list[int]], waited: list[bool]) -> list[int]:
    """A span with all below it is one block. Siblings share a band of lanes unless their blocks overlap in time."""
    size = len(run.path)
    ends, heights, offsets = [*run.end_ns, 0], [1] * (size + 1), [0] * size
    for span in [*reversed(range(size)), NO_PARENT]:
        bands: list[list[int]] = [[]]  # The first has the critical path, in view however many calls ran beside it.
        busy: list[tuple[int, int]] = []
        free: list[int] = []
        for child in children[span]:
            ends[span] = max(ends[span], ends[child])
            if waited[child] and (not bands[0] or ends[bands[0][-1]] <= run.start_ns[child]):
                bands[0].append(child)
                continue
            while busy and busy[0][0] <= run.start_ns[child]:
                heapq.heappush(free, heapq.heappop(busy)[1])
            if not free:
                free.append(len(bands))
                bands.append([])
            band = heapq.heappop(free)
            bands[band].append(child)
            heapq.heappush(busy, (ends[child], band))
        for members in filter(None, bands):
            for child in members:
                offsets[child] = heights[span]
            heights[span] += max(heights[child] for child in members)
    lanes: list[int] = []
    for parent, offset in zip(run.parent, offsets, strict=True):
        lanes.append(offset + (-1 if parent == NO_PARENT else lanes[parent]))
    return lanes


def _waited(analysis: Analysis, run: Run, children: list[list[int]]) -> list[bool]:
    """Backwards from a call's end: the child that ended last, then the last to end before that one began."""
    waited = [parent == NO_PARENT for parent in run.parent]
    for span, path in enumerate(run.path):
        # The call in one step of a stream may last into later steps.
        until = math.inf if analysis.timings[path].streams else run.end_ns[span]
        for child in sorted(children[span], key=lambda child: (run.end_ns[child], -run.start_ns[child]))[::-1]:
            if waited[span] and run.end_ns[child] <= until:
                waited[child], until = True, run.start_ns[child]
    return waited
