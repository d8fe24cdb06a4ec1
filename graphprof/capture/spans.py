"""Windows of raw records as arrays: who called whom, and who waited for whom."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from graphprof.capture.lanes import FAILED, OPEN, RECORD, Window
from graphprof.capture.paths import FLAG_BITS
from graphprof.core.recording import NO_PARENT, Run

Ints = NDArray[np.int64]


class Spans:
    """`start` and `end` are clipped to the window. `duration` is the whole call's, less housekeeping."""

    def __init__(self, windows: Sequence[Window], depths: Ints) -> None:
        self.windows, self.depths = windows, depths
        data = b"".join([data for window in windows for _, data in window.chunks])
        slot, self.start, self.end = np.frombuffer(data, np.int64).reshape(-1, 3).T.copy()
        self.path, self.flags = slot >> FLAG_BITS, slot & (1 << FLAG_BITS) - 1
        self.duration = self.end - self.start
        self._host_start = self.start
        if any(window.floor is not None or window.cut is not None or window.run.events for window in windows):
            self._host_start = self.start.copy()
            position = 0
            for window in windows:
                size = sum(len(data) for _, data in window.chunks) // RECORD.size
                self._place(window, slice(position, position + size))
                position += size
        np.maximum(self.end, self.start, out=self.end)
        np.maximum(self.duration, 0, out=self.duration)

    def _place(self, window: Window, rows: slice) -> None:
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
                run.pauses.append((run.last_cut, floor))
            for row in np.flatnonzero((start < floor) & (self.flags[rows] & OPEN == 0)).tolist():
                for paused, resumed in reversed(run.pauses):
                    if resumed <= start[row]:
                        break
                    self.duration[rows.start + row] -= max(
                        min(resumed, end[row]) - max(paused, start[row]), 0
                    )
            np.maximum(start, floor, out=start)
        if window.floor is not None or run.last_cut is None:
            run.last_cut = cut

    def chunk_starts(self) -> dict[tuple[int, int], int]:
        """The first row of each lane, by the window's position and the lane's serial."""
        starts, position = {}, 0
        for index, window in enumerate(self.windows):
            for lane, data in window.chunks:
                starts[index, lane.serial] = position
                position += len(data) // RECORD.size
        return starts

    def link(self) -> tuple[Ints, NDArray[np.bool_]]:
        """Each span's parent, if that is in its window, and whether the span is a root call."""
        count = len(self.path)
        # Records are logged as calls end, so within a lane the parent is the next record one level up.
        keys = self.depths[self.path] * count + np.arange(count)
        ordered = np.sort(keys)
        parent = ordered[np.minimum(np.searchsorted(ordered, keys - count), count - 1)] % count

        lanes = [(index, lane) for index, window in enumerate(self.windows) for lane, _ in window.chunks]
        sizes = np.array([len(data) for window in self.windows for _, data in window.chunks]) // RECORD.size
        tops = np.cumsum(sizes) - 1
        hosts = np.flatnonzero(np.isin(self.path, [lane.host[1] for _, lane in lanes if lane.host]))
        columns = (np.searchsorted(tops, hosts), self.path[hosts], self._host_start[hosts], hosts)
        rows = {
            (lanes[chunk][0], (lanes[chunk][1].serial, path, start)): row
            for chunk, path, start, row in zip(*(column.tolist() for column in columns), strict=True)
        }
        parent[tops] = [rows.get((index, lane.host), NO_PARENT) for index, lane in lanes]  # type: ignore[arg-type]
        is_root = np.zeros(count, bool)
        is_root[tops] = [lane.host is None for _, lane in lanes]
        return parent, is_root

    def attribute(self) -> tuple[Ints, Ints, Ints]:
        """Each span's net time, its own time on the critical path, and the time that its caller waited."""
        parent, is_root = self.link()
        length = self.end - self.start
        rows = np.flatnonzero(parent != NO_PARENT)
        rows = rows[np.lexsort((self.start[rows], parent[rows]))]
        above = parent[rows]
        start = np.clip(self.start[rows], self.start[above], self.end[above])
        end = np.clip(self.end[rows], self.start[above], self.end[above])

        # Lay the parents end to end on one axis, where a running maximum gives every union at once.
        shift = (np.cumsum(length) - length - self.start)[above]
        reached = np.concatenate(([0], np.maximum.accumulate(end + shift)))[:-1] - shift
        net = length.copy()
        np.subtract.at(net, above, np.maximum(end - np.maximum(start, reached), 0))

        chosen = is_root.copy()
        outlived = (self.flags[rows] & OPEN > 0) & (self.flags[above] & OPEN == 0)
        chosen[rows] = (end - start == length[rows]) & ~outlived
        crowded = rows[np.isin(above, above[start < reached]) & chosen[rows]]
        chosen[crowded] = False
        chosen[self._waited_for(crowded, parent)] = True
        own = length.copy()
        np.subtract.at(own, above, length[rows] * chosen[rows])
        return net, own * (_sum_upward(~chosen, parent) == 0), length * chosen

    def _waited_for(self, rows: Ints, parent: Ints) -> list[int]:
        """Walk back through siblings: the last to end, then the last to end before that one began."""
        rows = rows[np.lexsort((-self.start[rows], self.end[rows], parent[rows]))]
        keys = list(zip(parent[rows].tolist(), self.end[rows].tolist(), strict=True))
        starts = self.start[rows].tolist()
        picked, position = [], len(keys) - 1
        while position >= 0:
            picked.append(position)
            position = bisect_right(keys, (keys[position][0], starts[position]), hi=position) - 1
        return rows[picked].tolist()

    def as_run(self) -> Run:
        """The one window here as a timeline."""
        [window] = self.windows
        parent, is_root = self.link()
        tracks = {
            track: index for index, track in enumerate(dict.fromkeys(lane.track for lane, _ in window.chunks))
        }
        track = np.repeat(
            [tracks[lane.track] for lane, _ in window.chunks],
            [len(data) // RECORD.size for _, data in window.chunks],
        )
        depth = _sum_upward(~is_root, parent)
        order = np.lexsort((self.start, depth))
        position = np.append(np.argsort(order), NO_PARENT)
        origin = self.start[order[0]]
        times = self.start - origin, self.end - origin, self.attribute()[0]
        columns = (self.path, position[parent], *times, track, self.flags & FAILED > 0)
        labels = tuple(label for label, _ in tracks)
        return Run(window.run.started_ns, os.getpid(), labels, *(tuple(c[order].tolist()) for c in columns))


def _sum_upward(values: NDArray[np.bool_], parent: Ints) -> Ints:
    """Each span's value plus all its ancestors', by doubling the step."""
    sums, above = values.astype(np.int64), parent.copy()
    while (rows := np.flatnonzero(above != NO_PARENT)).size:
        sums[rows] += sums[above[rows]]
        above[rows] = above[above[rows]]
    return sums
