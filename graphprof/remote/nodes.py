"""The nodes of other processes, as nodes at home. A model that is also at home, and every replica of one, share one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from graphprof.core.recording import Gap, Node, Recording, Weight
from graphprof.discovery.catalog import Catalog
from graphprof.patching.process import lock
from graphprof.tracing.paths import Site

DEPLOYMENT = "deployment"  # As the type of a node that is not its process's root, it only names another process.
# Gives the node at home of the model that another process knows by some name, if there is one.
Lookup = Callable[[str], int | None]


class RemoteNodes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._by_name: dict[tuple[str, str], int] = {}  # By the name that they asked for, and type.
        self._described: dict[int, Node] = {}
        self._sites: dict[int, Site] = {}
        self.reset()

    def __contains__(self, index: int) -> bool:
        """Whether only other processes have the node."""
        return index in self._described

    def __len__(self) -> int:
        return len(self._described)

    def reset(self) -> None:
        self._weights: dict[str, Weight] = {}
        self._attention = self._other_workers = False
        self._outside_ops: set[str] = set()

    def add(self, name: str, type_name: str) -> int:
        with lock:
            if (index := self._by_name.get((name, type_name))) is None:
                index = self._by_name[name, type_name] = self._catalog.add_node(name, type_name, "remote")
                self._described[index] = Node(self._catalog.nodes[index].name, type_name)
        return index

    def site(self, index: int) -> Site:
        return self._sites.get(index) or self._sites.setdefault(index, Site(index, "remote", is_model=True))

    def amend(self, index: int, **fields: object) -> None:
        self._described[index] = replace(self._described[index], **fields)

    def take_in(self, recording: Recording, root: int, lookup: Lookup) -> tuple[list[int], list[Gap]]:
        """Gives the node at home of each of the recording's, whose own root is `root` here, and its gaps."""
        nodes, at_home = recording.nodes, self._catalog.nodes
        declarers = {child: index for index, node in reversed(list(enumerate(nodes))) for child in node.declares}
        places = [root]
        for index, node in enumerate(nodes[1:], 1):
            above = declarers[index] if declarers.get(index, index) < index else 0
            name = _renamed(node.name, f"{nodes[above].name}.", at_home[places[above]].prefix)
            same = None if places[above] in self._described else self._catalog.by_name.get(name)
            if same is None or same in self._described:
                same = lookup(node.name)
            places.append(same if same is not None and at_home[same].type == node.type else self.add(name, node.type))
        for node, place in zip(nodes, places, strict=True):
            if node.type != DEPLOYMENT and (known := self._described.get(place)):
                own = [places[child] for child in node.declares if places[child] in self._described]
                declares = (*known.declares, *(child for child in own if child not in known.declares))
                described = replace(known, device=node.device, opaque=node.opaque) if place == root else node
                self._described[place] = replace(described, name=known.name, declares=declares)
        for weight in recording.weights or ():
            self._add_weight(weight, nodes, places)
        self._attention |= recording.attention
        self._other_workers |= recording.other_workers
        self._outside_ops.update(recording.outside_ops)
        names = {node.name: at_home[place].name for node, place in zip(nodes, places, strict=True)}
        return places, [replace(gap, node=names.get(gap.node, "")) for gap in recording.gaps]

    def _add_weight(self, weight: Weight, nodes: Sequence[Node], places: Sequence[int]) -> None:
        names = tuple(
            self._catalog.nodes[places[node]].prefix + name.removeprefix(f"{nodes[node].name}.")
            for name, node in zip(weight.names, weight.nodes, strict=True)
        )
        used = weight.used or (names[0] in self._weights and self._weights[names[0]].used)
        self._weights[names[0]] = replace(weight, names=names, nodes=tuple(places[n] for n in weight.nodes), used=used)

    def completed(self, recording: Recording) -> Recording:
        """With what only the other processes know. Nodes that came after the recording was begun are left out."""
        if not self._described:
            return recording
        nodes, count = list(recording.nodes), len(recording.nodes)
        for index, node in list(self._described.items()):
            if index < count:
                declares = tuple(child for child in node.declares if child < count)
                is_opaque = node.opaque or (nodes[index].opaque and nodes[recording.roots[0]].opaque)
                nodes[index] = replace(node, declares=declares, opaque=is_opaque)
        remote = {name: weight for name, weight in list(self._weights.items()) if max(weight.nodes) < count}
        weights = []
        for weight in recording.weights or ():
            copies = [copy for name in weight.names if (copy := remote.pop(name, None))]
            weights.append(replace(weight, used=True) if any(copy.used for copy in copies) else weight)
        return replace(
            recording,
            nodes=tuple(nodes),
            weights=None if recording.weights is None else (*weights, *remote.values()),
            attention=recording.attention or self._attention,
            other_workers=recording.other_workers or self._other_workers,
            outside_ops=tuple(sorted({*recording.outside_ops, *self._outside_ops})),
        )


def _renamed(name: str, old_prefix: str, new_prefix: str) -> str:
    return new_prefix + name.removeprefix(old_prefix) if name.startswith(old_prefix) else name
