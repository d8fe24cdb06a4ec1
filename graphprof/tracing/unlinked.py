"""Noticing a worker that gets its work in a way that cannot be followed, as through a `SimpleQueue` or a list.

One of the requests may also run the model for a whole batch, or a worker may go on with requests that it took earlier.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise

from graphprof.core.recording import Figures, Gap, Recording
from graphprof.tracing.batches import running
from graphprof.tracing.paths import Site
from graphprof.tracing.span import OPEN, ROOT, Span

_LEAST_WAITS = 4
_LINKS_OF_ONE_BATCH = 2  # A request's own, and its wait in the queue for earlier ones.
_WAKING_SHARE = 0.15  # Of the shared call's duration: a request that waited for it returns this soon after.


class UnlinkedCalls:
    """Those that begin outside every running call, while a request is in progress."""

    def __init__(self) -> None:
        self.request: Span | None = None  # The latest.
        self._last: dict[int, tuple[int, int]] = {}  # By node: the ids of the parent, and of the request in progress.
        self.reset()

    def reset(self) -> None:
        self._counts: Counter[int] = Counter()
        self._metered: set[int] = set()  # The nodes that had such a call during a metered request.

    def on_start(self, site: Site, span: Span) -> None:
        """For a span whose parent is not open."""
        if site.is_root:
            self.request = span if span.flags & ROOT else self.request
            return
        request, parent = self.request, span.parent
        if request is None or request.end != OPEN or span.step or span.run.listener or running(parent):
            return
        if not span.flags & ROOT:
            # What a request leaves running is its own work, unless that goes on calling as other requests come.
            earlier_parent, earlier_request = self._last.get(site.node, (None, None))
            if earlier_parent != parent.id:
                self._last[site.node] = parent.id, request.id
                return
            if earlier_request == request.id:
                return
        self._counts[site.node] += 1
        if request.run.listener:
            self._metered.add(site.node)

    def gaps(self, all_calls: Iterable[tuple[int, int]], name_of: Callable[[int], str]) -> list[Gap]:
        """all_calls: nodes, with numbers of timed calls. One that the requests mostly call has merely other users."""
        calls: Counter[int] = Counter()
        for node, count in all_calls if self._counts else ():
            calls[node] += count
        nodes = [node for node, count in dict(self._counts).items() if 0 < calls[node] <= 2 * count]
        return [_gap(name_of(node), node in self._metered) for node in sorted(nodes)]

    def gaps_of(self, recording: Recording) -> list[Gap]:
        calls = ((path.node, path.timing.calls) for path in recording.paths)
        gaps = [*_shared_by_requests(recording), *self.gaps(calls, lambda node: recording.nodes[node].name)]
        return list({gap.node: gap for gap in gaps}.values())


def _gap(name: str, was_metered: bool) -> Gap:
    text = (
        f"{name} ran in another thread or task with no link to the requests in progress, so any wait for it counts as "
        "their own time: pass its work through a queue.Queue or asyncio.Queue, or make it a root if it is independent."
    )
    bounds: tuple[Figures, ...] = ("compute", "memory") if was_metered else ()
    return Gap("unlinked_worker", name, text, bounds, ("time",))


def _shared_by_requests(recording: Recording) -> list[Gap]:
    """The nodes whose calls other requests sit through, with no link to them, and then return."""
    runs = sorted(recording.timeline)
    if not any(later.started_ns < run.started_ns + run.duration_ns for run, later in pairwise(runs)):
        return []
    by_path: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)  # Start, end, net time and run.
    by_node: defaultdict[int, dict[tuple[int, int], set[int]]] = defaultdict(dict)  # By end and start: the runs.
    for number, run in enumerate(runs):
        for at, start, end, net_ns in zip(run.path, run.start_ns, run.end_ns, run.net_ns, strict=True):
            start, end = run.started_ns + start, run.started_ns + end
            by_path[at].append((start, end, net_ns, number))
            by_node[recording.paths[at].node].setdefault((end, start), set()).add(number)
    nodes = set()
    for path in [recording.paths[at] for at in by_path if recording.paths[at].parent in by_path]:
        calls = sorted(runs_of := by_node[path.node])
        links = Counter(number for numbers in runs_of.values() for number in numbers)
        if all(0 < links[number] <= _LINKS_OF_ONE_BATCH for *_, number in by_path[path.parent]):
            continue  # Each has had its batch. In regular traffic it may well return just after a later one.
        waited = []  # For each caller whose last such call was another request's.
        for start, end, net_ns, number in by_path[path.parent]:
            if (last := bisect_right(calls, (end, end)) - 1) >= 0 and number not in runs_of[calls[last]]:
                call_end, call_start = calls[last]
                is_alone = last == 0 or calls[last - 1][0] <= call_start  # Among many, one has always just ended.
                sat_through = start <= call_start and 0 < call_end - call_start <= net_ns
                waited.append(is_alone and sat_through and end - call_end <= _WAKING_SHARE * (call_end - call_start))
        if sum(waited) >= max(_LEAST_WAITS, len(waited) * 2 / 3):
            nodes.add(recording.nodes[path.node].name)
    text = (
        "Requests seem to wait for calls of {} that are recorded for others, as when a batch has no lasting worker or "
        "goes on as requests join, and that wait counts as their own time: go by the calls and times of the model."
    )
    return [Gap("unlinked_worker", name, text.format(name), estimates=("time",)) for name in sorted(nodes)]
