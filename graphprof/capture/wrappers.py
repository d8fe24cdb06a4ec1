"""The wrappers that record calls. Each keeps its function's signature and kind."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType, MethodType
from typing import Any

from graphprof.capture.lanes import FAILED, PARTIAL, RECORD, WINDOW_BYTES, Frame, Stream
from graphprof.capture.paths import Place, Site
from graphprof.capture.recorder import RETURNED, UNRECORDED, YIELDED, Piece, Recorder, TimedPiece
from graphprof.capture.torchstate import compiling_test

Function = Callable[..., Any]
_LAZY = frozenset({GeneratorType, AsyncGeneratorType, CoroutineType})
_KIND_FLAGS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def wrap(recorder: Recorder, site: Site, target: Function) -> Function:
    """A method stays a bound method, so that a copy of it is bound to the copy, and then passes through."""
    model, function = (target.__self__, target.__func__) if type(target) is MethodType else (None, target)
    if type(function) is FunctionType:
        kind = function.__code__.co_flags & _KIND_FLAGS
    else:
        kind = inspect.CO_COROUTINE if inspect.iscoroutinefunction(function) else 0
    wrapper = functools.update_wrapper(_MAKERS[kind](recorder, site, function, model), function)
    return wrapper if model is None else MethodType(wrapper, model)


def _plain(recorder: Recorder, site: Site, function: Function, model: Any) -> Function:
    # This is the hot path. It reads only closure variables, as it runs in the globals of `function`.
    current, enter, leave = recorder.frame.get, recorder.frame.set, recorder.frame.reset
    compiling, thread_id, pack = compiling_test(), threading.get_ident, RECORD.pack
    lazy, full, failed, adopt, finish = _LAZY, WINDOW_BYTES, FAILED, _adopt, _finish

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if compiling() or (model is not None and args[0] is not model):
            return function(*args, **kwargs)
        caller = current()
        lane = caller[1]
        place = caller[0].routes.get(site)
        if place is None or lane.top is not caller or lane.thread != thread_id():
            piece = recorder.prepare(site, args[model is not None :], kwargs)
            try:
                piece.open()
                return finish(recorder, site, piece, function(*args, **kwargs))
            except BaseException:
                piece.close(failed)
                raise
        clock, log, token = lane.clock, lane.log, None
        frame = (place, lane, clock(), caller)
        try:
            lane.top = frame
            token = enter(frame)
            result = function(*args, **kwargs)
            if type(result) in lazy or len(log) > full:
                return finish(recorder, site, adopt(recorder, frame, token), result)
            log += pack(place.slot, frame[2], clock())
            lane.top = caller
            leave(token)
            return result
        except BaseException:
            adopt(recorder, frame, token).close(failed)
            raise

    return in_globals_of(function, wrapper)


def in_globals_of(function: Function, wrapper: Function) -> Function:
    """torch.jit.script reads a method's source through its wrapper, but takes the names from the wrapper's globals."""
    if type(function) is not FunctionType:
        return wrapper
    return FunctionType(wrapper.__code__, function.__globals__, closure=wrapper.__closure__)


def _adopt(recorder: Recorder, frame: Frame, token: Any) -> Piece:
    """The piece for a call that began on the hot path and cannot end there."""
    piece = TimedPiece(recorder, frame[3], frame[0], frame[1])
    piece.frame, piece.token = frame, token
    return piece


def _finish(recorder: Recorder, site: Site, piece: Piece, result: Any) -> Any:
    """End a plain call, unless it returned a generator or coroutine, in which the call goes on."""
    if type(result) not in _LAZY or not piece.recorded or not _is_fresh(result):
        piece.close(RETURNED, result)
        return result
    call = _Call(recorder, site, (), None)
    call.shapes = recorder.table.keys[piece.place.path][2]  # type: ignore[attr-defined]
    piece.close(PARTIAL, None, call)
    if type(result) is GeneratorType:
        return _drive(call, result)
    if type(result) is CoroutineType:
        return _await(call, result)
    return _async_generator_of(lambda args, kwargs: (call, result))()


def _is_fresh(lazy: Any) -> bool:
    if type(lazy) is GeneratorType:
        return inspect.getgeneratorstate(lazy) == inspect.GEN_CREATED and not inspect.isawaitable(lazy)
    return type(lazy) is not CoroutineType or inspect.getcoroutinestate(lazy) == inspect.CORO_CREATED


class _Call(Stream):
    """A call that pauses. It is billed only while it runs, under whoever resumes it."""

    __slots__ = ("arguments", "outer_sections", "piece", "recorder", "site")

    def __init__(self, recorder: Recorder, site: Site, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.recorder, self.site, self.arguments = recorder, site, (args, kwargs)
        self.piece = UNRECORDED
        self.outer_sections: tuple[Any, ...] = ()

    def resume(self, nests: bool, closing: bool = False) -> None:
        recorder = self.recorder
        (args, kwargs), self.arguments = self.arguments, ((), None)
        self.outer_sections = recorder.sections.get()
        if closing and not self.parts:
            return
        # The collector closes a dropped generator from wherever it happens to run.
        caller = self.caller if closing and recorder.frame.get() is recorder.idle else None
        self.piece = recorder.prepare(self.site, args, kwargs, nests, self, caller)
        self.piece.open()
        for section in self.sections:
            section.resume(False)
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


def _outcome_of(error: BaseException) -> int:
    return RETURNED if isinstance(error, GeneratorExit | StopIteration | StopAsyncIteration) else FAILED


def _drive(call: _Call, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    # Items pass through a list that is emptied again, so that none stays alive while the generator waits.
    step: Function = generator.send
    passing: list[Any] = [None]
    while True:
        try:
            call.resume(True, type(passing[0]) is GeneratorExit)
            passing.append(step(passing.pop()))
            call.pause(YIELDED, passing[0])
        except BaseException as error:
            call.pause(_outcome_of(error))
            if type(error) is StopIteration:
                return error.value
            raise
        try:
            passing.append((yield passing.pop()))
            step = generator.send
        except BaseException as error:
            passing.append(error)
            step = generator.throw


async def _await(call: _Call, coroutine: Any) -> Any:
    try:
        call.resume(False)
        result = await coroutine
        call.pause(RETURNED, result)
    except BaseException:
        call.pause(FAILED)
        raise
    return result


def _call_of(recorder: Recorder, site: Site, model: Any, args: Any, kwargs: Any) -> _Call:
    return _Call(recorder, site, args[model is not None :], kwargs)


def _is_inside(recorder: Recorder, site: Site) -> bool:
    frame = recorder.frame.get()
    place: Place = frame[0]
    return place.continues(site) and frame[1].is_open(frame)


def _coroutine(recorder: Recorder, site: Site, function: Function, model: Any) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if model is not None and args[0] is not model:
            return await function(*args, **kwargs)
        piece = recorder.prepare(site, args[model is not None :], kwargs, False)
        try:
            piece.open()
            return _finish(recorder, site, piece, await function(*args, **kwargs))
        except BaseException:
            piece.close(FAILED)
            raise

    return wrapper


def _generator(recorder: Recorder, site: Site, function: Function, model: Any) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        generator = function(*args, **kwargs)
        if (model is None or args[0] is model) and not _is_inside(recorder, site):
            generator = _drive(_call_of(recorder, site, model, args, kwargs), generator)
        del args, kwargs
        return (yield from generator)

    return wrapper


def _async_generator(recorder: Recorder, site: Site, function: Function, model: Any) -> Function:
    def begin(args: Any, kwargs: Any) -> tuple[_Call | None, Any]:
        ours = model is None or args[0] is model
        return _call_of(recorder, site, model, args, kwargs) if ours else None, function(*args, **kwargs)

    return _async_generator_of(begin)


def _async_generator_of(begin: Callable[[Any, Any], tuple[_Call | None, Any]]) -> Function:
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
                    call.resume(False, closing)
                passing.append(await passing.pop())
                if call:
                    call.pause(YIELDED, passing[0])
            except BaseException as error:
                if call:
                    call.pause(_outcome_of(error))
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


_MAKERS = {
    0: _plain,
    inspect.CO_COROUTINE: _coroutine,
    inspect.CO_GENERATOR: _generator,
    inspect.CO_ASYNC_GENERATOR: _async_generator,
}


class Section:
    """Gives any code a row: a context manager, and a decorator for functions of every kind."""

    def __init__(self, recorder: Recorder, site: Site) -> None:
        self._recorder, self._site = recorder, site
        self._open: list[_Call] = []

    def __call__(self, function: Function) -> Function:
        return wrap(self._recorder, self._site, function)

    def __enter__(self) -> None:
        call = _Call(self._recorder, self._site, (), None)
        call.resume(False)
        self._open.append(call)
        self._recorder.sections.set((*call.outer_sections, call))

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        sections = self._recorder.sections.get()
        call = next((call for call in reversed(sections) if call in self._open), self._open[-1])
        self._open.remove(call)
        self._recorder.sections.set(tuple(other for other in sections if other is not call))
        call.pause(RETURNED if error is None else _outcome_of(error))
