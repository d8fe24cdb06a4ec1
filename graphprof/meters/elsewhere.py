"""Signs that a model's weights may be used where the meters are not: in another thread or process."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from pathlib import Path

try:
    import resource
except ImportError:  # Windows
    resource = None  # type: ignore[assignment]


class OtherWorkers:
    """Made as a metering block begins. `is_model` tells the watched models from other objects."""

    def __init__(self, is_model: Callable[[object], bool]) -> None:
        self._is_model = is_model
        self._children = _work_of_children()

    def may_have_run(self) -> bool:
        """Whether a child process has done any work since, or a model keeps a thread of its own."""
        others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
        owners = [getattr(getattr(thread, "_target", None), "__self__", thread) for thread in others]
        return any(map(self._is_model, owners)) or _work_of_children() != self._children


def _work_of_children() -> object:
    """A value that changes whenever a worker process runs, or any child process ends."""
    processes = sys.modules.get("multiprocessing.process")
    # `active_children` would reap those that have ended, which is for their owner to do.
    living = {child.pid: _time_of(child.pid) for child in list(getattr(processes, "_children", ()))}
    return living, resource.getrusage(resource.RUSAGE_CHILDREN)[:2] if resource else None


def _time_of(pid: int) -> object:
    try:
        return Path(f"/proc/{pid}/schedstat").read_bytes()
    except OSError:  # It has ended, or this system does not tell. Then it counts as busy.
        return None if sys.platform == "linux" else object()
