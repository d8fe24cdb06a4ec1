"""Looking through one model's attributes for the models and weights that it holds."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from numpy import ndarray

from graphprof.discovery.adapters import integrated_packages, package_of
from graphprof.discovery.captured import captured
from graphprof.discovery.kinds import Kind, Kinds
from graphprof.discovery.members import Member, along, attributes_of, items_of, steps_within, submodule, unmade_clients
from graphprof.discovery.nodes import Link, Step
from graphprof.patching.standins import KeptMethods, StandIn, original_of
from graphprof.tracing.objects import SCALARS, Ref, builtin_base, class_attribute, is_method, ref, state_of
from graphprof.tracing.torchstate import loaded_torch

_PROBE = 2_000  # Items in a row without a model, after which an attribute counts as data.
_MAX_NESTING = 32
_MAX_HELPERS = 2  # How many objects that are no models may stand between a model and the next.


class SubModel(Struct):
    name: str
    model: object
    link: Link
    is_borrowed: bool = False  # It was reached through a method or a partial.
    is_dependency: bool = False  # It is in `model_dependencies`, so its name is not a path.


class _Place(Struct, frozen=True):
    """How the search got from the model to an object."""

    path: str = ""
    steps: tuple[Step, ...] | None = ()
    depth: int = 0
    helpers: int = 0
    in_crowd: bool = False  # In a collection too large to be of anything but data or true models.
    is_borrowed: bool = False

    def then(self, label: str, step: Step | None, *, helper: bool = False, crowd: bool = False) -> _Place:
        steps = None if step is None or self.steps is None else (*self.steps, step)
        path = f"{self.path}.{label}" if self.path and label else self.path or label
        borrowed = self.is_borrowed or (step is not None and step[0] is getattr)
        return _Place(path, steps, self.depth + 1, self.helpers + helper, crowd, borrowed)


class Contents:
    def __init__(self, model: object, in_module: bool, has_row: Callable[[object], bool]) -> None:
        self.model, self.in_module, self.has_row = model, in_module, has_row
        self.models: list[SubModel] = []
        self.empty_places: list[Link] = []  # Where the model may put a sub-model later.
        self.modules: list[tuple[str, Ref]] = []  # Those whose weights are the model's own.
        self.parameters: list[tuple[str, Ref]] = []  # Those that are in no module.
        self.methods = 0  # How many bound methods the search has come across.
        self.kept = KeptMethods()
        self.matrices = False  # Whether it keeps NumPy matrices, and so probably computes outside torch.
        self.seen = {id(model): model}

    def count(self) -> int:
        return len(self.models) + len(self.modules) + len(self.parameters) + self.methods

    def hold_all(self, module: Any, path: str) -> None:
        self.modules += [(f"{name}." if name else "", ref(inner)) for name, inner in module.named_modules(prefix=path)]


class Search:
    def __init__(self, clock: object) -> None:
        self._clock = clock  # Callable, but recording it would never end.
        self.kinds = Kinds()
        self.without_models: dict[int, object] = {}  # Holds the objects too, so that no id is used twice.
        self._budget = 0
        self._parameter = torch.nn.Parameter if (torch := loaded_torch()) else ()

    def is_model(self, thing: object) -> bool:
        kind = self.kinds[type(thing)]
        return thing is not self._clock and bool(kind.entries_of(thing) or kind.adapter.wraps or kind.adapter.stages)

    def contents(self, model: Any, compiled: bool, has_row: Callable[[object], bool]) -> Contents:
        """A module inside it that `has_row` refuses is part of the model, with all its weights."""
        kind = self.kinds[type(model)]
        found = Contents(model, kind.is_module, has_row)
        if compiled:
            found.hold_all(model, "")
            return found
        declared = state_of(model).get("model_dependencies", kind.class_state.get("model_dependencies"))
        if declared is not None and has_method(declared, "items"):
            found.seen[id(declared)] = declared
            for key, child in declared.items():
                if self.is_model(child):
                    steps: list[Step] = [(getattr, "model_dependencies"), (dict.get, key)] * (type(declared) is dict)
                    found.models.append(SubModel(str(key), child, Link(steps, ref(child)), is_dependency=True))
        self._inside(found, model, kind, _Place())
        if not kind.is_module:
            self._add_captured(found, kind)
            found.empty_places = unmade_clients(model, kind)
        return found

    def follow(self, thing: object, path: str) -> object:
        for label in path.split(".") if path else ():
            kind = self.kinds[type(thing)]
            members = items_of(thing, 0, None) if kind.is_collection else attributes_of(thing, kind)
            modules = state_of(thing).get("_modules", {}) if kind.is_module else {}
            thing = {**{member.label: member.value for member in members}, **modules}.get(label)
        return thing

    def _inside(self, found: Contents, thing: Any, kind: Kind, place: _Place, helper: bool = False) -> None:
        if kind.is_module:
            found.modules.append((place.path and f"{place.path}.", ref(thing)))
        if (children := _children_by_adapter(thing, kind)) is not None:
            members = self._adapted(found, thing, children, place)
        else:
            members = attributes_of(thing, kind) + (items_of(thing, 0, _PROBE) if kind.is_collection else [])
            for label, child in list(thing._modules.items()) if kind.is_module else ():
                inner = place.then(label, (submodule, label))
                if (child_kind := self.kinds[type(child)]).entries and found.has_row(child):
                    self._add_model(found, child, inner)
                elif child_kind.is_module:
                    self._open(found, child, child_kind, inner)
        for label, step, member in members:
            if kind.is_module or not place.depth:
                self._budget = _PROBE
            keeps_method = self._visit(found, member, place.then(label, step, helper=helper))
            for name, value in list(state_of(thing).items()) if keeps_method else ():
                if value is member and not _is_own_entry(thing, kind, name, member):
                    found.kept.places.append((state_of(thing), name))

    def _adapted(self, found: Contents, thing: Any, children: list[tuple[str, Any]], place: _Place) -> list[Member]:
        """The children that an adapter gave. Those that are to have no row are searched at once."""
        members = []
        steps = steps_within(thing, self.kinds) if children else {}
        for label, child in children:
            step = (along, steps[id(child)]) if id(child) in steps else None
            if type(function := child.func if type(child) is partial else child) is FunctionType:
                keywords = child.keywords if child is not function else {}
                for name, value in {**captured(function), **keywords}.items():
                    self._budget = _PROBE
                    self._visit(found, value, replace(place.then(name, None, helper=True), is_borrowed=True))
            elif label:
                members.append(Member(label, step, child))
            elif id(child) not in found.seen and type(child) not in SCALARS:
                found.seen[id(child)] = child
                self._inside(found, child, self.kinds[type(child)], place.then("", step))
        return members

    def _add_captured(self, found: Contents, kind: Kind) -> None:
        """Torch models and adapted objects that the user's methods refer to, such as a global client."""
        bases = kind.cls.__mro__ if kind.is_adapted else ()  # A framework's entries call what it leaves to the user.
        hooks = sorted({name for base in bases for name in vars(base).get("__abstractmethods__", ())})
        for entry in dict.fromkeys([*kind.entries, *hooks]):
            method = getattr(kind.cls, entry, None)  # Through any patch on the class.
            if type(method) is FunctionType and package_of(method) not in integrated_packages():
                for name, value in captured(method, kind.cls).items():
                    other, place = self.kinds[type(value)], _Place(name, None, is_borrowed=True)
                    if other.is_module and _has_parameters(value) and self.is_model(value):
                        self._add_model(found, value, place)
                    elif other.is_adapted and not other.is_module:
                        self._consider(found, value, place)

    def _visit(self, found: Contents, thing: Any, place: _Place) -> bool:
        """Gives whether `thing` is a bound method or a tuple with one, which only its container can replace."""
        if type(thing) is StandIn:
            thing = original_of(thing)
        methods = found.methods
        if type(thing) is MethodType:
            found.methods += 1
            self._consider(found, thing.__self__, place.then("", (getattr, "__self__"), crowd=place.in_crowd))
            return True
        if type(thing) is partial and place.depth <= _MAX_NESTING:
            for label, part in [("", "func"), ("args", "args"), ("keywords", "keywords")]:
                self._visit(found, getattr(thing, part), place.then(label, (getattr, part), crowd=place.in_crowd))
            if found.methods > methods:
                found.kept.partials.append(thing)
            return False
        self._consider(found, thing, place)
        return id(thing) in found.kept.tuples

    def _consider(self, found: Contents, thing: Any, place: _Place) -> None:
        """Behind a helper or in a crowd, a method as common as `encode` or `__call__` does not make a model."""
        kind = self.kinds[type(thing)]
        if (stands_for := kind.adapter.stands_for) and (inner := stands_for(thing)) is not thing:
            thing, kind = inner, self.kinds[type(inner)]
            place = replace(place, steps=place.steps and (*place.steps, (_apply, stands_for)))
        is_near = not (place.helpers or place.in_crowd)
        if kind.may_be_model and self.is_model(thing) and (kind.is_surely_model or is_near):
            # A layer may keep the network that it is part of in a list, so that torch does not register it.
            if found.in_module and kind.is_module and any(module is found.model for module in thing.modules()):
                return
            if not kind.is_module or found.has_row(thing):
                self._add_model(found, thing, place)
            elif not (place.is_borrowed and id(thing) in found.seen):
                self._open(found, thing, kind, place)
        elif issubclass(kind.cls, self._parameter):
            if not found.in_module:  # A module's own are in `_parameters`.
                found.parameters.append((place.path, ref(thing)))
        elif kind.cls is ndarray:
            found.matrices |= not found.in_module and thing.ndim > 1 and thing.dtype.kind == "f"
        else:
            self._open(found, thing, kind, place)

    def _add_model(self, found: Contents, model: object, place: _Place) -> None:
        if model is not found.model:
            found.models.append(SubModel(place.path, model, Link(place.steps or (), ref(model)), place.is_borrowed))

    def _open(self, found: Contents, thing: Any, kind: Kind, place: _Place) -> None:
        """Search a container, a record, a helper object, or a module that has no row."""
        is_helper = not (kind.is_module or kind.is_collection or kind.is_record)
        if is_helper and (found.in_module or place.in_crowd or not kind.may_be_model or place.helpers >= _MAX_HELPERS):
            return
        if id(thing) in found.seen or kind.is_compiled:
            if kind.is_module and kind.entries and thing is not found.model:
                found.hold_all(thing, place.path)
            found.methods += id(thing) in found.kept.tuples  # Each place that holds it must get its twin.
            return
        if id(thing) in self.without_models or (place.depth > _MAX_NESTING and not kind.is_module):
            return
        found.seen[id(thing)] = thing
        before = found.count()
        if kind.is_collection and not kind.is_module:
            self._collection(found, thing, kind, place)
        else:
            self._inside(found, thing, kind, place, is_helper)
        if place.depth == 1 and not (found.in_module and kind.is_record) and before == found.count():
            self.without_models[id(thing)] = thing

    def _collection(self, found: Contents, thing: Any, kind: Kind, place: _Place) -> None:
        position, crowd = 0, builtin_base(thing).__len__(thing) > _PROBE
        while self._budget > 0 and (items := items_of(thing, position, self._budget)):
            position += len(items)
            for label, step, item in items:
                before = len(found.models)
                self._budget -= 1
                if type(item) not in (int, float, str) and self._visit(
                    found, item, place.then(label, step, crowd=crowd)
                ):
                    if step and issubclass(kind.cls, dict | list | deque):
                        found.kept.places.append((thing, step[1]))
                    elif kind.cls is tuple or "_fields" in vars(kind.cls):
                        found.kept.tuples[id(thing)] = thing
                if len(found.models) > before:
                    self._budget = _PROBE
                elif self._budget <= 0:
                    return


def has_method(thing: object, name: str) -> bool:
    return callable(state_of(thing).get(name)) or is_method(class_attribute(type(thing), name))


def _children_by_adapter(thing: object, kind: Kind) -> list[tuple[str, object]] | None:
    try:
        return list(kind.adapter.children(thing)) if kind.adapter.children else None
    except (AttributeError, LookupError) as error:  # Another version of the library may keep them elsewhere.
        warnings.warn(
            f"the adapter of {kind.cls.__name__} failed, so its attributes are searched: {error!r}", stacklevel=1
        )
        return None


def _apply(thing: object, function: Callable[[object], object]) -> object:
    return function(thing)


def _has_parameters(module: Any) -> bool:
    return any(inner._parameters for inner in module.modules())


def _is_own_entry(thing: object, kind: Kind, label: str, member: object) -> bool:
    """Such a method takes a patch where it is, if it is not one already."""
    method = original_of(member)
    return type(method) is MethodType and method.__self__ is thing and label in (*kind.entry_names, "_call_impl")
