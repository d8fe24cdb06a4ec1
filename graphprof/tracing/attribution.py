"""Whose work a device was doing, and so when each call began and ended.

An event tells when a stream had done all that was queued before it, but not who queued that. While one thread or
task of one run has the stream to itself, all of it is that run's. While others use the stream too, a call takes
only what it is seen to have launched: the work behind a result that is on the device.

A boundary's time is when the host had passed it and the work taken so far was done.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np
from msgspec import Struct

from graphprof.core.recording import Gap
from graphprof.tracing.accelerator import Stamp
from graphprof.tracing.records import HOST_ONLY, Ints, Records, flagged, is_among
from graphprof.tracing.span import FLUSH, NEW_TRACK, OPEN, RESUMED, ROOT, SUSPENDED, UNTIMED, Span

NO_RESULT, HOST_RESULT = -2, -1  # Any other result is on the device with that index.
_NOISE_NS = 20_000  # An event takes some microseconds to pass even an idle stream.
_NOT_YET = 1 << 62
_HIDDEN_NS = 10**6  # With this much work queued, the device does not wait for what the host spends on an event.

SHARED_STREAM = Gap(
    "shared_stream",
    "",
    "Concurrent calls shared a device stream, so a call's time includes its wait behind the others' work; "
    "time one request at a time, or give each thread a stream, for device time alone.",
    estimates=("time",),
)
UNCLAIMED_WORK = Gap(
    "unclaimed_device_work",
    "",
    "A run returned nothing on the device and left work there that may be another thread's, so it has host times; "
    "if the work is the run's own, synchronize before it returns.",
    estimates=("time",),
)


class Mark(Struct, gc=False):
    """One reading of the clock, at the start or the end of a span."""

    stamps: Sequence[Stamp]
    result: int
    cost_ns: int
    only_thread: bool  # No other thread can have launched anything.
    # These are set once the device has passed it.
    time_ns: int = OPEN
    launches: int = 0  # How often its lane had been seen to launch work.
    earliest_ns: int = 0  # At the start of a root: when the thread's last run ended.


_NO_MARK = Mark((), NO_RESULT, 0, False)


class _Lane(Struct, gc=False):
    """The calls of one run on one thread or task."""

    done_ns: int = 0  # When the work that it has taken is done.
    launches: int = 0
    has_device_results: bool = False


_LaneKey = tuple[int, int, int]


def _lane_key(span: Span) -> _LaneKey:
    track = span.parent.track if span.flags & FLUSH else span.track
    return span.run.id, track.thread, track.key


class Attribution:
    """Goes through the marks in the order that they were made."""

    def __init__(self) -> None:
        self._lanes: defaultdict[_LaneKey, _Lane] = defaultdict(_Lane)
        self._users: defaultdict[object, set[_LaneKey]] = defaultdict(set)  # By stream.
        self._left_ns: dict[object, int] = {}  # By stream: when the work that ended lanes left there is done.
        self._alone: tuple[_LaneKey, object] | None = None  # The last lane and stream, if no other lane used that.
        self._thread_done_ns: dict[int, int] = {}
        self._host_timed_runs: set[int] = set()
        self.reset()

    def reset(self) -> None:
        self.gaps: set[Gap] = set()
        self._timed_marks = self._exposed_cost_ns = 0

    def span_cost_ns(self) -> int:
        """By how much the events of one span have delayed a run, on average."""
        return 2 * self._exposed_cost_ns // (self._timed_marks or 1)

    def to_device_times(self, spans: Sequence[Span], records: Records, marks: Mapping[int, Mark], until_ns: int) -> int:
        """Replace the records' readings before `until_ns`. Gives the time up to which all is known.

        A span whose end the device has not reached is still open.
        """
        rows = np.flatnonzero(~flagged(records, UNTIMED) & (records["start"] != records["end"]))
        count, timed = len(rows), [spans[row] for row in rows.tolist()]
        readings = np.concatenate((records["start"][rows], records["end"][rows]))  # All the starts, then the ends.
        found = list(map(marks.get, readings.tolist()))
        order = np.argsort(readings, kind="stable")
        for at, reading in zip(order.tolist(), readings[order].tolist(), strict=True):
            if (mark := found[at]) is None or mark.time_ns != OPEN:
                continue
            if reading >= until_ns or not self._pass(reading, mark, timed[at % count], at >= count):
                until_ns = min(until_ns, reading)
                break

        latest_ns = _retime(records, rows, readings, found, self._host_timed_runs)
        unfinished = np.flatnonzero(records["end"][rows] == OPEN).tolist()
        self._forget_all_but({_lane_key(timed[at]) for at in unfinished}, records, until_ns)
        return max(until_ns, latest_ns)

    def _pass(self, reading: int, mark: Mark, span: Span, is_end: bool) -> bool:
        """Give a mark its time. False if the device has not reached it."""
        for stamp in mark.stamps:
            if stamp.event is not None:
                return False
        lane, is_outermost = self._lanes[key := _lane_key(span)], span.flags & NEW_TRACK
        if is_outermost and not is_end:
            self._begin_lane(lane, mark, span)
        time_ns = before_ns = reading if reading > lane.done_ns else lane.done_ns
        for stamp in mark.stamps:
            is_shared = self._alone != (key, stamp.stream) and self._joins_others(key, stamp.stream, before_ns)
            if stamp.done_ns > time_ns and (not is_shared or mark.result == stamp.device):
                time_ns = stamp.done_ns
            if is_shared and stamp.done_ns > before_ns + _NOISE_NS:
                self.gaps.add(SHARED_STREAM)
        if mark.result >= 0:
            lane.has_device_results = True
        if (mark.result >= 0 or time_ns > before_ns + _NOISE_NS) and (is_end or not span.flags & ROOT):
            lane.launches += 1
        lane.done_ns, mark.launches, mark.time_ns = time_ns, lane.launches, time_ns
        self._timed_marks += 1
        if time_ns < reading + _HIDDEN_NS:
            self._exposed_cost_ns += mark.cost_ns
        if is_outermost and is_end:
            self._end_lane(lane, reading, mark, span)
        return True

    def _joins_others(self, key: _LaneKey, stream: object, at_ns: int) -> bool:
        """Note that a lane uses a stream. Gives whether any other has work there, or may launch some."""
        users = self._users[stream]
        users.add(key)
        is_shared = len(users) > 1 or self._left_ns.get(stream, 0) > at_ns + _NOISE_NS
        self._alone = None if is_shared else (key, stream)
        return is_shared

    def _begin_lane(self, lane: _Lane, mark: Mark, span: Span) -> None:
        if span.flags & ROOT:
            lane.done_ns = mark.earliest_ns = self._thread_done_ns.get(span.track.thread, 0)
        else:  # Its caller is taken to wait, until that makes a call of its own.
            lane.done_ns = max(lane.done_ns, self._lanes[_lane_key(span.parent)].done_ns)
            self._leave_streams(_lane_key(span.parent))

    def _end_lane(self, lane: _Lane, reading: int, mark: Mark, span: Span) -> None:
        self._leave_streams(_lane_key(span))
        if not span.flags & ROOT:
            caller = self._lanes[_lane_key(span.parent)]
            caller.done_ns = max(caller.done_ns, lane.done_ns)
            caller.launches += lane.launches
            caller.has_device_results |= lane.has_device_results
        if not lane.launches:
            return
        if span.flags & ROOT:
            is_section = span.route.site is not None and not span.route.site.is_model
            is_own = mark.result >= 0 or mark.only_thread
            is_own |= mark.result == NO_RESULT and (is_section or lane.has_device_results)
            if not is_own and lane.done_ns > reading + _NOISE_NS:
                self._host_timed_runs.add(span.run.id)
                self.gaps.add(UNCLAIMED_WORK)
                return
            self._thread_done_ns[span.track.thread] = lane.done_ns
        for stamp in mark.stamps:
            self._left_ns[stamp.stream] = max(self._left_ns.get(stamp.stream, 0), lane.done_ns)

    def _leave_streams(self, key: _LaneKey) -> None:
        self._alone = None
        for users in self._users.values():
            users.discard(key)

    def _forget_all_but(self, lanes: set[_LaneKey], records: Records, known_ns: int) -> None:
        self._alone = None
        self._lanes = defaultdict(_Lane, {key: self._lanes[key] for key in lanes})
        self._users = defaultdict(set, {at: users & lanes for at, users in self._users.items() if users & lanes})
        self._left_ns = {stream: ns for stream, ns in self._left_ns.items() if ns > known_ns}
        self._thread_done_ns = {thread: ns for thread, ns in self._thread_done_ns.items() if ns > known_ns}
        self._host_timed_runs.intersection_update(records["run"].tolist() if self._host_timed_runs else ())


def _retime(records: Records, rows: Ints, readings: Ints, found: Sequence[Mark | None], host_runs: set[int]) -> int:
    """Give some rows the times of their marks, and a call that ran on the host alone its flag. Gives the latest."""
    count = len(rows)
    times, launches, earliest = (
        np.array(list(map(attrgetter(field), [mark or _NO_MARK for mark in found])), np.int64)
        for field in ("time_ns", "launches", "earliest_ns")
    )
    has_mark = np.array([mark is not None for mark in found], bool)
    times = np.where(has_mark, times, readings)
    (began, returned), (start, end) = np.split(readings, 2), np.split(times, 2)
    runs, flags = records["run"][rows], records["flags"][rows]
    has_both = has_mark[:count] & has_mark[count:] & (end != OPEN) & (flags & FLUSH == 0)
    is_root, launched = has_both & (flags & ROOT != 0), launches[:count] != launches[count:]

    # A run that launched nothing has host times throughout. Of a stream, another step may launch something.
    idle_runs = set(runs[is_root & (flags & (SUSPENDED | RESUMED) == 0)].tolist()) - set(runs[launched].tolist())
    in_host_run = is_among(runs, idle_runs | host_runs)
    # A call that launched nothing and left the device busy did not wait for that either.
    host_only = has_both & ~launched & (end > returned + _NOISE_NS)
    host_only = np.where(in_host_run, is_root & (start > began + _NOISE_NS), host_only)
    # Work that was queued before a request is not its own, but a request is as long as its caller waited.
    start = np.where(is_root, np.minimum(np.maximum(end - (returned - began), earliest[:count]), start), start)
    on_host = host_only | in_host_run
    records["start"][rows] = np.where(on_host, began, np.where(start == OPEN, _NOT_YET, start))
    records["end"][rows] = np.where(on_host, returned, np.where(start == OPEN, OPEN, end))
    records["flags"][rows] = flags | host_only * HOST_ONLY
    return int(times[has_mark & ~np.tile(in_host_run, 2)].max(initial=0))
