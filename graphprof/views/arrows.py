"""The calls between the rows of a flat selection, and the route that a drawing of them marks."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.critical import critical_below, is_critical
from graphprof.core.graph import Edge
from graphprof.core.recording import NO_PARENT
from graphprof.views.nodes import Selection


class Arrow(NamedTuple):
    """`source` and `target` are positions in the selection's lines."""

    source: int
    target: int
    calls: int
    marked: bool


@dataclass
class _Calls:
    """Those from one row to another."""

    count: int = 0
    cost: int = 0  # Their time if that was measured, else their FLOPs.
    critical_ns: int = 0


def arrows_of(analysis: Analysis, selection: Selection) -> list[Arrow]:
    position = {line.entry: at for at, line in enumerate(selection.lines)}
    costs = analysis.total_ns if analysis.timed else analysis.flops_below
    critical_ns = critical_below(analysis)
    edges: dict[Edge, _Calls] = {}
    for entry, at in position.items():
        for child in entry.children:
            if not child.paths:
                edges[at, position[child]] = _Calls()
        for path in entry.paths:
            parent = analysis.parent_of[path]
            if parent != NO_PARENT and (caller := selection.owners[parent]) is not entry:
                calls = edges.setdefault((position[caller], at), _Calls())
                calls.count += analysis.calls[path] if analysis.timed else analysis.metered_calls[path]
                calls.cost += costs[path]
                calls.critical_ns += critical_ns[path]
    if analysis.overlaps:
        marked = {edge for edge, calls in edges.items() if is_critical(calls.critical_ns, calls.cost)}
    elif analysis.root_paths:
        root = selection.owners[max(analysis.root_paths, key=costs.__getitem__)]
        to_nodes = {edge: calls for edge, calls in edges.items() if selection.lines[edge[1]].entry.kind == "node"}
        marked = _heaviest_chain(to_nodes, position[root])
    else:
        marked = set()
    return [Arrow(*edge, calls.count, edge in marked) for edge, calls in edges.items()]


def marked_route(analysis: Analysis) -> str:
    """What the marked arrows are, for a legend."""
    if analysis.overlaps:
        return "the critical path"
    return f"the {'critical path' if analysis.timed else 'chain'} through the costliest calls"


def _heaviest_chain(edges: dict[Edge, _Calls], at: int) -> set[Edge]:
    """From a row, always along the costliest edge that does not lead back."""
    costs: dict[int, dict[int, int]] = {}
    for (source, target), calls in edges.items():
        costs.setdefault(source, {})[target] = calls.cost
    chain = {at: None}  # An ordered set.
    while onward := {target: cost for target, cost in costs.get(at, {}).items() if cost and target not in chain}:
        at = max(onward, key=onward.__getitem__)
        chain[at] = None
    return set(pairwise(chain))
