"""The state of some models at one moment, at the cost of a reference to each thing in it.

A snapshot covers attributes, containers, helper objects and tensors. Weights are not copied until an op is about to
write them. What holds a thread, a queue, a file or a connection is left out: its state belongs with something that we
cannot put back.
"""

from __future__ import annotations

import gc
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graphprof.discovery.kinds import Kinds
from graphprof.oneshot.randomness import SavedGenerator, is_generator
from graphprof.oneshot.resources import is_resource
from graphprof.oneshot.saved import (
    Saved,
    SavedArray,
    SavedAttributes,
    SavedItems,
    SavedScriptState,
    SavedSharding,
    SavedSlots,
    SavedTensor,
    byte_range,
    is_dense,
    slot_values,
)
from graphprof.tracing.objects import SCALARS, state_of

# Small buffers and arrays are copied at once, since NumPy, or a run that no mode watches, may write them.
_SMALL_BYTES, _ALL_SMALL_BYTES = 1 << 16, 1 << 25
_MOST_PARTS = 5_000  # Of one attribute. More than that, unless weights, is a data set and is not looked through.
_MUTABLE = (dict, list, set, deque)
_BUILT_IN = frozenset({*_MUTABLE, OrderedDict})
# These swap a module's parameters as it runs, and keep their own account of which are in place.
_SHARDING = frozenset({"FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine"})


class Change(NamedTuple):
    owner: Any  # The module, or other model, that has changed.
    saved: Saved


class Snapshot:
    def __init__(self, kinds: Kinds, ignored: Iterable[object]) -> None:
        self._kinds = kinds
        self._seen, self._with_resources = set(map(id, ignored)), set[int]()
        self._parts: list[tuple[object, list[Saved]]] = []
        self._empty: list[tuple[object, list[Any]]] = []  # Most of a module's containers are, so they are kept cheaply.
        self._tensors: list[SavedTensor] = []
        self._by_memory: dict[int, list[SavedTensor]] | None = None
        self._small_bytes = 0
        self._sharded: set[int] = set()
        self._is_sharding: dict[type, bool] = {}
        self.has_lazy_parameters = False

    def add(self, models: Iterable[object]) -> None:
        """Take in more models as they are now, with the torch modules that they hold."""
        queue = list(models)
        plain = {id(model) for model in queue if not _is_module(model)} - self._seen
        self._seen |= plain  # One model's resources are no concern of the model that holds it.
        with torch._C.DisableTorchFunction():
            for model in queue:
                if id(model) in plain:
                    plain.remove(id(model))
                    self._seen.remove(id(model))
                    self._parts.append((model, self._of_value(model, queue)))
                elif id(model) not in self._seen:
                    self._parts.append((model, self._of_module(model, queue)))
                self._seen.add(id(model))
        self._by_memory = None

    def _of_module(self, module: Any, queue: list[object]) -> list[Saved]:
        cls, state = type(module), state_of(module)
        if cls not in self._is_sharding:
            self._is_sharding[cls] = not _SHARDING.isdisjoint(base.__name__ for base in cls.__mro__)
        if self._is_sharding[cls] or id(module) in self._sharded:
            self._sharded.update(map(id, module.children()))
            queue += module.children()
            sharding = [SavedSharding(module)] if hasattr(cls, "reshard") else []
            return [*sharding, *self._of_value(module._buffers, queue)]
        parts: list[Saved] = [SavedAttributes(module)]
        held = [value for value in state.values() if type(value) not in SCALARS]
        if issubclass(cls, torch.jit.ScriptModule):
            parts.append(SavedScriptState(module))
            held = [*module._parameters.values(), *module._buffers.values(), *module.children()]
        empty = []
        for value in held:
            if type(value) in _BUILT_IN and not value:
                empty.append(value)
            elif type(value) is not tuple or gc.is_tracked(value):
                parts += self._of_value(value, queue)
        self._empty.append((module, empty))
        return parts

    def _of_value(self, value: object, queue: list[object]) -> list[Saved]:
        """The states of all that `value` holds, or none if a resource is among it. Its modules join the `queue`."""
        parts: list[Saved] = []
        reached, seen = [value], set()
        for thing in reached:
            if _is_module(thing):
                queue.append(thing)
            elif (key := id(thing)) not in self._seen and key not in seen:
                seen.add(key)
                if key in self._with_resources or (inside := self._save(thing, parts)) is None:
                    self._with_resources.add(id(value))
                    return []
                inside = [item for item in inside if type(item) not in SCALARS]
                if len(reached) + len(inside) <= _MOST_PARTS or any(
                    issubclass(type(i), nn.Module | Tensor) for i in inside[:1]
                ):
                    reached += inside
        self._seen |= seen
        return parts

    def _save(self, thing: Any, parts: list[Saved]) -> list[object] | None:
        """Add the state of one object to `parts`. Gives what it holds, or None if it is a resource."""
        cls = type(thing)
        if cls in _BUILT_IN:
            parts.append(items := SavedItems(thing))
            return items.values()
        if issubclass(cls, Tensor):
            return self._save_tensor(thing, parts)
        if issubclass(cls, tuple):
            return list(tuple.__iter__(thing))
        if issubclass(cls, ModuleType):
            return []
        if is_resource(cls):
            return None
        if cls is np.ndarray and thing.flags.writeable and not thing.dtype.hasobject and self._is_small(thing.nbytes):
            parts.append(SavedArray(thing))
        elif is_generator(cls):
            parts.append(SavedGenerator(thing))
        inside: list[object] = []
        if issubclass(cls, _MUTABLE):
            parts.append(items := SavedItems(thing))
            inside += items.values()
        if (kind := self._kinds[cls]).may_be_model or kind.is_record or issubclass(cls, torch.optim.Optimizer):
            parts.append(SavedAttributes(thing))
            inside += state_of(thing).values()
            if kind.slots:
                parts.append(SavedSlots(thing, kind.slots))
                inside += slot_values(thing, kind.slots).values()
        return inside

    def _save_tensor(self, tensor: Tensor, parts: list[Saved]) -> list[object]:
        inside: list[object] = []
        if attributes := state_of(tensor):  # Quantized weights keep their scales there, and wrappers their data.
            parts.append(SavedAttributes(tensor))
            inside += attributes.values()
        if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            parts.append(saved := SavedTensor(tensor))
            self._tensors.append(saved)
            inside.append(saved.grad)
            if saved.cls is not nn.Parameter and nn.parameter.is_lazy(tensor):
                self.has_lazy_parameters = True
            elif saved.cls is Tensor and is_dense(tensor) and self._is_small(tensor.nbytes):
                saved.copy(to_host=False)
        return inside

    def _is_small(self, size: int) -> bool:
        if size > _SMALL_BYTES or self._small_bytes + size > _ALL_SMALL_BYTES:
            return False
        self._small_bytes += size
        return True

    def uncopied_under(self, target: Tensor) -> list[SavedTensor]:
        """The saved tensors that a write to `target` would change, and that have no copy yet."""
        if self._by_memory is None:
            by_memory: dict[int, list[SavedTensor]] = {}
            for saved in self._tensors:
                if not saved.alias.is_meta:
                    key = _memory_of(saved.alias if is_dense(saved.alias) else saved.thing)
                    by_memory.setdefault(key, []).append(saved)
            self._by_memory = by_memory
        sharing = self._by_memory.get(_memory_of(target), [])
        if len(sharing) > 1 and is_dense(target):  # All the weights may lie in one storage.
            written = byte_range(target)
            spans = [(saved, byte_range(saved.alias)) for saved in sharing]
            sharing = [saved for saved, span in spans if span.start < written.stop and written.start < span.stop]
        return [saved for saved in sharing if saved.values is None]

    def changes(self, *, modules_only: bool = False) -> list[Change]:
        with torch._C.DisableTorchFunction():
            found = [Change(owner, saved) for owner, parts in self._parts for saved in parts if saved.has_changed()]
        for owner, containers in self._empty:
            if any(containers):
                found += [Change(owner, SavedItems(thing, was_empty=True)) for thing in containers if thing]
        # An object that has opened a connection or started a thread must go on knowing of it.
        opened = {id(owner) for owner, saved in found if not _is_module(owner) and self._has_resource(saved.gained())}
        # An optimizer's state goes back with the weights that it stepped.
        return [
            change
            for change in found
            if issubclass(type(change.owner), nn.Module | torch.optim.Optimizer)
            or not (modules_only or id(change.owner) in opened)
        ]

    def _has_resource(self, values: list[object]) -> bool:
        trial = Snapshot(self._kinds, ())
        trial._small_bytes = _ALL_SMALL_BYTES
        with torch._C.DisableTorchFunction():
            return not trial._of_value(values, [])

    def forget(self, changes: Iterable[Change]) -> None:
        """Let these changes stand."""
        things = {id(change.saved.thing) for change in changes}
        self._parts = [(owner, [s for s in parts if id(s.thing) not in things]) for owner, parts in self._parts]
        self._empty = [(owner, [c for c in empty if id(c) not in things]) for owner, empty in self._empty]

    def lost(self) -> Iterator[object]:
        """The owners of tensors that were written where no op was watched."""
        with torch._C.DisableTorchFunction():
            lost = {id(saved) for saved in self._tensors if saved.is_lost()}
        return (owner for owner, parts in self._parts if lost and not lost.isdisjoint(map(id, parts)))


def _is_module(thing: object) -> bool:
    return issubclass(type(thing), nn.Module)


def _memory_of(tensor: Tensor) -> int:
    """A sparse tensor has no storage, and is known by its identity."""
    return int(tensor.untyped_storage()._cdata) if is_dense(tensor) and torch._C._has_storage(tensor) else id(tensor)
