"""Deciding what each call is, and keeping the runs in flight."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from graphprof.capture.devices import EventClock
from graphprof.capture.lanes import Clock, Frame, Lane, Run, Stream, current_track, new_room, serials, this_thread
from graphprof.capture.ledger import Ledger
from graphprof.capture.paths import PathTable, Place, Site
from graphprof.capture.pieces import UNRECORDED, Continuation, FramedPiece, Piece, TimedPiece
from graphprof.capture.shapes import describe_arguments
from graphprof.capture.torchstate import is_no_real_call

# The metering sessions that this context runs under, of any profiler.
sessions: ContextVar[tuple[Any, ...]] = ContextVar("graphprof_sessions", default=())
_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()

# How a call relates to its caller's lane: it runs to its end inside it, or is awaited, or keeps apart.
NESTED, AWAITED, APART = range(3)


class _Nowhere:
    """The lane of a context that is in no call."""

    top = anchor = session = None


class Recorder:
    def __init__(
        self, nodes: int, clock: Clock, events: Callable[[], EventClock | None], shapes: bool, keep_runs: int
    ) -> None:
        self.serial = next(serials)
        self.active = False
        self.exclusive = False  # Whether one root call at a time is all the traffic that there is.
        self._root: Any = None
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
        self._waiting: set[Run] = set()  # Paused generators' runs, and ended ones with tasks still going.

    def stop(self) -> None:
        """Record no new call, and let go of all that leads to the model."""
        self.active, self.events, self._root = False, lambda: None, None
        self.on_fork.clear()
        self.table.forget_layers()

    def innermost(self) -> Frame:
        """The call that this code runs in. Only on a lane's own thread can that be deeper than the context's."""
        frame = self.frame.get()
        lane = frame[1]
        return lane.top if lane.anchor is frame and lane.thread == threading.get_ident() else frame

    def is_inside(self, site: Site) -> bool:
        """Whether entering through `site` now would only go on with a call that is running."""
        frame = self.frame.get()
        if frame is frame[1].top:
            return frame[0].continues(site)
        frame = self.innermost()
        return frame[0].continues(site) and frame[1].is_open(frame)

    def prepare(
        self,
        site: Site,
        args: Any,
        kwargs: Any,
        manner: int = NESTED,
        stream: Stream | None = None,
        caller: Frame | None = None,
    ) -> Piece:
        """The piece for a call that is about to begin or resume."""
        if not self.active:
            return UNRECORDED
        before = self.frame.get()
        caller = caller or before
        if caller[1].anchor is not caller and self._root is not None:
            caller = _fostered(caller, self._root)
        host = caller[1]
        if host.session is not None:
            if not (host.session.active or host.session.still_active()):
                caller, host = self.idle, _Nowhere
            elif caller[0].continues(site) and host.is_open(caller):
                return Continuation(self, before, caller, site.method, False)
            else:
                piece = host.session.piece(
                    caller, self._place(caller[0], site, args, kwargs, stream), args, kwargs, stream
                )
                return self._note_root(piece) if host is host.session else piece

        on_lane = host.anchor is before and host.thread == threading.get_ident()
        track = None
        if on_lane:
            caller = host.top
            if manner != NESTED:
                track = current_track(self)
        elif (job := this_thread.job) and (origin := job.origins.get(self)) and origin[1] is caller:
            caller = origin[2]  # `to_thread` brings its own copy of the context, which may lack a torch layer.
        # One task's awaits nest as plain calls do.
        nests = on_lane and (manner == NESTED or (manner == AWAITED and track == host.track))
        if caller[0].continues(site) and (on_lane or host.is_open(caller)):
            return Continuation(self, before, caller, site.method, nests)
        if not on_lane and self._cannot_time(args, host is _Nowhere):
            return UNRECORDED

        place = self._place(caller[0], site, args, kwargs, stream)
        if nests and not place.borrowed:
            lane, host.room = host, new_room()
            if not self.shapes:
                self.table.add_route(caller[0], site, place)
        elif host is _Nowhere:
            events = self.events()
            if events is not None and events.capturing():
                return UNRECORDED
            run = (stream and stream.run) or Run(self.books, self.clock, events)
            return self._note_root(TimedPiece(self, before, caller, place, Lane(run, None, current_track(self))))
        else:
            caller[0].announce()
            if host.run.ended and not host.run.open:  # A worker that an earlier run started outlives a reset.
                host.run.books = self.books
            lane = Lane(host.run, caller, track or current_track(self))
        return TimedPiece(self, before, caller, place, lane)

    def _place(self, caller: Place, site: Site, args: Any, kwargs: Any, stream: Stream | None) -> Place:
        shapes = ""
        if self.shapes:
            shapes = stream.shapes if stream and stream.parts else describe_arguments(args, kwargs)
            if stream:
                stream.shapes = shapes
        if (place := caller.steps.get((site, shapes) if shapes else site)) is not None:
            return place
        with self.lock:
            return self.table.step(caller, site, shapes)

    def _note_root(self, piece: FramedPiece) -> Piece:
        if self.exclusive:
            self._root = piece
        return piece

    @staticmethod
    def _cannot_time(args: Any, is_root: bool) -> bool:
        metering = sessions.get()
        return is_no_real_call(args, is_root) or bool(metering and any(session.still_active() for session in metering))

    def running(self) -> Run | None:
        """The timed run that this context is inside."""
        frame = self.frame.get()
        return frame[1].run if type(frame[1]) is Lane and frame[1].is_open(frame) else None

    def finish_lane(self, lane: Lane, pauses: bool) -> None:
        run = lane.run
        run.close(lane)
        if (lane.host is None and not pauses and not run.ended) or (run.ended and not run.open):
            self.end_run(run)
        elif run.ended or lane.host is None:
            self._waiting.add(run)

    def end_run(self, run: Run) -> None:
        run.ended = True
        self._waiting.discard(run)
        run.hand_over()

    def relieve(self, run: Run) -> None:
        """Fold a long run so far. Its clock stands still meanwhile, so that no node is billed for this."""
        with self.lock:
            run.hand_over()
            window, books, run.books = run.window, run.books, self.books
        books.fold_if_due()
        with self.lock:
            if run.window is window:
                window.floor = run.clock()

    def settle(self) -> Ledger:
        """Bring the books up to date with all finished runs, and with the caller's own run so far."""
        with self.lock:
            runs = self._waiting | {run for run in [self.running()] if run}
            self._waiting = set()
            for run in runs:
                run.hand_over()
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


def _fostered(caller: Frame, root: FramedPiece) -> Frame:
    """Work that reaches a long-lived worker through a queue can only be the running root call's."""
    frame = root.frame
    orphaned = caller[1] is _Nowhere or not caller[1].is_open(caller)
    return frame if orphaned and frame is not None and frame[1].is_open(frame) else caller


def _after_fork() -> None:
    sessions.set(())
    for recorder in list(_recorders):
        recorder._after_fork()


with suppress(AttributeError):  # Windows does not fork.
    os.register_at_fork(after_in_child=_after_fork)
