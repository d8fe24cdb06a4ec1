"""The tree of call paths, and the routes along it that make a repeated call one dictionary lookup."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from graphprof.core.recording import NO_PARENT, Metering, Path, Run, Timing

FLAG_BITS = 4
OTHER_SHAPES = "other shapes"
_SPARE_PATHS = 10_000
_PATHS_PER_NODE = 8
Key = tuple[int, int, str]  # parent, node, shapes


class Site:
    """One way into a node. A stage or section runs on behalf of the model around it."""

    __slots__ = ("is_model", "layer", "method", "node")

    def __init__(self, node: int, method: str, is_model: bool) -> None:
        self.node, self.method, self.is_model = node, method, is_model
        self.layer: Any = None  # The model, where its wrapper looks up shortcuts.


class Place:
    """A call path, with the model that is running there and those of its methods that are in progress."""

    __slots__ = (
        "announces",
        "borrowed",
        "methods",
        "model",
        "node",
        "path",
        "routes",
        "shortcuts",
        "slot",
        "steps",
        "way_in",
    )

    def __init__(self, path: int, node: int, model: int, methods: tuple[str, ...], announces: bool = True) -> None:
        self.path, self.node = path, node
        self.model, self.methods = model, methods
        self.slot = path << FLAG_BITS
        self.borrowed = False
        # Setting the context variable is a third of a call's cost, and only other threads and tasks need
        # it. So a torch layer leaves it out, unless it has been seen to start one.
        self.announces = announces
        self.steps: dict[object, Place] = {}
        self.routes: dict[Site, Place] = {}  # The steps that need no decision.
        self.shortcuts: dict[Any, Place] = {}  # Those of them that do not announce, by layer.
        self.way_in: tuple[dict[Any, Place], Site] | None = None

    def announce(self) -> None:
        self.announces = True
        if self.way_in is not None:
            shortcuts, site = self.way_in
            shortcuts.pop(site.layer, None)

    def continues(self, site: Site) -> bool:
        """Another method of the running model is the same call; one already in progress is recursion."""
        return self.model == site.node and site.method not in self.methods

    def with_method(self, method: str) -> Place:
        if method not in self.steps:
            self.steps[method] = Place(self.path, self.node, self.model, (*self.methods, method))
        return self.steps[method]


class PathTable:
    """Numbers the paths as they first occur.

    Branching can reach exponentially many. Past a budget that follows the model's size, a new path borrows
    the first one between the same two nodes, so every figure of a node or an edge stays exact.
    """

    def __init__(self, nodes: int) -> None:
        self.keys: list[Key] = []
        self.depths: list[int] = []
        self.top = Place(NO_PARENT, NO_PARENT, NO_PARENT, ())
        self.layers: dict[Any, Site] = {}
        self._with_shortcuts: set[Place] = set()
        self._budget = _SPARE_PATHS + _PATHS_PER_NODE * nodes
        self._index: dict[Key, int] = {}
        self._lenders: dict[Key, int] = {}
        self._lent_up_to = 0
        self._borrowed: dict[tuple[int, int, int, tuple[str, ...]], Place] = {}

    def allow(self, nodes: int) -> None:
        self._budget += _PATHS_PER_NODE * nodes

    def add_route(self, caller: Place, site: Site, place: Place) -> None:
        caller.routes[site] = place
        if site.layer is not None and not place.announces:
            self._with_shortcuts.add(caller)
            caller.shortcuts[site.layer], place.way_in = place, (caller.shortcuts, site)

    def forget_layers(self) -> None:
        while self.layers:
            self.layers.popitem()[1].layer = None
        while self._with_shortcuts:
            self._with_shortcuts.pop().shortcuts.clear()

    def step(self, caller: Place, site: Site, shapes: str) -> Place:
        """Find a step that `caller.steps` lacks. The recorder's lock must be held."""
        model, methods = (site.node, (site.method,)) if site.is_model else (caller.model, caller.methods)
        key = caller.path, site.node, shapes
        if len(self.keys) >= self._budget and key not in self._index:
            key = caller.path, site.node, shapes and OTHER_SHAPES
            if (lender := self._lender(key)) is not None:
                lent = lender, site.node, model, methods
                place = self._borrowed.get(lent) or self._borrowed.setdefault(lent, Place(*lent))
                place.borrowed = True
                return place
        path = self._index.get(key)
        if path is None:
            path, depth = len(self.keys), 0 if caller is self.top else self.depths[caller.path] + 1
            # These change together: an interrupt lands only at a call, a loop or, in Python 3.10, a branch.
            self._index[key] = path
            self.depths += (depth,)
            self.keys += (key,)
        place = Place(path, site.node, model, methods, site.method != "forward")
        return caller.steps.setdefault((site, key[2]) if shapes else site, place)

    def _lender(self, key: Key) -> int | None:
        """The first path between the same two nodes."""

        def edge(parent: int, node: int, shapes: str) -> Key:
            return NO_PARENT if parent == NO_PARENT else self.keys[parent][1], node, shapes

        for path in range(self._lent_up_to, len(self.keys)):
            self._lenders.setdefault(edge(*self.keys[path]), path)
        self._lent_up_to = len(self.keys)
        return self._lenders.get(edge(*key))


def used_paths(
    keys: list[Key], timings: list[Timing], meterings: dict[int, Metering], timeline: tuple[Run, ...]
) -> tuple[tuple[Path, ...], tuple[Run, ...]]:
    """The paths that have figures, renumbered. The table also holds those of runs that were reset or are in flight."""
    untimed, unmetered = Timing(), Metering()
    timings = timings + [untimed] * (len(keys) - len(timings))
    paths = [Path(*key, timings[index], meterings.get(index, unmetered)) for index, key in enumerate(keys)]
    unused = {index for index in set(range(len(keys))).difference(meterings) if timings[index] == untimed}
    for run in timeline if unused else ():
        unused.difference_update(run.path)
    for index in reversed(range(len(keys)) if unused else ()):
        if index not in unused:
            unused.discard(keys[index][0])
    if not unused:
        return tuple(paths), timeline
    kept = [index for index in range(len(keys)) if index not in unused]
    moved = {old: new for new, old in enumerate([NO_PARENT, *kept], NO_PARENT)}
    timeline = tuple(replace(run, path=tuple(map(moved.__getitem__, run.path))) for run in timeline)
    return tuple(replace(paths[index], parent=moved[keys[index][0]]) for index in kept), timeline
