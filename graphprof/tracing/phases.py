"""The phases of a generation, and where its figures are kept.

A timed phase is a span with no parent, on a path of its own below the call's. So it follows the device's clock and
crosses processes as any span does, and is in nobody's net time. `with_phases` moves its time to the call's path.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict, replace

from graphprof.core.merge import add_generations
from graphprof.core.recording import Generations, Timing
from graphprof.tracing.paths import DECODE, FIRST_PREFILL, LATER_PREFILL, PHASES, PathTable
from graphprof.tracing.span import OPEN, UNTIMED, Span
from graphprof.tracing.tracer import Tracer, next_id


def running_call(tracer: Tracer) -> Span | None:
    """The span that began it, and not one that only goes on with it through another method."""
    span = tracer.current.get()
    while span.route.site and span.id == span.parent.id:
        span = span.parent
    return span if tracer.active and span.route.site and span.is_running() else None


def _metered_call(span: Span) -> Any:
    """The meters' state, which this layer cannot import. None under any other listener."""
    return span.state if hasattr(span.state, "tally") else None


def add_generations_to(call: Span, paths: PathTable, added: Generations) -> None:
    if call.run.listener is None:
        paths.add_generations(call.route.path, added)
    elif metered := _metered_call(call):
        metered.tally.generations = add_generations([metered.tally.generations, added])


class Phases:
    """Those of one generation in `call`, for one tracer."""

    def __init__(self, tracer: Tracer, call: Span, since_call: bool) -> None:
        self._tracer, self.may_move = tracer, True
        self._start(call, since_call)

    def _start(self, call: Span, since_call: bool) -> None:
        self._call = call
        self._phase, self._span = FIRST_PREFILL, self._open(FIRST_PREFILL, call.start if since_call else None)
        self._metered = metered = _metered_call(call)
        self._earlier = 0, 0  # The work of a generator's earlier steps.
        self._seen = self._work_so_far() if metered and not since_call else (0, 0)
        self._work = Generations()

    def _open(self, phase: str, start: int | None = None) -> Span | None:
        tracer, call = self._tracer, self._call
        if call.run.listener or call.route.site is None or not tracer.active:
            return None
        route, start = tracer.paths.route(call.route, call.route.site, phase), start or tracer.clock()
        tracer.log.spans.append(span := Span(route, next_id(), tracer.idle, call.run, call.track, start))
        return span

    def _close(self, output: object) -> None:
        if self._span and self._span.end == OPEN:
            clock = self._tracer.clock  # A device's is told the output, which shows whose work to wait for.
            self._span.end = clock() if clock is self._tracer.host else clock(output)  # type: ignore[call-arg]
        self.count_work()

    def _work_so_far(self) -> tuple[int, int]:
        """MACs and moved bytes. A call's own lack those of its open children, and a generator's steps have one each."""
        open_calls = []
        for span in self._tracer.current.get().lineage():
            if span.id != span.parent.id and (metered := _metered_call(span)):
                if span.id != self._call.id:
                    open_calls.append(metered)
                    continue
                if metered is not self._metered:
                    self._earlier = self._earlier[0] + self._metered.macs, self._earlier[1] + self._metered.moved_bytes
                    self._metered = metered
                break
        else:
            open_calls = []
        calls = [self._metered, *open_calls]
        return self._earlier[0] + sum(c.macs for c in calls), self._earlier[1] + sum(c.moved_bytes for c in calls)

    def count_work(self) -> None:
        """Give the phase what has been metered since the last time."""
        if self._metered is None:
            return
        before, self._seen = self._seen, self._work_so_far()
        macs, moved = self._seen[0] - before[0], self._seen[1] - before[1]
        decoding = Generations(decode_macs=macs, decode_moved_bytes=moved)
        self._work = add_generations(
            [self._work, decoding if self._phase == DECODE else Generations(prefill_macs=macs)]
        )

    def begin(self, phase: str, output: object = None) -> None:
        call = running_call(self._tracer) if self._phase == FIRST_PREFILL and self.may_move else None
        if call and call.route.model != self._call.route.model and "generate" in call.route.methods:
            self.end(Generations())  # Its model was found only as it ran, and has a call of its own since.
            self._start(call, True)
        self._close(output)
        self._phase, self._span = phase, self._open(phase)

    def end(self, counts: Generations) -> None:
        """One that made no token is left out."""
        if self._phase == FIRST_PREFILL and self._span:
            self._span.flags = UNTIMED
        self._close(None)
        if self._phase != FIRST_PREFILL:
            add_generations_to(self._call, self._tracer.paths, add_generations([counts, self._work]))


def scaled(generations: Generations, factor: float, time_factor: float) -> Generations:
    """For `factor` times as many of them, which took `time_factor` times as long in all."""
    if not (count := max(generations.counted, generations.followed)):
        return generations
    factor = max(round(count * factor), 1) / count
    fields = asdict(generations).items()
    return Generations(**{f: round(value * (time_factor if f.endswith("_ns") else factor)) for f, value in fields})


def with_phases(paths: PathTable, timings: Mapping[int, Timing]) -> Mapping[int, Timing]:
    """The timings with their generations, and without the phases' own paths."""
    phases = {(key.parent, key.shapes): at for at, key in enumerate(paths.snapshot()) if key.shapes in PHASES}
    if not (phases or paths.generations):
        return timings
    result, hidden = dict(timings), {key: timings[at].durations for key, at in phases.items() if at in timings}
    for path in phases.values():
        result.pop(path, None)
    for path, found in dict(paths.generations).items():
        if (timing := result.get(path)) is None:
            continue
        if found.followed > found.local and timing.streams:
            found = replace(found, first_token_ns=timing.first_item_ns * found.followed // timing.streams)
        if found.local:
            # Counts come as a generation ends, and times once its run has.
            if not (first := hidden.get((path, FIRST_PREFILL))) or not first.samples:
                continue
            finished = min(first.samples, found.local)
            later, decode = (getattr(hidden.get((path, phase)), "sum_ns", 0) for phase in (LATER_PREFILL, DECODE))
            first_ns, share = first.sum_ns * finished // first.samples, finished / found.local
            times = Generations(first_token_ns=first_ns, prefill_ns=first_ns + later, decode_ns=decode)
            found = add_generations([scaled(found, share, share), times])
        result[path] = replace(timing, generations=found)
    return result
