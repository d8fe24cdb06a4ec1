"""Noticing the ways to give work to another process that graphprof cannot follow."""

from __future__ import annotations

import functools
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.queues
import sys
from collections.abc import Callable
from types import FrameType, ModuleType

from graphprof.patching.process import Undo, patch_everywhere, when_imported
from graphprof.tracing.objects import Function

DATA_LOADER = "a DataLoader"
# These use the same means for their own ends, or for pools that are seen to in another way.
_PLUMBING = ("multiprocessing.", "concurrent.futures.", "logging.", "loguru.", "joblib.")


def watch(on_use: Callable[[str], None]) -> list[Undo]:
    """`on_use` is told the means, in the thread that uses it."""

    def by_whoever(means: str) -> Callable[[Function], Function]:
        def note(frame: FrameType) -> None:
            while _module_of(frame) == "multiprocessing.queues." and frame.f_back:
                frame = frame.f_back
            if _module_of(frame).startswith("torch.utils.data."):
                on_use(DATA_LOADER)
            elif not _module_of(frame).startswith(_PLUMBING):
                on_use(means)

        return functools.partial(_noted, note)

    def watch_joblib(module: ModuleType) -> Undo:
        wrap = functools.partial(_noted, lambda frame: on_use("joblib"))
        return patch_everywhere(module.ProcessPoolExecutor, "submit", wrap)

    queues = multiprocessing.queues.Queue, multiprocessing.queues.JoinableQueue, multiprocessing.queues.SimpleQueue
    return [
        *(patch_everywhere(queue, "put", by_whoever("a multiprocessing queue")) for queue in queues),
        patch_everywhere(multiprocessing.connection._ConnectionBase, "send", by_whoever("a pipe")),
        patch_everywhere(multiprocessing.process.BaseProcess, "start", by_whoever("Process.start")),
        when_imported("joblib.externals.loky.process_executor", watch_joblib),
    ]


def _module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _noted(note: Callable[[FrameType], None], original: Function) -> Function:
    @functools.wraps(original)
    def noted(*args: object, **kwargs: object) -> object:
        if frame := sys._getframe().f_back:  # None if a thread began here.
            note(frame)
        del frame
        return original(*args, **kwargs)

    return noted
