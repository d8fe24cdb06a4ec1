"""LaTeX's cells: numbers with one scale and one precision for each column."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from graphprof.core.marks import Mark
from graphprof.render.cells import Numbers, bare_rows, given_decimals, header_of
from graphprof.render.latex_text import escape
from graphprof.views import units
from graphprof.views.grid import Grid, Row


class Spread(NamedTuple):
    """How a spread is set beside its centre, in one column."""

    template: str
    sentence: str


_SPREADS = {  # By the centre.
    "p50_s": Spread("({})", "Latency is the median, with the IQR in brackets."),
    "mean_s": Spread(r"$\pm$\,{}", r"Latency is the mean $\pm$ sd."),
}


_SIGNS: dict[Mark, str] = {"lower": r"${\geq}$", "upper": r"${\leq}$", "estimate": r"${\approx}$"}


class Column(NamedTuple):
    header: str
    unit: str
    cells: list[str]  # Not yet escaped.
    numeric: bool
    spread: Spread | None
    marks: list[Mark]


class _Scale(NamedTuple):
    factor: float = 1.0
    name: str = ""
    decimals: int = 0


def _scale(sizes: list[float], unit: str, digits: int) -> _Scale:
    """The largest value gets `digits`, and the smallest one more decimal if it needs it."""
    if unit == "x":
        return _Scale(1.0, "\xd7", 2)
    largest, smallest = max(sizes), min(filter(None, sizes))
    factor, name = 1.0, ""
    if unit in units.SCALES:
        # 1,960 M and 107 M read better than 1.96 G and 0.11 G.
        factor, name = units.scale_for(largest / 10 if smallest < largest / 10 else largest, unit)
    decimals = units.decimals_for(largest / factor, digits)
    decimals += largest / factor < 1000 and units.decimals_for(smallest / factor, digits - bool(decimals)) > decimals
    if factor == 1 and all(type(size) is int for size in sizes):
        decimals = 0
    return _Scale(factor, "1/s" if name == "/s" else name.replace("us", "\xb5s"), decimals)


def _fixed(value: float, decimals: int, mark: Mark) -> str:
    """A value too small for the column's precision does not pass for zero. One with a mark cannot take "<" too."""
    step = 10.0**-decimals
    if not 0 < value < step / 2:
        return f"{value:,.{decimals}f}"
    return f"{value:.{units.decimals_for(value, 1)}f}" if mark else f"<{step:.{decimals}f}"


def columns_of(grid: Grid, rows: Sequence[Row], numbers: Numbers) -> list[Column]:
    formatted = bare_rows(grid, rows, numbers)
    columns = []
    scale = None
    for index, heading in enumerate(grid.headings):
        values = [row.values[index] for row in rows]
        cells = [line[index] for line in formatted]
        sizes = [abs(value) for value in values if type(value) in (int, float) and math.isfinite(value)]
        numeric = not heading.is_text and len(sizes) == sum(value is not None for value in values)
        centre = grid.headings[index - 1].id if index else None
        spread = _SPREADS[centre] if centre and heading.spread_of == centre else None
        settled = heading.unit in ("%", "change") or (heading.unit == "number" and given_decimals(values) is not None)
        if not spread:
            scalable = grid.style.units == "human" and numeric and any(sizes) and not settled
            scale = _scale(sizes, heading.unit, grid.style.digits) if scalable else None
        marks = [row.marks.get(index, "") for row in rows]
        if scale:
            scaled = [None if value is None else value / scale.factor for value in values]
            cells = [
                numbers.missingval
                if value is None
                else numbers.forced(value, index) or _fixed(value, scale.decimals, mark)
                for value, mark in zip(scaled, marks, strict=True)
            ]
        columns.append(Column(header_of(heading, grid), scale.name if scale else "", cells, numeric, spread, marks))
    return columns


def typeset(column: Column, row: int, best: bool, siunitx: bool) -> str:
    text, sign = column.cells[row], _SIGNS.get(column.marks[row], "")
    siunitx = siunitx and column.numeric and not column.spread
    if not column.numeric or not text[-1:].isdigit():
        text = "" if column.spread else "--" if text == units.MISSING else sign + escape(text)
        return f"{{{text}}}" if siunitx else text
    below = text.replace("<", "$<$")
    if column.spread:
        return column.spread.template.format(sign + below)
    if siunitx and below != text:
        return f"{{{below}}}"
    if siunitx:
        return (r"\bfseries " if best else "") + (sign and f"{{{sign}}}") + text.replace(",", "")
    text = sign + re.sub("^[+-]", r"$\g<0>$", below)
    return rf"\textbf{{{text}}}" if best else text


def siunitx_spec(column: Column) -> str:
    parts = [cell.replace(",", "").partition(".") for cell in column.cells if cell[-1:].isdigit()]
    sign = "+" if any(whole[0] in "+-" for whole, _, _ in parts) else ""
    whole, fraction = (max((len(part[side].lstrip("+-<")) for part in parts), default=1) for side in (0, 2))
    if any(column.marks):  # siunitx's own comparators fail in text mode.
        return f"S[table-format={{{_SIGNS['lower']}}}{sign}{whole}.{fraction}, table-align-text-before=false]"
    return f"S[table-format={sign}{whole}.{fraction}]"
