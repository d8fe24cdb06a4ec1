"""A layered drawing of a directed graph, from left to right, by Sugiyama's method.

Each box gets the column after its last caller's. An edge that skips columns takes a place of its own in each, so no
edge runs behind a box. Columns are then ordered for few crossings, and boxes moved level with their neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, combinations
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from graphprof.core.graph import Edge

if TYPE_CHECKING:
    import networkx as nx

_SWEEPS = 8
_EDGE_HEIGHT = 0.3


class Place(NamedTuple):
    column: int
    y: float  # Of the middle, from the top of the drawing. A box with its margins is 1 high.


class Layout(NamedTuple):
    boxes: list[Place]
    routes: list[list[Place]]  # For each edge, a place in every column from its source's to its target's.
    height: float


def lay_out(count: int, edges: Sequence[Edge]) -> Layout:
    """Boxes are numbered from 0, callers first. An edge that closes a cycle runs from right to left."""
    import networkx as nx

    dag: nx.DiGraph[int] = nx.DiGraph()
    dag.add_nodes_from(range(count))
    for source, target in sorted(edges):
        dag.add_edge(*((target, source) if nx.has_path(dag, target, source) else (source, target)))
    column_of = {box: column for column, boxes in enumerate(nx.topological_generations(dag)) for box in boxes}

    graph: nx.DiGraph[int] = nx.DiGraph()  # With the places of long edges as nodes, numbered after the boxes.
    graph.add_nodes_from(range(count))
    routes = []
    for source, target in edges:
        left, right = sorted((source, target), key=column_of.__getitem__)
        between = dict(enumerate(range(column_of[left] + 1, column_of[right]), len(column_of)))
        column_of.update(between)
        route = [left, *between, right]
        nx.add_path(graph, route)
        routes.append(route if left == source else route[::-1])

    columns: list[list[int]] = [[] for _ in range(max(column_of.values()) + 1)]
    for node in sorted(column_of):
        columns[column_of[node]].append(node)
    heights = [1.0 if node < count else _EDGE_HEIGHT for node in range(len(column_of))]
    y = _levelled(graph, _ordered(graph, columns), heights)
    top = min(y[node] - heights[node] / 2 for node in y)
    places = [Place(column_of[node], y[node] - top) for node in range(len(y))]
    bottom = max(place.y + height / 2 for place, height in zip(places, heights, strict=True))
    return Layout(places[:count], [[places[node] for node in route] for route in routes], bottom)


def _ordered(graph: nx.DiGraph[int], columns: list[list[int]]) -> list[list[int]]:
    """Sort each column by the mean rank of its neighbours, in both directions by turns, and keep the best order."""
    rank = {node: at for column in columns for at, node in enumerate(column)}
    tried = []
    for sweep in range(_SWEEPS):
        neighbours, step = (graph.succ, -1) if sweep % 2 else (graph.pred, 1)
        for column in columns[::step]:
            column.sort(key=lambda node: fmean(rank[other] for other in neighbours[node] or [node]))
            rank.update({node: at for at, node in enumerate(column)})
        pairs = (pair for column in columns for pair in combinations(graph.out_edges(column), 2))
        crossings = sum((rank[a] - rank[c]) * (rank[b] - rank[d]) < 0 for (a, b), (c, d) in pairs)
        tried.append((crossings, sweep, [list(column) for column in columns]))
    return min(tried)[2]


def _levelled(graph: nx.DiGraph[int], columns: list[list[int]], heights: list[float]) -> dict[int, float]:
    y = dict.fromkeys(graph, 0.0)
    for sweep in range(_SWEEPS):
        neighbours, step = (graph.succ, -1) if sweep % 2 else (graph.pred, 1)
        for column in columns[::step]:
            wanted = [fmean(y[other] for other in neighbours[node] or [node]) for node in column]
            y.update(zip(column, _spread(wanted, [heights[node] for node in column]), strict=True))
    return y


def _spread(wanted: list[float], heights: list[float]) -> list[float]:
    """The positions nearest to those wanted that keep their order and do not overlap."""
    packed = [bottom - height / 2 for bottom, height in zip(accumulate(heights), heights, strict=True)]
    groups: list[list[float]] = []  # Neighbours that touch move together, by the mean of the shifts that they want.
    for want, place in zip(wanted, packed, strict=True):
        groups.append([want - place])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    shifts = [fmean(group) for group in groups for _ in group]
    return [place + shift for place, shift in zip(packed, shifts, strict=True)]
