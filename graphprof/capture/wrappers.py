"""The wrappers that record calls. Each keeps its function's signature and kind."""

from __future__ import annotations

import builtins
import functools
import inspect
import threading
from types import CodeType, FunctionType, MethodType
from typing import Any

from graphprof.capture.kinds import KIND_FLAGS, is_method
from graphprof.capture.lanes import FAILED, WINDOW_SIZE, Frame
from graphprof.capture.paths import Site
from graphprof.capture.pieces import RETURNED, Piece, TimedPiece
from graphprof.capture.recorder import APART, AWAITED, Recorder
from graphprof.capture.streams import LAZY, Call, Function, async_generator_of, drive, finish, outcome_of
from graphprof.capture.torchstate import compiling_test

_UNUSUAL = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | KIND_FLAGS


class Wrapping:
    """Makes one recorder's wrappers."""

    def __init__(self, recorder: Recorder) -> None:
        plain, self._make_layer = _hot_paths(recorder)
        self._layers: dict[Function, Function | None] = {}  # All instances of a class share one.
        self._sites, self._serial = recorder.table.layers, recorder.serial
        self._makers = {
            0: plain,
            inspect.CO_COROUTINE: functools.partial(_coroutine, recorder),
            inspect.CO_GENERATOR: functools.partial(_generator, recorder),
            inspect.CO_ASYNC_GENERATOR: functools.partial(_async_generator, recorder),
        }

    def wrap_layer(self, site: Site, model: Any, target: Function) -> Function:
        """For a model's own `forward`, which has a shorter path if it takes one argument."""
        if (
            type(target) is MethodType
            and target.__self__ is model
            and type(function := target.__func__) is FunctionType
        ):
            if function not in self._layers:
                self._layers[function] = self._make_layer(function)
            if (layer := self._layers[function]) and type(model).__hash__ is object.__hash__:
                self._sites[model], site.layer = site, model
                return MethodType(layer, model)
        return self.wrap(site, target)

    def wrap(self, site: Site, target: Function) -> Function:
        """A method stays a bound method, so that a copy of it is bound to the copy, and passes through."""
        model, function = (target.__self__, target.__func__) if type(target) is MethodType else (None, target)
        if type(function) is FunctionType:
            wrapper = self._makers[function.__code__.co_flags & KIND_FLAGS](site, function, model)
        else:
            wrapper = self._makers[inspect.CO_COROUTINE * inspect.iscoroutinefunction(function)](site, function, model)
        wrapper = _marked(disguise(wrapper, function), self._serial)
        return wrapper if model is None else MethodType(wrapper, model)


def _marked(wrapper: Any, serial: int) -> Any:
    """For `standins.unwrapped`."""
    wrapper._recorded_by = serial, wrapper.__wrapped__
    return wrapper


def disguise(wrapper: Any, function: Any) -> Any:
    """As `functools.wraps`, in a third of the time.

    A wrapper that reads no global also gets the function's: torch.jit.script takes a method's source from
    the wrapped function, but the names in it from the wrapper.
    """
    if type(function) is not FunctionType or wrapper.__code__.co_flags & KIND_FLAGS:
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
        self.recorder, self.layers = recorder, recorder.table.layers
        self.finish, self.outcome_of = functools.partial(finish, recorder), outcome_of

    def call(self, site: Site, function: Function, args: Any, kwargs: Any, given: Any) -> Any:
        """`given` is `args` without the model."""
        piece = self.recorder.prepare(site, given, kwargs)
        try:
            piece.open()
            result = function(*args, **kwargs) if kwargs else function(*args)
            if type(result) in LAZY:
                return self.finish(site, piece, result)
            piece.close(RETURNED, result)
            return result
        except BaseException as error:
            piece.close(outcome_of(error))
            raise

    def call_layer(self, function: Function, model: Any, argument: Any) -> Any:
        if (site := self.layers.get(model)) is None:  # A copy of the model.
            return function(model, argument)
        return self.call(site, function, (model, argument), None, (argument,))

    def adopt(self, anchor: Frame, frame: Frame, token: Any) -> Piece:
        """The piece for a call that began on the hot path and cannot end there."""
        piece = TimedPiece(self.recorder, anchor, frame[3], frame[0], frame[1])
        piece.frame, piece.token = frame, token
        return piece


def _hot_paths(recorder: Recorder) -> tuple[Any, Any]:
    # All wrappers share these cells, so a call touches little memory that the last one did not.
    current, variable, slow = recorder.frame.get, recorder.frame, _SlowPath(recorder)
    compiling, thread_id, lazy, full = compiling_test(), threading.get_ident, LAZY, WINDOW_SIZE
    # The wrappers run with the model's globals, where even `type` may mean something else: see `disguise`.
    len, type, BaseException = builtins.len, builtins.type, builtins.BaseException

    def make_general(site: Site, function: Function, model: Any) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # The hot path: every operation here is paid on each call.
            if compiling() or (model is not None and args[0] is not model):
                return function(*args, **kwargs)
            anchor = current()
            lane = anchor[1]
            if (
                lane.anchor is not anchor
                or lane.thread != thread_id()
                or (place := (caller := lane.top)[0].routes.get(site)) is None
            ):
                return slow.call(site, function, args, kwargs, args[model is not None :])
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

    def make_layer(function: FunctionType) -> Function | None:
        def layer(self: Any, argument: Any) -> Any:
            # The same hot path for `forward(self, x)`, which most calls are, at four fifths of the cost.
            if compiling():
                return function(self, argument)
            lane = (anchor := current())[1]
            if (
                lane.anchor is not anchor
                or lane.thread != thread_id()
                or (place := (caller := lane.top)[0].shortcuts.get(self)) is None
                or len(log := lane.log) > full
            ):
                return slow.call_layer(function, self, argument)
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

        code, own = function.__code__, layer.__code__
        if code.co_argcount != 2 or code.co_kwonlyargcount or code.co_flags & _UNUSUAL or function.__defaults__:
            return None
        if (name := code.co_varnames[1]) in (*own.co_varnames[2:], *own.co_freevars):
            return None
        layer.__code__ = _renamed(own, name)
        return _marked(disguise(layer, function), recorder.serial)

    return make_general, make_layer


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
