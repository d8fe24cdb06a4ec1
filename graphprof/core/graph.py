"""The dependency DAG of a recording, and the parameters below each node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import add
from typing import NamedTuple

from graphprof.core.recording import Recording

Edge = tuple[int, int]


class Dag:
    """Sets aside the edges that would close a cycle, and of those rather a declaration than a call."""

    def __init__(self, size: int, called: Iterable[Edge], declared: Iterable[Edge]) -> None:
        calls = list(called)
        edges = list(dict.fromkeys([*calls, *declared]))
        self.children, self.parents = _neighbours(size, edges)
        self.cycles: list[Edge] = []
        self.top_down = self._sorted()
        if len(self.top_down) < size:
            group = _strong_components(self.children, self.parents)
            callers = _finishing_order(_neighbours(size, calls)[0], [source for source, _ in calls])
            rank = {node: at for at, node in enumerate(dict.fromkeys([*reversed(callers), *range(size)]))}
            self.cycles = [(a, b) for a, b in edges if group[a] == group[b] and rank[a] >= rank[b]]
            closing = set(self.cycles)
            self.children, self.parents = _neighbours(size, [edge for edge in edges if edge not in closing])
            self.top_down = self._sorted()

    def _sorted(self) -> list[int]:
        waiting = [len(parents) for parents in self.parents]
        order = [node for node, count in enumerate(waiting) if not count]
        for node in order:
            for child in self.children[node]:
                waiting[child] -= 1
                if not waiting[child]:
                    order.append(child)
        return order


def _neighbours(size: int, edges: Iterable[Edge]) -> tuple[list[list[int]], list[list[int]]]:
    children: list[list[int]] = [[] for _ in range(size)]
    parents: list[list[int]] = [[] for _ in range(size)]
    for source, target in edges:
        children[source].append(target)
        parents[target].append(source)
    return children, parents


def _finishing_order(children: list[list[int]], starts: Iterable[int]) -> list[int]:
    """The nodes as a depth-first search leaves them."""
    order, seen = [], set()
    stack = [(-1, iter(starts))]
    while stack:
        if (child := next((child for child in stack[-1][1] if child not in seen), None)) is None:
            order.append(stack.pop()[0])
        else:
            seen.add(child)
            stack.append((child, iter(children[child])))
    return order[:-1]


def _strong_components(children: list[list[int]], parents: list[list[int]]) -> dict[int, int]:
    """Kosaraju's algorithm. networkx has it, but takes longer to import than a report takes to show."""
    group: dict[int, int] = {}
    for leader in reversed(_finishing_order(children, range(len(children)))):
        pending = [leader]
        for node in pending:
            if node not in group:
                group[node] = leader
                pending += parents[node]
    return group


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
    dag = Dag(len(nodes), (), ((index, child) for index, node in enumerate(nodes) for child in node.declares))
    cycles = set(dag.cycles)
    counts = [int(not parents) for parents in dag.parents]
    for index in dag.top_down:
        for child in nodes[index].declares:
            if (index, child) not in cycles:
                counts[child] += counts[index]
    return counts
