"""What the program's other threads may have done during the runs. That must not be undone with what the runs did."""

from __future__ import annotations

import contextvars
import gc
import io
import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from types import FrameType, FunctionType, ModuleType
from typing import Any

from graphprof.discovery.adapters import package_of
from graphprof.discovery.captured import captured
from graphprof.meters.elsewhere import time_run
from graphprof.oneshot.state.variables import is_programs
from graphprof.tracing.frames import other_frames
from graphprof.tracing.objects import SCALARS, state_of
from graphprof.tracing.tracer import Tracer

_MOST_REACHED = 20_000
_THREAD_INTERNALS = ("_invoke_excepthook", "_stderr")  # In a notebook these lead to every variable, as streams do.
# The objects of a notebook's kernel and of a debugger do too, but their threads leave the variables alone.
_TOOLS = ("IPython", "ipykernel", "debugpy", "pydevd", "_pydevd_bundle", "_pydev_bundle")
_DEAD_ENDS = (io.IOBase, logging.Logger, FrameType, contextvars.Context, Tracer)  # Our patches lead to the last.


class Reach:
    """The ids of the objects that some threads can get at. If there was no end to them, any object counts."""

    def __init__(self, found: Iterable[int] = (), *, is_endless: bool = False) -> None:
        self.found, self.is_endless = set(found), is_endless

    def __contains__(self, key: object) -> bool:
        return self.is_endless or key in self.found


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_standard(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in sys.stdlib_module_names


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _time_run(thread: threading.Thread) -> object:
    """Where the system does not tell, it is always new."""
    return time_run(f"self/task/{thread.native_id}") or object()


class OtherThreads:
    """Tells whether the threads that exist now have done anything since.

    One that still waits in the same call of the standard library has not, nor has one that the system has not run.
    """

    def __init__(self) -> None:
        self._before = other_frames()
        self._times = {thread: _time_run(thread) for thread in threading.enumerate() if thread.ident in self._before}
        self._reach: dict[int, Reach] = {}

    def note_reach(self) -> None:
        """Before a run. A thread keeps no trace of a job, or of a callback, once that is done."""
        self._reach = {thread: _reach_of([top]) for thread, top in self._before.items()}

    def hold(self, things: Iterable[object]) -> bool:
        """Whether one of them was seen to reach any of these."""
        ids = set(map(id, things))
        return any(not ids.isdisjoint(reach.found) for reach in self._reach.values())

    def _idle(self) -> set[int | None]:
        return {thread.ident for thread, before in self._times.items() if _time_run(thread) == before}

    def _active(self) -> list[tuple[int, FrameType]]:
        now, idle = other_frames(), self._idle()
        return [
            (thread, frame)
            for thread, before in self._before.items()
            if now.get(thread) is not before or not (thread in idle or _is_standard(before))
            for frame in (before, now.get(thread, before))
        ]

    def ran(self) -> bool:
        return bool(self._active())

    def _started(self) -> list[tuple[int, FrameType]]:
        return [(thread, top) for thread, top in other_frames().items() if thread not in self._before]

    def ran_the_program(self) -> bool:
        """Leaves out the threads that libraries keep for themselves, as a notebook's kernel does."""
        return any(_is_the_programs(*one) for one in self._active() + self._started())

    def in_use(self) -> Reach:
        """The objects that other threads may have changed. A server's is in no code of the program's.

        That is any object if the main thread has run, or if the runs left a thread: its starter must go on knowing.
        """
        active, started = self._active(), self._started()
        threads = {thread for thread, _ in active}
        if threading.main_thread().ident in threads or (not active and any(_is_the_programs(*s) for s in started)):
            return Reach(is_endless=True)
        # A pool's worker comes back to the same call after each job, and uvloop never leaves its own.
        threads |= self._before.keys() - self._idle()
        tops = [*(self._before[thread] for thread in threads), *(top for _, top in active + started)]
        reaches = [_reach_of(tops), *(self._reach[thread] for thread in threads)]
        return Reach(chain(*(one.found for one in reaches)), is_endless=any(one.is_endless for one in reaches))


def _is_the_programs(thread: int, top: FrameType) -> bool:
    return thread == threading.main_thread().ident or any(is_programs(_module(frame)) for frame in _stack(top))


def _reach_of(tops: Iterable[FrameType]) -> Reach:
    frames = {frame for top in tops for frame in _stack(top)}
    own = [frame for frame in frames if is_programs(_module(frame))]
    named = [frame.f_globals.get(name) for frame in own for name in frame.f_code.co_names]
    return _reachable([*named, *(value for frame in frames for value in list(frame.f_locals.values()))])


def _reachable(things: list[object]) -> Reach:
    reached = {id(thing): thing for thing in things}
    for thing in things:
        new = {id(part): part for part in _parts(thing) if type(part) not in SCALARS and id(part) not in reached}
        reached |= new
        things += new.values()
        if len(things) > _MOST_REACHED:
            break
    return Reach(reached, is_endless=len(things) > _MOST_REACHED)


def _parts(thing: Any) -> Iterable[object]:
    """What code that holds it can get at. A library's own variables are taken to hold nothing of the program's."""
    cls = type(thing)
    if cls in (dict, list, tuple):
        return gc.get_referents(thing)
    if cls is FunctionType:
        named = captured(thing).values() if is_programs(thing.__module__) else ()
        return [*named, thing.__closure__]
    if issubclass(cls, ModuleType | type):
        module = state_of(thing).get("__name__") if issubclass(cls, ModuleType) else thing.__module__
        return gc.get_referents(thing) if is_programs(module) else ()
    if package_of(cls) in _TOOLS or issubclass(cls, _DEAD_ENDS):
        return ()
    if issubclass(cls, threading.Thread):
        return [cls, *(value for name, value in list(vars(thing).items()) if name not in _THREAD_INTERNALS)]
    return gc.get_referents(thing)
