"""Numbers as people read them. Prefixes are decimal: 1 MB is 1,000,000 bytes."""

from __future__ import annotations

import math

from graphprof.core.marks import Mark
from graphprof.views.grid import Cell

MISSING = "-"
# What goes before a figure that is not exact. Plain text keeps to ASCII, which any stream can take.
PLAIN_SIGNS: dict[Mark, str] = {"": "", "lower": ">=", "upper": "<=", "estimate": "~"}
SIGNS: dict[Mark, str] = {"": "", "lower": "\u2265", "upper": "\u2264", "estimate": "\u2248"}
MEANINGS: dict[Mark, str] = {"lower": "a lower bound", "upper": "an upper bound", "estimate": "an estimate"}
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")
SCALES = {
    "s": [(1e-9, "ns"), (1e-6, "us"), (1e-3, "ms"), (1.0, "s")],
    **{
        unit: [(1000.0**power, prefix + suffix) for power, prefix in enumerate(_PREFIXES)]
        for unit, suffix in {"amount": "", "B": "B", "FLOP/s": "FLOP/s", "/s": "/s"}.items()
    },
}


def scale_for(value: float, unit: str, digits: int = 3) -> tuple[float, str]:
    rounded = float(f"{abs(value):.{digits}g}")  # 999,700 rounds to 1.00 M, not to 1000 k.
    for scale in reversed(SCALES[unit]):
        if rounded >= scale[0]:
            return scale
    return SCALES[unit][0]


def factors(unit: str) -> dict[str, float]:
    """The scales that a column can be pinned to. Counts also take B, for billions."""
    return {**{name: factor for factor, name in SCALES.get(unit, ())}, **({"B": 1e9} if unit == "amount" else {})}


def pinned(value: Cell, unit: str, digits: int, decimals: int | None, scale: str | None) -> str:
    """As `human`, with the decimals or the scale that the user has fixed."""
    if type(value) not in (int, float) or not math.isfinite(value):
        return human(value, unit, digits)
    factor, name = scale_for(value, unit, digits) if unit in SCALES else (1.0, "")
    if scale is not None:
        factor, name = factors(unit)[scale], scale
    decimals = decimals_for(value / factor, digits) if decimals is None else decimals
    text = f"{value / factor:{'+' * (unit == 'change')},.{decimals}f}"
    return f"{text}x" if unit == "x" else f"{text} {name}".rstrip()


def decimals_for(value: float, digits: int) -> int:
    rounded = float(f"{abs(value):.{digits}g}")
    return max(digits - 1 - math.floor(math.log10(rounded)), 0) if 0 < rounded < math.inf else 0


def raw(value: Cell, unit: str) -> str:
    if value is None:
        return MISSING
    if unit == "text" or isinstance(value, str | bool):
        return str(value)
    if unit in ("%", "change"):
        return f"{value:.1f}" if unit == "%" else f"{value:+.1f}"
    if isinstance(value, int) or (unit in ("amount", "B", "FLOP/s") and math.isfinite(value)):
        return f"{round(value):,}"
    return f"{value:.9f}" if unit == "s" else f"{value:.6g}"


def human(value: Cell, unit: str, digits: int = 3) -> str:
    if isinstance(value, str):
        return value.replace("float32[", "[") if unit == "shape" else value
    if unit == "x" and value is not None:
        return f"{value:.2f}x"
    if unit in ("number", "count") and isinstance(value, float):
        return f"{value:,.{decimals_for(value, digits)}f}" if 1e-4 <= abs(value) < 1e9 else f"{value:.{digits}g}"
    if value is None or unit not in SCALES or not value or not math.isfinite(value):
        return "0" if value == 0 and unit in SCALES else raw(value, unit)
    factor, name = scale_for(value, unit, digits)
    whole = factor == 1 and unit in ("amount", "B") and value == int(value)
    return f"{value / factor:,.{0 if whole else decimals_for(value / factor, digits)}f} {name}".rstrip()
