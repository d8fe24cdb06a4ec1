"""Carrying the current call into threads. The patches are process-wide, and go with the last profiler."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from multiprocessing.pool import ThreadPool
from typing import Any

from graphprof.capture.lanes import Job, Lane, serials, this_thread
from graphprof.capture.patching import Undo, lock, patch_every_instance
from graphprof.capture.recorder import Recorder, sessions
from graphprof.capture.streams import Function

State = list[tuple[ContextVar[Any], Any]]
recorders: list[Recorder] = []
_undo: list[Undo] = []


def _state() -> State:
    """Only graphprof's own variables travel; the program's behave as they did."""
    return [(sessions, sessions.get()), *((recorder.frame, recorder.innermost()) for recorder in recorders)]


def _idle() -> State:
    return [(sessions, ()), *((recorder.frame, recorder.idle) for recorder in recorders)]


def _run_in(state: State, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    tokens = [variable.set(value) for variable, value in state]
    try:
        return function(*args, **kwargs)
    finally:
        for token in tokens:
            token.var.reset(token)


def _carried(function: Function, pool: Any = None) -> Function:
    state = _state()
    workers = getattr(pool, "_max_workers", None) or getattr(pool, "_processes", 0)
    job = Job(0, id(pool), workers, {})
    for recorder in recorders:
        if type((frame := recorder.innermost())[1]) is Lane:
            frame[0].announce()
            job.origins[recorder] = recorder.clock(), recorder.frame.get(), frame

    def carried(*args: Any, **kwargs: Any) -> Any:
        this_thread.job = job._replace(serial=next(serials))  # `map` runs one function for many jobs.
        if not state[0][1]:
            return _run_in(state, function, *args, **kwargs)
        with ExitStack() as stack:
            for session in state[0][1]:
                stack.enter_context(session.watching())
            return _run_in(state, function, *args, **kwargs)

    return carried


def _start(original: Function) -> Function:
    @functools.wraps(original)
    def start(thread: Any) -> Any:
        if thread.ident is not None or not any(r.frame.get() is not r.idle for r in recorders):
            return original(thread)
        state, run = vars(thread), _carried(thread.run)
        own = state.get("run")

        def restore() -> None:
            if state.get("run") is run_once:
                del state["run"]
                state.update({"run": own} if own else {})

        def run_once() -> None:
            restore()
            run()

        state["run"] = run_once
        try:
            return original(thread)
        except RuntimeError:
            restore()
            raise

    return start


def _submit(original: Function) -> Function:
    """The job belongs to the current call. The workers, which submitting may start, belong to none."""

    @functools.wraps(original)
    def submit(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if recorders and args:
            args = (_carried(args[0], pool), *args[1:])
        if isinstance(pool, ThreadPool):  # joblib submits later batches from the callback.
            kwargs.update({key: _carried(kwargs[key]) for key in ("func", "callback") if kwargs.get(key)})
        return _run_in(_idle(), original, pool, *args, **kwargs)

    return submit


def _create(original: Function) -> Function:
    return functools.wraps(original)(lambda *args, **kwargs: _run_in(_idle(), original, *args, **kwargs))


def follow(recorder: Recorder) -> Undo:
    """The patching lock must be held, here and for the undoing."""
    if not recorders:
        _undo.append(patch_every_instance(threading.Thread, "start", _start))
        _undo.append(patch_every_instance(ThreadPoolExecutor, "submit", _submit))
        _undo.append(patch_every_instance(ThreadPool, "__init__", _create))
        for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
            _undo.append(patch_every_instance(ThreadPool, name, _submit))
    recorders.append(recorder)

    def undo() -> None:
        recorders.remove(recorder)
        while _undo and not recorders:
            _undo.pop()()

    return undo


_sharing: list[Any] = []  # The metering sessions that share an event loop with other requests.
_unshare: list[Undo] = []


def _handle_run(original: Function) -> Function:
    def run(handle: Any) -> None:
        step: Function = functools.partial(original, handle)
        for session in _sharing[:]:
            if session.home == threading.get_ident() and session not in handle._context.get(sessions, ()):
                step = functools.partial(session.run_unwatched, step)
        step()

    return run


@contextmanager
def sparing_other_tasks(session: Any) -> Iterator[None]:
    """A watch covers a whole thread. Lift it while the event loop runs a task that is not being metered."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or asyncio._get_running_loop() is None:
        yield
        return
    with lock:
        if not _sharing:
            _unshare.append(patch_every_instance(asyncio.Handle, "_run", _handle_run))
        _sharing.append(session)
    try:
        yield
    finally:
        with lock:
            _sharing.remove(session)
            if not _sharing:
                _unshare.pop()()
