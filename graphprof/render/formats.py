"""Every output format, once. To add one, write its function and list it in `FORMATS`."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Literal

from graphprof.core import storage
from graphprof.core.errors import check_choice, unknown
from graphprof.core.files import FilePath, write_file
from graphprof.core.totals import Results
from graphprof.render import diagrams, html, latex, latex_macros, markup, sheets, text, traces, tvm
from graphprof.render.cells import Numbers
from graphprof.render.webpage import webpage
from graphprof.views.grid import Grid
from graphprof.views.picture import Picture

Kind = Literal["report", "table", "diagram"]
Subject = Results | Grid | Picture  # What a format of each kind is given.
KINDS: tuple[Kind, ...] = ("report", "table", "diagram")


@dataclass(frozen=True)
class Format:
    name: str
    kind: Kind
    write: Callable[..., str | bytes]  # Takes the subject, and the options as keywords.
    suffixes: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    file_only: bool = False  # It is chosen by its suffix, and never by its name.

    def render(self, subject: Subject, /, **options: object) -> str:
        content = self._content(subject, options)
        return content if isinstance(content, str) else content.decode()

    def save(self, subject: Subject, path: FilePath, /, **options: object) -> None:
        content = self._content(subject, options)
        if isinstance(content, str) and self.kind != "report" and not content.endswith("\n"):
            content += "\n"
        write_file(path, content)

    def _content(self, subject: Subject, options: dict[str, object]) -> str | bytes:
        for option in options:
            if not self.options:
                raise ValueError(f"the {self.name} format takes no options, so {option!r} would be ignored")
            check_choice(f"option for {self.name}:", option, self.options)
        return self.write(subject, **options)


def _latex(name: str, *suffixes: str) -> Format:
    return Format(name, "table", partial(latex.latex, tablefmt=name), suffixes, latex.OPTIONS)


def _tabulate(name: str, *suffixes: str) -> Format:
    return Format(name, "table", partial(markup.through_tabulate, tablefmt=name), suffixes, markup.OPTIONS)


FORMATS = [
    Format("json", "report", lambda results: storage.dumps(results.recording), (".json",)),
    Format("page", "report", webpage, (".html",)),
    Format("trace", "report", traces.chrome_trace, (".trace.json",)),
    Format("tvm-json", "report", tvm.tvm_json),
    Format("tvm-csv", "report", tvm.tvm_csv),
    Format("csv", "table", sheets.grid_csv, (".csv",)),
    Format("xlsx", "table", sheets.workbook, (".xlsx",), file_only=True),
    _tabulate("github", ".md"),
    Format("html", "table", html.html_document, (".html",), file_only=True),
    Format("html", "table", html.html_table, options=Numbers._fields),
    Format("unsafehtml", "table", html.html_table, options=Numbers._fields),
    _latex("latex"),
    _latex("latex_raw"),
    _latex("latex_booktabs", ".tex"),
    _latex("latex_longtable"),
    Format("latex_macros", "table", latex_macros.macros, options=("prefix",)),
    Format("text", "table", text.plain, (".txt",)),
    Format("mermaid", "diagram", diagrams.mermaid, (".mmd",)),
    Format("dot", "diagram", diagrams.dot, (".dot",)),
    Format("svg", "diagram", partial(diagrams.image, form="svg"), (".svg",)),
    Format("pdf", "diagram", diagrams.pdf, (".pdf",), ("width",), file_only=True),
    Format("png", "diagram", partial(diagrams.image, form="png"), (".png",), file_only=True),
]


def every_format() -> list[Format]:
    """With tabulate's. It is imported only for those, since that would be a fifth of a command's time."""
    from tabulate import tabulate_formats

    return [*FORMATS, *(_tabulate(name) for name in tabulate_formats if all(form.name != name for form in FORMATS))]


def named(name: str, kinds: Collection[Kind], argument: str = "format") -> Format:
    """`argument` is what an error calls the name."""
    is_own = any(form.name == name and form.kind in kinds and not form.file_only for form in FORMATS)
    forms = FORMATS if is_own else every_format()
    by_name = {form.name: form for form in forms if form.kind in kinds and not form.file_only}
    check_choice(argument, name, by_name)
    return by_name[name]


def for_file(path: FilePath, kinds: Collection[Kind]) -> Format:
    """By the longest suffix that fits. Where two kinds share a suffix, the first listed has it."""
    by_suffix: dict[str, Format] = {}
    for form in FORMATS:
        for suffix in form.suffixes if form.kind in kinds else ():
            by_suffix.setdefault(suffix, form)
    file = PurePath(os.fspath(path).lower())
    if not (fitting := [suffix for suffix in by_suffix if file.name.endswith(suffix)]):
        raise unknown("file extension", file.suffix, by_suffix)
    return by_suffix[max(fitting, key=len)]
