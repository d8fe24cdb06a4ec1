"""What a one-call door runs: a model or a function, by one of its methods, to the end of its result."""

from __future__ import annotations

import asyncio
import functools
import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from graphprof.discovery.kinds import Kind
from graphprof.discovery.roots import are_roots, no_entry
from graphprof.oneshot.inputs import Arguments


class Subject(NamedTuple):
    model: object
    calls: list[tuple[Any, str]]  # Each root, and the method to call on it.
    name: str | None = None
    methods: tuple[str, ...] = ()


def _signature(function: Callable[..., object]) -> inspect.Signature:
    """From Python 3.14 annotations are evaluated when asked for, and may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _captured(function: Any) -> dict[str, object]:
    """What a function can reach by name, so that the models among it are found."""
    if isinstance(function, functools.partial):
        return {**_captured(function.func), **_by_name(function.func, (function.args, function.keywords))}
    if isinstance(function, MethodType):
        return {"self": function.__self__}
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return {type(function).__name__: function}
    names: dict[str, object] = {}
    functions = [function]
    for reached in functions:  # Those of its own module that it calls reach things too.
        for name, value in _named_by(reached).items():
            names.setdefault(name, value)
            if type(value) is FunctionType and value.__globals__ is function.__globals__ and value not in functions:
                functions.append(value)
    return names


def _named_by(function: FunctionType) -> dict[str, object]:
    codes, names = [function.__code__], dict[str, object]()
    for code in codes:
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
        names.update({name: function.__globals__[name] for name in code.co_names if name in function.__globals__})
    names.update({name: parameter.default for name, parameter in _signature(function).parameters.items()})
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            names[name] = cell.cell_contents
    return names


def _by_name(function: Any, arguments: Arguments) -> dict[str, object]:
    try:
        return dict(_signature(function).bind_partial(*arguments[0], **arguments[1]).arguments)
    except (TypeError, ValueError):
        return {}


def subject_of(model: Any, method: str | None, arguments: Arguments) -> Subject:
    is_bound = isinstance(model, MethodType) and not isinstance(model.__self__, type)
    if is_bound and method is None and getattr(model.__self__, model.__name__, None) == model:
        model, method = model.__self__, model.__name__
    kind = Kind(type(model))
    plain = isinstance(model, FunctionType | BuiltinFunctionType | MethodType | functools.partial)
    if plain or (callable(model) and not kind.may_be_model and not isinstance(model, type)):
        if method is not None:
            raise ValueError(f"a function has no method {method!r}: leave `method` out")
        holder = type("function", (), {})()
        vars(holder).update({**_captured(model), **_by_name(model, arguments), "<call>": model})
        name = getattr(getattr(model, "func", model), "__name__", "function")
        return Subject(holder, [(holder, "<call>")], name, ("<call>",))
    roots = list(model.values()) if are_roots(model) else [model]
    return Subject(model, [(root, method or _main_method(root)) for root in roots], None, (method,) if method else ())


def _main_method(model: object) -> str:
    kind = Kind(type(model))
    entries = kind.entries_of(model)
    if not entries and not isinstance(model, type):
        raise no_entry("the model", model, "method=...")
    return kind.adapter.main or ("__call__" if not entries or (kind.is_module and "forward" in entries) else entries[0])


def _target(model: object, method: str) -> Any:
    return getattr(model, "forward" if method == "__call__" and hasattr(model, "forward") else method, None)


def modules_in(subject: Subject, arguments: Arguments) -> dict[str, object]:
    """Modules given as arguments, which run as the model's own do."""
    if not any(isinstance(value, torch.nn.Module) for value in (*arguments[0], *arguments[1].values())):
        return {}
    named = _by_name(_target(*subject.calls[0]), arguments)
    return {
        name: value for name, value in named.items() if isinstance(value, torch.nn.Module) and Kind(type(value)).entries
    }


def lengths_in(model: object, method: str, arguments: Arguments) -> list[object]:
    """The arguments named like sequence lengths. torch packs sequences only with those on the CPU."""
    if len(arguments[0]) + len(arguments[1]) < 2:
        return []
    return [
        value for name, value in _by_name(_target(model, method), arguments).items() if re.search("len(gth)?s?$", name)
    ]


def needs_arguments(model: object, method: str) -> bool:
    try:
        parameters = _signature(_target(model, method)).parameters.values()
    except (TypeError, ValueError):
        return True
    required = any(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    return required or (isinstance(model, torch.nn.Module) and bool(parameters))


class Runner:
    """Calls a method and consumes what it returns. Async work shares one event loop across runs."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def __call__(self, target: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        result = target(*args, **kwargs)
        if inspect.isgenerator(result):
            deque(result, maxlen=0)
        elif inspect.isawaitable(result) or inspect.isasyncgen(result):
            self._complete(_consume(result, torch.is_grad_enabled()))

    def _complete(self, work: Any) -> None:
        loop = self._loop = self._loop or asyncio.new_event_loop()
        if asyncio._get_running_loop() is None:
            loop.run_until_complete(work)
        else:  # A notebook's loop is running on this thread.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(loop.run_until_complete, work).result()

    def close(self) -> None:
        if self._loop is not None:
            self._complete(_wind_down())
            self._loop.close()


async def _consume(result: object, grad: bool) -> None:
    with torch.set_grad_enabled(grad):
        while inspect.isawaitable(result):
            result = await result
        if inspect.isasyncgen(result):
            async for _ in result:
                pass
        elif inspect.isgenerator(result):
            deque(result, maxlen=0)


async def _wind_down() -> None:
    await asyncio.sleep(0)  # Lets the loop begin closing the generators that were dropped.
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()
