"""What the program's other threads may have done during the runs. That must not be undone with what the runs did."""

from __future__ import annotations

import gc
import io
import logging
import sys
import threading
from collections.abc import Container, Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from graphprof.discovery.captured import captured
from graphprof.meters.elsewhere import time_run
from graphprof.oneshot.variables import is_programs
from graphprof.tracing.objects import SCALARS, state_of

_MOST_REACHED = 20_000
_THREAD_INTERNALS = ("_invoke_excepthook", "_stderr")  # In a notebook these lead to every variable, as streams do.


class _Everything:
    def __contains__(self, key: object) -> bool:
        return True


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_standard(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in sys.stdlib_module_names


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _other_frames() -> dict[int, FrameType]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # It would hold itself, and so all its callers' variables.
    return frames


def _time_run(thread: threading.Thread) -> object:
    """Where the system does not tell, it is always new."""
    return time_run(f"self/task/{thread.native_id}") or object()


class OtherThreads:
    """Tells whether the threads that exist now have done anything since.

    One that still waits in the same call of the standard library has not, nor has one that the system has not run.
    """

    def __init__(self) -> None:
        self._before = _other_frames()
        doubtful = {at for at, frame in self._before.items() if not _is_standard(frame)}
        self._times = {thread: _time_run(thread) for thread in threading.enumerate() if thread.ident in doubtful}

    def _active(self) -> list[tuple[int, FrameType]]:
        now = _other_frames()
        idle = {thread.ident for thread, before in self._times.items() if _time_run(thread) == before}
        return [
            (thread, frame)
            for thread, before in self._before.items()
            if now.get(thread) is not before or not (thread in idle or _is_standard(before))
            for frame in (before, now.get(thread, before))
        ]

    def ran(self) -> bool:
        return bool(self._active())

    def _of_the_program(self) -> list[tuple[int, FrameType]]:
        """Leaves out the threads that libraries keep for themselves, as a notebook's kernel does."""
        started = [(thread, top) for thread, top in _other_frames().items() if thread not in self._before]
        return [
            (thread, top)
            for thread, top in self._active() + started
            if thread == threading.main_thread().ident or any(is_programs(_module(frame)) for frame in _stack(top))
        ]

    def ran_the_program(self) -> bool:
        return bool(self._of_the_program())

    def in_use(self) -> Container[int]:
        """The ids of the objects that the program's threads may have changed.

        That is any object if the main thread has run, or a new thread: whoever started it must go on knowing of it.
        """
        active = self._of_the_program()
        if any(thread == threading.main_thread().ident or thread not in self._before for thread, _ in active):
            return _Everything()
        frames = {frame for _, top in active for frame in _stack(top) if _module(frame) != "threading"}
        own = [frame for frame in frames if is_programs(_module(frame))]
        named = [frame.f_globals.get(name) for frame in own for name in frame.f_code.co_names]
        return _reachable([*named, *(value for frame in frames for value in list(frame.f_locals.values()))])


def _reachable(things: list[object]) -> Container[int]:
    reached = {id(thing): thing for thing in things}
    for thing in things:
        new = {id(part): part for part in _parts(thing) if type(part) not in SCALARS and id(part) not in reached}
        reached |= new
        things += new.values()
        if len(things) > _MOST_REACHED:
            return _Everything()
    return set(reached)


def _parts(thing: Any) -> Iterable[object]:
    """What code that holds it can get at. A library's own variables are taken to hold nothing of the program's."""
    cls = type(thing)
    if cls is FunctionType:
        named = captured(thing).values() if is_programs(thing.__module__) else ()
        return [*named, thing.__closure__]
    if issubclass(cls, ModuleType | type):
        module = state_of(thing).get("__name__") if issubclass(cls, ModuleType) else thing.__module__
        return gc.get_referents(thing) if is_programs(module) else ()
    if issubclass(cls, threading.Thread):
        return [cls, *(value for name, value in list(vars(thing).items()) if name not in _THREAD_INTERNALS)]
    return () if issubclass(cls, io.IOBase | logging.Logger | FrameType) else gc.get_referents(thing)
