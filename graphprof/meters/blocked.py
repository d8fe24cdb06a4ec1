"""How long a thread has been blocked, as by I/O, a sleep or a lock."""

from __future__ import annotations

import os
import time

NOTICEABLE_NS = 20_000  # No thread goes to sleep and wakes up in less.


def _ready_ns() -> int:
    """How long this thread has waited for a free processor. Only Linux tells."""
    try:
        file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            return int(os.read(file, 100).split()[1])
        finally:
            os.close(file)
    except (OSError, ValueError, IndexError):
        return 0


def _clocks() -> tuple[int, int]:
    return time.perf_counter_ns(), time.thread_time_ns()


class BlockedClock:
    """For the thread that makes it. Waiting for a free processor is told apart, or it would look like I/O."""

    def __init__(self) -> None:
        self._ready_ns, self._clocks = _ready_ns(), _clocks()
        self._last_lap = self._clocks[0]

    def lap(self) -> tuple[int, float]:
        """Since the last lap: the time blocked, and the share of the time that it did not wait for a processor."""
        last_lap, self._last_lap = self._last_lap, time.perf_counter_ns()
        if self._last_lap - last_lap < NOTICEABLE_NS:  # The thread's clock costs a system call.
            return 0, 1.0
        before, self._clocks = self._clocks, _clocks()
        wall, cpu = self._clocks[0] - before[0], self._clocks[1] - before[1]
        if wall - cpu < NOTICEABLE_NS:
            return 0, 1.0
        was_ready = self._ready_ns
        self._ready_ns, self._clocks = _ready_ns(), _clocks()  # Reading a file lets other threads have the GIL.
        blocked = max(wall - cpu - (self._ready_ns - was_ready), 0)
        # It waits for a processor after each waking too, so that wait stretches blocking and work alike.
        return wall * blocked // max(blocked + cpu, 1), (blocked + cpu) / wall
