"""The roofline: points under a slope for the bandwidth, and a ceiling for each dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from graphprof.render.plots import canvas
from graphprof.render.plots.axes import set_axis
from graphprof.render.plots.labels import Place, add_label, around
from graphprof.views.grid import Heading
from graphprof.views.roofline import Roofline, Spot
from graphprof.views.units import human

_INTENSITY = Heading("intensity", "Arithmetic intensity (FLOPs per byte)", "number")
_RATE = Heading("flops_per_s", "Achieved", "FLOP/s")
_BOUNDS = {"compute": "compute-bound", "memory": "memory-bound", "overhead": "overhead", None: "cause unknown"}
_MOST_LABELS = 7
_WHOLE_PT = 15  # The width of a marker that has all the time.


def draw(roofline: Roofline, width: float, height: float | None, notes: bool) -> Figure:
    panel_in = min(0.72 * width, 3.0)
    figure = canvas.new_figure(width, height or panel_in)
    axes, spots, bandwidth = figure.subplots(), roofline.spots, roofline.bytes_per_s
    ridges = [rate / bandwidth for rate in roofline.flops_per_s.values()]
    left = min(*(spot.intensity / 2.5 for spot in spots), min(ridges) / 20)
    right = max(*(3 * spot.intensity for spot in spots), 30 * max(ridges))
    rates = [*(spot.flops_per_s for spot in spots), *roofline.flops_per_s.values()]
    bottom, top = min(min(rates) / 2.5, left * bandwidth), 2.5 * max(rates)
    set_axis(axes, "x", _INTENSITY, [left, right], log=True)
    at_y = set_axis(axes, "y", _RATE, [bottom, top], log=True)
    axes.set(xlim=(left, right), ylim=(at_y(bottom), at_y(top)))
    axes.grid()

    slope = (left, at_y(left * bandwidth)), (max(ridges), at_y(max(ridges) * bandwidth))
    lines = {human(bandwidth, "B") + "/s": slope}
    for dtype, rate in roofline.flops_per_s.items():
        lines[f"{dtype}: {human(rate, 'FLOP/s')}"] = (rate / bandwidth, at_y(rate)), (right, at_y(rate))
    for name, ends in lines.items():
        axes.plot(*zip(*ends, strict=True), color=canvas.INK, linewidth=0.9, solid_capstyle="round", label=name)
    for spot in spots:
        place = spot.intensity, at_y(spot.flops_per_s)
        axes.plot(*place, markersize=_size_pt(spot), zorder=3, label=canvas.literal(spot.label), **_look(spot.bound))
    bounds = [bound for bound in _BOUNDS if any(spot.bound == bound for spot in spots)]
    entries: list[tuple[str, Artist]] = [(_BOUNDS[b], Line2D([], [], markersize=5, **_look(b))) for b in bounds]
    added = canvas.add_legend(figure, entries, 0.8) + canvas.add_notes(figure, roofline.notes if notes else [])
    figure.set_figheight(height or panel_in + added)

    figure.draw_without_rendering()  # Labels are placed by where things have come to lie.
    _add_labels(axes, spots, lines, at_y)
    return figure


def _look(bound: str | None) -> dict[str, Any]:
    at = list(_BOUNDS).index(bound)
    return {"color": canvas.COLORS[at], "marker": canvas.MARKERS[at], "mec": "white", "mew": 0.4, "linestyle": "none"}


def _size_pt(spot: Spot) -> float:
    return max(_WHOLE_PT * math.sqrt(spot.share), 3.0)


def _add_labels(
    axes: Axes, spots: list[Spot], lines: dict[str, tuple[Place, Place]], at_y: Callable[[float], float]
) -> None:
    places = [(spot.intensity, at_y(spot.flops_per_s)) for spot in spots]
    taken = [around(axes, place, place, _size_pt(spot) / 2) for spot, place in zip(spots, places, strict=True)]
    for name, (start, end) in lines.items():
        taken += _name_line(axes, name, start, end, taken)
    for spot, place in list(zip(spots, places, strict=True))[:_MOST_LABELS]:
        if spot.share >= 0.01 or spot is spots[0]:
            label = f"{spot.label} ({spot.share:.0%})"
            add_label(axes, label, place, spot is spots[0], taken, _size_pt(spot) / 2)


def _name_line(axes: Axes, name: str, start: Place, end: Place, taken: list[Bbox]) -> list[Bbox]:
    """Write the name along the line, where it covers least. Gives boxes that cover both."""
    (x0, y0), (x1, y1) = axes.transData.transform([start, end])
    pixels, length, angle = axes.figure.dpi / 72, math.hypot(x1 - x0, y1 - y0), math.atan2(y1 - y0, x1 - x0)

    def at(along: float, above_pt: float) -> Place:
        cos, sin, above = math.cos(angle), math.sin(angle), above_pt * pixels
        return x0 + along * cos - above * sin, y0 + along * sin + above * cos

    def boxes(first: float, last: float, above_pt: float, half_pt: float) -> list[Bbox]:
        centres = [at(first + (last - first) * step / 24, above_pt) for step in range(25)]
        return [Bbox([a, b]).padded(half_pt * pixels) for a, b in pairwise(centres)]

    half = canvas.width_pt(name, canvas.SMALL_PT) * pixels / 2
    middles = [length - half - (length - 2 * half) * step / 8 for step in range(9)]
    middle = min(
        middles[2:] if angle else middles,
        key=lambda m: sum(box.count_overlaps(taken) for box in boxes(m - half, m + half, 5, 3)),
    )
    x, y = axes.transData.inverted().transform(at(middle, 5))
    look: dict[str, Any] = {"fontsize": canvas.SMALL_PT, "ha": "center", "va": "center", "rotation_mode": "anchor"}
    axes.text(x, y, name, rotation=math.degrees(angle), **look).set_in_layout(False)
    return [*boxes(0, length, 0, 0.5), *boxes(middle - half, middle + half, 5, 3)]
