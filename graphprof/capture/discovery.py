"""Finding the models inside a model, once each, and naming them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from graphprof.capture.adapters import ENTRIES
from graphprof.capture.entries import Entry, aliases_of
from graphprof.capture.kinds import Kind, class_attribute, is_method, state_of
from graphprof.capture.search import Search
from graphprof.capture.standins import Kept, Socket
from graphprof.core.errors import unknown

MAX_NODES = 200_000


class Found:
    """A node while its object is alive. Most nodes never change most of these."""

    given: tuple[int, ...] = ()  # The stages and dependencies that it declares, which no search finds.
    holds: Sequence[tuple[str, Any]] = ()  # The modules whose weights are its own.
    parameters: Sequence[tuple[str, Any]] = ()  # Its parameters that are in no module.
    compiled = opaque = False

    def __init__(self, name: str, type_name: str, model: Any) -> None:
        self.name = name
        self.prefix = f"{name}."
        self.type = type_name
        self.model = model
        self.declares: tuple[int, ...] = ()

    @property
    def is_module(self) -> bool:
        return bool(self.holds) and self.holds[0][1] is self.model


class Discovery:
    """Searches breadth first, so that a shared model gets its shortest name."""

    def __init__(self, clock: Any) -> None:
        self._search = Search(clock)
        self.nodes: list[Found] = []
        self.roots: list[int] = []
        self._by_id: dict[int, int] = {}
        self._by_name: dict[str, int] = {}
        self._repeats: dict[str, int] = {}
        self._searched = 0
        self.entries: list[Entry] = []
        self._taken = 0
        self._stages: set[tuple[int, int, str]] = set()
        self._borrowed: list[tuple[Found, Any, str]] = []
        self._kept: dict[int, Kept] = {}  # By the id of the model.
        self._unresolved: list[Kept] = []

    def add_root(self, model: Any, name: str | None, methods: Iterable[str], *, alone: bool) -> None:
        if isinstance(model, type):
            raise TypeError(f"expected a model, not the class {model.__name__}: make an instance of it first")
        index = self._add(model, name or type(model).__name__, insist=name is not None)
        if alone:
            self.nodes[index].prefix = ""
        for method in methods:
            if has_method(model, method) and not any(e.node == index and e.attribute == method for e in self.entries):
                self.entries.append(Entry(index, model, method, method))
        if index not in self.roots:
            self.roots.append(index)

    def add_dependency(self, name: str, model: Any) -> None:
        if not self._search.is_model(model):
            raise no_entry(f"dependency {name!r}", model)
        self.nodes[self.roots[0]].given += (self._add(model, name),)

    def add_node(self, name: str, type_name: str, model: Any = None) -> int:
        if len(self.nodes) >= MAX_NODES:
            raise ValueError(f"{name!r} is past the limit of {MAX_NODES:,} models, stages and sections")
        unique = name
        while unique in self._by_name:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unique = f"{name}~{self._repeats[name]}"
        self._by_name[unique] = len(self.nodes)
        self.nodes.append(Found(unique, type_name, model))
        return len(self.nodes) - 1

    def search(self) -> None:
        while self._searched < len(self.nodes):
            for node in islice(self.nodes, self._searched, None):  # The list grows meanwhile.
                if node.model is not None:
                    self._search_node(node)
            self._searched = len(self.nodes)
            self._declare_borrowed()
        self._search.barren.clear()

    def _declare_borrowed(self) -> None:
        """Keeping a model's method is no second path to its weights. It declares the model if nothing else does."""
        borrowed, self._borrowed = self._borrowed, []
        declared = {child for node in self.nodes for child in node.declares} if borrowed else set()
        added: dict[Found, list[int]] = {}
        for node, model, name in borrowed:
            if (child := self._add(model, name)) not in declared and child not in self.roots:
                declared.add(child)
                added.setdefault(node, []).append(child)
        for node, children in added.items():
            node.declares += tuple(children)

    def search_again(self) -> None:
        """Catch up with sub-models that have been loaded or replaced since."""
        self._searched = 0
        self.search()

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
        self.entries, self._kept = [], {}
        for node in self.nodes:
            node.model, node.holds, node.parameters = None, (), ()

    def take_entries(self, recorder: int) -> list[Entry]:
        """The entries that have no patch yet, in the order to patch them. The first is the innermost.

        A method that is both a stage and a model's entry runs its stage inside the model's call.
        """

        def stages_first(entries: list[Entry]) -> list[Entry]:
            return sorted(entries, key=lambda entry: self.nodes[entry.node].model is not None)

        fresh = self.entries[self._taken :]
        aliases = aliases_of(self.entries, self._unresolved, recorder) if self._unresolved else []
        self.entries += aliases
        self._taken, self._unresolved = len(self.entries), []
        return stages_first(aliases) + stages_first(fresh)

    def remove_stand_ins(self) -> None:
        """From where they were put, and from wherever the models have moved or copied them since."""
        if any(type(entry.holder) is Socket for entry in self.entries):
            models = [node.model for node in self.nodes if node.model is not None]
            now = [self._search.contents(model, self._search.kinds[type(model)], None).kept for model in models]
            self._search.barren.clear()
            for kept in (*now, *self._kept.values()):
                kept.remove_stand_ins()

    def add_stage(self, path: str) -> None:
        """`path` is a method of a root, or follows a node's name or an attribute path from a root."""
        owner_path, _, method = path.rpartition(".")
        places = [(self.nodes[root], self._search.follow(self.nodes[root].model, owner_path)) for root in self.roots]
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
        if (key := (id(owner), id(holder), method)) not in self._stages:
            self._stages.add(key)
            owner.given += (self.add_node(name, "stage"),)
            owner.declares += owner.given[-1:]
            self.entries.append(Entry(owner.given[-1], holder, method, method))

    def _add(self, model: Any, name: str, insist: bool = False) -> int:
        """A `configuration_key` outranks `name`, unless the user gave that."""
        if id(model) in self._by_id:
            return self._by_id[id(model)]
        kind = self._search.kinds[type(model)]
        state, methods = state_of(model), kind.entries_of(model)
        if kind.adapter.wraps:
            index = self._add(state[kind.adapter.wraps], name, insist)
            self.entries += [Entry(index, model, method, f"wrapped {method}") for method in methods]
        else:
            key = state.get("configuration_key", kind.class_state.get("configuration_key"))
            index = self.add_node(key if type(key) is str and key and not insist else name, kind.cls.__name__, model)
            if kind.is_module:
                methods = self._enter_module(index, kind, state, methods)
            for method in methods:
                self.entries.append(Entry(index, model, method, method, method == kind.adapter.relay))
        self._by_id[id(model)] = index
        return index

    def _enter_module(self, index: int, kind: Kind, state: dict[str, Any], methods: list[str]) -> list[str]:
        """Add the ways into a torch module that bypass `forward` or run code around it. Gives the methods left."""
        node = self.nodes[index]
        if state.get("_compiled_call_impl") is not None:  # After `module.compile()`.
            node.compiled = True
            self.entries.append(Entry(index, node.model, "_compiled_call_impl", "forward"))
            return [method for method in methods if method != "forward"]
        if kind.is_compiled or ("forward" in state and hasattr(state["forward"], "_torchdynamo_orig_callable")):
            node.compiled = True
        elif methods and (state.get("_forward_pre_hooks") or state.get("_forward_hooks") or kind.rewrites_forward):
            # The work of a hook, such as applying a pruning mask, is its module's.
            self.entries.append(Entry(index, node.model, "_call_impl", "__call__"))
        return methods

    def _search_node(self, node: Found) -> None:
        model, search = node.model, self._search
        kind = search.kinds[type(model)]
        if node.compiled:
            node.holds = [(f"{name}." if name else "", module) for name, module in model.named_modules()]
            return
        if kind.is_layer and not (model._modules or kind.attributes(model)):  # As most nodes are.
            node.declares, node.holds = node.given, [("", model)]
            return
        for stage in kind.adapter.stages:
            if has_method(model, stage):
                self._add_stage(node, model, stage, node.prefix + stage)
        declares = list(node.given)
        declared = state_of(model).get("model_dependencies", kind.class_state.get("model_dependencies"))
        if declared is not None and has_method(declared, "items"):
            declares += [self._add(child, str(key)) for key, child in declared.items() if search.is_model(child)]
        contents = search.contents(model, kind, declared)
        for position, (path, child) in enumerate(contents.models):
            if position in contents.borrowed:
                self._borrowed.append((node, child, node.prefix + path))
            else:
                declares.append(self._add(child, node.prefix + path))
        node.declares, node.holds, node.parameters = tuple(declares), contents.holds, contents.parameters
        node.opaque = kind.adapter.opaque or contents.matrices
        if contents.kept:
            self._kept[id(model)] = contents.kept
            self._unresolved.append(contents.kept)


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
        if not any(entry.method == method and entry.node in found.roots for entry in found.entries):
            raise unknown("method", method, _public_methods(type(roots[0].model)))
    entered = {entry.node for entry in found.entries}
    for index, root in zip(found.roots, roots, strict=True):
        if index not in entered and not any(found.nodes[child].type == "stage" for child in root.declares):
            raise no_entry(repr(root.name), root.model)
    return found
