"""A plain function as a model: an object that holds all that the function can reach by name."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

from graphprof.discovery.captured import captured

FUNCTION_CALL = "<call>"


def holder_of(function: Any, arguments: tuple[Sequence[object], Mapping[str, object]] = ((), {})) -> Any:
    """The function itself is its attribute `FUNCTION_CALL`."""
    holder = type("function", (), {})()
    vars(holder).update({**_captured(function), **by_name(function, arguments), FUNCTION_CALL: function})
    return holder


def name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", "function")


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """From Python 3.14 annotations are evaluated when asked for, and may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _captured(function: Any) -> dict[str, object]:
    """What a function can reach by name, so that the models among it are found."""
    if isinstance(function, functools.partial):
        return {**_captured(function.func), **by_name(function.func, (function.args, function.keywords))}
    if isinstance(function, MethodType):
        return {"self": function.__self__}
    function = inspect.unwrap(function)
    return captured(function) if isinstance(function, FunctionType) else {type(function).__name__: function}


def by_name(function: Any, arguments: tuple[Sequence[object], Mapping[str, object]]) -> dict[str, object]:
    try:
        return dict(signature_of(function).bind_partial(*arguments[0], **arguments[1]).arguments)
    except (TypeError, ValueError):
        return {}
