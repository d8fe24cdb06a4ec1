"""The functions that some calls' Python time and waiting were spent in.

Those two times are measured, and the samples only divide them among functions. Where there are too few samples for
that, each stands for no more than its own time, and the rest belongs to no function.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.record import add_alike
from graphprof.core.recording import Sample

NOT_SAMPLED = "(not sampled)"
_ENOUGH_TO_DIVIDE, _ENOUGH_TO_NAME = 20, 3
_LONG_NS = 20_000_000  # A C function that keeps the GIL is found only once, however long it takes.


class HotSpot(NamedTuple):
    """A function while it ran, or while it waited. The line and the caller are those with the most of that time."""

    function: str
    file: str
    line: int
    caller: str
    samples: int
    is_chance: bool  # Too few samples found it to say that it matters.
    python_ns: int  # Summed over the timed runs, as `python_s` and `wait_s` are.
    wait_ns: int
    critical_ns: int  # The part of its time that the runs waited for.

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def describe(self) -> str:
        return f"{self.function} ({self.location})" + f", called by {self.caller}" * bool(self.caller)


def hot_spots(analysis: Analysis, paths: Sequence[int], waiting: bool, by_line: bool = False) -> list[HotSpot]:
    """Largest first. With the one for what was `NOT_SAMPLED`, they add up to the paths' Python time or waiting."""
    field = "wait_ns" if waiting else "python_ns"
    costs, explanations = [analysis.own[path] for path in paths], [analysis.explanations[path] for path in paths]
    explained, timed = (sum(getattr(part, field) for part in parts) for parts in (explanations, costs))
    critical = sum(getattr(cost, field) * cost.critical_ns // cost.ns for cost in costs if cost.ns)
    taken = (sample for explanation in explanations for sample in explanation.samples if getattr(sample, field))
    samples = sorted(add_alike(taken, "function", "file", "line", "caller"), key=lambda s: -getattr(s, field))
    if not timed:
        return []
    groups: dict[object, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample if by_line else (sample.function, sample.file), []).append(sample)
    whole = sum(getattr(sample, field) for sample in samples)

    def count(some: Sequence[Sample]) -> int:  # A line may have been found both running and waiting.
        return round(sum(s.count * getattr(s, field) / (s.python_ns + s.wait_ns) for s in some))

    if count(samples) < _ENOUGH_TO_DIVIDE:
        whole = max(whole, explained)

    def spot(first: Sample, found: int, is_chance: bool, ns: int) -> HotSpot:
        place, times = (first.function, first.file, first.line, first.caller), (0, ns) if waiting else (ns, 0)
        return HotSpot(*place, found, is_chance, *times, ns * critical // timed)

    spots = []
    for group in groups.values():
        found, ns = count(group), sum(getattr(sample, field) for sample in group)
        spots.append(spot(group[0], found, found < _ENOUGH_TO_NAME and ns < _LONG_NS, timed * ns // whole))
    if (rest := timed - sum(one.python_ns + one.wait_ns for one in spots)) > len(spots):  # More than rounding.
        spots.append(spot(Sample(NOT_SAMPLED, "", 0), 0, False, rest))
    return sorted(spots, key=lambda one: -(one.python_ns + one.wait_ns))


def hottest(analysis: Analysis, paths: Sequence[int], waiting: bool = False) -> HotSpot | None:
    """The function with the most Python time, or the most waiting, unless too few samples found it."""
    first = next((spot for spot in hot_spots(analysis, paths, waiting) if spot.function != NOT_SAMPLED), None)
    return first if first and not first.is_chance else None
