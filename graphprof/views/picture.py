"""The dependency graph cut down to the row budget, for drawing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.metrics import METRICS, percent
from graphprof.views import captions, footer
from graphprof.views.arrows import Arrow, arrows_of, marked_route
from graphprof.views.nodes import Line, label_of, select
from graphprof.views.request import Request
from graphprof.views.units import PLAIN_SIGNS, human

_COLD, _HOT = (255, 247, 236), (244, 140, 105)  # Light enough to read black on in grey.


class Box(NamedTuple):
    name: str
    label: str
    figures: str
    fill: str


class Picture(NamedTuple):
    boxes: list[Box]
    arrows: list[Arrow]
    legend: str
    note: str  # What was left out.
    caveats: list[str]  # What the report missed, and whether its input was made up.
    smaller: Callable[[int], Picture]  # The same graph in at most so many boxes.


def make_picture(analysis: Analysis, request: Request) -> Picture:
    selection = select(analysis, request._replace(view="flat"))
    if not selection.lines:
        raise ValueError("nothing has been recorded yet, so there is no graph to draw")

    whole = analysis.root_ns if analysis.timed else analysis.whole.flops
    nets = [
        line.share.net.run_ns if analysis.timed else line.share.net.flops * line.share.in_runs
        for line in selection.lines
    ]
    hottest = max(nets) or 1
    boxes = [
        _box(line, percent(net, whole) or 0, net / hottest) for line, net in zip(selection.lines, nets, strict=True)
    ]
    measure = "time" if analysis.timed else "FLOPs"
    legend = (
        f"Net and colour: share of the {measure}, without the boxes that follow. "
        f"Numbers on edges: calls. Bold: {marked_route(analysis)}."
    )
    made_up = [captions.MADE_UP] if analysis.recording.made_up_input else []
    caveats, smaller = [*footer.gaps(analysis), *made_up], partial(_smaller, analysis, request)
    return Picture(boxes, arrows_of(analysis, selection), legend, selection.note, caveats, smaller)


def _smaller(analysis: Analysis, request: Request, boxes: int) -> Picture:
    return make_picture(analysis, request._replace(max_rows=boxes))


def _box(line: Line, net_pct: float, heat: float) -> Box:
    entry, share = line.entry, line.share
    net, pct = (METRICS[id] for id in (("net_s", "net_pct") if share.analysis.timed else ("net_flops", "flops_pct")))
    if not share.in_runs or net.read(share) is None:
        figures = ["net -"]
    else:
        figures = [f"net {PLAIN_SIGNS[pct.percent_mark(net.mark(share), share.analysis.whole)]}{human(net_pct, '%')}%"]
    total = METRICS["total_pct" if share.analysis.timed else "flops_pct"]
    if entry.children and (total_pct := total.number(share)) is not None and total_pct != 100:
        figures.insert(0, f"total {PLAIN_SIGNS[total.mark(share)]}{human(total_pct, '%')}%")
    if macs := METRICS["macs"].number(share):
        sign = PLAIN_SIGNS[METRICS["macs"].mark(share)]
        figures.append(sign + human(macs, "amount") + ("MACs" if macs >= 999.5 else " MACs"))
    fill = "#" + "".join(f"{round(cold + (hot - cold) * heat):02x}" for cold, hot in zip(_COLD, _HOT, strict=True))
    label = entry.label if entry.kind == "rest" else label_of(line, full=False, typed=False)
    return Box(entry.name, label, ", ".join(figures), fill)
