"""How long a thread has been blocked, as by I/O, a sleep or a lock."""

from __future__ import annotations

import os
import time

_NOTICEABLE_NS = 20_000  # No thread goes to sleep and wakes up in less.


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


class BlockedClock:
    """For the thread that makes it. Waiting for a processor does not count, or a busy machine would look like I/O."""

    def __init__(self) -> None:
        self._ready_ns, self._off_ns = _ready_ns(), self._off()

    @staticmethod
    def _off() -> int:
        return time.perf_counter_ns() - time.thread_time_ns()

    def lap(self) -> int:
        """Since the last lap."""
        before, self._off_ns = self._off_ns, self._off()
        if self._off_ns - before < _NOTICEABLE_NS:
            return 0
        off_ns, was_ready = self._off_ns - before, self._ready_ns
        self._ready_ns, self._off_ns = _ready_ns(), self._off()  # Reading a file lets other threads have the GIL.
        return max(off_ns - (self._ready_ns - was_ready), 0)
