"""A grid's cells as strings, and users' text made harmless."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphprof.core.marks import Mark
from graphprof.views import units
from graphprof.views.grid import Cell, Grid, Heading, Row

Formats = str | Sequence[str] | None
LONE_UNDERSCORE = r"(?<![^\W_])_|_(?![^\W_])"  # One between letters starts no emphasis.
_TYPE = re.compile(r" \(\w+( x\d+)?\)(?=$|, in no run$)")


def printable(text: str) -> str:
    """Control characters become visible escapes, so a name cannot break a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def without_type(label: str) -> str:
    """A row's label, less the type in brackets. The number of repeats stays."""
    return _TYPE.sub(lambda match: match[1] or "", label)


def as_sheet_text(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) and text != "-" else text


class Numbers(NamedTuple):
    """tabulate's options for numbers. A list of formats begins with the name column's."""

    floatfmt: Formats = None
    intfmt: Formats = None
    missingval: str = units.MISSING

    def forced(self, value: Cell, column: int) -> str | None:
        if value is None:
            return self.missingval
        spec = self.floatfmt if type(value) is float else self.intfmt if type(value) is int else None
        if spec is not None and not isinstance(spec, str):
            spec = spec[column + 1] if column + 1 < len(spec) else None
        return None if spec is None else format(value, spec)


def header_of(heading: Heading, grid: Grid) -> str:
    """Raw numbers carry no unit, so their header does."""
    suffix = f" ({heading.unit})"
    bare = grid.style.units == "raw" and heading.unit in ("s", "B", "/s", "FLOP/s")
    return heading.header + (suffix if bare and not heading.header.endswith(suffix) else "")


def format_rows(
    grid: Grid, rows: Sequence[Row], numbers: Numbers | None = None, signs: Mapping[Mark, str] = units.PLAIN_SIGNS
) -> list[list[str]]:
    """A figure that is not exact begins with the sign of its mark."""
    table = bare_rows(grid, rows, numbers)
    for row, cells in zip(rows, table, strict=True):
        for index, mark in row.marks.items():
            cells[index] = signs[mark] + cells[index]
    return table


def bare_rows(grid: Grid, rows: Sequence[Row], numbers: Numbers | None = None) -> list[list[str]]:
    digits, numbers = grid.style.digits, numbers or Numbers()
    forcing = numbers != Numbers()
    columns = []
    for index, heading in enumerate(grid.headings):
        unit, values = heading.unit, [row.values[index] for row in rows]
        if heading.decimals is not None or heading.scale is not None:
            unit = unit if grid.style.units == "human" else "number"
            texts = [units.pinned(value, unit, digits, heading.decimals, heading.scale) for value in values]
        elif unit == "number" and (given := decimals_as_given(grid, rows, index)) is not None:
            comma = "," * any(abs(value or 0) >= 10_000 for value in values)  # A year has none.
            texts = [units.MISSING if value is None else f"{value:{comma}.{given}f}" for value in values]
        elif grid.style.units == "human":
            texts = [units.human(value, unit, digits) for value in values]
            if heading.first_only:
                texts = [text.partition("], ")[0] + "], ..." if "], " in text else text for text in texts]
        elif unit == "s":
            decimals = seconds_decimals(values)
            texts = [
                f"{value:.{decimals}f}" if isinstance(value, float) else units.raw(value, unit) for value in values
            ]
        else:
            texts = [units.raw(value, unit) for value in values]
        if forcing:
            forced = [numbers.forced(value, index) for value in values]
            texts = [text if given is None else given for text, given in zip(texts, forced, strict=True)]
        columns.append(texts)
    return [list(cells) for cells in zip(*columns, strict=True)] if columns else [[] for _ in rows]


def decimals_as_given(grid: Grid, rows: Sequence[Row], index: int) -> int | None:
    """For a column of the user's own. A figure and its spread get the same, which give the largest sd two digits."""
    centre = grid.headings[index].spread_of or grid.headings[index].id
    values = [row.values[at] for at, h in enumerate(grid.headings) if h.id == centre for row in rows]
    spreads = [row.values[at] for at, h in enumerate(grid.headings) if h.spread_of == centre for row in rows]
    given = _given_decimals([*values, *spreads])
    largest = max(filter(None, spreads), default=0)
    return min(units.decimals_for(largest, 2), 9) if given is None and largest else given


def _given_decimals(values: Sequence[Cell]) -> int | None:
    """The decimals of a column of short figures, such as accuracies, which are shown as they were given."""
    known = [value for value in values if value is not None]
    if all(type(value) in (int, float) and abs(value) < 1e9 for value in known):
        for decimals in range(any(type(value) is float and abs(value) < 1000 for value in known), 5):
            if all(abs(round(value, decimals) - value) <= 2e-7 * abs(value) for value in known):
                return decimals
    return None


def seconds_decimals(values: Sequence[Cell]) -> int:
    """Enough to give the smallest value two digits."""
    smallest = min((abs(value) for value in values if isinstance(value, float) and value), default=1.0)
    return min(max(units.decimals_for(smallest, 2), 3), 9)
