"""Plain text: the form of `str()`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphprof.render.cells import format_rows, header_of, printable
from graphprof.views.grid import Grid, Row


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _indents(rows: Sequence[Row]) -> Iterator[str]:
    """A line runs down from each stage, beside its layers."""
    stages: list[int] = []  # The depths of those above the row.
    for row in rows:
        stages = [depth for depth in stages if depth < row.depth]
        at = stages[-1] if stages and not row.stage else 0
        yield "  " * at + "| " + "  " * (row.depth - at - 1) if at else "  " * row.depth
        stages += [row.depth] * row.stage


def plain(grid: Grid) -> str:
    """By hand, since tabulate would take longer than metering a small model does."""
    rows = [*grid.rows, *grid.shown_totals]
    table = [[grid.name_header, *(header_of(heading, grid) for heading in grid.headings)]]
    for row, indent, cells in zip(rows, _indents(rows), format_rows(grid, rows), strict=True):
        marked = [f"*{cell}" if index in row.best else cell for index, cell in enumerate(cells)] if row.best else cells
        table.append([indent + row.label, *marked])
    columns = []
    for left, column in zip(
        [True, *(heading.is_text for heading in grid.headings)], zip(*table, strict=True), strict=True
    ):
        cells = list(map(printable, column))
        widths = list(map(_width, cells))
        most = max(widths)
        padded = zip(cells, widths, strict=True)
        columns.append([cell + " " * (most - w) if left else " " * (most - w) + cell for cell, w in padded])
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    rule = "  ".join("-" * _width(column[0]) for column in columns)
    if grid.shown_totals:
        lines.insert(len(grid.rows) + 1, rule)
    lines.insert(1, rule)
    if grid.headline:
        lines[:0] = [*map(printable, grid.numbered_headline), ""]
    footer = list(map(printable, grid.footer))
    if any(row.best for row in rows):
        footer.insert(len(grid.gaps), "* best")
    return "\n".join([*lines, *([""] if footer else []), *footer])
