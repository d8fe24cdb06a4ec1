"""Finished tables and diagrams, and the formats that they can be written in."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from graphprof.core.errors import check_choice, import_extra
from graphprof.core.files import FilePath, write_file
from graphprof.render import diagrams, html, latex, sheets, text
from graphprof.render.cells import Numbers
from graphprof.views.grid import Grid
from graphprof.views.picture import Picture

TABLE_SUFFIXES = {
    ".csv": "csv",
    ".xlsx": "xlsx",
    ".md": "github",
    ".html": "html",
    ".tex": "latex_booktabs",
    ".txt": "text",
}
DIAGRAM_SUFFIXES = {".mmd": "mermaid", ".dot": "dot", ".svg": "svg", ".pdf": "pdf", ".png": "png"}
_LATEX = ("latex", "latex_raw", "latex_booktabs", "latex_longtable")


def format_for(path: FilePath, suffixes: dict[str, str]) -> str:
    suffix = Path(path).suffix.lower()
    check_choice("file extension", suffix, suffixes)
    return suffixes[suffix]


def _check_options(form: str, options: Iterable[str], allowed: Iterable[str] = ()) -> None:
    for option in options:
        if not allowed:
            raise ValueError(f"the {form} format takes no options, so {option!r} would be ignored")
        check_choice(f"option for {form}:", option, allowed)


def render_grid(grid: Grid, tablefmt: str, options: dict[str, Any]) -> str:
    if tablefmt in ("text", "csv"):
        _check_options(tablefmt, options)
        return text.plain(grid) if tablefmt == "text" else sheets.grid_csv(grid)
    if tablefmt in _LATEX:
        _check_options(tablefmt, options, latex.OPTIONS)
        return latex.latex(grid, tablefmt, **options)
    if tablefmt in ("html", "unsafehtml"):
        _check_options(tablefmt, options, Numbers._fields)
        return html.html_table(grid, Numbers(**options))
    from tabulate import tabulate_formats

    check_choice("tablefmt", tablefmt, ["text", "csv", *tabulate_formats])
    return text.through_tabulate(grid, tablefmt, dict(options))


class Table:
    """Rows and columns chosen from a report. `print` it, `show` it, `render` it or `save` it."""

    __slots__ = ("_grid",)

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def __repr__(self) -> str:
        return text.plain(self._grid)

    def __len__(self) -> int:
        return len(self._grid.rows)

    def _repr_html_(self) -> str:
        return html.html_table(self._grid)

    def __rich_console__(self, console: Any, options: Any) -> Any:
        from graphprof.render.terminal import draw

        return draw(self._grid, options)

    def show(self) -> None:
        """Draw the table in colour on a terminal, and print it plainly anywhere else."""
        from rich.console import Console

        console = Console()
        if console.is_terminal:
            console.print(self)
        else:
            print(self)

    def render(self, tablefmt: str = "text", **options: Any) -> str:
        """The table as "text", "csv", or any of tabulate's formats, with tabulate's options.

        The LaTeX formats take `caption`, `label`, `siunitx`, `total`, `wide` and `text_width`.
        """
        return render_grid(self._grid, tablefmt, options)

    def to_dict(self) -> dict[str, list[Any]]:
        """Raw values by column id, with the full names under "name". Total rows are left out."""
        return sheets.columns_of(self._grid)

    def to_pandas(self) -> Any:
        return import_extra("pandas", "pandas").DataFrame(self.to_dict())

    def save(self, path: FilePath, **options: Any) -> None:
        """Write .csv, .xlsx, .md, .html, .tex or .txt, by the extension. Options are those of `render`."""
        form = format_for(path, TABLE_SUFFIXES)
        if form in ("xlsx", "html"):
            _check_options(form, options)
            write_file(path, sheets.workbook(self._grid) if form == "xlsx" else html.html_document(self._grid))
        else:
            write_file(path, self.render(form, **options) + ("" if form == "csv" else "\n"))


class Diagram:
    """The dependency graph within the row budget. `str()` is Mermaid."""

    __slots__ = ("_picture",)

    def __init__(self, picture: Picture) -> None:
        self._picture = picture

    def __repr__(self) -> str:
        return self.render()

    def render(self, format: str = "mermaid") -> str:
        """The graph as "mermaid", "dot" or "svg". The last needs Graphviz."""
        check_choice("diagram format", format, ("mermaid", "dot", "svg"))
        if format == "svg":
            return diagrams.image(self._picture, format).decode()
        return diagrams.mermaid(self._picture) if format == "mermaid" else diagrams.dot(self._picture)

    def save(self, path: FilePath) -> None:
        """Write .mmd or .dot or, through Graphviz, .svg, .pdf or .png."""
        form = format_for(path, DIAGRAM_SUFFIXES)
        is_image = form in diagrams.IMAGE_FORMATS
        write_file(path, diagrams.image(self._picture, form) if is_image else self.render(form) + "\n")
