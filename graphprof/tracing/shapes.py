"""Describing values by type and shape, never by content."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from numpy import ndarray

from graphprof.tracing.objects import SCALARS, state_of

_SHOWN_ITEMS = 4
_SHOWN_DEPTH = 2
_MAX_DEPTH = 16


def _is_array(value: object) -> bool:
    torch = sys.modules.get("torch")
    return (torch is not None and isinstance(value, torch.Tensor)) or isinstance(value, ndarray)


@lru_cache(maxsize=4096)
def shape_text(dtype: object, shape: tuple[object, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"


def describe_array(array: Any) -> str:
    if getattr(array, "is_nested", False):
        return shape_text(array.dtype, (array.size(0), *"*" * (array.dim() - 1)))
    return shape_text(array.dtype, array.shape)


def members(value: Any) -> Any:
    """What a container or a record holds, or None for anything else."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict) or (isinstance(value, Mapping) and "data" in state_of(value)):
        return value.values()
    if hasattr(type(value), "__dataclass_fields__"):
        return [getattr(value, field, None) for field in type(value).__dataclass_fields__]
    return None


def describe(value: object, depth: int = 0) -> str:
    if _is_array(value):
        return describe_array(value)
    items = members(value)
    if items is None:
        return type(value).__name__
    parts = [describe(item, depth + 1) for item in islice(items, _SHOWN_ITEMS)] if depth < _SHOWN_DEPTH else []
    if shaped := [part for part in parts if "[" in part]:
        return ", ".join(shaped) + (", ..." if len(items) > _SHOWN_ITEMS else "")
    return f"{type(value).__name__}[{len(items)}]" if isinstance(value, list) else type(value).__name__


def describe_arguments(args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """The arguments that have a shape, or the types of all if none has."""
    if len(args) == 1 and not kwargs:
        return describe(args[0])
    parts = [describe(value) for value in (*args, *kwargs.values()) if value is not None]
    return ", ".join([part for part in parts if "[" in part] or parts[:_SHOWN_ITEMS])


def arrays_in(value: object, depth: int = 0) -> list[Any]:
    """The tensors and numpy arrays inside a value."""
    if _is_array(value):
        return [value]
    items = members(value) if depth < _MAX_DEPTH else None
    return [a for item in items or () if type(item) not in SCALARS for a in arrays_in(item, depth + 1)]
