"""One wrapper for each kind of function. Each keeps its function's signature and kind.

A bound method is wrapped as its function, with a weak reference to its `owner`. A copy of the method then has
another `self`, and only passes calls on.
"""

from __future__ import annotations

import inspect
from threading import get_ident
from types import FunctionType
from typing import Any

from graphprof.patching.compilers import never_compile
from graphprof.patching.disguise import disguise
from graphprof.patching.streams import LAZY, Stream, async_generator_of, continued, drive, failure
from graphprof.tracing.devices import DEVICE_CLOCKS
from graphprof.tracing.log import FLUSH_INSIDE_RUN
from graphprof.tracing.objects import Function, Ref
from graphprof.tracing.paths import Site
from graphprof.tracing.span import ASYNC, OPEN, Span
from graphprof.tracing.torchstate import compiling_test
from graphprof.tracing.tracer import Tracer, next_id


def wrap(tracer: Tracer, site: Site, function: Function, owner: Ref | None = None) -> Function:
    if type(function) is FunctionType:
        kind = function.__code__.co_flags & _KIND_FLAGS
    else:
        kind = inspect.CO_COROUTINE if inspect.iscoroutinefunction(function) else 0
    return disguise(_WRAPPERS[kind](tracer, site, function, owner), function, tracer.id)


def keep_from_compiler() -> None:
    """Where compiled code falls back to Python, a wrapper runs as usual, and the function inside it is compiled."""
    for code in _plain.__code__.co_consts:
        if inspect.iscode(code):
            never_compile(code, nor_its_callees=False)
    for function in (Tracer.start, Tracer.after_end, Tracer.finish, continued, failure, *DEVICE_CLOCKS):
        never_compile(function.__code__, nor_its_callees=True)


def _plain(tracer: Tracer, site: Site, function: Function, owner: Ref | None) -> Function:
    compiling, current, log, host = compiling_test(), tracer.current, tracer.log.spans, tracer.host

    def wrapper(*args: object, **kwargs: object) -> object:
        # Every layer's call pays for each line here, so what the tracer has decided before is not asked again.
        if compiling() or (owner is not None and args[0] is not owner()):
            return function(*args, **kwargs)
        parent = current.get()
        route, clock = parent.route.children.get(site), tracer.clock
        if route is not None and parent.end == OPEN and parent.track.thread == get_ident():
            span = Span(route, next_id(), parent, parent.run, parent.track, clock())
        elif started := tracer.start(site, args[owner is not None :], kwargs):
            span, clock = started, tracer.clock
        else:
            return function(*args, **kwargs)
        token = None
        try:
            log.append(span)
            token = current.set(span)
            result = function(*args, **kwargs) if kwargs else function(*args)
            if type(result) in LAZY:
                result = continued(tracer, site, span, result)
            span.end = clock() if clock is host else clock(result)  # type: ignore[call-arg]
            current.reset(token)
            if span.flags or len(log) > FLUSH_INSIDE_RUN:
                tracer.after_end(span, result)
            return result
        except BaseException as error:
            tracer.finish(span, token, failure(error))
            raise

    return wrapper


def _coroutine(tracer: Tracer, site: Site, function: Function, owner: Ref | None) -> Function:
    async def wrapper(*args: object, **kwargs: object) -> object:
        is_ours = owner is None or args[0] is owner()
        if not is_ours or (span := tracer.start(site, args[owner is not None :], kwargs, ASYNC)) is None:
            return await function(*args, **kwargs)
        token = None
        try:
            token = tracer.enter(span)
            result = function(*args, **kwargs)
            del args, kwargs  # What each waiting request holds brings the collector's next full run nearer.
            result = await result
            if type(result) in LAZY:
                result = continued(tracer, site, span, result)
            tracer.finish(span, token, 0, result)
            return result
        except BaseException as error:
            tracer.finish(span, token, failure(error))
            raise

    return wrapper


def _generator(tracer: Tracer, site: Site, function: Function, owner: Ref | None) -> Function:
    compiling = compiling_test()

    def wrapper(*args: object, **kwargs: object) -> object:
        generator = function(*args, **kwargs)
        if not compiling() and (owner is None or args[0] is owner()):
            generator = drive(Stream(tracer, site, args[owner is not None :], kwargs), generator)
        del args, kwargs
        return (yield from generator)

    return wrapper


def _async_generator(tracer: Tracer, site: Site, function: Function, owner: Ref | None) -> Function:
    def begin(*args: Any, **kwargs: Any) -> tuple[Stream | None, Any]:
        is_ours = owner is None or args[0] is owner()
        return Stream(tracer, site, args[owner is not None :], kwargs) if is_ours else None, function(*args, **kwargs)

    return async_generator_of(begin)


_WRAPPERS = {
    0: _plain,
    inspect.CO_COROUTINE: _coroutine,
    inspect.CO_GENERATOR: _generator,
    inspect.CO_ASYNC_GENERATOR: _async_generator,
}
_KIND_FLAGS = sum(_WRAPPERS)
