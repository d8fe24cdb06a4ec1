"""Whether another thread is at work at this moment, or is waiting for something other than a processor."""

from __future__ import annotations

import os
import threading
import time
import weakref
from functools import partial

_BUSY, _HARDLY = 0.8, 0.25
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

    def read(self, *, never_waits: bool) -> tuple[bool, float]:
        """Whether it is running, and a weight that is under 1 if it has hardly been so since the last reading.

        never_waits: the thread is where none has been found waiting. Asking the system costs it the GIL once more.
        """
        (wall_before, cpu_before), (wall, cpu) = self._before, (time.perf_counter_ns(), self._cpu_ns())
        self._before = wall, cpu
        busy = min((cpu - cpu_before) / max(wall - wall_before, 1), 1)
        if never_waits and busy > _BUSY:
            return True, 1.0
        try:
            is_running = self._is_runnable() or self._cpu_ns() - cpu > _NO_PROGRESS_NS
        except OSError:  # Only Linux tells.
            is_running = busy > 0.5
        return is_running, min((busy if is_running else 1 - busy) / _HARDLY, 1)

    def _is_runnable(self) -> bool:
        """Reading lets go of the GIL, so a thread that was only waiting for that is runnable too."""
        if self._file is None:
            self._file = os.open(f"/proc/self/task/{self.native_id}/stat", os.O_RDONLY)
            weakref.finalize(self, os.close, self._file)
        return os.pread(self._file, 128, 0).rpartition(b") ")[2].startswith(b"R")
