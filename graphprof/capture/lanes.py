"""The raw log of calls in flight.

A lane is a sequence of perfectly nested calls on one thread, logged as packed records when they end. Work that
may overlap (a thread, a coroutine, a section) opens a lane of its own. A run is a root call with all its lanes,
and hands them over in windows: one at its end, and more if it is very long or some task outlives it.
"""

from __future__ import annotations

import struct
import sys
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, Any

from graphprof.capture.paths import Place

if TYPE_CHECKING:
    from graphprof.capture.devices import EventClock

Clock = Callable[[], int]
# Where a context stands: its place, its lane (or meter), when the call began, and the call below it in the lane.
Frame = tuple[Place, Any, int, Any]

RECORD = struct.Struct("qqq")  # Path and flags, start, end.
FAILED, PARTIAL, RESUMED, OPEN = 1, 2, 4, 8
WINDOW_BYTES = 100_000 * RECORD.size
LANE_BYTES = 8 * RECORD.size  # What a lane weighs besides its records, when a window's size is judged.

serials = count()
job = threading.local()  # `.serial` tells apart the pieces of work that one pool thread takes on.


class Stream:
    """A call that runs in several parts, such as a generator."""

    __slots__ = (
        "caller",
        "ended",
        "folded",
        "metered",
        "ns",
        "parts",
        "path",
        "sections",
        "shapes",
        "yielded",
    )

    def __init__(self) -> None:
        self.parts = self.folded = self.ns = self.path = 0
        self.ended = self.yielded = False
        self.shapes = ""
        self.metered: Any = None  # The metered run that it is the root of.
        self.caller: Frame | None = None
        self.sections: tuple[Any, ...] = ()


class Lane:
    __slots__ = ("clock", "host", "log", "run", "serial", "thread", "top", "track")

    def __init__(self, run: Run, caller: Frame | None) -> None:
        self.run = run
        self.clock = run.clock
        self.log = bytearray()
        self.top: Frame | None = None
        self.thread = threading.get_ident()
        self.serial = next(serials)
        self.host = caller and (caller[1].serial, caller[0].path, caller[2])
        self.track = _track()

    def is_open(self, frame: Frame) -> bool:
        running = self.top
        while running is not None and (running[2] != frame[2] or running[0].path != frame[0].path):
            running = running[3]
        return running is not None


def _track() -> tuple[str, int]:
    asyncio = sys.modules.get("asyncio")
    if asyncio and (loop := asyncio._get_running_loop()) and (task := asyncio.current_task(loop)):
        return task.get_name(), id(task)
    return threading.current_thread().name, job.__dict__.get("serial", -threading.get_ident())


class Window:
    """Some of a run's lanes, from `floor` until `cut`. In each chunk the last record holds all the others."""

    __slots__ = ("chunks", "cut", "floor", "parts", "run", "size", "times", "whole")

    def __init__(self, run: Run) -> None:
        self.run = run
        self.chunks: list[tuple[Lane, bytes | bytearray]] = []
        self.parts: list[
            tuple[Stream, int, int, bool]
        ] = []  # Lane serial, record, whether the first item came.
        self.floor: int | None = None
        self.cut: int | None = None
        self.size = 0
        self.whole = False
        self.times: dict[int, int] | None = None  # Device time for each host time, once read.


class Run:
    __slots__ = ("books", "clock", "ended", "events", "last_cut", "open", "pauses", "started_ns", "window")

    def __init__(self, books: Any, clock: Clock, events: EventClock | None) -> None:
        self.books = books
        self.events = events
        self.clock: Clock = events or clock
        self.open: dict[int, Lane] = {}
        self.window = Window(self)
        self.ended = False
        self.started_ns = time.time_ns()
        self.last_cut: int | None = None
        self.pauses: list[tuple[int, int]] = []

    def take_window(self) -> Window:
        """Hand over all that is logged, with the calls still running logged as open up to now."""
        window, self.window = self.window, Window(self)
        window.whole = self.ended and window.floor is None
        if self.open or not self.ended:
            # No call stands between reading `top` and `log`, so no other thread can change one alone.
            states = [(lane, lane.top, lane.log[:]) for lane in list(self.open.values())]
            window.cut = self.window.floor = self.clock()
            for lane, frame, data in states:
                del lane.log[: len(data)]
                while frame is not None:
                    data += RECORD.pack(frame[0].slot | OPEN | PARTIAL | RESUMED, frame[2], window.cut)
                    frame = frame[3]
                if data:
                    window.chunks.append((lane, data))
                    window.size += len(data)
        else:
            self.window.floor = window.floor or 0
        return window
