"""Deciding what each call is, and keeping the runs in flight."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, Token
from typing import Any

from graphprof.capture.devices import EventClock
from graphprof.capture.lanes import (
    FAILED,
    LANE_BYTES,
    PARTIAL,
    RECORD,
    RESUMED,
    WINDOW_BYTES,
    Clock,
    Frame,
    Lane,
    Run,
    Stream,
)
from graphprof.capture.ledger import Ledger
from graphprof.capture.paths import PathTable, Place, Site
from graphprof.capture.shapes import describe_arguments
from graphprof.capture.torchstate import is_tracing

# The metering sessions that this context runs under, of any profiler.
sessions: ContextVar[tuple[Any, ...]] = ContextVar("graphprof_sessions", default=())
_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()

RETURNED = 0
YIELDED = PARTIAL | 16  # The bit above the flags is not logged.


class _Nowhere:
    """The lane of a context that is in no call."""

    top = None


class Piece:
    """An unbroken stretch of a call. This one records nothing.

    Creating one changes no state, and `close` is safe at any point of `open` or of an earlier `close`, so an
    interrupt leaves the books consistent wherever it lands.
    """

    __slots__ = ()
    recorded = False

    def open(self) -> None:
        pass

    def close(self, outcome: int, result: Any = None, stream: Stream | None = None) -> None:
        pass


UNRECORDED = Piece()


class FramedPiece(Piece):
    """A piece that is the context's current frame while it lasts."""

    __slots__ = ("caller", "frame", "recorder", "token")

    def __init__(self, recorder: Recorder, caller: Frame) -> None:
        self.recorder, self.caller = recorder, caller
        self.frame: Frame | None = None
        self.token: Token[Frame] | None = None

    def leave(self) -> None:
        variable = self.recorder.frame
        try:
            variable.reset(self.token)  # type: ignore[arg-type]
        except (TypeError, ValueError, RuntimeError):  # Interrupted, or collected in another context.
            if variable.get() is self.frame:
                variable.set(self.caller)


class _Continuation(FramedPiece):
    """The running call goes on through another of its model's methods."""

    __slots__ = ()

    def __init__(self, recorder: Recorder, caller: Frame, site: Site) -> None:
        self.recorder, self.caller, self.token = recorder, caller, None
        self.frame = (caller[0].with_method(site.method), caller[1], caller[2], caller[3])

    def open(self) -> None:
        lane = self.caller[1]
        if lane.top is self.caller and lane.thread == threading.get_ident():
            lane.top = self.frame
        self.token = self.recorder.frame.set(self.frame)  # type: ignore[arg-type]

    def close(self, outcome: int, result: Any = None, stream: Stream | None = None) -> None:
        if self.caller[1].top is self.frame:
            self.caller[1].top = self.caller
        self.leave()


class TimedPiece(FramedPiece):
    __slots__ = ("lane", "outer", "place")
    recorded = True

    def __init__(self, recorder: Recorder, caller: Frame, place: Place, lane: Lane) -> None:
        self.recorder, self.caller, self.place, self.lane = recorder, caller, place, lane
        self.frame = self.token = None
        self.outer = caller if lane is caller[1] else None

    def open(self) -> None:
        lane = self.lane
        if self.outer is None:
            lane.run.open[lane.serial] = lane
        lane.top = self.frame = (self.place, lane, lane.clock(), self.outer)
        self.token = self.recorder.frame.set(self.frame)

    def close(self, outcome: int, result: Any = None, stream: Stream | None = None) -> None:
        lane, recorder = self.lane, self.recorder
        end = lane.clock()
        run = lane.run
        with recorder.lock:
            if self.frame is not None and lane.top is not self.outer and lane.top is not None:
                flags = outcome & (FAILED | PARTIAL)
                if stream is not None:
                    flags |= self._note_part(stream, outcome)
                lane.log += RECORD.pack(self.place.slot | flags, self.frame[2], end)
                lane.top = self.outer
            self.leave()
            if self.outer is None:
                recorder.finish_lane(lane)
        if run.window.size + len(lane.log) > WINDOW_BYTES:
            recorder.relieve(run)
        elif run.ended and not run.open:
            run.books.fold_if_due()

    def _note_part(self, stream: Stream, outcome: int) -> int:
        flags = PARTIAL | RESUMED if stream.parts else PARTIAL
        if not stream.parts:
            stream.path = self.place.path
        stream.parts += 1
        stream.caller = self.caller
        stream.ended = not outcome & PARTIAL
        first_item = outcome == YIELDED and not stream.yielded
        stream.yielded |= first_item
        lane = self.lane
        lane.run.window.parts.append((stream, lane.serial, len(lane.log) // RECORD.size, first_item))
        return flags


class Recorder:
    def __init__(
        self, nodes: int, clock: Clock, events: Callable[[], EventClock | None], shapes: bool, keep_runs: int
    ) -> None:
        self.active = False
        self.table = PathTable(nodes)
        self.idle: Frame = (self.table.top, _Nowhere, 0, None)
        self.frame: ContextVar[Frame] = ContextVar("graphprof_frame", default=self.idle)
        self.sections: ContextVar[tuple[Any, ...]] = ContextVar("graphprof_sections", default=())
        self.clock, self.events, self.shapes, self.keep_runs = clock, events, shapes, keep_runs
        self.on_fork: list[Callable[[], None]] = []
        self._start_books()
        _recorders.add(self)

    def _start_books(self) -> None:
        self.lock = threading.RLock()
        self.books = Ledger(self.table, self.keep_runs)
        self._outlived: set[Run] = set()

    def prepare(
        self,
        site: Site,
        args: Any,
        kwargs: Any,
        nests: bool = True,
        stream: Stream | None = None,
        caller: Frame | None = None,
    ) -> Piece:
        """The piece for a call about to begin or resume. It `nests` if nothing can interleave with it."""
        if not self.active:
            return UNRECORDED
        caller = caller or self.frame.get()
        host = caller[1]
        metered = type(host) is not Lane and host is not _Nowhere
        if metered and not host.session.still_active():
            caller, host, metered = self.idle, _Nowhere, False
        if caller[0].continues(site) and host.is_open(caller):
            # Only a nested call may stand in for its caller on the lane.
            return _Continuation(self, caller, site) if nests else _Detour(self, caller, site)
        if not metered and (host is _Nowhere or host.top is not caller) and self._cannot_time(args):
            return UNRECORDED

        shapes = ""
        if self.shapes:
            shapes = stream.shapes if stream and stream.parts else describe_arguments(args, kwargs)
            if stream:
                stream.shapes = shapes
        place = caller[0].steps.get((site, shapes) if shapes else site)
        if place is None:
            with self.lock:
                place = self.table.step(caller[0], site, shapes)
        if metered:
            return host.session.piece(caller, place, args, kwargs, stream)
        if host is _Nowhere:
            events = self.events()
            if events is not None and events.capturing():
                return UNRECORDED
            lane = Lane(Run(self.books, self.clock, events), None)
        elif nests and host.top is caller and host.thread == threading.get_ident() and not place.borrowed:
            lane = host
            if not self.shapes:
                caller[0].routes[site] = place
        else:
            lane = Lane(host.run, caller)
        return TimedPiece(self, caller, place, lane)

    @staticmethod
    def _cannot_time(args: Any) -> bool:
        metering = sessions.get()
        return is_tracing(args) or bool(metering and any(session.still_active() for session in metering))

    def running(self) -> Run | None:
        """The timed run that this context is inside."""
        frame = self.frame.get()
        return frame[1].run if type(frame[1]) is Lane and frame[1].is_open(frame) else None

    def finish_lane(self, lane: Lane) -> None:
        run = lane.run
        if lane.serial in run.open:
            run.window.size += len(lane.log) + LANE_BYTES
            chunks, chunk = run.window.chunks, [(lane, lane.log)] if lane.log else []
            chunks += chunk
            del run.open[lane.serial]
        if lane.host is None and not run.ended:
            run.ended = True
            run.books.submit(run.take_window())
        elif run.ended and not run.open:
            self._outlived.discard(run)
            run.books.submit(run.take_window())
        elif run.ended:
            self._outlived.add(run)

    def relieve(self, run: Run) -> None:
        """Fold a long run so far. Its clock stands still meanwhile, so that no node is billed for this."""
        with self.lock:
            run.books.submit(run.take_window())
            window, books, run.books = run.window, run.books, self.books
        books.fold_if_due()
        with self.lock:
            if run.window is window:
                window.floor = run.clock()

    def settle(self) -> Ledger:
        """Bring the books up to date with all finished runs, and with the caller's own run so far."""
        with self.lock:
            runs = self._outlived | {run for run in [self.running()] if run}
            self._outlived = set()
            for run in runs:
                run.books.submit(run.take_window())
            return self.books

    def reset(self) -> None:
        """Runs in flight stay with the old books, except the caller's own, which goes on in the new ones."""
        with self.lock:
            self.settle()
            self.books = Ledger(self.table, self.keep_runs)
            if run := self.running():
                run.books = self.books

    def _after_fork(self) -> None:
        self._start_books()
        self.frame.set(self.idle)
        for callback in self.on_fork:
            callback()


class _Detour(_Continuation):
    """A continuation that others may interleave with, so it leaves its caller's lane as it is."""

    __slots__ = ()

    def open(self) -> None:
        self.token = self.recorder.frame.set(self.frame)  # type: ignore[arg-type]


def _after_fork() -> None:
    sessions.set(())
    for recorder in list(_recorders):
        recorder._after_fork()


with suppress(AttributeError):  # Windows does not fork.
    os.register_at_fork(after_in_child=_after_fork)
