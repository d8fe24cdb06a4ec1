"""The size of a figure or a diagram on paper, in inches."""

from __future__ import annotations

COLUMN_IN = 3.25  # A column of most two-column papers.
_MOST_IN = 50


def check_inches(option: str, value: object, least: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= _MOST_IN:
        raise ValueError(f"{option} must be a number of inches from {least} to {_MOST_IN}, not {value!r}")
