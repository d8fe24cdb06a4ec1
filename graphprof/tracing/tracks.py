"""Which thread, task or pool job the running code is on."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping

from msgspec import Struct

from graphprof.tracing.objects import Ref, ref
from graphprof.tracing.span import Clock, Track


class Job(Struct, frozen=True):
    """Work that a thread has taken on for another."""

    key: int
    pool: int  # 0 without one.
    workers: int
    queued_ns: Mapping[Clock, int]  # By each tracer's clock.


class _ThisThread(threading.local):
    job: Job | None = None
    loop: Ref = staticmethod(lambda: None)  # The event loop that was last seen running here.

    def __init__(self) -> None:
        self.track = Track(threading.current_thread().name, threading.get_ident(), 0)


this_thread = _ThisThread()


def current_track(inherited: Track, clock: Clock) -> Track:
    """Gives `inherited` if that is it."""
    task = None
    if (asyncio := sys.modules.get("asyncio")) is not None:
        # Before Python 3.12, asking which loop is running takes a system call if one is.
        if (loop := this_thread.loop()) is not None:
            task = asyncio.current_task(loop)
        if task is None and (loop := asyncio._get_running_loop()) is not None:
            this_thread.loop, task = ref(loop), asyncio.current_task(loop)
    if task is not None:
        return inherited if inherited.key == id(task) else Track(task.get_name(), threading.get_ident(), id(task))
    track, job = this_thread.track, this_thread.job
    if job is None:
        return track
    if inherited.key == job.key:
        return inherited
    if clock in job.queued_ns:
        return Track(track.name, track.thread, job.key, job.pool, job.workers, job.queued_ns[clock])
    return Track(track.name, track.thread, job.key)
