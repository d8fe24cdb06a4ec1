"""A table's figures as LaTeX commands, so that the running text cannot drift from the table."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter

from graphprof.render.cells import Numbers
from graphprof.render.latex import comment
from graphprof.render.latex_cells import Column, columns_of, figure, is_figure
from graphprof.render.latex_text import escape
from graphprof.views.grid import GROUP, Grid

_DIGITS = ("Zero", "One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")
_WORDS = {**dict(zip("0123456789", _DIGITS, strict=True)), ".": "Point", "%": "Pct", "+": "Plus"}


def _letters(text: str) -> str:
    """A command's name holds nothing but letters: "ResNet-18" becomes "ResNetOneEight"."""
    ascii = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    parts = re.findall(r"[A-Za-z]+|[\d%+]|(?<=\d)\.(?=\d)", ascii)
    return "".join(_WORDS.get(part, part[0].upper() + part[1:]) for part in parts)


def _value(column: Column, row: int) -> str:
    unit = "%" if column.heading.unit in ("%", "change") else column.unit.removeprefix("1")
    space = "" if unit in ("", "%", "\xd7", "/s") else r"\,"
    return figure(column, row) + space + escape(unit)


def macros(grid: Grid, prefix: str = "") -> str:
    """An unknown figure gets no command, so that a text which cites it fails to compile."""
    if not isinstance(prefix, str) or not re.fullmatch("[A-Za-z]*", prefix):
        raise ValueError(f"prefix may hold letters only, as a LaTeX command does, not {prefix!r}")
    rows = [*grid.rows, *grid.totals]
    columns = columns_of(grid, rows, Numbers())
    headers = {heading.id: heading.header for heading in grid.headings}
    titles = [f"{headers.get(h.spread_of, h.spread_of)} {h.header}" if h.spread_of else h.header for h in grid.headings]
    repeats, used = Counter(str(row.name) for row in rows), set[str]()
    lines = [comment(line) for line in ("Needs no package", *grid.headline, *grid.footer)]
    for at, row in enumerate(rows):
        group = row.values[grid.headings.index(GROUP)] if GROUP in grid.headings and repeats[row.name] > 1 else None
        subject = f"{group}, {row.name}" if group else row.name
        for column, title in zip(columns, titles, strict=True):
            if is_figure(column, at):
                name = stem = prefix + (_letters(subject) or "Row") + _letters(title)
                count = 1
                while name in used:
                    name = stem + _letters(str(count := count + 1))
                used.add(name)
                lines.append(rf"\newcommand{{\{name}}}{{{_value(column, at)}}} {comment(f'{subject}: {title}')}")
    return "\n".join(lines)
