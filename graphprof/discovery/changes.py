"""Noticing, as a request begins, that a sub-model has been replaced or that a wrapper has been put out of place."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence

from graphprof.discovery.nodes import Found, Link
from graphprof.patching.methods import Patch
from graphprof.tracing.objects import Ref

_ALWAYS_CHECKED = 64
_SECONDS_PER_CHECK = 50e-6  # About a hundred times what one takes.


class _Checks:
    """A few are made for every request. Many are made as often as keeps them to a hundredth of the time."""

    def __init__(self) -> None:
        self.links: list[tuple[int, Ref, Link]] = []
        self.patches: list[tuple[int, Patch]] = []
        self._due = 0.0

    def add_failing(self, changed: list[int]) -> None:
        if (many := len(self.links) + len(self.patches) - _ALWAYS_CHECKED) > 0:
            if (now := time.monotonic()) < self._due:
                return
            self._due = now + many * _SECONDS_PER_CHECK
        for index, holder, link in self.links:
            if (model := holder()) is not None and not link.holds_from(model):
                changed.append(index)
        for index, patch in self.patches:
            if patch.is_displaced():
                changed.append(index)


def change_finder(nodes: Sequence[Found], patches: Iterable[tuple[int, Patch]]) -> Callable[[], list[int]]:
    """Gives a function that gives the nodes to look at again. Stages are checked apart, since they are few."""
    of_stages, of_layers = _Checks(), _Checks()
    for index, node in enumerate(nodes):
        (of_layers if node.is_module else of_stages).links += [(index, node.model, link) for link in node.links]
    for index, patch in patches:
        if patch.can_be_displaced:
            (of_layers if nodes[index].level else of_stages).patches.append((index, patch))
    groups = [checks for checks in (of_stages, of_layers) if checks.links or checks.patches]

    def find_changes() -> list[int]:
        changed: list[int] = []
        for checks in groups:
            checks.add_failing(changed)
        return changed

    return find_changes
