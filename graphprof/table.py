"""Finished tables and diagrams."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from graphprof import plotting
from graphprof.core.errors import import_extra
from graphprof.core.files import FilePath
from graphprof.render import formats, html, sheets, text
from graphprof.views.grid import Cell, Grid
from graphprof.views.picture import Picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Console, ConsoleOptions, RenderableType


class Table:
    """Rows and columns chosen from a report. `print` it, `show` it, `render` it or `save` it."""

    __slots__ = ("_grid", "_runs")

    def __init__(self, grid: Grid, runs: plotting.Runs | None = None) -> None:
        self._grid, self._runs = grid, runs or {}

    def __repr__(self) -> str:
        return text.plain(self._grid)

    def __len__(self) -> int:
        return len(self._grid.rows)

    def _repr_html_(self) -> str:
        return html.html_table(self._grid)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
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

    def render(self, tablefmt: str = "text", **options: object) -> str:
        """The table as "text", "csv", or any of tabulate's formats, with tabulate's options.

        The LaTeX tables take `caption`, `label`, `note`, `siunitx`, `total`, `wide` and `text_width`, and with
        `findings=True` begin their note with the sentences that other formats put above the table.
        "latex_macros" gives a command for each figure, and takes a `prefix` for their names.
        """
        return formats.named(tablefmt, ["table"], "tablefmt").render(self._grid_for(tablefmt), **options)

    def plot(self, kind: str | None = None, **options: object) -> Figure:
        """A matplotlib figure, as wide as a column of a paper. Its `savefig` writes a PDF with embedded fonts.

        kind: "curves", "pareto", or for a comparison or a sweep "breakdown". By default two columns that each have
            a best end, such as MACs and accuracy, give a Pareto plot, and others give curves.
        x, y: columns, by id or header. A list as `y` gives a panel for each.
        by: the column that tells series apart. For a breakdown, "stage" or "kind".
        log: "x", "y", "xy" or False. By default the values decide.
        metric, share: for a breakdown, "time", "macs", "flops" or "params", and whether each bar is 100%.
        width, height: in inches.
        notes: False leaves out the small print below the figure.
        """
        return plotting.plot_table(self._grid, (), self._runs, kind, options)

    def to_dict(self) -> dict[str, list[Cell]]:
        """Raw values by column id, with the full names under "name". Total rows are left out.

        Where some `macs` are not exact, `macs_bound` has "lower", "upper" or "estimate" for them. So for any column.
        """
        return sheets.columns_of(self._grid_for("dict"))

    def to_pandas(self) -> Any:
        """`to_dict` as a DataFrame, with the footer's lines in `attrs["notes"]`."""
        frame = import_extra("pandas", "pandas").DataFrame(self.to_dict())
        frame.attrs["notes"] = [*self._grid.headline, *self._grid.footer]
        return frame

    def save(self, path: FilePath, format: str | None = None, **options: object) -> None:
        """Write .csv, .xlsx, .md, .html, .tex or .txt, by the extension, or the `format` named. See `render`."""
        form = formats.for_file(path, ["table"]) if format is None else formats.named(format, ["table"])
        form.save(self._grid_for(form.name), path, **options)

    def _grid_for(self, format: str) -> Grid:
        """A sweep lays its rows out in one way for people and in another for programs."""
        return self._grid


class Diagram:
    """The dependency graph within the row budget. `str()` is Mermaid."""

    __slots__ = ("_picture",)

    def __init__(self, picture: Picture) -> None:
        self._picture = picture

    def __repr__(self) -> str:
        return self.render()

    def render(self, format: str = "mermaid") -> str:
        """The graph as "mermaid", "dot" or "svg". The last needs Graphviz."""
        return formats.named(format, ["diagram"], "diagram format").render(self._picture)

    def save(self, path: FilePath, **options: object) -> None:
        """Write .mmd or .dot or, through Graphviz, .svg, .pdf or .png.

        A PDF is for print: it has as many boxes as fit in `width` inches (3.25), or all of them with `width=None`.
        """
        formats.for_file(path, ["diagram"]).save(self._picture, path, **options)
