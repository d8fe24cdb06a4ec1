"""The table on a terminal, drawn by rich: guides, colour and share bars, within the width."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import ConsoleOptions, RenderableType
from rich.table import Table
from rich.text import Text

from graphprof.render.cells import format_rows, header_of, printable, without_type
from graphprof.views.grid import Grid, Row
from graphprof.views.units import PLAIN_SIGNS, SIGNS

_BOXES = {"simple": box.SIMPLE_HEAD, "rounded": box.ROUNDED, "ascii": box.ASCII, "none": None}
_BAR_WIDTH = 6
_EIGHTHS = " \u258f\u258e\u258d\u258c\u258b\u258a\u2589"
_NAME_WIDTH = 20  # Names give way down to this, before a column is dropped.


def _guides(rows: Sequence[Row], ascii_only: bool) -> list[str]:
    through, branch, last = ("| ", "|-", "`-") if ascii_only else ("\u2502 ", "\u251c\u2500", "\u2514\u2500")
    guides = []
    continued: list[bool] = []  # For each depth, whether a later sibling follows.
    for row in reversed(rows):
        continued = (continued + [False] * (row.depth + 1))[: row.depth + 1]
        stems = [through if goes_on else "  " for goes_on in continued[1:-1]]
        guides.append("".join(stems) + (branch if continued[-1] else last) if row.depth else "")
        continued[-1] = True
    return guides[::-1]


def _bar(share: float, ascii_only: bool) -> str:
    full, part = divmod(round(min(share, 1) * _BAR_WIDTH * 8), 8)
    return "#" * (full + (part >= 4)) if ascii_only else "\u2588" * full + _EIGHTHS[part].strip()


def _look(row: Row, grid: Grid, accent: str) -> str:
    return "dim" if row.muted else f"bold {accent}" if row.stage else "bold" if grid.rooted and not row.depth else ""


def _headline(grid: Grid, accent: str) -> Table:
    """Each sentence wraps beside its number, and what it is about stands out."""
    sentences = Table.grid(padding=(0, 1))
    for at, line in enumerate(grid.headline, 1):
        text = Text(printable(line), overflow="fold")
        text.stylize(f"bold {accent}", 0, text.plain.find(": ") + 1)
        sentences.add_row(*[Text(f"{at}.", "dim")] * (len(grid.headline) > 1), text)
    return sentences


def draw(grid: Grid, options: ConsoleOptions) -> Iterator[RenderableType]:
    style, rows = grid.style, [*grid.rows, *grid.shown_totals]
    accent = "" if style.color == "none" else style.color
    cells = [
        [printable(cell if h.is_text else cell.replace(" ", "")) for cell, h in zip(line, grid.headings, strict=True)]
        for line in format_rows(grid, rows, signs=PLAIN_SIGNS if options.ascii_only else SIGNS)
    ]
    headers = [printable(header_of(heading, grid)) for heading in grid.headings]
    widths = {
        index: max(map(cell_len, [*header.split(), *(line[index] for line in cells)]), default=0)
        for index, header in enumerate(headers)
    }
    names = [
        Text.assemble((guide, "dim"), (printable(row.label), _look(row, grid, accent)))
        for row, guide in zip(rows, _guides(rows, options.ascii_only), strict=True)
    ]
    longest = max([cell_len(grid.name_header), *(name.cell_len for name in names)])
    bars = style.bars and any(row.bar for row in rows)
    framed = style.box in ("rounded", "ascii")
    gap = 3 if framed else 2

    def room() -> int:
        return (
            options.max_width - 4 * framed - sum(width + gap for width in widths.values()) - bars * (_BAR_WIDTH + gap)
        )

    dropped = []
    while widths and room() < min(longest, _NAME_WIDTH):
        index = max(widths, key=lambda index: (grid.headings[index].is_text, index))
        dropped.append(headers[index])
        del widths[index]

    for name, row in zip(names, rows, strict=True):  # The type goes first, then the start of a dotted name.
        if name.cell_len > room():
            name.plain = without_type(name.plain)
        guide, label = name.plain[: 2 * row.depth], name.plain[2 * row.depth :]
        if name.cell_len > room() > len(guide) + 6 and "." in label:
            name.plain = guide + ("~" if options.ascii_only else "\u2026") + label[len(guide) + 1 - room() :]

    padding = (0, 1) if framed else (0, 0, 0, 2 if style.box == "none" else 1)
    table = Table(
        box=_BOXES[style.box], show_edge=framed, pad_edge=framed, padding=padding, header_style=f"bold {accent}"
    )
    table.add_column(
        Text(grid.name_header),
        no_wrap=True,
        width=max(min(longest, room()), 4),
        overflow="crop" if options.ascii_only else "ellipsis",
    )
    for index, width in widths.items():
        table.add_column(Text(headers[index]), justify="left" if grid.headings[index].is_text else "right", width=width)
    if bars:
        table.add_column(width=_BAR_WIDTH, style=accent)
    for position, (row, name, line) in enumerate(zip(rows, names, cells, strict=True)):
        shown = [Text(line[index], f"bold {accent}" if index in row.best else "") for index in widths]
        bar = [Text(_bar(row.bar, options.ascii_only))] if bars else []
        table.add_row(
            name,
            *shown,
            *bar,
            style="bold" if position >= len(grid.rows) else "",
            end_section=framed and position == len(grid.rows) - 1,
        )
    if grid.headline:
        yield _headline(grid, accent)
        yield Text()
    yield table
    notes = [f"Too narrow for: {', '.join(reversed(dropped))}."] if dropped else []
    notes += grid.footer[len(grid.gaps) :]
    for note in ["", *grid.gaps, *notes] if notes or grid.gaps else ():
        yield Text(printable(note), ("yellow" if accent else "bold") if note in grid.gaps else "dim")
