"""Carrying the current span into other threads. Only graphprof's own context travels."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any

from graphprof.patching.process import Shared, Undo, patch_everywhere, when_imported
from graphprof.tracing.objects import Function, pickled_as
from graphprof.tracing.span import Clock, Span
from graphprof.tracing.tracer import Tracer, next_id
from graphprof.tracing.tracks import Job, this_thread

_POOL_MODULES = ("concurrent.futures.thread", "multiprocessing.pool", "anyio.")
_tracers: list[Tracer] = []


class Handoff:
    """A function, with the spans that were current where it was handed to another thread."""

    __slots__ = ("_function", "_pool", "_queued_ns", "_spans", "_workers", "left")

    def __init__(self, function: Function, pool: object = None, workers: int = 0) -> None:
        self._function, self._pool, self._workers = function, id(pool), workers
        self._spans: list[tuple[Tracer, Span]] = []
        self._queued_ns: dict[Clock, int] = {}
        self.left: list[tuple[Tracer, Span]] = []  # Where the function has opened or closed a block: the span after.
        for tracer in _tracers[:]:
            self._spans.append((tracer, tracer.current.get()))
            if workers:
                self._queued_ns[tracer.host] = tracer.host()

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        outer, this_thread.job = this_thread.job, Job(next_id(), self._pool, self._workers, self._queued_ns)
        entered = []
        try:
            for tracer, span in self._spans:
                entered.append((tracer, span, tracer.current.set(span)))
                if (listener := span.run.listener) and listener.active:
                    listener.enter_thread()
            return self._function(*args, **kwargs)
        finally:
            this_thread.job = outer
            for tracer, span, token in entered:
                if (left := tracer.current.get()) is not span:
                    self.left.append((tracer, left))
                if listener := left.run.listener or span.run.listener:
                    listener.leave_thread()
                tracer.current.reset(token)

    def __reduce__(self) -> tuple[object, ...]:
        """A pool of interpreters pickles its jobs, and has no profiler on the other side."""
        return pickled_as(self._function)


def _start(original: Function) -> Function:
    @functools.wraps(original)
    def start(thread: Any) -> Any:
        if thread.ident is not None or _is_worker(thread) or all(t.current.get() is t.idle for t in _tracers[:]):
            return original(thread)
        state, run = vars(thread), Handoff(thread.run)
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


def _is_worker(thread: threading.Thread) -> bool:
    """A pool's worker belongs to no call. Each of its jobs does."""
    target = vars(thread).get("_target") or type(thread)
    return str(getattr(target, "__module__", "")).startswith(_POOL_MODULES)


def _submit(original: Function) -> Function:
    @functools.wraps(original)
    def submit(pool: object, /, *args: Any, **kwargs: Any) -> object:
        if args:
            workers = getattr(pool, "_max_workers", None) or getattr(pool, "_processes", 0)
            args = (Handoff(args[0], pool, workers), *args[1:])
        if kwargs and isinstance(pool, ThreadPool):  # joblib submits later batches from the callback.
            kwargs.update({key: Handoff(kwargs[key]) for key in ("func", "callback") if kwargs.get(key)})
        return original(pool, *args, **kwargs)

    return submit


def _run_sync(original: Function) -> Function:
    """FastAPI runs the two halves of a dependency, and each step of a stream, as separate jobs of anyio's.

    So a block that a job leaves open goes back to the waiting task, from which the next job takes it.
    """

    @functools.wraps(original)
    async def run_sync(func: Function, *args: Any, **options: Any) -> Any:
        handoff = Handoff(func)
        try:
            return await original(handoff, *args, **options)
        finally:
            for tracer, span in handoff.left[:]:
                tracer.current.set(span)

    return run_sync


def _apply() -> list[Undo]:
    return [
        patch_everywhere(threading.Thread, "start", _start),
        patch_everywhere(ThreadPoolExecutor, "submit", _submit),
        *(
            patch_everywhere(ThreadPool, name, _submit)
            for name in ("apply_async", "_map_async", "imap", "imap_unordered")
        ),
        when_imported("anyio.to_thread", lambda module: patch_everywhere(module, "run_sync", _run_sync)),
    ]


_patches = Shared(_apply)


def follow(tracer: Tracer) -> Undo:
    return _patches.use_for(_tracers, tracer)
