"""Windows of raw records as arrays: who called whom, and who waited for whom."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphprof.capture.lanes import FAILED, OPEN, PARTIAL, RECORD, Stream, Track, Window
from graphprof.capture.paths import FLAG_BITS
from graphprof.core import recording
from graphprof.core.recording import NO_PARENT, Run

Ints = NDArray[np.int64]


class Spans:
    """`start` and `end` are clipped to the window. `duration` is the whole call's, less housekeeping."""

    def __init__(self, windows: Sequence[Window], depths: Ints) -> None:
        self.windows, self.depths = windows, depths
        numbers = np.frombuffer(b"".join([window.log for window in windows]), np.int64)
        slot, self.start, self.end = numbers.reshape(-1, RECORD).T.copy()
        self.path, self.flags = slot >> FLAG_BITS, slot & (1 << FLAG_BITS) - 1
        self.duration = self.end - self.start
        self._host_start = self.start
        if any(
            window.floor is not None or window.cut is not None or (window.lanes and window.run.events)
            for window in windows
        ):
            self._host_start = self.start.copy()
            position = 0
            for window in windows:
                size = len(window.log) // RECORD
                self._place(window, slice(position, position + size))
                position += size
        np.maximum(self.end, self.start, out=self.end)
        np.maximum(self.duration, 0, out=self.duration)

    def _place(self, window: Window, rows: slice) -> None:
        if not window.lanes:  # Many whole runs together, with nothing to adjust.
            return
        start, end, run = self.start[rows], self.end[rows], window.run
        floor, cut = window.floor, window.cut
        if run.events is not None:
            if window.times is None:
                readings = {*start.tolist(), *end.tolist(), *(at for at in (floor, cut) if at is not None)}
                window.times = run.events.read(readings, {cut, *start[self.flags[rows] & OPEN > 0].tolist()})
            times = window.times
            start[:], end[:] = [times[at] for at in start.tolist()], [times[at] for at in end.tolist()]
            self.duration[rows] = end - start
            floor, cut = (None if at is None else times[at] for at in (floor, cut))
        if floor is not None:
            if run.last_cut is not None and floor > run.last_cut:
                run.pauses += ((run.last_cut, floor),)
            for row in np.flatnonzero((start < floor) & (self.flags[rows] & OPEN == 0)).tolist():
                for paused, resumed in reversed(run.pauses):
                    if resumed <= start[row]:
                        break
                    self.duration[rows.start + row] -= max(min(resumed, end[row]) - max(paused, start[row]), 0)
            np.maximum(start, floor, out=start)
        if window.floor is not None or run.last_cut is None:
            run.last_cut = cut

    @cached_property
    def _lanes(self) -> list[tuple[int, int, int, Any, Track]]:
        """Each lane's last row, its window's position, its serial, its host and its track."""
        lanes, offset = [], 0
        for index, window in enumerate(self.windows):
            lanes += [((offset + end) // RECORD - 1, index, *rest) for end, *rest in window.lanes]
            offset += len(window.log)
        return lanes  # type: ignore[return-value]

    def parts(self) -> Iterator[tuple[int, Stream, int | None, bool]]:
        """Each part of a stream: its window's position, its row if it has one, and whether it is an early part."""
        offset = 0
        for index, window in enumerate(self.windows):
            starts, begin = {}, 0
            for end, serial, _, _ in window.lanes if window.parts else ():
                starts[serial], begin = (offset + begin) // RECORD, end
            for stream, lane, record, early in window.parts:
                yield index, stream, starts[lane] + record if lane in starts else None, early
            offset += len(window.log)

    @cached_property
    def _links(self) -> tuple[Ints, NDArray[np.bool_]]:
        """Each span's parent, if that is in its window, and whether the span is a root call."""
        count = len(self.path)
        # Records are logged as calls end, so within a lane the parent is the next record one level up.
        keys = self.depths[self.path] * count + np.arange(count)
        ordered = np.sort(keys)
        parent = ordered[np.minimum(np.searchsorted(ordered, keys - count), count - 1)] % count

        last_rows, windows, serials, hosts, _ = zip(*self._lanes, strict=True)
        tops = np.array(last_rows)
        hosting = np.flatnonzero(np.isin(self.path, list({host[1] for host in hosts if host})))
        columns = (np.searchsorted(tops, hosting), self.path[hosting], self._host_start[hosting], hosting)
        rows = {
            (windows[lane], (serials[lane], path, start)): row
            for lane, path, start, row in zip(*(column.tolist() for column in columns), strict=True)
        }
        parent[tops] = [rows.get(key, NO_PARENT) for key in zip(windows, hosts, strict=True)]
        is_root = np.zeros(count, bool)
        is_root[tops] = [host is None for host in hosts]
        return parent, is_root

    def _edges(self) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        """Children, their parents, and whether the parent is one step of a generator.

        Work that a generator starts in one step, such as a producer thread, is a child of its later steps too.
        """
        parent, _ = self._links
        rows = np.flatnonzero(parent != NO_PARENT)
        above = parent[rows]
        in_stream = self.flags[above] & (PARTIAL | OPEN) == PARTIAL
        lasting = rows[in_stream & (self.end[rows] > self.end[above])].tolist()
        if not lasting:
            return rows, above, in_stream
        steps: dict[tuple[int, Stream], list[int]] = {}
        for index, stream, step, _ in self.parts():
            if step is not None:
                steps.setdefault((index, stream), []).append(step)
        later = {}
        for group in steps.values():
            group.sort(key=self.start.__getitem__)
            later.update({step: (group, at + 1) for at, step in enumerate(group)})
        extra = []
        for row in lasting:
            group, first = later.get(parent[row], ([], 0))
            last = bisect_right(group, self.end[row], lo=first, key=self.start.__getitem__)
            extra += [(row, step) for step in group[first:last] if self.path[step] == self.path[parent[row]]]
        more = np.array(extra, np.int64).reshape(-1, 2).T
        return np.append(rows, more[0]), np.append(above, more[1]), np.append(in_stream, np.ones(len(extra), bool))

    def attribute(self) -> tuple[Ints, Ints, Ints]:
        """Each span's net time, its own time on the critical path, and the time that its caller waited."""
        parent, is_root = self._links
        length = self.end - self.start
        rows, above, in_stream = self._edges()
        order = np.lexsort((self.start[rows], above))
        rows, above, in_stream = rows[order], above[order], in_stream[order]
        start = np.clip(self.start[rows], self.start[above], self.end[above])
        end = np.clip(self.end[rows], self.start[above], self.end[above])

        # Lay the parents end to end on one axis, where a running maximum gives every union at once.
        shift = (np.cumsum(length) - length - self.start)[above]
        reached = np.concatenate(([0], np.maximum.accumulate(end + shift)))[:-1] - shift
        net = length.copy()
        np.subtract.at(net, above, np.maximum(end - np.maximum(start, reached), 0))

        outlived = (end - start < length[rows]) | ((self.flags[rows] & OPEN > 0) & (self.flags[above] & OPEN == 0))
        chosen = in_stream | ~outlived
        crowded = np.flatnonzero(np.isin(above, above[start < reached]) & chosen)
        chosen[crowded] = False
        chosen[crowded[_waited_for(above[crowded], start[crowded], end[crowded])]] = True
        rows, above, waits = rows[chosen], above[chosen], (end - start)[chosen]
        own, waited = length.copy(), length * is_root
        np.subtract.at(own, above, waits)
        np.add.at(waited, rows, waits)

        # Level by level, hand each span the part of its time that the root waited for.
        levels = _sum_upward(parent != NO_PARENT, parent)[rows]
        by_level = np.argsort(levels)
        on_path, divisor = (length * is_root).astype(float), np.maximum(length, 1)
        for edges in np.split(by_level, np.flatnonzero(np.diff(levels[by_level])) + 1):
            np.add.at(on_path, rows[edges], waits[edges] * (on_path[above[edges]] / divisor[above[edges]]))
        return net, np.rint(own * (on_path / divisor)).astype(np.int64), waited

    def as_runs(self) -> list[Run]:
        """A timeline for each window."""
        parent, is_root = self._links
        sizes = [len(window.log) // RECORD for window in self.windows]
        firsts = np.cumsum([0, *sizes])
        first = np.repeat(firsts[:-1], sizes)
        order = np.lexsort((self.start, _sum_upward(~is_root, parent), first))
        position = np.append(np.argsort(order) - first, NO_PARENT)
        origin = self.start[order[first]]
        tracks: list[dict[Track, int]] = [{} for _ in sizes]
        numbers = [tracks[at].setdefault(track, len(tracks[at])) for _, at, _, _, track in self._lanes]
        track = np.repeat(numbers, np.diff([-1, *(lane[0] for lane in self._lanes)]))
        times = self.start - origin, self.end - origin, self.attribute()[0]
        columns = [c[order].tolist() for c in (self.path, position[parent], *times, track, self.flags & FAILED > 0)]
        runs = []
        for window, own, begin, end in zip(self.windows, tracks, firsts, firsts[1:], strict=False):
            pools = {0: 0}
            described = tuple(
                recording.Track(
                    name,
                    pools.setdefault(pool, len(pools)),
                    workers,
                    max(queued - int(origin[begin]), 0) if pool else 0,
                )
                for name, _, pool, workers, queued in own
            )
            spans = [tuple(column[begin:end]) for column in columns]
            runs.append(Run(window.run.started_ns, os.getpid(), described, *spans))
        return runs


def _waited_for(above: Ints, start: Ints, end: Ints) -> Ints:
    """Walk back through siblings: the last to end, then the last to end before that one began."""
    order = np.lexsort((-start, end, above))
    keys, starts = list(zip(above[order].tolist(), end[order].tolist(), strict=True)), start[order].tolist()
    picked, position = [], len(keys) - 1
    while position >= 0:
        picked.append(position)
        position = bisect_right(keys, (keys[position][0], starts[position]), hi=position) - 1
    return order[picked]


def _sum_upward(values: NDArray[np.bool_], parent: Ints) -> Ints:
    """Each span's value plus all its ancestors', by doubling the step."""
    sums, above = values.astype(np.int64), parent.copy()
    while (rows := np.flatnonzero(above != NO_PARENT)).size:
        sums[rows] += sums[above[rows]]
        above[rows] = above[above[rows]]
    return sums
