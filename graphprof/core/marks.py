"""Which figures the gaps leave inexact, and in which direction."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from graphprof.core.graph import reachable
from graphprof.core.recording import Figures, Gap
from graphprof.core.sums import Sums

Mark = Literal["", "lower", "upper", "estimate"]  # The figure is exact, a lower or an upper bound, or an estimate.
_INVERSE: dict[Mark, Mark] = {"": "", "lower": "upper", "upper": "lower", "estimate": "estimate"}


def mark_of_sum(marks: Iterable[Mark]) -> Mark:
    distinct = {mark for mark in marks if mark}
    return "estimate" if len(distinct) > 1 else next(iter(distinct), "")


def mark_of_ratio(above: Mark, below: Mark) -> Mark:
    return mark_of_sum([above, _INVERSE[below]])


class Marks:
    """A gap marks its node and all that call or declare it. One that names no node marks every figure."""

    def __init__(self, sums: Sums, gaps: Sequence[Gap]) -> None:
        self._own: dict[Figures, dict[Mark, set[int]]] = {}
        self._above: dict[Figures, dict[Mark, set[int]]] = {}
        self.above_mixtures: set[int] = set()  # Nodes with experts of which a token's share is unknown.
        if not gaps:
            return
        upward = [(child, parent) for parent, child in sums.edges]
        for gap in gaps:
            node = sums.by_name.get(gap.node)
            nodes = range(len(sums.recording.nodes)) if node is None else [node]
            if gap.kind == "mixture":
                self.above_mixtures.update(nodes)
            for figures in gap.lower_bounds:
                self._own.setdefault(figures, {}).setdefault("lower", set()).update(nodes)
            for figures in gap.estimates:
                self._own.setdefault(figures, {}).setdefault("estimate", set()).update(nodes)
        for figures, by_mark in self._own.items():
            self._above[figures] = {mark: reachable(own, upward) for mark, own in by_mark.items()}
        if self.above_mixtures:
            self.above_mixtures = reachable(self.above_mixtures, upward)

    def __bool__(self) -> bool:
        return bool(self._own)

    def of_whole(self, figures: Figures) -> Mark:
        return mark_of_sum(self._own.get(figures, ()))

    def of_nodes(self, figures: Figures, nodes: Sequence[int]) -> Mark:
        """For figures that include what is below the nodes."""
        return _among(self._above.get(figures, {}), nodes)

    def of_own(self, figures: Figures, nodes: Sequence[int]) -> Mark:
        return _among(self._own.get(figures, {}), nodes)


def _among(marked: dict[Mark, set[int]], nodes: Sequence[int]) -> Mark:
    return mark_of_sum(mark for mark, members in marked.items() if not members.isdisjoint(nodes))
