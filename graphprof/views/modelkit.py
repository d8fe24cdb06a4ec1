"""The nodes under the headers of modelkit's profiler: all of them as data, and the few that matter as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.metrics import METRICS, Metric
from graphprof.core.totals import Results
from graphprof.views import captions, footer, nodes
from graphprof.views.entries import Entry
from graphprof.views.grid import Grid, Heading, Row
from graphprof.views.nodes import Line
from graphprof.views.request import Request
from graphprof.views.stages import Outline
from graphprof.views.style import Style


class _Column(NamedTuple):
    header: str
    metric: Metric
    per_call: bool = False

    def read(self, line: Line) -> float | None:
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
_PEAK = Heading("peak_bytes", "peak memory", "B")


def data_grid(analysis: Analysis, request: Request) -> Grid:
    return _grid(analysis, _select(analysis, request).lines, Style(units="raw"))


def text_grid(results: Results, request: Request, style: Style, *, opened: bool) -> Grid:
    """Unless it is `opened`, as far as the request says, its rows are those of the outline."""
    request.check()
    analysis = results.analysis
    outline = Outline(analysis, None if opened else request.fold)
    selection = _select(analysis, request) if opened else outline.selection
    lines = _arranged(analysis, selection.lines)
    notes = [selection.note, nodes.folding_note(lines, [_PEAK] if analysis.metered else [])]
    if analysis.metered:
        notes.append(f"Compute and memory are per run, and the peak leaves weights out; {footer.convention(analysis)}.")
    notes += [captions.MADE_UP * results.recording.made_up_input, *footer.apart(analysis)]
    grid = _grid(analysis, lines, style)
    grid = grid._replace(
        footer=list(filter(None, notes)), headline=[outline.finding()], caption=captions.caption(results)
    )
    return captions.annotated(grid, {"": results}, has_peak=analysis.metered)


def _select(analysis: Analysis, request: Request) -> nodes.Selection:
    request = request._replace(view="flat", sort="total_s" if analysis.timed else "flops")
    return nodes.select(analysis, request, extras=False)


def _arranged(analysis: Analysis, lines: Sequence[Line]) -> list[Line]:
    """The stages by their total cost, as in modelkit, and each one's layers below it."""
    shares = {line.entry: line.share for line in lines}

    def by_cost(siblings: Sequence[Entry]) -> list[Entry]:
        def place(entry: Entry) -> tuple[bool, bool, int]:
            share = shares[entry]
            cost = (share.run_ns or share.total_ns) if analysis.timed else share.flops
            return not share.in_runs, entry.kind == "rest", -cost

        return sorted(siblings, key=place)

    below = {child for entry in shares for child in entry.children}
    stages = [entry for entry in shares if entry not in below]
    for stage in stages:
        stages += [child for child in stage.children if child.is_stage]
    arranged, stack = [], [(stage, 0) for stage in reversed(by_cost(stages))]
    while stack:
        entry, depth = stack.pop()
        arranged.append(Line(entry, depth, shares[entry]))
        layers = [child for child in entry.children if depth or not child.is_stage]
        stack += [(layer, depth + 1) for layer in reversed(by_cost(layers))]
    return arranged


def _grid(analysis: Analysis, lines: Sequence[Line], style: Style) -> Grid:
    columns = _TIMED + (_METERED if analysis.metered else [])
    if style.units == "human" and analysis.timed:  # With FLOPs too it is wider than a comment on GitHub.
        columns = [column for column in columns if column.metric.id != "flops"]
    # For people each cell has its own unit, such as ms, which the header must not contradict.
    headers = [c.header if style.units == "raw" else c.header.removesuffix(f" ({c.metric.unit})") for c in columns]
    headings = [Heading(c.header, header, c.metric.unit) for c, header in zip(columns, headers, strict=True)]
    stages = nodes.stages_among_layers(lines)
    return Grid(headings, [_row(line, columns, line.entry in stages) for line in lines], style, floats=False)


def _row(line: Line, columns: list[_Column], is_stage: bool) -> Row:
    values = [column.read(line) for column in columns]
    marks = {at: column.metric.mark(line.share) for at, column in enumerate(columns) if values[at] is not None}
    is_numbered = line.entry.label.rpartition(".")[2].isdigit() and line.entry.repeats == 1  # Its name says nothing.
    label = nodes.label_of(line, full=not line.depth, typed=bool(line.depth) and is_numbered)
    known = {at: mark for at, mark in marks.items() if mark}
    return Row(line.entry.name, label, values, line.depth, marks=known, stage=is_stage)
