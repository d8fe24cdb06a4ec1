"""The threads on which one metering block watches ops."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context
from threading import get_ident
from typing import Any

from graphprof.meters.dispatch import OnOp, watch_ops
from graphprof.patching.process import Shared, patch_everywhere
from graphprof.tracing.objects import Function


class _Watch:
    """It covers its whole thread, so on an event loop it is lifted while the tasks of other requests run."""

    def __init__(self, on_op: OnOp, is_metered: Callable[[Context], bool]) -> None:
        self.users, self.thread, self.is_metered = 0, get_ident(), is_metered
        self._on_op, self._mode, self._on_loop = on_op, ExitStack(), ExitStack()
        self._mode.enter_context(watch_ops(on_op))
        if (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop():
            self._on_loop.callback(_loop_patch.use())
            _on_loops.append(self)
            self._on_loop.callback(_on_loops.remove, self)

    def run_lifted(self, step: Callable[[], None]) -> None:
        self._mode.close()
        try:
            step()
        finally:
            if self in _on_loops:
                self._mode.enter_context(watch_ops(self._on_op))

    def close(self) -> None:
        self._mode.close()
        self._on_loop.close()


def _handle_run(original: Function) -> Function:
    def run(handle: Any) -> None:
        step: Function = functools.partial(original, handle)
        for watch in _on_loops[:]:
            if watch.thread == get_ident() and not watch.is_metered(handle._context):
                step = functools.partial(watch.run_lifted, step)
        step()

    return run


_on_loops: list[_Watch] = []
_loop_patch = Shared(lambda: [patch_everywhere(sys.modules["asyncio"].Handle, "_run", _handle_run)])


class Watches:
    """A thread is watched from its first `enter` until each has had its `exit`, or until `close`."""

    def __init__(self) -> None:
        self._by_thread: dict[int, _Watch] = {}

    def enter(self, on_op: OnOp, is_metered: Callable[[Context], bool]) -> None:
        if (watch := self._by_thread.get(get_ident())) is None:
            watch = self._by_thread[get_ident()] = _Watch(on_op, is_metered)
        watch.users += 1

    def exit(self) -> None:
        if watch := self._by_thread.get(get_ident()):
            watch.users -= 1
            if not watch.users:
                self.close()

    def close(self) -> None:
        if watch := self._by_thread.pop(get_ident(), None):
            watch.close()
