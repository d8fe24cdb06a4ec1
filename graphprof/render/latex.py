"""LaTeX tables fit for a paper. Only booktabs is needed, unless an option asks for more."""

from __future__ import annotations

import math
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphprof.render.cells import Numbers, format_rows, header_of, is_text, printable
from graphprof.views import units
from graphprof.views.grid import Grid, Row

OPTIONS = ("caption", "label", "siunitx", "total", "wide", "text_width", *Numbers._fields)
_ESCAPES = {
    **{char: "\\" + char for char in "#$%&_{}"},
    **{char: "{" + char + "}" for char in "[]*"},  # A row may not begin with these.
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}",
    "<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}",

        "'": r"\textquotesingle{}",
        "\xb5": r"\ensuremath{\mu}",
        "\xb1": r"\ensuremath{\pm}",
        "\xdf": r"\ss{}"
    ,
    "\xd7": r"\ensuremath{\times}", "\xf8": r"\o{}", "\xe6": r"\ae{}", "\u2013": "--", "\u2014": "---",
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_GREEK_AS_LATIN = dict(
    zip(
        "\u0391\u0392\u0395\u0396\u0397\u0399\u039a\u039c\u039d\u039f\u03a1\u03a4\u03a7\u03bf",
        "ABEZHIKMNOPTXo",
        strict=True,
    )
)
_SPREADS = {
    ("p50_s", "iqr_s"): ("({})", "median (IQR)"),
    ("mean_s", "std_s"): (r"$\pm$\,{}", r"mean $\pm$ sd"),
}
# Font size commands, with the width of a digit in points.
_SIZES = (("", 5.0), (r"\small", 4.63), (r"\footnotesize", 4.25), (r"\scriptsize", 3.99))
_ROWS_ON_A_PAGE = 48
_COLUMN_GAP = 8
_NARROWEST_NAME = 18


def _character(char: str) -> str:
    if char in _ESCAPES or char.isascii():
        return _ESCAPES.get(char, char)
    base, *marks = unicodedata.normalize("NFD", char)
    if base.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    if char in _GREEK_AS_LATIN:
        return _GREEK_AS_LATIN[char]
    if "\u0391" <= char <= "\u03a9" or "\u03b1" <= char <= "\u03c9":
        name = (
            unicodedata.name(char)
            .split("LETTER ")[1]
            .lower()
            .replace("lamda", "lambda")
            .replace("final ", "var")
        )
        return f"\\ensuremath{{\\{name.capitalize() if char.isupper() else name}}}"
    return f"{{[}}U+{ord(char):04X}{{]}}"  # pdflatex has no glyph for it without further fonts.


def escape(text: str) -> str:
    parts = re.split("(?<=-)(?=-)", printable(text))  # Two hyphens would join into a dash.
    return "{}".join("".join(map(_character, part)) for part in parts)


def _span(text: str) -> float:
    """The text's width in digits, erring on the wide side."""
    return sum(
        0.58
        if c in " .,:;il[]'"
        else 0.8
        if c in "()frjts"
        else 1.6
        if c in "mw%" or c.isupper()
        else 1.08
        if c.isalpha()
        else 1.0
        for c in text
    )


class _Column(NamedTuple):
    header: str
    unit: str
    cells: list[str]  # Not yet escaped.
    numeric: bool


def _columns(grid: Grid, rows: Sequence[Row], numbers: Numbers) -> list[_Column]:
    """In human units, a column has one scale and one number of decimals, and a spread shares its centre's."""
    formatted = format_rows(grid, rows, numbers)
    columns = []
    factor, name, decimals = 1.0, "", 0
    for index, heading in enumerate(grid.headings):
        values = [row.values[index] for row in rows]
        cells = [line[index] for line in formatted]
        known = [abs(v) for v in values if type(v) in (int, float) and math.isfinite(v)]
        header, unit = header_of(heading, grid), ""
        numeric = not is_text(heading) and len(known) == sum(value is not None for value in values)
        if grid.style.units == "human" and numeric and any(known) and heading.unit not in ("%", "change"):
            largest, smallest, digits = max(known), min(filter(None, known)), grid.style.digits
            if (grid.headings[index - 1].id, heading.id) not in _SPREADS or not index:
                factor, name = (
                    units.scale_for(largest, heading.unit) if heading.unit in units.SCALES else (1.0, "")
                )
                if (
                    1 < largest / factor < 10
                    and smallest / factor < 0.1
                    and factor > units.SCALES.get(heading.unit, [(1, "")])[0][0]
                ):
                    factor, name = units.scale_for(largest / 10, heading.unit)
                decimals = units.decimals_for(largest / factor, digits)
                decimals = max(decimals, min(units.decimals_for(smallest / factor, 2), decimals + 1))
                decimals = (
                    2
                    if heading.unit == "x"
                    else 0
                    if factor == 1 and all(type(v) is int for v in known)
                    else decimals
                )
            unit = (
                "\xd7"
                if heading.unit == "x"
                else name.replace("us", "\xb5s").replace("/s", "1/s", name == "/s")
            )
            scaled = [None if value is None else value / factor for value in values]
            cells = [numbers.forced(value, index) or f"{value:,.{decimals}f}" for value in scaled]
        columns.append(_Column(header, unit, cells, numeric))
    return columns


def _stack(lines: list[str], align: str) -> str:
    return (
        lines[0]
        if len(lines) == 1
        else rf"\begin{{tabular}}[b]{{@{{}}{align}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"
    )


def _header_lines(column: _Column, room: int) -> list[str]:
    lines = textwrap.wrap(column.header, max(room, 8), break_long_words=False) or [""]
    return lines + ([f"({column.unit})"] if column.unit else [])


def _siunitx_spec(cells: list[str]) -> str:
    parts = [cell.replace(",", "").partition(".") for cell in cells if cell[-1:].isdigit()] or [("0", "", "")]
    sign = "+" if any(whole[0] in "+-" for whole, _, _ in parts) else ""
    whole, fraction = (max(len(part[side].lstrip("+-")) for part in parts) for side in (0, 2))
    return f"S[table-format={sign}{whole}.{fraction}]"


def _cell(text: str, column: _Column, best: bool, siunitx: bool) -> str:
    if not column.numeric or not text[-1:].isdigit():
        text = "--" if text == units.MISSING else escape(text)
        return f"{{{text}}}" if siunitx and column.numeric else text
    if siunitx:
        return (r"\bfseries " if best else "") + text.replace(",", "")
    text = re.sub("^[+-]", r"$\g<0>$", text)
    return rf"\textbf{{{text}}}" if best else text


def latex(
    grid: Grid,
    tablefmt: str,
    *,
    floating: bool = True,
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
    columns = _columns(grid, rows, Numbers(**number_options))

    specs, headers, spans = [], [], []
    body = [[r"\hspace*{%gem}" % (row.depth * 0.8) * bool(row.depth) + escape(row.label)] for row in rows]
    spreads = []
    for index, column in enumerate(columns):
        pair = _SPREADS.get((grid.headings[index - 1].id, grid.headings[index].id)) if index else None
        cells = [
            _cell(text, column, index in row.best, siunitx and not pair)
            for text, row in zip(column.cells, rows, strict=True)
        ]
        widest = max(map(_span, column.cells), default=0) * (
            1.15 if any(index in row.best for row in rows) else 1
        )
        if pair:
            cells = [pair[0].format(cell) if cell != "--" else "" for cell in cells]
            specs.append(r"@{\,}r")
            headers[-1] = rf"\multicolumn{{2}}{{r}}{headers[-1]}"
            spans[-1] += widest + 1
            spreads.append(
                f"{escape(columns[index - 1].header)} is given as {pair[1]}.".replace(
                    "Median is", "Latency is"
                ).replace("Mean is", "Latency is")
            )
        else:
            lines = _header_lines(column, round(widest))
            specs.append(
                "l"
                if is_text(grid.headings[index])
                else _siunitx_spec(column.cells)
                if siunitx and column.numeric
                else "r"
            )
            headers.append(
                "{" + _stack([escape(line) for line in lines], "l" if specs[-1] == "l" else "r") + "}"
            )
            spans.append(max(widest, *map(_span, lines)))
        for line, cell in zip(body, cells, strict=True):
            line.append(cell)

    names = max([_span(grid.name_header), *(_span(row.label) + 1.6 * row.depth for row in rows)])
    room = text_width - _COLUMN_GAP * len(spans)
    size, digit = next((size for size in _SIZES if (names + sum(spans)) * size[1] <= room), _SIZES[-1])
    if len(rows) > 38 and not long and size in ("", r"\small"):
        size, digit = _SIZES[2]  # So that a full default table and its caption fit the page's height.
    name_spec, shrink = "l", False
    if (names + sum(spans)) * digit > room:
        left = max(room / digit - sum(spans), _NARROWEST_NAME)
        shrink = not long
        if long:  # Pages cannot be scaled, so the names wrap.
            size = size if left > _NARROWEST_NAME else r"\tiny"
            name_spec = f"p{{{left * digit:.0f}pt}}"
            for line in body:
                line[0] = r"\raggedright " + re.sub(
                    r"(?<=\w)\.(?!\d+em\})(?=\w)", r".\\allowbreak{}", line[0]
                )

    top, middle, bottom = (
        (r"\hline",) * 3 if tablefmt in ("latex", "latex_raw") else (r"\toprule", r"\midrule", r"\bottomrule")
    )
    head = [top, " & ".join([escape(grid.name_header), *headers]) + r" \\", middle]
    lines = [" & ".join(line) + (r" \tabularnewline" if len(line) == 1 else r" \\") for line in body]
    if len(rows) > len(grid.rows):
        lines.insert(len(grid.rows), middle)
    layout = "{@{}" + name_spec + "".join(specs) + "@{}}"
    floating = floating or caption is not None or label is not None
    text = " ".join([escape(grid.caption), *spreads]) if caption is None else caption
    title = [rf"\caption{{{text}}}" + (rf"\label{{{label}}}" if label else "")] if floating else []
    setup = [size + rf"\setlength{{\tabcolsep}}{{{_COLUMN_GAP // 2}pt}}"]
    if siunitx:
        setup.append(r"\sisetup{mode=text, reset-text-series=false, group-digits=none, retain-explicit-plus}")

    if long:
        first = [title[0] + r" \\", *head, r"\endfirsthead"] if title else []
        table = [
            rf"\begin{{longtable}}{layout}",
            *first,
            *head,
            r"\endhead",
            bottom,
            r"\endfoot",
            *lines,
            r"\end{longtable}",
        ]
    else:
        table = [rf"\begin{{tabular}}{layout}", *head, *lines, bottom, r"\end{tabular}"]
    if shrink:
        table = [
            r"\providecommand{\resizebox}[3]{#3}\resizebox{\linewidth}{!}{%",
            *table[:-1],
            table[-1] + "}",
        ]
    if floating and not long:
        kind = "table*" if wide else "table"
        document = [rf"\begin{{{kind}}}[tbp]", r"\centering", *title, *setup, *table, rf"\end{{{kind}}}"]
    else:
        document = [r"\begingroup", *setup, *([] if long else [r"\noindent"]), *table, r"\endgroup"]
    packages = {"booktabs": top != r"\hline", "longtable": long, "siunitx": siunitx, "graphicx": shrink}
    needed = ", ".join(name for name, used in packages.items() if used)
    comments = [rf"Needs \usepackage{{{needed}}}" if needed else "Needs no package", *grid.footer]
    return "\n".join(
        [
            *(
                f"% {comment}".encode("ascii", "backslashreplace").decode()
                for comment in map(printable, comments)
            ),
            *document,
        ]
    )
