"""Keeping a tree or a list to a number of rows."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

from graphprof.core.errors import check_count
from graphprof.views.entries import NEARLY_ALL, Entry
from graphprof.views.folding import combine

MAX_ROWS = 48
Item = TypeVar("Item")
_SLIGHT = 0.01  # In a flat view, siblings that weigh less together get no row.
_HEAVY = 0.25  # An entry that weighs more is opened, however light each of its many children is.


def check_max_rows(max_rows: int | None) -> None:
    if max_rows is not None:
        check_count("max_rows", max_rows, 1)


def rest_label(rows: int) -> str:
    """Of the row that stands for those left out."""
    return f"... {rows:,} more"


def rest_entry(rest: list[Entry], parent_name: str) -> Entry:
    row = combine(rest, rest_label(sum(entry.repeats for entry in rest)))
    row.kind, row.prefix = "rest", f"{parent_name} " if parent_name else ""
    return row


def trim_list(items: Sequence[Item], room: int | None, weight: Callable[[Item], float] | None = None) -> list[Item]:
    """The first items that fit or, with `weight`, the weightiest. They keep their order."""
    if weight is None or room is None:
        return list(items[:room])
    kept = heapq.nlargest(room, range(len(items)), key=lambda at: weight(items[at]))
    return [items[at] for at in sorted(kept)]


def _skip_wrappers(tops: list[Entry]) -> None:
    """Below the stages, an entry that passes nearly all its cost to one child gives that child its place."""
    pending = [stage for top in tops for stage in top.children]
    for parent in pending:
        for index, entry in enumerate(parent.children):
            while entry.children and entry.repeats == 1:
                main = max(entry.children, key=lambda child: child.weight)
                others = sum(child.weight for child in entry.children) - main.weight
                if main.weight <= NEARLY_ALL * max(entry.weight, main.weight + others):
                    break
                if main.prefix:
                    main.prefix, main.label = entry.prefix, f"{entry.label}.{main.label}"
                entry = parent.children[index] = main
        pending += parent.children


def trim_tree(tops: list[Entry], max_rows: int, flat: bool) -> list[Entry]:
    """Show roots first, then their children, then the costliest of the rest. Siblings left over share one row."""
    _skip_wrappers(tops)
    above = Entry("", [], [], children=tops)
    shown, opened = _choose(above, max_rows, flat)
    pending = [above]
    for entry in pending:
        kept = [child for child in entry.children if child in shown]
        rest = [child for child in entry.children if child not in shown]
        is_inner = entry is not above and entry not in tops
        if entry not in opened or (flat and is_inner and sum(child.weight for child in rest) < _SLIGHT):
            entry.children = kept
        elif len(rest) > 1:  # A single one takes no more room than the row that would stand for it.
            entry.children = [*kept, rest_entry(rest, entry.name)]
        pending += entry.children
    return above.children


def _choose(above: Entry, max_rows: int, flat: bool) -> tuple[set[Entry], set[Entry]]:
    """The entries to show, and those whose children are listed."""
    shown: set[Entry] = set()
    hidden: dict[Entry, int] = {}  # For each opened entry, how many of its children are not shown.
    heap: list[tuple[int, float, int, Entry, Entry]] = []
    arrivals = count()  # Ties go to the earlier entry.
    # A flat row spells its whole name and has no parent beside it, so it must matter more to be worth reading.
    worth_a_row = (2 if flat else 0.5) / max_rows

    def offer(parent: Entry, level: int) -> None:
        crowded = parent.weight > _HEAVY and len(parent.children) > max_rows
        for child in parent.children:
            if level < 2 or crowded or child.weight >= worth_a_row:
                heapq.heappush(heap, (min(level, 2), -child.weight, next(arrivals), child, parent))

    hidden[above], rows = len(above.children), 1
    offer(above, 0)
    while heap:
        level, _, _, entry, parent = heapq.heappop(heap)
        left = hidden.get(parent, len(parent.children)) - 1
        cost = 1 + bool(left) - (parent in hidden)
        if rows + cost <= max_rows:
            rows += cost
            hidden[parent] = left
            shown.add(entry)
            offer(entry, level + 1)
    return shown, set(hidden)
