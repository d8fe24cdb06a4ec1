"""Time on an asynchronous device.

A host clock bills a kernel to whichever node next waits for it. So each reading also queues an event, and is
later moved to when the device got there. Nothing waits for the device until a report is asked for.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from graphprof.capture.torchstate import loaded_torch

_ANCHOR_LIFE_NS = 10**9  # `elapsed_time` is a float32 of milliseconds, so it blurs with distance.


class Device(Protocol):
    """Gives events with the `query`, `synchronize` and `elapsed_time` of `torch.cuda.Event`."""

    def mark(self) -> Any:
        """An event behind all the work that this thread has queued."""

    def anchor(self) -> Any:
        """An event behind nothing, which happens now."""

    def capturing(self) -> bool:
        """Whether work is being captured into a graph instead of run."""


class Cuda:
    def __init__(self, index: int) -> None:
        self._cuda = loaded_torch().cuda
        self._index = index
        self._idle_stream: Any = None

    def _event_on(self, stream: Any) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def mark(self) -> Any:
        return self._event_on(self._cuda.current_stream(self._index))

    def anchor(self) -> Any:
        if self._idle_stream is None:
            # torch deals streams from a pool for each priority, and programs seldom draw on this one.
            self._idle_stream = self._cuda.Stream(self._index, priority=-1)
        return self._event_on(self._idle_stream)

    def capturing(self) -> bool:
        return self._cuda.is_current_stream_capturing()


class EventClock:
    """One run's clock. It returns host times, each one distinct, and `read` maps them to device times."""

    def __init__(self, devices: Sequence[Device], host: Callable[[], int]) -> None:
        self._devices, self._host = devices, host
        self._lock = threading.RLock()
        self._last = -1
        self._anchors: list[tuple[Any, int]] = []
        self._marks: dict[int, tuple[list[tuple[Any, int]], list[Any]]] = {}

    def capturing(self) -> bool:
        return self._devices[0].capturing()

    def __call__(self) -> int:
        with self._lock:
            now = self._last = max(self._host(), self._last + 1)
            if not self.capturing():
                if not self._anchors or now - self._anchors[0][1] > _ANCHOR_LIFE_NS:
                    self._anchors = [(device.anchor(), self._host()) for device in self._devices]
                self._marks[now] = self._anchors, [device.mark() for device in self._devices]
            return now

    def has_reached(self, reading: int) -> bool:
        return reading not in self._marks or all(event.query() for event in self._marks[reading][1])

    def read(self, readings: Collection[int], keep: Collection[int | None]) -> dict[int, int]:
        """When host and devices had all passed each reading. Frees the events of those not to `keep`."""
        times = {}
        waited: list[tuple[Any, int]] = []
        for reading in readings:
            anchors, events = self._marks.get(reading, ([], []))
            if reading not in keep:
                self._marks.pop(reading, None)
            times[reading] = reading
            for (anchor, anchored_at), event in zip(anchors, events, strict=True):
                if anchors is not waited:
                    anchor.synchronize()
                event.synchronize()
                times[reading] = max(times[reading], anchored_at + round(anchor.elapsed_time(event) * 1e6))
            waited = anchors
        return times


class DeviceChoice:
    """Picks each run's devices: those given, or the GPUs that the model's weights are on at that moment."""

    def __init__(self, device: Any, host: Callable[[], int], find_weights: Callable[[], list[Any]]) -> None:
        self._host, self._find_weights = host, find_weights
        self._weights: list[Any] | None = None
        self._gpus: dict[int, Cuda] = {}
        self._given: list[Device] | None = None
        if hasattr(device, "mark"):
            self._given = [device]
        elif str(device) == "cpu":
            self._given = []
        elif device is not None:
            kind, _, index = str(device).partition(":")
            if kind != "cuda" or not (index or "0").isdigit():
                raise ValueError(f"device must be None, 'cpu', 'cuda' or 'cuda:N', not {device!r}")
            import torch

            if int(index or 0) >= torch.cuda.device_count():
                raise ValueError(f"device is {device!r}, but torch sees {torch.cuda.device_count()} GPUs")
            self._given = [Cuda(int(index) if index else torch.cuda.current_device())]

    def __call__(self) -> EventClock | None:
        devices = self._in_use() if self._given is None else self._given
        return EventClock(devices, self._host) if devices else None

    def _in_use(self) -> list[Device]:
        torch = loaded_torch()
        if torch is None or not torch.cuda.is_initialized():
            return []
        if self._weights is None:
            self._weights = self._find_weights()
        indices = {weight.get_device() for weight in self._weights if weight.is_cuda}
        if not self._weights:  # Nothing tells where it computes, and events are right for host work too.
            indices = {torch.cuda.current_device()}
        return [self._gpus.get(index) or self._gpus.setdefault(index, Cuda(index)) for index in sorted(indices)]
