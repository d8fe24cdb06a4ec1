"""Time on an asynchronous device.

A host clock bills a kernel to whichever node next waits for it. So each reading also queues an event, and is
later moved to when the device got there. Nothing waits for the device until a report is asked for.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from graphprof.tracing.records import Records
from graphprof.tracing.span import OPEN, Clock, Span
from graphprof.tracing.torchstate import loaded_torch

_ANCHOR_LIFE_NS = 10**9  # `elapsed_time` is a float32 of milliseconds, so it blurs with distance.
_NOT_YET = 1 << 62


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: Event, /) -> float: ...


class Device(Protocol):
    def mark(self) -> Event:
        """An event behind all the work that this thread has queued."""

    def anchor(self) -> Event:
        """An event behind nothing, which happens now."""

    def capturing(self) -> bool:
        """Whether work is being captured into a graph instead of run."""


class Cuda:
    def __init__(self, index: int) -> None:
        self._cuda = loaded_torch().cuda
        self._index = index
        self._idle_stream: object = None

    def _event_on(self, stream: object) -> Event:
        event = self._cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def mark(self) -> Event:
        return self._event_on(self._cuda.current_stream(self._index))

    def anchor(self) -> Event:
        if self._idle_stream is None:
            # torch deals streams from a pool for each priority, and programs seldom draw on this one.
            self._idle_stream = self._cuda.Stream(self._index, priority=-1)
        return self._event_on(self._idle_stream)

    def capturing(self) -> bool:
        return self._cuda.is_current_stream_capturing()


class _Anchor(NamedTuple):
    """An event whose host time is known, from which a device's other events are measured."""

    event: Event
    host_ns: int


class _Mark(NamedTuple):
    anchors: Sequence[_Anchor]
    events: Sequence[Event]


def _named_devices(device: object) -> list[Device]:
    if hasattr(device, "mark"):
        return [device]  # type: ignore[list-item]
    if str(device) == "cpu":
        return []
    kind, _, index = str(device).partition(":")
    if kind != "cuda" or not (index or "0").isdigit():
        raise ValueError(f"device must be None, 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    import torch

    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device!r}, but torch sees {torch.cuda.device_count()} GPUs")
    return [Cuda(int(index) if index else torch.cuda.current_device())]


class DeviceClock:
    """Times on the named device or, without one, on the GPUs that `find_gpus` gives as each run begins."""

    def __init__(self, host: Clock, device: object, find_gpus: Callable[[], Collection[int] | None]) -> None:
        self.host, self._find_gpus = host, find_gpus
        self._follows_weights = device is None
        self._devices = [] if device is None else _named_devices(device)
        self._gpus: dict[int, Cuda] = {}
        self._lock = threading.RLock()
        self._last = -1
        self._anchors: list[_Anchor] = []
        self._marks: dict[int, _Mark] = {}

    def for_new_run(self, uses_cuda: bool) -> Clock | None:
        """None while work is being captured into a graph instead of run."""
        if uses_cuda and self._follows_weights:
            torch = loaded_torch()
            # Where nothing tells which GPU it is, events on the current one are right for host work too.
            gpus = [torch.cuda.current_device()] if (found := self._find_gpus()) is None else sorted(found)
            devices: list[Device] = [self._gpus.get(gpu) or self._gpus.setdefault(gpu, Cuda(gpu)) for gpu in gpus]
            if devices != self._devices:
                with self._lock:
                    self._devices, self._anchors = devices, []
        return self.host if not self._devices else None if self.is_capturing() else self._read

    def is_capturing(self) -> bool:
        devices = self._devices
        return bool(devices) and devices[0].capturing()

    def _read(self) -> int:
        """The host's time, made distinct so that it can stand for its events."""
        with self._lock:
            now = self._last = max(self.host(), self._last + 1)
            if self._devices and not self.is_capturing():
                if not self._anchors or now - self._anchors[0].host_ns > _ANCHOR_LIFE_NS:
                    self._anchors = [_Anchor(device.anchor(), self.host()) for device in self._devices]
                self._marks[now] = _Mark(self._anchors, [device.mark() for device in self._devices])
            return now

    def to_device_times(self, records: Records, wait: bool) -> int:
        """Move each time to when host and devices had all passed it. Gives the time now.

        Unless it is to `wait`, a span whose end the device has not reached is still open.
        """
        if not self._marks:
            return self.host()
        for times in (records["start"], records["end"]):
            times[:] = [self._passed(reading, wait) for reading in times.tolist()]
        records["end"][(records["end"] == _NOT_YET) | (records["start"] == _NOT_YET)] = OPEN
        return max(self.host(), self._last)

    def _passed(self, reading: int, wait: bool) -> int:
        if (mark := self._marks.get(reading)) is None:
            return reading
        for anchor, event in zip(mark.anchors, mark.events, strict=True):
            if not (wait or (anchor.event.query() and event.query())):
                return _NOT_YET
            anchor.event.synchronize()
            event.synchronize()
            reading = max(reading, anchor.host_ns + round(anchor.event.elapsed_time(event) * 1e6))
        return reading

    def forget(self, *flushed: Iterable[Span], keep: Collection[Span]) -> None:
        """Free the events of spans that have been flushed, except those to `keep`."""
        if self._marks:
            for span in set().union(*flushed).difference(keep):
                self._marks.pop(span.start, None)
                self._marks.pop(span.end, None)
