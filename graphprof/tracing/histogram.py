"""The durations of every path, counted in the buckets of `core.durations`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from graphprof.core.durations import BUCKETS, GROWTH
from graphprof.tracing.records import Ints, group_starts

_SHARDS = 16
_SHARD_KEYS = 1 << 48
_FIRST_KEYS = np.arange(_SHARDS + 1) * _SHARD_KEYS


class Counts(NamedTuple):
    """Sorted keys of shard, path and bucket, and how many calls each has."""

    keys: Ints
    counts: Ints


def _merged(parts: Iterable[Counts]) -> Counts:
    keys, counts = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(keys, kind="stable")
    starts = group_starts(keys[order])
    return Counts(keys[order[starts]], np.add.reduceat(counts[order], starts))


_EMPTY = Counts(np.zeros(0, np.int64), np.zeros(0, np.int64))


class _Addition(NamedTuple):
    added: Counts
    bounds: list[int]  # Where each shard's keys begin.

    def of_shard(self, shard: int) -> Counts:
        start, end = self.bounds[shard], self.bounds[shard + 1]
        return Counts(self.added.keys[start:end], self.added.counts[start:end])


class Histogram(NamedTuple):
    """A large model's histogram takes too long to rewrite, so each addition rewrites one shard of it, in turn."""

    shards: tuple[Counts, ...] = (_EMPTY,) * _SHARDS
    recent: tuple[_Addition, ...] = ()  # Newest first. Some shards do not hold them yet.
    turn: int = 0

    def plus(self, paths: Ints, durations_ns: Ints) -> Histogram:
        buckets = (np.log(np.maximum(durations_ns, 1)) / math.log(GROWTH)).astype(np.int64) + (durations_ns > 0)
        keys = np.sort((paths & _SHARDS - 1) * _SHARD_KEYS + paths * BUCKETS + buckets)
        starts = group_starts(keys)
        added = Counts(keys[starts], np.concatenate((starts[1:], [len(keys)]))[: len(starts)] - starts)
        recent = (_Addition(added, added.keys.searchsorted(_FIRST_KEYS).tolist()), *self.recent)
        shards = list(self.shards)
        shards[self.turn] = _merged([shards[self.turn], *(addition.of_shard(self.turn) for addition in recent)])
        return Histogram(tuple(shards), recent[: _SHARDS - 1], (self.turn + 1) % _SHARDS)

    def by_path(self) -> dict[int, tuple[tuple[int, ...], tuple[int, ...]]]:
        """Each path's buckets and their counts."""
        missing = [
            addition.of_shard(shard)
            for shard in range(_SHARDS)
            for addition in self.recent[: (self.turn - 1 - shard) % _SHARDS]
        ]
        keys, counts = _merged([*self.shards, *missing])
        paths, buckets = np.divmod(keys % _SHARD_KEYS, BUCKETS)
        starts, all_buckets, all_counts = group_starts(paths).tolist(), buckets.tolist(), counts.tolist()
        return {
            path: (tuple(all_buckets[start:end]), tuple(all_counts[start:end]))
            for path, start, end in zip(paths[starts].tolist(), starts, [*starts[1:], len(paths)], strict=False)
        }
