"""Stacked bars: how a cost divides."""

from __future__ import annotations

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from graphprof.render.plots import canvas
from graphprof.render.plots.axes import number, scaled
from graphprof.views.stacks import Bar, Stacks
from graphprof.views.units import SIGNS, decimals_for, human

# Fill, hatching and ink. Fills that are alike in grey differ in their hatching.
_LOOKS = [
    ("#14365c", "", "white"),
    ("#f0a640", "", canvas.INK),
    ("#2b8c77", "", "white"),
    ("#b5d9f0", "//////", canvas.INK),
    ("#9c2f45", "\\\\\\\\\\\\", "white"),
    ("#c3b2de", "......", canvas.INK),
]
_OTHER_LOOK = ("#ececec", "", canvas.INK)
_ROW_IN = 0.205


def draw(stacks: Stacks, width: float, height: float | None, notes: bool) -> Figure:
    bars, room = stacks.bars, width * 72
    labels = [canvas.wrapped(bar.label, 0.3 * room) for bar in bars]
    lines = max(label.count("\n") + 1 for label in labels)
    panel_in = 0.36 + len(bars) * max(_ROW_IN, 0.125 * lines)
    figure = canvas.new_figure(width, height or panel_in)
    axes = figure.subplots()
    longest = max(bar.total or 0 for bar in bars)
    factor, title = scaled(stacks.heading, longest)
    scales = [100 / (bar.total or 1) if stacks.is_share else 1 / factor for bar in bars]
    _set_axes(axes, labels, title, 100 if stacks.is_share else longest / factor)

    looks = {part: _OTHER_LOOK if at is None else _LOOKS[at] for part, at in stacks.parts.items()}
    pieces = []
    for row, (bar, scale) in enumerate(zip(bars, scales, strict=True)):
        end = 0.0
        for part, look in looks.items():
            if value := bar.values.get(part):
                axes.barh(row, value * scale, 0.74, end, label=canvas.literal(part), **_fill(look))
                text = f"{SIGNS[bar.mark and 'estimate']}{100 * value / (bar.total or 1):.0f}%"
                pieces.append((row, end, value * scale, text, look))
                end += value * scale
        if end:
            axes.barh(row, end, 0.74, fill=False, edgecolor=canvas.INK, linewidth=0.4, clip_on=False, zorder=4)
        total = _total(bar, None if stacks.is_share else factor)
        axes.annotate(total, (end, row), (3, -0.4), textcoords="offset points", va="center", annotation_clip=False)

    added = canvas.add_legend(figure, [(part, _swatch(look)) for part, look in looks.items()], 1.3)
    added += canvas.add_notes(figure, stacks.notes if notes else [])
    figure.set_figheight(height or panel_in + added)
    figure.draw_without_rendering()  # Only then is it known which shares fit in their pieces.
    points = axes.bbox.width * 72 / figure.dpi / axes.get_xlim()[1]
    for row, start, size, text, (color, hatch, ink) in pieces:
        if canvas.width_pt(text, canvas.SMALL_PT) + 2.5 <= size * points:
            backing = {"facecolor": color, "linewidth": 0, "pad": 0.3} if hatch else None
            place: dict[str, Any] = {"ha": "center", "va": "center_baseline", "in_layout": False}
            axes.text(start + size / 2, row, text, color=ink, fontsize=canvas.SMALL_PT, bbox=backing, **place)
    return figure


def _fill(look: tuple[str, str, str]) -> dict[str, Any]:
    color, hatch, ink = look
    # The edge has no width, but hatching takes its colour.
    return {
        "facecolor": color,
        "hatch": hatch or None,
        "edgecolor": ink if ink == "white" else "#555555",
        "linewidth": 0,
    }


def _swatch(look: tuple[str, str, str]) -> Patch:
    return Patch(**{**_fill(look), "linewidth": 0.4 if look[2] == canvas.INK else 0})


def _set_axes(axes: Axes, labels: list[str], title: str, longest: float) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.42, -0.5)
    axes.tick_params(axis="y", length=0, pad=3)
    axes.spines["left"].set_visible(False)
    axes.set_xlim(0, longest)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(round(value, 12))))
    axes.set_xlabel(canvas.literal(title))


def _total(bar: Bar, factor: float | None) -> str:
    """In the unit of the axis, if that has one."""
    if bar.total is None:
        return "not measured"
    if factor is None:
        text = human(bar.total, bar.heading.unit).replace("us", "\xb5s")
        return SIGNS[bar.mark] + (text.replace("G", "B") if "params" in bar.heading.id else text)
    return f"{SIGNS[bar.mark]}{bar.total / factor:,.{decimals_for(bar.total / factor, 3)}f}"
