"""When each op of one thread ran, from the raw events of torch's profiler.

An op here is what the meters count: the outermost that does not run as other ops, with all that is inside it. So
`linear` is mostly `addmm`, and `convolution` includes `mkldnn_convolution`.

torch can record all threads at once, but stopping that corrupts the heap if another thread is inside an op, as seen in
2.9 and 2.10. So each thread records itself. Kineto is the only recorder that sees a device's kernels, but a process
has one, and it writes to stderr. It therefore serves one thread of a model on a device, and torch's older recorder,
which is the thread's own, serves all others.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from msgspec import Struct

from graphprof.core.roofline import COMPILED
from graphprof.meters.costs import rules
from graphprof.meters.costs.kernels import never_reaches_a_rule

INDUCTOR_EVENT = "## Call CompiledFxGraph"
_COMPILED_EVENTS = INDUCTOR_EVENT, "TensorExpr"  # What is left of these is fused code, which has no events.
_ANCHOR = "graphprof"
_autograd: Any = torch._C._autograd
_profiler: Any = torch._C._profiler
_kineto = threading.Lock()


class Event(Struct, gc=False):
    """An event of torch's profiler. Its times are those of `time.time_ns`."""

    name: str
    start: int
    end: int
    device_ns: int = 0  # Of the kernels that it launched itself.


class Executed(Struct, gc=False):
    """One execution of an op."""

    name: str
    start: int
    end: int
    own_ns: int  # On the host, less the ops that it ran as.
    is_outermost: bool
    device_ns: int = 0
    events: int = 1  # Its own and those inside it that belong to no other op. Recording each took some time.


class Recorder:
    """Records this thread's ops from `start` until `stop`, which must be called on the same thread."""

    def __init__(self) -> None:
        self._profile: Any = None
        self._anchor_ns = 0

    @property
    def sees_device(self) -> bool:
        return self._profile is not None

    def start(self, device: str) -> None:
        """device: the kind that the model is on, such as "cuda", or "" for the host alone."""
        wants_kineto = device or not hasattr(_autograd, "_enable_profiler_legacy")
        if wants_kineto and not torch.autograd.profiler._is_profiler_enabled and _kineto.acquire(blocking=False):
            try:
                on_device: dict[str, Any] = {"use_device": device} if device not in ("", "cpu") else {}
                self._profile = torch.autograd.profiler.profile(use_kineto=True, **on_device).__enter__()
            except BaseException:
                _kineto.release()
                raise
        else:
            config = _profiler.ProfilerState.CPU, *[False] * 5, _profiler._ExperimentalConfig()
            _autograd._enable_profiler_legacy(_profiler.ProfilerConfig(*config))
            for _ in range(2):  # Its events have no absolute times. The first anchor warms up for the second.
                with _profiler._RecordFunctionFast(_ANCHOR):
                    self._anchor_ns = time.time_ns()

    def stop(self) -> Callable[[], list[Event]]:
        """Gives a function that reads the events, which takes longer and can be left for later."""
        if (profile := self._profile) is None:
            lists, anchor_ns = _autograd._disable_profiler_legacy(), self._anchor_ns
            return lambda: _paired(lists, anchor_ns)
        try:
            profile.__exit__(None, None, None)
        finally:
            _kineto.release()
        return lambda: with_kernels(profile.kineto_results.events())


def is_recording() -> bool:
    """A thread can have one recorder, ours or the user's."""
    return _autograd._profiler_enabled()


def _paired(lists: list[list[Any]], anchor_ns: int) -> list[Event]:
    """There is a list for this thread, and one for each of torch's own that has worked for it."""
    anchors = next(found for events in lists if (found := [e for e in events[:5] if e.name() == _ANCHOR]))
    since, events = anchors[-1].cpu_elapsed_us, []
    begun: dict[int, Event] = {}
    for event in (event for events in lists for event in events):
        if (kind := event.kind()) == "push":
            begun[event.handle()] = Event(event.name(), anchor_ns + int(since(event) * 1000), 0)
        elif kind == "pop" and (whole := begun.pop(event.handle(), None)):
            whole.end = anchor_ns + int(since(event) * 1000)
            events.append(whole)
    return events


def with_kernels(raw: Iterable[Any]) -> list[Event]:
    """Kineto's events on the host. A kernel is linked to the op that launched it, as is the call of the driver."""
    on_host: dict[int, Event] = {}
    launched: Counter[int] = Counter()
    host = _autograd.DeviceType.CPU
    for event in raw:
        if event.device_type() != host:
            if not event.is_user_annotation():
                launched[event.linked_correlation_id()] += event.duration_ns()
        elif not event.linked_correlation_id() and event.correlation_id():
            on_host.setdefault(event.correlation_id(), Event(event.name(), event.start_ns(), event.end_ns()))
    for id in launched.keys() & on_host.keys():
        on_host[id].device_ns = launched[id]
    return list(on_host.values())


@cache
def _op_of(event_name: str) -> tuple[str, bool] | None:
    """An op's name, and whether the ops inside it count apart. None for a label, such as a function's name."""
    if event_name.startswith(_COMPILED_EVENTS):
        return COMPILED, True
    namespace, _, name = event_name.partition("::")
    if not (namespace.isidentifier() and name.isidentifier()) or namespace == "profiler":
        return None
    try:
        packet = getattr(getattr(torch.ops, namespace), name)
        overloads = [getattr(packet, overload) for overload in packet.overloads()]
    except (AttributeError, RuntimeError):
        return None
    # An event does not tell the overload. Those that write into a given tensor often have a kernel when no other has.
    usual = [overload for overload in overloads if not any(arg.is_out for arg in overload._schema.arguments)]
    return rules.short_name(event_name), all(map(never_reaches_a_rule, usual or overloads))


def executed_ops(events: list[Event]) -> list[Executed]:
    """In the order that they began. What torch's intra-op threads record lies inside an op, and so is part of it."""
    events.sort(key=attrgetter("end"), reverse=True)
    events.sort(key=attrgetter("start"))
    ops: list[Executed] = []
    around: list[tuple[Executed, bool]] = []
    for event in events:
        while around and around[-1][0].end <= event.start:
            around.pop()
        outer, opens = around[-1] if around else (None, True)
        op = _op_of(event.name) if opens else None
        if op is None and outer is None and event.device_ns:  # A kernel that was launched by no op.
            op = COMPILED, True
        if op is not None:
            end = min(event.end, outer.end) if outer else event.end
            ops.append(Executed(op[0], event.start, end, end - event.start, outer is None, event.device_ns))
            around.append((ops[-1], op[1]))
            if outer:
                outer.own_ns -= end - event.start
        elif outer:
            outer.events += 1
            outer.device_ns += event.device_ns
    return ops
