"""Looking through one model's attributes for the models and weights that it holds."""

from __future__ import annotations

from collections import deque
from functools import partial
from types import MethodType
from typing import Any

from numpy import ndarray

from graphprof.capture.kinds import Kind, Kinds, builtin_base, class_attribute, keyed_items, state_of
from graphprof.capture.standins import Kept, StandIn
from graphprof.capture.torchstate import loaded_torch

_PROBE = 2_000  # Items in a row without a model, after which an attribute counts as data.
_MAX_NESTING = 32
_MAX_HELPERS = 2  # How many objects that are no models may stand between a model and the next.


class Contents:
    __slots__ = (
        "borrowed",
        "holds",
        "in_module",
        "kept",
        "matrices",
        "methods",
        "model",
        "models",
        "parameters",
        "seen",
    )

    def __init__(self, model: Any, in_module: bool, skipped: Any) -> None:
        self.model, self.in_module = model, in_module
        self.models: list[tuple[str, Any]] = []
        self.borrowed: set[int] = set()  # The positions of those reached through a method or a partial.
        self.holds: list[tuple[str, Any]] = []  # The modules whose weights are the model's own.
        self.parameters: list[tuple[str, Any]] = []  # Those that are in no module.
        self.methods = 0  # How many bound methods the search has come across.
        self.kept = Kept()
        self.matrices = False  # Whether it keeps NumPy matrices, and so probably computes outside torch.
        self.seen = {id(model): model, id(skipped): skipped}

    def count(self) -> int:
        return len(self.models) + len(self.holds) + len(self.parameters) + self.methods


class Search:
    def __init__(self, clock: Any) -> None:
        self._clock = clock  # Callable, but recording it would never end.
        self.kinds = Kinds()
        self.barren: dict[int, Any] = {}  # Holds the objects too, so that no id is used twice.
        self._budget = 0
        self._parameter = torch.nn.Parameter if (torch := loaded_torch()) else ()

    def is_model(self, thing: Any) -> bool:
        kind = self.kinds[type(thing)]
        return thing is not self._clock and bool(kind.entries_of(thing) or kind.adapter.wraps or kind.adapter.stages)

    def contents(self, model: Any, kind: Kind, skipped: Any) -> Contents:
        found = Contents(model, kind.is_module, skipped)
        self._inside(found, model, kind, "", 0, 0)
        return found

    def follow(self, thing: Any, path: str) -> Any:
        for step in path.split(".") if path else ():
            kind = self.kinds[type(thing)]
            modules = state_of(thing).get("_modules", {}) if kind.is_module else {}
            members = (
                _items(thing, 0, builtin_base(thing).__len__(thing)) if kind.is_collection else kind.attributes(thing)
            )
            thing = {**dict(members), **modules}.get(step)
        return thing

    def _inside(self, found: Contents, thing: Any, kind: Kind, path: str, depth: int, helpers: int) -> None:
        if kind.is_module:
            found.holds.append((path, thing))
        if kind.adapter.children:
            members = list(kind.adapter.children(thing))
        else:
            members = kind.attributes(thing) + (_items(thing, 0, _PROBE) if kind.is_collection else [])
            for label, child in list(thing._modules.items()) if kind.is_module else ():
                if (child_kind := self.kinds[type(child)]).entries and child is not found.model:
                    found.models.append((path + label, child))
                elif child_kind.is_module:
                    self._visit(found, child, path + label, depth, helpers)
        keeps_inside = False
        for label, member in members:
            if kind.is_module or not depth:
                self._budget = _PROBE
            methods = found.methods
            self._visit(found, member, f"{path}{label}", depth, helpers)
            if found.methods == methods or state_of(thing).get(label) is not member:
                continue
            if type(member) is not MethodType:
                keeps_inside = True
            elif member.__self__ is not thing or label != getattr(member, "__name__", None):
                found.kept.attributes.append((thing, label, member))
        if keeps_inside:
            found.kept.states.append(state_of(thing))

    def _visit(self, found: Contents, thing: Any, path: str, depth: int, helpers: int, crowd: bool = False) -> None:
        """Inside a helper or a `crowd`, a method as common as `encode` or `__call__` does not make a model."""
        if type(thing) is partial and depth < _MAX_NESTING:
            methods, first = found.methods, len(found.models)
            for label, part in [("", thing.func), (".args", thing.args), (".keywords", thing.keywords)]:
                self._visit(found, part, path + label, depth + 1, helpers, crowd)
            found.borrowed.update(range(first, len(found.models)))
            if found.methods > methods:
                found.kept.partials.append(thing)
            return
        if is_bound := type(thing) is MethodType or type(thing) is StandIn:
            found.methods += 1
            thing = thing.__self__
        kind, in_module = self.kinds[type(thing)], found.in_module
        if kind.may_be_model and self.is_model(thing) and (kind.is_surely_model or not (helpers or crowd)):
            # A layer may keep the network that it is part of in a list, so that torch does not register it.
            owns_holder = in_module and kind.is_module and any(module is found.model for module in thing.modules())
            if thing is not found.model and not owns_holder:
                if is_bound:
                    found.borrowed.add(len(found.models))
                found.models.append((path, thing))
        elif issubclass(kind.cls, self._parameter):
            if not in_module:  # A module's own are in `_parameters`.
                found.parameters.append((path, thing))
        elif kind.cls is ndarray:
            found.matrices |= not in_module and thing.ndim > 1 and thing.dtype.kind == "f"
        else:
            is_helper = not (kind.is_module or kind.is_collection or kind.is_record)
            if is_helper and (in_module or crowd or not kind.may_be_model or helpers >= _MAX_HELPERS):
                return
            if id(thing) in found.seen or id(thing) in self.barren or (depth >= _MAX_NESTING and not kind.is_module):
                found.methods += id(thing) in found.kept.tuples  # Each place that holds it must get its twin.
                return
            found.seen[id(thing)] = thing
            before = found.count()
            if kind.is_collection:
                methods = found.methods
                searched = self._collection(found, thing, path, depth + 1, helpers)
                if found.methods > methods and issubclass(kind.cls, dict | list | deque):
                    found.kept.containers.append((thing, searched))
                elif found.methods > methods and (kind.cls is tuple or "_fields" in vars(kind.cls)):
                    found.kept.tuples[id(thing)] = thing
            else:
                self._inside(found, thing, kind, f"{path}.", depth + 1, helpers + is_helper)
            if not depth and not (in_module and kind.is_record) and before == found.count():
                self.barren[id(thing)] = thing

    def _collection(self, found: Contents, thing: Any, path: str, depth: int, helpers: int) -> int:
        """Gives how many of its items were read."""
        position, crowd = 0, builtin_base(thing).__len__(thing) > _PROBE
        while self._budget > 0 and (items := _items(thing, position, self._budget)):
            position += len(items)
            for label, item in items:
                before = len(found.models)
                self._budget -= 1
                if type(item) not in (int, float, str):
                    self._visit(found, item, f"{path}.{label}", depth, helpers, crowd)
                if len(found.models) > before:
                    self._budget = _PROBE
                elif self._budget <= 0:
                    return position
        return position


def _items(collection: Any, start: int, count: int) -> list[tuple[str, Any]]:
    """Some labelled items."""
    items = keyed_items(collection, start, count)
    if builtin_base(collection) is dict:
        return [(_label(key, position), value) for position, (key, value) in enumerate(items, start)]
    labels = class_attribute(type(collection), "_fields", ())[start:] or map(str, range(start, start + count))
    return [(label, value) for label, (_, value) in zip(labels, items, strict=False)]


def _label(key: Any, position: int) -> str:
    if type(key) in (str, int):
        return str(key)
    return str(state_of(key).get("_name_", position))  # An enum member's name.
