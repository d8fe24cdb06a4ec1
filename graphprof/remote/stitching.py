"""Joining the jobs of many replicas into the runs that they are parts of.

A job is placed inside the hop that sent it, by durations alone. The hop becomes three siblings: the time in queues, the
job, and the rest, which is transport.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from graphprof.core.recording import Gap, Metering
from graphprof.remote.collector import Collector, Source
from graphprof.remote.export import Call, Export, Job
from graphprof.remote.exporter import Hop
from graphprof.tracing.paths import Route, Site
from graphprof.tracing.span import FAILED, NEW_TRACK, NO_TRACK, ROOT, UNTIMED, Run, Span, Track
from graphprof.tracing.tracer import next_id

DRIVER = "driver"
PATIENCE = 2  # A job that has answered is in the next round of exports at the latest.

Key = tuple[str, int]  # A process, and one of its runs or hops.


class Replica(Source):
    def __init__(self, name: str, root: int, process: str, is_ingress: bool) -> None:
        super().__init__(name, root)
        self.process, self.is_ingress = process, is_ingress
        self.open_runs: Collection[int] = ()
        self.shift = 0  # About what its clock lags by. It only says when a run took place.
        self.caller: Route | None = None  # The last one.
        self.requests = self.work_ns = 0


class _Held:
    def __init__(self, replica: Replica, run: int) -> None:
        self.replica, self.run, self.job = replica, run, Job()
        self.hops: list[Call] = []
        self.rounds = 0  # Since it closed.

    def is_closed(self) -> bool:
        return self.run not in self.replica.open_runs

    def roots(self) -> list[Call]:
        return [call for call in self.job.calls if call.flags & ROOT]


class Stitcher:
    """application: the root, which each request from outside is a call of."""

    def __init__(self, collector: Collector, application: Site) -> None:
        self._collector, self._application, self._paths = collector, application, collector.tracer.paths
        self._held: dict[Key, _Held] = {}  # By run.
        self._answers: dict[Key, _Held] = {}  # By the hop that sent them.
        self._replicas: dict[str, Replica] = {}
        self._open_hops: Collection[int] = ()

    def add(self, replica: Replica, export: Export) -> None:
        self._replicas[replica.process] = replica
        replica.open_runs, replica.shift = export.open_runs, self._collector.tracer.host() - export.now_ns
        for run, part in export.jobs.items():
            held = self._held.setdefault((replica.process, run), _Held(replica, run))
            held.job.add(part)
            held.hops += [call for call in part.calls if call.sent_ns is not None]
            if held.job.arrived_ns is None:
                held.job.arrived_ns, held.job.context = part.arrived_ns, part.context
            if part.context:
                self._answers[part.context.process, part.context.span] = held

    def forget(self, replica: Replica) -> None:
        """It has gone, and with it the runs that it had not finished."""
        self._replicas.pop(replica.process, None)
        for run in replica.open_runs:
            if held := self._held.get((replica.process, run)):
                self._drop(held)

    def end_round(self, open_hops: Collection[int], is_whole: bool) -> bool:
        """Record the runs that came from outside the driver. Gives whether any is waiting for the next round.

        open_hops: those of the driver that have not been stitched. is_whole: every replica has replied.
        """
        self._open_hops, is_waiting = open_hops, False
        closed = [held for held in self._held.values() if held.is_closed()]
        for held in closed:
            held.rounds += is_whole
        for held in closed:
            if held.job.context:
                if held.rounds > PATIENCE and not self._is_alive(held.job.context.process, held.job.context.run):
                    self._drop(held)
            elif self._is_complete(held):
                self._add_from_outside(held)
            else:
                is_waiting = True
        return is_waiting

    def _is_alive(self, process: str, run: int) -> bool:
        open_runs = self._replicas[process].open_runs if process in self._replicas else ()
        return run in self._open_hops if process == DRIVER else (process, run) in self._held or run in open_runs

    def _drop(self, held: _Held) -> None:
        self._held.pop((held.replica.process, held.run), None)
        if (context := held.job.context) and self._answers.get((context.process, context.span)) is held:
            del self._answers[context.process, context.span]

    def _is_complete(self, held: _Held) -> bool:
        process = held.replica.process
        return held.is_closed() and all(self.has_answer((process, hop.id), held.rounds) for hop in held.hops)

    def has_answer(self, hop: Key, rounds: int) -> bool:
        """Whether all that a hop led to has come, or never will, `rounds` after it ended."""
        return self._is_complete(self._answers[hop]) if hop in self._answers else rounds >= PATIENCE

    def add_from_driver(self, hop: Hop, deployment: int, is_metered: bool) -> None:
        """The hop is the span of the application's call."""
        if is_metered:
            self._collector.add_meterings(root := hop.root(), [(hop.route.path, Metering(1))])
            self._count((DRIVER, hop.id), deployment, hop.route, root)
        else:
            spans = self._timed((DRIVER, hop.id), deployment, hop, hop.start, hop.sent_ns or hop.end, hop.end)
            self._collector.log([hop, *spans])

    def _add_from_outside(self, held: _Held) -> None:
        """A request that came over HTTP or from another program is a run. Other work is only counted."""
        collector, replica, roots = self._collector, held.replica, held.roots()
        route, idle = self._paths.route(self._paths.top, self._application, ""), collector.tracer.idle
        if held.job.meterings or any(call.flags & UNTIMED for call in held.job.calls):
            return self._count_job(held, replica.caller or route, Span(route, 0, idle, idle.run, NO_TRACK, 0, 0))
        track, run = Track(replica.name, -1, next_id()), Run(next_id())
        if not (replica.is_ingress and roots and replica.paths[roots[0].path].node == 0):
            caller = Span(replica.caller or route, 0, idle, run, track, 0)
            return collector.log(list(self._timed_job(held, caller, replica.shift, track)))
        start, end = (held.job.arrived_ns or 0) + replica.shift, max(call.end for call in roots) + replica.shift
        failed = FAILED if any(call.flags & FAILED for call in roots) else 0
        root = Span(route, next_id(), idle, run, track, start, end, ROOT | NEW_TRACK | failed)
        queue = self._part(root, replica.root, "queue", track, start, min(call.start for call in roots) + replica.shift)
        return collector.log([root, queue, *self._timed_job(held, root, replica.shift, track)])

    def _route(self, caller: Route, deployment: int, part: str = "") -> Route:
        remote = self._collector.remote
        node = remote.add(f"{self._name(deployment)} {part}", "stage") if part else deployment
        return self._paths.route(caller, remote.site(node), "")

    def _name(self, node: int) -> str:
        return self._collector.catalog.nodes[node].name

    def _part(self, caller: Span, deployment: int, part: str, track: Track, start: int, end: int) -> Span:
        route = self._route(caller.route, deployment, part)
        return Span(route, next_id(), caller, caller.run, track, start, max(start, end), NEW_TRACK)

    def _timed(self, hop: Key, deployment: int, caller: Span, start: int, sent: int, end: int) -> Iterator[Span]:
        held = self._answers.get(hop)
        track = Track(held.replica.name if held else self._name(deployment), -1, next_id())
        if held is None or not (roots := held.roots()):
            text = "so those count as its own time, with their queueing and transport"
            self._note_missing(deployment, text, estimates=("time",))
            yield self._part(caller, deployment, "", track, start, end)
            return
        began, finished = min(call.start for call in roots), max(call.end for call in roots)
        queued_until = max(sent, start) + began - (held.job.arrived_ns or began)
        shift = max(min(queued_until, end - (finished - began)), start) - began
        yield self._part(caller, deployment, "queue", track, start, began + shift)
        yield from self._timed_job(held, caller, shift, track)
        yield self._part(caller, deployment, "transport", track, finished + shift, end)

    def _timed_job(self, held: _Held, caller: Span, shift: int, track: Track) -> Iterator[Span]:
        collector, replica = self._collector, held.replica
        self._drop(held)
        if roots := [call for call in held.roots() if replica.paths[call.path].node == 0]:
            replica.caller, replica.requests = caller.route, replica.requests + 1
            replica.work_ns += sum(call.end - call.start for call in roots)
        bounds = _bounds(held.hops)
        for call, span in collector.spans_of(replica, held.job, caller, shift, track):
            if call.sent_ns is None:
                yield span
                continue
            route = collector.route(replica, replica.paths[call.path].parent, caller.route)
            sender, hop = Span(route, span.parent.id, caller, caller.run, track, 0), (replica.process, call.id)
            start, end = bounds[call.id]
            yield from self._timed(hop, span.route.node, sender, start + shift, call.sent_ns + shift, end + shift)

    def _count(self, hop: Key, deployment: int, caller: Route, root: Span) -> None:
        held = self._answers.get(hop)
        parts = ("queue", "transport") if held else ()
        self._collector.add_meterings(root, [(self._route(caller, deployment, p).path, Metering(1)) for p in parts])
        if held:
            held.replica.caller = caller
            self._count_job(held, caller, root)
        else:
            text = "so their compute and memory are not counted"
            self._note_missing(deployment, text, lower_bounds=("compute", "memory"))

    def _count_job(self, held: _Held, caller: Route, root: Span) -> None:
        collector, replica = self._collector, held.replica
        self._drop(held)
        collector.count(replica, held.job, caller, root)
        for hop in held.hops:
            key = replica.paths[hop.path]
            sender = collector.route(replica, key.parent, caller)
            self._count((replica.process, hop.id), replica.nodes[key.node], sender, root)

    def _note_missing(self, deployment: int, effect: str, **figures: tuple[str, ...]) -> None:
        name = self._name(deployment)
        cause = "its replica had died or only just started, or is of another application"
        text = f"Some requests to {name} were not recorded there ({cause}), {effect}."
        self._collector.gaps.add(Gap("requests_missed", name, text, **figures))  # type: ignore[arg-type]


def _bounds(hops: list[Call]) -> dict[int, tuple[int, int]]:
    """Each hop's start and end. One that takes another's answer begins when that has come.

    Nobody waits for such an answer, so its arrival may be noticed late. It came before the request that took it left.
    """
    ends = {hop.id: hop.end for hop in hops}
    for hop in hops:
        for earlier in ends.keys() & hop.inputs:
            ends[earlier] = min(ends[earlier], hop.sent_ns or hop.end)
    return {hop.id: (max([hop.start, *(ends.get(i, hop.start) for i in hop.inputs)]), ends[hop.id]) for hop in hops}
