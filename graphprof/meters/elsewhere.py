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

_explanations = 0


def explain_children() -> None:
    """Tell the open blocks why child processes are busy: their work was followed, or is not the model's."""
    global _explanations
    _explanations += 1


class OtherWorkers:
    """Made as a metering block begins. `is_model` tells the watched models from other objects."""

    def __init__(self, is_model: Callable[[object], bool]) -> None:
        self._is_model = is_model
        self._children, self._explanations = _work_of_children(), _explanations

    def may_have_run(self) -> bool:
        """Whether a child process has done unexplained work since, or a model keeps a thread of its own."""
        others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
        owners = [getattr(getattr(thread, "_target", None), "__self__", thread) for thread in others]
        is_unexplained = self._explanations == _explanations and _work_of_children() != self._children
        return is_unexplained or any(map(self._is_model, owners))


def _work_of_children() -> object:
    """A value that changes whenever a worker process runs, or any child process ends."""
    processes = sys.modules.get("multiprocessing.process")
    # `active_children` would reap those that have ended, which is for their owner to do.
    living = {child.pid: time_run(child.pid) for child in list(getattr(processes, "_children", ()))}
    return living, resource.getrusage(resource.RUSAGE_CHILDREN)[:2] if resource else None


def time_run(task: object) -> object:
    """A value that changes whenever a process or thread runs, given its folder in `/proc`. None once it has ended."""
    try:
        return Path(f"/proc/{task}/schedstat").read_bytes()
    except OSError:  # On a system that does not tell, it counts as busy.
        return None if sys.platform == "linux" else object()
