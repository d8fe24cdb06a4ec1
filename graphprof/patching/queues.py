"""Following a request's item through a queue, to the thread or task that takes it."""

from __future__ import annotations

import functools
import queue
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

from graphprof.patching.process import Shared, Undo, patch_everywhere, when_imported
from graphprof.tracing.batches import Ticket, Worker, is_own_call, running
from graphprof.tracing.objects import Function
from graphprof.tracing.span import Span
from graphprof.tracing.tracer import Tracer
from graphprof.tracing.tracks import current_track

_CLASSES = ("Queue", "LifoQueue", "PriorityQueue")
_REMEMBERED = 8
# The queues that this thread or task has lately taken from. What it puts there it is giving back, as to a pool.
_taken_from: ContextVar[tuple[weakref.ref[Any], ...]] = ContextVar("graphprof_queues", default=())


class _Put(NamedTuple):
    tickets: Sequence[Ticket]
    at_ns: int
    is_forwarded: bool


class _Queues:
    """One tracer's notes on the items that are in queues. It holds neither the items nor the queues."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._puts: weakref.WeakKeyDictionary[object, dict[int, deque[_Put]]] = weakref.WeakKeyDictionary()

    def put(self, line: object, item: object) -> None:
        span, now_ns = self._tracer.current.get(), self._tracer.host
        if isinstance(span, Worker) and (batch := span.current_batch()):
            put = _Put(batch.tickets, now_ns(), True)
        elif caller := running(span.outer if isinstance(span, Worker) else span):
            put = _Put([Ticket(caller, at_ns := now_ns())], at_ns, False)
        else:
            return
        self._puts.setdefault(line, {}).setdefault(id(item), deque()).append(put)

    def take(self, line: Any, item: object) -> None:
        tracer, tickets = self._tracer, self._tickets(line, item)
        span = tracer.current.get()
        if not (tickets or (isinstance(span, Worker) and span.queue == id(line))) or self._is_in_call(span):
            return
        if not (isinstance(span, Worker) and _only_gets()):  # Then its span is the one of the task that awaits it.
            tracer.current.set(span := Worker.after(span))
        span.take(id(line), tickets)
        for ticket in tickets if span.recent else ():
            tracer.log.spans.extend(span.waits_in_queue(ticket, tracer.host(), tracer.paths))

    def expect(self) -> None:
        if not self._is_in_call(span := self._tracer.current.get()):
            self._tracer.current.set(Worker.after(span))

    def _tickets(self, line: object, item: object) -> Sequence[Ticket]:
        if (by_item := self._puts.get(line)) is None:
            return ()
        if not vars(line).get("queue", vars(line).get("_queue")):
            self._puts.pop(line, None)  # With the last item go the notes on any that left the queue unseen.
        if not (puts := by_item.get(id(item))):
            return ()
        put = puts.popleft()
        if not puts:
            del by_item[id(item)]
        return [Ticket(ticket.span, put.at_ns, True) for ticket in put.tickets] if put.is_forwarded else put.tickets

    def _is_in_call(self, span: Span) -> bool:
        return is_own_call(span, current_track(span.track, self._tracer.host))


_followers: list[_Queues] = []


def _can_follow(line: object) -> bool:
    """A subclass may have no hash, or compare in its own way."""
    return type(line).__hash__ is object.__hash__


def _has_taken_from(line: object) -> bool:
    return weakref.ref(line) in _taken_from.get()


def _note_taking_from(line: object) -> None:
    if not _has_taken_from(line):
        alive = [known for known in _taken_from.get() if known() is not None]
        _taken_from.set((*alive[-_REMEMBERED:], weakref.ref(line)))


def _only_gets() -> bool:
    """Whether this task is nothing but a `get`, as `asyncio.wait_for` makes one."""
    asyncio = sys.modules.get("asyncio")
    task = asyncio.current_task() if asyncio and asyncio._get_running_loop() else None
    return getattr(task and task.get_coro(), "__qualname__", "") == "Queue.get"


def _put(original: Function) -> Function:
    @functools.wraps(original)
    def _put(line: object, item: object, *more: object, **named: object) -> object:
        result = original(line, item, *more, **named)
        if _can_follow(line) and not _has_taken_from(line):
            for follower in _followers[:]:
                follower.put(line, item)
        return result

    return _put


def _get(original: Function) -> Function:
    @functools.wraps(original)
    def _get(line: Any, *more: object, **named: object) -> object:
        item = original(line, *more, **named)
        if _can_follow(line):
            _note_taking_from(line)
            for follower in _followers[:]:
                follower.take(line, item)
        return item

    return _get


class _Expecting:
    """asyncio's `get` may run in a task of its own, so the task that wants the item is the one that looks it up."""

    def __init__(self, original: Function) -> None:
        self._original = original

    def __get__(self, line: object, owner: type | None = None) -> Any:
        if line is not None and _followers and _can_follow(line):
            _note_taking_from(line)
            for follower in _followers[:]:
                follower.expect()
        return self._original.__get__(line, owner)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._original(*args, **kwargs)


def _patch(module: ModuleType) -> Undo:
    """`_put` and `_get` run under the queue's lock, and a worker that is already waiting has yet to call `_get`."""
    methods = {"_put": _put, "_get": _get}
    undos = [patch_everywhere(getattr(module, cls), name, wrap) for cls in _CLASSES for name, wrap in methods.items()]
    if module is not queue:
        undos.append(patch_everywhere(module.Queue, "get", _Expecting))

    def undo() -> None:
        for step in undos:
            step()

    return undo


_patches = Shared(lambda: [_patch(queue), when_imported("asyncio.queues", _patch)])


def follow(tracer: Tracer) -> Undo:
    return _patches.use_for(_followers, _Queues(tracer))
