"""From what the user gave to a catalog: the roots, dependencies, stages and methods, each checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import FunctionType, MethodType

from graphprof.core.errors import unknown
from graphprof.discovery.adapters import ENTRIES
from graphprof.discovery.catalog import Catalog
from graphprof.discovery.kinds import Kind
from graphprof.discovery.nodes import Entry
from graphprof.discovery.search import has_method


def are_roots(model: object) -> bool:
    return isinstance(model, Mapping) and not Kind(type(model)).entries


def no_entry(what: str, model: object, option: str = "methods=[...]") -> TypeError:
    if isinstance(model, FunctionType | MethodType):
        remedy = "decorate a function with profiler.section(name), or pass it to graphprof.profile()"
    elif isinstance(model, list | tuple):
        remedy = "pass several models as a dict of names to models"
    else:
        own = ", ".join(islice(_public_methods(type(model)), 8))
        remedy = f"name its method with {option}{f' (it has: {own})' if own else ''}"
    return TypeError(f"{what} ({type(model).__name__}) has no entry method ({', '.join(ENTRIES)}): {remedy}")


def _public_methods(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        if base.__module__ != "torch.nn.modules.module":
            yield from (n for n, member in vars(base).items() if isinstance(member, FunctionType) and n[:2] != "__")


def add_roots(catalog: Catalog, model: object, name: str | None, methods: Sequence[str]) -> None:
    if isinstance(model, Mapping) and are_roots(model):
        if name is not None or not model:
            raise ValueError("a mapping names its own roots: give at least one, and leave `name` out")
        for key, root in model.items():
            catalog.add_root(root, str(key))
    else:
        catalog.nodes[catalog.add_root(model, name)].prefix = ""
    roots = {index: catalog.nodes[index] for index in catalog.roots}
    for method in methods:
        owners = {index: root for index, root in roots.items() if has_method(root.model(), method)}
        if not owners:
            raise unknown("method", method, _public_methods(type(catalog.nodes[catalog.roots[0]].model())))
        for index, root in owners.items():
            if all(entry.attribute != method for entry in root.entries):
                root.entries = [*root.entries, Entry(index, root.model, method, method)]


def add_dependencies(catalog: Catalog, dependencies: Mapping[str, object]) -> None:
    for name, model in sorted(dependencies.items(), key=lambda pair: not catalog.searcher.is_model(pair[1])):
        if catalog.searcher.is_model(model):
            catalog.nodes[catalog.roots[0]].given += (catalog.add_model(model, str(name)),)
            continue
        catalog.search()  # An adapter may give it a row through another object, as spaCy's does for its parser.
        if (index := catalog.index_of(model)) is None:
            raise no_entry(f"dependency {str(name)!r}", model)
        catalog.rename(index, str(name))


def add_stage(catalog: Catalog, path: str) -> None:
    """`path` is a method of a root, or follows a node's name or an attribute path from a root."""
    owner_path, _, method = path.rpartition(".")
    roots = [catalog.nodes[root] for root in catalog.roots]
    places = [(root, catalog.searcher.follow(root.model(), owner_path)) for root in roots]
    if owner_path in catalog.by_name:
        named = catalog.nodes[catalog.by_name[owner_path]]
        places.insert(0, (named, named.model()))
    places = [(node, holder) for node, holder in places if holder is not None]
    if not places:
        raise unknown(f"owner of the stage {path!r}:", owner_path, catalog.by_name)
    for node, holder in places:
        if has_method(holder, method):
            index = catalog.index_of(holder)
            return catalog.add_stage(node if index is None else catalog.nodes[index], holder, method, path)
    cls = type(places[0][1])
    raise unknown("stage", path, [path.removesuffix(method) + name for name in _public_methods(cls)])


def require_entries(catalog: Catalog) -> None:
    for root in (catalog.nodes[index] for index in catalog.roots):
        if not root.entries and not any(catalog.nodes[child].type == "stage" for child in root.declares):
            raise no_entry(repr(root.name), root.model())
