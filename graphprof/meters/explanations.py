"""All that one profiler's `explaining()` blocks have found, and what explaining costs on this machine."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import cache

import torch
from msgspec.structs import replace

from graphprof.core.recording import Explanation, Gap, Recording
from graphprof.meters.dispatch import unwatched
from graphprof.meters.division import Costs, PathSum
from graphprof.meters.explaining import Explainer
from graphprof.meters.optimes import Recorder
from graphprof.meters.roofs import GivenRoofs, checked_roofs, roofs_for
from graphprof.patching.wrappers import wrap
from graphprof.tracing.devices import DeviceClock
from graphprof.tracing.paths import Site
from graphprof.tracing.tracer import Tracer

_CALLS, _BATCHES = 50, 5


class Explanations:
    def __init__(self, tracer: Tracer, find_devices: Callable[[], Collection[torch.device]]) -> None:
        self._tracer, self._find_devices = tracer, find_devices
        self._sums: dict[int, PathSum] = defaultdict(PathSum)
        self._gaps: set[Gap] = set()
        self._roofs: GivenRoofs | None = None
        self._has_op_threads = False

    def reset(self) -> None:
        self._sums.clear()
        self._gaps.clear()

    @contextmanager
    def block(self, roofs: object) -> Iterator[None]:
        self._roofs = checked_roofs(roofs) or self._roofs
        if isinstance(self._tracer.listener(), Explainer):
            yield
            return
        self._has_op_threads |= torch.get_num_threads() > 1
        device = min({device.type for device in self._find_devices()} - {"cpu", "meta"}, default="")
        explainer = Explainer(self._tracer, self._sums, self._gaps, _costs(), device)
        with explainer.block(), self._tracer.listening(explainer):
            yield

    def by_path(self) -> dict[int, Explanation]:
        found = {
            path: sums.explanation(has_op_threads=self._has_op_threads) for path, sums in self._sums.copy().items()
        }
        return {path: explanation for path, explanation in found.items() if explanation.calls}

    def completed(self, recording: Recording) -> Recording:
        with unwatched():
            roofs = roofs_for(recording.paths, self._roofs) if self._sums else ()
        return replace(recording, roofs=roofs, gaps=(*recording.gaps, *sorted(self._gaps.copy())))


@cache
def _costs() -> Costs:
    """On a thread of its own, where no profiler, meter or call is open."""
    with suppress(RuntimeError), ThreadPoolExecutor(1) as pool:
        return Context().run(pool.submit, lambda: Costs(_event_ns(), *_call_ns())).result()
    return Costs()


def _event_ns() -> float:
    def best_ns() -> float:
        times = []
        for _ in range(_BATCHES):
            start = time.perf_counter_ns()
            for _ in range(_CALLS):
                tensor.neg_()
            times.append(time.perf_counter_ns() - start)
        return min(times) / _CALLS

    tensor = torch.zeros(1, device="cpu")
    plain_ns, recorder = best_ns(), Recorder("")
    try:
        recorded_ns = best_ns()
    finally:
        events = recorder.stop()()
    return max(recorded_ns - plain_ns, 0) / (len(events) // (_BATCHES * _CALLS))


def _call_ns() -> tuple[float, float]:
    """What an empty call seems to take in its own time, and in its caller's."""
    tracer = Tracer(DeviceClock(time.perf_counter_ns, "cpu", set))
    inner = wrap(tracer, Site(1, "call", is_model=True), lambda: None)
    outer = wrap(tracer, Site(0, "call", is_model=True), lambda: [inner() for _ in range(_CALLS)])
    sums: dict[int, PathSum] = defaultdict(PathSum)
    explainer, batches = Explainer(tracer, sums, set(), Costs(), ""), []
    with tracer.listening(explainer):
        for _ in range(_BATCHES):
            outer()
            batches.append([sums.pop(path).explanation(has_op_threads=False).python_ns / _CALLS for path in (1, 0)])
    tracer.stop()
    return min(batch[0] for batch in batches), min(batch[1] for batch in batches)
