"""Finding the model at home that a pool's worker has a copy of. It is the one that the same name leads to."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace

from graphprof.discovery.captured import globals_named_by
from graphprof.discovery.catalog import Catalog
from graphprof.discovery.functions import FUNCTION_CALL

_MOST_FUNCTIONS = 100


class TaskNames:
    """holder: has the task's function, its arguments and what it captures."""

    def __init__(self, catalog: Catalog, holder: object) -> None:
        self._catalog, self._function = catalog, vars(holder)[FUNCTION_CALL]
        self._held = vars(holder)
        self._own = SimpleNamespace(**{**getattr(self._function, "__globals__", {}), **self._held})

    @functools.cached_property
    def _globals(self) -> object:
        """Those that the function's helpers name, in whatever module. The nearest use of a name decides."""
        named: dict[str, object] = {}
        for function in islice(_reachable(self._function), _MOST_FUNCTIONS):
            named = {**globals_named_by(function), **named}
        return SimpleNamespace(**named)

    def node_at(self, path: str) -> int | None:
        follow = self._catalog.searcher.follow
        if (model := follow(self._own, path)) is None:
            # A global that a method uses is named after the method's object, as in "self.ENCODER".
            head, _, rest = path.partition(".")
            model = follow(self._globals, rest if rest and head in self._held else path)
        return None if model is None else self._catalog.index_of(model)


def _reachable(start: object) -> Iterator[FunctionType]:
    """The functions that `start` may call by name, nearest first."""
    waiting, seen = [start], set[int]()
    for thing in waiting:
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if type(thing) is FunctionType:
            yield thing
            for value in globals_named_by(thing).values():
                is_module = type(value) is ModuleType
                waiting += [vars(value).get(name) for name in thing.__code__.co_names] if is_module else [value]
            waiting.append(vars(thing).get("__wrapped__"))
        elif type(thing) is functools.partial:
            waiting.append(thing.func)
        elif type(thing) is MethodType:
            waiting += [thing.__func__, thing.__self__]
        else:  # While attached, its `__call__` is a descriptor.
            cls = type(thing)
            waiting += [cls.__call__] if "__call__" in vars(cls) else []
            waiting += [member for member in vars(cls).values() if type(member) is FunctionType]
