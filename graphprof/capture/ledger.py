"""The books: aggregates for each call path, and a window of recent runs. Records are folded in batches."""

from __future__ import annotations

import math
import threading
from collections import deque

import numpy as np

from graphprof.capture.lanes import FAILED, PARTIAL, RECORD, RESUMED, Window
from graphprof.capture.paths import PathTable
from graphprof.capture.spans import Ints, Spans
from graphprof.core.durations import BUCKETS, GROWTH, Durations
from graphprof.core.recording import NO_PARENT, Run, Timing

_BATCH_BYTES = 8_192 * RECORD.size
_KEPT_BYTES = 100_000 * RECORD.size
_FIELDS = range(11)
CALLS, ERRORS, TOTAL, NET, CRITICAL, WAITED, STREAMS, FIRST_ITEM, SUM, MIN, MAX = _FIELDS


class Ledger:
    def __init__(self, table: PathTable, keep_runs: int) -> None:
        self._table, self._keep_runs = table, keep_runs
        self._lock = threading.Lock()
        self._queue: deque[Window] = deque()
        self._queued_bytes = 0
        self._kept: deque[Window] = deque()
        self._kept_bytes = 0
        self._sums = np.zeros((len(_FIELDS), 0), np.int64)
        self._squares = np.zeros(0)
        self._depths = self._parents = np.zeros(0, np.int64)
        # A sparse histogram: sorted keys of path and bucket. The last key is a stop that no search passes.
        self._keys = np.array([np.iinfo(np.int64).max])
        self._counts = np.zeros(1, np.int64)

    def submit(self, window: Window) -> None:
        if window.chunks:
            self._queue.append(window)
            self._queued_bytes += window.size

    def fold_if_due(self) -> None:
        # Never wait: the holder may be this very thread, interrupted by the garbage collector.
        if self._queued_bytes > _BATCH_BYTES and not self._lock.locked():
            with self._lock:
                self._fold(wait=self._queued_bytes > 16 * _BATCH_BYTES)

    def read(self) -> tuple[list[Timing], tuple[Run, ...]]:
        with self._lock:
            self._fold(wait=True)
            self._grow()
            paths, buckets = np.divmod(self._keys[:-1], BUCKETS)
            edges = np.searchsorted(paths, np.arange(len(self._squares) + 1)).tolist()
            sums, squares, counts = self._sums.T.tolist(), self._squares.tolist(), self._counts.tolist()
            kept, depths = list(self._kept), self._depths
        listed = buckets.tolist()
        timings = []
        for row, square, first, last in zip(sums, squares, edges, edges[1:], strict=False):
            own = tuple(counts[first:last])
            durations = Durations(sum(own), row[SUM], int(square), *row[MIN:], tuple(listed[first:last]), own)
            timings.append(Timing._make([*row[:SUM], durations if own else Durations()]))
        return timings, tuple(Spans([window], depths).as_run() for window in kept)

    def _grow(self) -> None:
        known = len(self._squares)
        if keys := self._table.keys[known:]:
            fresh = np.zeros((len(_FIELDS), len(keys)), np.int64)
            fresh[MIN] = np.iinfo(np.int64).max
            self._sums, self._depths, self._parents, self._squares = (
                np.hstack((self._sums[:, :known], fresh)),
                np.append(self._depths[:known], self._table.depths[known : known + len(keys)]),
                np.append(self._parents[:known], [key[0] for key in keys]),
                np.append(self._squares, np.zeros(len(keys))),
            )

    def _fold(self, wait: bool) -> None:
        simple: list[Window] = []
        general: list[Window] = []
        for window in list(self._queue):
            events = window.run.events
            if events is not None:
                last = RECORD.unpack_from(window.chunks[-1][1], -RECORD.size)[2]
                if events.capturing() or not (wait or events.has_reached(last)):
                    break
            alone = len(window.chunks) == 1 and window.chunks[0][0].host is None and events is None
            (simple if alone else general).append(window)
        self._grow()
        batches = [self._tally(windows, windows is simple) for windows in (simple, general) if windows]
        # The slow work is done. An interrupt before this line has lost nothing.
        for _ in range(len(simple) + len(general)):
            self._keep(self._queue.popleft())
        self._queued_bytes = sum(window.size for window in list(self._queue))
        for spans, amounts in batches:
            self._add(spans, amounts)

    def _tally(self, windows: list[Window], sequential: bool) -> tuple[Spans, list[tuple[int, Ints, Ints]]]:
        spans = Spans(windows, self._depths)
        path, length = spans.path, spans.end - spans.start
        amounts = [(CALLS, path, 1 - (spans.flags & RESUMED) // RESUMED), (TOTAL, path, length)]
        if (failed := path[spans.flags & FAILED > 0]).size:
            amounts.append((ERRORS, failed, np.ones_like(failed)))
        if sequential:
            # Children cannot overlap, so their union is their sum, and all of them were waited for.
            above = self._parents[path]
            taken = np.where(above == NO_PARENT, 0, -length)
            for field in (NET, CRITICAL):
                amounts += [(field, path, length), (field, above, taken)]
            amounts.append((WAITED, path, length))
        else:
            amounts += zip((NET, CRITICAL, WAITED), [path] * 3, spans.attribute(), strict=True)
        return spans, amounts

    def _add(self, spans: Spans, amounts: list[tuple[int, Ints, Ints]]) -> None:
        for field, path, amount in amounts:
            np.add.at(self._sums[field], path, amount)
        whole = spans.flags & PARTIAL == 0
        path, duration = np.hstack(((spans.path[whole], spans.duration[whole]), self._end_streams(spans)))
        np.add.at(self._sums[SUM], path, duration)
        np.minimum.at(self._sums[MIN], path, duration)
        np.maximum.at(self._sums[MAX], path, duration)
        real = duration.astype(float)
        np.add.at(self._squares, path, real * real)
        bucket = (np.log(np.maximum(real, 1)) / math.log(GROWTH)).astype(np.int64) + (duration > 0)
        keys, counts = np.unique(path * BUCKETS + bucket, return_counts=True)
        at = np.searchsorted(self._keys, keys)
        known = self._keys[at] == keys
        self._counts[at[known]] += counts[known]
        if not known.all():
            at, keys, counts = at[~known], keys[~known], counts[~known]
            self._keys, self._counts = np.insert(self._keys, at, keys), np.insert(self._counts, at, counts)

    def _end_streams(self, spans: Spans) -> Ints:
        """Add each part to its stream. Gives the path and the duration of those now complete."""
        ended = []
        parts = [(index, *part) for index, window in enumerate(spans.windows) for part in window.parts]
        starts, durations = (spans.chunk_starts(), spans.duration.tolist()) if parts else ({}, [])
        for index, stream, lane, record, first_item in parts:
            stream.ns += durations[starts[index, lane] + record] if (index, lane) in starts else 0
            stream.folded += 1
            if first_item:
                self._sums[STREAMS, stream.path] += 1
                self._sums[FIRST_ITEM, stream.path] += stream.ns
            if stream.ended and stream.folded == stream.parts:
                ended.append((stream.path, stream.ns))
        return np.array(ended, np.int64).reshape(-1, 2).T

    def _keep(self, window: Window) -> None:
        if window.whole:
            self._kept.append(window)
            self._kept_bytes += window.size
            while len(self._kept) > self._keep_runs or (
                self._kept_bytes > _KEPT_BYTES and len(self._kept) > 1
            ):
                self._kept_bytes -= self._kept.popleft().size
