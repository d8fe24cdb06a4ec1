"""Fitting a table to a paper's column: its size, the columns that give way, and whether it must span the page."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphprof.render.latex_cells import Column
from graphprof.views.grid import Row
from graphprof.views.trusted import Latex

COLUMN_PT, PAGE_PT = 219, 345  # The narrowest in common use: ACL's column, and the page of LaTeX's article.
GAP_PT, INDENT_EM, ROWS_ON_A_PAGE = 6, 0.8, 48  # The gap is the least between columns.
# Size commands, with the width in points of a digit at 10 pt.
_SIZES = (("", 5.0), (r"\small", 4.63), (r"\footnotesize", 4.25))
_WIDTHS = {**dict.fromkeys(" .,:;il[]'", 0.58), **dict.fromkeys("()frjts", 0.8), **dict.fromkeys("mw%", 1.6)}
_TALL, _NARROWEST_NAME = 34, 20
# Of the columns that nobody asked for, these give way, the least needed first.
_SPARE = (
    *("throughput", "items_per_s_ratio", "output_shape", "input_shape", "device", "param_bytes", "macs_ratio"),
    *("peak_bytes", "speedup", "total_s", "p95_s", "calls", "net_pct", "flops_pct", "params_pct"),
)


def span(text: str) -> float:
    """The text's width in digits, erring on the wide side."""
    citations = 4.5 * text.source.count("cite") if isinstance(text, Latex) else 0
    return citations + sum(_WIDTHS.get(c, 1.55 if c.isupper() else 1.06 if c.isalpha() else 1.0) for c in text)


def _cells_span(column: Column) -> float:
    signs = 1.6 * (any(column.marks) or any(cell[:1] in "<+-" for cell in column.cells if len(cell) > 1))
    bold = 1.15 if column.heading.better and not column.is_spread else 1
    return bold * max(map(span, column.cells), default=0) + signs + 2.3 * column.is_spread


def header_lines(column: Column) -> list[str]:
    header = column.heading.header
    width = max(round(_cells_span(column)), 11)
    lines: list[str] = (
        [header] if isinstance(header, Latex) else textwrap.wrap(header, width, break_long_words=False) or [""]
    )
    if lines[-1] in ("%", "(%)") and len(lines) > 1:
        return [*lines[:-1], "(%)"]
    return [*lines, f"({column.unit})"] if column.unit else lines


def _width(columns: Sequence[Column], digit: float) -> float:
    """In points, with the gap before each."""
    spans: list[tuple[float, float]] = []
    for column in columns:
        if column.is_spread:
            spans[-1] = spans[-1][0] + _cells_span(column), spans[-1][1]
        else:
            spans.append((_cells_span(column), max(map(span, header_lines(column)))))
    return sum(max(pair) * digit + GAP_PT for pair in spans)


class Fit(NamedTuple):
    kept: list[int]  # The positions of the columns.
    size: str
    width: float  # In points, with the least gaps.
    name_width: int | None = None  # In points, if names must wrap.
    wide: bool = False  # It needs both columns of a paper.
    shrunk: bool = False  # It may be too wide even for the page.


def _choices(columns: Sequence[Column]) -> Iterator[list[int]]:
    """All the columns, then fewer and fewer. A spread goes with its centre."""
    kept = list(range(len(columns)))
    yield kept
    optional = {column.heading.id for column in columns if column.heading.optional}
    for id in filter(optional.__contains__, _SPARE):
        kept = [at for at in kept if id not in (columns[at].heading.id, columns[at].heading.spread_of)]
        if sum(columns[at].numeric for at in kept) >= 2:
            yield kept


def fit(
    columns: Sequence[Column], rows: Sequence[Row], lines: int, text_width: float | None, wide: bool | None, long: bool
) -> Fit:
    """Spare columns give way, then names wrap, then the table spans the page. Only then is it scaled."""
    names = [span(row.label) + 2 * INDENT_EM * row.depth + row.quoted for row in rows]
    longest = max([7, *names])
    sizes = _SIZES if text_width and (long or lines <= _TALL) else _SIZES[-1:]
    rooms = [(text_width or (PAGE_PT if wide or long else COLUMN_PT), bool(wide))]
    if long or wide is None:
        rooms.append((max(PAGE_PT, text_width or 0), True))
    for room, is_wide in rooms:
        for kept in _choices(columns):
            for size, digit in sizes:
                figures = _width([columns[at] for at in kept], digit)
                if longest * digit + figures <= room:
                    return Fit(kept, size, longest * digit + figures, wide=is_wide)
        left = (room - figures) / digit
        wrapped = sum(math.ceil(1.2 * name / max(left, 1)) - 1 for name in names if name > left)
        if left >= _NARROWEST_NAME and (long or lines + wrapped <= ROWS_ON_A_PAGE):
            return Fit(kept, size, room, int(left * digit), is_wide)
    if long:  # Several pages cannot be scaled.
        return Fit(kept, r"\tiny", room, round(max(left, _NARROWEST_NAME) * digit), is_wide)
    wraps = longest > 2 * _NARROWEST_NAME and lines <= _TALL
    return Fit(
        kept, size, longest * digit + figures, round(2 * _NARROWEST_NAME * digit) if wraps else None, is_wide, True
    )
