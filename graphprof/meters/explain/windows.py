"""The time in which one thread records its ops, and the patches that tell it of tasks and of other profilers."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import time_ns
from types import ModuleType
from typing import Any, Protocol

import torch

from graphprof.meters.explain.blocked import BlockedClock
from graphprof.meters.explain.division import Call, Segment
from graphprof.meters.explain.optimes import INDUCTOR_EVENT, Event, Recorder
from graphprof.patching.process import Shared, Undo, patch_everywhere, when_imported
from graphprof.tracing.objects import Function


class Owner(Protocol):
    def run_step(self, step: Callable[[], None], context: Context) -> None:
        """Run one step of an event loop on the window's thread."""

    def give_way(self, window: Window) -> None:
        """The user's profiler is about to start on the window's thread, and would fail beside ours."""


class Window:
    """One thread, from when it begins to record until it stops."""

    def __init__(self, owner: Owner, calls: Iterable[Call]) -> None:
        self.owner, self.recorder = owner, Recorder()
        self.thread, self.began, self.clock = threading.get_native_id(), 0, BlockedClock()
        self.calls = {call for call in calls if call.is_running()}  # Those that it has worked for.
        self.segments: list[Segment] = []
        self.segment: Segment | None = None
        self.events: Callable[[], list[Event]] = list

    def start(self, device: str) -> None:
        self.recorder.start(device)
        self.began = time_ns()
        self.clock.lap()

    def end_segment(self, now: int) -> None:
        lap = self.clock.lap()
        if segment := self.segment:
            segment.end, (segment.blocked_ns, segment.unhindered) = max(now, segment.start), lap
            segment.is_net |= not segment.call.open_children
            self.segments.append(segment)
            self.segment = None


class _ThisThread(threading.local):
    window: Window | None = None


this_thread = _ThisThread()


def _handle_run(original: Function) -> Function:
    def run(handle: Any) -> None:
        if window := this_thread.window:
            return window.owner.run_step(partial(original, handle), handle._context)
        return original(handle)

    return run


def _prepare_trace(original: Function) -> Function:
    def prepare(profile: object) -> None:
        if (window := this_thread.window) and window.began:  # Otherwise it is our own that starts.
            window.owner.give_way(window)
        return original(profile)

    return prepare


def _compiled_call(original: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        """Inductor marks its code for kineto alone. Unmarked, its fused kernels would count as Python."""
        if this_thread.window is None or torch.autograd.profiler._is_profiler_enabled:
            return original(*args, **kwargs)
        with torch._C._profiler._RecordFunctionFast(INDUCTOR_EVENT):
            return original(*args, **kwargs)

    return call


def _patch_inductor(module: ModuleType) -> Undo:
    return patch_everywhere(module.CompiledFxGraph, "__call__", _compiled_call)


def _after_fork() -> None:
    """The child would go on recording for nobody."""
    if window := this_thread.window:
        this_thread.window = None
        with suppress(Exception):
            window.recorder.stop()


patches = Shared(
    lambda: [
        patch_everywhere(asyncio.Handle, "_run", _handle_run),
        patch_everywhere(torch.autograd.profiler.profile, "_prepare_trace", _prepare_trace),
        when_imported("torch._inductor.output_code", _patch_inductor),
    ]
)
with suppress(AttributeError):  # Windows does not fork.
    os.register_at_fork(after_in_child=_after_fork)
