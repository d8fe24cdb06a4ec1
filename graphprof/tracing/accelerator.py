"""The accelerator that torch was built for, such as CUDA, MPS or XPU, and the times of events on its devices.

Asking whether a device is in use never starts it, which would take memory and break a later fork.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from msgspec import Struct

from graphprof.tracing.span import Clock

_ANCHOR_LIFE_NS = 10**9  # `elapsed_time` is a float32 of milliseconds, so it blurs with distance.
_RECORD_NS = 10_000


class Accelerator:
    def __init__(self, torch: Any, kind: str) -> None:
        self.torch, self.kind, self.module = torch, kind, torch.get_device_module(kind)
        self.is_capturing = getattr(self.module, "is_current_stream_capturing", bool)
        # MPS does not tell. There, only a tensor on the device shows that it is in use.
        self.may_be_in_use = getattr(self.module, "is_initialized", lambda: not self.is_lost())

    @classmethod
    def of(cls, torch: Any) -> Accelerator | None:
        device = torch.accelerator.current_accelerator() if torch else None
        return cls(torch, device.type) if device is not None and hasattr(torch, device.type) else None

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
        if device.type != self.kind:
            return None
        if device.index is None and self.in_use():  # As in an offloaded model's hook.
            return self.torch.accelerator.current_device_index()
        return device.index or 0

    def selecting(self, index: int) -> AbstractContextManager[None]:
        """Outside this block, torch's events and waits switch back to the thread's own device, and start that."""
        return self.torch.accelerator.device_index(index) if self.module.device_count() > 1 else nullcontext()

    def synchronize(self, index: int) -> None:
        with self.selecting(index):
            self.torch.accelerator.synchronize(index)

    def name(self, index: int) -> str:
        if self.kind == "mps":
            return self.torch.backends.mps.get_name()
        return self.module.get_device_name(index) if hasattr(self.module, "get_device_name") else self.kind


class _Anchor(Struct, gc=False):
    """An event whose host time is known, from which a device's other events are measured."""

    event: int
    host_ns: int


class Stamp(Struct, gc=False):
    """When a stream had done all that was queued on it before some moment."""

    device: int
    stream: Any
    anchor: _Anchor
    event: int | None  # None once it has been read.
    queued_ns: int
    done_ns: int = 0


class DeviceTimer:
    """Records events on one device, reads them in the same order, and uses them again."""

    def __init__(self, accelerator: Accelerator, index: int, host: Clock) -> None:
        self._accelerator, self._index, self._host = accelerator, index, host
        self._current_stream, self._is_mps = accelerator.torch.accelerator.current_stream, accelerator.kind == "mps"
        self._has_neighbors = accelerator.module.device_count() > 1
        self._events: list[Any] = []  # All else refers to them by position, so that only `_free_events` frees them.
        self._unused: list[int] = []
        self._unread: deque[Stamp] = deque()
        self._anchor: _Anchor | None = None
        self._anchor_until = 0
        self._anchor_being_read: _Anchor | None = None
        self._idle_stream: Any = None
        weakref.finalize(self, _free_events, accelerator, index, self._events, os.getpid())

    def stamp(self, now_ns: int) -> Stamp:
        """Behind the work on this thread's current stream."""
        if not self._has_neighbors:
            return self._stamp(now_ns)
        with self._accelerator.selecting(self._index):
            return self._stamp(now_ns)

    def _stamp(self, now_ns: int) -> Stamp:
        if self._anchor is None or now_ns > self._anchor_until:
            self._anchor, self._anchor_until = self._new_anchor(), now_ns + _ANCHOR_LIFE_NS
        elif self._is_mps:  # Its times do not blur, but its clock goes on while the computer sleeps.
            self._anchor_until = now_ns + _ANCHOR_LIFE_NS
        stream = self._current_stream(self._index)
        stamp = Stamp(self._index, stream, self._anchor, self._record(stream), now_ns)
        self._unread.append(stamp)
        return stamp

    def _record(self, stream: Any) -> int:
        if self._unused:
            event = self._unused.pop()
        else:
            event = len(self._events)
            self._events.append(self._accelerator.torch.Event(self._accelerator.kind, enable_timing=True))
        self._events[event].record(stream)
        return event

    def _new_anchor(self) -> _Anchor:
        """Its time may be too early, which `read` corrects, but is never much too late."""
        if self._idle_stream is None:
            # torch deals streams from a pool for each priority, and programs seldom draw on this one.
            torch = self._accelerator.torch
            self._idle_stream = torch.Stream(torch.device(self._accelerator.kind, self._index), priority=-1)
        if self._is_mps:  # It has one stream.
            self._accelerator.synchronize(self._index)
        latest_ns = self._host() + _RECORD_NS  # If more has passed, another thread may have had the processor.
        return _Anchor(self._record(self._idle_stream), min(self._host(), latest_ns))

    def read(self, wait: bool) -> None:
        """Give a time to each stamp that the device has reached, or with `wait` to all."""
        if self._unread:
            with self._accelerator.selecting(self._index):
                self._read(wait)

    def _read(self, wait: bool) -> None:
        for _ in range(len(self._unread)):
            if not self._unread or (at := (stamp := self._unread[0]).event) is None:  # A signal handler has read them.
                return
            anchor, event = stamp.anchor, self._events[at]
            if anchor is not (before := self._anchor_being_read):
                if not self._has_passed(self._events[anchor.event], wait):
                    return
                self._anchor_being_read = anchor
                self._unused += [before.event] if before else []
            if not (event.query() or self._has_passed(event, wait)):
                return
            self._unread.popleft().event = None
            try:
                elapsed_ns = round(self._events[anchor.event].elapsed_time(event) * 1e6)
                # No event passes before it is queued. If one seems to, the anchor had to wait for the device.
                anchor.host_ns = max(anchor.host_ns, stamp.queued_ns - elapsed_ns)
                stamp.done_ns = anchor.host_ns + elapsed_ns
            except RuntimeError as error:
                if "not recorded after" not in str(error):  # MPS may note two close events out of order.
                    raise
            self._unused.append(at)

    def _has_passed(self, event: Any, wait: bool) -> bool:
        if wait and not self._is_mps:  # There `elapsed_time` waits, and would hang after `synchronize`.
            event.synchronize()
        return wait or event.query()


def _free_events(accelerator: Accelerator, index: int, events: list[Any], process: int) -> None:
    if os.getpid() != process:  # Freeing a parent's event aborts a forked child. A global would be freed as it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(events))
    elif events:
        with suppress(RuntimeError), accelerator.selecting(index):
            events.clear()
