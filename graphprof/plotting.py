"""From the options of `plot` to a figure. matplotlib is imported only when one is drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphprof.core.errors import check_choice, import_extra
from graphprof.core.totals import Results
from graphprof.render.sizes import COLUMN_IN, check_inches
from graphprof.views import charts, roofline, stacks
from graphprof.views.columns import listed
from graphprof.views.grid import GROUP, METRIC_HEADINGS, Grid, Heading

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Runs = Mapping[str, Sequence[Results]]  # Each row's independent runs, by its name.
_OPTIONS = {
    "curves": ("x", "y", "by", "log"),
    "pareto": ("x", "y", "by", "log"),
    "breakdown": ("by", "metric", "share"),
    "roofline": ("by", "device"),
}
_COMMON = ("width", "height", "notes")
_LOGS = {None: None, False: "", True: "xy", "x": "x", "y": "y", "xy": "xy"}


def plot_report(results: Results, kind: str, options: Mapping[str, Any]) -> Figure:
    check_choice("plot", kind, ["breakdown", "roofline"])
    return _roofline(results, options) if kind == "roofline" else _breakdown({"": [results]}, options)


def plot_table(
    grid: Grid, parameters: Sequence[str], runs: Runs, kind: str | None, options: Mapping[str, Any]
) -> Figure:
    """`parameters` are the ids of the columns that a sweep went through."""
    if kind == "roofline":
        raise ValueError("a roofline is drawn from one report: use report.plot('roofline')")
    if kind is not None:
        check_choice("plot", kind, ["curves", "pareto", "breakdown"])
    if kind == "breakdown":
        if not runs:
            raise ValueError("a breakdown is drawn from reports: use report.plot(), or the table of compare or sweep")
        return _breakdown(runs, options)
    _check(kind or "curves", options)
    x, ys = _axes(grid, parameters, options.get("x"), options.get("y"))
    ranked = [heading if heading.id in parameters else _with_direction(heading) for heading in (x, *ys)]
    is_tradeoff = len(ys) == 1 and all(heading.better for heading in ranked)
    if kind == "pareto" and not is_tradeoff:
        raise ValueError("a Pareto plot takes one x and one y, each a column with a best end, such as macs or Accuracy")
    is_pareto = is_tradeoff and kind != "curves"
    by = _series(grid, parameters, x, options.get("by"), is_pareto)
    if is_pareto:
        grid = charts.labelled_by(grid, [h for h in _varied(grid, parameters) if h not in by])
    drawn = [charts.make_chart(grid, x, y, by) for y in ys]
    look = _LOGS[options.get("log")], *_size(options)

    import_extra("matplotlib", "plots")
    from graphprof.render.plots import canvas, curves, pareto

    with canvas.settings():
        if is_pareto:
            return pareto.draw(drawn[0]._replace(x=ranked[0], y=ranked[1]), *look)
        return curves.draw(drawn, *look)


def _breakdown(runs: Runs, options: Mapping[str, Any]) -> Figure:
    _check("breakdown", options)
    drawn = stacks.make_stacks(runs, options.get("by", "stage"), options.get("metric"), options.get("share"))

    import_extra("matplotlib", "plots")
    from graphprof.render.plots import bars, canvas

    with canvas.settings():
        return bars.draw(drawn, *_size(options))


def _roofline(results: Results, options: Mapping[str, Any]) -> Figure:
    _check("roofline", options)
    drawn = roofline.make_roofline(results, options.get("by", "op"), options.get("device"))

    import_extra("matplotlib", "plots")
    from graphprof.render.plots import canvas, roofs

    with canvas.settings():
        return roofs.draw(drawn, *_size(options))


def _check(kind: str, options: Mapping[str, Any]) -> None:
    for option, value in options.items():
        check_choice(f"option for plot({kind!r}):", option, [*_OPTIONS[kind], *_COMMON])
        if option in ("width", "height") and value is not None:
            check_inches(option, value, 2 if option == "width" else 1)
        if option in ("notes", "share") and not isinstance(value, bool):
            raise ValueError(f"{option} must be True or False, not {value!r}")
        if option == "log" and value not in list(_LOGS):
            raise ValueError(f"log must be 'x', 'y', 'xy' or False, or None to decide by the values, not {value!r}")


def _size(options: Mapping[str, Any]) -> tuple[float, float | None, bool]:
    return options.get("width") or COLUMN_IN, options.get("height"), options.get("notes", True)


def _axes(grid: Grid, parameters: Sequence[str], x: object, y: object) -> tuple[Heading, list[Heading]]:
    """By default x is a sweep's first parameter of numbers, and else the rows' names."""
    if not y:
        numbers = [heading.id for heading in grid.headings if not heading.is_text and not heading.spread_of]
        raise ValueError(f"say which column to plot, as y='...': {', '.join(numbers)}")
    if x is None:
        x = min(parameters, key=lambda id: charts.heading_of(grid, id).is_text, default="name")
    return charts.heading_of(grid, x), [charts.heading_of(grid, column) for column in listed(y)]


def _with_direction(heading: Heading) -> Heading:
    """A table of batch sizes ranks no latency, but less of it is still better."""
    return heading._replace(better=heading.better or METRIC_HEADINGS.get(heading.id, heading).better)


def _varied(grid: Grid, parameters: Sequence[str]) -> list[Heading]:
    columns = [(at, heading) for at, heading in enumerate(grid.headings) if heading.id in parameters]
    return [heading for at, heading in columns if len({row.values[at] for row in grid.rows}) > 1]


def _series(grid: Grid, parameters: Sequence[str], x: Heading, by: object, is_pareto: bool) -> list[Heading]:
    """The columns that tell series apart: by default the groups, or a sweep's other parameters."""
    if by is not None:
        return [charts.heading_of(grid, column) for column in listed(by)]
    varied = [heading for heading in _varied(grid, parameters) if heading is not x]
    if is_pareto or x.id not in parameters:  # One parameter, of numbers if possible, varies along each series.
        along = max(reversed(varied), key=lambda heading: not heading.is_text, default=None)
        varied = [heading for heading in varied if heading is not along]
    return varied or [heading for heading in grid.headings if heading.id == GROUP.id and heading is not x]
