"""The dependency graph cut down to the row budget, for drawing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.critical import critical_below, is_critical
from graphprof.core.graph import Edge
from graphprof.core.metrics import METRICS, percent
from graphprof.core.recording import NO_PARENT
from graphprof.views import captions, footer
from graphprof.views.nodes import Line, Selection, label_of, select
from graphprof.views.request import Request
from graphprof.views.units import PLAIN_SIGNS, human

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
    caveats: list[str]  # What the report missed, and whether its input was made up.


@dataclass
class _Calls:
    """Those from one box to another."""

    count: int = 0
    cost: int = 0  # Their time if that was measured, else their FLOPs.
    critical_ns: int = 0


def make_picture(analysis: Analysis, request: Request) -> Picture:
    selection = select(analysis, request._replace(view="flat"))
    if not selection.lines:
        raise ValueError("nothing has been recorded yet, so there is no graph to draw")
    edges = _edges(analysis, selection)
    if analysis.overlaps:
        marked = {edge for edge, calls in edges.items() if is_critical(calls.critical_ns, calls.cost)}
        route = "the critical path"
    else:
        marked = _heaviest_chain(edges)
        route = f"the {'critical path' if analysis.timed else 'chain'} through the costliest calls"

    whole = analysis.root_ns if analysis.timed else analysis.whole.flops
    nets = [
        line.share.net.run_ns if analysis.timed else line.share.net.flops * line.share.in_runs
        for line in selection.lines
    ]
    hottest = max(nets) or 1
    boxes = [
        _box(line, percent(net, whole) or 0, net / hottest) for line, net in zip(selection.lines, nets, strict=True)
    ]
    arrows = [Arrow(*edge, calls.count, edge in marked) for edge, calls in edges.items()]
    measure = "time" if analysis.timed else "FLOPs"
    legend = f"Colour: net share of the {measure}. Numbers on edges: calls. Bold: {route}. {selection.note}"
    made_up = [captions.MADE_UP] if analysis.recording.made_up_input else []
    return Picture(boxes, arrows, legend.strip(), [*footer.gaps(analysis), *made_up])


def _edges(analysis: Analysis, selection: Selection) -> dict[Edge, _Calls]:
    box_of = {line.entry: box for box, line in enumerate(selection.lines)}
    critical_ns = critical_below(analysis)
    edges: dict[Edge, _Calls] = {}
    for entry, box in box_of.items():
        for child in entry.children:
            if not child.paths:
                edges[box, box_of[child]] = _Calls()
        for path in entry.paths:
            parent = analysis.parent_of[path]
            if parent != NO_PARENT and (caller := selection.owners[parent]) is not entry:
                calls = edges.setdefault((box_of[caller], box), _Calls())
                calls.count += analysis.calls[path] if analysis.timed else analysis.metered_calls[path]
                calls.cost += analysis.total_ns[path] if analysis.timed else analysis.flops_below[path]
                calls.critical_ns += critical_ns[path]
    return edges


def _heaviest_chain(edges: dict[Edge, _Calls]) -> set[Edge]:
    """From the first box, always along the costliest edge."""
    heaviest = {edge[0]: edge for edge in sorted(edges, key=lambda edge: edges[edge].cost) if edges[edge].cost}
    chain: set[Edge] = set()
    at = 0
    while at in heaviest and heaviest[at] not in chain:
        chain.add(heaviest[at])
        at = heaviest[at][1]
    return chain


def _box(line: Line, net_pct: float, heat: float) -> Box:
    entry, share = line.entry, line.share
    net, pct = (METRICS[id] for id in (("net_s", "net_pct") if share.analysis.timed else ("net_flops", "flops_pct")))
    if not share.in_runs or net.read(share) is None:
        figures = ["net -"]
    else:
        figures = [f"net {PLAIN_SIGNS[pct.percent_mark(net.mark(share), share.analysis.whole)]}{human(net_pct, '%')}%"]
    if macs := METRICS["macs"].number(share):
        sign = PLAIN_SIGNS[METRICS["macs"].mark(share)]
        figures.append(sign + human(macs, "amount") + ("MACs" if macs >= 999.5 else " MACs"))
    fill = "#" + "".join(f"{round(cold + (hot - cold) * heat):02x}" for cold, hot in zip(_COLD, _HOT, strict=True))
    label = entry.label if entry.kind == "rest" else label_of(line, full=False, typed=False)
    return Box(entry.name, label, ", ".join(figures), fill)
