"""What a one-call door runs: a model or a function, and by which of its methods."""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections.abc import Callable
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, cast

import torch

from graphprof.discovery.adapters import adapter_for, package_of
from graphprof.discovery.functions import FUNCTION_CALL, by_name, holder_of, name_of, signature_of
from graphprof.discovery.kinds import Kind
from graphprof.discovery.roots import are_roots, no_entry
from graphprof.oneshot.inputs import Arguments
from graphprof.tracing.objects import is_mutable_class

# The methods that take a whole request come before those that are usually one step of it.
_CUSTOMARY = ("__call__", "predict", "invoke", "generate", "infer", "rerank", "embed", "encode", "transform", "forward")


class Subject(NamedTuple):
    model: object
    calls: list[tuple[Any, str]]  # Each root, and the method to call on it.
    name: str | None = None
    methods: tuple[str, ...] = ()


def subject_of(model: Any, method: str | None, arguments: Arguments) -> Subject:
    is_bound = isinstance(model, MethodType) and not isinstance(model.__self__, type)
    if is_bound and method is None and getattr(model.__self__, model.__name__, None) == model:
        model, method = model.__self__, model.__name__
    _refuse_clients(model, method)
    kind = Kind(type(model))
    plain = isinstance(model, FunctionType | BuiltinFunctionType | MethodType | functools.partial)
    takes_patch = kind.may_be_model and is_mutable_class(type(model))  # A Cython type does not.
    if plain or (callable(model) and not takes_patch and not isinstance(model, type)):
        if method is not None:
            raise ValueError(f"a function has no method {method!r}: leave `method` out")
        holder = holder_of(model, arguments)
        return Subject(holder, [(holder, FUNCTION_CALL)], name_of(model), (FUNCTION_CALL,))
    roots = list(model.values()) if are_roots(model) else [model]
    calls = [(root, method or _main_method(root, arguments)) for root in roots]
    return Subject(model, calls, None, (method,) if method else ())


def _refuse_clients(model: object, method: str | None) -> None:
    classes = {(package_of(cls), cls.__name__) for cls in type(model).__mro__}
    if ("ray", "DeploymentHandle") in classes:
        raise TypeError(
            "a Ray Serve application runs in its replicas, so it cannot be run here: "
            "send it requests inside `with graphprof.Profiler(handle) as profiler:`"
        )
    if ("openai", "BaseClient") in classes and method is None:
        raise TypeError(
            "an OpenAI client does not say which request to make: "
            "pass a function that makes one, such as `lambda: client.chat.completions.create(...)`"
        )


def _main_method(model: object, arguments: Arguments) -> str:
    """The entry that users call: the first by custom of those that can take these arguments."""
    kind = Kind(type(model))
    entries = kind.entries_of(model)
    if not entries and not isinstance(model, type):
        raise no_entry("the model", model, "method=...")
    if kind.adapter.default_method or not entries:
        return kind.adapter.default_method or "__call__"
    if kind.is_module:
        entries = list(dict.fromkeys("__call__" if entry == "forward" else entry for entry in entries))
    if len(entries) == 1:
        return entries[0]
    entries.sort(key=lambda entry: _CUSTOMARY.index(entry) if entry in _CUSTOMARY else len(_CUSTOMARY))
    fitting = [entry for entry in entries if _accepts(_target(model, entry), arguments)] or entries
    if kind.is_module and fitting[0] == "__call__" and _is_text(arguments):
        # Text goes to the method that prepares it for `forward`, unless `forward` does that itself.
        forward = _target(model, "__call__")
        outer = [entry for entry in fitting[1:] if entry not in _names_in(forward)]
        fitting = [entry for entry in outer if _calls_its_module(_target(model, entry))] + fitting
    return fitting[0]


def _code_of(method: Any) -> CodeType | None:
    return getattr(inspect.unwrap(method), "__code__", None) if method else None


def _names_in(method: Any) -> tuple[str, ...]:
    return code.co_names if (code := _code_of(method)) else ()


def _calls_its_module(method: Any) -> bool:
    """Whether it names `forward`, or uses `self` for more than its attributes, as in `self(x)`."""
    if (code := _code_of(method)) is None or not code.co_argcount:
        return False
    steps = pairwise(dis.get_instructions(code))
    uses = (after for load, after in steps if load.opname.startswith("LOAD_") and load.argval == code.co_varnames[0])
    return "forward" in code.co_names or any(not use.opname.endswith(("_ATTR", "_METHOD")) for use in uses)


def _is_text(arguments: Arguments) -> bool:
    first = next(iter(arguments[0]), None)
    return isinstance(first[0] if type(first) is list and first else first, str)


def _accepts(method: Any, arguments: Arguments) -> bool:
    """With no arguments given they will be made up, and any method that is implemented may do."""
    if method is None or _names_in(method)[:1] == ("NotImplementedError",):
        return False
    try:
        signature = signature_of(method)
    except (TypeError, ValueError):
        return True
    try:
        (signature.bind if any(arguments) else signature.bind_partial)(*arguments[0], **arguments[1])
    except TypeError:
        return False
    return True


def method_name(root: object, method: str, entered: str | None) -> str:
    """As a report shows it. Calling a torch module is known as its `forward`, and a function has no method.

    entered: the first of its methods that was seen to run, which an adapter may have chosen by the input.
    """
    if entered and _default_call(root, method):
        return entered
    if method == "__call__" and isinstance(root, torch.nn.Module) and "forward" in Kind(type(root)).entries:
        return "forward"
    return "" if method == FUNCTION_CALL else method


def _default_call(model: object, method: str) -> Callable[..., object] | None:
    adapter = adapter_for(type(model))
    return adapter.default_call if adapter and method == adapter.default_method else None


def callable_of(model: Any, method: str) -> Callable[..., object]:
    """What a run calls. Ask for each run, since wrappers come and go."""
    if call := _default_call(model, method):
        return functools.partial(call, model)
    return cast(Callable[..., object], model if method == "__call__" else getattr(model, method))


def _target(model: object, method: str) -> Any:
    return getattr(model, "forward" if method == "__call__" and hasattr(model, "forward") else method, None)


def modules_in(subject: Subject, arguments: Arguments) -> dict[str, object]:
    """Modules given as arguments, which run as the model's own do."""
    if not any(isinstance(value, torch.nn.Module) for value in (*arguments[0], *arguments[1].values())):
        return {}
    named = by_name(_target(*subject.calls[0]), arguments)
    return {
        name: value for name, value in named.items() if isinstance(value, torch.nn.Module) and Kind(type(value)).entries
    }


def lengths_in(model: object, method: str, arguments: Arguments) -> list[object]:
    """The arguments named like sequence lengths. torch packs sequences only with those on the CPU."""
    if len(arguments[0]) + len(arguments[1]) < 2:
        return []
    return [
        value for name, value in by_name(_target(model, method), arguments).items() if re.search("len(gth)?s?$", name)
    ]


def needs_arguments(model: object, method: str) -> bool:
    try:
        parameters = signature_of(_target(model, method)).parameters.values()
    except (TypeError, ValueError):
        return True
    required = any(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    return required or (isinstance(model, torch.nn.Module) and bool(parameters))
