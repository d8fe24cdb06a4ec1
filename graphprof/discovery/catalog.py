"""The nodes of one profiler: each model once, with a name, kept up to date as sub-models are replaced."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

from graphprof.discovery.kept import place_stand_ins
from graphprof.discovery.kinds import Kind
from graphprof.discovery.nodes import Build, Entry, Found, Link, Seen, in_declared_order
from graphprof.discovery.search import Contents, Search, SubModel, has_method
from graphprof.patching.standins import KeptMethods
from graphprof.tracing.objects import Ref, ref, state_of

MAX_NODES = 200_000
_MAX_BUILDS = 8  # Past this many in one place, models that differ in their shapes share a node.


class Catalog:
    """Searches breadth first, so that a shared model gets its shortest name."""

    def __init__(self, clock: object, layers: int | None) -> None:
        self.nodes: list[Found] = []
        self.roots: list[int] = []
        self.by_name: dict[str, int] = {}
        self.searcher = Search(clock)
        self._layers = layers
        self._by_id: dict[int, tuple[Ref, int]] = {}
        self._repeats: dict[str, int] = {}
        self._vacant: dict[tuple[str, str], list[int]] = {}  # By the name that they asked for, and type.
        self._unsearched: deque[int] = deque()
        self._borrowed: list[tuple[Found, SubModel]] = []
        self._keepers: list[tuple[Found, KeptMethods]] = []
        self._with_stand_ins: list[Ref] = []

    def index_of(self, model: object) -> int | None:
        known = self._by_id.get(id(model))
        return known[1] if known and known[0]() is model else None

    def is_new_model(self, thing: object) -> bool:
        return self.index_of(thing) is None and self.searcher.is_model(thing)

    def add_root(self, model: object, name: str | None, build: Hashable = None) -> int:
        """A root takes the node of a dead one that had the same name and `build`."""
        if isinstance(model, type):
            raise TypeError(f"expected a model, not the class {model.__name__}: make an instance of it first")
        own_name = (name_of := self.searcher.kinds[type(model)].adapter.name) and name_of(model)
        index = self.add_model(
            model, name or own_name or type(model).__name__, insist=name is not None, build=("root", build)
        )
        if index not in self.roots:
            self.roots.append(index)
        return index

    def add_node(self, name: str, type_name: str, shapes: Hashable = None) -> int:
        build = Build(name, type_name, shapes)
        vacant = self._vacant.get((name, type_name), [])
        if alike := [index for index in vacant if self.nodes[index].build == build] or vacant[_MAX_BUILDS - 1 :]:
            vacant.remove(index := alike[0])
            self.nodes[index] = Found(self.nodes[index].name, build)
            return index
        if len(self.nodes) >= MAX_NODES:
            raise ValueError(f"{name!r} is past the limit of {MAX_NODES:,} models and stages")
        self.nodes.append(Found(self._claim(name, len(self.nodes)), build))
        return len(self.nodes) - 1

    def rename(self, index: int, name: str) -> None:
        node = self.nodes[index]
        del self.by_name[node.name]
        node.name = self._claim(name, index)

    def _claim(self, name: str, index: int) -> str:
        unique = name
        while unique in self.by_name:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unique = f"{name}~{self._repeats[name]}"
        self.by_name[unique] = index
        return unique

    def add_model(self, model: Any, name: str, *, insist: bool = False, level: int = 0, build: Hashable = None) -> int:
        """A `configuration_key` outranks `name`, unless the user gave that."""
        if (index := self.index_of(model)) is not None:
            return index
        kind, reference = self.searcher.kinds[type(model)], ref(model)
        state, methods = state_of(model), kind.entries_of(model)
        if kind.adapter.wraps:
            inner = object.__getattribute__(model, kind.adapter.wraps)  # A property may hold it weakly.
            index = self.add_model(inner, name, insist=insist, build=build)
            node = self.nodes[index]
            node.entries = [*node.entries, *(Entry(index, reference, name, f"wrapped {name}") for name in methods)]
        else:
            key = state.get("configuration_key", kind.class_state.get("configuration_key"))
            name = key if type(key) is str and key and not insist else name
            type_name = kind.adapter.type_name(model) if kind.adapter.type_name else kind.cls.__name__
            index = self.add_node(name, type_name, (build, _parameter_shapes(model) if kind.is_module else ()))
            node = self.nodes[index]
            node.model, node.is_module, node.level = reference, kind.is_module, level * kind.is_module
            node.entries = [Entry(index, reference, name, name, name == kind.adapter.inner_entry) for name in methods]
            if kind.is_module:
                _enter_module(index, node, kind, state)
            self._unsearched.append(index)
        self._by_id[id(model)] = reference, index
        return index

    def add_stage(self, owner: Found, holder: object, method: str, name: str) -> None:
        for index in owner.given:
            stage = self.nodes[index]
            if stage.type == "stage" and stage.entries[0].method == method:
                if stage.entries[0].holder() is holder:
                    return
                if stage.build.name == name:  # The object that had the method has been replaced.
                    break
        else:
            index = self.add_node(name, "stage")
            owner.given += (index,)
            owner.declares += (index,)
        self.nodes[index].entries = [Entry(index, ref(holder), method, method)]

    def add_seen(self, caller: int, name: str, model: object, *, is_temporary: bool, replaces: object = None) -> None:
        """The next search of `caller` finds it, and no longer the model that it `replaces` or whose place it has."""
        node = self.nodes[caller]
        alive = {
            key: seen for key, seen in node.seen.items() if (old := seen.model()) is not None and old is not replaces
        }
        node.seen = {**alive, id(model) if is_temporary else name: Seen(node.prefix + name, ref(model))}

    def search(self) -> None:
        """Find all that is below the models added since the last search."""
        try:
            while self._unsearched or self._borrowed:
                while self._unsearched:
                    node = self.nodes[self._unsearched.popleft()]
                    self._declare(node, self._contents(node))
                self._declare_borrowed()
        finally:
            self.searcher.without_models.clear()

    def search_again(self, indices: Iterable[int]) -> None:
        """Catch up with the sub-models that these nodes have loaded or replaced."""
        contents = {index: self._contents(self.nodes[index]) for index in indices}
        lent = {
            node: self._keep_lent(node, found)
            for index, found in contents.items()
            if (node := self.nodes[index]).model() is not None
        }
        reached = in_declared_order(self.nodes, self.roots, borrowed=True)
        self._vacate([at for at, node in enumerate(self.nodes) if at not in reached and node.type != "section"])
        self.vacate_dead()
        for index, found in contents.items():
            if index in reached:
                self._declare(self.nodes[index], found)
        self.search()
        for node, (missing, links) in lent.items():
            node.borrows = tuple(at for at in dict.fromkeys(node.borrows + missing) if not self.nodes[at].vacant)
            watched = {tuple(link.steps) for link in node.links}
            node.links = [*node.links, *(link for link in links if link.steps and tuple(link.steps) not in watched)]

    def _keep_lent(self, node: Found, found: Contents | None) -> tuple[tuple[int, ...], Sequence[Link]]:
        """Unless something has taken its place, a missing model may only be in use, or unloaded for a while.

        The node borrows those. Gives them, and where it used to keep its models.
        """
        now = [self.index_of(sub.model) for sub in found.models] if found else []
        taken = [link for link in node.links if self._is_taken(link, node.model(), None in now)]
        gone = {*node.declares, *node.borrows}.difference(
            now, node.given, (self.index_of(link.target()) for link in taken)
        )
        node.declares = (*node.given, *(at for at in now if at is not None))
        node.borrows = tuple(at for at in sorted(gone) if self.nodes[at].model() is not None)
        return node.borrows, node.links

    def _is_taken(self, link: Link, holder: object, has_new_models: bool) -> bool:
        if not link.steps:
            return has_new_models
        return (thing := link.newcomer(holder)) is not None and self.index_of(thing) is None

    def vacate_dead(self) -> None:
        self._vacate([index for index, node in enumerate(self.nodes) if node.has_died()])

    def _vacate(self, indices: Sequence[int]) -> None:
        leaving = [index for index in indices if not self.nodes[index].vacant]
        for index in leaving:
            node = self.nodes[index] = self.nodes[index].vacated()
            self._vacant.setdefault((node.build.name, node.type), []).append(index)
        if leaving:
            self._by_id = {key: known for key, known in self._by_id.items() if not self.nodes[known[1]].vacant}
            for node in self.nodes:
                node.given = tuple(index for index in node.given if not self.nodes[index].vacant)

    def forget_models(self) -> None:
        self.nodes[:] = [node.vacated() for node in self.nodes]
        self._by_id, self._with_stand_ins, self._keepers, self._borrowed = {}, [], [], []
        self.searcher.kinds.clear()

    def _contents(self, node: Found) -> Contents | None:
        """None where there is nothing to look through, as in most layers."""
        model = node.model()
        kind = self.searcher.kinds[type(model)]
        if model is None or (
            kind.is_layer and not (node.compiled or node.seen or model._modules or kind.attributes(model))
        ):
            return None
        opens = self._layers is None or not node.is_module or node.level < self._layers
        found = self.searcher.contents(model, node.compiled, lambda module: opens or self.index_of(module) is not None)
        for seen in node.seen.values():
            if (sub := seen.model()) is not None:
                found.models.append(
                    SubModel(seen.name, sub, Link((), seen.model), is_borrowed=True, is_dependency=True)
                )
        return found

    def _declare(self, node: Found, contents: Contents | None) -> None:
        if (model := node.model()) is None:
            return
        if contents is None:
            node.declares, node.links, node.kept, node.held_modules = node.given, (), (), [("", node.model)]
            return
        adapter = self.searcher.kinds[type(model)].adapter
        for stage in adapter.stages if not node.compiled else ():
            if has_method(model, stage):
                self.add_stage(node, model, stage, node.prefix + stage)
        self._borrowed += [(node, sub) for sub in contents.models if sub.is_borrowed]
        node.declares = (*node.given, *(self._add_below(node, sub) for sub in contents.models if not sub.is_borrowed))
        node.links, node.kept = [*(sub.link for sub in contents.models), *contents.empty_places], ()
        node.held_modules, node.held_parameters = contents.modules, contents.parameters
        node.opaque = adapter.opaque or contents.matrices
        if contents.kept:
            self._keepers.append((node, contents.kept))

    def _add_below(self, node: Found, sub: SubModel) -> int:
        if sub.is_dependency:
            index = self.add_model(sub.model, sub.name)
        else:
            index = self.add_model(sub.model, node.prefix + sub.name, level=node.level + node.is_module)
        if node.is_temporary or id(sub.model) in node.seen:
            self.nodes[index].is_temporary = True
        return index

    def _declare_borrowed(self) -> None:
        """Keeping a model's method is no second path to its weights. It declares the model if nothing else does."""
        borrowed, self._borrowed = self._borrowed, []
        declared = {child for node in self.nodes if not node.vacant for child in node.declares} if borrowed else set()
        children: dict[Found, list[int]] = {}
        for node, sub in borrowed:
            children.setdefault(node, []).append(self._add_below(node, sub))
        for node, indices in children.items():
            node.borrows = tuple(dict.fromkeys(indices))
            node.declares += tuple(index for index in node.borrows if index not in declared and index not in self.roots)
            declared.update(indices)

    def place_stand_ins(self, tracer_id: int, guarded: Collection[int]) -> None:
        """For the methods that the searches since the last time found kept."""
        keepers, self._keepers = self._keepers, []
        if keepers:
            place_stand_ins(keepers, self.nodes, tracer_id, guarded)
            models = [*self._with_stand_ins, *(node.model for node, _ in keepers if node.kept)]
            self._with_stand_ins = list({id(model()): model for model in models}.values())

    def remove_stand_ins(self) -> None:
        """From where they were put, and from wherever the models have moved or copied them since."""
        models = [*self._with_stand_ins, *(node.model for node in self.nodes if not node.compiled)]
        for reference in models if self._with_stand_ins else ():
            if (model := reference()) is not None:
                self.searcher.contents(model, False, lambda module: self._layers is None).kept.remove_stand_ins()
        self.searcher.without_models.clear()

    def depth(self) -> int:
        """About how deeply calls will nest: the longest chain of declarations that runs forward."""
        depths = [0] * len(self.nodes)
        for index, node in enumerate(self.nodes):
            for child in node.declares:
                if child > index and depths[child] <= depths[index]:
                    depths[child] = depths[index] + 1
        return max(depths)


def _parameter_shapes(module: Any) -> Hashable:
    """A lazy parameter has no shape yet."""
    parameters = state_of(module).get("_parameters", {}).values()
    return tuple([p.shape for p in parameters if p is not None and not hasattr(p, "materialize")])


def _enter_module(index: int, node: Found, kind: Kind, state: dict[str, Any]) -> None:
    """Add the ways into a torch module that bypass `forward` or run code around it."""
    if state.get("_compiled_call_impl") is not None:  # After `module.compile()`.
        node.compiled = True
        others = [entry for entry in node.entries if entry.method != "forward"]
        node.entries = [Entry(index, node.model, "_compiled_call_impl", "forward"), *others]
    elif kind.is_compiled or hasattr(state.get("forward"), "_torchdynamo_orig_callable"):
        node.compiled = True
    elif node.entries and (state.get("_forward_pre_hooks") or state.get("_forward_hooks") or kind.rewrites_forward):
        # The work of a hook, such as applying a pruning mask, is its module's.
        node.entries = [Entry(index, node.model, "_call_impl", "__call__"), *node.entries]
