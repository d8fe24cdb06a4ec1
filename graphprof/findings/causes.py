"""The findings about a cause in a stage: for each cause, the evidence and what usually helps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from graphprof.core.hotspots import hottest
from graphprof.core.record import add_up
from graphprof.core.recording import Generations
from graphprof.core.roofline import Cause, OpSplit
from graphprof.findings.latency import NO_ROOF, Finding, Latency
from graphprof.findings.places import Place, Places
from graphprof.views.entries import Entry
from graphprof.views.units import human

_MUCH, _MOST, _NEARLY_ALL = 0.33, 0.5, 0.8
_OF_A_STAGE = 3
_SLOW_DTYPE = 2  # Times slower than float32.


class Case(NamedTuple):
    """What a cause has to its name in one place."""

    latency: Latency
    place: Place
    ops: Sequence[tuple[OpSplit, float]]  # Each with its share of the latency under this cause.
    timed: Generations
    metered: Generations

    def main_ops(self) -> str:
        """Such as "mostly add and mul": the one or two that have most of the time, or else the largest."""
        by_name = Counter[str]()
        for op, share in self.ops:
            by_name[op.name] += share  # type: ignore[assignment]
        ranked, whole = by_name.most_common(2), sum(by_name.values())
        named = ranked[:1] if ranked[0][1] >= _NEARLY_ALL * whole else ranked
        lead = "mostly" if sum(share for _, share in named) > _MOST * whole else "led by"
        return f"{lead} {' and '.join(name for name, _ in named)}"

    def roof(self, cause: str, what: str) -> str:
        bound = [op for op, _ in self.ops if op.split.bound == cause]
        if not bound or (pct := add_up([op.split for op in bound]).roof_pct) is None:
            return ""
        whose = "the given" if any(op.roof and op.roof.given for op in bound) else "this machine's"
        return f", at {pct:.0f}% of {whose} {what}" if pct < 100 else f", at or above {whose} {what}"

    def phase(self, name: str, ns: int) -> str:
        """Such as "decoding is 80% of its time", if that is much of it."""
        timings = [self.latency.paths[path].timing for path in self.place.stage.paths]
        part = ns / (sum(timing.total_ns for timing in timings) or 1)
        whose = "its" if self.place.node == self.place.stage.name else f"{self.place.stage.name}'s"
        return f"{name} is {min(part, 1):.0%} of {whose} time" if part > _MUCH else ""


def _compute(case: Case) -> tuple[str, str]:
    largest = max(case.ops, key=lambda item: item[1])[0]
    evidence = f"bound by compute, {case.main_ops()}{case.roof('compute', f'{largest.dtype} peak')}"
    usual = largest.roof and case.latency.roofs.of(largest.roof.device, "float32")
    if largest.roof and usual and (slower := usual.macs_per_s / largest.roof.macs_per_s) >= _SLOW_DTYPE:
        return evidence, f"That peak is {slower:.0f} times lower than float32's, so float32 usually helps"
    if prefill := case.phase("the prefill", case.timed.prefill_ns):
        return f"{evidence}; {prefill}", "A shorter prompt, or a cache of its fixed start, usually helps"
    return evidence, "A smaller model or input, quantization or faster hardware usually helps"


def _memory(case: Case) -> tuple[str, str]:
    roof, of_products = case.roof("memory", "bandwidth"), "Smaller weights or a larger batch usually help"
    if (decoding := case.phase("decoding", case.timed.decode_ns)) and case.metered.decode_moved_bytes:
        each = human(case.metered.decode_moved_bytes / (case.metered.decode_steps or 1), "B")
        return f"bound by memory{roof}: {decoding}, and moves {each} at each step", of_products
    moved = sum(op.moved_bytes or 0 for op, _ in case.ops if op.split.bound == "memory") / case.latency.explained_runs
    evidence = f"bound by memory, {case.main_ops()}" + f": {human(moved, 'B')} moved in a run" * bool(moved) + roof
    if sum(share for op, share in case.ops if op.macs) > _MOST * sum(share for _, share in case.ops):
        return evidence, of_products
    return evidence, "Fusing the ops with torch.compile, fewer copies or a smaller dtype usually helps"


def _overhead(case: Case) -> tuple[str, str]:
    small = [op for op, _ in case.ops if op.split.bound == "overhead"]
    evidence = "the overhead of calling ops and layers"
    if calls := sum(op.calls for op in small):
        each = human(sum(op.split.ns for op in small) / calls / 1e9, "s")
        evidence = f"the overhead of small ops: {calls / case.latency.explained_runs:,.0f} in a run, at {each} each"
    if decoding := case.phase("decoding", case.timed.decode_ns):
        return f"{evidence}, and {decoding}", "A larger batch, or a static cache with torch.compile, usually helps"
    return evidence, "Fewer and larger ops, a larger batch or torch.compile usually help"


def _hot_spot(case: Case, waiting: bool) -> str:
    spot = hottest(case.latency.analysis, case.place.paths, waiting)
    return f", with the most in {spot.describe()}" if spot else ""


def _python(case: Case) -> tuple[str, str]:
    evidence = f"Python and other code outside torch's ops{_hot_spot(case, False)}"
    return evidence, "Doing that work once, vectorizing it or compiling it usually helps"


def _waiting(case: Case) -> tuple[str, str]:
    evidence = f"waiting, off the processor{_hot_spot(case, True)}"
    return evidence, "Caching what it waits for, or overlapping the wait with other work, usually helps"


def _no_roof(case: Case) -> tuple[str, str]:
    if not case.ops:
        return "computing outside torch", "That runtime's own profiler can say more"
    if not any(case.latency.analysis.metered_calls[path] for path in case.place.paths):
        return f"in ops, {case.main_ops()}", "A run inside profiler.metering() would show what bounds them"
    return f"in large ops that no roof explains, {case.main_ops()}", "Another algorithm, dtype or layout usually helps"


_WORDS: dict[str, Callable[[Case], tuple[str, str]]] = {
    "compute": _compute,
    "memory": _memory,
    "overhead": _overhead,
    "python": _python,
    "waiting": _waiting,
    NO_ROOF: _no_roof,
}


def bottlenecks(latency: Latency) -> list[Finding]:
    if not latency.is_explained:
        return []
    places, stages = Places(latency), dict[Entry, list[Finding]]()
    for name, words in _WORDS.items():
        for place in places.of(name):
            stage = [latency.paths[path] for path in place.stage.paths]
            timed, metered = (add_up([getattr(p, part).generations for p in stage]) for part in ("timing", "metering"))
            evidence, remedy = words(Case(latency, place, list(latency.ops(place.paths, name)), timed, metered))
            share = latency.take(place.paths, [name])
            where = f", chiefly in {place.inside}," if place.inside else ""
            cause = "compute" if name == NO_ROOF else cast(Cause, name)
            text = f"{place.node}: {latency.words(share)}{where} is {evidence}. {remedy}."
            stages.setdefault(place.stage, []).append(Finding(place.node, cause, share, text))
    # Any large model has some of every cause, and the other stages deserve their place.
    by_stage = [sorted(found, key=lambda finding: -(finding.share_pct or 0)) for found in stages.values()]
    return [finding for found in by_stage for finding in found[:_OF_A_STAGE]]
