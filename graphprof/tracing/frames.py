"""Looking at where other threads are."""

from __future__ import annotations

import gc
import sys
import threading
from types import FrameType

_MAY_DEADLOCK = (3, 11) <= sys.version_info < (3, 11, 9)  # If the collector runs inside `sys._current_frames`.


def other_frames() -> dict[int, FrameType]:
    """The innermost frame of each other thread, by its id."""
    if pauses := _MAY_DEADLOCK and gc.isenabled():
        gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if pauses:
            gc.enable()
    del frames[threading.get_ident()]  # It would hold itself, and so all its callers' variables.
    return frames
