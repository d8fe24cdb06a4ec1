"""What a view that is a plain list gives, before it is sorted and trimmed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphprof.core.analysis import Analysis, Value
from graphprof.core.marks import Mark, mark_of_sum
from graphprof.core.metrics import METRICS, marks_of
from graphprof.views.grid import METRIC_HEADINGS, Heading

METER = "use graphprof.summary(), or call the model inside profiler.metering()"
NODE = Heading("node", "Node", "text")


class Item(NamedTuple):
    name: str
    values: dict[str, Value]  # By column id. One that is missing is unknown.
    weight: float = 0  # The heaviest items stay when not all fit.
    marks: Mapping[str, Mark] = {}


class Listing(NamedTuple):
    items: list[Item]
    headings: dict[str, Heading]
    default: Sequence[str]
    totals: Sequence[Item] = ()
    sort: str = "order"
    note: str = ""
    nested: bool = False  # Items may lie below each other, as calls do.
    rest: Sequence[Item] = ()  # Those that count only in the last row.


def add_up(name: str, items: Sequence[Item], listing: Listing) -> Item:
    """The sums of the columns that add up."""
    sums: dict[str, Value] = {}
    for id, heading in listing.headings.items():
        if heading.adds == "sum" or (heading.adds == "inclusive" and not listing.nested):
            known = [value for item in items if isinstance(value := item.values.get(id), int | float)]
            sums[id] = sum(known) if known else None
    return Item(name, sums, marks={id: mark_of_sum(item.marks.get(id, "") for item in items) for id in sums})


def with_total(analysis: Analysis, listing: Listing, pct: str) -> Listing:
    """Each item is exact, but their total lacks what the report missed, and so its percentages are too high."""
    total = add_up("Total", listing.items, listing)
    if analysis.marks:
        marks = marks_of(analysis.whole, {id: total.values[id] for id in total.values if id in METRICS and id != pct})
        total = total._replace(marks=marks)
        total.values.update({id: None for id in marks if total.values[id] == 0})
        of_items = {pct: METRICS[pct].percent_mark("", analysis.whole)}
        listing = listing._replace(items=[item._replace(marks=of_items) for item in listing.items])
    return listing._replace(totals=[total])


def headings_of(*columns: str | Heading) -> dict[str, Heading]:
    headings = [METRIC_HEADINGS[column] if isinstance(column, str) else column for column in columns]
    return {heading.id: heading for heading in headings}


def need(measured: bool, view: str, remedy: str) -> None:
    if not measured:
        raise ValueError(f"the {view} view has nothing to show: {remedy}")
