"""What a function can reach by name, so that the models among it are found."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType

from graphprof.tracing.objects import class_attribute


def captured(function: FunctionType, cls: type = object) -> dict[str, object]:
    """Its globals, defaults and closure, and those of its module's functions and the methods of `cls` that it names."""
    names: dict[str, object] = {}
    functions = [function := _undecorated(function)]
    for reached in functions:
        own = dict(_named_by(reached))
        names.update({name: value for name, value in own.items() if name not in names})
        methods = [class_attribute(cls, name) for name in _mentioned(reached.__code__)]
        for other in [_undecorated(value) for value in (*own.values(), *methods) if type(value) is FunctionType]:
            if other.__globals__ is function.__globals__ and other not in functions:
                functions.append(other)
    return names


def _undecorated(function: FunctionType) -> FunctionType:
    return inspect.unwrap(function, stop=lambda outer: type(outer.__wrapped__) is not FunctionType)  # type: ignore[attr-defined]


def _mentioned(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _mentioned(constant)


def globals_named_by(function: FunctionType) -> dict[str, object]:
    return {name: function.__globals__[name] for name in _mentioned(function.__code__) if name in function.__globals__}


def _named_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    code, defaults = function.__code__, function.__defaults__ or ()
    yield from globals_named_by(function).items()
    yield from zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            yield name, cell.cell_contents
