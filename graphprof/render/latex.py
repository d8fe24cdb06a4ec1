"""LaTeX tables fit for a paper: a short caption, the table, and its conditions in a note below."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from graphprof.render.cells import Numbers, printable
from graphprof.render.latex_cells import Column, columns_of, siunitx_spec, typeset
from graphprof.render.latex_fit import COLUMN_PT, GAP_PT, INDENT_EM, ROWS_ON_A_PAGE, Fit, fit, header_lines
from graphprof.render.latex_text import escape, sentences
from graphprof.views import captions
from graphprof.views.grid import GROUP, Grid, Row
from graphprof.views.trusted import Latex

OPTIONS = ("caption", "label", "note", "siunitx", "total", "wide", "text_width", "findings", *Numbers._fields)
_SISETUP = r"\sisetup{mode=text, reset-text-series=false, group-digits=none, retain-explicit-plus}"
_DAGGER = r"$^\dagger$"
_SPREADS = {"iqr_s": "Latency is the median, with the IQR in brackets.", "std_s": "Latency is the mean \xb1 sd."}
_WIDEST_COLUMN_PT, _AIRY_ROWS = 252, 40  # IEEE's column.


def latex(
    grid: Grid,
    tablefmt: str,
    *,
    caption: str | None = None,
    label: str | None = None,
    note: str | None = None,
    siunitx: bool = False,
    total: bool | None = None,
    wide: bool | None = None,
    text_width: float | None = None,
    findings: bool = False,
    **number_options: Any,
) -> str:
    _check(caption, label, note, text_width)
    whole, groups = grid, _groups(grid)
    totals = grid.totals if total else () if total is False else grid.shown_totals
    if total is None and len(grid.rows) == len(totals) == 1 and grid.rows[0].values == totals[0].values:
        totals = ()
    grid = grid._replace(totals=totals)
    shown = [at for at, heading in enumerate(grid.headings) if heading != GROUP]
    columns = columns_of(grid, [*grid.rows, *totals], Numbers(**number_options))
    lines = len(grid.rows) + len(groups)
    long = tablefmt == "latex_longtable" or lines > ROWS_ON_A_PAGE
    floating = grid.floats or wide or caption is not None or label is not None
    wide = wide if floating else False
    if not floating:  # It stands in the text, as wide as that is.
        text_width = text_width or 345
    fitted = fit([columns[at] for at in shown], grid, lines, text_width, wide, long)
    shown = [shown[at] for at in fitted.kept]
    grid, columns = grid.with_columns(shown), [columns[at] for at in shown]

    booktabs = tablefmt not in ("latex", "latex_raw")
    top, middle, bottom = (r"\toprule", r"\midrule", r"\bottomrule") if booktabs else [r"\hline"] * 3
    head = [top, *_header(grid.name_header, columns, siunitx), middle]
    body = _body(grid, columns, groups, fitted, siunitx, middle)
    layout = _layout(columns, fitted, siunitx, stretched=not (long or fitted.shrunk))
    title = rf"\caption{{{escape(grid.caption) if caption is None else sentences(caption)}}}"
    title += rf"\label{{{label}}}" if label else ""
    below = " ".join(filter(None, [*map(escape, grid.headline if findings else ()), _note(grid, columns, note)]))
    setup = [fitted.size + rf"\setlength{{\tabcolsep}}{{{GAP_PT // 2}pt}}", *([_SISETUP] if siunitx else [])]
    if long:
        first = [title + r" \\", *head, r"\endfirsthead"] if floating else []
        table = [rf"\begin{{longtable}}{layout}", *first, *head, r"\endhead", bottom, r"\endfoot", *body]
        document = _over_pages([*setup, *table, r"\end{longtable}"], below, fitted)
    else:
        setup += [r"\renewcommand{\arraystretch}{0.88}"] * (lines > _AIRY_ROWS)
        document = _in_a_box(fitted, setup, layout, [*head, *body, bottom], below)
    if floating and not long:
        kind = "table*" if fitted.wide else "table"
        start = [rf"\begin{{{kind}}}[tbp]", r"\centering\setlength{\belowcaptionskip}{4pt}", title]
        document = [*start, *document, rf"\end{{{kind}}}"]

    packages = {"booktabs": booktabs, "longtable": long, "siunitx": siunitx, "graphicx": fitted.shrunk}
    needed = ", ".join(name for name, used in packages.items() if used)
    comments = [rf"Needs \usepackage{{{needed}}}" if needed else "Needs no package"]
    if left_out := [h.id for at, h in enumerate(whole.headings) if at not in shown and h != GROUP]:
        comments.append(f"Left out to fit: {', '.join(left_out)}. Name a column in columns= to keep it.")
    return "\n".join([*map(comment, [*comments, *grid.headline, *grid.footer]), *document])


def comment(text: str) -> str:
    return f"% {printable(text).encode('ascii', 'backslashreplace').decode()}"


def _check(caption: object, label: object, note: object, text_width: object) -> None:
    for name, text in {"caption": caption, "label": label, "note": note}.items():
        if not isinstance(text, str | None):
            raise TypeError(f"{name} must be text, not {text!r}")
    if isinstance(label, str) and not re.fullmatch(r"[\w:./ +-]+", label, re.ASCII):
        raise ValueError(f"label may hold letters, digits and :./_+- only, not {label!r}")
    if text_width is not None and not (isinstance(text_width, int | float) and 50 <= text_width <= 5000):
        raise ValueError(f"text_width is in points, such as {COLUMN_PT} for a column, and cannot be {text_width!r}")


def _groups(grid: Grid) -> dict[int, str | None]:
    """By the position of each one's first row. None stands for rows in no group, after one."""
    if GROUP not in grid.headings:
        return {}
    names = [row.values[grid.headings.index(GROUP)] for row in grid.rows]
    return {at: name for at, name in enumerate(names) if name != (names[at - 1] if at else None)}


def _header(name_header: str, columns: Sequence[Column], siunitx: bool) -> list[str]:
    """A row for each line of the headers. siunitx needs braces round what is not a number."""
    stacks, templates = [[name_header]], ["{{{}}}" if siunitx else "{}"]
    for column in columns:
        if column.is_spread:
            templates[-1] = r"\multicolumn{{2}}{{c}}{{{}}}"
        else:
            stacks.append(header_lines(column))
            templates.append(templates[0])
    lines = []
    for line in range(max(map(len, stacks))):
        titles = [escape(stack[line]) if line < len(stack) else "" for stack in stacks]
        cells = [template.format(title) for title, template in zip(titles, templates, strict=True)]
        lines.append(" & ".join(cells) + r" \\")
    return lines


def _layout(columns: Sequence[Column], fitted: Fit, siunitx: bool, stretched: bool) -> str:
    """Spare room goes between the columns, but not between a figure and its spread."""
    fill, tight = (r"\extracolsep{\fill}", r"\extracolsep{0pt}") if stretched else ("", "")
    specs = [f"@{{{fill}}}", f"p{{{fitted.name_width}pt}}" if fitted.name_width else "l"]
    for at, column in enumerate(columns):
        if at + 1 < len(columns) and columns[at + 1].is_spread:
            after = rf"@{{{tight}\hspace{{.25em}}}}"
        else:
            after = rf"@{{{fill}\hspace{{{GAP_PT}pt}}}}" * (column.is_spread and at + 1 < len(columns))
        is_left = column.is_spread or not column.numeric
        specs += ["l" if is_left else siunitx_spec(column) if siunitx else "r", after]
    return f"{{{''.join(specs)}@{{}}}}"


def _name(row: Row, wraps: bool) -> str:
    name = escape(row.label)
    if wraps and not isinstance(row.label, Latex):
        name = re.sub(r"(?<!\\)\.", r".\\allowbreak{}", name)
    indent = rf"\hspace*{{{row.depth * INDENT_EM:g}em}}" if row.depth else ""
    hanging = rf"\raggedright\hangindent={row.depth * INDENT_EM + 1:g}em "
    return hanging * wraps + indent + name + ("{}" + _DAGGER) * row.quoted


def _body(
    grid: Grid, columns: Sequence[Column], groups: dict[int, str | None], fitted: Fit, siunitx: bool, rule: str
) -> list[str]:
    rows = [*grid.rows, *grid.totals]
    cells = [typeset(column, siunitx, [at in row.best for row in rows]) for at, column in enumerate(columns)]
    lines = []
    for at, row in enumerate(rows):
        if at == len(grid.rows) or (at and at in groups):
            lines.append(rule)
        if group := groups.get(at):
            lines.append(rf"\multicolumn{{{len(columns) + 1}}}{{@{{}}l}}{{\emph{{{escape(group)}}}}} \\")
        line = " & ".join(
            [_name(row._replace(label=fitted.labels[at]), bool(fitted.name_width)), *(column[at] for column in cells)]
        )
        lines.append(line + (r" \\" if cells else r" \tabularnewline"))
    return lines


def _note(grid: Grid, columns: Sequence[Column], own: str | None) -> str:
    """The user's own takes the place of the conditions. What the figures mean, and what was missed, always stays."""
    meanings = [c.heading.note or (_SPREADS.get(c.heading.id, "") if c.is_spread else "") for c in columns]
    if any(c.is_spread and not meaning for c, meaning in zip(columns, meanings, strict=True)):
        meanings.append("Every \xb1 is an sd.")
    meanings += ["The best is in bold."] * any(row.best for row in grid.rows)
    parts = [escape(meaning) for meaning in dict.fromkeys(meanings)]
    if own is None:
        parts += map(escape, grid.conditions)
    else:
        parts.append(sentences(own) + "." * bool(re.search(r"[^.!?\s]\Z", own)))
    parts += map(escape, captions.caveats(grid))
    parts += [_DAGGER + "Quoted, not measured here."] * any(row.quoted for row in grid.rows)
    return " ".join(filter(None, parts))


def _in_a_box(fitted: Fit, setup: list[str], layout: str, rows: list[str], note: str) -> list[str]:
    """The table fills its column. Where there is far more room than it needs, it keeps near its own width."""
    if fitted.shrunk:  # Without graphicx it still compiles, at its full width.
        resize = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        table = [r"\centering\providecommand{\resizebox}[3]{#3}" + resize, rf"\begin{{tabular}}{layout}"]
        table += [*rows, r"\end{tabular}}"]
    else:
        table = [rf"\begin{{tabular*}}{{\linewidth}}{layout}", *rows, r"\end{tabular*}"]
    most = max(_WIDEST_COLUMN_PT, round(1.3 * fitted.width))
    box = rf"\noindent\begin{{minipage}}{{\ifdim\linewidth>{most}pt {most}pt\else\linewidth\fi}}"
    below = [r"\par\smallskip\footnotesize\raggedright", note] if note else []
    return [box, *setup, *table, *below, r"\end{minipage}"]


def _over_pages(table: list[str], note: str, fitted: Fit) -> list[str]:
    """longtable fails in two columns, so there it gets pages of its own."""
    enter = r"\csname if@twocolumn\endcsname\onecolumn\let\graphprofresume\twocolumn\else\let\graphprofresume\relax\fi"
    box = rf"\centerline{{\parbox{{{round(max(fitted.width, COLUMN_PT))}pt}}{{\footnotesize\raggedright"
    below = [box, note + "}}"] if note else []
    return [enter, r"\begingroup", *table, *below, r"\endgroup", r"\graphprofresume"]
