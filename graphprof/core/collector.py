"""Keeping the cycle collector out of bulk work."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Params = ParamSpec("Params")
Result = TypeVar("Result")
_PATIENT = 200_000  # New objects between collections, instead of Python's 700.


def seldom_collected(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """For code that makes many small objects and little garbage, and that times nothing.

    Each 70,000 objects would otherwise set off a full collection, which takes 0.2 s once torch is loaded.
    """

    @functools.wraps(function)
    def patient(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        usual = gc.get_threshold()
        if not 0 < usual[0] < _PATIENT:
            return function(*args, **kwargs)
        try:
            gc.set_threshold(_PATIENT)
            return function(*args, **kwargs)
        finally:
            gc.set_threshold(*usual)

    return patient
