"""Finding the models inside a model, once each, and naming them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from graphprof.capture.adapters import ENTRIES
from graphprof.capture.kinds import Kind, class_attribute, is_method, state_of
from graphprof.core.errors import unknown

MAX_NODES = 200_000
_PROBE = 2_000  # Items in a row without a model, after which an attribute counts as data.
_MAX_NESTING = 32


class Entry(NamedTuple):
    """Calling `holder.attribute` enters a node through `method`."""

    holder: Any
    attribute: str
    method: str


class Found:
    """A node while its object is alive. `holds` lists the modules and parameters whose weights are its own."""

    __slots__ = ("compiled", "declares", "entries", "holds", "model", "name", "opaque", "prefix", "type")

    def __init__(self, name: str, type_name: str, model: Any = None) -> None:
        self.name = name
        self.prefix = f"{name}."
        self.type = type_name
        self.model = model
        self.declares: list[int] = []
        self.entries: list[Entry] = []
        self.holds: list[tuple[str, Any]] = []
        self.compiled = False
        self.opaque = False


class Discovery:
    """Searches breadth first, so that a shared model gets its shortest name."""

    def __init__(self, clock: Any) -> None:
        self._clock = clock  # Callable, but recording it would never end.
        self.nodes: list[Found] = []
        self.roots: list[int] = []
        self._by_id: dict[int, int] = {}
        self._by_name: dict[str, int] = {}
        self._repeats: dict[str, int] = {}
        self._kinds: dict[type, Kind] = {}
        self._barren: dict[int, Any] = {}  # Holds the objects too, so that no id is used twice.
        self._searched = 0
        self._budget = 0
        torch = sys.modules.get("torch")
        self._parameter = torch.nn.Parameter if torch else ()

    def add_root(self, model: Any, name: str | None, methods: Iterable[str], *, alone: bool) -> None:
        if isinstance(model, type):
            raise TypeError(f"expected a model, not the class {model.__name__}: make an instance of it first")
        index = self._add(model, name or type(model).__name__, insist=name is not None)
        root = self.nodes[index]
        if alone:
            root.prefix = ""
        entered = {entry.attribute for entry in root.entries}
        root.entries += [Entry(model, m, m) for m in methods if m not in entered and has_method(model, m)]
        if index not in self.roots:
            self.roots.append(index)

    def add_dependency(self, name: str, model: Any) -> None:
        if not self._is_model(model):
            raise no_entry(f"dependency {name!r}", model)
        self.nodes[self.roots[0]].declares.append(self._add(model, name))

    def add_node(self, name: str, type_name: str, model: Any = None) -> int:
        if len(self.nodes) >= MAX_NODES:
            raise ValueError(f"more than {MAX_NODES:,} models, stages and sections: that is the limit")
        unique = name
        while unique in self._by_name:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unique = f"{name}~{self._repeats[name]}"
        self._by_name[unique] = len(self.nodes)
        self.nodes.append(Found(unique, type_name, model))
        return len(self.nodes) - 1

    def search(self) -> None:
        while self._searched < len(self.nodes):
            node = self.nodes[self._searched]
            self._searched += 1
            if node.model is not None:
                self._search_node(node)
        self._barren.clear()

    def depth(self) -> int:
        """About how deeply calls will nest: the longest chain of declarations that runs forward."""
        depths = [0] * len(self.nodes)
        for index, node in enumerate(self.nodes):
            for child in node.declares:
                if child > index and depths[child] <= depths[index]:
                    depths[child] = depths[index] + 1
        return max(depths)

    def knows(self, model: Any) -> bool:
        return id(model) in self._by_id

    def forget_models(self) -> None:
        for node in self.nodes:
            node.model, node.entries, node.holds = None, [], []

    def add_stage(self, path: str) -> None:
        """`path` is a method of a root, or follows a node's name or an attribute path from a root."""
        owner_path, _, method = path.rpartition(".")
        places = [(self.nodes[root], self._follow(self.nodes[root].model, owner_path)) for root in self.roots]
        if owner_path in self._by_name:
            named = self.nodes[self._by_name[owner_path]]
            places.insert(0, (named, named.model))
        places = [(node, holder) for node, holder in places if holder is not None]
        if not places:
            raise unknown(f"owner of the stage {path!r}:", owner_path, self._by_name)
        for node, holder in places:
            if has_method(holder, method):
                owner = self.nodes[self._by_id[id(holder)]] if id(holder) in self._by_id else node
                return self._add_stage(owner, holder, method, path)
        cls = type(places[0][1])
        raise unknown("stage", path, [path.removesuffix(method) + name for name in _public_methods(cls)])

    def _add_stage(self, owner: Found, holder: Any, method: str, name: str) -> None:
        for stage in map(self.nodes.__getitem__, owner.declares):
            if stage.type == "stage" and stage.entries[0].holder is holder and stage.entries[0].method == method:
                return
        owner.declares.append(self.add_node(name, "stage"))
        self.nodes[-1].entries.append(Entry(holder, method, method))

    def _follow(self, thing: Any, path: str) -> Any:
        for step in path.split(".") if path else ():
            kind = self._kind(thing)
            modules = state_of(thing).get("_modules", {}) if kind.is_module else {}
            thing = {**dict(_items(thing) if kind.is_collection else kind.attributes(thing)), **modules}.get(step)
        return thing

    def _kind(self, thing: Any) -> Kind:
        cls = type(thing)
        return self._kinds.get(cls) or self._kinds.setdefault(cls, Kind(cls))

    def _is_model(self, thing: Any) -> bool:
        kind = self._kind(thing)
        return thing is not self._clock and bool(kind.entries_of(thing) or kind.adapter.wraps or kind.adapter.stages)

    def _add(self, model: Any, name: str, insist: bool = False) -> int:
        """A `configuration_key` outranks `name`, unless the user gave that."""
        if id(model) in self._by_id:
            return self._by_id[id(model)]
        kind = self._kind(model)
        entries = [Entry(model, method, method) for method in kind.entries_of(model)]
        if kind.adapter.wraps:
            index = self._add(state_of(model)[kind.adapter.wraps], name, insist)
            self.nodes[index].entries += [entry._replace(method=f"wrapped {entry.method}") for entry in entries]
        else:
            key = state_of(model).get("configuration_key", kind.class_state.get("configuration_key"))
            index = self.add_node(key if type(key) is str and key and not insist else name, kind.cls.__name__, model)
            node = self.nodes[index]
            node.entries, node.opaque = entries, kind.adapter.opaque
            if kind.is_module:
                _enter_module(node, kind)
        self._by_id[id(model)] = index
        return index

    def _search_node(self, node: Found) -> None:
        model = node.model
        kind = self._kind(model)
        if node.compiled:
            node.holds += [(f"{name}." if name else "", module) for name, module in model.named_modules()]
            return
        for stage in kind.adapter.stages:
            if has_method(model, stage):
                self._add_stage(node, model, stage, node.prefix + stage)
        declared = state_of(model).get("model_dependencies", kind.class_state.get("model_dependencies"))
        if declared is not None and has_method(declared, "items"):
            for key, dependency in declared.items():
                if self._is_model(dependency):
                    node.declares.append(self._add(dependency, str(key)))
        self._search_inside(node, model, kind, "", {id(model), id(declared)}, 0)

    def _search_inside(self, node: Found, thing: Any, kind: Kind, path: str, seen: set[int], depth: int) -> None:
        if kind.is_module:
            node.holds.append((path, thing))
        if kind.adapter.children:
            members = list(kind.adapter.children(thing))
        else:
            members = kind.attributes(thing)
            if kind.is_module:
                members = [*thing.__dict__["_modules"].items(), *members]
            if kind.is_collection:
                members += _items(thing, 0, _PROBE)
        for label, member in members:
            if kind.is_module or not depth:
                self._budget = _PROBE
            self._visit(node, member, f"{path}{label}", seen, depth)
            if type(member) is MethodType and label in state_of(thing):
                self._add_alias(thing, label, member)

    def _add_alias(self, holder: Any, attribute: str, method: MethodType) -> None:
        """`self.embed = encoder.encode` was bound before any patch, so it needs one of its own."""
        if method.__self__ is not holder and id(method.__self__) in self._by_id:
            entries = self.nodes[self._by_id[id(method.__self__)]].entries
            name = getattr(method, "__name__", "")
            if any(entry.method == name for entry in entries):
                entries.append(Entry(holder, attribute, name))

    def _visit(self, node: Found, thing: Any, path: str, seen: set[int], depth: int) -> None:
        if type(thing) is MethodType:
            thing = thing.__self__
        kind = self._kind(thing)
        if (kind.is_module and kind.entries) or (kind.may_be_model and self._is_model(thing)):
            if thing is not node.model:
                node.declares.append(self._add(thing, node.prefix + path))
        elif issubclass(kind.cls, self._parameter):
            if not self._kind(node.model).is_module:  # A module's own are in `_parameters`.
                node.holds.append((path, thing))
        elif kind.is_module or kind.is_collection or kind.is_record:
            if id(thing) in seen or id(thing) in self._barren or (depth >= _MAX_NESTING and not kind.is_module):
                return
            seen.add(id(thing))
            before = len(node.declares) + len(node.holds)
            if kind.is_collection:
                self._search_collection(node, thing, path, seen, depth + 1)
            else:
                self._search_inside(node, thing, kind, f"{path}.", seen, depth + 1)
            if not depth and before == len(node.declares) + len(node.holds):
                self._barren[id(thing)] = thing

    def _search_collection(self, node: Found, thing: Any, path: str, seen: set[int], depth: int) -> None:
        position = 0
        while self._budget > 0 and (items := _items(thing, position, self._budget)):
            position += len(items)
            for label, item in items:
                before = len(node.declares)
                self._budget -= 1
                if type(item) not in (int, float, str):
                    self._visit(node, item, f"{path}.{label}", seen, depth)
                if len(node.declares) > before:
                    self._budget = _PROBE
                elif self._budget <= 0:
                    return


def _enter_module(node: Found, kind: Kind) -> None:
    """Add the ways into a torch module that bypass `forward` or run code around it."""
    state = node.model.__dict__
    node.compiled = kind.is_compiled or hasattr(state.get("forward"), "_torchdynamo_orig_callable")
    # The work of a hook, such as applying a pruning mask, is its module's.
    surrounded = state["_forward_pre_hooks"] or state["_forward_hooks"] or kind.rewrites_forward
    if state.get("_compiled_call_impl") is not None:  # After `module.compile()`.
        node.compiled = True
        node.entries = [entry for entry in node.entries if entry.method != "forward"]
        node.entries.append(Entry(node.model, "_compiled_call_impl", "forward"))
    elif node.entries and surrounded and not node.compiled:
        node.entries.append(Entry(node.model, "_call_impl", "__call__"))


def _items(collection: Any, start: int = 0, count: int = MAX_NODES) -> list[tuple[str, Any]]:
    """Some labelled items, read through the built-in type so that no override runs."""
    cls = type(collection)
    if issubclass(cls, dict):
        pairs = list(islice(dict.items(collection), start, start + count))
        return [(_label(key, position), value) for position, (key, value) in enumerate(pairs, start)]
    items = (list if issubclass(cls, list) else tuple).__getitem__(collection, slice(start, start + count))
    labels = class_attribute(cls, "_fields", ())[start:] or map(str, range(start, start + count))
    return list(zip(labels, items, strict=False))


def _label(key: Any, position: int) -> str:
    if type(key) in (str, int):
        return str(key)
    return str(state_of(key).get("_name_", position))  # An enum member's name.


def has_method(thing: Any, name: str) -> bool:
    return callable(state_of(thing).get(name)) or is_method(class_attribute(type(thing), name))


def _public_methods(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        if base.__module__ != "torch.nn.modules.module":
            yield from (n for n, member in vars(base).items() if type(member) is FunctionType and n[:2] != "__")


def are_roots(model: Any) -> bool:
    return isinstance(model, Mapping) and not Kind(type(model)).entries


def no_entry(what: str, model: Any, option: str = "methods=[...]") -> TypeError:
    if isinstance(model, FunctionType | MethodType):
        remedy = "decorate a function with profiler.section(name), or pass it to graphprof.profile()"
    elif isinstance(model, list | tuple):
        remedy = "pass several models as a dict of names to models"
    else:
        own = ", ".join(islice(_public_methods(type(model)), 8))
        remedy = f"name its method with {option}{f' (it has: {own})' if own else ''}"
    return TypeError(f"{what} ({type(model).__name__}) has no entry method ({', '.join(ENTRIES)}): {remedy}")


def discover(
    model: Any,
    name: str | None,
    dependencies: Mapping[str, Any] | None,
    stages: tuple[str, ...],
    methods: tuple[str, ...],
    clock: Any,
) -> Discovery:
    if name is not None and (not isinstance(name, str) or not name):
        raise TypeError(f"name must be text, not {name!r}")
    if dependencies is not None and not isinstance(dependencies, Mapping):
        raise TypeError(f"dependencies must map names to models, not be a {type(dependencies).__name__}")
    found = Discovery(clock)
    several = are_roots(model)
    if several and (name is not None or not model):
        raise ValueError("a mapping names its own roots: give at least one, and leave `name` out")
    for key, root in model.items() if several else [(name, model)]:
        found.add_root(root, None if key is None else str(key), methods, alone=not several)
    for key, dependency in (dependencies or {}).items():
        found.add_dependency(str(key), dependency)
    found.search()
    for stage in stages:
        found.add_stage(stage)
    roots = [found.nodes[root] for root in found.roots]
    for method in methods:
        if not any(entry.method == method for root in roots for entry in root.entries):
            raise unknown("method", method, _public_methods(type(roots[0].model)))
    for root in roots:
        if not root.entries and not any(found.nodes[child].type == "stage" for child in root.declares):
            raise no_entry(repr(root.name), root.model)
    return found
