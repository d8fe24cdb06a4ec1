"""Adding the calls of other processes to the log at home, where they are folded as any others are."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter

from msgspec.structs import replace

from graphprof.attachment import Attachment
from graphprof.core.merge import add_meterings, renumber_ops
from graphprof.core.recording import NO_PARENT, Metering, Path, Recording, Run, Timing
from graphprof.options import Options
from graphprof.remote.export import Call, Description, Job
from graphprof.remote.nodes import Lookup, RemoteNodes
from graphprof.tracing.batches import WAIT
from graphprof.tracing.log import FLUSH_AFTER_RUN
from graphprof.tracing.paths import PHASES, PathKey, Route
from graphprof.tracing.span import FAILED, FLUSH, NEW_TRACK, ROOT, UNTIMED, Span, Track
from graphprof.tracing.tracer import next_id

_BY_ID = attrgetter("id", "parent", "path", "start")


class Source:
    """A process that sends exports, and what its numbers mean at home."""

    def __init__(self, name: str, root: int) -> None:
        self.name, self.root = name, root
        self.nodes: list[int] = [root]
        self.paths: Sequence[PathKey] = ()
        self.routes: dict[tuple[Route, int], Route] = {}  # By the caller's route and its own path.


class Collector(Attachment):
    def __init__(self, options: Options, *, on_class: bool = False) -> None:
        super().__init__(options, on_class=on_class)
        self.remote = RemoteNodes(self.catalog)
        self._counting = threading.RLock()
        self._uncommitted: list[tuple[Span, int, Metering]] = []  # With the roots of their runs, and their paths.

    def describe(self, source: Source, description: Description, lookup: Lookup = lambda name: None) -> None:
        source.nodes, gaps = self.remote.take_in(description.recording, source.root, lookup)
        source.paths, self.tracer.paths.nodes = description.paths, len(self.catalog.nodes)
        self.gaps.update(gaps)

    def route(self, source: Source, path: int, caller: Route) -> Route:
        """Where one of the source's paths is at home, in a job that `caller` sent."""
        if known := source.routes.get((caller, path)):
            return known
        unknown, paths = [], self.tracer.paths
        while path != NO_PARENT and (caller, path) not in source.routes:
            unknown.append(path)
            path = source.paths[path].parent
        route = source.routes.get((caller, path), caller)
        for path in reversed(unknown):
            site, shapes = self.remote.site(source.nodes[source.paths[path].node]), source.paths[path].shapes
            paths.route(route, site, shapes.removeprefix(WAIT))  # A wait's critical time will go there.
            route = source.routes[caller, path] = paths.route(route, site, shapes)
        return route

    def spans_of(self, source: Source, job: Job, parent: Span, shift: int, track: Track) -> list[tuple[Call, Span]]:
        """A timed job's calls as spans under `parent`, with the root on `track`. `shift` is added to their times."""
        for path, generations in job.generations:
            self.tracer.paths.add_generations(self.route(source, path, parent.route).path, generations)
        by_id: dict[int, Span] = {}
        spans, idle = [], self.tracer.idle
        for call in sorted(job.calls, key=_BY_ID):  # A parent's id is less than its children's.
            own = track if call.flags & ROOT else call.track and _track_of(source, call.track, shift)
            span = Span(
                self.route(source, call.path, parent.route),
                by_id[call.id].id if call.id in by_id else next_id(),
                parent if call.flags & ROOT else by_id.get(call.parent, idle),
                parent.run,
                own or track,
                call.start + shift,
                call.end + shift,
                call.flags & ~ROOT | (NEW_TRACK if own else 0),
                call.step,
            )
            by_id.setdefault(call.id, span)
            spans.append((call, span))
        return spans

    def log(self, spans: Sequence[Span]) -> None:
        log = self.tracer.log
        log.spans += spans
        for _ in range(len(log.spans) // FLUSH_AFTER_RUN):
            if log.can_flush():
                log.flush()

    def count(self, source: Source, job: Job, caller: Route, root: Span) -> None:
        """Add a metered job's figures. A process without torch has no meter, and has timed its calls instead."""
        nodes = dict(enumerate(source.nodes))
        timed = Counter(
            c.path for c in job.calls if not (c.flags & (UNTIMED | FLUSH) or c.step or c.sent_ns is not None)
        )
        real = [path for path in timed if WAIT not in source.paths[path].shapes]
        counted = [(path, Metering(timed[path])) for path in real if source.paths[path].shapes not in PHASES]
        counted += [(path, Metering(generations=generations)) for path, generations in job.generations]
        figures = [(path, renumber_ops(metering, nodes)) for path, metering in job.meterings] + counted
        self.add_meterings(root, [(self.route(source, path, caller).path, metering) for path, metering in figures])

    def add_meterings(self, root: Span, meterings: Iterable[tuple[int, Metering]]) -> None:
        """They wait for the end of their run, since one that raised is left out."""
        with self._counting:
            self._uncommitted += [(root, path, metering) for path, metering in meterings]
            if not self._uncommitted or self._uncommitted[0][0].is_running():
                return
            self._commit()

    def _commit(self) -> None:
        with self._counting:
            waiting, self._uncommitted = self._uncommitted, []
            for entry in waiting:
                root, path, metering = entry
                if root.is_running():
                    self._uncommitted.append(entry)
                elif self._meter and not root.flags & FAILED:
                    known = self._meter.meterings
                    known[path] = add_meterings([known.get(path, Metering()), metering])

    @contextmanager
    def metering(self, *, watch: bool = True) -> Iterator[None]:
        with super().metering(watch=watch):
            try:
                yield
            finally:
                self._commit()

    def recording(self, timings: Mapping[int, Timing], timeline: tuple[Run, ...]) -> Recording:
        self._commit()
        recording = self.remote.completed(super().recording(timings, timeline))
        recording = replace(recording, gaps=(*recording.gaps, *self.tracer.unlinked.gaps_of(recording)))
        return replace(recording, paths=self._with_remote_peaks(recording.paths)) if self._meter else recording

    def _with_remote_peaks(self, paths: tuple[Path, ...]) -> tuple[Path, ...]:
        """A caller's peak memory is at least that of what it ran in another process."""
        raised = list(paths)
        for path in paths if self.remote else ():
            peak, above = path.metering.peak_bytes, path.parent if path.node in self.remote else NO_PARENT
            while above != NO_PARENT and (caller := raised[above]).metering.peak_bytes < peak:
                raised[above] = replace(caller, metering=replace(caller.metering, peak_bytes=peak))
                above = caller.parent
        return tuple(raised)

    def reset(self) -> None:
        super().reset()
        self.remote.reset()
        self.tracer.unlinked.reset()
        with self._counting:
            self._uncommitted = []


def _track_of(source: Source, track: Track, shift: int) -> Track:
    """A wait's track keeps its name, by which it is known."""
    name = track.name if track.thread == -1 else f"{source.name}: {track.name}"
    return Track(name, track.thread, track.key, track.pool, track.workers, track.queued_ns + shift)
