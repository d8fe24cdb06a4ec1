"""The tree of call paths, and the routes along it that make a repeated call one dictionary lookup."""

from __future__ import annotations

from graphprof.core.recording import NO_PARENT, Metering, Path, Run, Timing

FLAG_BITS = 4
OTHER_SHAPES = "other shapes"
_SPARE_PATHS = 10_000
_PATHS_PER_NODE = 8


class Site:
    """One way into a node. A stage or section runs on behalf of the model around it."""

    __slots__ = ("is_layer", "is_model", "method", "node")

    def __init__(self, node: int, method: str, is_model: bool, is_layer: bool = False) -> None:
        self.node, self.method, self.is_model, self.is_layer = node, method, is_model, is_layer


class Place:
    """A call path, with the model that is running there and those of its methods that are in progress."""

    __slots__ = ("announces", "borrowed", "methods", "model", "path", "routes", "shortcuts", "slot", "steps", "way_in")

    def __init__(self, path: int, model: int, methods: tuple[str, ...], borrowed: bool = False) -> None:
        self.path, self.model, self.methods, self.borrowed = path, model, methods, borrowed
        self.slot = path << FLAG_BITS
        # Setting the context variable is a third of a call's cost, and only other threads and tasks need
        # it. So a torch layer leaves it out, unless it has been seen to start one.
        self.announces = True
        self.steps: dict[object, Place] = {}
        self.routes: dict[Site, Place] = {}  # The steps that need no decision.
        self.shortcuts: dict[Site, Place] = {}  # Those of them that do not announce.
        self.way_in: tuple[dict[Site, Place], Site] | None = None

    def add_route(self, site: Site, place: Place) -> None:
        self.routes[site] = place
        if not place.announces:
            self.shortcuts[site], place.way_in = place, (self.shortcuts, site)

    def announce(self) -> None:
        self.announces = True
        if self.way_in is not None:
            self.way_in[0].pop(self.way_in[1], None)

    def continues(self, site: Site) -> bool:
        """Another method of the running model is the same call; one already in progress is recursion."""
        return self.model == site.node and site.method not in self.methods

    def with_method(self, method: str) -> Place:
        if method not in self.steps:
            self.steps[method] = Place(self.path, self.model, (*self.methods, method))
        return self.steps[method]


class PathTable:
    """Numbers the paths as they first occur.

    Branching can reach exponentially many. Past a budget that follows the model's size, a new path borrows
    the first one between the same two nodes, so every figure of a node or an edge stays exact.
    """

    def __init__(self, nodes: int) -> None:
        self.keys: list[tuple[int, int, str]] = []  # parent, node, shapes
        self.depths: list[int] = []
        self.top = Place(NO_PARENT, NO_PARENT, ())
        self._budget = _SPARE_PATHS + _PATHS_PER_NODE * nodes
        self._index: dict[tuple[int, int, str], int] = {}
        self._lenders: dict[tuple[int, int, str], int] = {}
        self._borrowed: dict[tuple[int, int, tuple[str, ...]], Place] = {}

    def allow(self, nodes: int) -> None:
        self._budget += _PATHS_PER_NODE * nodes

    def step(self, caller: Place, site: Site, shapes: str) -> Place:
        """Find a step that `caller.steps` lacks. The recorder's lock must be held."""
        model, methods = (site.node, (site.method,)) if site.is_model else (caller.model, caller.methods)
        key = caller.path, site.node, shapes
        full = len(self.keys) >= self._budget and key not in self._index
        if full and shapes:
            key = caller.path, site.node, OTHER_SHAPES
        edge = NO_PARENT if caller is self.top else self.keys[caller.path][1], site.node, key[2]
        if full and edge in self._lenders:
            lent = self._lenders[edge], model, methods
            return self._borrowed.get(lent) or self._borrowed.setdefault(lent, Place(*lent, borrowed=True))
        if key not in self._index:
            # An interrupt lands only at a call, so these three change together.
            self._index[key], depth = (len(self.keys), 0 if caller is self.top else self.depths[caller.path] + 1)
            self.depths += [depth]
            self.keys += [key]
            self._lenders.setdefault(edge, self._index[key])
        place = Place(self._index[key], model, methods)
        place.announces = not site.is_layer
        return caller.steps.setdefault((site, key[2]) if shapes else site, place)


def used_paths(
    keys: list[tuple[int, int, str]], timings: list[Timing], meterings: dict[int, Metering], timeline: tuple[Run, ...]
) -> tuple[tuple[Path, ...], tuple[Run, ...]]:
    """The paths that have figures, renumbered. The table also holds those of runs that were reset or are in flight."""
    untimed, unmetered = Timing(), Metering()
    timings = timings + [untimed] * (len(keys) - len(timings))
    used = [timing != untimed or index in meterings for index, timing in enumerate(timings)]
    for run in timeline if not all(used) else ():
        for index in run.path:
            used[index] = True
    for index in reversed(range(len(keys))):
        if used[index] and keys[index][0] != NO_PARENT:
            used[keys[index][0]] = True
    moved, paths = {NO_PARENT: NO_PARENT}, list[Path]()
    for index, (parent, node, shapes) in enumerate(keys):
        if used[index]:
            moved[index] = len(paths)
            paths.append(Path(moved[parent], node, shapes, timings[index], meterings.get(index, unmetered)))
    if len(paths) < len(keys):
        timeline = tuple(run._replace(path=tuple(map(moved.__getitem__, run.path))) for run in timeline)
    return tuple(paths), timeline
