"""The books: aggregates for each call path, and a window of recent runs. Records are folded in batches."""

from __future__ import annotations

import math
import threading
from collections import deque

import numpy as np

from graphprof.capture.lanes import FAILED, PARTIAL, RECORD, RESUMED, Window, as_numbers
from graphprof.capture.paths import PathTable
from graphprof.capture.spans import Ints, Spans
from graphprof.core.durations import BUCKETS, GROWTH, Durations
from graphprof.core.recording import NO_PARENT, Run, Timing

_BATCH_SIZE = 16_384 * RECORD
_KEPT_SIZE = 60_000 * RECORD
_FIELDS = range(11)
CALLS, ERRORS, TOTAL, NET, CRITICAL, WAITED, STREAMS, FIRST_ITEM, SUM, MIN, MAX = _FIELDS


class Ledger:
    def __init__(self, table: PathTable, keep_runs: int) -> None:
        self._table, self._keep_runs = table, keep_runs
        self._lock = threading.Lock()
        self._queue: list[Window] = []
        self._queued = 0
        self._sequential: list[memoryview] = []
        self._kept: deque[tuple[Window, int]] = deque()
        self._kept_size = 0
        self._sums = np.zeros((len(_FIELDS), 0), np.int64)
        self._squares = np.zeros(0)
        self._depths = self._parents = np.zeros(0, np.int64)
        # A sparse histogram: sorted keys of path and bucket. The last key is a stop that no search passes.
        self._keys = np.array([np.iinfo(np.int64).max])
        self._counts = np.zeros(1, np.int64)

    def submit(self, window: Window) -> None:
        """The recorder's lock must be held."""
        size = window.size()
        if window.whole and len(window.lanes) == 1 and not window.parts and window.run.events is None:
            # The usual run needs nothing but its records, so its objects need not wait for the fold.
            self._sequential.append(window.log)
            self._queued += len(window.log)
        else:
            self._queue.append(window)
            self._queued += size
        if window.whole:
            kept = self._kept
            kept.append((window, size))
            self._kept_size += size
            while len(kept) > self._keep_runs or (self._kept_size > _KEPT_SIZE and len(kept) > 1):
                self._kept_size -= kept.popleft()[1]

    def fold_if_due(self) -> None:
        # Never wait: the holder may be this very thread, interrupted by the garbage collector.
        if self._queued > _BATCH_SIZE and not self._lock.locked():
            with self._lock:
                self._fold(wait=self._queued > 16 * _BATCH_SIZE)

    def read(self, timeline: bool) -> tuple[list[Timing], tuple[Run, ...]]:
        if not (self._sequential or self._queue or len(self._squares)):
            return [], ()
        with self._lock:
            kept = [window for window, _ in list(self._kept)] if timeline else []
            self._fold(wait=True)
            self._grow()
            paths, buckets = np.divmod(self._keys[:-1], BUCKETS)
            edges = np.searchsorted(paths, np.arange(len(self._squares) + 1)).tolist()
            sums, squares, counts = self._sums.T.tolist(), self._squares.tolist(), self._counts.tolist()
            depths = self._depths
        listed = buckets.tolist()
        timings = []
        for row, square, first, last in zip(sums, squares, edges, edges[1:], strict=False):
            own = tuple(counts[first:last])
            durations = Durations(sum(own), row[SUM], int(square), row[MIN], row[MAX], tuple(listed[first:last]), own)
            counted = dict(zip(Timing.__struct_fields__, row[:SUM], strict=False))
            timings.append(Timing(**counted, durations=durations if own else Durations()))
        return timings, tuple(Spans(kept, depths).as_runs() if kept else ())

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
        usual = Window(None)
        logs = self._sequential[:]
        usual.log = as_numbers(b"".join(logs))
        simple, general = [usual] if usual.log else [], list[Window]()
        taken = 0
        for window in list(self._queue):
            events = window.run.events
            if events is not None and (events.capturing() or not (wait or events.has_reached(window.log[-1]))):
                break
            alone = len(window.lanes) == 1 and window.lanes[0][2] is None and events is None
            (simple if alone else general).append(window)
            taken += 1
        self._grow()
        batches = [self._tally(windows, windows is simple) for windows in (simple, general) if windows]
        # Half the work is done, and an interrupt before this line has lost nothing.
        del self._sequential[: len(logs)], self._queue[:taken]
        self._queued = sum(map(len, self._sequential)) + sum([window.size() for window in self._queue[:]])
        for spans, amounts in batches:
            self._add(spans, amounts)

    def _tally(self, windows: list[Window], sequential: bool) -> tuple[Spans, list[tuple[int, Ints, Ints]]]:
        spans = Spans(windows, self._depths)
        path, length = spans.path, spans.end - spans.start
        amounts = [(CALLS, path, (spans.flags & RESUMED == 0).astype(np.int64))]
        if (failed := path[spans.flags & FAILED > 0]).size:
            amounts.append((ERRORS, failed, np.ones_like(failed)))
        if sequential:
            # Children cannot overlap, so their union is their sum, and all of them were waited for.
            totals = np.zeros(len(self._parents), np.int64)
            np.add.at(totals, path, length)
            path = np.flatnonzero(totals)
            length, above = totals[path], self._parents[path]
            taken = np.where(above == NO_PARENT, 0, -length)
            for field in (NET, CRITICAL):
                amounts += [(field, path, length), (field, above, taken)]
            amounts.append((WAITED, path, length))
        else:
            amounts += zip((NET, CRITICAL, WAITED), [path] * 3, spans.attribute(), strict=True)
        return spans, [*amounts, (TOTAL, path, length)]

    def _add(self, spans: Spans, amounts: list[tuple[int, Ints, Ints]]) -> None:
        for field, path, amount in amounts:
            np.add.at(self._sums[field], path, amount)
        path, duration = spans.path, spans.duration
        if not (whole := spans.flags & PARTIAL == 0).all():
            path, duration = np.hstack(((path[whole], duration[whole]), self._end_streams(spans)))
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
        for _, stream, row, early in spans.parts():
            ns = 0 if row is None else int(spans.duration[row])
            for tally in (stream.whole, stream.first_item) if early else (stream.whole,):
                tally[0] -= 1
                tally[1] += ns
            if early and stream.yielded and not stream.first_item[0]:
                self._sums[STREAMS, stream.path] += 1
                self._sums[FIRST_ITEM, stream.path] += stream.first_item[1]
            if stream.ended and not stream.whole[0]:
                ended.append((stream.path, stream.whole[1]))
        return np.array(ended, np.int64).reshape(-1, 2).T
