"""Calls that a worker makes for the requests whose items it took from a queue.

One call serves a whole batch. It is recorded once, under one of the requests. Each of the others gets a *wait*: a span
as long as the call, on a path of its own, which `without_waits` later turns into critical time and nothing else.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from graphprof.core.recording import WAIT_TRACK, Gap, Run, Timing
from graphprof.tracing.paths import PathKey, PathTable, Site
from graphprof.tracing.span import NEW_TRACK, NO_TRACK, OPEN, Clock, Span, Track
from graphprof.tracing.tracks import current_track

WAIT = "waiting for "  # It goes before the shapes in the key of a wait's path.
_RECENT_CALLS = 64
_PRUNE_EVERY = 64
_next_id = count(1 << 60).__next__  # Beyond the ids of calls.


class Ticket(Struct, gc=False):
    """A request's place in a queue."""

    span: Span
    queued_ns: int
    is_forwarded: bool = False  # Another worker passed it on.
    is_served: bool = False


class Call(NamedTuple):
    """One that a worker has finished."""

    site: Site
    shapes: str
    start: int
    end: int
    served: frozenset[int]  # The ids of the spans that it was for.


def _wait(paths: PathTable, waiter: Span, site: Site, shapes: str, start: int, end: int) -> Span:
    paths.route(waiter.route, site, shapes)  # Its critical time will go there.
    route, id = paths.route(waiter.route, site, WAIT + shapes), _next_id()
    return Span(route, id, waiter, waiter.run, Track(WAIT_TRACK, -1, id), start, end, NEW_TRACK)


def running(span: Span) -> Span | None:
    """The span, or else its nearest ancestor, that is still running: a call may leave the waiting to its caller."""
    return next((caller for caller in span.lineage() if caller.is_running()), None)


class Batch(Struct, gc=False):
    """The requests that a worker's calls are for."""

    tickets: Sequence[Ticket]
    recent: deque[Call]

    def waiters(self) -> list[Span]:
        return list({span.id: span for ticket in self.tickets if (span := running(ticket.span))}.values())

    def is_partly_metered(self) -> bool:
        return len(set(map(_is_metered, self.waiters()))) > 1

    def begin(self, span: Span, clock: Clock) -> None:
        """Each call gets a track of its own, since the worker does not work for this request in between."""
        if not span.run.listener:
            own = current_track(NO_TRACK, clock)
            span.track, span.flags = Track(own.name, own.thread, own.key, queued_ns=span.start), span.flags | NEW_TRACK

    def end(self, span: Span, paths: PathTable) -> list[Span]:
        """Gives the waits of all requests but the one that the call is recorded under."""
        assert span.route.site is not None
        waiters = self.waiters()
        call = Call(span.route.site, span.route.shapes, span.start, span.end, frozenset(w.id for w in waiters))
        self.recent.append(call)
        others = [waiter for waiter in waiters if waiter.id != span.parent.id and not waiter.run.listener]
        return [_wait(paths, waiter, call.site, call.shapes, call.start, call.end) for waiter in others]


class Worker(Span, gc=False, kw_only=True):
    """Stands in for the current span of a thread or task that takes from a queue, and is otherwise a copy of it.

    Each take makes a new one, so a task that was started for one batch keeps that batch.
    """

    outer: Span
    recent: deque[Call]
    tickets: tuple[Ticket, ...] = ()
    serving: Batch | None = None
    queue: int = 0
    serves_outer: bool = False  # The call that started this worker is one of its clients.

    @classmethod
    def after(cls, span: Span) -> Worker:
        if isinstance(span, Worker):
            return replace(span)
        # It has ended as far as a wrapper can see, so that each call under it asks the tracer.
        fields = span.route, span.id, span.parent, span.run, span.track, span.start, 0, span.flags, span.step
        return cls(*fields, span.whole or span, span.state, outer=span, recent=deque(maxlen=_RECENT_CALLS))

    def take(self, queue: int, tickets: Sequence[Ticket]) -> None:
        """The first take after a call begins the next batch."""
        kept = self.tickets
        if kept and (kept[0].is_served or len(kept) % _PRUNE_EVERY == 0):
            kept = tuple({t.span.id: t for t in kept if not t.is_served and running(t.span)}.values())
        self.tickets, self.serving, self.queue = (*kept, *tickets), None, queue
        self.serves_outer |= any(t.span.id == self.outer.id and not t.is_forwarded for t in tickets)

    def current_batch(self) -> Batch | None:
        """None for a helper of a running call, which works for that call whatever it takes."""
        if not self.tickets or (self.outer.route.site and self.outer.is_running() and not self.serves_outer):
            return None
        if self.serving is None:
            self.serving = Batch([ticket for ticket in self.tickets if not ticket.is_served], self.recent)
            for ticket in self.serving.tickets:
                ticket.is_served = True
        return self.serving

    def parent_for(self, site: Site) -> tuple[Span, Batch | None]:
        """Whose child a call through `site` is. A metered request comes first, or the meters would miss the call."""
        batch = self.current_batch()
        waiters = batch.waiters() if batch else []
        parent = max(waiters, key=lambda span: (_is_metered(span), span.id == self.outer.id), default=None)
        if parent is None or (site.is_root and site.is_model and not parent.route.continues(site)):
            return self.outer, None
        if (listener := self.outer.run.listener) and not listener.active:
            listener.leave_thread()
        return parent, batch

    def waits_in_queue(self, ticket: Ticket, now_ns: int, paths: PathTable) -> Iterable[Span]:
        """The item lay in the queue while this worker made its earlier calls. They are added up for each node."""
        recent, since = list(self.recent), ticket.queued_ns
        if not recent or recent[-1].end <= since or not (waiter := running(ticket.span)) or waiter.run.listener:
            return
        busy: Counter[tuple[Site, str]] = Counter()
        for call in recent:
            if call.end > since and waiter.id not in call.served:
                busy[call.site, call.shapes] += call.end - max(call.start, since)
        # A wait that began before the oldest of them is taken to have been like its end.
        known_since = max(recent[0].start, since) if len(recent) == _RECENT_CALLS else since
        stretch = (now_ns - since) / max(now_ns - known_since, busy.total(), 1)
        for (site, shapes), busy_ns in busy.items():
            yield _wait(paths, waiter, site, shapes, since, since := since + int(busy_ns * stretch))


def _is_metered(span: Span) -> bool:
    return span.run.listener is not None and span.run.listener.active


def is_own_call(span: Span, track: Track) -> bool:
    """Whether code on `track` runs inside `span` itself. A metered span has no track, so it is taken to."""
    return span.end == OPEN and span.route.site is not None and (span.track is track or _is_metered(span))


def partly_metered(name: str) -> Gap:
    text = (
        f"{name} ran batches that held unmetered requests too, whose work is counted: meter all requests or one alone."
    )
    return Gap("shared_batch", name, text, estimates=("compute", "memory"))


def without_waits(
    keys: Sequence[PathKey], timings: Mapping[int, Timing], timeline: tuple[Run, ...]
) -> tuple[Mapping[int, Timing], tuple[Run, ...]]:
    """Move the critical time of each wait to the call that it was for, and divide it as that call's own divides."""
    waits = {at: key._replace(shapes=key.shapes[len(WAIT) :]) for at, key in enumerate(keys) if WAIT in key.shapes}
    if not waits:
        return timings, timeline
    numbers, children = {key: at for at, key in enumerate(keys)}, dict[int, list[int]]()
    real = {at: numbers.get(key, at) for at, key in waits.items()}
    result = {path: timing for path, timing in timings.items() if path not in real}
    for path, key in enumerate(keys):
        children.setdefault(key.parent, []).append(path)
    for wait in sorted(real.keys() & timings.keys(), key=real.__getitem__, reverse=True):  # Inner ones first.
        below, waited = [top := real[wait]], timings[wait]
        for path in below:
            below += [child for child in children.get(path, ()) if child in result]
        timing = result.setdefault(top, Timing())
        left, whole = waited.critical_ns, sum(result[path].critical_ns for path in below) or 1
        for path in below[1:]:
            left -= (share := waited.critical_ns * result[path].critical_ns // whole)
            result[path] = replace(result[path], critical_ns=result[path].critical_ns + share)
        result[top] = replace(
            timing, critical_ns=timing.critical_ns + left, waited_ns=timing.waited_ns + waited.waited_ns
        )
    return result, tuple(replace(run, path=tuple(real.get(path, path) for path in run.path)) for run in timeline)
