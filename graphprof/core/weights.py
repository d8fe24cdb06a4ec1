"""The distinct weights below any nodes, however they are shared or tied."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from graphprof.core.forest import Forest
from graphprof.core.graph import Dag
from graphprof.core.recording import NO_PARENT, Weight

Size = Literal["params", "trainable", "pruned", "idle", "param_bytes", "buffer_bytes"]
_PARAMETERS = ("trainable", "frozen")
_SIZES: dict[Size, tuple[str, tuple[str, ...]]] = {  # The field to add up, and the kinds of weight that count.
    "params": ("elements", _PARAMETERS),
    "trainable": ("elements", ("trainable",)),
    "pruned": ("pruned", _PARAMETERS),
    "idle": ("idle", _PARAMETERS),
    "param_bytes": ("bytes", _PARAMETERS),
    "buffer_bytes": ("bytes", ("buffer",)),
}


def _amounts(weights: Sequence[Weight], size: Size) -> list[int]:
    field, kinds = _SIZES[size]
    return [getattr(weight, field) if weight.kind in kinds else 0 for weight in weights]


def total_sizes(weights: Sequence[Weight]) -> dict[Size, int]:
    return {size: sum(_amounts(weights, size)) for size in _SIZES}


def owned_params(weights: Sequence[Weight], node_count: int) -> list[int]:
    """For each node. A tied parameter belongs to its first holder."""
    return _add_up(weights, "params", [weight.nodes[0] for weight in weights], node_count)


def _add_up(weights: Sequence[Weight], size: Size, places: Sequence[int], length: int) -> list[int]:
    sums = [0] * length
    for place, amount in zip(places, _amounts(weights, size), strict=True):
        sums[place] += amount
    return sums


class WeightSums:
    """The DAG is cut into trees: a node with several parents starts one, and a tied weight is one by itself.

    Each tree is summed once, and each node knows the other trees below it. So the work follows the amount of
    sharing, where a search from every node would follow the square of the model.
    """

    def __init__(self, weights: Sequence[Weight], dag: Dag) -> None:
        self._weights = weights
        self._node_count = len(dag.parents)
        self._sums: dict[Size, list[int]] = {}
        self._trees_below: dict[int, set[int]] = {}
        self._places = []  # Where each weight is in the forest.
        parents = [own[0] if len(own) == 1 else NO_PARENT for own in dag.parents]
        for weight in weights:
            if len(weight.nodes) == 1:
                self._places.append(weight.nodes[0])
                continue
            self._places.append(len(parents))
            parents.append(NO_PARENT)
            for node in weight.nodes:
                self._trees_below.setdefault(node, set()).add(self._places[-1])
        self._forest = Forest(parents, [*dag.top_down, *range(self._node_count, len(parents))])

        for node in reversed(dag.top_down) if weights else ():
            is_shared = len(dag.parents[node]) > 1
            if is_shared or node in self._trees_below:
                trees = self._trees_below.get(node, set()) | ({node} if is_shared else set())
                for parent in dag.parents[node]:
                    self._trees_below.setdefault(parent, set()).update(trees)

    def below(self, nodes: Sequence[int], size: Size) -> int:
        """What the nodes and their descendants hold, with each weight counted once."""
        sums = self._within_trees(size)
        if len(nodes) == 1:  # The trees below one node cannot overlap, but those of several nodes can.
            return sum(map(sums.__getitem__, self._trees_below.get(nodes[0], ())), sums[nodes[0]])
        subtrees = {*nodes}
        for node in self._trees_below.keys() & subtrees:
            subtrees |= self._trees_below[node]
        return sum(map(sums.__getitem__, self._forest.outermost([*subtrees])))

    @cached_property
    def params_below(self) -> list[int]:
        """For each node."""
        params = self._within_trees("params")[: self._node_count]
        for node in self._trees_below:
            params[node] = self.below([node], "params")
        return params

    def _within_trees(self, size: Size) -> list[int]:
        """For each member of the forest, what lies below it in its own tree."""
        if size not in self._sums:
            own = _add_up(self._weights, size, self._places, len(self._forest.parents))
            self._sums[size] = self._forest.sum_below(own)
        return self._sums[size]
