"""The accelerator that torch was built for, such as CUDA, MPS or XPU, and the times of events on its devices.

Asking whether a device is in use never starts it, which would take memory and break a later fork.
"""

from __future__ import annotations

import ctypes
import math
import os
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

from msgspec import Struct

from graphprof.tracing.span import Clock

_ANCHOR_LIFE_NS = 10**9  # `elapsed_time` is a float32 of milliseconds, so it blurs with distance.
_timers: weakref.WeakSet[DeviceTimer] = weakref.WeakSet()


class Accelerator:
    def __init__(self, torch: Any, kind: str) -> None:
        self.torch, self.kind, self.module = torch, kind, torch.get_device_module(kind)
        self.is_capturing = getattr(self.module, "is_current_stream_capturing", bool)
        # MPS does not tell. There, only a tensor on the device shows that it is in use.
        self.may_be_in_use = getattr(self.module, "is_initialized", lambda: not self.is_lost())

    @classmethod
    def of(cls, torch: Any) -> Accelerator | None:
        device = torch.accelerator.current_accelerator() if torch else None
        return None if device is None else cls(torch, device.type)

    def is_lost(self) -> bool:
        """Whether this process was forked from one that used it."""
        return getattr(self.module, "_is_in_bad_fork", bool)()

    def in_use(self) -> list[int]:
        """The devices that this process is known to have started."""
        if not hasattr(self.module, "is_initialized") or not self.module.is_initialized():
            return []
        devices = range(self.module.device_count())
        return list(filter(self.torch._C._cuda_hasPrimaryContext, devices) if self.kind == "cuda" else devices)

    def index_of(self, device: Any) -> int | None:
        """None for a `torch.device` of another kind."""
        return (device.index or 0) if device.type == self.kind else None

    def name(self, index: int) -> str:
        if self.kind == "mps":
            return self.torch.backends.mps.get_name()
        return self.module.get_device_name(index) if hasattr(self.module, "get_device_name") else self.kind


class _Anchor(Struct, gc=False):
    """An event whose host time is known, from which a device's other events are measured."""

    event: Any
    host_ns: int


class Stamp(Struct, gc=False):
    """When a stream had done all that was queued on it before some moment."""

    device: int
    stream: Any
    anchor: _Anchor
    event: Any  # None once it has been read.
    done_ns: int = 0


class DeviceTimer:
    """Records events on one device, reads them in the same order, and uses them again."""

    def __init__(self, accelerator: Accelerator, index: int, host: Clock) -> None:
        self._torch, self._kind, self._index, self._host = accelerator.torch, accelerator.kind, index, host
        self._current_stream, self.is_capturing = self._torch.accelerator.current_stream, accelerator.is_capturing
        self.events: list[Any] = []  # All that it has made.
        self._free: list[Any] = []
        self._unread: deque[Stamp] = deque()
        self._anchor: _Anchor | None = None
        self._anchor_until = -math.inf
        self._anchor_being_read: _Anchor | None = None
        self._idle_stream: Any = None
        _timers.add(self)

    def stamp(self, now_ns: int) -> Stamp:
        """Behind the work on this thread's current stream."""
        if self._anchor is None or now_ns > self._anchor_until:
            self._anchor = self._new_anchor()
        stream = self._current_stream(self._index)
        stamp = Stamp(self._index, stream, self._anchor, self._record(stream))
        self._unread.append(stamp)
        return stamp

    def _record(self, stream: Any) -> Any:
        if self._free:
            event = self._free.pop()
        else:
            self.events.append(event := self._torch.Event(self._kind, enable_timing=True))
        event.record(stream)
        return event

    def _new_anchor(self) -> _Anchor:
        if self._idle_stream is None:
            # torch deals streams from a pool for each priority, and programs seldom draw on this one.
            self._idle_stream = self._torch.Stream(self._torch.device(self._kind, self._index), priority=-1)
        event = self._record(self._idle_stream)
        if self._kind == "mps":  # It has one stream, so the anchor must be waited for. Its times do not blur.
            self._torch.accelerator.synchronize(self._index)
        now_ns = self._host()
        self._anchor_until = math.inf if self._kind == "mps" else now_ns + _ANCHOR_LIFE_NS
        return _Anchor(event, now_ns)

    def read(self, wait: bool) -> None:
        """Give a time to each stamp that the device has reached, or with `wait` to all."""
        unread = self._unread
        for _ in range(len(unread)):
            if not unread:  # A signal handler has read them.
                return
            stamp = unread[0]
            anchor, event = stamp.anchor, stamp.event
            if anchor is not (before := self._anchor_being_read):
                if not self._has_passed(anchor.event, wait):
                    return
                self._anchor_being_read = anchor
                self._free += [before.event] if before else []
            if not (event.query() or self._has_passed(event, wait)):
                return
            unread.popleft().event = None
            try:
                stamp.done_ns = anchor.host_ns + round(anchor.event.elapsed_time(event) * 1e6)
            except RuntimeError as error:
                if "not recorded after" not in str(error):  # MPS may note two close events out of order.
                    raise
            self._free.append(event)

    def _has_passed(self, event: Any, wait: bool) -> bool:
        if wait and self._kind != "mps":  # There `elapsed_time` waits, and would hang after `synchronize`.
            event.synchronize()
        return wait or event.query()


def _keep_events_forever() -> None:
    """Freeing a parent's event aborts a forked child. A global would still be freed as the child exits."""
    for timer in list(_timers):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(timer.events))


with suppress(AttributeError):  # Windows does not fork.
    os.register_at_fork(after_in_child=_keep_events_forever)
