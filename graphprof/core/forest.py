"""Sums and nesting in trees that are stored as a list of parents, as call paths are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from graphprof.core.recording import NO_PARENT


class Forest:
    """Its members are the positions in `parents`. `top_down` lists parents first, where their positions do not."""

    def __init__(self, parents: Sequence[int], top_down: Sequence[int] | None = None) -> None:
        self.parents = parents
        self._top_down = range(len(parents)) if top_down is None else top_down

    def sum_below(self, amounts: Iterable[int]) -> list[int]:
        """For each member, its own amount plus those of its descendants."""
        sums = list(amounts)
        for member in reversed(self._top_down):
            if (parent := self.parents[member]) != NO_PARENT:
                sums[parent] += sums[member]
        return sums

    def subtrees(self, roots: Iterable[int]) -> list[int]:
        """`roots` and their descendants, parents first."""
        inside = set(roots)
        for member in self._top_down:
            if self.parents[member] in inside:
                inside.add(member)
        return [member for member in self._top_down if member in inside]

    def outermost(self, members: Sequence[int]) -> list[int]:
        """The members that do not lie below another of them, so that their subtrees count nothing twice."""
        if len(members) < 2:
            return list(members)
        starts, sizes = self._depth_first
        outer, end = [], 0
        for member in sorted(members, key=starts.__getitem__):
            if starts[member] >= end:
                outer.append(member)
                end = starts[member] + sizes[member]
        return sorted(outer)

    @cached_property
    def _depth_first(self) -> tuple[list[int], list[int]]:
        """Where each subtree starts in depth-first order, and its size."""
        sizes = self.sum_below([1] * len(self.parents))
        starts = [0] * len(sizes)
        next_child = {NO_PARENT: 0}
        for member in self._top_down:
            starts[member] = next_child[self.parents[member]]
            next_child[self.parents[member]] += sizes[member]
            next_child[member] = starts[member] + 1
        return starts, sizes
