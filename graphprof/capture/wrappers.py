"""The wrappers that record calls. Each keeps its function's signature and kind."""

from __future__ import annotations

import functools
import inspect
import threading
from types import CodeType, FunctionType, MethodType
from typing import Any

from graphprof.capture.kinds import is_method
from graphprof.capture.lanes import FAILED, WINDOW_SIZE, Frame
from graphprof.capture.paths import Site
from graphprof.capture.pieces import RETURNED, Piece, TimedPiece
from graphprof.capture.recorder import APART, AWAITED, Recorder
from graphprof.capture.streams import LAZY, Call, Function, async_generator_of, drive, finish, outcome_of
from graphprof.capture.torchstate import compiling_test

_KIND_FLAGS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_USUAL_NAMES = {"input", "inputs", "x", "hidden_states", "features", "tokens"}  # None is a name in `layer`.


class Wrapping:
    """Makes one recorder's wrappers."""

    def __init__(self, recorder: Recorder) -> None:
        self._makers = {
            0: _plain_maker(recorder),
            inspect.CO_COROUTINE: functools.partial(_coroutine, recorder),
            inspect.CO_GENERATOR: functools.partial(_generator, recorder),
            inspect.CO_ASYNC_GENERATOR: functools.partial(_async_generator, recorder),
        }

    def wrap(self, site: Site, target: Function) -> Function:
        """A method stays a bound method, so that a copy of it is bound to the copy, and passes through."""
        model, function = (target.__self__, target.__func__) if type(target) is MethodType else (None, target)
        if type(function) is FunctionType:
            wrapper = self._makers[function.__code__.co_flags & _KIND_FLAGS](site, function, model)
        else:
            wrapper = self._makers[inspect.CO_COROUTINE * inspect.iscoroutinefunction(function)](site, function, model)
        wrapper = disguise(wrapper, function)
        return wrapper if model is None else MethodType(wrapper, model)


def disguise(wrapper: Any, function: Any) -> Any:
    """As `functools.wraps`, in a third of the time.

    A wrapper that reads no global also gets the function's: torch.jit.script takes a method's source from
    the wrapped function, but the names in it from the wrapper.
    """
    if type(function) is not FunctionType or wrapper.__code__.co_flags & _KIND_FLAGS:
        # What else the callable offers, such as `cache_info`, stays within reach.
        extras = [name for name, member in vars(type(function)).items() if name[0] != "_" and is_method(member)]
        return functools.update_wrapper(wrapper, function, (*functools.WRAPPER_ASSIGNMENTS, *extras))
    twin = FunctionType(wrapper.__code__, function.__globals__, function.__name__, None, wrapper.__closure__)
    twin.__dict__ = {**function.__dict__, "__wrapped__": function}
    twin.__qualname__, twin.__doc__ = function.__qualname__, function.__doc__
    twin.__annotations__ = function.__annotations__
    return twin


class _SlowPath:
    """What the plain wrapper needs only now and then, behind one closure variable."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.prepare, self.finish, self.outcome_of = recorder.prepare, functools.partial(finish, recorder), outcome_of

    def adopt(self, anchor: Frame, frame: Frame, token: Any) -> Piece:
        """The piece for a call that began on the hot path and cannot end there."""
        piece = TimedPiece(self.recorder, anchor, frame[3], frame[0], frame[1])
        piece.frame, piece.token = frame, token
        return piece


def _plain_maker(recorder: Recorder) -> Any:
    # All wrappers share these cells, so a call touches little memory that the last one did not.
    current, variable, slow = recorder.frame.get, recorder.frame, _SlowPath(recorder)
    compiling, thread_id, lazy, full = compiling_test(), threading.get_ident, LAZY, WINDOW_SIZE

    def make_general(site: Site, function: Function, model: Any) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # The hot path: every operation here is paid on each call. See `disguise` before using a global.
            if compiling() or (model is not None and args[0] is not model):
                return function(*args, **kwargs)
            anchor = current()
            lane = anchor[1]
            if (
                lane.anchor is not anchor
                or lane.thread != thread_id()
                or (place := (caller := lane.top)[0].routes.get(site)) is None
            ):
                piece = slow.prepare(site, args[model is not None :], kwargs)
                try:
                    piece.open()
                    return slow.finish(site, piece, function(*args, **kwargs))
                except BaseException as error:
                    piece.close(slow.outcome_of(error))
                    raise
            clock, token = lane.clock, None
            frame = (place, lane, start := clock(), caller)
            try:
                lane.top = frame
                if place.announces:
                    lane.anchor = frame
                    token = variable.set(frame)
                result = function(*args, **kwargs) if kwargs else function(*args)
                log = lane.log
                if type(result) in lazy or len(log) > full:
                    return slow.finish(site, slow.adopt(anchor, frame, token), result)
                log += (place.slot, start, clock())
                lane.top = caller
                if token is not None:
                    lane.anchor = anchor
                    variable.reset(token)
                return result
            except BaseException as error:
                slow.adopt(anchor, frame, token).close(slow.outcome_of(error))
                raise

        return wrapper

    def make(site: Site, function: Function, model: Any) -> Function:
        name = _only_parameter(function) if site.is_layer and model is not None else None
        if name is None:
            return make_general(site, function, model)

        def layer(self: Any, argument: Any) -> Any:
            # The same hot path for `forward(self, x)`, which most calls are, at four fifths of the cost.
            if compiling():
                return function(self, argument)
            lane = (anchor := current())[1]
            if (
                lane.anchor is not anchor
                or lane.thread != thread_id()
                or self is not model
                or (place := (caller := lane.top)[0].shortcuts.get(site)) is None
                or len(log := lane.log) > full
            ):
                return make_general(site, function, model)(self, argument)
            try:
                lane.top = (place, lane, start := (clock := lane.clock)(), caller)
                result = function(self, argument)
                log += (place.slot, start, clock())
                lane.top = caller
                return result
            except BaseException as error:
                if lane.top is not caller:
                    slow.adopt(anchor, lane.top, None).close(slow.outcome_of(error))
                raise

        layer.__code__ = _renamed(layer.__code__, name)
        return layer

    return make


def _only_parameter(function: Any) -> str | None:
    """The name of the parameter after `self`, if that is the whole signature."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_argcount != 2 or code.co_kwonlyargcount or code.co_flags & _VARIADIC:
        return None
    return None if function.__defaults__ or code.co_varnames[1] not in _USUAL_NAMES else code.co_varnames[1]


@functools.cache
def _renamed(code: CodeType, name: str) -> CodeType:
    """So that the argument can still be passed by keyword."""
    return code.replace(co_varnames=("self", name, *code.co_varnames[2:]))


def _coroutine(recorder: Recorder, site: Site, function: Function, model: Any) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if model is not None and args[0] is not model:
            return await function(*args, **kwargs)
        piece = recorder.prepare(site, args[model is not None :], kwargs, AWAITED)
        try:
            piece.open()
            return finish(recorder, site, piece, await function(*args, **kwargs))
        except BaseException:
            piece.close(FAILED)
            raise

    return wrapper


def _generator(recorder: Recorder, site: Site, function: Function, model: Any) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        generator = function(*args, **kwargs) if kwargs else function(*args)
        if (model is None or args[0] is model) and not recorder.is_inside(site):
            generator = drive(Call(recorder, site, args[model is not None :], kwargs), generator)
        del args, kwargs
        return (yield from generator)

    return wrapper


def _async_generator(recorder: Recorder, site: Site, function: Function, model: Any) -> Function:
    def begin(args: Any, kwargs: Any) -> tuple[Call | None, Any]:
        ours = model is None or args[0] is model
        call = Call(recorder, site, args[model is not None :], kwargs) if ours else None
        return call, function(*args, **kwargs)

    return async_generator_of(begin)


class Section:
    """Gives any code a row: a context manager, and a decorator for functions of every kind."""

    def __init__(self, recorder: Recorder, site: Site) -> None:
        self._recorder, self._site = recorder, site
        self._open: list[Call] = []

    def __call__(self, function: Function) -> Function:
        return Wrapping(self._recorder).wrap(self._site, function)

    def __enter__(self) -> None:
        call = Call(self._recorder, self._site, (), None)
        call.resume(APART)
        self._open.append(call)
        self._recorder.sections.set((*call.outer_sections, call))

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        sections = self._recorder.sections.get()
        call = next((call for call in reversed(sections) if call in self._open), self._open[-1])
        self._open.remove(call)
        self._recorder.sections.set(tuple(other for other in sections if other is not call))
        call.pause(RETURNED if error is None else outcome_of(error))
