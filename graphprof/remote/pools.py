"""Following tasks into the workers of `ProcessPoolExecutor` and `multiprocessing.Pool`: the part that runs at home."""

from __future__ import annotations

import functools
import multiprocessing.pool
import os
import pickle
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, process
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from msgspec.structs import replace

from graphprof.core.recording import Gap, Run, Timing
from graphprof.discovery.functions import FUNCTION_CALL, name_of
from graphprof.meters.elsewhere import explain_children
from graphprof.options import Options
from graphprof.patching.process import Shared, Undo, patch_everywhere
from graphprof.remote import unfollowed
from graphprof.remote.collector import Collector, Source
from graphprof.remote.export import portable
from graphprof.remote.names import TaskNames
from graphprof.remote.tasks import Parcel, Task, Traced
from graphprof.tracing.batches import Worker, running
from graphprof.tracing.objects import Function
from graphprof.tracing.span import Explaining, Span, Track
from graphprof.tracing.tracer import next_id

_MOST_SOURCES = 1_000
_RERAISES = vars(multiprocessing.pool)["_helper_reraises_exception"]  # A map's task for an error in its input.


class _Caller(NamedTuple):
    collector: PoolCollector
    span: Span
    track: Track  # For the pool, its size, and when the task was queued.


class PoolCollector(Collector):
    def __init__(self, options: Options, *, on_class: bool = False) -> None:
        super().__init__(options, on_class=on_class)
        self.options, self.pid = portable(options), os.getpid()
        self._sources: dict[int, tuple[bytes, Source]] = {}  # By process, with the last description from there.
        self._overhead_ns: Counter[int] = Counter()  # What the workers spent on recording, by the job's path.
        self._undo.callback(_patches.use())
        _collectors.append(self)
        self._undo.callback(_collectors.remove, self)

    def sender(self) -> Span | None:
        """None outside any call, in an explained one, and while `profile` times the model without wrappers."""
        span = self.tracer.current.get()
        if isinstance(span, Worker):
            span = next(iter(batch.waiters()), span.outer) if (batch := span.current_batch()) else span.outer
        if isinstance(span.run.listener, Explaining):
            return None
        return None if any(root in self._unpatched for root in self.catalog.roots) else running(span)

    def caller(self, pool: object, workers: int) -> _Caller | None:
        if (span := self.sender()) is None:
            return None
        return _Caller(self, span, Track("", -1, 0, id(pool), workers, self.tracer.host()))

    def deliver(self, caller: _Caller, task: Task, parcel: Parcel) -> None:
        now_ns, (_, parent, queue) = self.tracer.host(), caller
        source = self._source(task, parcel)
        explain_children()
        if parent.run.listener:
            self.count(source, parcel.job, parent.route, parent.root())
            return
        # The answer has just come, so the task has just ended. It cannot have begun before it was queued.
        shift = max(now_ns - parcel.ended_ns, queue.queued_ns - parcel.began_ns)
        track = Track(source.name, -1, next_id(), queue.pool, queue.workers, queue.queued_ns)
        spans = [span for _, span in self.spans_of(source, parcel.job, parent, shift, track)]
        if tops := [span for span in spans if span.parent is parent]:
            recording_ns = parcel.ended_ns - parcel.began_ns - sum([span.end - span.start for span in tops])
            self._overhead_ns[tops[0].route.path] += recording_ns // max(queue.workers, 1)
        self.log(spans)

    def _source(self, task: Task, parcel: Parcel) -> Source:
        if parcel.is_lasting and (known := self._sources.get(parcel.pid)) and known[0] == parcel.description:
            return known[1]
        function = vars(holder := task.holder())[FUNCTION_CALL]
        source = Source(f"process {parcel.pid}", self.remote.add(name_of(function), "job"))
        self.describe(source, pickle.loads(parcel.description), TaskNames(self.catalog, holder).node_at)
        if len(self._sources) >= _MOST_SOURCES:
            self._sources = {}
        self._sources[parcel.pid] = parcel.description, source
        return source

    def note_missing(self, sender: Span, cause: str) -> None:
        name = self.catalog.nodes[sender.route.node].name
        text = f"What {name} gave to another process could not be recorded there ({cause})."
        self.gaps.add(Gap("other_process", name, text, ("parameters", "compute", "memory")))

    def timed(self, *, with_timeline: bool = True) -> tuple[Mapping[int, Timing], tuple[Run, ...]]:
        timings, timeline = super().timed(with_timeline=with_timeline)
        added = [(path, ns) for path, ns in list(self._overhead_ns.items()) if path in timings]
        costly = {path: replace(timings[path], overhead_ns=timings[path].overhead_ns + ns) for path, ns in added}
        return {**timings, **costly}, timeline

    def reset_timings(self) -> None:
        super().reset_timings()
        self._overhead_ns = Counter()

    def reset(self) -> None:
        super().reset()
        self._sources = {}


_collectors: list[PoolCollector] = []
_sent: dict[int, tuple[list[_Caller], Task, weakref.finalize[Any, Any]]] = {}  # By token, until the outcome comes.


def _close_inherited(tracers: Collection[int]) -> None:
    """A forked worker has a copy of its caller's profiler, which nobody would detach."""
    for collector in _collectors[:]:
        if collector.tracer.id in tracers and collector.pid != os.getpid():
            collector.close()


def _note_unfollowed(means: str) -> None:
    senders = [(each, span) for each in _collectors[:] if (span := each.sender())]
    if means != unfollowed.DATA_LOADER:
        for collector, span in senders:
            collector.note_missing(span, f"it went by {means}: use a process pool, or profile it there and merge()")
    elif not senders:  # It only feeds the model.
        explain_children()


def _deliver(token: int, parcel: Parcel | str, value: object) -> object:
    if (sent := _sent.pop(token, None)) is None:
        return value
    callers, task, forget = sent
    forget.detach()
    for caller in [caller for caller in callers if caller.collector.tracer.active]:
        try:
            if isinstance(parcel, str):
                caller.collector.note_missing(caller.span, parcel)
            else:
                caller.collector.deliver(caller, task, parcel)
        except Exception as error:  # It would break the pool.
            caller.collector.note_missing(caller.span, repr(error))
    return value


def _callers(pool: Any) -> list[_Caller]:
    workers = getattr(pool, "_max_workers", None) or pool._processes
    in_process = isinstance(pool, multiprocessing.pool.ThreadPool)
    return [] if in_process else [caller for each in _collectors[:] if (caller := each.caller(pool, workers))]


def _traced(token: int, task: Task, callers: list[_Caller], result: object) -> Any:
    """The callers are kept until the outcome comes, or until `result`, which the pool keeps for it, is gone."""
    tracers = tuple(caller.collector.tracer.id for caller in callers)
    _sent[token] = callers, task, weakref.finalize(result, _sent.pop, token, None)
    options, is_metered = callers[0].collector.options, any(caller.span.run.listener for caller in callers)
    prepare, deliver = functools.partial(_close_inherited, tracers), functools.partial(_deliver, token)
    return Traced(task.function, tracers, options, is_metered, prepare, deliver)


class _Anchor:
    """It stands for a result that has yet to be made."""


def _on_done(token: int, anchor: _Anchor, future: Future[object]) -> None:
    """An outcome that came has been delivered by now."""
    if not future.cancelled():
        _deliver(token, f"its outcome was a {type(future.exception()).__name__} without the worker's record", None)
    elif sent := _sent.pop(token, None):
        sent[2].detach()


def _submit(original: Function) -> Function:
    @functools.wraps(original)
    def submit(pool: object, /, *args: Any, **kwargs: Any) -> object:
        if not (args and (callers := _callers(pool))):
            return original(pool, *args, **kwargs)
        traced = _traced(token := next_id(), Task(args[0], args[1:], kwargs), callers, anchor := _Anchor())
        outer = _submitting.set([caller.collector.tracer.id for caller in callers])
        try:
            future = original(pool, traced, *args[1:], **kwargs)
        finally:
            _submitting.reset(outer)
        future.add_done_callback(functools.partial(_on_done, token, anchor))
        return future

    return submit


def _apply_async(original: Function) -> Function:
    @functools.wraps(original)
    def apply_async(pool: object, func: object, args: Any = (), kwds: Any = {}, *more: Any, **named: Any) -> object:  # noqa: B006
        if not (type(args) in (tuple, list) and (callers := _callers(pool))):
            return original(pool, func, args, kwds, *more, **named)
        traced = _traced(next_id(), Task(func, args, kwds), callers, anchor := _Anchor())
        result = original(pool, traced, args, kwds, *more, **named)
        _anchors[result] = anchor
        return result

    return apply_async


def _task_generation(original: Function) -> Function:
    """Every kind of map makes its tasks with this, and the pool's own thread then draws them."""

    def traced(tasks: Iterable[Any], callers: list[_Caller], result: object) -> Iterator[object]:
        for job, index, function, *arguments in tasks:
            if function is not _RERAISES:
                function = _traced(next_id(), Task(function, *arguments), callers, result)
            yield job, index, function, *arguments

    @functools.wraps(original)
    def _guarded_task_generation(pool: Any, job: int, *args: object) -> object:
        tasks, result = original(pool, job, *args), pool._cache.get(job)
        return traced(tasks, callers, result) if result is not None and (callers := _callers(pool)) else tasks

    return _guarded_task_generation


_submitting: ContextVar[Collection[int]] = ContextVar("graphprof_submitting", default=())
with suppress(AttributeError):  # Windows does not fork. An executor does so in `submit`, also for workers left idle.
    os.register_at_fork(after_in_child=lambda: _close_inherited(_submitting.get()))
_anchors: weakref.WeakKeyDictionary[object, _Anchor] = weakref.WeakKeyDictionary()


def _apply() -> list[Undo]:
    return [
        patch_everywhere(process.ProcessPoolExecutor, "submit", _submit),
        patch_everywhere(multiprocessing.pool.Pool, "apply_async", _apply_async),
        patch_everywhere(multiprocessing.pool.Pool, "_guarded_task_generation", _task_generation),
        *unfollowed.watch(_note_unfollowed),
    ]


_patches = Shared(_apply)
