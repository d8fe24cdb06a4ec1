"""A thread that looks, about 300 times a second, at what each open call is doing.

It sets no profile function and no signal handler, so the program's Python runs at its usual speed and the user's own
are left alone. Such a thread needs the GIL, and by default would get it only where the program lets go of it, so it
would never see Python code that runs for under 5 ms between two ops. The switch interval is therefore short while it
runs. A sample stands for all those that were due, which are several where a C function has kept the GIL.
"""

from __future__ import annotations

import _thread
import gc
import os
import random
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar
from types import FrameType
from typing import Any, NamedTuple

from graphprof.core.record import add_alike
from graphprof.core.recording import Sample
from graphprof.meters.explain.frames import Place, Places, running_stack, suspended_stack
from graphprof.meters.explain.processor import ThreadState
from graphprof.patching.process import Shared, Undo
from graphprof.tracing.frames import other_frames
from graphprof.tracing.span import ASYNC, OPEN, Span

INTERVAL_S = 0.003
_LEAST_REST_S = 0.0002
_SWITCH_INTERVAL_S = 0.00005
_INTERVAL_PER_CALL_S = 0.0002  # A sample takes longer with each open call, and so is taken less often.


def _shorten_switch_interval() -> list[Undo]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_INTERVAL_S))
    ours = sys.getswitchinterval()
    # The interpreter cuts the value down to whole microseconds.
    return [lambda: sys.setswitchinterval(usual + 1e-7) if sys.getswitchinterval() == ours else None]


_short_switch_interval = Shared(_shorten_switch_interval)


class _Thread:
    """A thread that has worked for the block."""

    def __init__(self) -> None:
        self.state = ThreadState()
        self.span: Span | None = None  # Outside any task.
        self.loop: Any = None


class _Open(NamedTuple):
    span: Span
    thread: int
    task: Any


class _Found(NamedTuple):
    """One thread or task at work for a call."""

    place: Place
    thread: _Thread | None  # None for a suspended task.
    is_helper: bool  # The call has handed it work.


class _Taken(NamedTuple):
    path: int
    sample: Sample
    native_thread: int
    time_ns: int


class Sampler:
    """Is told of the spans of one block, as a listener is."""

    def __init__(self, current: ContextVar[Span]) -> None:
        self._current, self._places = current, Places()
        self._threads: dict[int, _Thread] = {}
        self._local = threading.local()
        self._open: dict[int, _Open] = {}
        self._always_ran: dict[Place, bool] = {}
        self._taken: deque[_Taken] = deque()
        self._stopping, self._stopped = threading.Lock(), threading.Lock()
        self._process = os.getpid()
        self._undo: Undo | None = None

    def start(self) -> None:
        self._undo = _short_switch_interval.use()
        self._stopping.acquire()
        self._stopped.acquire()
        try:  # A bare thread is not followed by graphprof, nor traced by a debugger or by coverage.
            _thread.start_new_thread(self._run, ())
        except RuntimeError:  # No thread can be started, so all the time stays unsampled.
            self._stopped.release()

    def stop(self) -> None:
        if undo := self._undo:
            self._undo = None
            self._stopping.release()
            undo()
            if os.getpid() == self._process:  # A forked child has no such thread.
                self._stopped.acquire()
        self._open.clear()  # Spans refer to their listener, and the collector cannot see a cycle through a span.
        self._threads.clear()
        self._local = threading.local()

    def on_start(self, span: Span) -> None:
        self._open[span.id] = _Open(span, threading.get_ident(), self._work_for(span))

    def on_end(self, span: Span) -> None:
        self._open.pop(span.id, None)
        self._work_for(self._current.get())

    def enter_thread(self) -> None:
        self._work_for(self._current.get())

    def leave_thread(self) -> None:
        if thread := self._threads.get(threading.get_ident()):
            thread.span = None

    def _work_for(self, span: Span) -> object:
        """Gives the running task, if there is one. A task's span is read from its context when it is sampled."""
        if (thread := getattr(self._local, "thread", None)) is None:  # Its number may be that of one that has ended.
            thread = self._local.thread = self._threads[threading.get_ident()] = _Thread()
        asyncio = sys.modules.get("asyncio")
        if asyncio and (loop := asyncio._get_running_loop()) and (task := asyncio.current_task(loop)):
            thread.loop = loop
            return task
        thread.span = span
        return None

    def _run(self) -> None:
        """The moments are set in advance. Counted from a late sample, they would skip what follows its cause."""
        chance = random.Random()  # An even rhythm could fall in step with the program's.
        due_s = time.perf_counter() + INTERVAL_S * chance.random()
        try:
            while not self._stopping.acquire(timeout=max(due_s - time.perf_counter(), _LEAST_REST_S)):
                interval_s, moments = max(INTERVAL_S, _INTERVAL_PER_CALL_S * len(self._open)), 0
                while due_s <= time.perf_counter():
                    due_s, moments = due_s + interval_s * chance.uniform(0.5, 1.5), moments + 1
                with suppress(Exception):  # The program may end a task or a thread in the middle of a sample.
                    self.sample(round(moments * interval_s * 1e9))
        finally:
            self._stopped.release()

    def sample(self, ns: int) -> None:
        """Charge `ns` to each call that is in its net time. Threads that work for one call share that."""
        time_ns, calls = time.time_ns(), self._look()
        for (_, path), found in calls.items():
            states = [(one, *self._state(one)) for one in found]
            running = [(one, part) for one, is_running, part in states if is_running]
            waiting = [(one, part) for one, is_running, part in states if not is_running]
            # While all its helpers wait, a call is waiting for whatever they are.
            for_helpers = not running and any(one.is_helper for one in found)
            for group in (running, [(one, part) for one, part in waiting if one.is_helper == for_helpers]):
                for (place, thread, _), part in group:
                    own_ns = round(ns * part / len(group)) or 1
                    python_ns, wait_ns = (own_ns, 0) if group is running else (0, own_ns)
                    sample = Sample(place.function, place.file, place.line, python_ns, wait_ns, 1, place.caller)
                    self._taken.append(_Taken(path, sample, thread.state.native_id if thread else 0, time_ns))

    def _state(self, found: _Found) -> tuple[bool, float]:
        if found.thread is None:
            return False, 1.0
        is_running, part = found.thread.state.read(never_waits=self._always_ran.get(found.place, False))
        self._always_ran[found.place] = is_running and self._always_ran.get(found.place, True)
        return is_running, part

    def _look(self) -> dict[tuple[int, int], list[_Found]]:
        """By the id and path of each call that has no call open below it."""
        calls: dict[tuple[int, int], list[_Found]] = defaultdict(list)
        if not self._open:
            return calls
        threads = [(ident, thread, thread.span) for ident, thread in self._threads.copy().items()]
        frames, innermost = other_frames(), self._open.copy()
        for call in list(innermost.values()):
            innermost.pop(call.span.parent.id, None)

        def note(call: _Open, stack: Iterator[FrameType], thread: _Thread | None, is_helper: bool) -> None:
            if place := self._places.of(stack):
                calls[call.span.id, call.span.route.path].append(_Found(place, thread, is_helper))

        awake = set()
        for ident, thread, span in threads:
            task = sys.modules["asyncio"].current_task(thread.loop) if thread.loop else None
            if task:
                span = _context_of(task).get(self._current)
            if span and (own := innermost.get(span.id)):
                stack = running_stack(frames.get(ident), getattr(task and task.get_coro(), "cr_frame", None))
                note(own, stack, thread, own.thread != ident)
                awake.update([span.id] if own.thread == ident else [])
        for id, call in innermost.items():
            if call.task and call.span.flags & ASYNC and id not in awake:
                stack = suspended_stack(call.task)
                if call.span.end == OPEN:  # The program may have gone on meanwhile.
                    note(call, stack, None, False)
        return calls

    def samples(self, in_op: Callable[[int, int], bool | None]) -> dict[int, tuple[Sample, ...]]:
        """Hands over, by path, the samples that were outside ops.

        in_op: whether the thread with a native id was in an op at a `time.time_ns()`. None keeps the sample for later.
        """
        kept: dict[int, list[Sample]] = defaultdict(list)
        for _ in range(len(self._taken)):
            path, sample, thread, time_ns = taken = self._taken.popleft()
            if (is_in_op := in_op(thread, time_ns) if thread else False) is None:
                self._taken.append(taken)
            elif not is_in_op:
                kept[path].append(sample)
        return {path: add_alike(samples, *Place._fields) for path, samples in kept.items()}


def _context_of(task: object) -> Context:
    """Before Python 3.12, a task has no method that gives it."""
    held = [getattr(task, "_context", None), *gc.get_referents(task)]
    return next((value for value in held if type(value) is Context), Context())
