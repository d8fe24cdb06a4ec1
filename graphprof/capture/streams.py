"""Calls that pause: generators, async generators, and sections that stay open over a `yield`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from graphprof.capture.lanes import FAILED, PARTIAL, Stream
from graphprof.capture.paths import Site
from graphprof.capture.pieces import RETURNED, UNRECORDED, YIELDED, Piece
from graphprof.capture.recorder import APART, AWAITED, NESTED, Recorder

Function = Callable[..., Any]
LAZY = frozenset({GeneratorType, AsyncGeneratorType, CoroutineType})


class Call(Stream):
    """A call that pauses. It is billed only while it runs, under whoever resumes it."""

    __slots__ = ("arguments", "outer_sections", "piece", "recorder", "sections", "site")

    def __init__(self, recorder: Recorder, site: Site, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.recorder, self.site, self.arguments = recorder, site, (args, kwargs)
        self.piece = UNRECORDED
        self.sections: tuple[Any, ...] = ()
        self.outer_sections: tuple[Any, ...] = ()

    def resume(self, manner: int, closing: bool = False) -> None:
        recorder = self.recorder
        (args, kwargs), self.arguments = self.arguments, ((), None)
        self.outer_sections = recorder.sections.get()
        if closing and not self.parts:
            return
        # The collector closes a dropped generator from wherever it happens to run.
        caller = self.caller if closing and recorder.frame.get() is recorder.idle else None
        self.piece = recorder.prepare(self.site, args, kwargs, manner, self, caller)
        self.piece.open()
        for section in self.sections:
            section.resume(APART)
        if self.sections:
            recorder.sections.set(self.outer_sections + self.sections)

    def pause(self, outcome: int, item: Any = None) -> None:
        """Sections that a generator holds open over a `yield` pause with it."""
        self.sections = self.recorder.sections.get()[len(self.outer_sections) :] if outcome == YIELDED else ()
        if self.sections:
            self.recorder.sections.set(self.outer_sections)
        for section in reversed(self.sections):
            section.pause(PARTIAL)
        self.piece.close(outcome, item, self if self.parts or outcome & PARTIAL else None)
        self.piece = UNRECORDED


def outcome_of(error: BaseException) -> int:
    """Some exceptions are control flow. torch ends a checkpoint's replay early with one of its own."""
    ends = isinstance(error, GeneratorExit | StopIteration | StopAsyncIteration)
    return RETURNED if ends or type(error).__name__ == "_StopRecomputationError" else FAILED


def drive(call: Call, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    # Items pass through a list that is emptied again, so that none stays alive while the generator waits.
    step: Function = generator.send
    passing: list[Any] = [None]
    while True:
        try:
            call.resume(NESTED, type(passing[0]) is GeneratorExit)
            passing.append(step(passing.pop()))
            call.pause(YIELDED, passing[0])
        except BaseException as error:
            call.pause(outcome_of(error))
            if type(error) is StopIteration:
                return error.value
            raise
        try:
            passing.append((yield passing.pop()))
            step = generator.send
        except BaseException as error:
            passing.append(error)
            step = generator.throw


async def _await(call: Call, coroutine: Any) -> Any:
    try:
        call.resume(AWAITED)
        result = await coroutine
        call.pause(RETURNED, result)
    except BaseException:
        call.pause(FAILED)
        raise
    return result


def async_generator_of(begin: Callable[[Any, Any], tuple[Call | None, Any]]) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        call, generator = begin(args, kwargs)
        del args, kwargs
        # The event loop closes this wrapper, which closes the generator. It must not try both at once.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda dropped: None)
        passing, closing = [generator.asend(None)], False
        sys.set_asyncgen_hooks(*hooks)
        while True:
            try:
                if call:
                    call.resume(AWAITED, closing)
                passing.append(await passing.pop())
                if call:
                    call.pause(YIELDED, passing[0])
            except BaseException as error:
                if call:
                    call.pause(outcome_of(error))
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


def finish(recorder: Recorder, site: Site, piece: Piece, result: Any) -> Any:
    """End a plain call, unless it returned a generator or coroutine, in which the call goes on."""
    if type(result) not in LAZY or piece.place is None or not _is_fresh(result):
        piece.close(RETURNED, result)
        return result
    piece.place.announce()  # Which also keeps it off the shortest path, where results go unseen.
    call = Call(recorder, site, (), None)
    call.shapes = recorder.table.keys[piece.place.path][2]
    piece.close(PARTIAL, None, call)
    if type(result) is GeneratorType:
        return drive(call, result)
    if type(result) is CoroutineType:
        return _await(call, result)
    return async_generator_of(lambda args, kwargs: (call, result))()


def _is_fresh(lazy: Any) -> bool:
    if type(lazy) is GeneratorType:
        return inspect.getgeneratorstate(lazy) == inspect.GEN_CREATED and not inspect.isawaitable(lazy)
    return type(lazy) is not CoroutineType or inspect.getcoroutinestate(lazy) == inspect.CORO_CREATED
