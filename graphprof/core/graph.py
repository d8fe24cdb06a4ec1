"""The dependency DAG: an edge from each node to what it calls or declares.

networkx is imported where it is first needed, since that takes longer than showing most reports does.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from graphprof.core.recording import Node

if TYPE_CHECKING:
    import networkx as nx

Edge = tuple[int, int]


class Dag:
    """Nodes are their positions in the recording. Edges that would close a cycle are set aside in `cycles`."""

    def __init__(self, nodes: Sequence[Node], calls: Iterable[Edge] = ()) -> None:
        calls = list(calls)
        declared = [(index, child) for index, node in enumerate(nodes) for child in node.declares]
        self.edges = list(dict.fromkeys(calls + declared))
        self.cycles: dict[Edge, None] = {}  # An ordered set.
        self.top_down: Sequence[int] = range(len(nodes))
        if any(source >= target for source, target in self.edges):  # Models are mostly found in this order.
            self._sort(calls)
        parents: list[list[int]] = [[] for _ in nodes]
        for source, target in self.edges:
            parents[target].append(source)
        self.parents = list(map(tuple, parents))

    def _sort(self, calls: list[Edge]) -> None:
        import networkx as nx

        graph = _graph(self.top_down, self.edges)
        try:
            self.top_down = list(nx.topological_sort(graph))
        except nx.NetworkXUnfeasible:
            self.cycles = dict.fromkeys(_closing_edges(graph, self.edges, calls))
            self.edges = [edge for edge in self.edges if edge not in self.cycles]
            graph.remove_edges_from(self.cycles)
            self.top_down = list(nx.topological_sort(graph))
        graph.clear()  # It refers to itself, so its three dicts for each node would wait for the collector.


def _graph(nodes: Iterable[int], edges: Iterable[Edge]) -> nx.DiGraph[int]:
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from(edges)
    return graph


def _closing_edges(graph: nx.DiGraph[int], edges: list[Edge], calls: list[Edge]) -> list[Edge]:
    """The edges within a cycle that point backwards, with callers put first: a declaration goes before a call does."""
    import networkx as nx

    component = {node: at for at, nodes in enumerate(nx.strongly_connected_components(graph)) for node in nodes}
    callers_first = reversed(list(nx.dfs_postorder_nodes(_graph((), calls))))
    rank = {node: at for at, node in enumerate(dict.fromkeys([*callers_first, *graph]))}
    return [(a, b) for a, b in edges if component[a] == component[b] and rank[a] >= rank[b]]


def reachable(starts: Iterable[int], edges: Iterable[Edge]) -> set[int]:
    """`starts`, and all that the edges lead to from them."""
    import networkx as nx

    sources = list(starts)
    return set(chain.from_iterable(nx.bfs_layers(_graph(sources, edges), sources)))


def declaration_counts(nodes: Sequence[Node]) -> list[int]:
    """By how many attribute paths each node is reached: the multiplier in other tools' parameter totals."""
    declared = [child for node in nodes for child in node.declares]
    if len(set(declared)) == len(declared):
        return [1] * len(nodes)
    dag = Dag(nodes)
    counts = [int(not parents) for parents in dag.parents]
    for index in dag.top_down:
        for child in nodes[index].declares:  # Not the edges: two attributes may hold one child.
            if (index, child) not in dag.cycles:
                counts[child] += counts[index]
    return counts
