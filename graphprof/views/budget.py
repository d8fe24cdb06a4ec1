"""Keeping to a number of rows, by opening the tree where the cost is."""

from __future__ import annotations

import heapq

from graphprof.views.entries import REST, Entry
from graphprof.views.folding import combine

_SLIGHT = 0.01
_HEAVY = 0.25
_NEARLY_ALL = 0.9


def _skip_wrappers(tops: list[Entry]) -> None:
    """Below the stages, an entry that passes nearly all its cost to one child gives that child its place."""
    pending = [stage for top in tops for stage in top.children]
    for parent in pending:
        for index, entry in enumerate(parent.children):
            while entry.children and entry.repeats == 1:
                heir = max(entry.children, key=lambda child: child.weight)
                others = sum(child.weight for child in entry.children) - heir.weight
                if heir.weight <= _NEARLY_ALL * max(entry.weight, heir.weight + others):
                    break
                if heir.stem:
                    heir.stem, heir.label = entry.stem, f"{entry.label}.{heir.label}"
                entry = parent.children[index] = heir
        pending += parent.children


def trim(tops: list[Entry], max_rows: int, flat: bool) -> list[Entry]:
    """Show roots first, then their children, then the costliest of the rest. Siblings left over share one row."""
    _skip_wrappers(tops)
    above = Entry("", [], [])
    above.children = tops
    shown: set[Entry] = set()
    hidden: dict[Entry, int] = {}  # For each opened entry, how many of its children are not shown.
    heap: list[tuple[int, float, int, Entry, Entry]] = []
    queued = 0
    # A flat row spells its whole name and has no parent beside it, so it must matter more to be worth reading.
    worth_a_row = (2 if flat else 0.5) / max_rows

    def offer(parent: Entry, level: int) -> None:
        nonlocal queued
        crowded = parent.weight > _HEAVY and len(parent.children) > max_rows
        for child in parent.children:
            if level < 2 or crowded or child.weight >= worth_a_row:
                queued += 1
                heapq.heappush(heap, (min(level, 2), -child.weight, queued, child, parent))

    hidden[above], rows = len(tops), 1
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

    pending = [above]
    for entry in pending:
        rest = [child for child in entry.children if child not in shown]
        if entry not in hidden:
            entry.children = []
        elif flat and entry is not above and entry not in tops and sum(child.weight for child in rest) < _SLIGHT:
            entry.children = [child for child in entry.children if child in shown]
        elif len(rest) > 1:
            row = combine(rest, f"... {sum(child.repeats for child in rest):,} more")
            row.kind, row.stem = REST, f"{entry.name} " if entry.name else ""
            entry.children = [child for child in entry.children if child in shown] + [row]
        pending += entry.children
    return above.children
