"""Recording in a process that works for another. Its spans are not folded here, but sent home."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from graphprof.attachment import Attachment
from graphprof.core.recording import Gap, Metering
from graphprof.options import Options
from graphprof.patching.process import lock, raise_recursion_limit
from graphprof.remote.export import Call, Context, Description, Export, Job
from graphprof.tracing.devices import DeviceClock
from graphprof.tracing.log import Log
from graphprof.tracing.records import records_of
from graphprof.tracing.span import NEW_TRACK, NO_TRACK, OPEN, ROOT, UNTIMED, Span

if TYPE_CHECKING:
    from graphprof.meters.tally import MeteredRun

MOST_SPANS = 500_000


class Hop(Span, gc=False, kw_only=True):
    """A request to another process, from when it was made until its answer came."""

    sent_ns: int | None = None
    inputs: tuple[int, ...] = ()  # The ids of the hops whose answers are its arguments.


class _Outbox(Log):
    """A log that keeps its spans until they are taken."""

    def __init__(self, clock: DeviceClock) -> None:
        super().__init__(clock, 0)
        self.has_overflowed = False

    def can_flush(self) -> bool:
        return len(self.spans) > MOST_SPANS

    def flush(self) -> None:
        """Drops the later half of the spans, but for those that hold a run together."""
        with self._lock:
            later = slice(MOST_SPANS // 2, len(self.spans))
            kept = [span for span in self.spans[later] if span.end == OPEN or span.flags & ROOT or type(span) is Hop]
            self.spans[later], self.has_overflowed = kept[: MOST_SPANS // 4], True

    def take(self) -> tuple[list[tuple[Span, int, int, int]], list[Span]]:
        """The finished spans, each with its start, end and flags as the device has them, and the open ones."""
        with self._lock:
            spans = self.spans[:]
            records = records_of(spans)
            self.clock.to_device_times(spans, records, (), True)
            timed = list(zip(spans, *(records[field].tolist() for field in ("start", "end", "flags")), strict=True))
            self.spans[: len(spans)] = still_open = [span for span, _, end, _ in timed if end == OPEN]
            self.clock.forget(spans, keep=still_open)
        return [entry for entry in timed if entry[2] != OPEN], still_open


class Exporter(Attachment):
    """Its one root is `model`, and the names of the models in that begin with `prefix`."""

    def __init__(self, model: object, name: str, options: Options, prefix: str = "") -> None:
        super().__init__(options)
        self.tracer.log = self._outbox = _Outbox(self.tracer.log.clock)
        self._committed: list[tuple[MeteredRun, int, Metering]] = []
        self._timer: threading.Timer | None = None
        self._expiry: tuple[float, Callable[[], None]] | None = None  # When, and what to do then.
        self.model, self._described, self._has_new_weights = model, (0, 0), False
        try:
            self.catalog.nodes[self.catalog.add_root(model, name)].prefix = prefix
            self.catalog.search()
            self._undo.callback(raise_recursion_limit(self.catalog.depth()))
        except BaseException:
            self.close()
            raise

    def expire(self, seconds: float, action: Callable[[], None]) -> None:
        """Do `action` in so many seconds, instead of one that was set before for an earlier time."""
        with lock:
            self._expiry = time.monotonic() + seconds, action
            if self._timer is None:  # A running one is kept, since a new thread takes longer than a short task.
                self._start_timer(seconds)

    def _start_timer(self, seconds: float) -> None:
        self._timer = threading.Timer(seconds, self._on_timer)
        self._timer.daemon = True
        contextvars.Context().run(self._timer.start)

    def _on_timer(self) -> None:
        with lock:
            self._timer, expiry = None, self._expiry
            if expiry and (left := expiry[0] - time.monotonic()) > 0:
                self._start_timer(left)
                return
        if expiry:
            expiry[1]()

    def close(self) -> None:
        with lock:
            self._expiry = None
            if self._timer:
                self._timer.cancel()
        super().close()

    def arrival(self, context: Context | None, block: Span | None = None) -> Span:
        """Make it current before a job's root call, which then is known to be for `context`."""
        tracer = self.tracer
        run = (block or tracer.idle).run
        return Span(tracer.paths.top, 0, tracer.idle, run, NO_TRACK, tracer.host(), state=context)

    @contextmanager
    def metering(self, *, watch: bool = True) -> Iterator[None]:
        with super().metering(watch=watch):
            self.meter.on_commit = lambda *figures: self._committed.append(figures)
            self._has_new_weights = True
            yield

    def export(self) -> Export:
        """All that has finished since the last one."""
        finished, still_open = self._outbox.take()
        if self._outbox.has_overflowed:
            name, self._outbox.has_overflowed = self.catalog.nodes[0].name, False
            text = f"{name} made more than {MOST_SPANS:,} calls before they were collected: record fewer layers."
            self.gaps.add(Gap("calls_dropped", name, text, ("time",)))
        calls, unlinked = ((entry[0].route.node, 1) for entry in finished), self.tracer.unlinked
        self.gaps.update(unlinked.gaps(calls, lambda node: self.catalog.nodes[node].name))
        unlinked.reset()
        jobs: dict[int, Job] = {}
        for span, start, end, flags in finished:
            job = jobs.get(span.run.id) or jobs.setdefault(span.run.id, Job())
            sent_ns, inputs = (span.sent_ns or end, span.inputs) if type(span) is Hop else (None, ())
            if span.flags & ROOT and job.arrived_ns is None:
                job.context = span.parent.state if isinstance(span.parent.state, Context) else None
                job.arrived_ns = span.parent.start or start
            if not span.flags & UNTIMED or sent_ns is not None or (span.flags & ROOT and span.state):
                track, path = span.track if span.flags & NEW_TRACK and not span.flags & ROOT else None, span.route.path
                call = Call(span.id, span.parent.id, path, start, end, flags, span.step, track, sent_ns, inputs)
                job.calls.append(call)
        self._add_meterings(jobs, (entry[0] for entry in finished), still_open)
        self._add_generations(jobs)
        open_runs = frozenset(span.run.id for span in still_open if span.flags & ROOT or type(span) is Hop)
        return Export(self.tracer.host(), jobs, open_runs, self._description(any(j.meterings for j in jobs.values())))

    def _add_meterings(self, jobs: dict[int, Job], *spans: Iterable[Span]) -> None:
        """Figures that came after their root's export go to run 0, which has no root."""
        if count := len(self._committed):
            runs = {getattr(span.state, "run", None): span.run.id for some in spans for span in some}
            for run, path, metering in self._committed[:count]:
                jobs.setdefault(runs.get(run, 0), Job()).meterings.append((path, metering))
            del self._committed[:count]

    def _add_generations(self, jobs: dict[int, Job]) -> None:
        """They are counted by path, so each path's go with the last job that took it."""
        paths = self.tracer.paths
        last = {path: job for job in jobs.values() for path in job.paths()} if paths.generations else {}
        with paths.lock:
            for path in last.keys() & paths.generations.keys():
                last[path].generations.append((path, paths.generations.pop(path)))

    def _description(self, has_metered: bool) -> Description | None:
        """None if the last one still holds."""
        paths, has_weights = self.tracer.paths.snapshot(), has_metered or self._has_new_weights
        sizes = len(paths), len(self.catalog.nodes)
        if sizes == self._described and not (has_weights or self.gaps or self.tracer.partly_metered):
            return None
        self._described, self._has_new_weights = sizes, False
        recording = self.recording({}, ())
        self.gaps.clear()
        self.tracer.partly_metered.clear()
        weights = recording.weights if has_weights else None
        if weights and not recording.metered_runs:
            weights = tuple(replace(weight, used=weight.kind == "buffer") for weight in weights)
        # Whether a pipeline uses torch at all is for the collector to say.
        nodes = zip(recording.nodes, self.catalog.nodes, strict=False)
        described = tuple(replace(node, opaque=found.opaque) for node, found in nodes)
        return Description(paths, replace(recording, nodes=described, paths=(), weights=weights))
