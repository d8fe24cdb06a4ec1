"""A table's columns as points to plot: curves and the Pareto front, as plain data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

from graphprof.core.errors import unknown
from graphprof.core.marks import Mark
from graphprof.core.metrics import METRICS
from graphprof.core.words import some
from graphprof.views import captions
from graphprof.views.grid import Cell, Grid, Heading, Row
from graphprof.views.sweeps import OUT_OF_MEMORY, STATUS
from graphprof.views.units import MEANINGS

_NAME = Heading("name", "", "text")


class Reading(NamedTuple):
    """One coordinate of a point. Its band or error bar reaches `error` below it and above it."""

    value: Cell
    error: tuple[float, float] = (0.0, 0.0)
    mark: Mark = ""


class Point(NamedTuple):
    label: str
    x: Reading
    y: Reading
    out_of_memory: bool = False
    quoted: bool = False

    @property
    def is_known(self) -> bool:
        return self.x.value is not None and self.y.value is not None

    @property
    def is_exact(self) -> bool:
        return not self.x.mark and not self.y.mark


class Chart(NamedTuple):
    x: Heading
    y: Heading
    series: dict[str, list[Point]]
    notes: list[str]
    spreads: list[str]  # What the errors are, in words.

    @property
    def points(self) -> list[Point]:
        return [point for points in self.series.values() for point in points]


def heading_of(grid: Grid, column: object) -> Heading:
    """By its id or its header."""
    headings = [*grid.headings, _NAME]
    found = [h for h in headings if h.id == column] or [h for h in headings if h.header == column]
    if not found:
        error = unknown("column", column, [heading.id for heading in headings])
        raise ValueError(f"{error}; a plot shows the table's own columns, which columns= chooses")
    return found[0]


def make_chart(grid: Grid, x: Heading, y: Heading, by: Sequence[Heading]) -> Chart:
    """A series for each distinct value of the columns `by`."""
    if y.is_text:
        raise ValueError(f"y must be a column of numbers, and {y.id!r} holds text")
    series: dict[str, list[Point]] = {}
    for row in grid.rows:
        name = ", ".join(_part_of_name(heading, _reading(grid, row, heading).value) for heading in by)
        point = Point(row.label, _reading(grid, row, x), _reading(grid, row, y), _ran_out(grid, row), row.quoted)
        series.setdefault(name, []).append(point)
    chart = Chart(x, y, series, [], [])
    if not any(point.is_known for point in chart.points):
        raise ValueError(f"no row has both {x.id!r} and {y.id!r}, so there is nothing to plot")
    return chart._replace(notes=_notes(grid, chart), spreads=_spreads(grid, chart))


def _ran_out(grid: Grid, row: Row) -> bool:
    return STATUS in grid.headings and _reading(grid, row, STATUS).value == OUT_OF_MEMORY


def labelled_by(grid: Grid, parameters: Sequence[Heading]) -> Grid:
    """With short labels for a sweep's points, which leave out what the legend says."""
    if not parameters:
        return grid
    columns = [grid.headings.index(heading) for heading in parameters]
    rows = [
        row if _ran_out(grid, row) else row._replace(label=", ".join(str(row.values[at]) for at in columns))
        for row in grid.rows
    ]
    labels = f"Labels: {', '.join(heading.header for heading in parameters)}."
    return grid._replace(rows=rows, caveats=[labels, *grid.caveats])


def _part_of_name(heading: Heading, value: Cell) -> str:
    if value is None:
        return "other"
    is_word = isinstance(value, str) and value not in ("True", "False", "None")
    return value if is_word else f"{heading.header} = {value}"


def _spread_column(grid: Grid, heading: Heading) -> int | None:
    """The spread across runs is preferred to that within one."""
    spreads = [at for at, other in enumerate(grid.headings) if other.spread_of == heading.id]
    filled = [at for at in spreads if any(row.values[at] is not None for row in grid.rows)]
    return min(filled, key=lambda at: grid.headings[at].id == "iqr_s", default=None)


def _reading(grid: Grid, row: Row, heading: Heading) -> Reading:
    if heading is _NAME:
        return Reading(row.label)
    at = grid.headings.index(heading)
    value = row.values[at]
    if value is None or heading.is_text:
        return Reading(value)
    if not isinstance(value, Real):
        raise ValueError(f"column {heading.id!r} holds {value!r}, which is no number")
    if not math.isfinite(value):
        return Reading(None)
    error = (0.0, 0.0)
    if (spread := _spread_column(grid, heading)) is not None:
        if grid.headings[spread].id != "iqr_s":
            error = (row.values[spread] or 0.0,) * 2
        elif row.quartiles:  # Latencies are skewed, so the median is seldom halfway between them.
            error = max(float(value) - row.quartiles[0], 0.0), max(row.quartiles[1] - float(value), 0.0)
    return Reading(value, error, row.marks.get(at, ""))


def _spreads(grid: Grid, chart: Chart) -> list[str]:
    spreads = {}
    for axis in ("x", "y"):
        at = _spread_column(grid, getattr(chart, axis))
        if at is not None and any(any(getattr(point, axis).error) for point in chart.points):
            words = "the interquartile range" if grid.headings[at].id == "iqr_s" else "\xb11 standard deviation"
            spreads[words] = getattr(chart, axis).header
    return [f"{words} of {header}" for words, header in spreads.items()] if len(spreads) > 1 else list(spreads)


def _notes(grid: Grid, chart: Chart) -> list[str]:
    notes = [*grid.caveats, *([captions.PEAK] if captions.shows_peak([chart.x, chart.y]) else [])]
    known = [point for point in chart.points if point.is_known]
    marks = [(chart.x, point.x.mark) for point in known] + [(chart.y, point.y.mark) for point in known]
    if meanings := dict.fromkeys(f"{MEANINGS[mark]} of {heading.header}" for heading, mark in marks if mark):
        notes.append(f"A hollow point is {' or '.join(meanings)}.")
    if quoted := [point.label for point in known if point.quoted]:
        notes.append(f"Quoted, not measured: {some(quoted)}.")
    if missing := [point.label for point in chart.points if not point.is_known and not point.out_of_memory]:
        notes.append(f"Unknown, so not shown: {some(missing)}.")
    return notes


def pareto_front(chart: Chart) -> list[Point]:
    """The points that no other beats on both axes, from the best x to the best y.

    A point whose true figures may be worse than those shown has no claim to the front, nor has a quoted time.
    """
    is_timed = any(heading.id in METRICS and METRICS[heading.id].from_clock for heading in (chart.x, chart.y))
    x_sign, y_sign = (1 if heading.better == "lower" else -1 for heading in (chart.x, chart.y))

    def is_sure(reading: Reading, heading: Heading) -> bool:
        return reading.mark in ("", "upper" if heading.better == "lower" else "lower")

    def costs(point: Point) -> tuple[float, float]:
        return x_sign * point.x.value, y_sign * point.y.value

    sure = [p for p in chart.points if p.is_known and is_sure(p.x, chart.x) and is_sure(p.y, chart.y)]
    front: list[Point] = []
    for point in sorted((p for p in sure if not (p.quoted and is_timed)), key=costs):
        if not front or costs(point)[1] < costs(front[-1])[1] or costs(point) == costs(front[-1]):
            front.append(point)
    return front
