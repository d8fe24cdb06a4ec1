"""Labels beside points, placed where they cover nothing."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from graphprof.render.plots import canvas

Place = tuple[float, float]
_DIRECTIONS = [(1, 0), (0, 1), (-1, 0), (0, -1), (1, -1), (-1, 1), (1, 1), (-1, -1)]
_DISTANCES_PT = (2.3, 10.8, 19.8, 29.8)  # From the edge of the marker.


def around(axes: Axes, start: Place, end: Place, margin_pt: float) -> Bbox:
    (x0, y0), (x1, y1) = axes.transData.transform([start, end])
    return Bbox.from_extents(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)).padded(
        margin_pt * axes.figure.dpi / 72
    )


def add_label(
    axes: Axes, text: str, place: Place, bold: bool, taken: list[Bbox], radius_pt: float = 2.2, room_pt: float = 90
) -> None:
    """Put it in the nearest free spot, with a line to its point if that is far. Only a bold one may cover others."""
    look: dict[str, Any] = {
        "fontsize": canvas.SMALL_PT + 0.5,
        "fontweight": "bold" if bold else "normal",
        "ha": "center",
        "va": "center",
        "linespacing": 1.0,
    }
    label = axes.annotate(canvas.wrapped(text, room_pt), place, (0, 0), textcoords="offset points", **look)
    label.set_in_layout(False)
    centred, pixels = label.get_window_extent(), axes.figure.dpi / 72
    x, y = axes.transData.transform(place)
    spots, others = [], np.array([other.get_points() for other in taken]).reshape(-1, 2, 2)
    for distance in _DISTANCES_PT:
        for right, up in _DIRECTIONS:
            step = pixels * (0.7 if right and up else 1)
            gap = (radius_pt + distance) * step
            shift = right * (gap + centred.width / 2), up * (gap + centred.height / 2)
            box = centred.translated(*shift)
            along = [(radius_pt + at) * step for at in range(3, int(distance), 2)]
            line = [Bbox([(x + right * at, y + up * at)] * 2).padded(pixels) for at in along]
            covered = _overlap(box.padded(0.5 * pixels), others)
            outside = box.width * box.height - _overlap(box, axes.bbox.get_points()[None])
            crossed = sum(_overlap(part, others) > 0 for part in line)
            spots.append((round(covered + 4 * outside), crossed, distance, shift, box, line))
    covered, _, _, shift, box, line = min(spots, key=lambda spot: spot[:3])
    if covered > 0.05 * box.width * box.height and not bold:
        label.remove()
        return
    taken += [box, *line]
    label.set_position((shift[0] / pixels, shift[1] / pixels))
    if line:
        end = (min(max(x, box.x0), box.x1) - x) / pixels, (min(max(y, box.y0), box.y1) - y) / pixels
        dots = {"arrowstyle": "-", "linewidth": 0.5, "linestyle": ":", "color": canvas.GREY}
        ends = {"shrinkA": 0.5, "shrinkB": radius_pt + 0.3}
        axes.annotate("", place, end, textcoords="offset points", arrowprops=dots | ends).set_in_layout(False)


def _overlap(box: Bbox, others: NDArray[np.float64]) -> float:
    """The sum of the areas that it shares with other boxes, each given by two corners."""
    sides = np.minimum(box.p1, others[:, 1]) - np.maximum(box.p0, others[:, 0])
    return float(sides.clip(min=0).prod(axis=1).sum())
