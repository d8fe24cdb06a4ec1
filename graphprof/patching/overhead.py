"""What recording each kind of call costs on this machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context
from functools import lru_cache, partial

from graphprof.patching.threads import Handoff, follow
from graphprof.patching.wrappers import wrap
from graphprof.tracing.aggregates import Costs
from graphprof.tracing.devices import DeviceClock
from graphprof.tracing.objects import Function
from graphprof.tracing.paths import Site
from graphprof.tracing.span import Clock
from graphprof.tracing.tracer import Tracer

_CALLS, _BATCHES = 25, 4


def _call() -> None:
    return None


async def _coroutine() -> None:
    return None


def _generator() -> Iterator[None]:
    while True:
        yield


def _await(function: Function) -> None:
    with suppress(StopIteration):
        function().send(None)


def _best_ns(clock: Clock, work: Callable[[], object]) -> int:
    times = []
    for _ in range(_BATCHES):
        start = clock()
        for _ in range(_CALLS):
            work()
        times.append((clock() - start) // _CALLS)
    return min(times)


def _measure(clock: Clock) -> Costs:
    tracer = Tracer(DeviceClock(clock, "cpu", set))

    def added_ns(function: Function, drive: Callable[[Function], Callable[[], object]]) -> int:
        wrapper = wrap(tracer, Site(1, "call", is_model=True), function)
        return max(_best_ns(clock, drive(wrapper)) - _best_ns(clock, drive(function)), 0)

    def measure() -> Costs:
        plain = added_ns(_call, lambda function: function)
        return Costs(
            plain=plain,
            awaited=added_ns(_coroutine, lambda function: partial(_await, function)),
            step=added_ns(_generator, lambda function: function().__next__),
            job=plain + _best_ns(clock, lambda: Handoff(_call)()),
        )

    unfollow = follow(tracer)
    try:
        return Context().run(wrap(tracer, Site(0, "call", is_model=True), measure))
    finally:
        tracer.stop()
        unfollow()


_measure_once = lru_cache(maxsize=1)(_measure)


def recording_costs(clock: Clock) -> Costs:
    """With warm caches, so the least that it costs. On a clock that stands still, such as a test's, it is free."""
    return Costs() if len({clock() for _ in range(_CALLS)}) == 1 else _measure_once(clock)
