"""Looking at the user's objects without running their code or keeping them alive."""

from __future__ import annotations

import functools
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
Ref = Callable[[], Any]  # Gives its object, or None once that has died.

COLLECTIONS = (dict, list, tuple, deque, set, frozenset)
SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def ref(thing: object, on_death: Callable[[object], object] | None = None) -> Ref:
    """A weak reference, or a strong one to an object whose class allows no other."""
    try:
        return weakref.ref(thing, on_death)
    except TypeError:
        return lambda: thing


def pickled_as(thing: object) -> tuple[object, ...]:
    """A `__reduce__` value that gives `thing` back, even where graphprof is not installed."""
    return operator.getitem, ([thing], 0)


def class_attribute(cls: type, name: str, default: object = None) -> Any:
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return default


def state_of(thing: object) -> dict[str, Any]:
    try:
        return object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}


def method_of(holder: object, name: str) -> Any:
    """None if it is not on offer: scikit-learn has some methods only when an inner estimator does."""
    try:
        return object.__getattribute__(holder, name)
    except AttributeError:
        return None


def builtin_base(collection: object) -> Any:
    """The type to use a collection through, so that no override runs."""
    cls = type(collection)
    return cls if cls in COLLECTIONS else next(base for base in COLLECTIONS if issubclass(cls, base))


def is_module_class(cls: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(cls, torch.nn.Module)


def is_mutable_class(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def is_method(member: object) -> bool:
    """Whether a class member can be called on an instance, without a property having to run first."""
    if isinstance(member, type | property | functools.cached_property) or hasattr(type(member), "__set__"):
        return False
    return callable(member) or hasattr(type(member), "__get__")
