"""The dependency graph cut down to the row budget, for drawing."""

from __future__ import annotations

from typing import NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.recording import NO_PARENT
from graphprof.views.entries import REST
from graphprof.views.nodes import Line, cells_of, label_of
from graphprof.views.tables import Request
from graphprof.views.units import human, percent

_COLD, _HOT = (255, 247, 236), (239, 101, 72)


class Box(NamedTuple):
    name: str
    label: str
    figures: str
    fill: str


class Arrow(NamedTuple):
    source: int
    target: int
    calls: int
    marked: bool


class Picture(NamedTuple):
    boxes: list[Box]
    arrows: list[Arrow]
    legend: str


def make_picture(analysis: Analysis, request: Request) -> Picture:
    lines, owners, note = request._replace(view="flat").select(analysis)
    if not lines:
        raise ValueError("nothing has been recorded yet, so there is no graph to draw")
    paths = analysis.recording.paths
    index_of = {line.entry: index for index, line in enumerate(lines)}
    critical = analysis.call_tree.sum_below(cost.critical_ns for cost in analysis.own)

    edges: dict[tuple[int, int], list[int]] = {}  # Calls, cost, and the part of it on the critical path.
    for source, line in enumerate(lines):
        for child in line.entry.children:
            if not child.paths:
                edges[source, index_of[child]] = [0, 0, 0]
        for index in line.entry.paths:
            parent, timing, metering = paths[index].parent, paths[index].timing, paths[index].metering
            if parent != NO_PARENT and owners[parent] is not line.entry:
                edge = edges.setdefault((index_of[owners[parent]], source), [0, 0, 0])
                edge[0] += timing.calls if analysis.timed else metering.calls
                edge[1] += timing.total_ns if analysis.timed else analysis.flops_below[index]
                edge[2] += critical[index]
    if analysis.overlaps:
        marked = {key for key, (_, total, waited) in edges.items() if waited * 2 > total}
    else:
        marked = _heaviest_chain(edges)

    whole = analysis.root_ns if analysis.timed else analysis.whole.flops
    nets = [(line.share.net.ns if analysis.timed else line.share.net.flops) / (whole or 1) for line in lines]
    boxes = [_box(line, net, net / (max(nets) or 1)) for line, net in zip(lines, nets, strict=True)]
    measure = "time" if analysis.timed else "FLOPs"
    route = (
        "the critical path"
        if analysis.overlaps
        else f"the {'critical path' if analysis.timed else 'chain'} through the costliest calls"
    )
    legend = f"Colour: net share of the {measure}. Numbers on edges: calls. Bold: {route}. {note}".strip()
    return Picture(boxes, [Arrow(*key, edge[0], key in marked) for key, edge in edges.items()], legend)


def _heaviest_chain(edges: dict[tuple[int, int], list[int]]) -> set[tuple[int, int]]:
    heaviest = {key[0]: key for key in sorted(edges, key=lambda key: edges[key][1]) if edges[key][1]}
    chain: set[tuple[int, int]] = set()
    at = 0
    while at in heaviest and heaviest[at] not in chain:
        chain.add(heaviest[at])
        at = heaviest[at][1]
    return chain


def _box(line: Line, net: float, heat: float) -> Box:
    entry = line.entry
    cells = cells_of(entry.name, line.share)
    figures = [f"net {percent(100 * net)}%"]
    if cells.macs:
        figures.append(human(cells.macs, "amount") + ("MACs" if cells.macs >= 999.5 else " MACs"))
    fill = "#" + "".join(f"{round(cold + (hot - cold) * heat):02x}" for cold, hot in zip(_COLD, _HOT, strict=True))
    return Box(
        entry.name,
        entry.label if entry.kind == REST else label_of(line, full=False, typed=False),
        ", ".join(figures),
        fill,
    )
