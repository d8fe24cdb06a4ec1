"""The nodes of two recordings as one tree of changes, and the few of them that a reviewer needs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain
from statistics import median_low
from typing import NamedTuple

from msgspec import Struct, field

from graphprof.core.analysis import Analysis, Share
from graphprof.core.matching import match
from graphprof.core.metrics import METRICS, Metric
from graphprof.views import entries
from graphprof.views.breakdown import own_share
from graphprof.views.changes import Change, change, per_run, time_of_a_run
from graphprof.views.folding import FEW_STAGES

_NUMBER = re.compile(r"([0-9]{1,18})")
_SLIGHT_STAGE, _SLIGHT_LAYER = 0.005, 0.02  # Changes in time, as parts of a run.
_NEGLIGIBLE = 0.001  # What takes less of a run, before and after, cannot have changed by that much.
_MINOR = 0.1  # A layer's change, as a part of the largest.
_ALIKE = 0.3
_OUTLIER_FACTOR, _LISTED = 4, 4


class Pair(Struct, eq=False, gc=False):
    """A node before and after. One side is None if it was added or removed."""

    name: str
    type: str
    is_stage: bool
    nodes: list[int | None]
    children: list[Pair] = field(default_factory=list)
    most_s: float = 0.0  # No row for it, or for anything in it, has more time in a run.


class Difference(NamedTuple):
    """Of one pair, or of several that repeat."""

    name: str
    pairs: Sequence[Pair]
    shares: Sequence[Share | None]
    change: Change
    calls: Sequence[float | None]  # In a run.
    status: str | None
    impact: float  # How much of a run has changed: the time of one call counts once for each call.
    depth: int = 0

    @property
    def is_stage(self) -> bool:
        return self.pairs[0].is_stage

    @property
    def changed(self) -> bool:
        return self.status not in ("same", "noise", None)


def paired(before: Analysis, after: Analysis) -> list[Pair]:
    """A node that is on both sides has its name and place of after."""
    matches = match(before.recording, after.recording)
    top = Pair("", "", True, [])
    of_after: dict[int, Pair] = {}
    everyone = []  # Parents first.
    for side, analysis in ((1, after), (0, before)):
        pending = [(entry, top) for entry in entries.build(analysis, once=True, idle=False)]
        for entry, parent in pending:
            node = entry.nodes[0]
            pair = (
                parent if node in matches.wrapped[side] else None if side else of_after.get(matches.pairs.get(node, -1))
            )
            if pair is None:
                pair = Pair(entry.name, analysis.recording.nodes[node].type, entry.is_stage, [None, None])
                parent.children.append(pair)
                everyone.append(pair)
            if node not in matches.wrapped[side]:
                pair.nodes[side] = node
                if side:
                    of_after[node] = pair
            pending += [(child, pair) for child in entry.children]
    for pair in reversed(everyone):
        own = (_seconds_in_a_run(analysis, node) for analysis, node in zip((before, after), pair.nodes, strict=True))
        pair.most_s = max(*own, sum([child.most_s for child in pair.children]))
    return top.children


def _seconds_in_a_run(analysis: Analysis, node: int | None) -> float:
    paths = () if node is None else analysis.paths_of[node]
    return sum(map(analysis.total_ns.__getitem__, paths)) / 1e9 / (analysis.recording.runs or 1)


class Differences:
    """With no metric, what is compared is the time in a run."""

    def __init__(self, before: Analysis, after: Analysis, metric: Metric | None) -> None:
        self._sides, self._metric = (before, after), metric
        self._tops = paired(before, after)
        self._folds_stages = max(len(before.stages), len(after.stages)) > FEW_STAGES
        self.whole = self._between("", [], [before.whole, after.whole])
        is_time = metric is None or metric.unit == "s"
        self._run = max(self.whole.change.before or 0, self.whole.change.after or 0) if is_time else 0

    def _between(self, name: str, pairs: Sequence[Pair], shares: Sequence[Share | None]) -> Difference:
        (was, now), metric = shares, self._metric
        calls = [None if share is None else per_run(share, METRICS["calls"]) for share in shares]
        status: str | None
        if was is None or now is None:
            old, new = (None if share is None else per_run(share, metric or METRICS["total_s"]) for share in shares)
            found, status = Change(old, new), "removed" if was else "added"
        else:
            found = change(was, now, metric) if metric else time_of_a_run(was, now)
            status = found.verdict
        old, new = found.before or 0, found.after or 0
        if metric and metric.adds == "never" and None not in calls and calls[0] != calls[1]:
            status = "more calls" if (calls[1] or 0) > (calls[0] or 0) else "fewer calls"
        if metric and metric.unit == "s" and not metric.over_runs:
            old, new = old * (calls[0] or 0), new * (calls[1] or 0)
        return Difference(name, pairs, shares, found, calls, status, abs(new - old))

    def _of(self, pairs: Sequence[Pair]) -> Difference:
        shares = []
        for side, analysis in enumerate(self._sides):
            nodes = [node for pair in pairs if (node := pair.nodes[side]) is not None]
            share = own_share(analysis, nodes) if nodes else None
            shares.append(share if share is None or share.paths else analysis.share(nodes[0]))
        return self._between(_common_name([pair.name for pair in pairs]), pairs, shares)

    def everything(self) -> list[Difference]:
        """Each node by itself, the largest changes first."""
        pairs = list(self._tops)
        for pair in pairs:
            pairs += _comparable(pair.children)
        found = [self._of([pair]) for pair in pairs]
        return sorted(found, key=lambda one: (not one.changed, -one.impact))

    def notable(self) -> list[Difference]:
        """The roots, the stages that changed, and the layers that say where. Each comes before those in it."""
        tops = self._grouped(self._tops, 0)
        below_tops = {id(top): self._inside(top) for top in tops}
        largest = max((one.impact for one in chain(tops, *below_tops.values()) if one.changed), default=0)
        least_layer = max(_SLIGHT_LAYER * self._run, _MINOR * largest)

        chosen: list[tuple[Difference, int]] = []  # With the position of the nearest one above.
        stack = [(top, -1) for top in reversed(tops)]
        while stack:
            one, above = stack.pop()
            is_large = one.changed and one.impact >= least_layer
            if above < 0 or one.is_stage or (is_large and not _says_no_more(one, *chosen[above])):
                chosen.append((one, above))
                above = len(chosen) - 1
            if None not in one.shares:
                inside = below_tops[id(one)] if id(one) in below_tops else self._inside(one)
                stack += [(child, above) for child in reversed(inside)]
        return _needed(chosen, _SLIGHT_STAGE * self._run)

    def _inside(self, one: Difference) -> list[Difference]:
        siblings = _comparable([child for pair in one.pairs for child in pair.children])
        return self._grouped(siblings, 0 if self._metric else _NEGLIGIBLE * self._run)

    def _grouped(self, siblings: Sequence[Pair], least_s: float) -> list[Difference]:
        """Repeats go together, except one that changed far more than the others, or exact ones of another status."""
        groups: dict[object, list[Pair]] = {}
        is_exact = self._metric is not None and not self._metric.from_clock
        for pair in siblings:
            sides = pair.nodes[0] is None, pair.nodes[1] is None
            alike = _NUMBER.sub("0", pair.name), pair.type, sides, is_exact and self._of([pair]).status
            groups.setdefault(pair if pair.is_stage and not self._folds_stages else alike, []).append(pair)
        found = []
        for pairs in groups.values():
            times = [pair.most_s for pair in pairs]
            if max(times) < least_s:  # None of them can stand out.
                found += [self._of(pairs)] if sum(times) >= least_s else []
                continue
            each = [self._of([pair]) for pair in pairs]
            most, impacts = max(each, key=lambda one: one.impact), [one.impact for one in each]
            stands_out = most.changed and most.impact > max(_OUTLIER_FACTOR * median_low(impacts), sum(impacts) / 2)
            if stands_out or len(each) == 1:
                found.append(most)
                each = [one for one in each if one is not most]
            found += [self._of([one.pairs[0] for one in each])] if each else []
        return sorted(found, key=lambda one: -one.impact)


def _comparable(siblings: Sequence[Pair]) -> list[Pair]:
    """If one side has no layers here, as when it is compiled or fused, the other's were not added or removed."""
    sides = {side for pair in siblings for side in (0, 1) if pair.nodes[side] is not None}
    return [pair for pair in siblings if pair.is_stage or len(sides) == 2]


def _says_no_more(layer: Difference, above: Difference, above_that: int) -> bool:
    """Whether it only changed as the row above it did. The blocks of a lone model are always worth naming."""
    own, outer = layer.change.percent, above.change.percent
    return (
        above_that >= 0
        and above.changed
        and own is not None
        and outer is not None
        and abs(own - outer) <= _ALIKE * abs(outer)
    )


def _needed(chosen: Sequence[tuple[Difference, int]], least_stage: float) -> list[Difference]:
    """A stage stays if it or anything in it changed. A layer gives its place to those that account for its change."""
    kept, inside = set[int](), dict[int, float]()
    for at, (one, above) in reversed(list(enumerate(chosen))):
        if one.is_stage and at not in inside and above >= 0 and not (one.changed and one.impact >= least_stage):
            continue
        if above < 0 or one.is_stage or at not in inside or inside[at] <= entries.NEARLY_ALL * one.impact:
            kept.add(at)
        inside[above] = inside.get(above, 0) + one.impact
    rows, depth_below = [], {-1: 0}
    for at, (one, above) in enumerate(chosen):
        rows += [one._replace(depth=depth_below[above])] * (at in kept)
        depth_below[at] = depth_below[above] + (at in kept)
    return rows


def _common_name(names: Sequence[str]) -> str:
    """`h.0..5.mlp` or, if the numbers have holes, `h.0,2.mlp` or `h.*.mlp`."""
    if len(names) == 1:
        return names[0]
    parts: list[str] = []
    for versions in map(set, zip(*map(_NUMBER.split, names), strict=True)):
        if len(versions) == 1:
            parts += versions
            continue
        numbers = sorted(map(int, versions))
        if numbers[-1] - numbers[0] + 1 == len(numbers):
            parts.append(f"{numbers[0]}..{numbers[-1]}")
        else:
            parts.append(",".join(map(str, numbers)) if len(numbers) <= _LISTED else "*")
    return "".join(parts)
