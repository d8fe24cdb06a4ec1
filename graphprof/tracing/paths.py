"""The tree of call paths. A path is one node under one chain of callers, and is what figures are kept for."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from graphprof.core.merge import add_generations
from graphprof.core.recording import NO_PARENT, Explanation, Generations, Metering, Path, Run, Timing

OTHER_SHAPES = "other shapes"
# In place of shapes, these mark the paths that only time a generation's phases.
PHASES = FIRST_PREFILL, LATER_PREFILL, DECODE = "first prefill", "later prefill", "decode"
_SPARE_PATHS = 10_000
_PATHS_PER_NODE = 8


class Site:
    """One way into a node. A stage or section is no model: it runs on behalf of the model around it."""

    __slots__ = ("is_model", "is_root", "method", "node")

    def __init__(self, node: int, method: str, *, is_model: bool, is_root: bool = False) -> None:
        self.node, self.method, self.is_model, self.is_root = node, method, is_model, is_root


class Route:
    """A path, with the model that is running there and those of its methods that are in progress."""

    __slots__ = ("children", "methods", "model", "next", "node", "path", "shapes", "site")

    def __init__(self, path: int, site: Site | None, shapes: str, model: int, methods: tuple[str, ...]) -> None:
        self.path, self.site, self.shapes, self.model, self.methods = path, site, shapes, model, methods
        self.node = site.node if site else NO_PARENT
        self.next: dict[tuple[Site, str] | str, Route] = {}
        self.children: dict[Site, Route] = {}  # Those of `next` that are ordinary calls: the tracer's cache.

    def continues(self, site: Site) -> bool:
        """Another method of the running model is the same call; one already in progress is recursion."""
        return self.model == site.node and site.method not in self.methods

    def with_method(self, method: str) -> Route:
        if method not in self.next:
            self.next[method] = Route(self.path, self.site, self.shapes, self.model, (*self.methods, method))
        return self.next[method]


class PathKey(NamedTuple):
    parent: int
    node: int
    shapes: str


class PathTable:
    """Numbers the paths as they first occur.

    Branching can reach exponentially many. Past a budget that follows the model's size, a new path joins the
    first one between the same two nodes, so every figure of a node or an edge stays exact.
    """

    def __init__(self) -> None:
        self.top = Route(NO_PARENT, None, "", NO_PARENT, ())
        self.nodes = 0
        self.lock = threading.RLock()
        self.generations: dict[int, Generations] = {}  # Those of timed calls, by path.
        self._paths: dict[PathKey, int] = {}
        self._first_between: dict[tuple[int, int, str], int] = {}
        self._shared_routes: dict[tuple[int, int, tuple[str, ...]], Route] = {}

    def snapshot(self) -> list[PathKey]:
        with self.lock:
            return list(self._paths)

    def add_generations(self, path: int, added: Generations) -> None:
        with self.lock:
            self.generations[path] = add_generations([self.generations.get(path, Generations()), added])

    def route(self, caller: Route, site: Site, shapes: str) -> Route:
        if (route := caller.next.get((site, shapes))) is not None:
            return route
        model, methods = (site.node, (site.method,)) if site.is_model else (caller.model, caller.methods)
        with self.lock:
            key = PathKey(caller.path, site.node, shapes)
            is_full = len(self._paths) >= _SPARE_PATHS + _PATHS_PER_NODE * self.nodes
            if is_full and key not in self._paths and shapes not in PHASES:
                key = key._replace(shapes=shapes and OTHER_SHAPES)
                if (path := self._first_between.get((caller.node, site.node, key.shapes))) is not None:
                    route = Route(path, site, key.shapes, model, methods)
                    return self._shared_routes.setdefault((path, model, methods), route)
            path = self._paths.setdefault(key, len(self._paths))
            self._first_between.setdefault((caller.node, site.node, key.shapes), path)
        return caller.next.setdefault((site, key.shapes), Route(path, site, key.shapes, model, methods))


def used_paths(
    keys: Sequence[PathKey],
    timings: Mapping[int, Timing],
    meterings: Mapping[int, Metering],
    timeline: tuple[Run, ...],
    explanations: Mapping[int, Explanation] = {},
) -> tuple[tuple[Path, ...], tuple[Run, ...]]:
    """The paths that have figures, renumbered. The table also holds those of runs that were reset or are in flight."""
    used = {*timings, *meterings, *explanations}.union(*(run.path for run in timeline))
    for index in reversed(range(len(keys))):
        if index in used:
            used.add(keys[index].parent)
    moved = {old: new for new, old in enumerate(sorted({NO_PARENT, *used}), NO_PARENT)}
    untimed, unmetered, unexplained = Timing(), Metering(), Explanation()
    paths = tuple(
        Path(
            moved[key.parent],
            key.node,
            key.shapes,
            timings.get(index, untimed),
            meterings.get(index, unmetered),
            explanations.get(index, unexplained),
        )
        for index, key in enumerate(keys)
        if index in used
    )
    return paths, tuple(replace(run, path=tuple(map(moved.__getitem__, run.path))) for run in timeline)
