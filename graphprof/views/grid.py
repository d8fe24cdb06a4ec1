"""A finished table as plain data: what every view gives and every renderer takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphprof.core.marks import Mark
from graphprof.core.metrics import METRICS, Adds, Better
from graphprof.views.style import Style

Cell = Any  # A metric's value, or whatever a user's own column gives.


class Heading(NamedTuple):
    """What a table knows of a column. The fields mean what they do in a `Metric`."""

    id: str
    header: str
    unit: str
    adds: Adds = "never"
    better: Better = None
    spread_of: str | None = None
    first_only: bool = False
    optional: bool = False  # It was not asked for by name, so LaTeX may leave it out to fit.
    decimals: int | None = None
    scale: str | None = None  # The one unit of all its cells, such as "ms".
    note: str = ""  # A sentence that a paper needs below the table, if this column is in it.

    @property
    def is_text(self) -> bool:
        return self.unit in ("text", "shape")


METRIC_HEADINGS = {
    m.id: Heading(m.id, m.header, m.unit, m.adds, m.better, m.spread_of, m.first_only) for m in METRICS.values()
}
GROUP = Heading("group", "Group", "text")  # LaTeX makes a heading of each of its values.


class Row(NamedTuple):
    """`name` is the full name; `label` is what a reader sees at this depth."""

    name: str
    label: str
    values: Sequence[Cell]
    depth: int = 0
    bar: float = 0.0  # Its part of the time or else of the compute, from 0 to 1.
    muted: bool = False  # An op or an accounting row.
    best: frozenset[int] = frozenset()
    marks: Mapping[int, Mark] = {}  # By column, for the values that are not exact.
    made_up: bool = False  # Its figures are for a made-up input.
    quoted: bool = False  # Its figures are from another paper.
    stage: bool = False  # A stage, in a table that also has layers.
    quartiles: tuple[float, float] | None = None  # Of a variant's latency, in seconds.


class Grid(NamedTuple):
    headings: Sequence[Heading]
    rows: Sequence[Row]
    style: Style
    totals: Sequence[Row] = ()
    footer: Sequence[str] = ()
    caption: str = ""  # One short sentence.
    name_header: str = "Name"
    rooted: bool = False  # The first row holds the whole, so the totals are not shown.
    floats: bool = True  # Whether LaTeX gives it a float and its caption unasked.
    gaps: Sequence[str] = ()  # The first lines of the footer, which stand out.
    conditions: Sequence[str] = ()  # The input and the hardware, for the note below a table in a paper.
    caveats: Sequence[str] = ()  # Sentences that end every such note, the user's own too.
    headline: Sequence[str] = ()  # What the table comes to, which goes above it: findings, or a verdict.

    @property
    def shown_totals(self) -> Sequence[Row]:
        return () if self.rooted else self.totals

    @property
    def numbered_headline(self) -> Sequence[str]:
        return [f"{at}. {line}" for at, line in enumerate(self.headline, 1)] if self.headline[1:] else self.headline

    def with_columns(self, kept: Sequence[int]) -> Grid:
        """With only the columns at these positions."""

        def cut(row: Row) -> Row:
            return row._replace(
                values=[row.values[old] for old in kept],
                best=frozenset(new for new, old in enumerate(kept) if old in row.best),
                marks={new: row.marks[old] for new, old in enumerate(kept) if old in row.marks},
            )

        headings = [self.headings[old] for old in kept]
        return self._replace(headings=headings, rows=list(map(cut, self.rows)), totals=list(map(cut, self.totals)))
