"""Putting wrappers on methods, and taking them off without a trace.

A torch module is patched on the instance, because a patched class would recompile every compiled model that
uses it. All else is patched on the class and looked up by identity, which keeps the object's own state clean
for whatever copies, compares or saves it.
"""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

from graphprof.capture.kinds import class_attribute, is_module_class, is_mutable_class, state_of
from graphprof.capture.torchstate import is_being_compiled

Wrap = Callable[[Any], Any]
Undo = Callable[[], None]
lock = threading.RLock()
_MISSING: Any = object()
_SHALLOW, _FRAMES_PER_LEVEL = 32, 6


class _Stack:
    """The wrappers on one attribute of one object, innermost first."""

    __slots__ = ("base", "holder", "name", "needless", "own", "value", "wraps")

    def __init__(self, holder: Any, name: str, own: Any, base: Any) -> None:
        self.holder, self.name, self.own, self.base = holder, name, own, base
        self.wraps: list[Wrap] = []
        self.value = own
        self.needless: Callable[[], bool] | None = None  # Tells when a lone wrapper would only pass through.

    def rebuild(self) -> None:
        value = self.base
        for wrap in self.wraps:
            value = wrap(value)
        self.value = value

    def restore(self, state: dict[str, Any]) -> None:
        """Leave alone what someone else has put on top; our wrapper below it passes through."""
        if state.get(self.name) is self.value:
            if self.own is _MISSING:
                del state[self.name]
            else:
                state[self.name] = self.own

    def remove(self, wrap: Wrap) -> None:
        """Take a wrapper off a patched instance."""
        state = self.holder.__dict__
        self.wraps.remove(wrap)
        if not self.wraps:
            self.restore(state)
            patches = state.get("__getstate__")
            if type(patches) is _Patches and self in patches:
                patches.remove(self)
                if not patches:
                    patches.strip(state)
        elif state.get(self.name) is self.value:
            self.rebuild()
            state[self.name] = self.value


class _Patches(list[_Stack]):
    """Sits on a patched instance as its `__getstate__`, and keeps the patches out of copies."""

    __slots__ = ()

    def __call__(self) -> Any:
        holder = self[0].holder
        state = getattr(type(holder), "__getstate__", vars)(holder)
        return self.strip(state.copy()) if isinstance(state, dict) else state

    def __deepcopy__(self, memo: dict[int, Any]) -> _Patches:
        """For a module that got a `__deepcopy__` after it was patched. The copy's wrappers pass through."""
        twin = memo[id(self)] = _Patches()
        for stack in self:
            own = stack.own if stack.own is _MISSING else deepcopy(stack.own, memo)
            twin.append(_Stack(deepcopy(stack.holder, memo), stack.name, own, None))
            twin[-1].value = deepcopy(stack.value, memo)
        return twin

    def replicate(self) -> Any:
        holder = self[0].holder
        replica = type(holder)._replicate_for_data_parallel(holder)
        self.strip(replica.__dict__)
        return replica

    def strip(self, state: dict[str, Any]) -> dict[str, Any]:
        for stack in reversed(self):
            stack.restore(state)
        state.pop("__getstate__", None)
        state.pop("_replicate_for_data_parallel", None)
        return state


def _patch_instance(holder: Any, name: str, wrap: Wrap, base: Any) -> Undo:
    state = holder.__dict__
    value, patches = wrap(base), state.get("__getstate__")
    if type(patches) is not _Patches:
        patches = _Patches()
    for stack in patches:
        if stack.name == name and stack.value is base:
            break
    else:
        patches.append(stack := _Stack(holder, name, state.get(name, _MISSING), base))
    stack.wraps.append(wrap)
    state["__getstate__"], state["_replicate_for_data_parallel"] = patches, patches.replicate
    state[name] = stack.value = value
    return partial(stack.remove, wrap)


class _ClassPatch:
    """A descriptor that gives patched instances their wrapper, and all others what they got before."""

    def __init__(self, cls: type, name: str) -> None:
        self.cls, self.name = cls, name
        self.original = cls.__dict__.get(name, _MISSING)
        self.stacks: dict[int, _Stack] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        stack = self.stacks.get(id(instance))
        if stack is not None and stack.own is _MISSING:
            return stack.base if stack.needless and stack.needless() else stack.value
        if self.original is _MISSING:
            return getattr(super(self.cls, owner if instance is None else instance), self.name)
        bind = getattr(type(self.original), "__get__", None)
        return bind(self.original, instance, owner) if bind else self.original

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle copies a script's classes member by member, to processes that have no profiler.
        inherited = (vars(base)[self.name] for base in self.cls.__mro__[1:] if self.name in vars(base))
        return operator.getitem, ([next(inherited, None) if self.original is _MISSING else self.original], 0)


class _AttributePatch(_ClassPatch):
    """The same for a callable in the instance's `__dict__`, which only a data descriptor can outrank."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        # Dynamo cannot trace `state_of`, and that of torch 2.9 would answer `.get` through this very method.
        own = dict.get(getattr(instance, "__dict__", {}), self.name, _MISSING)
        if own is _MISSING or class_attribute(type(instance), self.name) is not self:
            return super().__get__(instance, owner)
        stack = self.stacks.get(id(instance))
        return stack.value if stack is not None and stack.own is own else own

    def __set__(self, instance: Any, value: Any) -> None:
        state_of(instance)[self.name] = value

    def __delete__(self, instance: Any) -> None:
        if state_of(instance).pop(self.name, _MISSING) is _MISSING:
            raise AttributeError(self.name)


class _CallPatch(_ClassPatch):
    """Dynamo compiles the call of an object only through a function, so to dynamo this is the one that it hides."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType if is_being_compiled() else _CallPatch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def method_of(holder: Any, name: str) -> Any:
    """None if it is not on offer: scikit-learn has some methods only when an inner estimator does."""
    try:
        return object.__getattribute__(holder, name)
    except AttributeError:
        return None


def _patch_class(holder: Any, name: str, wrap: Wrap, base: Any, needless: Callable[[], bool] | None) -> Undo:
    cls = type(holder)
    if name == "__call__" and not is_module_class(cls):  # Where it is defined: see `_CallPatch`.
        home = next(owner for owner in cls.__mro__ if name in vars(owner))
        cls = home if is_mutable_class(home) else cls
    own = _MISSING if name == "__call__" else state_of(holder).get(name, _MISSING)
    descriptor = cls.__dict__.get(name)
    if not isinstance(descriptor, _ClassPatch):
        descriptor = (_CallPatch if name == "__call__" and type(descriptor) is FunctionType else _ClassPatch)(cls, name)
    if own is not _MISSING:
        descriptor.__class__ = _AttributePatch
    stack = descriptor.stacks.get(id(holder)) or _Stack(holder, name, own, base)
    if stack.own is not own:  # Reassigned since the last patch.
        stack.own = stack.base = own

    def undo() -> None:
        stack.wraps.remove(wrap)
        stack.rebuild()
        if not stack.wraps:
            del descriptor.stacks[id(holder)]
        if not descriptor.stacks:
            restore_class(cls, name, descriptor, descriptor.original)

    stack.needless = None if stack.wraps else needless
    stack.wraps.append(wrap)
    stack.rebuild()
    descriptor.stacks[id(holder)] = stack
    if cls.__dict__.get(name) is not descriptor:
        type.__setattr__(cls, name, descriptor)
    return undo


def restore_class(cls: type, name: str, ours: Any, original: Any) -> None:
    if cls.__dict__.get(name) is ours:
        if original is _MISSING:
            type.__delattr__(cls, name)
        else:
            type.__setattr__(cls, name, original)


def patch_every_instance(cls: type, name: str, wrap: Wrap) -> Undo:
    original, ours = cls.__dict__.get(name, _MISSING), wrap(getattr(cls, name))
    setattr(cls, name, ours)
    return lambda: restore_class(cls, name, ours, original)


def make_room(depth: int) -> Undo:
    """Wrappers take stack frames, which must not push a deep model over the recursion limit."""
    extra = _FRAMES_PER_LEVEL * depth if depth > _SHALLOW else 0

    def change(amount: int) -> None:
        with suppress(RecursionError, ValueError):  # The program has lowered the limit since.
            if amount:
                sys.setrecursionlimit(sys.getrecursionlimit() + amount)

    change(extra)
    return lambda: change(-extra)


@lru_cache(maxsize=256)
def _takes_instance_patch(cls: type) -> bool:
    """A module that copies itself its own way would take an instance's patch along."""
    if not is_module_class(cls):
        return not is_mutable_class(cls)
    hooks = ("__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")
    return all(getattr(cls, hook, None) is getattr(object, hook, None) for hook in hooks)


def patch(holder: Any, name: str, wrap: Wrap, needless: Callable[[], bool] | None = None) -> Undo | None:
    """Replace `holder.name` by `wrap(holder.name)`. Gives None if the object does not offer that method."""
    base = method_of(holder, name)
    cls: type = type(holder)
    if not callable(base):
        return None
    if name != "__call__" and _takes_instance_patch(cls) and hasattr(holder, "__dict__"):
        return _patch_instance(holder, name, wrap, base)
    if not is_mutable_class(cls):
        raise TypeError(f"cannot patch {cls.__name__}.{name}, a built-in: call it inside profiler.section(name)")
    return _patch_class(holder, name, wrap, base, needless)
