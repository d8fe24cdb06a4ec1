"""What the page's scripts read. Figures are formatted and marked here, so the scripts only place them."""

from __future__ import annotations

from graphprof.core.analysis import Analysis
from graphprof.core.metrics import METRICS
from graphprof.render.cells import format_rows, printable
from graphprof.views.arrows import Arrow, arrows_of
from graphprof.views.columns import cells_of, choose, row_of
from graphprof.views.grid import METRIC_HEADINGS, Grid, Heading
from graphprof.views.lanes import timelines
from graphprof.views.layout import lay_out
from graphprof.views.measures import Measure, measures_of
from graphprof.views.nodes import Line, Selection, default_columns, label_of, select
from graphprof.views.request import Request
from graphprof.views.shares import Shares
from graphprof.views.style import Style
from graphprof.views.units import SIGNS

Json = dict[str, object]
_BOXES, _HUES = 20, 8


def page_data(analysis: Analysis, outline: Selection) -> Json:
    measures, shares = measures_of(analysis), Shares(analysis, outline)
    tree = select(analysis, Request(fold=False, max_rows=None))
    return {
        "measures": [{"name": m.name, "note": m.note, "lists": shares.lists(m)} for m in measures],
        "hues": _hues(analysis, shares, measures[0]) if measures else [],
        "graph": _graph(analysis, measures),
        "timelines": _timelines(analysis, tree),
        **_table(analysis, [line for line in tree.lines if line.entry.kind == "node"], measures),
    }


def _hues(analysis: Analysis, shares: Shares, measure: Measure) -> list[int]:
    """A number for each node: that of its stage among the costliest, or else 0."""
    bars = sorted((bar for bar in shares.stages(measure) if not bar.is_rest), key=lambda bar: -bar.part.size)
    stages = list(dict.fromkeys(tuple(bar.nodes) for bar in bars))[:_HUES]
    hues = {node: hue for hue, nodes in enumerate(stages, 1) for node in nodes}
    for node in analysis.dag.top_down:
        hues.setdefault(node, next((hues[parent] for parent in analysis.dag.parents[node]), 0))
    return [hues[node] for node in range(len(hues))]


def _table(analysis: Analysis, lines: list[Line], measures: list[Measure]) -> Json:
    defaults = default_columns(analysis, flat=False)
    ids = [id for id in defaults if any(METRICS[id].read(line.share) is not None for line in lines)]
    waits = "critical_pct" in ids
    if waits:  # Shares of overlapping time pass 100%, so those of critical time take their place.
        ids = [id for id in ids if id != "net_pct"]
    chosen = choose(ids, METRIC_HEADINGS, ids, Style())
    headings = [heading for heading, _ in chosen]
    rows = [row_of(chosen, cells_of(line.entry.name, line.share)) for line in lines]
    sizes = [[measure.size(line.share) for measure in measures] for line in lines]
    if waits:
        total, net = ids.index("total_pct"), ids.index("critical_pct")
        headings[total], headings[net] = Heading("", "Critical total %", "%"), Heading("", "Critical net %", "%")
        for at, row in enumerate(rows):
            values = list(row.values)
            values[total] = values[total] and 100 * sizes[at][0]
            rows[at] = row._replace(values=values)
    table = format_rows(Grid(headings, rows, Style()), rows, signs=SIGNS)
    return {
        "columns": [{"header": heading.header, "isText": heading.is_text} for heading in headings],
        "rows": [
            [
                line.entry.nodes[0],
                printable(line.entry.name),
                printable(label_of(line, full=False, typed=True)),
                line.depth,
                SIGNS[METRICS["total_s"].mark(line.share)],
                [float(f"{size:.6g}") for size in row_sizes],
                row.values,
                cells,
            ]
            for line, row, row_sizes, cells in zip(lines, rows, sizes, table, strict=True)
        ],
    }


def _graph(analysis: Analysis, measures: list[Measure]) -> Json | None:
    selection = select(analysis, Request("flat", max_rows=_BOXES))
    arrows = arrows_of(analysis, selection)
    if not arrows or not measures:
        return None
    layout = lay_out(len(selection.lines), [(arrow.source, arrow.target) for arrow in arrows])
    boxes = [
        {
            "name": line.entry.name,
            "label": label_of(line, full=False, typed=False),
            "nodes": line.entry.nodes,
            "place": place,
            "parts": [measure.total(line.share) for measure in measures],
        }
        for line, place in zip(selection.lines, layout.boxes, strict=True)
    ]
    edges = [
        {"route": route, "times": _times(arrow, selection), "unused": not arrow.calls, "marked": arrow.marked}
        for arrow, route in zip(arrows, layout.routes, strict=True)
    ]
    return {"boxes": boxes, "edges": edges, "height": layout.height}


def _times(arrow: Arrow, selection: Selection) -> str:
    """Its calls for each call of the caller, unless that is one."""
    callers = METRICS["calls"].number(selection.lines[arrow.source].share)
    if not callers or arrow.calls in (0, callers) or selection.lines[arrow.target].entry.kind == "rest":
        return ""
    return f"\xd7{float(f'{arrow.calls / callers:.3g}'):,.12g}"


def _timelines(analysis: Analysis, tree: Selection) -> list[Json]:
    position = {entry: at for at, entry in enumerate(line.entry for line in tree.lines if line.entry.kind == "node")}
    found: list[Json] = []
    for label, run, lanes, waited in timelines(analysis):
        rows = [position[tree.owners[path]] for path in run.path]
        flags = map(int, waited), map(int, run.failed)
        origin = min(run.start_ns)  # A focused report's runs keep the clock of the run that they were in.
        times = ([ns - origin for ns in column] for column in (run.start_ns, run.end_ns))
        spans = list(zip(rows, run.parent, *times, lanes, run.track, *flags, strict=True))
        if len(spans) > 1:
            found.append({"label": label, "spans": spans, "tracks": [track.name for track in run.tracks]})
    return found
