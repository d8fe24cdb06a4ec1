"""LaTeX's cells: numbers with one scale and one precision for each column."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from graphprof.core.marks import Mark
from graphprof.render.cells import Numbers, bare_rows, decimals_as_given
from graphprof.render.latex_text import escape
from graphprof.views import units
from graphprof.views.grid import Cell, Grid, Heading, Row
from graphprof.views.trusted import Latex

SIGNS: dict[Mark, str] = {"": "", "lower": r"${\geq}$", "upper": r"${\leq}$", "estimate": r"${\approx}$"}


class Column(NamedTuple):
    heading: Heading
    unit: str
    cells: list[str]  # Not yet escaped.
    numeric: bool
    is_spread: bool  # It is set close beside the column before, under one header.
    marks: list[Mark]


class _Scale(NamedTuple):
    factor: float = 1.0
    name: str = ""
    decimals: int = 0


def _customary(heading: Heading, smallest: float, largest: float) -> str | None:
    """Papers give compute in G, and parameters in M or B. A model too small for that gets what suits it."""
    if heading.unit == "amount" and heading.id.lower().endswith("params") and largest >= 1e5:
        return "B" if largest >= 3e9 else "M"
    is_compute = heading.unit == "amount" and heading.id.lower().endswith(("macs", "flops"))
    is_large = largest >= 1e9 or (largest >= 1e8 and smallest >= 1e7)
    return "G" if is_compute and is_large and largest < 1e14 else None


def _scale(sizes: list[float], heading: Heading, digits: int) -> _Scale:
    """The largest value gets `digits`, and the smallest one more decimal if it needs it."""
    unit, largest, smallest = heading.unit, max(sizes), min(filter(None, sizes), default=0)
    factor, name = 1.0, "\xd7" * (unit == "x")
    if pinned := heading.scale or _customary(heading, smallest, largest):
        factor, name = units.factors(unit)[pinned], pinned
    elif unit in units.SCALES and heading.scale is None:
        factor, name = units.scale_for(largest, unit)
        if smallest < factor / 10:  # 1,960 ms and 17 ms read better than 1.96 s and 0.02 s.
            factor, name = units.scale_for(largest / 10, unit)
    decimals = units.decimals_for(largest / factor, digits)
    is_short = units.decimals_for(smallest / factor, digits - bool(decimals)) > decimals
    decimals += is_short and decimals < 2 and (largest < 1000 * factor or smallest < 10 * factor)
    if factor == 1 and all(type(size) is int for size in sizes):
        decimals = 0
    decimals = heading.decimals if heading.decimals is not None else 2 if unit == "x" else decimals
    return _Scale(factor, "1/s" if name == "/s" else name.replace("us", "\xb5s"), decimals)


def _fixed(value: float, decimals: int, mark: Mark) -> str:
    """A value too small for the column's precision does not pass for zero. One with a mark cannot take "<" too."""
    step = 10.0**-decimals
    if not 0 < value < step / 2:
        return f"{value:,.{decimals}f}"
    return f"{value:.{units.decimals_for(value, 1)}f}" if mark else f"<{step:.{decimals}f}"


def _text(value: Cell, formatted: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) and value == formatted else formatted  # It may be `Latex`.


def columns_of(grid: Grid, rows: Sequence[Row], numbers: Numbers) -> list[Column]:
    formatted = bare_rows(grid, rows, numbers)
    is_raw = grid.style.units == "raw"
    columns = []
    scale = None
    for index, heading in enumerate(grid.headings):
        values = [row.values[index] for row in rows]
        cells = [_text(value, line[index]) for value, line in zip(values, formatted, strict=True)]
        sizes = [abs(value) for value in values if type(value) in (int, float) and math.isfinite(value)]
        numeric = not heading.is_text and all(type(value) in (int, float) for value in values if value is not None)
        is_spread = index > 0 and heading.spread_of == grid.headings[index - 1].id
        as_given = heading.unit == "number" and decimals_as_given(grid, rows, index) is not None
        if not is_spread:
            scalable = not is_raw and numeric and sizes and not as_given and heading.unit not in ("%", "change")
            scale = _scale(sizes, heading, grid.style.digits) if scalable and any(sizes) else None
            if scale and heading.unit == "number" and 0 < min(filter(None, sizes)) < 10.0**-scale.decimals:
                scale = scale if heading.decimals is not None else None  # Such as 1e-05 beside 0.1: each keeps its own.
        marks = [row.marks.get(index, "") for row in rows]
        if scale:
            decimals = scale.decimals if heading.decimals is None else heading.decimals
            scaled = [None if value is None else value / scale.factor for value in values]
            cells = [
                numbers.missingval if value is None else numbers.forced(value, index) or _fixed(value, decimals, mark)
                for value, mark in zip(scaled, marks, strict=True)
            ]
        unit = scale.name if scale else heading.unit * (is_raw and heading.unit in ("s", "B", "/s", "FLOP/s"))
        if unit and not isinstance(heading.header, Latex):  # modelkit's headers end in the raw unit.
            heading = heading._replace(header=heading.header.removesuffix(f" ({heading.unit})"))
        columns.append(Column(heading, unit, cells, numeric, is_spread, marks))
    return columns


def figure(column: Column, row: int) -> str:
    """A number with its mark, and with its signs set as mathematics."""
    return SIGNS[column.marks[row]] + re.sub("^[<+-]", r"${\g<0>}$", column.cells[row])


def is_figure(column: Column, row: int) -> bool:
    return column.numeric and column.cells[row][-1:].isdigit()


def _cell(column: Column, row: int, best: bool, siunitx: bool) -> str:
    text, sign = column.cells[row], SIGNS[column.marks[row]]
    if not is_figure(column, row):
        text = "--" if text == units.MISSING else sign + escape(text)
        return f"{{{text}}}" if siunitx else text
    if siunitx and text[0] == "<":
        return f"{{{figure(column, row)}}}"
    if siunitx:
        return (r"\bfseries " if best else "") + (sign and f"{{{sign}}}") + text.replace(",", "")
    return rf"\textbf{{{figure(column, row)}}}" if best else figure(column, row)


def _spreads(column: Column) -> list[str]:
    """They are flush left, and padded so that their signs and their points both line up."""
    plain = [text for text in column.cells if text[:1].isdigit()]
    blank = re.sub(r"\d", "0", max(plain, key=len, default=""))
    cells = []
    for row, text in enumerate(column.cells):
        missing = blank[: max(len(blank) - len(text), 0)]
        pad, number = rf"\hphantom{{{missing}}}" * bool(missing), figure(column, row)
        cell = f"{pad}({number})" if column.heading.id == "iqr_s" else rf"$\pm$\hspace{{.25em}}{pad}{number}"
        cells.append(cell if is_figure(column, row) else "")
    return cells


def typeset(column: Column, siunitx: bool, best: Sequence[bool]) -> list[str]:
    if column.is_spread:
        return _spreads(column)
    return [_cell(column, row, is_best, siunitx and column.numeric) for row, is_best in enumerate(best)]


def siunitx_spec(column: Column) -> str:
    parts = [cell.replace(",", "").partition(".") for cell in column.cells if cell[-1:].isdigit()]
    sign = "+" if any(whole[0] in "+-" for whole, _, _ in parts) else ""
    whole, fraction = (max((len(part[side].lstrip("+-<")) for part in parts), default=1) for side in (0, 2))
    if any(column.marks):  # siunitx's own comparators fail in text mode.
        return f"S[table-format={{{SIGNS['lower']}}}{sign}{whole}.{fraction}, table-align-text-before=false]"
    return f"S[table-format={sign}{whole}.{fraction}]"
