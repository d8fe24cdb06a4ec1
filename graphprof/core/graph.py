"""The dependency DAG of a recording, and the parameters below each node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphprof.core.recording import Recording, Weight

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


def size_of(weights: Iterable[Weight]) -> Size:
    params = trainable = pruned = param_bytes = buffer_bytes = 0
    for weight in weights:
        if weight.kind == "buffer":
            buffer_bytes += weight.bytes
        else:
            params += weight.elements
            trainable += weight.elements if weight.kind == "trainable" else 0
            pruned += weight.pruned
            param_bytes += weight.bytes
    return Size(params, trainable, pruned, param_bytes, buffer_bytes)


def _add(sizes: list[Size]) -> Size:
    return sizes[0] if len(sizes) == 1 else Size(*map(sum, zip(*sizes, strict=True)))


class Holdings:
    """Distinct weights below any nodes.

    What only one chain of parents leads to is summed up the tree once. Shared nodes and tied weights travel
    up as sets, so the work follows the amount of sharing and not the square of the model.
    """

    def __init__(self, recording: Recording, dag: Dag) -> None:
        count = len(recording.nodes)
        self._dag = dag
        self.owned_params = [0] * count
        untied: list[list[Weight]] = [[] for _ in range(count)]
        self._private = [Size()] * count  # Tied weights follow the nodes in this list.
        self._shared: list[set[int]] = [set() for _ in range(count)]
        for weight in recording.weights or ():
            if weight.kind != "buffer":
                self.owned_params[weight.nodes[0]] += weight.elements
            if len(weight.nodes) == 1:
                untied[weight.nodes[0]].append(weight)
                continue
            for node in weight.nodes:
                self._shared[node].add(len(self._private))
            self._private.append(size_of([weight]))
        for node in reversed(dag.top_down()):
            sizes = [size_of(untied[node])] if untied[node] else []
            for child in dag.children[node]:
                self._shared[node] |= self._shared[child]
                if len(dag.parents[child]) > 1:
                    self._shared[node].add(child)
                else:
                    sizes.append(self._private[child])
            if sizes:
                self._private[node] = _add(sizes)

    def below(self, nodes: Sequence[int]) -> Size:
        units = set(nodes).union(*(self._shared[node] for node in nodes))
        return _add(
            [self._private[unit] for unit in units if len(nodes) < 2 or not self._inside(unit, units)]
        )

    def _inside(self, unit: int, units: set[int]) -> bool:
        """Whether the private sum of another of `units` already holds this one."""
        parents = self._dag.parents
        while unit < len(parents) and len(parents[unit]) == 1:
            unit = parents[unit][0]
            if unit in units:
                return True
        return False


def declaration_counts(recording: Recording) -> list[int]:
    """By how many attribute paths each node is reached: the multiplier in other tools' parameter totals."""
    nodes = recording.nodes
    dag = Dag(len(nodes), ((index, child) for index, node in enumerate(nodes) for child in node.declares))
    cycles = set(dag.cycles)
    counts = [int(not parents) for parents in dag.parents]
    for index in dag.top_down():
        for child in nodes[index].declares:
            if (index, child) not in cycles:
                counts[child] += counts[index]
    return counts
