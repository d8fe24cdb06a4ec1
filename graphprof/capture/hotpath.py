"""The wrappers of plain functions. Their cost is the profiler's overhead, so a usual call ends here."""

from __future__ import annotations

import builtins
import functools
import inspect
import threading
from types import CodeType, FunctionType
from typing import Any

from graphprof.capture.disguise import KIND_FLAGS, disguise, marked
from graphprof.capture.lanes import WINDOW_SIZE, Frame
from graphprof.capture.paths import Site
from graphprof.capture.pieces import Piece, TimedPiece
from graphprof.capture.recorder import Recorder
from graphprof.capture.streams import LAZY, Function, finish, outcome_of
from graphprof.capture.torchstate import compiling_test

_UNUSUAL = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | KIND_FLAGS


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
            return self.finish(site, piece, function(*args, **kwargs) if kwargs else function(*args))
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


def hot_paths(recorder: Recorder) -> tuple[Any, Any]:
    """What makes a wrapper for one method, and what makes one for all layers of a class, if it can."""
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
                lane.anchor is anchor
                and lane.thread == thread_id()
                and (place := (caller := lane.top)[0].shortcuts.get(self)) is not None
            ):
                for _ in lane.room:
                    try:
                        lane.top = (place, lane, start := (clock := lane.clock)(), caller)
                        result = function(self, argument)
                        lane.log += (place.slot, start, clock())
                        lane.top = caller
                        return result
                    except BaseException as error:
                        if lane.top is not caller:
                            slow.adopt(anchor, lane.top, None).close(slow.outcome_of(error))
                        raise
            return slow.call_layer(function, self, argument)

        code, own = function.__code__, layer.__code__
        if code.co_argcount != 2 or code.co_kwonlyargcount or code.co_flags & _UNUSUAL or function.__defaults__:
            return None
        if (name := code.co_varnames[1]) in (*own.co_varnames[2:], *own.co_freevars):
            return None
        layer.__code__ = _renamed(own, name)
        return marked(disguise(layer, function), recorder.serial)

    return make_general, make_layer


@functools.cache
def _renamed(code: CodeType, name: str) -> CodeType:
    """So that the argument can still be passed by keyword."""
    return code.replace(co_varnames=("self", name, *code.co_varnames[2:]))
