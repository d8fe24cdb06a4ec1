"""Wrappers for the entries that an adapter has more to say about: pipes, and those whose results hold token counts."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Generator, Iterator
from types import AsyncGeneratorType
from typing import Any

from graphprof.patching.disguise import disguise
from graphprof.patching.streams import Stream, async_generator_of, drive
from graphprof.patching.usage import UsageReader, UsageSite
from graphprof.patching.wrappers import wrap
from graphprof.tracing.objects import Function, Ref
from graphprof.tracing.paths import Site
from graphprof.tracing.tracer import Tracer


class _Upstream:
    """A pipe's input. The stages that fill it run beside the pipe, and not inside it."""

    def __init__(self, stream: Stream, items: Any) -> None:
        self._stream, self._items = stream, items

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_items"), name)


class _SyncUpstream(_Upstream):
    def __iter__(self) -> _SyncUpstream:
        return self

    def __next__(self) -> object:
        token = self._stream.pause()
        try:
            return next(self._items)
        finally:
            self._stream.unpause(token)


class _AsyncUpstream(_Upstream):
    def __aiter__(self) -> _AsyncUpstream:
        return self

    async def __anext__(self) -> object:
        token = self._stream.pause()
        try:
            return await anext(self._items)
        finally:
            self._stream.unpause(token)


def wrap_pipe(tracer: Tracer, site: Site, function: Function, owner: Ref | None) -> Function:
    """For a method that lazily turns one iterator into another."""
    at = int(owner is not None)

    def begin(*args: Any, **kwargs: Any) -> tuple[Stream | None, Any]:
        if owner is not None and args[0] is not owner():
            return None, function(*args, **kwargs)
        stream = Stream(tracer, site, args[at:], kwargs)
        if len(args) > at and isinstance(items := args[at], Iterator | AsyncIterator):
            upstream = (_SyncUpstream if isinstance(items, Iterator) else _AsyncUpstream)(stream, items)
            args = (*args[:at], upstream, *args[at + 1 :])
        return stream, function(*args, **kwargs)

    def plain(*args: object, **kwargs: object) -> Any:
        stream, lazy = begin(*args, **kwargs)
        if stream and type(lazy) is AsyncGeneratorType:
            return async_generator_of(lambda: (stream, lazy))()
        if stream and isinstance(lazy, Iterator):
            return drive(stream, lazy if isinstance(lazy, Generator) else (item for item in lazy))
        return lazy

    def generator(*args: object, **kwargs: object) -> object:
        return (yield from plain(*args, **kwargs))

    if inspect.isasyncgenfunction(function):
        return disguise(async_generator_of(begin), function, tracer.id)
    return disguise(generator if inspect.isgeneratorfunction(function) else plain, function, tracer.id)


def wrap_reading_usage(tracer: Tracer, site: Site, function: Function, owner: Ref | None) -> Function:
    """It reads what the function returns. A `Stream` reads what it yields."""

    def read(result: object) -> object:
        span = tracer.current.get()
        if isinstance(site, UsageSite) and span.route.site is site and span.id != span.parent.id:
            UsageReader(site).read(span, result)
        return result

    def plain(*args: object, **kwargs: object) -> object:
        return read(function(*args, **kwargs))

    async def coroutine(*args: object, **kwargs: object) -> object:
        return read(await function(*args, **kwargs))

    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return wrap(tracer, site, function, owner)
    reading = coroutine if inspect.iscoroutinefunction(function) else plain
    return disguise(wrap(tracer, site, reading, owner), function, tracer.id)
