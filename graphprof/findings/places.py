"""Where a cause is: in which stage, and whether in one of its blocks or layers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphprof.findings.latency import LEAST_PCT, MOST, NEARLY_ALL, Latency
from graphprof.views import budget, entries, folding
from graphprof.views.entries import Entry


class Place(NamedTuple):
    node: str
    inside: str  # The layer or the repeats in it that have nearly all of the time, if any do.
    paths: list[int]
    stage: Entry


class Places:
    """The nodes as a tree in which each comes once, and repeats are folded as in a table."""

    def __init__(self, latency: Latency) -> None:
        self._latency = latency
        self._entries = entries.walk(folding.node_tree(latency.analysis, budget.MAX_ROWS))
        self._parents = {child: entry for entry in self._entries for child in entry.children}
        self._totals = self._shares(None)

    def _shares(self, cause: str | None) -> dict[Entry, float]:
        """Each entry's, with its layers but without the stages that it calls."""
        shares: dict[Entry, float] = {}
        for entry in reversed(self._entries):
            own = self._latency.left(entry.paths, cause and [cause])
            shares[entry] = own + sum(shares[layer] for layer in _layers(entry))
        return shares

    def of(self, cause: str) -> Iterator[Place]:
        """One for each stage in which the cause has a share worth telling."""
        shares = self._shares(cause)
        for stage in self._entries:
            if (stage.is_stage or stage not in self._parents) and shares[stage] >= LEAST_PCT:
                chain = [stage]
                for entry in chain:
                    chain += [layer for layer in _layers(entry) if shares[layer] >= NEARLY_ALL * shares[stage]]
                # What is mostly the deepest gives the better known name, but the root's is no news.
                deepest, named = chain[-1], chain[stage not in self._parents and len(chain) > 1 :]
                chosen = next(entry for entry in named if self._totals[deepest] >= MOST * self._totals[entry])
                if shares[chosen] < LEAST_PCT:
                    chosen = stage
                node, repeats = self._node(chosen), len(deepest.nodes)
                inside = deepest.name + f" (x{repeats})" * (repeats > 1)
                yield Place(node, inside * (inside != node), _paths(chosen), stage)

    def _node(self, entry: Entry) -> str:
        """Repeats go by the name of the list that holds them, or else of their caller."""
        analysis = self._latency.analysis
        while len(entry.nodes) > 1 and entry in self._parents:
            parent, holder = self._parents[entry], entry.name.replace("..", "").rpartition(".")[0]
            if len(parent.nodes) == 1 and holder in analysis.by_name:
                return holder
            entry = parent
        return analysis.recording.nodes[entry.nodes[0]].name


def _layers(entry: Entry) -> list[Entry]:
    return [child for child in entry.children if not child.is_stage]


def _paths(entry: Entry) -> list[int]:
    inside = [entry]
    for one in inside:
        inside += _layers(one)
    return [path for one in inside for path in one.paths]
