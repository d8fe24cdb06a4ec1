"""Putting random streams back, without making another thread draw the same numbers twice."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from graphprof.oneshot.placement import save_device_randomness
from graphprof.oneshot.state.saved import Saved
from graphprof.oneshot.state.threads import OtherThreads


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
