"""An axis for a column: its unit, its scale and its ticks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from graphprof.render.plots.canvas import literal, width_pt, wrapped
from graphprof.views.grid import Cell, Heading
from graphprof.views.units import SCALES, scale_for

_WIDE_RANGE = 20  # Values that differ by more than this factor get a logarithmic axis.
_MOST_TICKS = 9


def scaled(heading: Heading, largest: float) -> tuple[float, str]:
    """What the values are divided by, and the label that says so: `Latency (ms)`."""
    factor, unit = 1.0, {"%": "%", "change": "%", "x": "\xd7"}.get(heading.unit, "")
    if heading.unit in SCALES:
        factor, unit = scale_for(largest / 3, heading.unit)  # 1,200 ms reads better than ticks of 0.2 s.
        if heading.unit == "/s":
            factor, unit = 1.0, "runs/s" if heading.id == "throughput" else "per second"
            unit = "" if heading.header.endswith(("/s", "second")) else unit
        unit = {"us": "\xb5s", "G": "B" if "params" in heading.id else "G"}.get(unit, unit)
    if heading.header == "Items":
        return factor, "Items per second"
    return factor, f"{heading.header} ({unit})" if unit and unit not in heading.header.split() else heading.header


def number(value: float) -> str:
    return f"{value:,.10g}".replace("-", "\u2212")


def set_axis(
    axes: Axes, which: str, heading: Heading, values: Sequence[Cell], log: bool | None, *, at_values: bool = False
) -> Callable[[Cell], float]:
    """Gives the function from a value to its place. `at_values` puts the ticks at the values, where those fit."""
    axis = axes.xaxis if which == "x" else axes.yaxis
    if heading.is_text:
        if log:
            raise ValueError(f"{heading.id!r} holds text, so its axis cannot be logarithmic")
        return _set_names(axes, heading, values)
    low, high = min(values), max(values)
    if log and low <= 0:
        raise ValueError(f"{heading.id!r} has the value {low}, so its axis cannot be logarithmic")
    if log is None:
        log = low > 0 and (high > _WIDE_RANGE * low or (at_values and _is_geometric(values)))
    factor, label = scaled(heading, max(high, -low))
    axis.set_label_text(literal(label))
    if log:
        (axes.set_xscale if which == "x" else axes.set_yscale)("log")
    ticks = sorted({value / factor for value in values})
    if at_values and _are_apart(ticks, log):
        axis.set_ticks(ticks)
    elif log and high > 4 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,), numticks=_MOST_TICKS))
    else:
        whole = factor == 1 and all(isinstance(value, int) for value in values)
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=whole))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: number(round(value, 12))))
    return lambda value: value / factor


def _set_names(axes: Axes, heading: Heading, values: Sequence[Cell]) -> Callable[[Cell], float]:
    places = {name: at for at, name in enumerate(dict.fromkeys(values))}
    room = 0.7 * axes.bbox.width * 72 / axes.figure.dpi / len(places)
    if all(width_pt(word) <= room for name in places for word in str(name).split()):
        axes.set_xticks(range(len(places)), [wrapped(name, room) for name in places])
    else:
        labels = [wrapped(name, 70) for name in places]
        axes.set_xticks(range(len(places)), labels, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_xlabel(literal(heading.header))
    return places.__getitem__


def _is_geometric(values: Sequence[float]) -> bool:
    """As 1, 2, 4 and 8 are."""
    steps = sorted(set(values))
    return len(steps) > 2 and all(after >= 1.9 * before for before, after in pairwise(steps))


def _are_apart(ticks: Sequence[float], log: bool) -> bool:
    places = [math.log(tick) for tick in ticks] if log else ticks
    gaps = [after - before for before, after in pairwise(places)]
    return all(len(number(tick)) < 7 for tick in ticks) and all(gap * 11 >= places[-1] - places[0] for gap in gaps)
