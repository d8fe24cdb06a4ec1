"""The dependency DAG of a recording, and the parameters below each node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import add
from typing import NamedTuple

from graphprof.core.recording import Recording

Edge = tuple[int, int]


class Dag:
    """Takes edges in order of precedence and sets aside each one that would close a cycle."""

    def __init__(self, size: int, edges: Iterable[Edge]) -> None:
        self.children: list[list[int]] = [[] for _ in range(size)]
        self.parents: list[list[int]] = [[] for _ in range(size)]
        self.cycles: list[Edge] = []
        for source, target in dict.fromkeys(edges):
            if source == target or (self.children[target] and target in reach([source], self.parents)):
                self.cycles.append((source, target))
            else:
                self.children[source].append(target)
                self.parents[target].append(source)

    @cached_property
    def top_down(self) -> list[int]:
        waiting = [len(parents) for parents in self.parents]
        order = [node for node, count in enumerate(waiting) if not count]
        for node in order:
            for child in self.children[node]:
                waiting[child] -= 1
                if not waiting[child]:
                    order.append(child)
        return order


def reach(starts: Iterable[int], neighbours: Sequence[Sequence[int]]) -> set[int]:
    pending = list(starts)
    seen = set(pending)
    for node in pending:
        for other in neighbours[node]:
            if other not in seen:
                seen.add(other)
                pending.append(other)
    return seen


class Size(NamedTuple):
    params: int = 0
    trainable: int = 0
    pruned: int = 0
    param_bytes: int = 0
    buffer_bytes: int = 0


class Holdings:
    """Distinct weights below any nodes.

    What only one chain of parents leads to is summed up the tree once. Shared nodes and tied weights travel
    up as sets, so the work follows the amount of sharing and not the square of the model.
    """

    def __init__(self, recording: Recording, dag: Dag) -> None:
        self._parents = parents = dag.parents
        self.owned_params = [0] * len(parents)
        self._private = [[0] * len(Size._fields) for _ in parents]  # Tied weights follow the nodes in this list.
        self._shared: dict[int, set[int]] = {}
        for _, nodes, kind, _, elements, size, pruned, _ in recording.weights or ():
            sums = self._private[nodes[0]]
            if len(nodes) > 1:
                for node in nodes:
                    self._shared.setdefault(node, set()).add(len(self._private))
                self._private.append(sums := [0] * len(Size._fields))
            if kind == "buffer":
                sums[4] += size
            else:
                self.owned_params[nodes[0]] += elements
                sums[0] += elements
                sums[1] += elements if kind == "trainable" else 0
                sums[2] += pruned
                sums[3] += size
        for node in reversed(dag.top_down) if recording.weights else ():
            shared, above = self._shared.get(node, ()), parents[node]
            if len(above) == 1 and any(self._private[node]):
                self._private[above[0]] = list(map(add, self._private[above[0]], self._private[node]))
            for parent in above if shared or len(above) > 1 else ():
                self._shared.setdefault(parent, set()).update(shared, [node] if len(above) > 1 else ())

    def params_below(self, node: int) -> int:
        return self.below([node]).params if node in self._shared else self._private[node][0]

    def below(self, nodes: Sequence[int]) -> Size:
        units = set(nodes).union(*[self._shared[node] for node in nodes if node in self._shared])
        counted = [self._private[unit] for unit in units if len(nodes) < 2 or not self._inside(unit, units)]
        return Size._make(counted[0]) if len(counted) == 1 else Size(*map(sum, zip(*counted, strict=True)))

    def _inside(self, unit: int, units: set[int]) -> bool:
        """Whether the private sum of another of `units` already holds this one."""
        while unit < len(self._parents) and len(self._parents[unit]) == 1:
            unit = self._parents[unit][0]
            if unit in units:
                return True
        return False


def declaration_counts(recording: Recording) -> list[int]:
    """By how many attribute paths each node is reached: the multiplier in other tools' parameter totals."""
    nodes = recording.nodes
    declared = [child for node in nodes for child in node.declares]
    if len(set(declared)) == len(declared):
        return [1] * len(nodes)
    dag = Dag(len(nodes), ((index, child) for index, node in enumerate(nodes) for child in node.declares))
    cycles = set(dag.cycles)
    counts = [int(not parents) for parents in dag.parents]
    for index in dag.top_down:
        for child in nodes[index].declares:
            if (index, child) not in cycles:
                counts[child] += counts[index]
    return counts
