"""The clock of a run that may use an accelerator.

A host clock bills a kernel to whichever call next waits for it. So a reading also records an event, and the flush
moves it to when the device got there (`attribution.py`). Nothing waits for the device until a report is asked for.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from threading import get_ident
from typing import Any

from graphprof.core.recording import Gap
from graphprof.tracing.accelerator import Accelerator, DeviceTimer, Stamp
from graphprof.tracing.attribution import HOST_RESULT, NO_RESULT, Attribution, Mark
from graphprof.tracing.objects import SCALARS, state_of
from graphprof.tracing.records import Records
from graphprof.tracing.shapes import members
from graphprof.tracing.span import Clock, Span
from graphprof.tracing.torchstate import loaded_torch

_LAUNCH_NS = 4_000  # No kernel is launched between two calls in less, so readings that are closer share their events.
_LOOK_AGAIN_NS = 10**6  # Moving a model takes longer.
_ITEMS_SEARCHED, _DEPTH_SEARCHED = 8, 3


def _checked(device: object) -> tuple[Accelerator, int | None]:
    import torch

    kind, _, index = str(device).partition(":")
    if kind not in ("cuda", "mps", "xpu", torch._C._get_privateuse1_backend_name()) or not (index or "0").isdigit():
        raise ValueError(f"device must be None, 'cpu', or one such as 'cuda', 'cuda:1', 'mps' or 'xpu', not {device!r}")
    accelerator = Accelerator.of(torch)
    count = accelerator.module.device_count() if accelerator and accelerator.kind == kind else 0
    if accelerator is None or int(index or 0) >= count:
        raise ValueError(f"device is {device!r}, but torch sees {count} {kind} devices")
    return accelerator, int(index) if index else None


class DeviceClock:
    """Times on the named device or, without one, where the weights are and where results have been.

    find_devices: gives the `torch.device`s that the models compute on now.
    """

    def __init__(self, host: Clock, device: object, find_devices: Callable[[], Collection[Any]]) -> None:
        self.host, self._find_devices = host, find_devices
        self._is_named = device is not None
        self._accelerator: Accelerator | None = None
        self._named_index: int | None = None
        if device is not None and str(device) != "cpu":
            self._accelerator, self._named_index = _checked(device)
        self._knows_torch = self._is_named
        self._places: dict[Any, int] = {}  # By `torch.device`.
        self._synchronizes = self._only_thread = False
        self.clear()

    def clear(self) -> None:
        """For a new clock, or a forked child's."""
        self._lock = threading.RLock()
        self._timers: dict[int, DeviceTimer] = {}
        self._devices: dict[int, DeviceTimer] = {}  # The timers of those that runs are on now.
        self._had_results: set[int] = set()
        self._follows_results = False
        self._next_look_ns = 0
        self._marks: dict[int, Mark] = {}
        self._attribution = Attribution()
        self._last, self._last_thread, self._last_place = 0, 0, NO_RESULT
        self._last_stamps: Sequence[Stamp] = ()
        self._failure: Gap | None = None

    def reset(self) -> None:
        self._attribution.reset()

    def gaps(self) -> set[Gap]:
        return self._attribution.gaps | ({self._failure} if self._failure else set())

    def span_cost_ns(self) -> int:
        return self._attribution.span_cost_ns()

    def is_on_device(self) -> bool:
        return bool(self._devices)

    def is_capturing(self) -> bool:
        """Whether work is being captured into a graph instead of run."""
        try:
            return bool(self._devices and self._accelerator and self._accelerator.is_capturing())
        except RuntimeError as error:
            self._fail(error)
            return False

    def for_new_run(self, is_all_traffic: bool) -> Clock | None:
        """None while work is being captured."""
        if not self._knows_torch and (torch := loaded_torch()):
            self._accelerator, self._knows_torch = Accelerator.of(torch), True
        accelerator = self._accelerator
        if accelerator is None or not (self._is_named or accelerator.may_be_in_use()):
            return self.host
        if (now := self.host()) >= self._next_look_ns:
            self._next_look_ns = now + _LOOK_AGAIN_NS
            with suppress(RuntimeError):  # Another thread may be changing the model.
                self._use(self._choose_devices(accelerator))
        if not (self._devices or self._follows_results):
            return self.host
        self._only_thread = is_all_traffic or threading.active_count() == 1
        return None if self.is_capturing() else self._read_after_waiting if self._synchronizes else self._read

    def _choose_devices(self, accelerator: Accelerator) -> Collection[int]:
        self._follows_results = False
        if self._failure or accelerator.is_lost():
            return ()
        if self._named_index is not None:
            return [self._named_index]
        in_use, weights = accelerator.in_use(), self._find_devices()
        self._follows_results = bool(in_use)
        found = {index for index in map(accelerator.index_of, weights) if index is not None} | self._had_results
        if found or not (self._is_named or (in_use and not weights)):  # Code without weights may launch work too.
            return found
        current = accelerator.torch.accelerator.current_device_index()
        return [current] if current in in_use or not in_use else in_use

    def _use(self, devices: Collection[int]) -> None:
        if self._accelerator and self._devices.keys() != set(devices):
            with self._lock:
                for index in set(devices) - set(self._timers):
                    self._timers[index] = DeviceTimer(self._accelerator, index, self.host)
                self._devices, self._last_thread = {index: self._timers[index] for index in sorted(devices)}, 0

    def _fail(self, error: Exception) -> None:
        cause = str(error).partition("\n")[0]
        text = f"The device's events failed ({cause}), so later times are the host's; synchronize inside each stage."
        self._failure, self._devices = Gap("device_events", "", text, estimates=("time",)), {}
        self._marks, self._follows_results = {}, False

    def _place_of(self, value: Any, depth: int = 0) -> int:
        """The device that holds a result, or the first of its parts that any does."""
        assert self._accelerator
        if issubclass(type(value), self._accelerator.torch.Tensor):
            if (place := self._places.get(device := value.device)) is None:
                index = self._accelerator.index_of(device)
                place = self._places[device] = HOST_RESULT if index is None else index
            return place
        if depth < _DEPTH_SEARCHED and type(value) not in SCALARS:
            for item in islice(members(value) or state_of(value).values(), _ITEMS_SEARCHED):
                if (place := self._place_of(item, depth + 1)) != HOST_RESULT:
                    return place
        return HOST_RESULT

    def _read(self, result: object = None) -> int:
        """The host's time, made distinct so that it can stand for its mark. Every layer's call pays for it twice."""
        began = now = self.host()
        try:
            place = NO_RESULT if result is None else self._place_of(result)
        except Exception:  # The user's containers may do anything.
            place = HOST_RESULT
        if place < 0 and not self._devices:
            return now
        with self._lock:
            if place >= 0 and place not in self._devices:
                self._follow(place)
            may_be_new_result, self._last_place = place >= 0 > self._last_place, place
            if may_be_new_result or began - self._last >= _LAUNCH_NS or self._last_thread != get_ident():
                self._last_thread = get_ident()
                self._last_stamps = stamps = []
                try:
                    for timer in () if self.is_capturing() else self._devices.values():
                        stamps.append(timer.stamp(began))
                except RuntimeError as error:
                    self._fail(error)
                now = self.host()
            reading = self._last = now if now > self._last else self._last + 1
            if self._devices:
                self._marks[reading] = Mark(self._last_stamps, place, now - began, self._only_thread)
            return reading

    def _follow(self, index: int) -> None:
        # A fake tensor's device may not be in use.
        if self._follows_results and self._accelerator and index in self._accelerator.in_use():
            self._had_results.add(index)
            self._use([*self._devices, index])

    @contextmanager
    def synchronizing(self) -> Iterator[None]:
        """A block whose runs are timed as by a stopwatch: each reading waits for the devices, and records no event."""
        self._synchronizes = True
        try:
            yield
        finally:
            self._synchronizes = False

    def _read_after_waiting(self, result: object = None) -> int:
        assert self._accelerator
        for index in self._devices:
            self._accelerator.synchronize(index)
        return self.host()

    def to_device_times(self, spans: Sequence[Span], records: Records, later: Sequence[Span], wait: bool) -> int:
        """Move the spans' records to when host and devices had passed them. Gives the time up to which all is known.

        later: the spans that are still in the log.
        """
        now_ns = max(self.host(), self._last + 1) if self._marks else self.host()
        try:
            for timer in () if self._failure or self.is_capturing() else list(self._timers.values()):
                timer.read(wait)
        except RuntimeError as error:
            self._fail(error)
        if not self._marks:
            return now_ns
        until_ns = next((span.start for span in later if span.start in self._marks), now_ns)
        return self._attribution.to_device_times(spans, records, self._marks, until_ns)

    def forget(self, *flushed: Iterable[Span], keep: Collection[Span]) -> None:
        """Drop the marks of spans that have been flushed, except those to `keep`."""
        if self._marks:
            for span in set().union(*flushed).difference(keep):
                self._marks.pop(span.start, None)
                self._marks.pop(span.end, None)


DEVICE_CLOCKS = DeviceClock._read, DeviceClock._read_after_waiting  # All that a wrapper may call as its clock.
