"""Making a wrapper pass for its function, and seeing through that again."""

from __future__ import annotations

import functools
from types import FunctionType

from graphprof.tracing.objects import Function, is_method, state_of


def disguise(wrapper: Function, function: Function, tracer_id: int = 0) -> Function:
    """As `functools.wraps`, and with a mark that tells whose wrapper it is."""
    assigned = functools.WRAPPER_ASSIGNMENTS
    if type(function) is not FunctionType:  # What else it offers, such as `cache_info`, stays within reach.
        extras = [name for name, member in vars(type(function)).items() if name[0] != "_" and is_method(member)]
        assigned = (*assigned, *extras)  # type: ignore[assignment]
    functools.update_wrapper(wrapper, function, assigned)
    if type(function) is FunctionType:  # A decorator may know its method by this, as `ray.serve.batch` does.
        vars(wrapper)["__wrapped__"] = vars(function).get("__wrapped__", function)
    vars(wrapper)["_recorded_by"] = tracer_id, function, id(wrapper)
    return wrapper


def unwrapped(function: object) -> tuple[object, list[int]]:
    """The function under graphprof's wrappers, and the ids of their tracers."""
    tracer_ids = []
    # `functools.wraps` copies the mark to other people's wrappers, where it names the wrong function.
    while (mark := state_of(function).get("_recorded_by")) and mark[2] == id(function):
        tracer_id, function, _ = mark
        tracer_ids.append(tracer_id)
    return function, tracer_ids
