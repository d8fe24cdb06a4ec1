"""Labelled points and their Pareto front."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from graphprof.core.words import some
from graphprof.render.plots import canvas
from graphprof.render.plots.axes import set_axis
from graphprof.render.plots.labels import add_label, around
from graphprof.views.charts import Chart, pareto_front

_MOST_LABELS = 40


def draw(chart: Chart, log: str | None, width: float, height: float | None, notes: bool) -> Figure:
    panel_in = min(0.64 * width, 2.8)
    figure = canvas.new_figure(width, height or panel_in)
    axes = figure.subplots()
    known, front = [point for point in chart.points if point.is_known], pareto_front(chart)
    log_x, log_y = (None if log is None else which in log for which in "xy")
    at_x = set_axis(axes, "x", chart.x, [point.x.value for point in known], log_x)
    at_y = set_axis(axes, "y", chart.y, [point.y.value for point in known], log_y)
    places = {point: (at_x(point.x.value), at_y(point.y.value)) for point in known}
    axes.margins(0.1, 0.14)
    axes.grid()

    # Steps, since no variant lies between two others.
    xs, ys = ([places[point][axis] for point in front] for axis in (0, 1))
    (steps,) = axes.plot(xs, ys, drawstyle="steps-post", color=canvas.GREY, linewidth=0.8, label="Pareto front")
    entries: list[tuple[str, Artist]] = []
    for index, (name, points) in enumerate(chart.series.items()):
        color, marker = canvas.COLORS[index % len(canvas.COLORS)], canvas.MARKERS[index % len(canvas.MARKERS)]
        if shown := [point for point in points if point.is_known]:
            entries += [(name, Line2D([], [], color=color, marker=marker, linestyle="none"))] if name else []
        for point in shown:
            errors: dict[str, Any] = {
                key: [[at(side)] for side in error] if any(error) else None
                for key, at, error in (("xerr", at_x, point.x.error), ("yerr", at_y, point.y.error))
            }
            face = color if point.is_exact else "white"
            axes.errorbar(
                *places[point], **errors, color=color, marker=marker, ms=4.4, mfc=face, elinewidth=0.6, zorder=3
            )
    added = (
        canvas.add_legend(figure, [*entries, *([("Pareto front (bold)", steps)] if front else [])], 1.4)
        if entries or front
        else 0.0
    )
    if notes:
        sentences = [f"Bars span {' and '.join(chart.spreads)}."] if chart.spreads else []
        if failed := [point.label for point in chart.points if point.out_of_memory]:
            sentences.append(f"Out of memory: {some(failed)}.")
        added += canvas.add_notes(figure, [*sentences, *chart.notes])
    figure.set_figheight(height or panel_in + added)

    figure.draw_without_rendering()  # Labels are placed by where things have come to lie.
    corners = [
        corner for (x, y), after in pairwise(zip(xs, ys, strict=True)) for corner in ((x, y), (after[0], y), after)
    ]
    taken = [around(axes, start, end, 0.8) for start, end in pairwise(corners)]
    for point, (x, y) in places.items():
        (left, right), (down, up) = map(at_x, point.x.error), map(at_y, point.y.error)
        taken += [around(axes, (x, y), (x, y), 3), around(axes, (x - left, y), (x + right, y), 0.5)]
        taken.append(around(axes, (x, y - down), (x, y + up), 0.5))
    others = [point for point in known if point not in front] if len(known) <= _MOST_LABELS else []
    for point in [*front[:_MOST_LABELS], *others]:
        add_label(axes, point.label, places[point], point in front, taken)
    return figure
