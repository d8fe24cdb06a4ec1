"""Which figures the gaps leave inexact, and in which direction."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal

from graphprof.core.graph import reachable
from graphprof.core.recording import Figures, Gap
from graphprof.core.sums import Sums

Mark = Literal["", "lower", "upper", "estimate"]  # The figure is exact, a lower or an upper bound, or an estimate.
_INVERSE: dict[Mark, Mark] = {"": "", "lower": "upper", "upper": "lower", "estimate": "estimate"}
_ALL = -1  # In place of a node, for a gap that names none.


def mark_of_sum(marks: Iterable[Mark]) -> Mark:
    distinct = {mark for mark in marks if mark}
    return "estimate" if len(distinct) > 1 else next(iter(distinct), "")


def mark_of_ratio(above: Mark, below: Mark) -> Mark:
    return mark_of_sum([above, _INVERSE[below]])


class Marks:
    """A gap marks its node and all that call or declare it. One that names no node marks every figure."""

    def __init__(self, sums: Sums, gaps: Sequence[Gap]) -> None:
        self._sums: Sums = weakref.proxy(sums)  # It holds the marks.
        self._own: dict[Figures, dict[Mark, set[int]]] = {}
        self._above: dict[Figures, dict[Mark, set[int]]] = {}
        self._reached: dict[frozenset[int], set[int]] = {}  # Most gaps mark several figures alike.
        self._mixtures: set[int] = set()
        for gap in gaps:
            node = sums.by_name.get(gap.node, _ALL)
            if gap.kind == "mixture":
                self._mixtures.add(node)
            for figures in gap.lower_bounds:
                self._own.setdefault(figures, {}).setdefault("lower", set()).add(node)
            for figures in gap.estimates:
                self._own.setdefault(figures, {}).setdefault("estimate", set()).add(node)

    @cached_property
    def above_mixtures(self) -> set[int]:
        """The nodes with experts of which a token's share is unknown."""
        return self._with_callers(self._mixtures) if self._mixtures else set()

    def _with_callers(self, nodes: set[int]) -> set[int]:
        if _ALL in nodes:
            return set(range(len(self._sums.recording.nodes)))
        if (key := frozenset(nodes)) not in self._reached:
            self._reached[key] = reachable(nodes, ((child, parent) for parent, child in self._sums.edges))
        return self._reached[key]

    def __bool__(self) -> bool:
        return bool(self._own)

    def of_whole(self, figures: Figures) -> Mark:
        return mark_of_sum(self._own.get(figures, ()))

    def of_nodes(self, figures: Figures, nodes: Sequence[int]) -> Mark:
        """For figures that include what is below the nodes."""
        if figures not in self._above:
            self._above[figures] = {mark: self._with_callers(own) for mark, own in self._own.get(figures, {}).items()}
        return _among(self._above[figures], nodes)

    def of_own(self, figures: Figures, nodes: Sequence[int]) -> Mark:
        return _among(self._own.get(figures, {}), nodes)


def _among(marked: dict[Mark, set[int]], nodes: Sequence[int]) -> Mark:
    found = [mark for mark, members in marked.items() if not members.isdisjoint(nodes) or (nodes and _ALL in members)]
    return mark_of_sum(found) if found else ""
