"""The wrappers that record calls. Each keeps its function's signature and kind."""

from __future__ import annotations

import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

from graphprof.capture.disguise import KIND_FLAGS, disguise, marked, unwrapped
from graphprof.capture.hotpath import hot_paths
from graphprof.capture.lanes import FAILED
from graphprof.capture.paths import Site
from graphprof.capture.pieces import RETURNED
from graphprof.capture.recorder import APART, AWAITED, Recorder
from graphprof.capture.streams import Call, Function, async_generator_of, drive, finish, outcome_of


class Wrapping:
    """Makes one recorder's wrappers."""

    def __init__(self, recorder: Recorder) -> None:
        plain, self._make_layer = hot_paths(recorder)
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
                # A copy may have brought a shared wrapper along, which must go on passing it through.
                self._layers[function] = None if self._serial in unwrapped(target)[1] else self._make_layer(function)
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
        wrapper = marked(disguise(wrapper, function), self._serial)
        return wrapper if model is None else MethodType(wrapper, model)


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
