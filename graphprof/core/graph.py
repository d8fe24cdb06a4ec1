"""The dependency DAG of a recording, and the parameters below each node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain

from graphprof.core.recording import NO_PARENT, Recording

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
        waiting = list(map(len, self.parents))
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


def outermost(members: Sequence[int], above: Sequence[int]) -> Sequence[int]:
    """The members of a forest that do not lie below another of them. `above` ends with an entry for NO_PARENT."""
    ancestors: set[int] = set()
    level = set(members)
    while level := set(map(above.__getitem__, level)) - ancestors:
        ancestors |= level
    if ancestors.isdisjoint(members):
        return members
    covered = dict.fromkeys(members, True) | {NO_PARENT: False}
    for member in members:
        steps = [above[member]]
        while steps[-1] not in covered:
            steps.append(above[steps[-1]])
        covered.update(dict.fromkeys(steps, covered[steps[-1]]))
    return [member for member in members if not covered[above[member]]]


class Holdings:
    """Distinct weights below any nodes, by one of the measures in `amounts`.

    What only one chain of parents leads to is summed up the tree once. Shared nodes and tied weights travel
    up as sets of units, so the work follows the amount of sharing and not the square of the model.
    """

    def __init__(self, recording: Recording, dag: Dag) -> None:
        weights = recording.weights or ()
        holders = [weight.nodes for weight in weights]
        self.amounts = {
            "params": [w.elements if w.kind != "buffer" else 0 for w in weights],
            "trainable": [w.elements if w.kind == "trainable" else 0 for w in weights],
            "pruned": [w.pruned if w.kind != "buffer" else 0 for w in weights],
            "param_bytes": [w.bytes if w.kind != "buffer" else 0 for w in weights],
            "buffer_bytes": [w.bytes if w.kind == "buffer" else 0 for w in weights],
        }
        self._dag, self._sums = dag, dict[str, list[int]]()
        self._units = [nodes[0] for nodes in holders]  # A weight's node or, if it is tied, a unit of its own.
        self.owned_params = _add_up(self.amounts["params"], self._units, len(dag.parents))
        self._above = [parents[0] if len(parents) == 1 else NO_PARENT for parents in dag.parents]
        self._shared: dict[int, set[int]] = {}
        for weight in [at for at, nodes in enumerate(holders) if len(nodes) > 1]:
            self._units[weight] = len(self._above)
            self._above.append(NO_PARENT)
            for node in holders[weight]:
                self._shared.setdefault(node, set()).add(self._units[weight])
        self._above.append(NO_PARENT)
        for node in reversed(dag.top_down) if holders else ():
            if node in self._shared or self._above[node] == NO_PARENT:
                parents = dag.parents[node]
                units = self._shared.get(node, set()) | ({node} if len(parents) > 1 else set())
                for parent in parents:
                    self._shared.setdefault(parent, set()).update(units)

    def _private(self, measure: str) -> list[int]:
        if measure not in self._sums:
            sums, above = _add_up(self.amounts[measure], self._units, len(self._above)), self._above
            for node in reversed(self._dag.top_down):
                sums[above[node]] += sums[node]
            self._sums[measure] = sums
        return self._sums[measure]

    def below(self, nodes: Sequence[int], measure: str) -> int:
        if len(nodes) == 1 and nodes[0] not in self._shared:
            return self._private(measure)[nodes[0]]
        units = set(nodes).union(*filter(None, map(self._shared.get, nodes)))
        counted = outermost(list(units), self._above) if len(nodes) > 1 else units
        return sum(map(self._private(measure).__getitem__, counted))

    @cached_property
    def params_below(self) -> list[int]:
        """For each node."""
        params = self._private("params")[: len(self.owned_params)]
        for node in self._shared:
            params[node] = self.below([node], "params")
        return params


def _add_up(amounts: Iterable[int], places: Iterable[int], size: int) -> list[int]:
    sums = [0] * size
    for amount, place in zip(amounts, places, strict=True):
        sums[place] += amount
    return sums


def declaration_counts(recording: Recording) -> list[int]:
    """By how many attribute paths each node is reached: the multiplier in other tools' parameter totals."""
    nodes = recording.nodes
    declared = list(chain.from_iterable(node.declares for node in nodes))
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
