"""The state of some models at one moment, at the cost of a reference to each thing in it.

A snapshot covers attributes, containers, helper objects and tensors. Weights are not copied until an op is about to
write them. An object that holds a file or a connection, itself or in a helper of the program's, is not put back, since
its state belongs with something that cannot be. Neither is a library's object that holds any resource or a lock,
however deep: it is made to be shared, as a client or a metric is.
"""

from __future__ import annotations

import gc
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from graphprof.discovery.adapters import integrated_packages, package_of
from graphprof.discovery.kinds import Kinds
from graphprof.discovery.stored import STORES
from graphprof.oneshot.resources import LOCKS, is_resource
from graphprof.oneshot.state.randomness import SavedGenerator, is_generator
from graphprof.oneshot.state.saved import (
    Saved,
    SavedArray,
    SavedAttributes,
    SavedItems,
    SavedScriptState,
    SavedSharding,
    SavedSlots,
    SavedStore,
    SavedTensor,
    byte_range,
    is_dense,
)
from graphprof.oneshot.state.variables import is_programs
from graphprof.tracing.objects import SCALARS, state_of

# Small buffers and arrays are copied at once, since NumPy, or a run that no mode watches, may write them.
_SMALL_BUFFER_BYTES, _ALL_SMALL_BYTES = 1 << 16, 1 << 25  # The second is for the buffers, and again for the arrays.
_MOST_PARTS = 5_000  # Of one attribute. More than that, unless weights, is a data set and is not looked through.
_MUTABLE = (dict, list, set, deque)
_BUILT_IN = frozenset({*_MUTABLE, OrderedDict})
# These swap a module's parameters as it runs, and keep their own account of which are in place.
_SHARDING = frozenset({"FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine"})
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_TORCHS_OWN = frozenset(vars(nn.Module()))
_WORKERS = ("concurrent", "threading", "_thread")  # The program keeps no account of what these have done.


class Change(NamedTuple):
    owner: Any  # The module, or other model, that has changed.
    saved: Saved


class _Group:
    """What goes back together or not at all: an object with its containers, and in a library with its helpers too."""

    __slots__ = ("has_resource", "holder", "is_library", "outer", "owner", "parts")

    def __init__(self, owner: object, holder: object, is_library: bool = False, outer: _Group | None = None) -> None:
        self.outer = outer  # The group that holds it.
        self.owner, self.holder, self.is_library, self.has_resource = owner, holder, is_library, False
        self.parts: list[Saved] = []

    def is_data(self, saved: Saved) -> bool:
        """Whether another thread may have stored something there. What makes up a torch model always goes back."""
        if not issubclass(type(self.owner), nn.Module):
            return not issubclass(type(self.owner), torch.optim.Optimizer)  # It goes with the weights that it stepped.
        if issubclass(type(saved.thing), Tensor | nn.Module):
            return False
        return all(state_of(self.owner).get(name) is not saved.thing for name in _TORCHS_OWN)

    def name_of(self, saved: Saved) -> str:
        attributes = [name for name, value in list(state_of(self.holder).items()) if value is saved.thing]
        attributes += saved.differing() if isinstance(saved, SavedAttributes) else ()
        return ".".join([type(self.holder).__name__, *attributes[:1]])


class Snapshot:
    def __init__(self, kinds: Kinds, ignored: Iterable[object]) -> None:
        self._kinds = kinds
        self._seen: dict[int, _Group | None] = dict.fromkeys(map(id, ignored))
        self._groups: list[_Group] = []
        self._empty: list[tuple[object, list[Any]]] = []  # Most of a module's containers are, so they are kept cheaply.
        self._tensors: list[SavedTensor] = []
        self._by_memory: dict[int, list[SavedTensor]] | None = None
        self._room = {"buffers": _ALL_SMALL_BYTES, "arrays": _ALL_SMALL_BYTES}
        self._sharded: set[int] = set()
        self._is_sharding: dict[type, bool] = {}
        self.has_lazy_parameters = False
        self.has_plain_models = False

    def add(self, models: Iterable[object]) -> None:
        """Take in more models as they are now, with the torch modules that they hold."""
        queue = list(models)
        plain = {id(model) for model in queue if not _is_module(model) and id(model) not in self._seen}
        self.has_plain_models |= bool(plain)
        self._seen.update(dict.fromkeys(plain))  # One model's resources are no concern of the model that holds it.
        with torch._C.DisableTorchFunction():
            for model in queue:
                if id(model) in plain:
                    plain.remove(id(model))
                    del self._seen[id(model)]
                    self._add_value(model, model, queue)
                elif id(model) not in self._seen:
                    self._add_module(model, queue)
                self._seen[id(model)] = None
        self._by_memory = None

    def _add_module(self, module: Any, queue: list[object]) -> None:
        cls, state = type(module), state_of(module)
        self._groups.append(group := _Group(module, module))
        if cls not in self._is_sharding:
            self._is_sharding[cls] = not _SHARDING.isdisjoint(base.__name__ for base in cls.__mro__)
        if self._is_sharding[cls] or id(module) in self._sharded:
            self._sharded.update(map(id, module.children()))
            queue += module.children()
            group.parts += [SavedSharding(module)] if hasattr(cls, "reshard") else []
            self._add_value(module, module._buffers, queue)
            return
        group.parts.append(attributes := SavedAttributes(module))
        held = attributes.values()
        if issubclass(cls, torch.jit.ScriptModule):
            group.parts.append(SavedScriptState(module))
            held = [*module._parameters.values(), *module._buffers.values(), *module.children()]
        empty, registries = [], list(map(id, map(state.get, _REGISTRIES)))
        for value in held:
            if (kind := type(value)) in SCALARS or (kind is tuple and not gc.is_tracked(value)):
                continue
            if kind in _BUILT_IN and not value:
                empty.append(value)
            elif kind is dict and id(value) in registries:
                self._add_registry(value, group, queue)
            else:
                self._add_value(module, value, queue)
        self._empty.append((module, empty))

    def _add_registry(self, registry: Any, group: _Group, queue: list[object]) -> None:
        """A module's parameters, buffers or children. They are most of a model, and need no search."""
        group.parts.append(items := SavedItems(registry))
        for item in cast(list[Any], items.values()):
            if issubclass(type(item), nn.Module):
                queue.append(item)
            elif issubclass(type(item), Tensor) and id(item) not in self._seen:
                self._seen[id(item)] = None
                for inside in self._save_tensor(item, group.parts):
                    self._add_value(group.owner, inside, queue)

    def _add_value(self, owner: object, value: object, queue: list[object]) -> None:
        """Take in all that `value` holds. Its modules join the `queue`."""
        groups, shared = [_Group(owner, owner)], []
        reached = [(value, groups[0])]
        for thing, group in reached:
            if issubclass(cls := type(thing), nn.Module):
                queue.append(thing)
            elif id(thing) in self._seen:
                shared.append((group, self._seen[id(thing)]))
            elif cls not in _BUILT_IN and is_resource(cls):
                group.has_resource |= group.is_library or not _is_worker(cls)
            elif cls in LOCKS:
                group.has_resource |= group.is_library and not self._kinds[type(group.holder)].is_surely_model
            else:
                if cls not in _BUILT_IN and self._has_attributes(cls):
                    is_library = self._is_librarys(cls)
                    if not (is_library and group.is_library):
                        groups.append(group := _Group(owner, thing, is_library, group))
                self._seen[id(thing)] = group
                inside = [item for item in self._save(thing, group.parts) if type(item) not in SCALARS]
                if len(reached) + len(inside) <= _MOST_PARTS or (
                    inside and issubclass(type(inside[0]), nn.Module | Tensor)
                ):
                    reached += [(item, group) for item in inside]
        for group, other in shared:
            group.has_resource |= bool(other and other.has_resource and other.is_library and group.is_library)
        for group in reversed(groups):
            if group.has_resource and not group.is_library and group.outer and not _is_module(group.outer.holder):
                group.outer.has_resource = True
        self._groups += [group for group in groups if group.parts and not (group.is_library and group.has_resource)]

    def _is_librarys(self, cls: type) -> bool:
        """The program's own models may be installed as a package too."""
        is_own_model = self._kinds[cls].is_surely_model and package_of(cls) not in integrated_packages()
        return not (is_own_model or is_programs(cls.__module__) or issubclass(cls, tuple(STORES)))

    def _has_attributes(self, cls: type) -> bool:
        if issubclass(cls, tuple | Tensor | ModuleType | logging.Filterer):
            return False
        return (kind := self._kinds[cls]).may_be_model or kind.is_record or issubclass(cls, torch.optim.Optimizer)

    def _save(self, thing: Any, parts: list[Saved]) -> list[object]:
        """Add the state of one object to `parts`. Gives what it holds."""
        cls = type(thing)
        if issubclass(cls, Tensor):
            return self._save_tensor(thing, parts)
        if issubclass(cls, tuple):
            return list(tuple.__iter__(thing))
        if cls is np.ndarray and thing.flags.writeable and not thing.dtype.hasobject:
            parts += [SavedArray(thing)] if self._has_room("arrays", thing.nbytes) else []
        elif is_generator(cls):
            parts.append(SavedGenerator(thing))
        inside: list[object] = []
        if issubclass(cls, _MUTABLE):
            parts.append(items := SavedItems(thing))
            inside += items.values()
        if cls not in _BUILT_IN and self._has_attributes(cls):
            parts += [SavedStore(thing, store) for stored, store in STORES.items() if issubclass(cls, stored)]
            parts.append(attributes := SavedAttributes(thing))
            inside += attributes.values()
            if slots := self._kinds[cls].slots:
                parts.append(attributes := SavedSlots(thing, slots))
                inside += attributes.values()
        return inside

    def _save_tensor(self, tensor: Tensor, parts: list[Saved]) -> list[object]:
        inside: list[object] = []
        if attributes := state_of(tensor):  # Quantized weights keep their scales there, and wrappers their data.
            parts.append(SavedAttributes(tensor))
            inside += attributes.values()
        if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            parts.append(saved := SavedTensor(tensor))
            self._tensors.append(saved)
            inside += () if saved.grad is None else (saved.grad,)
            if saved.cls is not nn.Parameter and nn.parameter.is_lazy(tensor):
                self.has_lazy_parameters = True
            elif saved.cls is Tensor and is_dense(tensor) and self._has_room("buffers", tensor.nbytes):
                saved.copy(to_host=False)
        return inside

    def _has_room(self, kind: str, size: int) -> bool:
        if fits := size <= self._room[kind] and (kind == "arrays" or size <= _SMALL_BUFFER_BYTES):
            self._room[kind] -= size
        return fits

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

    def changes(self, in_use: Callable[[], Container[int]]) -> tuple[list[Change], dict[str, Change]]:
        """Those that can be undone, and by name those that must stand. `in_use` is what other threads may change."""
        with torch._C.DisableTorchFunction():
            found = [(group, saved) for group in self._groups for saved in group.parts if saved.has_changed()]
        for owner, containers in self._empty:
            if any(containers):
                found += [(_Group(owner, owner), SavedItems(thing, was_empty=True)) for thing in containers if thing]
        plain = [(group, saved) for group, saved in found if group.is_data(saved)]
        used = in_use() if plain else ()
        standing = {group for group, s in found if group.has_resource or (type(s) is SavedStore and not s.is_local)}
        standing |= {g for g, s in plain if id(s.thing) in used or id(g.holder) in used}
        opened = {g for g, s in plain if not _is_module(g.owner) and self._has_opened(g, s)}
        standing |= {group for group in opened if not group.is_library}  # A library's has only set up its client.
        undone = [Change(group.owner, saved) for group, saved in found if group not in standing and group not in opened]
        return undone, {group.name_of(saved): Change(group.owner, saved) for group, saved in found if group in standing}

    def _has_opened(self, group: _Group, saved: Saved) -> bool:
        """An object that has gained a connection must go on knowing of it."""
        trial = Snapshot(self._kinds, ())
        trial._room, trial._seen = dict.fromkeys(self._room, 0), dict.fromkeys(self._seen)
        with torch._C.DisableTorchFunction():
            trial._add_value(None, saved.gained(), [])
        return any(g and g.has_resource and (group.is_library or g.holder is None) for g in trial._seen.values())

    def forget(self, changes: Iterable[Change]) -> None:
        """Let these changes stand."""
        things = {id(change.saved.thing) for change in changes}
        for group in self._groups:
            group.parts = [saved for saved in group.parts if id(saved.thing) not in things]
        self._empty = [(owner, [c for c in empty if id(c) not in things]) for owner, empty in self._empty]

    def lost(self) -> Iterator[object]:
        """The owners of tensors that were written where no op was watched."""
        with torch._C.DisableTorchFunction():
            lost = {id(saved) for saved in self._tensors if saved.is_lost()}
        return (group.owner for group in self._groups if lost and not lost.isdisjoint(map(id, group.parts)))


def _is_worker(cls: type) -> bool:
    return any(package_of(base) in _WORKERS or base.__module__ == "asyncio.locks" for base in cls.__mro__)


def _is_module(thing: object) -> bool:
    return issubclass(type(thing), nn.Module)


def _memory_of(tensor: Tensor) -> int:
    """A sparse tensor has no storage, and is known by its identity."""
    return int(tensor.untyped_storage()._cdata) if is_dense(tensor) and torch._C._has_storage(tensor) else id(tensor)
