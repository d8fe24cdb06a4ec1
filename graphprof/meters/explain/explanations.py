"""All that one profiler's `explaining()` blocks have found, and what explaining costs on this machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import cache
from itertools import pairwise
from statistics import median

import torch
from msgspec.structs import replace

from graphprof.core.recording import Explanation, Recording
from graphprof.meters.dispatch import unwatched
from graphprof.meters.explain.division import Costs
from graphprof.meters.explain.explainer import Block, Explainer
from graphprof.meters.explain.optimes import Recorder, executed_ops
from graphprof.meters.explain.roofs import GivenRoofs, checked_roofs, roofs_for
from graphprof.patching.wrappers import wrap
from graphprof.tracing.devices import DeviceClock
from graphprof.tracing.paths import Site
from graphprof.tracing.tracer import Tracer

_OPS, _CALLS, _BATCHES = 2_000, 50, 5


class Explanations:
    def __init__(self, tracer: Tracer, find_devices: Callable[[], Collection[torch.device]]) -> None:
        self._tracer, self._find_devices = tracer, find_devices
        self._explainer = Explainer(tracer.current)
        self._sums, self._gaps = self._explainer.sums, self._explainer.gaps
        self._roofs: GivenRoofs | None = None
        self._has_op_threads = False

    def reset(self) -> None:
        self._sums.clear()
        self._gaps.clear()

    @contextmanager
    def block(self, roofs: object) -> Iterator[None]:
        self._roofs = checked_roofs(roofs) or self._roofs
        if isinstance(self._tracer.listener(), Block):
            yield
            return
        self._has_op_threads |= torch.get_num_threads() > 1
        explainer = self._explainer
        explainer.device = min({device.type for device in self._find_devices()} - {"cpu", "meta"}, default="")
        explainer.costs = _costs()
        with explainer.block() as block, self._tracer.listening(block):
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
        return Context().run(pool.submit, lambda: Costs(*_op_ns(), *_call_ns())).result()
    return Costs()


def _op_ns() -> tuple[float, float, float]:
    """The first three `Costs`. The loops are long, since now and then the recorder stalls to find more memory."""

    def each_ns() -> float:
        start = time.thread_time_ns()
        for _ in range(_OPS):
            torch.mul(tensor, tensor)
        return (time.thread_time_ns() - start) / _OPS

    tensor = torch.zeros(1, device="cpu")
    plain_ns, recorder = min(each_ns(), each_ns()), Recorder()
    recorder.start("")
    try:
        recorded_ns = each_ns()
    finally:
        ops = executed_ops(recorder.stop()())
    added_ns, op_ns = max(recorded_ns - plain_ns, 0), median(op.end - op.start for op in ops)
    usual_ns = median(later.start - op.start for op, later in pairwise(ops))
    inside_ns = min(max(usual_ns - plain_ns, 0), added_ns) / 2  # The stalls come between events.
    return added_ns, added_ns - inside_ns, max(recorded_ns - op_ns, 0)


def _call_ns() -> tuple[float, float]:
    """What an empty call seems to take in its own time, and in its caller's."""
    tracer = Tracer(DeviceClock(time.perf_counter_ns, "cpu", set))
    inner = wrap(tracer, Site(1, "call", is_model=True), lambda: None)
    outer = wrap(tracer, Site(0, "call", is_model=True), lambda: [inner() for _ in range(_CALLS)])
    explainer, batches = Explainer(tracer.current), []
    with explainer.block() as block, tracer.listening(block):
        for _ in range(_BATCHES):
            outer()
            batches.append(
                [explainer.sums.pop(path).explanation(has_op_threads=False).python_ns / _CALLS for path in (1, 0)]
            )
    tracer.stop()
    return median(batch[0] for batch in batches), median(batch[1] for batch in batches)
