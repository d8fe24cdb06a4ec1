"""How deep each of `profile`'s passes goes, and how their timings become one tree that adds up."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from graphprof.core.durations import BUCKETS, GROWTH, Durations
from graphprof.core.recording import NO_PARENT, Generations, Timing
from graphprof.discovery.nodes import Found
from graphprof.tracing.paths import PathKey
from graphprof.tracing.phases import scaled

Timings = Mapping[int, Timing]  # By path.

# A kernel evicts the interpreter from the caches, so among real layers recording costs up to this many times its
# estimate. The estimate may therefore be only a small share of a root's time, or of a stage's or a root's child's.
_COLDEST = 4
_ROOT_TOLERANCE, _STAGE_TOLERANCE = 0.001, 0.005
_MOST_SHALLOW_PASSES = 3
_STALLED = 0.9  # The median over the mean, beside another pass's, below which a pass had a stall.


class CallTree:
    def __init__(self, keys: Sequence[PathKey], nodes: Sequence[Found]) -> None:
        self._keys, self._nodes = keys, nodes
        self._depths: list[int] = []
        self._children: list[list[int]] = [[] for _ in keys]
        for path, key in enumerate(keys):
            self._depths.append(0 if key.parent == NO_PARENT else self._depths[key.parent] + 1)
            if key.parent != NO_PARENT:
                self._children[key.parent].append(path)

    def plan(self, trial: Timings) -> list[int]:
        """The depths of the passes that are needed before a full one, from a `trial` run with every wrapper on."""
        limits = [
            (self._depths[path], limit)
            for path in trial
            if (tolerance := self._tolerance(path))
            and (limit := self._depth_within(tolerance, path, trial)) is not None
        ]
        depths = [-1]
        while len(depths) <= _MOST_SHALLOW_PASSES and (left := [limit for at, limit in limits if at > depths[-1]]):
            depths.append(min(left))
        return depths[1:]

    def _tolerance(self, path: int) -> float:
        if self._depths[path] == 0:
            return _ROOT_TOLERANCE
        return _STAGE_TOLERANCE if self._depths[path] == 1 or self._nodes[self._keys[path].node].level == 0 else 0

    def _depth_within(self, tolerance: float, path: int, trial: Timings) -> int | None:
        """The deepest that a pass can go and still time `path` truly, or None if it can go all the way."""
        depth, level, allowance = self._depths[path], [path], tolerance * trial[path].total_ns
        while level := [child for above in level for child in self._children[above] if child in trial]:
            if (allowance := allowance - sum(trial[child].overhead_ns for child in level)) < 0:
                return depth
            depth += 1
        return None

    def nodes_only_below(self, depth: int, trial: Timings) -> set[int]:
        """The nodes that a pass leaves without wrappers. At depth 0 the root is one, as it is timed from outside."""
        above = {self._keys[path].node for path in trial if self._depths[path] <= depth} if depth else set()
        return {self._keys[path].node for path in trial} - above

    def take_other_branches(self, trial: Timings, passes: Sequence[Timings]) -> bool:
        """Whether the runs do not all call the same nodes. Then one pass says little about another."""
        in_trial, *in_passes = ({self._keys[path].node for path in timings} for timings in (trial, *passes))
        return in_passes[-1] != in_trial or not all(map(in_trial.issuperset, in_passes))

    def has_stalled(self, timings: Timings, main: Timings) -> bool:
        """Whether some run took far longer than the others, as none did in the `main` pass."""
        roots = [path for path in main if self._depths[path] == 0 and path in timings]
        return any(_skew(timings[path]) < _STALLED * _skew(main[path]) for path in roots)

    def combine(self, shallow: Timings, deep: Timings, depth: int) -> Timings:
        """The `shallow` timings down to `depth`. Each total there is divided as it was in the `deep` ones."""
        combined = dict(shallow)
        for top in [path for path in shallow if self._depths[path] == depth]:
            if top in deep and deep[top].total_ns and deep[top].calls:
                # A shared layer keeps its wrapper, and may have been recorded here too, under the wrong caller.
                critical_ns = sum(combined.pop(path).critical_ns for path in self._subtree(top, shallow))
                combined.update(self._divided(top, replace(shallow[top], critical_ns=critical_ns), deep))
        return combined

    def _subtree(self, top: int, timings: Timings) -> list[int]:
        """Parents come first."""
        paths = [top]
        for path in paths:
            paths += [child for child in self._children[path] if child in timings]
        return paths

    def _divided(self, top: int, true: Timing, deep: Timings) -> Timings:
        paths, measured = self._subtree(top, deep), deep[top]
        overhead_ns = sum(deep[path].overhead_ns for path in paths[1:])
        excess_ns = (_median(measured) - _median(true)) * measured.calls
        net = self._less_overhead(paths, deep, min(max(excess_ns / (overhead_ns or 1), 1), _COLDEST))
        whole_ns, all_critical_ns = net[top].total_ns or 1, sum(timing.critical_ns for timing in net.values()) or 1
        # A hiccup in one pass moves its mean but not its median, and must not move the medians below.
        skew, shared = _skew(true) / _skew(measured), true
        if skew < _STALLED:  # Nothing tells where that time went, so it stays in the top's net time.
            shared = Timing(total_ns=round(true.total_ns * skew), critical_ns=round(true.critical_ns * skew))
            skew = 1

        divided = {}
        for path in paths[1:]:
            timing, total_ns = deep[path], net[path].total_ns * shared.total_ns // whole_ns
            more_calls, more_time = true.calls / measured.calls, total_ns / (deep[path].total_ns or 1)
            calls = max(round(timing.calls * more_calls), min(timing.calls, 1))
            divided[path] = Timing(
                calls=calls,
                errors=round(timing.errors * more_calls),
                total_ns=total_ns,
                net_ns=net[path].net_ns * shared.total_ns // whole_ns,
                critical_ns=net[path].critical_ns * shared.critical_ns // all_critical_ns,
                waited_ns=timing.waited_ns * total_ns // (timing.total_ns or 1),
                streams=round(timing.streams * more_calls),
                first_item_ns=round(timing.first_item_ns * more_time),
                durations=_scaled(timing.durations, more_time * timing.calls / (calls or 1), skew),
                generations=scaled(timing.generations, more_calls, more_time),
            )
        all_net_ns = sum(timing.net_ns for timing in net.values()) * true.total_ns // whole_ns or true.total_ns
        divided[top] = replace(
            true,
            net_ns=all_net_ns - sum(timing.net_ns for timing in divided.values()),
            critical_ns=true.critical_ns - sum(timing.critical_ns for timing in divided.values()),
            generations=_own_generations(true, measured),
        )
        return divided

    def _less_overhead(self, paths: Sequence[int], timings: Timings, coldness: float) -> Timings:
        """The cost of recording a call is in its caller's net time, and so in every total that waited for that."""
        corrected: dict[int, Timing] = {}
        for path in reversed(paths):
            timing, children = timings[path], [child for child in self._children[path] if child in timings]
            net_ns = max(timing.net_ns - round(coldness * sum(timings[child].overhead_ns for child in children)), 0)
            saved_ns = timing.net_ns - net_ns
            for child in children:
                before = timings[child]
                saved_ns += (before.total_ns - corrected[child].total_ns) * before.waited_ns // (before.total_ns or 1)
            corrected[path] = Timing(
                total_ns=max(timing.total_ns - saved_ns, net_ns),
                net_ns=net_ns,
                critical_ns=timing.critical_ns * net_ns // (timing.net_ns or 1),
            )
        return corrected


def _own_generations(true: Timing, deep: Timing) -> Generations:
    """A model that has no wrapper in a pass gives its generations to its caller, and its usage to nobody."""
    own, seen = true.generations, deep.generations
    if own.counted * deep.calls == seen.counted * true.calls and bool(own.followed) == bool(seen.followed):
        return own
    return scaled(seen, true.calls / deep.calls, true.total_ns / deep.total_ns)


def _median(timing: Timing) -> float:
    return timing.durations.percentile(50) or 0


def _skew(timing: Timing) -> float:
    """The median over the mean."""
    return _median(timing) / (timing.durations.mean_ns or 1) or 1


def _scaled(durations: Durations, factor: float, skew: float) -> Durations:
    """The mean changes by `factor`, and the percentiles by `skew` times as much."""
    if not durations.samples:
        return durations
    stretch = max(factor * skew, 1e-9)
    shift, sum_ns = round(math.log(stretch, GROWTH)), round(durations.sum_ns * factor)
    spread = max(durations.squares - durations.sum_ns**2 // durations.samples, 0) * stretch**2
    counts: dict[int, int] = {}
    for bucket, count in zip(durations.buckets, durations.counts, strict=True):
        moved = bucket and min(max(bucket + shift, 0), BUCKETS - 1)
        counts[moved] = counts.get(moved, 0) + count
    return Durations(
        samples=durations.samples,
        sum_ns=sum_ns,
        squares=round(spread) + sum_ns**2 // durations.samples,
        min_ns=min(round(durations.min_ns * GROWTH**shift), sum_ns // durations.samples),
        max_ns=max(round(durations.max_ns * GROWTH**shift), -(-sum_ns // durations.samples)),
        buckets=tuple(counts),
        counts=tuple(counts.values()),
    )
