"""Labels beside points, placed where they cover nothing."""

from __future__ import annotations

from typing import Any

from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from graphprof.render.plots import canvas

Place = tuple[float, float]
_DIRECTIONS = [(1, 0), (0, 1), (-1, 0), (0, -1), (1, -1), (-1, 1), (1, 1), (-1, -1)]
_DISTANCES_PT = (2.3, 10.8, 19.8, 29.8)  # From the edge of the marker.


def around(axes: Axes, start: Place, end: Place, margin_pt: float) -> Bbox:
    (x0, y0), (x1, y1) = axes.transData.transform([start, end])
    return Bbox.from_extents(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)).padded(
        margin_pt * axes.figure.dpi / 72
    )


def add_label(axes: Axes, text: str, place: Place, bold: bool, taken: list[Bbox], radius_pt: float = 2.2) -> None:
    """Put it in the nearest free spot, with a line to its point if that is far. Only a bold one may cover others."""
    look: dict[str, Any] = {
        "fontsize": canvas.SMALL_PT + 0.5,
        "fontweight": "bold" if bold else "normal",
        "ha": "center",
        "va": "center",
    }
    label = axes.annotate(canvas.wrapped(text, 90), place, (0, 0), textcoords="offset points", **look)
    label.set_in_layout(False)
    centred, pixels = label.get_window_extent(), axes.figure.dpi / 72
    spots = []
    for distance in _DISTANCES_PT:
        for right, up in _DIRECTIONS:
            gap = (radius_pt + distance) * pixels * (0.6 if right and up else 1)
            shift = right * (gap + centred.width / 2), up * (gap + centred.height / 2)
            box = centred.translated(*shift)
            covered = sum(_overlap(box.padded(0.5 * pixels), other) for other in taken)
            outside = box.width * box.height - _overlap(box, axes.bbox)
            spots.append((round(covered + 4 * outside), distance, shift, box))
    covered, distance, shift, box = min(spots, key=lambda spot: spot[:2])
    if covered > 0.1 * box.width * box.height and not bold:
        label.remove()
        return
    taken.append(box)
    label.set_position((shift[0] / pixels, shift[1] / pixels))
    if distance > _DISTANCES_PT[0]:
        x, y = axes.transData.transform(place)
        end = (min(max(x, box.x0), box.x1) - x) / pixels, (min(max(y, box.y0), box.y1) - y) / pixels
        line = {
            "arrowstyle": "-",
            "linewidth": 0.5,
            "linestyle": ":",
            "color": canvas.GREY,
            "shrinkA": 0.5,
            "shrinkB": radius_pt + 0.3,
        }
        axes.annotate("", place, end, textcoords="offset points", arrowprops=line).set_in_layout(False)


def _overlap(one: Bbox, other: Bbox) -> float:
    (a0, b0, a1, b1), (c0, d0, c1, d1) = one.extents, other.extents
    return max(min(a1, c1) - max(a0, c0), 0) * max(min(b1, d1) - max(b0, d0), 0)
