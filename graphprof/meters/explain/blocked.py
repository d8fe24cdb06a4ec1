"""How long a thread has been blocked, as by I/O, a sleep or a lock."""

from __future__ import annotations

import os
import time

NOTICEABLE_NS = 20_000  # No thread goes to sleep and wakes up in less.
_AT_ONCE_NS, _TRIES = 500_000, 3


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


def _clocks() -> tuple[int, int, int]:
    """Wall, processor and ready time at one moment. The thread may lose its processor between the readings."""
    for _ in range(_TRIES):
        start = time.perf_counter_ns()
        ready, cpu, wall = _ready_ns(), time.thread_time_ns(), time.perf_counter_ns()
        if wall - start < _AT_ONCE_NS:
            break
    return wall, cpu, ready


class BlockedClock:
    """For the thread that makes it. Waiting for a free processor is told apart, or it would look like I/O."""

    def __init__(self) -> None:
        self._wall, self._cpu, self._ready = _clocks()
        self._last_lap = self._wall

    def lap(self) -> tuple[int, float]:
        """Since the last lap: the time blocked, and the share of the time that it did not wait for a processor."""
        last_lap, self._last_lap = self._last_lap, time.perf_counter_ns()
        if self._last_lap - last_lap < NOTICEABLE_NS:  # The thread's clock costs a system call.
            return 0, 1.0
        now, cpu = self._last_lap, time.thread_time_ns()
        if (now - self._wall) - (cpu - self._cpu) < NOTICEABLE_NS:  # The ready time costs several.
            self._wall, self._cpu = now, cpu
            return 0, 1.0
        before, (self._wall, self._cpu, self._ready) = (self._wall, self._cpu, self._ready), _clocks()
        wall, cpu, ready = self._wall - before[0], self._cpu - before[1], self._ready - before[2]
        blocked = max(wall - cpu - ready, 0)
        # It waits for a processor after each waking too, so that wait stretches blocking and work alike.
        return wall * blocked // max(blocked + cpu, 1), min((blocked + cpu) / wall, 1.0)
