"""Putting random streams back, without making another thread draw the same numbers twice."""

from __future__ import annotations

import pickle
import random
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch

from graphprof.oneshot.placement import save_device_randomness
from graphprof.oneshot.saved import Saved

_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "<frozen", sysconfig.get_path("stdlib"))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _other_frames() -> dict[int, FrameType]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # It would hold itself, and so all its callers' variables.
    return frames


def _time_run(thread: threading.Thread) -> object:
    """A value that changes whenever the thread runs. Where the system does not tell, it is always new."""
    try:
        return Path(f"/proc/self/task/{thread.native_id}/schedstat").read_bytes()
    except OSError:
        return object()


class OtherThreads:
    """Tells whether the threads that exist now have done anything since.

    One that still waits in the same call of the standard library has not, nor has one that the system has not run.
    """

    def __init__(self) -> None:
        self._before = _other_frames()
        doubtful = {at for at, frame in self._before.items() if _package(frame) not in sys.stdlib_module_names}
        self._times = {thread: _time_run(thread) for thread in threading.enumerate() if thread.ident in doubtful}

    def _active(self) -> list[tuple[int, FrameType]]:
        now = _other_frames()
        idle = {thread.ident for thread, before in self._times.items() if _time_run(thread) == before}
        return [
            (thread, frame)
            for thread, before in self._before.items()
            if now.get(thread) is not before or not (thread in idle or _package(before) in sys.stdlib_module_names)
            for frame in (before, now.get(thread, before))
        ]

    def ran(self) -> bool:
        return bool(self._active())

    def ran_the_program(self) -> bool:
        """Leaves out the threads that libraries keep for themselves, as a notebook's kernel does.

        A thread that has been started since counts too: whoever started it must go on knowing that it has.
        """
        started = [(thread, top) for thread, top in _other_frames().items() if thread not in self._before]
        for thread, top in self._active() + started:
            frame: FrameType | None = top
            while frame and any(folder in frame.f_code.co_filename for folder in _LIBRARY_FOLDERS):
                frame = frame.f_back
            if frame or thread == threading.main_thread().ident:
                return True
        return False


@contextmanager
def rewinding(others: OtherThreads) -> Iterator[None]:
    """The global streams go back, unless `others` may have drawn from them. Libraries use Python's for their ids."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    restore_devices = save_device_randomness()
    try:
        yield
    finally:
        if not others.ran():
            random.setstate(python_state)
        if not others.ran_the_program():
            np.random.set_state(numpy_state)
            torch.set_rng_state(torch_state)
            restore_devices()


def is_generator(cls: type) -> bool:
    return cls in (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class SavedGenerator(Saved):
    """A stream that a model has to itself."""

    __slots__ = ("_state",)

    def __init__(self, generator: Any) -> None:
        self.thing = generator
        self._state = self._read()

    def _read(self) -> Any:
        generator = self.thing
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()

    def has_changed(self) -> bool:
        now = self._read()
        return (
            not torch.equal(now, self._state)
            if torch.is_tensor(now)
            else pickle.dumps(now) != pickle.dumps(self._state)
        )

    def restore(self) -> None:
        generator = self.thing
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = self._state
        else:
            (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(self._state)
