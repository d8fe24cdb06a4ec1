"""A table as HTML without scripts. It takes its colours from the page, so it reads in dark mode too."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html import escape
from typing import Any

from graphprof.render.cells import Numbers, format_rows, header_of, printable
from graphprof.views.grid import Grid
from graphprof.views.units import SIGNS

_RULE = "1px solid rgba(128,128,128,.5)"
_CELL = "padding:.15em .6em;white-space:pre;text-align:"


def text(value: str) -> str:
    return escape("\n".join(map(printable, value.split("\n"))))


def headline(sentences: Sequence[str]) -> str:
    """What each sentence is about stands out."""
    lines = [re.sub(r"\A(.*?:) ", r"<b>\1</b> ", text(line)) for line in sentences]
    if len(lines) < 2:
        return "".join(f"<p>{line}</p>" for line in lines)
    return f"<ol>{''.join(f'<li>{line}</li>' for line in lines)}</ol>"


def html_table(grid: Grid, **number_options: Any) -> str:
    sides = ["left", *("left" if heading.is_text else "right" for heading in grid.headings)]
    headers = [grid.name_header, *(header_of(heading, grid) for heading in grid.headings)]
    head = "".join(f'<th style="{_CELL}{side}">{text(h)}</th>' for h, side in zip(headers, sides, strict=True))
    # The classes keep notebooks from reading dollar signs in names as mathematics.
    lines = [
        '<div class="graphprof tex2jax_ignore mathjax_ignore">',
        *([headline(grid.headline)] if grid.headline else []),
        '<table style="border-collapse:collapse;font-variant-numeric:tabular-nums">',
        f'<thead><tr style="border-bottom:{_RULE}">{head}</tr></thead>',
        "<tbody>",
    ]
    rows = [*grid.rows, *grid.shown_totals]
    table = format_rows(grid, rows, Numbers(**number_options), SIGNS)
    for position, (row, cells) in enumerate(zip(rows, table, strict=True)):
        bar = ""
        if row.bar and grid.style.bars:
            bar = f";background:linear-gradient(90deg,rgba(239,101,72,.25) {row.bar:.1%},transparent 0)"
        name = f'<td style="{_CELL}left;padding-left:{0.6 + 1.2 * row.depth:g}em{bar}">{text(row.label)}</td>'
        shown = [f"<b>{text(cell)}</b>" if index in row.best else text(cell) for index, cell in enumerate(cells)]
        rest = "".join(f'<td style="{_CELL}{side}">{cell}</td>' for cell, side in zip(shown, sides[1:], strict=True))
        look = f"border-top:{_RULE}" if position == len(grid.rows) else "opacity:.7" if row.muted else ""
        lines.append(f'<tr style="{look}">{name}{rest}</tr>' if look else f"<tr>{name}{rest}</tr>")
    lines.append("</tbody></table>")
    if grid.footer:
        notes = [f"<b>{text(line)}</b>" if line in grid.gaps else text(line) for line in grid.footer]
        lines.append(f'<p style="opacity:.8;font-size:.9em">{"<br>".join(notes)}</p>')
    return "\n".join([*lines, "</div>"])


def html_document(grid: Grid) -> str:
    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>graphprof</title>'
    body = f'<body style="font-family:system-ui,sans-serif">\n{html_table(grid)}\n</body>'
    return f'<!doctype html>\n<html lang="en"><head>{head}</head>\n{body}</html>\n'
