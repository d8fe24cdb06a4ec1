"""An accelerator on a fake clock, behind the part of torch's interface that graphprof uses.

It has what makes a real one hard: one default stream for all threads, a cost for each launch and each event, float32
milliseconds between events, a clock of its own, and no use during a graph's capture or after a fork. As in
torch, using one device from a thread whose current device is another starts that other one.
"""

import contextlib
import functools
import heapq
import itertools
import os
import threading
from types import SimpleNamespace

import numpy as np
import torch

from graphprof.tracing.accelerator import Accelerator

LAUNCH_S, EVENT_S = 5e-6, 4e-6
ABORTED = 86  # The exit status of a forked child that touched the device.


class Scheduler:
    """Runs real threads one at a time, in the order that they are due on the fake clock."""

    def __init__(self, clock):
        self.clock, self._due, self._order, self._done = clock, [], itertools.count(), None

    def sleep(self, seconds):
        self.sleep_until(self.clock.ns + round(seconds * 1e9))

    def sleep_until(self, ns):
        turn = self._turn_at(ns)
        self._pass_on()
        turn.wait()

    def _turn_at(self, ns):
        heapq.heappush(self._due, (ns, next(self._order), turn := threading.Event()))
        return turn

    def _pass_on(self):
        ns, _, turn = heapq.heappop(self._due) if self._due else (0, 0, self._done)
        self.clock.ns = max(self.clock.ns, ns)
        turn.set()

    def in_threads(self, *jobs):
        """Each job is a delay and a function. Gives the seconds that each function took."""
        self._done, took = threading.Event(), [None] * len(jobs)

        def run(at, turn, function):
            turn.wait()
            try:
                start = self.clock.ns
                function()
                took[at] = (self.clock.ns - start) / 1e9
            finally:
                self._pass_on()
                self._done.wait()  # A thread that ended early could pass its id on.

        threads = [
            threading.Thread(target=run, args=(at, self._turn_at(self.clock.ns + round(delay * 1e9)), function))
            for at, (delay, function) in enumerate(jobs)
        ]
        for thread in threads:
            thread.start()
        self._pass_on()
        for thread in threads:
            thread.join()
        assert None not in took
        return took


@functools.cache
def _tensor_class(device):
    members = {"device": property(lambda self: device), "__torch_function__": torch._C._disabled_torch_function_impl}
    return type("DeviceTensor", (torch.Tensor,), members)


class Stream:
    def __init__(self, index, free_ns=0):
        self.index, self.free_ns = index, free_ns


class Event:
    def __init__(self, gpu, kind, *, enable_timing):
        assert kind == gpu.kind
        assert enable_timing
        self.gpu, self.index, self.ns, self.can_be_read = gpu, None, None, False
        gpu.events_made += 1

    def record(self, stream):
        gpu = self.gpu.usable()
        assert self.index in (None, stream.index)
        gpu.touch(stream.index)
        gpu.events_recorded += 1
        gpu.clock.spend(EVENT_S)
        self.index, self.ns, self.can_be_read = stream.index, max(stream.free_ns, gpu.clock.ns), True
        self.device_ns = self.ns + gpu.ahead_ns

    def query(self):
        return self.ns <= self.gpu.usable().clock.ns

    def synchronize(self):
        self.gpu.wait_until(self.ns)
        self.can_be_read = self.gpu.kind != "mps"

    def elapsed_time(self, end):
        assert self.index == end.index
        self.gpu.touch(self.index)
        if self.gpu.kind == "mps":
            assert end.can_be_read, "MPS would hang"
            end.can_be_read = False
            self.gpu.synchronize()
            if end.ns <= self.ns:
                raise RuntimeError("End event 2 was not recorded after start event 1")
            return (end.device_ns - self.device_ns) / 1e6
        assert self.query()
        assert end.query()
        return float(np.float32((end.device_ns - self.device_ns) / 1e6))

    def __del__(self):
        self.gpu.check_process()
        self.gpu.events_freed += 1
        self.gpu.touch(self.index)


class SimulatedGpu(Scheduler):
    def __init__(self, clock, monkeypatch, kind="cuda", count=1):
        super().__init__(clock)
        self.kind, self._pid = kind, os.getpid()
        self.started, self.is_capturing, self.error = set(), False, None
        self.events_made = self.events_recorded = self.events_freed = self.waits = 0
        self.current_device, self.launch_s, self.new_streams_free_ns, self.ahead_ns = 0, LAUNCH_S, 0, 0
        self._default_streams, self._local = [Stream(index) for index in range(count)], threading.local()
        self.random_states = [0] * count
        self.module = module = SimpleNamespace(
            is_available=lambda: True,
            device_count=lambda: count,
            _is_in_bad_fork=lambda: os.getpid() != self._pid,
            get_rng_state=self.random_states.__getitem__,
            set_rng_state=lambda state, index: self.random_states.__setitem__(index, state),
        )
        if kind != "mps":
            module.is_initialized = lambda: bool(self.started) and not module._is_in_bad_fork()
            module.is_current_stream_capturing = lambda: self.is_capturing
            module.get_device_name = lambda index: f"Simulated {kind}"
        stand_in = SimpleNamespace(
            Tensor=torch.Tensor,
            device=torch.device,
            version=SimpleNamespace(),
            Event=functools.partial(Event, self),
            Stream=lambda device, priority: (
                self.stream() if kind == "mps" else Stream(device.index, self.new_streams_free_ns)
            ),
            get_device_module=lambda _: module,
            backends=SimpleNamespace(mps=SimpleNamespace(get_name=lambda: "Simulated mps")),
            accelerator=SimpleNamespace(
                current_stream=self.stream,
                current_device_index=lambda: self.current_device,
                device_index=self._selecting,
                synchronize=lambda index: (self.touch(index), self.synchronize(index)),
            ),
            _C=SimpleNamespace(_cuda_hasPrimaryContext=lambda index: index in self.started),
        )
        monkeypatch.setattr(Accelerator, "of", lambda _: Accelerator(stand_in, kind))

    def check_process(self):
        if os.getpid() != self._pid:
            os._exit(ABORTED)

    @contextlib.contextmanager
    def _selecting(self, index):
        self.check_process()
        self._local.selected, before = index, getattr(self._local, "selected", None)
        try:
            yield
        finally:
            self._local.selected = before

    def touch(self, index):
        selected = getattr(self._local, "selected", None)
        self.started.update({index, self.current_device if selected is None else selected})

    def usable(self):
        self.check_process()
        assert not self.is_capturing
        if self.error:
            raise RuntimeError(self.error)
        return self

    def stream(self, index=0):
        return getattr(self._local, "stream", None) or self._default_streams[index]

    def use_own_stream(self):
        self._local.stream = Stream(0)

    def tensor(self, index=0):
        self.started.add(index)
        return torch.Tensor._make_subclass(_tensor_class(torch.device(self.kind, index)), torch.zeros(1))

    def launch(self, seconds, index=0):
        """Gives the kernel's result."""
        self.clock.spend(self.launch_s)
        stream = self.stream(index)
        stream.free_ns = max(stream.free_ns, self.clock.ns) + round(seconds * 1e9)
        result = self.tensor(index)
        result.ready_ns = stream.free_ns
        return result

    def copy(self, tensor, index):
        self.stream(index).free_ns = max(self.stream(index).free_ns, tensor.ready_ns)

    def wait_until(self, ns):
        if ns > self.usable().clock.ns:
            self.waits += 1
            self.sleep_until(ns)

    def synchronize(self, index=0):
        """For all that is on the stream now, as a copy to the host does."""
        self.wait_until(self.stream(index).free_ns)
