"""A summary of call durations that stays small, merges exactly and gives percentiles within 1%."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from graphprof.core.record import BigInt, Int, Record

# Bucket i > 0 holds GROWTH**(i - 1) <= ns < GROWTH**i, and bucket 0 holds 0 ns.
GROWTH = 1.01
BUCKETS = 1 << 13


class Durations(Record, frozen=True):
    samples: Int = 0
    sum_ns: Int = 0
    squares: BigInt = 0
    min_ns: Int = 0
    max_ns: Int = 0
    buckets: tuple[Int, ...] = ()
    counts: tuple[Int, ...] = ()

    @property
    def mean_ns(self) -> float | None:
        return self.sum_ns / self.samples if self.samples else None

    @property
    def std_ns(self) -> float | None:
        if self.samples < 2:
            return None
        if self.min_ns == self.max_ns:
            return 0.0
        spread = self.samples * self.squares - self.sum_ns**2
        return math.sqrt(max(spread, 0) / (self.samples * (self.samples - 1)))

    @property
    def iqr_ns(self) -> float | None:
        low, high = self.percentile(25), self.percentile(75)
        return None if low is None or high is None or self.samples < 2 else high - low

    def percentile(self, percent: float) -> float | None:
        """Interpolate between the two nearest samples, as numpy does."""
        if not self.samples:
            return None
        ends = list(accumulate(self.counts))
        position = (self.samples - 1) * percent / 100
        below = self._sample(math.floor(position), ends)
        return below + (self._sample(math.ceil(position), ends) - below) * (position % 1)

    def _sample(self, rank: int, ends: list[int]) -> float:
        if rank == self.samples - 1:
            return self.max_ns
        index = bisect_right(ends, rank)
        bucket = self.buckets[index]
        if not rank or not bucket:
            return self.min_ns
        # A bucket's samples are taken to be evenly spread, so that a narrow spread does not read as none.
        low, high = max(GROWTH ** (bucket - 1), self.min_ns), min(GROWTH**bucket, self.max_ns)
        return high - (high - low) * (ends[index] - rank - 0.5) / self.counts[index]


def pool(parts: Iterable[Durations]) -> Durations:
    filled = [part for part in parts if part.samples]
    if len(filled) < 2:
        return filled[0] if filled else Durations()
    samples = sum_ns = squares = 0
    histogram: dict[int, int] = {}
    for part in filled:
        samples += part.samples
        sum_ns += part.sum_ns
        squares += part.squares
        for bucket, count in zip(part.buckets, part.counts, strict=True):
            histogram[bucket] = histogram.get(bucket, 0) + count
    low, high = min([part.min_ns for part in filled]), max([part.max_ns for part in filled])
    buckets = tuple(sorted(histogram))
    return Durations(samples, sum_ns, squares, low, high, buckets, tuple([histogram[bucket] for bucket in buckets]))
