"""Markdown and tabulate's other formats, with each one's markup escaped."""

from __future__ import annotations

import html
import re
from collections.abc import Callable
from typing import Any

from graphprof.render.cells import LONE_UNDERSCORE, Numbers, as_sheet_text, format_rows, header_of, printable
from graphprof.views.grid import Grid

OPTIONS = (
    *("floatfmt", "intfmt", "missingval", "numalign", "stralign", "colalign", "colglobalalign", "headersalign"),
    *("headersglobalalign", "showindex", "maxcolwidths", "maxheadercolwidths", "rowalign"),
    *("break_long_words", "break_on_hyphens"),
)


def _backslashed(pattern: str) -> Callable[[str], str]:
    special = re.compile(pattern)
    return lambda text: special.sub(r"\\\g<0>", printable(text))


def _entities(pattern: str) -> Callable[[str], str]:
    special = re.compile(pattern)
    return lambda text: special.sub(lambda match: f"&#{ord(match[0])};", printable(text))


_markdown_marks = _backslashed(rf"[\\`*<>|~&$!]|\](?=[(\[:])|(?<!\w)\[(?![\d*\]])|:(?=//|\w+:)|{LONE_UNDERSCORE}")
# GitHub links these and notifies people, even after a backslash. A comment in the middle shows nothing, and stops that.
_GITHUB_REFERENCE = re.compile(r"@(?=\w)|#(?=\d)|\bGH-(?=\d)", re.IGNORECASE)


def markdown(text: str) -> str:
    lines = (_GITHUB_REFERENCE.sub(r"\g<0><!-- -->", _markdown_marks(line)) for line in text.split("\n"))
    escaped = "&#10;".join(lines)
    return re.sub(r"^ | $", "&#32;", escaped)


def _markdown_sentence(text: str) -> str:
    """A name at its start must not begin a heading or a list."""
    return re.sub(r"^(\d+(?=[.)] )|(?=[-+#]))", r"\1\\", markdown(text))


def _wiki(text: str) -> str:
    harmless = re.fullmatch(r"[\w .,%()/]*", text) and "__" not in text
    return text if harmless else f"<nowiki>{html.escape(printable(text), quote=False).replace('|', '&#124;')}</nowiki>"


_MARKUP: dict[str, Callable[[str], str]] = {
    "github": markdown,
    "pipe": markdown,
    "youtrack": markdown,
    "rst": _backslashed(rf"[\\`*|]|:$|{LONE_UNDERSCORE}|^[^\w\\`*|]|(?<=\w)[.)](?= |$)"),
    "mediawiki": _wiki,
    "jira": _entities(rf"[\\|*{{}}\[\]!^~+?&#]|(?<!\w)-(?=\S)|{LONE_UNDERSCORE}"),
    "textile": _entities(rf"[|*<>&\"!^~+?@%=\[\]{{}}]|(?<!\w)-(?=\S)|{LONE_UNDERSCORE}"),
    "asciidoc": _entities(rf"[|*`#^~+<>&\[\]{{}}]|{LONE_UNDERSCORE}"),
    "moinmoin": _entities(rf"[|'`<>&^~\[\]{{}}]|{LONE_UNDERSCORE}"),
    "orgtbl": lambda text: printable(text).replace("|", r"\vert{}"),
    "tsv": lambda text: as_sheet_text(printable(text)),
}
_MARKDOWN = ("github", "pipe", "youtrack")
_WIDE = 8  # Columns of figures.


def through_tabulate(grid: Grid, tablefmt: str, **options: Any) -> str:
    from tabulate import tabulate

    numbers = Numbers(**{key: options.pop(key) for key in Numbers._fields if key in options})
    escape = _MARKUP.get(tablefmt, printable)
    is_markdown = tablefmt in _MARKDOWN
    indent = "&nbsp;&nbsp;" if is_markdown else "\u00a0\u00a0" if tablefmt in _MARKUP else "  "
    bold = "**{}**" if is_markdown or tablefmt == "rst" else "*{}" if tablefmt not in _MARKUP else "{} (best)"

    # A browser squeezes a wide table by breaking its cells, and would part a number from its unit.
    space = "\u00a0" if is_markdown and len(grid.headings) > _WIDE else " "

    rows = [*grid.rows, *grid.shown_totals]
    table = []
    for row, cells in zip(rows, format_rows(grid, rows, numbers), strict=True):
        line = [indent * row.depth + (bold if row.stage and is_markdown else "{}").format(escape(row.label))]
        for index, (cell, value) in enumerate(zip(cells, row.values, strict=True)):
            is_text = isinstance(value, str) or index in row.marks or (value is None and tablefmt == "rst")
            cell = escape(cell) if is_text else cell
            cell = cell if isinstance(value, str) else cell.replace(" ", space)
            line.append(bold.format(cell) if index in row.best else cell)
        table.append(line)
    # The cells are finished strings, which tabulate must not read as numbers again.
    words, figures = options.pop("stralign", "left"), options.pop("numalign", "right")
    if table and "colglobalalign" not in options:
        aligned = [words, *(words if heading.is_text else figures for heading in grid.headings)]
        options.setdefault("colalign", ["right"] * (options.get("showindex") in (True, "always")) + aligned)
    if tablefmt == "tsv":
        options.update(colalign=None, stralign=None)
    headers = [escape(text) for text in (grid.name_header, *(header_of(h, grid) for h in grid.headings))]
    # "pipe" is "github" with alignment colons.
    form = "pipe" if tablefmt == "github" else tablefmt
    text = tabulate(table, headers, form, disable_numparse=True, preserve_whitespace=True, **options)
    if tablefmt == "tsv":
        return text
    sentence = _markdown_sentence if is_markdown else escape
    headline = [sentence(line) for line in grid.headline]
    if len(headline) > 1:
        headline = [f"{at}. {line}" for at, line in enumerate(headline, 1)]
    elif is_markdown:
        headline = list(map(bold.format, headline))
    bullet = "- " if is_markdown else "| " if tablefmt == "rst" else ""
    notes = [bullet + sentence(line) for line in grid.footer]
    return "\n\n".join(filter(None, ["\n".join(headline), text, "\n".join(notes)]))
