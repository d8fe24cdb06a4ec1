"""Making a wrapper pass for its function, and seeing through that again."""

from __future__ import annotations

import functools
import inspect
from types import FunctionType
from typing import Any

from graphprof.capture.kinds import is_method, state_of

KIND_FLAGS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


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


def marked(wrapper: Any, recorder_serial: int) -> Any:
    wrapper._recorded_by = recorder_serial, wrapper.__wrapped__
    return wrapper


def unwrapped(method: Any) -> tuple[Any, list[int]]:
    """The function under graphprof's wrappers, and the serials of their recorders."""
    function, serials = getattr(method, "__func__", None), []
    # `functools.wraps` copies the mark to other people's wrappers, where it names the wrong function.
    while (mark := state_of(function).get("_recorded_by")) and mark[1] is function.__wrapped__:  # type: ignore[union-attr]
        serials.append(mark[0])
        function = mark[1]
    return function, serials
