"""Keeping the cycle collector out of bulk work."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Params = ParamSpec("Params")
Result = TypeVar("Result")


def uncollected(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """For code that makes many small objects and no garbage, and that runs no model.

    Each 70,000 objects would otherwise set off a full collection, which takes 0.2 s once torch is loaded.
    """

    @functools.wraps(function)
    def paused(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return paused
