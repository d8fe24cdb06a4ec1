"""LaTeX tables fit for a paper: their frame, and fitting them to the page."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphprof.render.cells import Numbers, printable
from graphprof.render.latex_cells import Column, columns_of, siunitx_spec, typeset
from graphprof.render.latex_text import escape
from graphprof.views.grid import Grid, Row

OPTIONS = ("caption", "label", "siunitx", "total", "wide", "text_width", *Numbers._fields)
# Size commands, with the width in points of a digit at 10 pt.
_SIZES = (("", 5.0), (r"\small", 4.63), (r"\footnotesize", 4.25), (r"\scriptsize", 3.99))
_WIDTHS = {**dict.fromkeys(" .,:;il[]'", 0.58), **dict.fromkeys("()frjts", 0.8), **dict.fromkeys("mw%", 1.6)}
_ROWS_ON_A_PAGE, _TALL = 48, 38
_GAP_PT, _INDENT_EM, _NARROWEST_NAME = 8, 0.8, 18
_SISETUP = r"\sisetup{mode=text, reset-text-series=false, group-digits=none, retain-explicit-plus}"


def _span(text: str) -> float:
    """The text's width in digits, erring on the wide side."""
    return sum(_WIDTHS.get(char, 1.6 if char.isupper() else 1.08 if char.isalpha() else 1.0) for char in text)


class _Head(NamedTuple):
    specs: list[str]
    titles: list[str]
    span: float


def _head(columns: list[Column], siunitx: bool) -> _Head:
    specs, titles, span = list[str](), list[str](), 0.0
    for column in columns:
        widest = 1.08 * max(map(_span, column.cells), default=0) + 1.6 * any(column.marks)  # Bold is wider.
        if column.spread:
            specs.append(r"@{\,}r")
            titles[-1] = rf"\multicolumn{{2}}{{r}}{titles[-1]}"
            span += widest + 1
            continue
        lines = textwrap.wrap(column.header, max(round(widest), 10), break_long_words=False) or [""]
        lines += [f"({column.unit})"] if column.unit else []
        side = "r" if column.numeric else "l"
        title = r"\\".join(map(escape, lines))
        if len(lines) > 1:
            title = rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{title}\end{{tabular}}"
        specs.append(siunitx_spec(column) if siunitx and column.numeric else side)
        titles.append(f"{{{title}}}")
        span += max(widest, *map(_span, lines))
    return _Head(specs, titles, span)


class _Fit(NamedTuple):
    size: str
    name_width: int | None = None  # In points, if names must wrap.
    shrunk: bool = False


def _fit(rows: Sequence[Row], head: _Head, text_width: float, long: bool) -> _Fit:
    """The largest size that fits. Past the smallest, one page is scaled down, and several wrap their names."""
    names = max((_span(row.label) + 2 * _INDENT_EM * row.depth for row in rows), default=0) + 1
    room = text_width - _GAP_PT * len(head.titles)
    for size, digit in _SIZES[2 if len(rows) > _TALL and not long else 0 :]:
        if (max(names, 7) + head.span) * digit <= room:
            return _Fit(size)
    left = room / digit - head.span
    if not long:
        wraps = names > 2 * _NARROWEST_NAME and len(rows) <= _TALL
        return _Fit(size, round(2 * _NARROWEST_NAME * digit) if wraps else None, True)
    return _Fit(size if left > _NARROWEST_NAME else r"\tiny", round(max(left, _NARROWEST_NAME) * digit))


def _name(row: Row, wraps: bool) -> str:
    name = escape(row.label)
    indent = rf"\hspace*{{{row.depth * _INDENT_EM:g}em}}" if row.depth else ""
    return r"\raggedright " + indent + name.replace(".", r".\allowbreak{}") if wraps else indent + name


def latex(
    grid: Grid,
    tablefmt: str,
    *,
    caption: str | None = None,
    label: str | None = None,
    siunitx: bool = False,
    total: bool = True,
    wide: bool = False,
    text_width: float = 345,
    **number_options: Any,
) -> str:
    if label is not None and not re.fullmatch(r"[\w:./ +-]+", label, re.ASCII):
        raise ValueError(f"label may hold letters, digits and :./_+- only, not {label!r}")
    rows = [*grid.rows, *(grid.totals if total else ())]
    long = tablefmt == "latex_longtable" or len(grid.rows) > _ROWS_ON_A_PAGE
    if long and wide:
        raise ValueError("a table of several pages cannot be wide: lower max_rows, or leave wide out")
    columns = columns_of(grid, rows, Numbers(**number_options))
    head = _head(columns, siunitx)
    fit = _fit(rows, head, text_width, long)

    booktabs = tablefmt not in ("latex", "latex_raw")
    top, middle, bottom = (r"\toprule", r"\midrule", r"\bottomrule") if booktabs else [r"\hline"] * 3
    heading = [top, " & ".join([escape(grid.name_header), *head.titles]) + r" \\", middle]
    body = []
    for at, row in enumerate(rows):
        cells = [typeset(c, at, index in row.best, siunitx) for index, c in enumerate(columns)]
        body += [middle] if at == len(grid.rows) else []
        body.append(" & ".join([_name(row, bool(fit.name_width)), *cells]) + (r" \\" if cells else r" \tabularnewline"))
    layout = "{@{}" + (f"p{{{fit.name_width}pt}}" if fit.name_width else "l") + "".join(head.specs) + "@{}}"

    floating = grid.floats or wide or caption is not None or label is not None
    if caption is None:
        caption = " ".join([escape(grid.caption), *(c.spread.sentence for c in columns if c.spread)])
    else:
        caption = _as_caption(caption)
    if grid.caveats:
        stop = "." * bool(re.search(r"[^.!?\s]\Z", caption))
        caption = " ".join([caption + stop, *map(escape, grid.caveats)]).strip()
    title = rf"\caption{{{caption}}}" + (rf"\label{{{label}}}" if label else "")
    setup = [fit.size + rf"\setlength{{\tabcolsep}}{{{_GAP_PT // 2}pt}}", *([_SISETUP] if siunitx else [])]
    if long:
        first = [title + r" \\", *heading, r"\endfirsthead"] if floating else []
        repeated = [*heading, r"\endhead", bottom, r"\endfoot"]
        table = [rf"\begin{{longtable}}{layout}", *first, *repeated, *body, r"\end{longtable}"]
    else:
        table = [rf"\noindent\begin{{tabular}}{layout}", *heading, *body, bottom, r"\end{tabular}"]
    if fit.shrunk:  # Without graphicx it still compiles, at its full width.
        table = [
            r"\providecommand{\resizebox}[3]{#3}\noindent\resizebox{\linewidth}{!}{%",
            *table[:-1],
            table[-1] + "}",
        ]
    if floating and not long:
        kind = "table*" if wide else "table"
        document = [
            rf"\begin{{{kind}}}[tbp]",
            r"\centering\setlength{\belowcaptionskip}{4pt}",
            title,
            *setup,
            *table,
            rf"\end{{{kind}}}",
        ]
    else:
        document = [r"\begingroup", *setup, *table, r"\endgroup"]

    packages = {"booktabs": booktabs, "longtable": long, "siunitx": siunitx, "graphicx": fit.shrunk}
    needed = ", ".join(name for name, used in packages.items() if used)
    comments = [rf"Needs \usepackage{{{needed}}}" if needed else "Needs no package", *grid.footer]
    return "\n".join([*(f"% {printable(c).encode('ascii', 'backslashreplace').decode()}" for c in comments), *document])


def _as_caption(caption: str) -> str:
    """A caption is text. One that holds a command or mathematics is LaTeX, and stays as it was written."""
    return caption if re.search(r"\\[a-zA-Z%&#_]|\$[^$\s][^$]*(?<!\s)\$", caption) else escape(caption)
