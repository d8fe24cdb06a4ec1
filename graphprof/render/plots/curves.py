"""Curves with error bands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from graphprof.render.plots import canvas
from graphprof.render.plots.axes import set_axis
from graphprof.views.charts import Chart
from graphprof.views.sweeps import OUT_OF_MEMORY

_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.3, 1, 1.3)), (0, (2.2, 1.2)))
_LEAST_PANEL_IN = 2.0
_CROSS: dict[str, Any] = {"marker": "x", "linestyle": "none", "markersize": 4, "markeredgewidth": 1}


def draw(charts: Sequence[Chart], log: str | None, width: float, height: float | None, notes: bool) -> Figure:
    """A panel for each chart: side by side where there is room, and else one above the other."""
    beside = width / len(charts) >= _LEAST_PANEL_IN
    rows, columns = (1, len(charts)) if beside else (len(charts), 1)
    panels_in = min(0.58 * width / columns, 2.2) if beside else 0.3 + 1.2 * rows
    figure = canvas.new_figure(width, height or panels_in)
    panels = figure.subplots(rows, columns, sharex=True, squeeze=False).flat
    for axes, chart in zip(panels, charts, strict=True):
        _draw_panel(axes, chart, log)
        if not beside:
            axes.label_outer()
    figure.align_ylabels()

    names = list(charts[0].series)
    entries: list[tuple[str, Artist]] = [
        (name, Line2D([], [], **_look(at, charts[0]))) for at, name in enumerate(names) if name
    ]
    if any(point.out_of_memory for point in charts[0].points):
        entries.append((OUT_OF_MEMORY, Line2D([], [], color=canvas.INK, **_CROSS)))
    added = canvas.add_legend(figure, entries, 2.4) if entries else 0.0
    if notes:
        spreads = dict.fromkeys(spread for chart in charts for spread in chart.spreads)
        sentences = [f"{'Bars' if charts[0].x.is_text else 'Bands'} span {' or '.join(spreads)}."] if spreads else []
        added += canvas.add_notes(figure, [*sentences, *(note for chart in charts for note in chart.notes)])
    figure.set_figheight(height or panels_in + added)
    return figure


def _look(index: int, chart: Chart) -> dict[str, Any]:
    """The three lists differ in length, so 210 curves are drawn before a look comes back."""
    choices: dict[str, Sequence[object]] = {"color": canvas.COLORS, "marker": canvas.MARKERS, "linestyle": _DASHES}
    if chart.x.is_text:  # Nothing lies between two names, so no line joins them.
        choices["linestyle"] = ("none",)
    return {key: values[index % len(values)] for key, values in choices.items()}


def _draw_panel(axes: Axes, chart: Chart, log: str | None) -> None:
    log_x, log_y = (None if log is None else which in log for which in "xy")
    all_x = [point.x.value for point in chart.points if point.x.value is not None]
    all_y = [point.y.value for point in chart.points if point.is_known]
    at_x = set_axis(axes, "x", chart.x, all_x, log_x, at_values=chart.x.better is None)
    at_y = set_axis(axes, "y", chart.y, all_y, log_y)
    axes.grid(axis="y")
    crosses: dict[float, list[str]] = {}
    for index, (name, series) in enumerate(chart.series.items()):
        look = _look(index, chart)
        points = sorted((p for p in series if p.x.value is not None), key=lambda point: at_x(point.x.value))
        xs = [at_x(point.x.value) for point in points]
        ys = [at_y(point.y.value) if point.is_known else math.nan for point in points]  # A gap breaks the curve.
        below, above = ([at_y(point.y.error[side]) for point in points] for side in (0, 1))
        if chart.x.is_text and len(all_x) > len(set(all_x)):
            xs = [x + 0.4 * (index - (len(chart.series) - 1) / 2) / len(chart.series) for x in xs]
        if any(below + above) and (chart.x.is_text or len(xs) == 1):
            axes.errorbar(xs, ys, [below, above], fmt="none", ecolor=look["color"], elinewidth=0.7)
        elif any(below + above):
            low = [y - error for y, error in zip(ys, below, strict=True)]
            high = [y + error for y, error in zip(ys, above, strict=True)]
            if axes.get_yscale() == "log":  # A band may reach down to nothing, which has no place there.
                low = [max(y, at_y(min(all_y)) / 2) for y in low]
            axes.fill_between(xs, low, high, color=look["color"], alpha=0.2, linewidth=0)
        axes.plot(xs, ys, label=canvas.literal(name), **look)
        for point, x, y in zip(points, xs, ys, strict=True):
            if not point.is_exact:
                axes.plot(x, y, markerfacecolor="white", markersize=4.2, zorder=3, **look)
            if point.out_of_memory:
                crosses.setdefault(x, []).append(look["color"])
    _set_limits(axes, chart, [at_y(value) for value in all_y])
    if crosses:
        _draw_crosses(axes, crosses)


def _set_limits(axes: Axes, chart: Chart, ys: Sequence[float]) -> None:
    """A cost starts from zero, so that a small difference looks small."""
    if chart.x.is_text:
        axes.set_xlim(-0.5, len(axes.get_xticks()) - 0.5)
    if axes.get_yscale() == "linear" and chart.y.unit not in ("number", "change") and min(ys) >= 0 < max(ys):
        axes.set_ylim(0, 1.06 * axes.dataLim.y1)


def _draw_crosses(axes: Axes, crosses: dict[float, list[str]]) -> None:
    """They have no value, so they stand above the panel."""
    for x, colors in crosses.items():
        axes.axvline(x, color=canvas.GREY, linewidth=0.4, linestyle=(0, (1, 3)), zorder=1)
        for level, color in enumerate(colors):
            axes.plot(
                x, 1.05 + 0.06 * level, color=color, transform=axes.get_xaxis_transform(), clip_on=False, **_CROSS
            )
