"""Staying out of the way of torch's compilers. Their private names that patching needs live here alone."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from types import CodeType, MethodType
from typing import NamedTuple

from graphprof.patching.disguise import unwrapped
from graphprof.patching.process import Shared, Undo, patch_everywhere, when_imported
from graphprof.tracing.objects import Function, is_module_class, state_of
from graphprof.tracing.torchstate import loaded_torch

_TYPE_GUARD = re.compile(r"___check_type_id\(.*?, (\d+)\)")
_ATTRIBUTE_GUARD = re.compile(r"__dict__\)?\['(\w+)'\]")


class _Guards(NamedTuple):
    classes: set[int]
    attributes: set[str]


_guarded: weakref.WeakKeyDictionary[object, _Guards] = weakref.WeakKeyDictionary()


def is_being_compiled() -> bool:
    """Whether dynamo itself is at work on this thread, as opposed to the code that it traces."""
    guards = sys.modules.get("torch._guards")
    return guards is not None and guards.CompileContext.try_get() is not None


def _bind(function: Function, instance: object) -> Function:
    return function.__get__(instance, type(instance))


def traceable_binding() -> Callable[[Function, object], Function]:
    """How to bind a function to an object in code that dynamo traces. Older versions cannot make a method."""
    torch = loaded_torch()
    return partial if torch and torch.__version__ < "2.14" else _bind


def _all_guards() -> Iterator[_Guards]:
    if (compiled := getattr(sys.modules.get("torch._dynamo.convert_frame"), "input_codes", None)) is None:
        return
    entries_of = sys.modules["torch"]._C._dynamo.eval_frame._debug_get_cache_entry_list
    codes = filter(None, [code() for code in compiled.seen[:]])
    for guards in [entry.guard_manager for code in codes for entry in entries_of(code)]:
        if guards not in _guarded:
            text = str(guards)  # Only the printed form has all of them.
            _guarded[guards] = _Guards(set(map(int, _TYPE_GUARD.findall(text))), set(_ATTRIBUTE_GUARD.findall(text)))
        yield _guarded[guards]


def guarded_classes() -> set[int]:
    """The ids of the classes whose instances compiled code checks. A change to such an instance may recompile it."""
    return set[int]().union(*(guards.classes for guards in _all_guards()))


def is_checked(attribute: str) -> bool:
    """Whether compiled code checks an attribute of this name, on any class or object."""
    return any(attribute in guards.attributes for guards in _all_guards())


def around_compiles(block: Callable[[], AbstractContextManager[None]]) -> Undo:
    """Have dynamo compile each frame inside a new `block`."""

    def wrap(original: Function) -> Function:
        def compile_frame(*args: object, **kwargs: object) -> object:
            with block():
                return original(*args, **kwargs)

        return compile_frame

    return when_imported("torch._dynamo.convert_frame", lambda module: patch_everywhere(module, "_compile", wrap))


def has_checked_parts(function: object) -> bool:
    """Dynamo's checks read a closure or default arguments, and only from a real function."""
    return any(getattr(function, part, None) for part in ("__closure__", "__defaults__", "__kwdefaults__"))


def is_forward_checked(module: object) -> bool:
    """Whether code that was compiled with this torch module would notice any patch on its `forward`."""
    cls = type(module)
    return is_module_class(cls) and ("forward" in state_of(module) or has_checked_parts(getattr(cls, "forward", None)))


def never_compile(code: CodeType, *, nor_its_callees: bool) -> None:
    """Keep dynamo from compiling a function as a frame of its own. It still traces through it from a caller's."""
    if torch := loaded_torch():
        frames = torch._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip if nor_its_callees else default))


def _make_stub(original: Function) -> Function:
    """torch.jit.script takes a method's source from the wrapped function, but the names in it from the wrapper."""

    def make_stub(method: Function, name: str) -> object:
        if isinstance(method, MethodType) and callable(function := unwrapped(method.__func__)[0]):
            method = MethodType(function, method.__self__)
        return original(method, name)

    return make_stub


def _apply() -> list[Undo]:
    return [when_imported("torch.jit._recursive", lambda module: patch_everywhere(module, "make_stub", _make_stub))]


hide_from_torchscript = Shared(_apply).use
