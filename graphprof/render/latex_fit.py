"""Fitting a table to a paper's column: its size, the columns that give way, and whether it must span the page."""

from __future__ import annotations

import itertools
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphprof.render.cells import without_type
from graphprof.render.latex_cells import Column
from graphprof.views.grid import Grid, Row
from graphprof.views.trusted import Latex

COLUMN_PT, PAGE_PT = 219, 345  # The narrowest in common use: ACL's column, and the page of LaTeX's article.
GAP_PT, INDENT_EM, ROWS_ON_A_PAGE = 6, 0.8, 48  # The gap is the least between columns.
# Size commands, with the width in points of a digit at 10 pt.
_SIZES = (("", 5.0), (r"\small", 4.63), (r"\footnotesize", 4.25))
_WIDTHS = {**dict.fromkeys(" .,:;il[]'", 0.58), **dict.fromkeys("()frjts", 0.8), **dict.fromkeys("mw%", 1.6)}
_TALL, _NARROWEST_NAME = 34, 20
# Of the columns that nobody asked for, these give way, the least needed first.
_SPARE = (
    *("caller", "location", "prompt_tokens", "new_tokens", "prefill_s", "decode_s"),
    *("throughput", "items_per_s_ratio", "output_shape", "input_shape", "device", "param_bytes", "macs_ratio"),
    *("peak_bytes", "speedup", "total_s", "p95_s", "calls", "params_pct", "flops_pct", "net_pct", "p50_s", "params"),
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
    header, unit = column.heading.header, column.unit
    if not unit and not isinstance(header, Latex) and (percent := re.fullmatch(r"(.+) (?:%|\(%\))", header)):
        header, unit = percent[1], "%"
    width = max(round(_cells_span(column)), 12)
    lines: list[str] = (
        [header] if isinstance(header, Latex) else textwrap.wrap(header, width, break_long_words=False) or [""]
    )
    return [*lines, f"({unit})"] if unit else lines


class _Figures(NamedTuple):
    """A choice of columns."""

    kept: list[int]
    digits: float
    gaps: float  # In points.

    def width(self, digit: float) -> float:
        return self.digits * digit + self.gaps


def _figures(columns: Sequence[Column], kept: list[int]) -> _Figures:
    spans: list[tuple[float, float]] = []  # Of the cells, and of their header.
    for column in (columns[at] for at in kept):
        if column.is_spread:
            spans[-1] = spans[-1][0] + _cells_span(column), spans[-1][1]
        else:
            spans.append((_cells_span(column), max(map(span, header_lines(column)))))
    return _Figures(kept, sum(map(max, spans)), GAP_PT * len(spans))


class Fit(NamedTuple):
    kept: list[int]  # The positions of the columns.
    labels: list[str]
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


def _untyped(label: str) -> str:
    """Without the type in brackets, unless the name is only a number."""
    is_kept = isinstance(label, Latex) or label[:1].isdigit()
    return label if is_kept else without_type(label)


class _Names(NamedTuple):
    labels: list[str]
    spans: list[float]
    longest: float


def _names(rows: Sequence[Row], labels: list[str]) -> _Names:
    spans = [span(label) + 2 * INDENT_EM * row.depth + row.quoted for label, row in zip(labels, rows, strict=True)]
    return _Names(labels, spans, max([7, *spans]))


def fit(
    columns: Sequence[Column], grid: Grid, lines: int, text_width: float | None, wide: bool | None, long: bool
) -> Fit:
    """A tree's types give way, then spare columns. Then names wrap, then it spans the page. Only then is it scaled."""
    rows = [*grid.rows, *grid.totals]
    namings = [_names(rows, [row.label for row in rows])]
    if any(row.depth for row in rows):
        namings.append(_names(rows, [_untyped(row.label) for row in rows]))
    choices = [_figures(columns, kept) for kept in _choices(columns)]
    sizes = _SIZES if text_width and (long or lines <= _TALL) else _SIZES[-1:]
    rooms = [(text_width or (PAGE_PT if wide or long else COLUMN_PT), bool(wide))]
    if long or wide is None:
        rooms.append((max(PAGE_PT, text_width or 0), True))

    fewest, shortest, (smallest, narrow) = choices[-1], namings[-1], sizes[-1]
    for room, is_wide in rooms:
        for figures, names, (size, digit) in itertools.product(choices, namings, sizes):
            if (width := names.longest * digit + figures.width(digit)) <= room:
                return Fit(figures.kept, names.labels, size, width, wide=is_wide)
        left = (room - fewest.width(narrow)) / narrow
        wrapped = sum(math.ceil(1.2 * name / max(left, 1)) - 1 for name in shortest.spans if name > left)
        is_tidy = wrapped <= max(lines // 4, 2) and lines + wrapped <= ROWS_ON_A_PAGE
        if left >= _NARROWEST_NAME and (long or is_tidy):
            return Fit(fewest.kept, shortest.labels, smallest, room, int(left * narrow), is_wide)
    if long:  # Several pages cannot be scaled.
        return Fit(fewest.kept, shortest.labels, r"\tiny", room, round(_NARROWEST_NAME * narrow))
    wraps = shortest.longest > 2 * _NARROWEST_NAME and lines <= _TALL
    name_width = round(2 * _NARROWEST_NAME * narrow) if wraps else None
    return Fit(fewest.kept, shortest.labels, smallest, width, name_width, is_wide, shrunk=True)
