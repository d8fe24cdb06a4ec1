"""Calls that run in steps: generators, async generators, and whatever returns one of those or a coroutine."""

from __future__ import annotations

import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import suppress
from contextvars import Token
from functools import partial
from itertools import takewhile
from threading import get_ident
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from graphprof.patching.usage import UsageReader, UsageSite
from graphprof.tracing.log import FLUSH_INSIDE_RUN
from graphprof.tracing.objects import Function
from graphprof.tracing.paths import Site
from graphprof.tracing.span import ASYNC, FAILED, FIRST_ITEM, OPEN, RESUMED, SUSPENDED, Span
from graphprof.tracing.tracer import Tracer
from graphprof.tracing.tracks import current_track

Follow = Callable[[Any], Any]  # Takes a generator, and gives the one to use in its place.
FollowInside = Callable[[Any, Follow], None]

# The results in which a call goes on. `register_stream` adds the classes that hold a generator.
LAZY: dict[type, FollowInside | None] = dict.fromkeys([GeneratorType, AsyncGeneratorType, CoroutineType])


# The exceptions that are no failure. `register_adapter` adds those of libraries.
CONTROL_FLOW: set[type] = {GeneratorExit, StopIteration, StopAsyncIteration}


def failure(error: BaseException) -> int:
    """torch ends a checkpoint's replay early with an exception of its own."""
    ends = not CONTROL_FLOW.isdisjoint(type(error).__mro__)
    return 0 if ends or type(error).__name__ == "_StopRecomputationError" else FAILED


class Stream:
    """Gives each step a span, so that the call is billed only while it runs, under whoever resumes it."""

    __slots__ = (
        "_args",
        "_first_item",
        "_kwargs",
        "_sections",
        "_site",
        "_span",
        "_token",
        "_tracer",
        "_usage",
        "last",
    )

    def __init__(self, tracer: Tracer, site: Site, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.last: Span | None = None
        self._tracer, self._site, self._args, self._kwargs = tracer, site, args, kwargs
        self._span: Span | None = None
        self._token: Token[Span] | None = None
        self._sections: Sequence[Span] = ()  # Those that it holds open over a `yield`, innermost first.
        self._first_item = FIRST_ITEM
        self._usage = UsageReader(tracer, site) if isinstance(site, UsageSite) else None

    def __del__(self) -> None:
        if self.last is not None:
            if self._usage:
                self._usage.add(self.last)
            self._tracer.abandon(self.last)

    def resume(self, flags: int, closing: bool = False) -> None:
        tracer, last = self._tracer, self.last
        if last and not (closing or self._sections) and (step := self._next_step(last, tracer.current.get(), flags)):
            self._token = tracer.current.set(step)
            return
        # The collector closes a dropped generator from wherever it happens to run.
        parent = last.parent if closing and last and tracer.current.get() is tracer.idle else None
        span = self._span = tracer.start(self._site, self._args, self._kwargs, flags, last, parent)
        self._args, self._kwargs, self._token = (), _NO_KEYWORDS, None
        if span is None:
            return
        self._token = tracer.enter(span)
        if span.id != span.parent.id:  # Else it is part of its caller's call.
            if last and not span.step:
                tracer.abandon(last)
            self.last = span
        for section in reversed(self._sections):
            if section.route.site and (step := tracer.start(section.route.site, (), {}, ASYNC, section)):
                tracer.enter(step)

    def _next_step(self, last: Span, parent: Span, flags: int) -> Span | None:
        """Every item pays for a step, so the tracer is not asked again if the same caller resumes on its own track."""
        tracer, track = self._tracer, parent.track
        if (
            type(parent) is not Span
            or parent.route is not last.parent.route
            or parent.run is not last.run
            or track.thread != get_ident()
            or (parent.whole or parent).end != OPEN
            or (flags and current_track(track, tracer.host) is not track)
            or not tracer.active
            or parent.run.is_labelled
        ):
            return None
        span = self._span = self.last = Span(
            last.route,
            last.id,
            parent,
            last.run,
            track,
            tracer.clock(),
            OPEN,
            flags | RESUMED,
            last.step + 1,
            last.whole,
        )
        tracer.log.spans.append(span)
        return span

    def suspend(self, item: object) -> None:
        tracer, span = self._tracer, self._span
        if span is None:
            return
        self._sections = ()
        if tracer.current.get().id != span.id:
            inside = takewhile(lambda other: other.id != span.id, tracer.current.get().lineage())
            self._sections = [section for section in inside if section.end == OPEN]
            for section in self._sections:
                tracer.suspend(section)
                tracer.finish(section, None)
        if span is not self.last:
            self._first_item = 0
        else:
            if self._usage is None or self._usage.read(span, item, True):
                span.flags |= self._first_item
                self._first_item = 0
            if self._end_step(span):
                tracer.restore(span, self._token)
                return
        tracer.finish(span, self._token, 0, item)

    def _end_step(self, span: Span) -> bool:
        """Mark a step after which the call goes on. Gives whether it has also ended, which else is up to the tracer."""
        tracer = self._tracer
        is_ordinary = span.flags & ~(ASYNC | FIRST_ITEM) == RESUMED and not span.batch and tracer.clock is tracer.host
        if not is_ordinary or len(tracer.log.spans) > FLUSH_INSIDE_RUN:
            tracer.suspend(span)
            return False
        span.flags |= SUSPENDED
        span.end = tracer.host()
        return True

    def end(self, flags: int, result: object = None) -> None:
        if self._span is not None:
            if self._usage and self._span is self.last:
                if result is not None:
                    self._usage.read(self._span, result)
                self._usage.add(self._span)
            self._tracer.finish(self._span, self._token, flags, result)


_NO_KEYWORDS: Mapping[str, object] = {}


def drive(stream: Stream, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    # Items pass through a list that is emptied again, so that none stays alive while the generator waits.
    step: Function = generator.send
    passing: list[object] = [None]
    while True:
        try:
            stream.resume(0, type(passing[0]) is GeneratorExit)
            passing.append(step(passing.pop()))
            stream.suspend(passing[0])
        except BaseException as error:
            stream.end(failure(error))
            if type(error) is StopIteration:
                return error.value
            raise
        try:
            passing.append((yield passing.pop()))
            step = generator.send
        except BaseException as error:
            passing.append(error)
            step = generator.throw


async def _await(stream: Stream, coroutine: Awaitable[object]) -> object:
    try:
        stream.resume(ASYNC)
        result = await coroutine
        stream.end(0, result)
    except BaseException as error:
        stream.end(failure(error))
        raise
    return result


def async_generator_of(begin: Callable[..., tuple[Stream | None, AsyncGenerator[Any, Any]]]) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        stream, generator = begin(*args, **kwargs)
        del args, kwargs
        # The event loop closes this wrapper, which closes the generator. It must not try both at once.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda dropped: None)
        passing: list[Any] = [generator.asend(None)]
        sys.set_asyncgen_hooks(*hooks)
        closing = False
        while True:
            try:
                if stream:
                    stream.resume(ASYNC, closing)
                passing.append(await passing.pop())
                if stream:
                    stream.suspend(passing[0])
            except BaseException as error:
                if stream:
                    stream.end(failure(error))
                if type(error) is StopAsyncIteration:
                    return
                raise
            try:
                passing.append(generator.asend((yield passing.pop())))
                closing = False
            except BaseException as error:
                closing = True
                passing.append(generator.athrow(error))

    return wrapper


def continued(tracer: Tracer, site: Site, span: Span, lazy: Any) -> object:
    """A call that returns a new generator or coroutine, or an object that holds one, goes on in it."""
    if span.id == span.parent.id or type(lazy) not in LAZY:
        return lazy
    if follow_inside := LAZY[type(lazy)]:
        with suppress(Exception):  # The program must go on, whatever an adapter does.
            follow_inside(lazy, partial(continued, tracer, site, span))
        return lazy
    if not _is_new(lazy):
        return lazy
    stream = Stream(tracer, site, (), {})
    stream.last = span
    tracer.suspend(span)
    if type(lazy) is AsyncGeneratorType:
        return async_generator_of(lambda: (stream, lazy))()
    return drive(stream, lazy) if type(lazy) is GeneratorType else _await(stream, lazy)


def generator_in(result: object) -> object:
    """The generator that a result of a class from `register_stream` holds. Any other result stands for itself."""
    held = [result]

    def note(lazy: object) -> object:
        held.append(generator_in(lazy))
        return lazy

    if follow_inside := LAZY.get(type(result)):
        follow_inside(result, note)
    return held[-1]


def _is_new(lazy: Any) -> bool:
    if type(lazy) is GeneratorType:
        return inspect.getgeneratorstate(lazy) == inspect.GEN_CREATED and not inspect.isawaitable(lazy)
    return type(lazy) is not CoroutineType or inspect.getcoroutinestate(lazy) == inspect.CORO_CREATED
