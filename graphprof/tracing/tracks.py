"""Which thread, task or pool job the running code is on."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import NamedTuple

from graphprof.tracing.span import Clock, Track


class Job(NamedTuple):
    """Work that a thread has taken on for another."""

    key: int
    pool: int  # 0 without one.
    workers: int
    queued_ns: Mapping[Clock, int]  # By each tracer's clock.


class _ThisThread(threading.local):
    job: Job | None = None


this_thread = _ThisThread()


def current_track(inherited: Track, clock: Clock) -> Track:
    """Gives `inherited` if that is it."""
    thread, asyncio = threading.get_ident(), sys.modules.get("asyncio")
    task = asyncio.current_task(loop) if asyncio and (loop := asyncio._get_running_loop()) else None
    job = None if task else this_thread.job
    key = id(task) if task else job.key if job else 0
    if inherited.key == key and inherited.thread == thread:
        return inherited
    name = task.get_name() if task else threading.current_thread().name
    if job and clock in job.queued_ns:
        return Track(name, thread, key, job.pool, job.workers, job.queued_ns[clock])
    return Track(name, thread, key)
