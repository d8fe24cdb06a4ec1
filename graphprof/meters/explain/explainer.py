"""While `explaining()` blocks are open: which call each thread works for and when, beside the ops that it runs.

A thread records only while it works for an open call, and begins afresh every second, so memory stays bounded. The
time spent here is in no call's figures.
"""

from __future__ import annotations

import asyncio
import os
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar
from operator import attrgetter
from time import time_ns

from graphprof.core.recording import Gap
from graphprof.meters.dispatch import is_watched
from graphprof.meters.explain.division import Call, Costs, PathSum, Segment, add_segments
from graphprof.meters.explain.optimes import Executed, executed_ops, is_recording
from graphprof.meters.explain.sampler import Sampler
from graphprof.meters.explain.windows import Window, patches, this_thread
from graphprof.patching.process import Undo
from graphprof.tracing.span import ASYNC, ROOT, Explaining, Span

WINDOW_NS = 1_000_000_000
_BUSY = "torch's profiler or another meter was recording on their thread: end that first"
_HOST_ONLY = "Ops on a second thread were timed on the host, without their kernels: explain one request at a time."
_OTHER_LOOP = "Ops of other tasks may count as those of explained calls: explain on asyncio's own loop, or while idle."


class Block(Explaining):
    """One block. Those of a profiler share its explainer, since requests on one event loop share a thread."""

    def __init__(self, explainer: Explainer) -> None:
        self.active, self._explainer = True, explainer

    def on_start(self, span: Span, args: Sequence[object], kwargs: Mapping[str, object], previous: Span | None) -> None:
        now, parent = time_ns(), None if span.flags & ROOT else _call_of(span.parent)
        span.state = call = Call(span.route.path, parent, self, previous is None)
        self._explainer.on_start(now, span, call)

    def on_end(self, span: Span, result: object) -> None:
        if (call := _call_of(span)) and call.is_open:
            self._explainer.on_end(time_ns(), span, call)

    def enter_thread(self) -> None:
        self._explainer.on_job(begins=True)

    def leave_thread(self) -> None:
        self._explainer.on_job(begins=False)

    def pause(self) -> Undo:
        return self._explainer.pause()


class Explainer:
    def __init__(self, current: ContextVar[Span]) -> None:
        self.sums: dict[int, PathSum] = defaultdict(PathSum)  # By path.
        self.gaps: set[Gap] = set()
        self.costs, self.device = Costs(), ""  # The kind of device that the model is on, or "" for the host.
        self._current, self._process = current, os.getpid()
        self._lock = threading.RLock()
        self._sampler: Sampler | None = None
        self._recording: set[Window] = set()
        self._unread: list[Window] = []
        self._ended: list[Call] = []
        self._open_calls = self._open_blocks = 0

    @contextmanager
    def block(self) -> Iterator[Block]:
        """Goes around the tracer's `listening`."""
        release = patches.use()
        with self._lock:
            self._open_blocks += 1
            if self._sampler is None:
                self._sampler = Sampler(self._current)
                self._sampler.start()
        try:
            yield Block(self)
        finally:
            release()
            if os.getpid() == self._process:
                self._end_block()

    def _end_block(self) -> None:
        window = this_thread.window
        if window and window.owner is self and not any(map(Call.is_running, window.calls)):
            window.end_segment(time_ns())
            self._stop(window)  # As after Ctrl-C, or where a task has outlived the block.
        with self._lock:
            self._open_blocks -= 1
            try:
                self._read()
            finally:
                if not self._open_blocks and (sampler := self._sampler):
                    self._sampler = None
                    sampler.stop()

    def on_start(self, now: int, span: Span, call: Call) -> None:
        with self._lock:
            self._open_calls += 1
            if self._sampler:
                self._sampler.on_start(span)
        loop = asyncio._get_running_loop() if span.flags & ASYNC else None
        if loop and not isinstance(loop, asyncio.BaseEventLoop) and len(asyncio.all_tasks(loop)) > 1:  # As uvloop's.
            self.gaps.add(Gap("op_times", "", _OTHER_LOOP))
        self._switch(now, call, started=call)

    def on_end(self, now: int, span: Span, call: Call) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            call.is_lost |= not call.block.active  # Its later children were not explained.
            call.change(now, now)
            call.is_open = False
            self._open_calls -= 1
            self._ended.append(call)
            if self._sampler:
                self._sampler.on_end(span)
        self._switch(now, self._running(), ended=call)

    def on_job(self, *, begins: bool) -> None:
        """Beginning or ending a helper's recording keeps the call that it helps waiting."""
        if os.getpid() != self._process:
            return
        now, window = time_ns(), this_thread.window
        call = self._running() if begins else None
        helped = call or (window and window.segment and window.segment.call)
        with self._lock:
            if self._sampler:
                self._sampler.enter_thread() if begins else self._sampler.leave_thread()
        self._switch(now, call, leaves=not (begins or asyncio._get_running_loop()))
        if helped and not helped.open_children:
            helped.ours_ns += time_ns() - now

    def pause(self) -> Undo:
        """Until it is undone, this thread does graphprof's own work: a child call that is not kept."""
        if (call := self._running()) is None:
            return lambda: None
        pause = Call(call.path, call, call.block)
        self._switch(time_ns(), None, started=pause)
        return lambda: self._switch(time_ns(), call, ended=pause)

    def run_step(self, step: Callable[[], None], context: Context) -> None:
        """An event loop's thread works for whichever call its running task is in."""
        self._switch(time_ns(), _running(context.get(self._current)))
        try:
            step()
        finally:
            self._switch(time_ns(), self._running())

    def give_way(self, window: Window) -> None:
        window.end_segment(time_ns())
        self._stop(window)
        self._lose(filter(Call.is_running, window.calls), _BUSY)

    def _running(self) -> Call | None:
        return _running(self._current.get())

    def _switch(
        self, now: int, call: Call | None, started: Call | None = None, ended: Call | None = None, leaves: bool = False
    ) -> None:
        """From here on, this thread works for `call`."""
        window = this_thread.window
        if window is None or window.owner is not self:
            window = self._start([]) if call else None
        else:
            window.end_segment(now)
            if ended:
                window.calls.discard(ended)
            is_done = leaves or not (call or any(map(Call.is_running, window.calls)))
            if is_done or now - window.began > WINDOW_NS:
                self._stop(window)
                self._read(unless_busy_at=now)
                window = None if is_done else self._start(window.calls)
        with self._lock:
            if call and window:
                window.calls.add(call)
                window.segment = Segment(call, 0, is_net=not call.open_children or bool(ended))
                call.unread += 1
            elif call:
                call.is_lost = True
            resume = time_ns()
            if started:
                started.since = resume
            if (changed := started or ended) and changed.parent:
                changed.parent.change(now, resume, 1 if started else -1)
            if window and window.segment:
                window.segment.start = resume

    def _start(self, calls: Iterable[Call]) -> Window | None:
        if is_recording() or is_watched():
            self._lose(calls, _BUSY)
            return None
        window = this_thread.window = Window(self, calls)  # First, so that Ctrl-C cannot leave a recorder unowned.
        try:
            window.start(self.device)
        except Exception as error:
            this_thread.window = None
            self._lose(calls, f"torch's profiler did not start ({type(error).__name__}: {error})")
            return None
        if self.device and not window.recorder.sees_device:
            self.gaps.add(Gap("op_times", "", _HOST_ONLY))
        with self._lock:
            self._recording.add(window)
        return window

    def _stop(self, window: Window) -> None:
        try:
            events = window.recorder.stop()
            window.events = events if window.began else list  # Ctrl-C may have cut its start short.
        except Exception as error:
            cause = f"torch's profiler failed ({type(error).__name__}: {error})"
            self._lose([segment.call for segment in window.segments], cause)
        this_thread.window = None
        with self._lock:
            self._recording.discard(window)
            self._unread.append(window)

    def _lose(self, calls: Iterable[Call], cause: str) -> None:
        self.gaps.add(Gap("not_explained", "", f"Some calls were not explained, since {cause}."))
        for call in calls:
            call.is_lost = True

    def _read(self, unless_busy_at: int = 0) -> None:
        """Add the stopped windows to their calls, and the calls that are complete to their paths."""
        with self._lock:
            # Reading holds the GIL, for which open calls on other threads would wait.
            if (
                unless_busy_at
                and self._open_calls
                and all(unless_busy_at - w.began < WINDOW_NS for w in self._unread[:1])
            ):
                return
            windows, self._unread = self._unread, []
            read = [(window, executed_ops(window.events())) for window in windows]
            add_segments([(window.segments, ops) for window, ops in read], self.costs)
            ended, self._ended = self._ended, []
            for call in ended:
                if call.unread and self._open_blocks:
                    self._ended.append(call)
                elif not call.is_lost:
                    self.sums[call.path].add(call, self.costs)
            for path, samples in self._sampler.samples(self._op_finder(read)).items() if self._sampler else ():
                self.sums[path].add_samples(samples)

    def _op_finder(self, read: list[tuple[Window, list[Executed]]]) -> Callable[[int, int], bool | None]:
        outermost: dict[int, list[Executed]] = defaultdict(list)
        for window, ops in read:
            outermost[window.thread] += [op for op in ops if op.is_outermost]
        unread_since = {window.thread: window.began for window in self._recording}

        def in_op(thread: int, at: int) -> bool | None:
            if at >= unread_since.get(thread, at + 1):
                return None
            index = bisect_right(outermost[thread], at, key=attrgetter("start"))
            return index > 0 and at < outermost[thread][index - 1].end

        return in_op


def _call_of(span: Span) -> Call | None:
    return span.state if isinstance(span.state, Call) else None


def _running(span: Span | None) -> Call | None:
    """The innermost open call of an open block."""
    call = _call_of(span) if span else None
    while call and not call.is_running():
        call = call.parent
    return call
