"""Saved states of single objects. Each can tell whether its object has changed, and put it back."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain
from operator import is_
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphprof.discovery.stored import Store
from graphprof.patching.instances import unpatched
from graphprof.patching.standins import original_of
from graphprof.tracing.objects import builtin_base, state_of

_ABSENT = object()


def _identical(before: Collection[object], now: Collection[object]) -> bool:
    """Our stand-ins for kept methods are no change."""
    return len(before) == len(now) and (
        all(map(is_, before, now)) or all(map(is_, map(original_of, before), map(original_of, now)))
    )


class Saved:
    __slots__ = ("thing",)
    thing: Any

    def has_changed(self) -> bool:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def gained(self) -> list[object]:
        """The values that the object holds now and did not before."""
        return []


class SavedAttributes(Saved):
    """They go back one by one, which leaves our wrappers in place."""

    __slots__ = ("_before", "cls")

    def __init__(self, thing: object) -> None:
        self.thing, self.cls = thing, type(thing)
        self._before = self._read().copy()

    def _read(self) -> dict[str, Any]:
        return unpatched(state_of(self.thing))

    def values(self) -> list[object]:
        return list(self._before.values())

    def _write(self, name: str, value: object) -> None:
        if value is _ABSENT:
            del state_of(self.thing)[name]
        else:
            state_of(self.thing)[name] = original_of(value)

    def differing(self) -> dict[str, object]:
        before, now = self._before, self._read()
        if len(before) == len(now) and all(map(is_, before.values(), now.values())) and before.keys() == now.keys():
            return {}
        present = {name: value for name, value in list(now.items()) if before.get(name, _ABSENT) is not value}
        present.update(dict.fromkeys(before.keys() - now.keys(), _ABSENT))
        return {
            name: value
            for name, value in present.items()
            if original_of(value) is not original_of(before.get(name, _ABSENT))
        }

    def has_changed(self) -> bool:
        return type(self.thing) is not self.cls or bool(self.differing())

    def restore(self) -> None:
        if type(self.thing) is not self.cls:  # A lazy module has become a plain one.
            object.__setattr__(self.thing, "__class__", self.cls)
        self.restore_only(self.differing())

    def restore_only(self, names: Iterable[str]) -> None:
        for name in names:
            self._write(name, self._before.get(name, _ABSENT))

    def gained(self) -> list[object]:
        return [value for value in self.differing().values() if value is not _ABSENT]


class SavedSlots(SavedAttributes):
    __slots__ = ("_slots",)

    def __init__(self, thing: object, slots: dict[str, MemberDescriptorType]) -> None:
        self._slots = slots
        super().__init__(thing)

    def _read(self) -> dict[str, Any]:
        values = {}
        for name, slot in self._slots.items():
            with suppress(AttributeError):
                values[name] = slot.__get__(self.thing)
        return values

    def _write(self, name: str, value: object) -> None:
        if value is _ABSENT:
            self._slots[name].__delete__(self.thing)
        else:
            self._slots[name].__set__(self.thing, original_of(value))


class SavedScriptState(SavedAttributes):
    """A TorchScript module keeps its training flag and its buffers in C++."""

    __slots__ = ()

    def _read(self) -> dict[str, Any]:
        flag = {"training": self.thing.training} if hasattr(self.thing, "training") else {}  # Not if it is frozen.
        return {**flag, **dict(self.thing._buffers.items())}

    def _write(self, name: str, value: object) -> None:
        setattr(self.thing, name, value)


class SavedSharding(Saved):
    """FSDP2 leaves its root's whole parameters in place after a call, and has its own way to put the shards back."""

    __slots__ = ("_parameters",)

    def __init__(self, module: Any) -> None:
        self.thing, self._parameters = module, list(module.parameters())

    def has_changed(self) -> bool:
        return not _identical(self._parameters, list(self.thing.parameters()))

    def restore(self) -> None:
        self.thing.reshard()


class SavedItems(Saved):
    """A dict, list, set or deque. No method of a subclass runs."""

    __slots__ = ("_base", "_before", "_is_dict")

    def __init__(self, thing: object, *, was_empty: bool = False) -> None:
        self.thing, self._is_dict = thing, issubclass(cls := type(thing), dict)
        self._base: Any = cls if cls is dict else OrderedDict if issubclass(cls, OrderedDict) else builtin_base(thing)
        self._before = [] if was_empty else self._read()

    def _read(self) -> list[object]:
        """In one step, since another thread may be changing it. A dict's keys and values alternate."""
        base = self._base
        return list(chain.from_iterable(base.items(self.thing)) if self._is_dict else base.__iter__(self.thing))

    def values(self) -> list[object]:
        return self._before[1::2] if self._is_dict else self._before

    def has_changed(self) -> bool:
        return not _identical(self._before, self._read())

    def _has_only_grown(self) -> bool:
        return self._is_dict and len(now := self._read()) >= len(self._before) and all(map(is_, self._before, now))

    def restore(self) -> None:
        base, thing, values = self._base, self.thing, map(original_of, self.values())
        if self._has_only_grown():  # A large cache is put back before every run.
            for _ in range(base.__len__(thing) - len(self._before) // 2):
                base.popitem(thing)
            return
        base.clear(thing)
        if self._is_dict:
            for key, value in zip(self._before[::2], values, strict=True):
                base.__setitem__(thing, key, value)
        else:
            (base.update if base is set else base.extend)(thing, values)

    def gained(self) -> list[object]:
        if not self._is_dict:
            known = set(map(id, self._before))
            return [value for value in self._read() if id(value) not in known]
        return [value for _, value in self.gained_items()]

    def gained_items(self) -> list[tuple[object, object]]:
        """Of a dict."""
        before, now = dict(zip(map(id, self._before[::2]), self.values(), strict=True)), self._read()
        pairs = zip(now[::2], now[1::2], strict=True)
        return [(key, value) for key, value in pairs if before.get(id(key), _ABSENT) is not value]


class SavedStore(Saved):
    """One that is not local is taken to have changed, and cannot be restored."""

    __slots__ = ("_before", "_store", "is_local")

    def __init__(self, thing: object, store: Store) -> None:
        self.thing, self._store, self.is_local = thing, store, store.is_local(thing)
        self._before = store.read(thing) if self.is_local else []

    def has_changed(self) -> bool:
        return not self.is_local or self._store.read(self.thing) != self._before

    def restore(self) -> None:
        if self.has_changed():
            self._store.write(self.thing, self._before)


class SavedArray(Saved):
    __slots__ = ("_values",)

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.thing, self._values = array, array.copy()

    def has_changed(self) -> bool:
        return self.thing.shape == self._values.shape and self.thing.tobytes() != self._values.tobytes()

    def restore(self) -> None:
        self.thing[...] = self._values


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


class SavedTensor(Saved):
    """Which memory a tensor has, and its gradient. Its values are copied only when `copy` is called.

    Use it with `__torch_function__` turned off, since a lazy parameter refuses every question.
    """

    __slots__ = ("_requires_grad", "_version", "alias", "cls", "grad", "values")

    def __init__(self, tensor: Tensor) -> None:
        self.thing, self.cls, self.alias = tensor, type(tensor), tensor.data
        self.grad = tensor.grad if tensor.is_leaf else None
        self._requires_grad, self._version = tensor.requires_grad, self._writes()
        self.values: Tensor | None = None

    def _writes(self) -> int:
        try:
            return int(self.thing._version)
        except RuntimeError:  # An inference tensor has no counter.
            return 0

    def copy(self, *, to_host: bool) -> None:
        if self.values is None and not self.alias.is_meta:
            self.values = self.alias.to("cpu", copy=True) if to_host else self.alias.clone()

    def is_lost(self) -> bool:
        """Whether it was written before it could be copied."""
        return self.values is None and self._writes() != self._version and not (self.alias.is_meta or self._has_moved())

    def _has_moved(self) -> bool:
        tensor, alias = self.thing, self.alias
        try:
            return not tensor.is_set_to(alias)
        except RuntimeError:  # As on meta, or if it is sparse or quantized.
            return tensor.device != alias.device or not (alias.is_nested or tensor.shape == alias.shape)

    def has_changed(self) -> bool:
        tensor, values = self.thing, self.values
        if type(tensor) is not self.cls or tensor.requires_grad != self._requires_grad or self._has_moved():
            return True
        if tensor.is_leaf and tensor.grad is not self.grad:
            return True
        try:
            return values is not None and not (
                is_dense(values) and values.device == self.alias.device and torch.equal(self.alias, values)
            )
        except NotImplementedError:  # Some packed dtypes cannot be compared.
            return True

    def restore(self) -> None:
        """Writing through an alias leaves the version counter, and so any pending backward pass, as it was."""
        tensor, alias, values = self.thing, self.alias, self.values
        with torch.inference_mode(alias.is_inference()):
            if values is not None and is_dense(alias) and 0 not in alias.stride():
                alias.copy_(values)
            elif values is not None:
                tensor.data = self.alias = values.to(alias.device, copy=True)
            if self._has_moved():
                tensor.data = self.alias
        tensor.__class__ = self.cls
        if tensor.is_leaf:
            tensor.requires_grad, tensor.grad = self._requires_grad, self.grad


def byte_range(tensor: Tensor) -> range:
    """The part of its storage that a dense tensor lies in."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first, size = int(tensor.storage_offset()), tensor.element_size()
    return range(first * size, (first + max(last, 0) + 1) * size)


def restore_all(changed: Iterable[Saved]) -> None:
    with torch._C.DisableTorchFunction():
        for saved in changed:
            saved.restore()
