"""Noticing, as a request begins, that a sub-model has been replaced or that a wrapper has been put out of place."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from graphprof.discovery.nodes import Found, Link
from graphprof.patching.methods import Patch
from graphprof.tracing.objects import Ref

_ALWAYS_CHECKED = 64
_SECONDS_PER_CHECK = 20e-6  # About a hundred times what one takes.
Check = Callable[[], bool]


def _is_broken(holder: Ref, link: Link) -> bool:
    model = holder()
    return model is not None and not link.holds_from(model)


class _Checks:
    """A few are made for every request. Many are made as often as keeps them to a hundredth of the time."""

    def __init__(self, checks: Sequence[tuple[int, Check]]) -> None:
        self._checks, self._due = checks, 0.0
        self._interval = (len(checks) - _ALWAYS_CHECKED) * _SECONDS_PER_CHECK

    def failing(self) -> list[int]:
        if self._interval > 0:
            if (now := time.monotonic()) < self._due:
                return []
            self._due = now + self._interval
        return [index for index, fails in self._checks if fails()]


def change_finder(nodes: Sequence[Found], patches: Iterable[tuple[int, Patch]]) -> Callable[[], list[int]]:
    """Gives a function that gives the nodes to look at again. Stages are checked apart, since they are few."""
    checks: Mapping[bool, list[tuple[int, Check]]] = {False: [], True: []}  # By whether they are of layers.
    for index, node in enumerate(nodes):
        checks[node.is_module].extend((index, partial(_is_broken, node.model, link)) for link in node.links)
    for index, patch in patches:
        if patch.can_be_displaced:
            checks[nodes[index].level > 0].append((index, patch.is_displaced))
    of_stages, of_layers = _Checks(checks[False]), _Checks(checks[True])
    return (lambda: of_stages.failing() + of_layers.failing()) if checks[True] else of_stages.failing
