"""A finished table as plain data: what every view gives and every renderer takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphprof.views.style import Style


class Heading(NamedTuple):
    id: str
    header: str
    unit: str


class Row(NamedTuple):
    """`name` is the full name; `label` is what a reader sees at this depth. `share` is the length of its bar."""

    name: str
    label: str
    values: Sequence[Any]
    depth: int = 0
    share: float | None = None
    muted: bool = False  # An op or an accounting row.
    best: frozenset[int] = frozenset()


class Grid(NamedTuple):
    headings: Sequence[Heading]
    rows: Sequence[Row]
    style: Style
    totals: Sequence[Row] = ()
    footer: Sequence[str] = ()
    caption: str = ""
    name_header: str = "Name"
    rooted: bool = False  # The first row holds the whole, so only a paper needs the totals as well.

    @property
    def shown_totals(self) -> Sequence[Row]:
        return () if self.rooted else self.totals
