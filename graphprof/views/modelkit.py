"""The flat view under the headers of modelkit's profiler."""

from __future__ import annotations

from typing import NamedTuple

from graphprof.core.metrics import METRICS, Metric
from graphprof.core.totals import Results
from graphprof.views import captions, footer, nodes
from graphprof.views.grid import Grid, Heading, Row
from graphprof.views.request import Request
from graphprof.views.style import Style


class _Column(NamedTuple):
    header: str
    metric: Metric
    per_call: bool = False

    def read(self, line: nodes.Line) -> float | None:
        value = self.metric.number(line.share)
        if value is None or not self.per_call:
            return value
        return value / line.share.calls if line.share.calls and not line.share.mixed else None


_TIMED = [
    _Column("Net duration per call (s)", METRICS["net_s"], per_call=True),
    _Column("Net percentage %", METRICS["net_pct"]),
    _Column("Num call", METRICS["calls"]),
    _Column("Duration per call (s)", METRICS["total_s"], per_call=True),
    _Column("Total duration (s)", METRICS["total_s"]),
    _Column("Total percentage %", METRICS["total_pct"]),
]
_METERED = [
    _Column("Params", METRICS["params"]),
    _Column("MACs", METRICS["macs"]),
    _Column("FLOPs", METRICS["flops"]),
    _Column("Peak memory (B)", METRICS["peak_bytes"]),
]


def modelkit_grid(results: Results, request: Request) -> Grid:
    analysis = results.analysis
    columns = _TIMED + (_METERED if analysis.metered else [])
    request = request._replace(view="flat", sort="total_s" if analysis.timed else "flops")
    selection = nodes.select(analysis, request, extras=False)
    rows = [_row(line, columns) for line in selection.lines]
    notes = [selection.note] if selection.note else []
    if analysis.metered:
        notes.append(f"Compute and memory are per run, and the peak leaves weights out; {footer.convention(analysis)}.")
    if results.recording.made_up_input:
        notes.append(captions.MADE_UP)
    notes += footer.apart(analysis)
    headings = [Heading(column.header, column.header, column.metric.unit) for column in columns]
    caption = captions.caption(results)
    grid = Grid(headings, rows, Style(units="raw"), footer=notes, caption=caption, floats=False)
    return captions.annotated(grid, {"": results}, has_peak=analysis.metered)


def _row(line: nodes.Line, columns: list[_Column]) -> Row:
    values = [column.read(line) for column in columns]
    marks = {at: column.metric.mark(line.share) for at, column in enumerate(columns) if values[at] is not None}
    label = nodes.label_of(line, full=True, typed=False)
    return Row(line.entry.name, label, values, marks={at: mark for at, mark in marks.items() if mark})
