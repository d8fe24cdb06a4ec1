"""One `explaining()` block. It notes which call each thread works for and when, while torch's profiler records ops.

A thread records only while it works for an open call, and begins afresh every second, so memory stays bounded. The
time spent here is in no call's figures.
"""

from __future__ import annotations

import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from time import time_ns
from typing import Any, NamedTuple, cast

import torch

from graphprof.core.recording import Gap
from graphprof.meters.blocked import BlockedClock
from graphprof.meters.dispatch import is_watched
from graphprof.meters.division import Call, Costs, PathSum, Segment, add_segments
from graphprof.meters.optimes import Event, Executed, Recorder, executed_ops, is_recording
from graphprof.meters.sampler import Sampler
from graphprof.patching.process import Shared, patch_everywhere
from graphprof.tracing.log import FLUSH_AFTER_RUN
from graphprof.tracing.objects import Function
from graphprof.tracing.span import ASYNC, ROOT, Explaining, Span
from graphprof.tracing.tracer import Tracer

WINDOW_NS = 1_000_000_000
_BUSY = "torch's profiler or another meter was recording on their thread: end that first"
_HOST_ONLY = "Ops on a second thread were timed on the host, without their kernels: explain one request at a time."
_OTHER_LOOP = "Ops of other tasks may count as those of explained calls: explain on asyncio's own loop, or while idle."


class _Thread:
    """One thread, from when it begins to record until it stops."""

    def __init__(self, explainer: Explainer, recorder: Recorder) -> None:
        self.explainer, self.recorder = explainer, recorder
        self.native_id, self.began = threading.get_native_id(), time_ns()
        self.clock = BlockedClock()
        self.calls: set[Call] = set()  # Those that it has worked for, and that were open when last seen.
        self.segments: list[Segment] = []
        self.segment: Segment | None = None


class _Window(NamedTuple):
    thread: _Thread
    read: Callable[[], list[Event]]


class _ThisThread(threading.local):
    recording: _Thread | None = None


_this = _ThisThread()


class Explainer(Explaining):
    def __init__(self, tracer: Tracer, sums: Mapping[int, PathSum], gaps: set[Gap], costs: Costs, device: str) -> None:
        """sums: by path, with a default. device: the kind that the model is on, or "" for the host."""
        self.active = True
        self._current, self._log = tracer.current, tracer.log
        self._sums, self._gaps, self._costs, self._device = sums, gaps, costs, device
        self._sampler = Sampler(tracer.current)
        self._lock = threading.RLock()
        self._threads: set[_Thread] = set()
        self._unread: list[_Window] = []
        self._ended: list[Call] = []
        self._open = 0
        self._on_loops = ExitStack()
        self._follows_loops = False

    @contextmanager
    def block(self) -> Iterator[None]:
        """Goes around the tracer's `listening`."""
        with self._on_loops:
            self._on_loops.callback(_giving_way.use())
            self._sampler.start()
            try:
                yield
            finally:
                self._sampler.stop()
                self._read(wait_for_threads=False)

    def on_start(self, span: Span, args: Sequence[object], kwargs: Mapping[str, object], previous: Span | None) -> None:
        now = time_ns()
        parent = None if span.flags & ROOT else _call_of(span.parent)
        span.state = call = Call(span.route.path, parent, previous is None)
        self._sampler.on_start(span)
        if span.flags & (ROOT | ASYNC):
            self._follow_loop()
        with self._lock:
            self._open += 1
        self._switch(now, call, started=call)

    def on_end(self, span: Span, result: object) -> None:
        now = time_ns()
        if (call := _call_of(span)) is None or not call.is_open:
            return
        self._sampler.on_end(span)
        with self._lock:
            call.change(now, now)
            call.is_open = False
            self._open -= 1
            self._ended.append(call)
        if len(self._log.spans) > FLUSH_AFTER_RUN and self._log.can_flush():  # Else the caller would pay for it.
            self._log.flush()
        self._switch(now, self._running(), ended=call)

    def enter_thread(self) -> None:
        self._sampler.enter_thread()
        self._for_a_job(self._running())

    def leave_thread(self) -> None:
        self._sampler.leave_thread()
        self._for_a_job(None)

    def _for_a_job(self, call: Call | None) -> None:
        """Beginning or ending a helper's recording keeps the call that it helps waiting."""
        now, thread = time_ns(), self._thread()
        helped = call or (thread and thread.segment and thread.segment.call)
        self._switch(now, call, leaves=call is None and _running_loop() is None)
        if helped and not helped.open_children:
            helped.ours_ns += time_ns() - now

    def _running(self, context: Any = None) -> Call | None:
        """The innermost open call of this block in a context, by default the current one."""
        span = self._current.get() if context is None else context.get(self._current)
        call = _call_of(span) if span and span.run.listener is self else None
        while call and not call.is_open:
            call = call.parent
        return call

    def _thread(self) -> _Thread | None:
        return thread if (thread := _this.recording) and thread.explainer is self else None

    def _switch(
        self, now: int, call: Call | None, started: Call | None = None, ended: Call | None = None, leaves: bool = False
    ) -> None:
        """From here on, this thread works for `call`."""
        if thread := self._thread():
            _end_segment(thread, now)
            thread.calls.discard(cast(Call, ended))
            is_done = leaves or not (call or any(other.is_open for other in thread.calls))
            if is_done or now - thread.began > WINDOW_NS:
                self.stop_thread(thread)
                if not self._open or now - self._unread[0].thread.began > WINDOW_NS:
                    self._read()
                thread = None if is_done else self._start_thread(thread.calls)
        elif call and self.active:
            thread = self._start_thread(set())
        with self._lock:
            if call and thread:
                thread.calls.add(call)
                thread.segment = Segment(call, 0, is_net=not call.open_children or bool(ended))
                call.unread += 1
            elif call:
                call.is_lost = True
            resume = time_ns()
            if started:
                started.since = resume
            if (changed := started or ended) and changed.parent:
                changed.parent.change(now, resume, 1 if started else -1)
            if thread and thread.segment:
                thread.segment.start = resume

    def _start_thread(self, calls: set[Call]) -> _Thread | None:
        if is_recording() or is_watched():
            self.miss(_BUSY)
            return None
        try:
            recorder = Recorder(self._device)
        except Exception as error:
            self.miss(f"torch's profiler did not start ({type(error).__name__}: {error})")
            return None
        if self._device and not recorder.sees_device:
            self._gaps.add(Gap("op_times", "", _HOST_ONLY))
        thread = _this.recording = _Thread(self, recorder)
        thread.calls.update(call for call in calls if call.is_open)
        with self._lock:
            self._threads.add(thread)
        return thread

    def _follow_loop(self) -> None:
        asyncio, loop = sys.modules.get("asyncio"), _running_loop()
        if asyncio and loop and not self._follows_loops:
            self._follows_loops = True
            self._on_loops.callback(_following_loops.use())
            if not isinstance(loop, asyncio.BaseEventLoop) and len(asyncio.all_tasks()) > 1:  # As uvloop's.
                self._gaps.add(Gap("op_times", "", _OTHER_LOOP))

    def miss(self, cause: str) -> None:
        self._gaps.add(Gap("not_explained", "", f"Some calls were not explained, since {cause}."))

    def stop_thread(self, thread: _Thread) -> None:
        _this.recording = None
        read = thread.recorder.stop()
        with self._lock:
            self._threads.discard(thread)
            self._unread.append(_Window(thread, read))

    def _read(self, wait_for_threads: bool = True) -> None:
        """Add the stopped recordings to their calls, and the calls that are complete to their paths."""
        with self._lock:
            windows, self._unread = self._unread, []
            read = [(window.thread, executed_ops(window.read())) for window in windows]
            add_segments([(thread.segments, ops) for thread, ops in read], self._costs)
            ended, self._ended = self._ended, []
            for call in ended:
                if call.unread and wait_for_threads:
                    self._ended.append(call)
                elif not call.is_lost:
                    self._sums[call.path].add(call, self._costs)
            for path, samples in self._sampler.samples(self._op_finder(read)).items():
                self._sums[path].add_samples(samples)

    def _op_finder(self, read: list[tuple[_Thread, list[Executed]]]) -> Callable[[int, int], bool | None]:
        outermost: dict[int, list[Executed]] = {}
        for thread, ops in read:
            outermost.setdefault(thread.native_id, []).extend(op for op in ops if op.is_outermost)
        unread_since = {thread.native_id: thread.began for thread in self._threads}

        def in_op(native_id: int, at: int) -> bool | None:
            if at >= unread_since.get(native_id, at + 1):
                return None
            ops = outermost.get(native_id, [])
            index = bisect_right(ops, at, key=lambda op: op.start)
            return index > 0 and at < ops[index - 1].end

        return in_op

    def run_step(self, step: Callable[[], None], context: Any) -> None:
        """An event loop's thread works for whichever call its running task is in."""
        self._switch(time_ns(), self._running(context))
        try:
            step()
        finally:
            self._switch(time_ns(), None)


def _call_of(span: Span) -> Call | None:
    return span.state if isinstance(span.state, Call) else None


def _end_segment(thread: _Thread, now: int) -> None:
    blocked_ns = thread.clock.lap()
    if segment := thread.segment:
        segment.end, segment.blocked_ns = max(now, segment.start), blocked_ns
        segment.is_net |= not segment.call.open_children
        thread.segments.append(segment)
        thread.segment = None


def _running_loop() -> object:
    return (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop()


def _handle_run(original: Function) -> Function:
    def run(handle: Any) -> None:
        if thread := _this.recording:
            return thread.explainer.run_step(lambda: original(handle), handle._context)
        return original(handle)

    return run


def _prepare_trace(original: Function) -> Function:
    def prepare(profile: object) -> None:
        """The user's profiler would fail to start beside ours."""
        if thread := _this.recording:
            _end_segment(thread, time_ns())
            thread.explainer.stop_thread(thread)
            thread.explainer.miss(_BUSY)
            for call in thread.calls:
                call.is_lost = True
        return original(profile)

    return prepare


_following_loops = Shared(lambda: [patch_everywhere(sys.modules["asyncio"].Handle, "_run", _handle_run)])
_giving_way = Shared(lambda: [patch_everywhere(torch.autograd.profiler.profile, "_prepare_trace", _prepare_trace)])
