"""A comparison whose rows are the points of a grid of settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphprof.core.words import some
from graphprof.views import captions
from graphprof.views.grid import Cell, Grid, Heading

OUT_OF_MEMORY = "out of memory"
STATUS = Heading("status", "Status", "text")


class Setting(NamedTuple):
    """One point: the label of each parameter's value."""

    values: Mapping[str, Cell]
    status: str = ""  # Why it was not measured, or not in every round.

    @property
    def name(self) -> str:
        return " ".join(f"{parameter}={value}" for parameter, value in self.values.items())


def with_parameters(grid: Grid, settings: Sequence[Setting], reports: captions.Reports) -> Grid:
    """The parameters become the first columns. One that is named as a metric is, such as `device`, takes its place."""
    parameters = list(settings[0].values)
    grid = grid.with_columns([at for at, heading in enumerate(grid.headings) if heading.id not in parameters])
    is_text = {name: any(isinstance(point.values[name], str) for point in settings) for name in parameters}
    first = [Heading(name, _header(name), "text" if is_text[name] else "number") for name in parameters]
    failed = any(point.status for point in settings)
    rows = []
    for row, point in zip(grid.rows, settings, strict=True):
        values = [
            str(value) if is_text[name] and not isinstance(value, str) else value
            for name, value in point.values.items()
        ]
        status = [point.status] if failed else []
        best, marks = frozenset(at + len(first) for at in row.best), {at + len(first): m for at, m in row.marks.items()}
        rows.append(row._replace(values=[*values, *row.values, *status], best=best, marks=marks))
    # The rows say what varies, so one range of inputs takes the place of a list of points.
    inputs = next((line for line in captions.compared(reports, 1) if line.startswith("Input:")), "")
    return grid._replace(
        footer=[inputs if line.startswith("Input:") else line for line in grid.footer],
        conditions=[inputs if line.startswith("Input:") else line for line in grid.conditions],
        headings=[*first, *grid.headings, *([STATUS] if failed else [])],
        rows=rows,
        caption=f"Cost by {some(name.replace('_', ' ') for name in parameters)}.",
    )


def _header(parameter: str) -> str:
    return parameter.replace("_", " ").capitalize() if parameter.islower() and len(parameter) > 1 else parameter


def for_reading(grid: Grid) -> Grid:
    """The first parameter heads each row, in place of a name that would repeat them all."""
    rows = [row._replace(label=value if isinstance(value := row.values[0], str) else str(value)) for row in grid.rows]
    return grid._replace(rows=rows, name_header=grid.headings[0].header).with_columns(range(1, len(grid.headings)))
