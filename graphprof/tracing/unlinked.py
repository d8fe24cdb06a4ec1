"""Noticing a worker that gets its work in a way that cannot be followed, as through a `SimpleQueue` or a list."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from graphprof.core.recording import Figures, Gap
from graphprof.tracing.batches import running
from graphprof.tracing.paths import Site
from graphprof.tracing.span import OPEN, ROOT, Span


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


def _gap(name: str, was_metered: bool) -> Gap:
    text = (
        f"{name} ran in another thread or task with no link to the requests in progress, so any wait for it counts as "
        "their own time: pass its work through a queue.Queue or asyncio.Queue, or make it a root if it is independent."
    )
    bounds: tuple[Figures, ...] = ("compute", "memory") if was_metered else ()
    return Gap("unlinked_worker", name, text, bounds, ("time",))
