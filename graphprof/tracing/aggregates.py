"""What the folded records add up to, for each path."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from graphprof.core.durations import Durations
from graphprof.core.recording import Timing
from graphprof.tracing.fold import Folded
from graphprof.tracing.histogram import Histogram
from graphprof.tracing.records import Ints, Records, flagged, group_starts, is_among
from graphprof.tracing.span import ASYNC, CUT, FAILED, FIRST_ITEM, NEW_TRACK, RESUMED, ROOT, SUSPENDED


class Costs(NamedTuple):
    """The nanoseconds that recording takes, for each kind of span."""

    plain: int = 0
    awaited: int = 0
    step: int = 0
    job: int = 0

    def plus(self, ns: int) -> Costs:
        return Costs(*(cost + ns for cost in self))


_PLAIN, _AWAITED, _STEP, _JOB, _FREE = range(5)  # The last is a root or a piece, whose cost is in no figure.
_TIMING = ("calls", "errors", "total_ns", "net_ns", "critical_ns", "waited_ns", "streams", "first_item_ns")
_SUMS = np.dtype(
    [
        *((field, np.int64) for field in (*_TIMING, "sum_ns", "min_ns", "max_ns")),
        ("squares", np.float64),
        ("spans", np.int64, _FREE + 1),  # By kind.
    ]
)
# The steps and pieces of one call so far. `expected` is how many steps it has, once the last has been seen.
_PART_FIELDS = ("id", "run", "order", "path", "ns", "steps", "expected", "first_item")
_PARTS = np.dtype([(field, np.int64) for field in _PART_FIELDS])


def _kind(flags: int) -> int:
    if flags & (ROOT | CUT):
        return _FREE
    return (
        _STEP if flags & (SUSPENDED | RESUMED) else _AWAITED if flags & ASYNC else _JOB if flags & NEW_TRACK else _PLAIN
    )


_KINDS = np.array([_kind(flags) for flags in range(2 * CUT)])


class Aggregates(NamedTuple):
    sums: Records = np.zeros(0, _SUMS)
    histogram: Histogram = Histogram()
    unfinished: Records = np.zeros(0, _PARTS)

    def plus(self, folded: Folded) -> Aggregates:
        records = folded.records
        if not len(records):
            return self
        path = records["path"].copy()
        sums = np.zeros(max(len(self.sums), path.max() + 1), _SUMS)
        sums["min_ns"] = np.iinfo(np.int64).max
        sums[: len(self.sums)] = self.sums
        for field in ("total_ns", "net_ns", "critical_ns", "waited_ns"):
            np.add.at(sums[field], path, getattr(folded, field))
        spans = sums["spans"]
        kinds = _KINDS[records["flags"] & (len(_KINDS) - 1)]
        spans += np.bincount(path * spans.shape[1] + kinds, minlength=spans.size).reshape(spans.shape)
        sums["calls"] += np.bincount(path[(records["step"] == 0) & ~flagged(records, CUT)], minlength=len(sums))
        sums["errors"] += np.bincount(path[flagged(records, FAILED)], minlength=len(sums))

        duration, unfinished = folded.total_ns, self.unfinished
        if (is_part := flagged(records, SUSPENDED | RESUMED | CUT)).any():
            ended, unfinished = _join(unfinished, records.compress(is_part), duration[is_part], sums)
            path, duration = np.append(path[~is_part], ended["path"]), np.append(duration[~is_part], ended["ns"])
        np.add.at(sums["sum_ns"], path, duration)
        np.add.at(sums["squares"], path, np.square(duration, dtype=float))
        np.minimum.at(sums["min_ns"], path, duration)
        np.maximum.at(sums["max_ns"], path, duration)
        return Aggregates(sums, self.histogram.plus(path, duration), unfinished)

    def emptied(self, dropped_runs: Iterable[int]) -> Aggregates:
        """With nothing but the calls that will still be finished."""
        return Aggregates(unfinished=self.unfinished.compress(~is_among(self.unfinished["run"], dropped_runs)))

    def timings(self, costs: Costs) -> dict[int, Timing]:
        """For each path that has any."""
        if not len(self.sums):
            return {}
        sums, histograms, timings = self.sums, self.histogram.by_path(), {}
        counters, spreads = sums[list(_TIMING)].tolist(), sums[["sum_ns", "squares", "min_ns", "max_ns"]].tolist()
        overhead_ns = (sums["spans"] @ [*costs, 0]).tolist()
        for path in np.flatnonzero(sums["spans"].any(axis=1) | (sums["sum_ns"] > 0)).tolist():
            durations = Durations()
            if path in histograms:
                (buckets, counts), (sum_ns, squares, min_ns, max_ns) = histograms[path], spreads[path]
                durations = Durations(sum(counts), sum_ns, int(squares), min_ns, max_ns, buckets, counts)
            counted = dict(zip(_TIMING, counters[path], strict=True))
            timings[path] = Timing(**counted, overhead_ns=overhead_ns[path], durations=durations)
        return timings


def _join(unfinished: Records, records: Records, ns: Ints, sums: Records) -> tuple[Records, Records]:
    """Add up each call's steps and pieces. Gives the calls that are complete, and those that are not."""
    new = np.zeros(len(records), _PARTS)
    new["id"], new["order"], new["path"], new["ns"] = records["id"], records["step"], records["path"], ns
    new["run"], new["steps"], new["first_item"] = records["run"], ~flagged(records, CUT), flagged(records, FIRST_ITEM)
    new["expected"] = (records["step"] + 1) * ~flagged(records, SUSPENDED | CUT)
    parts = np.frombuffer(unfinished.tobytes() + new.tobytes(), _PARTS)
    parts = parts.take(np.lexsort((parts["order"], parts["id"])))
    starts = group_starts(parts["id"])

    calls = parts.take(starts)
    elapsed, firsts = np.cumsum(parts["ns"]), np.flatnonzero(parts["first_item"])
    of_call = starts[np.searchsorted(starts, firsts, "right") - 1]
    np.add.at(sums["streams"], parts["path"][of_call], 1)
    np.add.at(sums["first_item_ns"], parts["path"][of_call], elapsed[firsts] - (elapsed - parts["ns"])[of_call])

    calls["order"], calls["first_item"] = -1, 0
    calls["ns"], calls["steps"] = np.add.reduceat(parts["ns"], starts), np.add.reduceat(parts["steps"], starts)
    calls["expected"] = np.maximum.reduceat(parts["expected"], starts)
    complete = (calls["expected"] > 0) & (calls["steps"] >= calls["expected"])
    return calls.compress(complete), calls.compress(~complete)
