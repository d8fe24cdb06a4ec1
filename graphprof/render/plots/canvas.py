"""What all figures share: their size, type and colours, their legend and their notes."""

from __future__ import annotations

import io
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.textpath import text_to_path

from graphprof.render.cells import printable

INK, GREY = "#1a1a1a", "#666666"
TYPE_PT, SMALL_PT = 8, 7
# Neighbours differ in lightness as well as in hue, so that they can be told apart in grey.
COLORS = ("#14365c", "#e08a1e", "#1f7a68", "#6fb1dd", "#9c2f45", "#a58fc9")
MARKERS = ("o", "s", "^", "D", "v", "P", "*")
_FONTS = ["STIXGeneral", "DejaVu Sans"]  # Both come with matplotlib. The first goes with Times.
_EMBEDDED_FONTS: dict[Any, Any] = {"pdf.fonttype": 42, "ps.fonttype": 42}  # Publishers refuse the default, Type 3.
_SETTINGS = {
    **_EMBEDDED_FONTS,
    "font.family": _FONTS,
    "font.size": TYPE_PT,
    "mathtext.fontset": "stix",
    "text.color": INK,
    "axes.labelsize": TYPE_PT + 0.5,
    "axes.labelpad": 3,
    "axes.linewidth": 0.5,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e3e3e3",
    "grid.linewidth": 0.4,
    "hatch.linewidth": 0.4,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.6,
    "lines.markeredgewidth": 0.7,
    "legend.frameon": False,
    "legend.borderpad": 0.15,
    "legend.borderaxespad": 0.2,
    "legend.labelspacing": 0.3,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
    "savefig.dpi": 300,
    **{f"{axis}tick.major.{key}": size for axis in "xy" for key, size in (("width", 0.5), ("size", 2.5), ("pad", 2))},
}


def settings() -> AbstractContextManager[None]:
    """Ours hold only inside the block, and the user's own come back after it."""
    return matplotlib.style.context(["default", _SETTINGS])


class PaperFigure(Figure):
    """matplotlib reads some settings only as it saves, so this figure brings them along. pyplot never knows of it."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with settings():
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=160)
        return image.getvalue()


def new_figure(width: float, height: float) -> PaperFigure:
    return PaperFigure(figsize=(width, height), layout=ConstrainedLayoutEngine(w_pad=0.02, h_pad=0.02, wspace=0.05))


def literal(text: str) -> str:
    """matplotlib would read what is between two dollar signs as mathematics."""
    return printable(str(text)).replace("$", r"\$")


def width_pt(text: str, size: float = TYPE_PT) -> float:
    font = FontProperties(family=_FONTS, size=size)
    return text_to_path.get_text_width_height_descent(printable(str(text)), font, ismath=False)[0]


def wrapped(text: str, room_pt: float, size: float = TYPE_PT) -> str:
    """Literal text on as many lines as it needs. A word that is too long for one loses its middle."""
    lines: list[str] = []
    for word in printable(str(text)).split(" "):
        if lines and width_pt(f"{lines[-1]} {word}", size) <= room_pt:
            lines[-1] += f" {word}"
        elif (needed := width_pt(word, size)) > room_pt:
            keep = max(int(len(word) * room_pt / needed) // 2 - 1, 1)
            lines.append(f"{word[:keep]}\u2026{word[-keep:]}")
        else:
            lines.append(word)
    return "\n".join(map(literal, lines))


def add_legend(figure: Figure, entries: Sequence[tuple[str, Artist]], handle_em: float) -> float:
    """Above the axes, in as few rows as fit, to be read row by row. Gives the inches that it takes."""
    room, handle = figure.get_figwidth() * 72 - 6, (handle_em + 0.5) * TYPE_PT
    widths = [width_pt(label) + handle + 1.2 * TYPE_PT for label, _ in entries]
    count = len(entries)
    fitting = [n for n in range(1, count + 1) if sum(max(widths[at::n]) for at in range(n)) - 1.2 * TYPE_PT <= room]
    columns = min(fitting, key=lambda n: (-(-count // n), n), default=1)
    ordered = [entry for at in range(columns) for entry in entries[at::columns]]
    handles = [handle for _, handle in ordered]
    legend = figure.legend(handles, [" "] * count, loc="outside upper center", ncols=columns, handlelength=handle_em)
    for text, (label, _) in zip(legend.get_texts(), ordered, strict=True):
        text.set_text(wrapped(label, room - handle))  # Set late, since a legend may skip a label such as "_private".
    return legend.get_window_extent().height / figure.dpi


def add_notes(figure: Figure, notes: Sequence[str]) -> float:
    """Below the axes. Gives the inches that they take."""
    if not notes:
        return 0.0
    text = wrapped(" ".join(dict.fromkeys(notes)), figure.get_figwidth() * 72 - 6, SMALL_PT)
    label = figure.supxlabel(text, x=0.006, ha="left", fontsize=SMALL_PT, color="#444444")
    return label.get_window_extent().height / figure.dpi + 0.04
