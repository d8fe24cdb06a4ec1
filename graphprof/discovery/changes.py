"""Noticing, as a request begins, that a sub-model has been replaced or that a wrapper has been put out of place."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from graphprof.discovery.catalog import Catalog
from graphprof.discovery.nodes import Link
from graphprof.patching.methods import Patch
from graphprof.patching.process import Shared
from graphprof.patching.registrations import when_modules_are_replaced
from graphprof.tracing.objects import Ref

_ALWAYS_CHECKED = 64
_SECONDS_PER_CHECK = 50e-6  # About a hundred times what one takes.


_replacements = 0  # How often any torch module has had a sub-module assigned over another.


def _count_replacement() -> None:
    global _replacements
    _replacements += 1


count_replacements = Shared(lambda: [when_modules_are_replaced(_count_replacement)]).use


class _Checks:
    """A few are made for every request.

    Many are made when torch tells of a replacement, and else as often as keeps them to a hundredth of the time.
    """

    def __init__(self, is_new_model: Callable[[object], bool]) -> None:
        self._is_new_model = is_new_model
        self.links: list[tuple[int, Ref, Link]] = []
        self.patches: list[tuple[int, Patch]] = []
        self._due, self._replacements = 0.0, _replacements

    def add_failing(self, changed: list[int]) -> None:
        if (many := len(self.links) + len(self.patches) - _ALWAYS_CHECKED) > 0:
            if (now := time.monotonic()) < self._due and self._replacements == _replacements:
                return
            self._due, self._replacements = now + many * _SECONDS_PER_CHECK, _replacements
        for index, holder, link in self.links:
            # A place that is empty for now, as in a pool of replicas, is no change.
            if link.steps:
                if (thing := link.newcomer(holder())) is not None and self._is_new_model(thing):
                    changed.append(index)
            elif link.target() is None and holder() is not None:
                changed.append(index)
        for index, patch in self.patches:
            if patch.is_displaced():
                changed.append(index)


def change_finder(catalog: Catalog, patches: Iterable[tuple[int, Patch]]) -> Callable[[], list[int]]:
    """Gives a function that gives the nodes to look at again. Stages are checked apart, since they are few."""
    nodes, of_stages, of_layers = catalog.nodes, _Checks(catalog.is_new_model), _Checks(catalog.is_new_model)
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
