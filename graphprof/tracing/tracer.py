"""The tracer holds the current span, and decides what each new call is: a root, a child, or more of the same call."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, Token
from itertools import count
from threading import RLock, get_ident
from typing import cast

from graphprof.tracing.batches import Batch, Worker
from graphprof.tracing.devices import DeviceClock
from graphprof.tracing.log import FLUSH_AFTER_RUN, FLUSH_INSIDE_RUN, Log
from graphprof.tracing.paths import PathTable, Route, Site
from graphprof.tracing.shapes import describe_arguments
from graphprof.tracing.span import (
    ASYNC,
    FLUSH,
    LABELLED,
    NEW_TRACK,
    NO_TRACK,
    OPEN,
    RESUMED,
    ROOT,
    SUSPENDED,
    UNTIMED,
    Explaining,
    Listener,
    Run,
    Span,
)
from graphprof.tracing.torchstate import is_no_real_call, loaded_torch
from graphprof.tracing.tracks import current_track
from graphprof.tracing.unlinked import UnlinkedCalls

next_id = count(1).__next__
_MORE_AT_END = ROOT | UNTIMED | LABELLED
_tracers: weakref.WeakSet[Tracer] = weakref.WeakSet()
_listening: list[Tracer] = []  # An entry for each open block with a listener.


class Tracer:
    """A wrapper gets a span from `start`, logs it and makes it current, runs the call, and ends the span."""

    def __init__(self, clocks: DeviceClock, *, shapes: bool = False, keep_runs: int = 0) -> None:
        self.id = next_id()
        self.active = True
        self._clocks, self._shapes = clocks, shapes
        self.clock = self.host = clocks.host  # The first becomes the device's clock while runs are on one.
        self.paths, self.log = PathTable(), Log(clocks, keep_runs)
        self.idle = Span(self.paths.top, 0, cast(Span, None), Run(0), NO_TRACK, 0)
        self.current: ContextVar[Span] = ContextVar("graphprof_span", default=self.idle)
        self.before_request: Callable[[], None] | None = None
        self.after_request: Callable[[], None] | None = None
        self.after_fork: Callable[[], None] | None = None
        # Begins a node's label in torch.profiler's trace, if it is to have one, and gives what ends it.
        self.label: Callable[[int], Callable[[], None] | None] | None = None
        # Where one run at a time is all the traffic, work that reaches a worker through a queue must be its.
        self.one_run_at_a_time = False
        self._latest_root = self.idle
        self.partly_metered: set[int] = set()  # The nodes that ran a batch of metered and other requests.
        self.unlinked = UnlinkedCalls()
        self._torch = loaded_torch()
        _tracers.add(self)

    def stop(self) -> None:
        """Start no more spans."""
        self.active, self.before_request, self.after_fork, self.label = False, None, None, None
        self.unlinked.request = None

    def start(
        self,
        site: Site,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        flags: int = 0,
        previous: Span | None = None,
        parent: Span | None = None,
    ) -> Span | None:
        """The span for a call that is about to begin, or for the step after `previous`. None if it is not recorded."""
        if not self.active:
            return None
        parent, batch = parent or self.current.get(), None
        if type(parent) is Worker:  # It has taken from a queue, so the call may be for other requests.
            parent, batch = parent.parent_for(site)
            if batch and parent.route.continues(site):
                return None  # The calls inside it are for the batch too.
        if site.is_root and site.is_model and previous is None and self.before_request:
            self.before_request()
        route, run = parent.route.children.get(site), parent.run
        if route is None or parent.end != OPEN or (run.listener and not run.listener.active):
            parent = self._parent_for(site, parent)
            if parent.route.continues(site) and parent.is_running():
                return _continuation(parent, site)
            shapes = "" if not self._shapes else previous.route.shapes if previous else describe_arguments(args, kwargs)
            route, run = self._route(parent, site, shapes), parent.run

        listener, track = run.listener, parent.track
        id, step, whole = previous.id if previous else next_id(), 0, None
        if previous and previous.run.listener is listener:  # Timed and metered steps make no call together.
            flags, step, whole = flags | RESUMED, previous.step + 1, previous.whole
        if parent.route.site is None:
            if not (listener or self._begin_timing(args)):
                return None
            run = previous.run if step and previous and previous.flags & ROOT else Run(next_id(), listener)
            flags |= ROOT
            run.is_labelled = not listener and self._torch and self._torch.autograd.profiler._is_profiler_enabled
            if run.is_labelled:  # On routes of their own, which remember no decision, its calls all come here.
                route = route.with_method("")
        if listener:
            flags |= UNTIMED
        elif (flags & ASYNC or track.thread != get_ident()) and (own := current_track(track, self.host)) is not track:
            track, flags = own, flags | NEW_TRACK

        clock = self.clock
        span = Span(route, id, parent, run, track, clock(), OPEN, flags, step, whole)
        if batch:
            span.batch = batch
            batch.begin(span, self.host)
            if batch.is_partly_metered():
                self.partly_metered.add(site.node)
        elif flags & ROOT or parent.end != OPEN:
            self.unlinked.on_start(site, span)
        if listener:
            listener.on_start(span, args, kwargs, previous if step else None)
        elif run.is_labelled and (label := self.label) and (end_label := label(site.node)):
            span.state, span.flags = end_label, span.flags | LABELLED
        if self.one_run_at_a_time and flags & ROOT:
            self._latest_root = span
        return span

    def _parent_for(self, site: Site, current: Span) -> Span:
        """The context's span, unless that has ended and the call is not part of its work."""
        if self.one_run_at_a_time and (not current.is_running() or (current is self.idle and not site.is_root)):
            current = self._latest_root if self._latest_root.is_running() else current
        if (listener := current.run.listener) and not listener.active:
            listener.leave_thread()
            return self.idle
        if current.route.site is None or (current.route.continues(site) and current.is_running()):
            return current
        # A call that was scheduled by an earlier call of the same node follows that one. It is not inside it.
        parent = current
        for span in current.lineage():
            if span.route.node == site.node and not span.is_running():
                parent = span.parent
        while site.is_root and not parent.is_running():
            parent = parent.parent
        return parent

    def _route(self, parent: Span, site: Site, shapes: str) -> Route:
        is_new = (site, shapes) not in parent.route.next
        route = self.paths.route(parent.route, site, shapes)
        # A root model inside another call is a request too, and must not pass `start` by.
        always_decided = self.one_run_at_a_time if parent.route.site is None else site.is_root
        is_ordinary = is_new and not (self._shapes or always_decided or parent.run.is_labelled)
        if is_ordinary and all(span.route.node != site.node for span in parent.lineage()):
            parent.route.children[site] = route  # No later call from here needs a decision.
        return route

    def _begin_timing(self, args: Sequence[object]) -> bool:
        """Choose the clock for a new run. Gives whether it can be timed."""
        torch = self._torch = self._torch or loaded_torch()
        if (torch and is_no_real_call(torch, args)) or (_listening and any(map(Tracer.listener, _listening[:]))):
            return False
        if (clock := self._clocks.for_new_run(self.one_run_at_a_time)) is not None:
            self.clock = clock
        return clock is not None

    def enter(self, span: Span) -> Token[Span]:
        self.log.spans.append(span)
        return self.current.set(span)

    def suspend(self, span: Span, flags: int = 0) -> None:
        """Mark a span that is about to end as a step, after which its call goes on."""
        if span.whole is None:
            span.whole = Span(
                span.route, span.id, span.parent, span.run, NO_TRACK, 0, OPEN, span.flags & ROOT | UNTIMED
            )
            if span.flags & ROOT:  # An open span in the log is what keeps a run from being folded.
                self.log.spans.append(span.whole)
        span.flags |= SUSPENDED | flags

    def finish(self, span: Span, token: Token[Span] | None, flags: int = 0, result: object = None) -> None:
        """End a span and make its parent current again. It is safe to repeat, as after an interrupt."""
        if span.end == OPEN:
            if flags:
                span.flags = span.flags & ~SUSPENDED | flags
            clock = self.clock  # A device's is told the result, which shows where the call launched work.
            span.end = clock() if clock is self.host else clock(result)  # type: ignore[call-arg]
        self.restore(span, token)
        is_last_step = span.flags & (RESUMED | SUSPENDED) == RESUMED
        if is_last_step or span.flags & _MORE_AT_END or span.batch or len(self.log.spans) > FLUSH_INSIDE_RUN:
            self.after_end(span, result)

    def restore(self, span: Span, token: Token[Span] | None) -> None:
        try:
            self.current.reset(token)  # type: ignore[arg-type]
        except (TypeError, ValueError, RuntimeError):  # There is no token, or it is another context's.
            if self.current.get() is span:
                self.current.set(span.parent)

    def after_end(self, span: Span, result: object) -> None:
        """All else that is due when a span has ended. Usually nothing is, if it has no flags."""
        if span.flags & LABELLED:
            cast(Callable[[], None], span.state)()
        if span.whole and not span.flags & SUSPENDED:
            span.whole.end = 0
        if span.batch and isinstance(batch := span.batch, Batch):
            span.batch = None
            self.log.spans += batch.end(span, self.paths)
        if span.run.listener and span.id != span.parent.id:
            span.run.listener.on_end(span, result)
        ends_run = span.flags & ROOT and not span.flags & SUSPENDED
        if ends_run and (after_request := self.after_request):
            after_request()
        if len(self.log.spans) > (FLUSH_AFTER_RUN if ends_run else FLUSH_INSIDE_RUN) and self.log.can_flush():
            with self.pause(span.parent):
                self.log.flush()

    @contextmanager
    def pause(self, parent: Span) -> Iterator[None]:
        """A block of graphprof's own work, whose time the fold takes out of the run."""
        if parent.route.site is None or parent.run.listener:
            with ExitStack() as stack:
                if isinstance(parent.run.listener, Explaining):
                    stack.callback(parent.run.listener.pause())
                yield
            return
        pause = Span(parent.route, next_id(), parent, parent.run, NO_TRACK, self.clock(), OPEN, FLUSH)
        try:
            self.log.spans.append(pause)
            yield
        finally:
            pause.end = self.clock()

    def abandon(self, last: Span) -> None:
        """End a call whose `last` step was suspended, and will have no step after it."""
        if last.whole and last.whole.end == OPEN:
            at, flags = self.host(), RESUMED | last.flags & UNTIMED
            self.log.spans.append(
                Span(last.route, last.id, self.idle, last.run, NO_TRACK, at, at, flags, last.step + 1)
            )
            last.whole.end = 0

    def is_inside(self, site: Site) -> bool:
        """Whether entering through `site` now would only go on with the running call."""
        span = self.current.get()
        return span.end == OPEN and span.route.continues(site)

    def timed_run(self) -> int:
        """The id of the timed run that this context is inside, or 0."""
        span = self.current.get()
        return span.run.id if span.end == OPEN and not span.run.listener else 0

    def listener(self) -> Listener | None:
        """That of the open block that this context is inside."""
        listener = self.current.get().run.listener
        return listener if listener and listener.active else None

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """A block whose calls go to `listener`, and not to that of a block around it. No tracer times them."""
        outer, what = self.listener(), "explaining" if isinstance(listener, Explaining) else "metering"
        if any(tracer.timed_run() for tracer in list(_tracers) if tracer.active):
            raise RuntimeError(f"{what} cannot start inside a call or section that is being timed")
        if outer and self.current.get().route.site:
            raise RuntimeError(f"{what} cannot start inside a call or section that is being metered or explained")
        block = Span(self.paths.top, 0, self.idle, Run(0, listener), NO_TRACK, 0)
        _listening.append(self)
        token = self.current.set(block)
        try:
            if outer:
                outer.leave_thread()
            listener.enter_thread()
            yield
        finally:
            listener.active = False
            listener.leave_thread()
            self.restore(block, token)
            with suppress(ValueError):  # The process has forked since.
                _listening.remove(self)
            if outer and outer.active:
                outer.enter_thread()


def _continuation(parent: Span, site: Site) -> Span:
    """It has its parent's id, so its children are the parent's."""
    route = parent.route.with_method(site.method)
    return Span(route, parent.id, parent, parent.run, parent.track, 0, OPEN, UNTIMED, state=parent.state)


def _after_fork() -> None:
    """The child begins with an empty log, outside every call, and with locks that no lost thread holds."""
    _listening.clear()
    for tracer in list(_tracers):
        tracer.log.clear()
        tracer.paths.lock = RLock()
        if listener := tracer.current.get().run.listener:
            listener.leave_thread()
        tracer.current.set(tracer.idle)
        if tracer.after_fork:
            tracer.after_fork()


with suppress(AttributeError):  # Windows does not fork.
    os.register_at_fork(after_in_child=_after_fork)
