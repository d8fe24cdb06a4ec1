"""Whether another thread is at work at this moment, or is waiting for something other than a processor."""

from __future__ import annotations

import os
import threading
import time
import weakref
from functools import partial

_BUSY, _MOSTLY = 0.85, 0.5
_NO_PROGRESS_NS = 50_000


class ThreadState:
    """Is made on the thread itself, since asking for the clock of a thread that has ended can crash."""

    def __init__(self) -> None:
        self.native_id = threading.get_native_id()
        self._cpu_ns = time.process_time_ns  # macOS and Windows let no thread read another's clock.
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_ns = partial(time.clock_gettime_ns, time.pthread_getcpuclockid(threading.get_ident()))
        self._file: int | None = None
        self._before = time.perf_counter_ns(), self._cpu_ns()

    def is_running(self) -> bool:
        (wall_before, cpu_before), (wall, cpu) = self._before, (time.perf_counter_ns(), self._cpu_ns())
        self._before = wall, cpu
        if cpu - cpu_before > _BUSY * (wall - wall_before):
            return True
        try:
            return self._is_runnable() or self._cpu_ns() - cpu > _NO_PROGRESS_NS
        except OSError:  # Only Linux tells.
            return cpu - cpu_before > _MOSTLY * (wall - wall_before)

    def _is_runnable(self) -> bool:
        """Reading lets go of the GIL, so a thread that was only waiting for that is runnable too."""
        if self._file is None:
            self._file = os.open(f"/proc/self/task/{self.native_id}/stat", os.O_RDONLY)
            weakref.finalize(self, os.close, self._file)
        return os.pread(self._file, 128, 0).rpartition(b") ")[2].startswith(b"R")
