"""The raw log of calls in flight.

A lane is a sequence of perfectly nested calls, each logged as it ends. Work that may overlap its siblings
(a thread, a task, a section) opens a lane of its own. A run is a root call with all its lanes. It hands
them over in windows: one at its end, and more if it is very long or some task outlives it.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import count, repeat
from struct import Struct
from typing import TYPE_CHECKING, Any, NamedTuple

from graphprof.capture.paths import Place

if TYPE_CHECKING:
    from graphprof.capture.devices import EventClock

Clock = Callable[[], int]
# A running call: its place, its lane (or meter), when it began, and the call below it in the lane.
Frame = tuple[Place, Any, int, Any]
# Where a lane runs: a name, an identity, and for a pool's job the pool, its size and when the job was queued.
Track = tuple[str, int, int, int, int]

RECORD = 3  # Numbers in the log for each call: path and flags, start, end.
FAILED, PARTIAL, RESUMED, OPEN = 1, 2, 4, 8
WINDOW_SIZE = 60_000 * RECORD
LANE_SIZE = 3 * RECORD  # What a lane weighs besides its records.

serials = count(1)
# How many calls may end on the shortest path before one looks at the log's size. A step costs less than `len`.
new_room = partial(repeat, None, 5_000)


class Job(NamedTuple):
    """Work that a thread has taken on for another. Without a pool, `workers` is 0."""

    serial: int
    pool: int
    workers: int
    # By recorder: when it was handed over, the context's frame then, and the call that really did it.
    origins: dict[Any, tuple[int, Frame, Frame]]


class _ThisThread(threading.local):
    job: Job | None = None


this_thread = _ThisThread()


def current_track(recorder: Any) -> Track:
    asyncio = sys.modules.get("asyncio")
    if asyncio and (loop := asyncio._get_running_loop()) and (task := asyncio.current_task(loop)):
        return task.get_name(), id(task), 0, 0, 0
    name, job = threading.current_thread().name, this_thread.job
    if job is not None and job.workers and recorder in job.origins:
        return name, job.serial, job.pool, job.workers, job.origins[recorder][0]
    return name, threading.get_ident() if job is None else job.serial, 0, 0, 0


class Stream:
    """A call that runs in several parts, such as a generator."""

    __slots__ = ("caller", "ended", "first_item", "metered", "parts", "path", "run", "shapes", "whole", "yielded")

    def __init__(self) -> None:
        self.parts = self.path = 0
        self.ended = self.yielded = False
        # Parts may be folded in any order. Each of these holds how many are yet to be, and the time of the rest.
        self.whole, self.first_item = [0, 0], [0, 0]
        self.run: Run | None = None  # The timed run that it is the root of.
        self.shapes = ""
        self.metered: Any = None  # The metered run that it is the root of.
        self.caller: Frame | None = None


class Lane:
    """`top` is the innermost call. `anchor` is the innermost one that has told the context of itself."""

    __slots__ = ("anchor", "clock", "host", "log", "room", "run", "serial", "thread", "top", "track")
    session = None  # What a metered call has in this place.

    def __init__(self, run: Run, caller: Frame | None, track: Track) -> None:
        self.run, self.track = run, track
        self.clock = run.clock
        self.log: list[int] = []
        self.room = new_room()
        self.top: Any = None
        self.anchor: Frame | None = None
        self.thread = threading.get_ident()
        self.serial = next(serials)
        self.host = caller and (caller[1].serial, caller[0].path, caller[2])

    def is_open(self, frame: Frame) -> bool:
        running = self.top
        while running is not None and (running[2] != frame[2] or running[0].path != frame[0].path):
            running = running[3]
        return running is not None


class Window:
    """The records of some lanes, one lane after another. In each, the last record holds all the others."""

    __slots__ = ("cut", "floor", "lanes", "log", "parts", "run", "times", "whole")
    run: Run  # Set on handing over, so that a finished run is freed at once and not by the collector.

    def __init__(self, floor: int | None) -> None:
        self.floor = floor  # It covers the time from `floor` to `cut`; None is the run's own start or end.
        self.cut: int | None = None
        self.log: Any = []  # Packed on handing over, while the processor still has the numbers at hand.
        self.lanes: list[tuple[int, int, Any, Track]] = []  # Where its log ends, serial, host and track.
        # Each has its lane, its record, and whether it is no later than the first item.
        self.parts: list[tuple[Stream, int, int, bool]] = []
        self.whole = False
        self.times: dict[int, int] | None = None  # The device's time for each of the host's, once read.

    def size(self) -> int:
        return len(self.log) + LANE_SIZE * len(self.lanes)


def as_numbers(packed: bytes) -> memoryview:
    return memoryview(packed).cast("q")


class Run:
    __slots__ = ("books", "clock", "ended", "events", "last_cut", "open", "pauses", "started_ns", "window")

    def __init__(self, books: Any, clock: Clock, events: EventClock | None) -> None:
        self.books = books
        self.events = events
        self.clock: Clock = events or clock
        self.open: dict[int, Lane] = {}
        self.window = Window(None)
        self.ended = False
        self.started_ns = time.time_ns()
        self.last_cut: int | None = None
        self.pauses: tuple[tuple[int, int], ...] = ()

    def close(self, lane: Lane) -> None:
        window, size = self.window, len(self.window.log) + len(lane.log)
        # Python switches threads and raises interrupts only at calls and loops, and there is none below.
        if lane.serial in self.open:
            del self.open[lane.serial]
            if lane.log:
                if window.log:
                    window.log += lane.log
                else:
                    window.log = lane.log
                window.lanes += [(size, lane.serial, lane.host, lane.track)]
                lane.log = []

    def hand_over(self) -> None:
        """Give the books all that is logged, with the calls still running logged as open up to now."""
        window, self.window = self.window, Window(0)
        window.run, window.whole = self, self.ended and window.floor is None
        if self.open or not self.ended:
            states = [(lane, lane.top, lane.log[:]) for lane in list(self.open.values())]
            window.cut = self.window.floor = self.clock()
            for lane, frame, log in states:
                del lane.log[: len(log)]
                while frame is not None:
                    log += (frame[0].slot | OPEN | PARTIAL | RESUMED, frame[2], window.cut)
                    frame = frame[3]
                if log:
                    window.log += log
                    window.lanes.append((len(window.log), lane.serial, lane.host, lane.track))
        if window.log:
            window.log = as_numbers(Struct(f"{len(window.log)}n").pack(*window.log))
            self.books.submit(window)
