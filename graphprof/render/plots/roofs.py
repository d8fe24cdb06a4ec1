"""The roofline: points under a slope for the bandwidth, and a ceiling for each dtype."""

from __future__ import annotations

import cmath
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
_MOST_LABELS = 6
_BOLD = 0.15  # A point with more of the time than this is labelled even where there is no room.
_WHOLE_PT = 15  # The width of a marker that has all the time.


def draw(roofline: Roofline, width: float, height: float | None, notes: bool) -> Figure:
    panel_in = min(0.72 * width, 3.0)
    figure = canvas.new_figure(width, height or panel_in)
    axes, spots, bandwidth = figure.subplots(), roofline.spots, roofline.bytes_per_s
    ridges = [rate / bandwidth for rate in roofline.flops_per_s.values()]
    left = min(*(spot.intensity / 2.5 for spot in spots), min(ridges) / 20)
    right = max(*(6 * spot.intensity for spot in spots), 60 * max(ridges))
    rates = [*(spot.flops_per_s for spot in spots), *roofline.flops_per_s.values()]
    bottom, top = min(min(rates) / 2.5, left * bandwidth), 3 * max(rates)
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
    covers = {name: _Line(axes, *ends).boxes(0, 1, 0, 0.5) for name, ends in lines.items()}
    for name, ends in lines.items():
        others = [box for other in lines if other != name for box in covers[other]]
        taken += _Line(axes, *ends).name(name, taken + others)
    taken += [box for boxes in covers.values() for box in boxes]
    for spot, place in list(zip(spots, places, strict=True))[:_MOST_LABELS]:
        if spot.share >= 0.01 or spot is spots[0]:
            label = f"{spot.label} ({spot.share:.0%})"
            room_pt = min(max(map(canvas.width_pt, label.split(": "))) + 4, 110)  # A stage gets a line of its own.
            add_label(axes, label, place, spot is spots[0] or spot.share > _BOLD, taken, _size_pt(spot) / 2, room_pt)


class _Line:
    """A straight line as it lies on the page."""

    def __init__(self, axes: Axes, start: Place, end: Place) -> None:
        self._axes, self._pixels = axes, axes.figure.dpi / 72
        self._start, self._end = (complex(*place) for place in axes.transData.transform([start, end]))
        self._length, self._angle = cmath.polar(self._end - self._start)

    def _at(self, part: float, above_pt: float) -> Place:
        place = self._start + cmath.rect(1, self._angle) * complex(part * self._length, above_pt * self._pixels)
        return place.real, place.imag

    def boxes(self, first: float, last: float, above_pt: float, margin_pt: float) -> list[Bbox]:
        """That cover the stretch between two fractions of its length."""
        centres = [self._at(first + (last - first) * step / 24, above_pt) for step in range(25)]
        return [Bbox(pair).padded(margin_pt * self._pixels) for pair in pairwise(centres)]

    def name(self, text: str, taken: list[Bbox]) -> list[Bbox]:
        """Write the text along it, where that covers least. Gives the boxes that it takes."""
        half = canvas.width_pt(text, canvas.SMALL_PT) * self._pixels / 2 / self._length
        middles = [1 - half - (1 - 2 * half) * step / 8 for step in range(2 if self._angle else 0, 9)]
        spots = {(at, up): self.boxes(at - half, at + half, up, 3) for at in middles for up in (5, -5.5)}
        spot = min(spots, key=lambda spot: sum(box.count_overlaps(taken) for box in spots[spot]))
        x, y = self._axes.transData.inverted().transform(self._at(*spot))
        look: dict[str, Any] = {"fontsize": canvas.SMALL_PT, "ha": "center", "va": "center", "rotation_mode": "anchor"}
        self._axes.text(x, y, text, rotation=math.degrees(self._angle), **look).set_in_layout(False)
        return spots[spot]
