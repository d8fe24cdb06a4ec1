"""Wrappers for the entries that an adapter has more to say about: pipes, and those whose results hold token counts."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from contextvars import Token
from threading import RLock, get_ident
from types import AsyncGeneratorType, MethodType
from typing import Any

from graphprof.patching.disguise import disguise
from graphprof.patching.streams import Stream, async_generator_of, drive
from graphprof.patching.usage import UsageReader, UsageSite
from graphprof.patching.wrappers import wrap
from graphprof.tracing.objects import Function, Ref
from graphprof.tracing.paths import Route, Site
from graphprof.tracing.span import ASYNC, OPEN, Span
from graphprof.tracing.tracer import Tracer


class _PipeStream(Stream):
    """It has no open step while anything waits for its input. That may be a thread or a task of its own."""

    __slots__ = ("_is_paused", "_lock", "_readers", "_thread")

    def __init__(self, tracer: Tracer, site: Site, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        super().__init__(tracer, site, args, kwargs)
        self._lock, self._readers, self._is_paused, self._thread = RLock(), 0, False, 0

    def resume(self, flags: int, closing: bool = False) -> None:
        with self._lock:
            Stream.resume(self, flags, closing)
            self._thread = get_ident()
            if self._readers:
                self._pause()

    def suspend(self, item: object) -> None:
        with self._lock:
            if self._is_paused:
                self._go_on()
            Stream.suspend(self, item)

    def end(self, flags: int, result: object = None) -> None:
        with self._lock:
            if self._is_paused:
                self._go_on()
            Stream.end(self, flags, result)

    def begin_read(self) -> Token[Span] | None:
        """Until `end_read`, the pipe's caller is the parent of whatever fills the input."""
        if (span := self._span) is None or span is not self.last:
            return None
        with self._lock:
            self._readers += 1
            self._pause()
        return self._tracer.current.set(span.parent)

    def end_read(self, token: Token[Span] | None) -> None:
        if token is None or (span := self.last) is None:
            return
        current = self._tracer.current
        self._tracer.restore(span, token)
        with self._lock:
            self._readers -= 1
            if self._is_paused and not self._readers and (not span.run.listener or self._thread == get_ident()):
                self._go_on()
            if self.last and current.get().id == span.id:
                current.set(self.last)

    def _pause(self) -> None:
        """A meter watches the thread on which a step begins, until the step ends there."""
        tracer, span = self._tracer, self._span
        if span and span is self.last and span.end == OPEN and (not span.run.listener or self._thread == get_ident()):
            self._is_paused = True
            if not self._end_step(span):
                tracer.finish(span, tracer.current.set(tracer.current.get()))  # The context stays as it is.

    def _go_on(self) -> None:
        """The children of the new step find it by the id that all steps share."""
        self._is_paused = False
        if (last := self._span) is None or self._next_step(last, last.parent, last.flags & ASYNC):
            return
        if span := self._tracer.start(self._site, (), {}, last.flags & ASYNC, last, last.parent):
            self._span = self.last = span
            self._tracer.log.spans.append(span)


class _Upstream:
    """A pipe's input. The stages that fill it run beside the pipe, and not inside it."""

    def __init__(self, stream: _PipeStream, items: Any) -> None:
        self._stream, self._items = stream, items

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # Given a `__copy__`, `itertools.tee` would read past this object.
            raise AttributeError(name)
        return getattr(self._items, name)


class _SyncUpstream(_Upstream):
    def __iter__(self) -> _SyncUpstream:
        return self

    def __next__(self) -> object:
        token = self._stream.begin_read()
        try:
            return next(self._items)
        finally:
            self._stream.end_read(token)


class _AsyncUpstream(_Upstream):
    def __aiter__(self) -> _AsyncUpstream:
        return self

    async def __anext__(self) -> object:
        token = self._stream.begin_read()
        try:
            return await anext(self._items)
        finally:
            self._stream.end_read(token)


class _Pipe:
    """Runs as soon as it is called, though to `inspect` it is the generator function that it wraps."""

    __slots__ = ("__dict__", "__weakref__", "_begin")

    def __init__(self, begin: Function, function: Function) -> None:
        self._begin = begin
        for name in ("__code__", "__defaults__", "__kwdefaults__", "__annotations__"):
            setattr(self, name, getattr(function, name, None))

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._begin(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self, instance)


def wrap_pipe(
    tracer: Tracer, site: Site, function: Function, owner: Ref | None, declared_by: Callable[[int], Sequence[int]]
) -> Function:
    """For a method that lazily turns one iterator into another. `declared_by` gives a node's sub-models in order."""
    at, callers = int(owner is not None), set()

    def number_paths(caller: Route) -> None:
        """Rows are in the order of their paths, and the last pipe of a chain is the first to run."""
        siblings = declared_by(caller.node) if caller.site else ()
        for node in siblings[: siblings.index(site.node) + 1] if site.node in siblings else [site.node]:
            tracer.paths.route(caller, Site(node, "", is_model=True), "")

    def begin(*args: Any, **kwargs: Any) -> object:
        if not tracer.active or tracer.is_inside(site) or (owner is not None and args[0] is not owner()):
            return function(*args, **kwargs)
        if (caller := tracer.current.get().route) not in callers and caller.node != site.node:
            callers.add(caller)
            number_paths(caller)
        stream = _PipeStream(tracer, site, args[at:], kwargs)
        if len(args) > at and isinstance(items := args[at], Iterator | AsyncIterator):
            upstream = (_SyncUpstream if isinstance(items, Iterator) else _AsyncUpstream)(stream, items)
            args = (*args[:at], upstream, *args[at + 1 :])
        lazy = function(*args, **kwargs)
        if type(lazy) is AsyncGeneratorType:
            return async_generator_of(lambda: (stream, lazy))()
        if isinstance(lazy, Iterator):
            return drive(stream, lazy if isinstance(lazy, Generator) else (item for item in lazy))
        return lazy

    return disguise(_Pipe(begin, function), function, tracer.id)


def wrap_reading_usage(tracer: Tracer, site: Site, function: Function, owner: Ref | None) -> Function:
    """It reads what the function returns. A `Stream` reads what it yields."""

    def read(result: object) -> object:
        span = tracer.current.get()
        if isinstance(site, UsageSite) and span.route.site is site and span.id != span.parent.id:
            UsageReader(tracer, site).read(span, result)
        return result

    def plain(*args: object, **kwargs: object) -> object:
        return read(function(*args, **kwargs))

    async def coroutine(*args: object, **kwargs: object) -> object:
        return read(await function(*args, **kwargs))

    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return wrap(tracer, site, function, owner)
    reading = coroutine if inspect.iscoroutinefunction(function) else plain
    return disguise(wrap(tracer, site, reading, owner), function, tracer.id)
