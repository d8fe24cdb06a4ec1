"""The findings about a cause in a stage: for each cause, the evidence and what usually helps."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from graphprof.core.hotspots import hottest
from graphprof.core.record import add_up
from graphprof.core.roofline import COMPILED, Cause, OpSplit
from graphprof.findings.latency import MOST, MUCH, NEARLY_ALL, NO_ROOF, Finding, Latency, of_roof
from graphprof.findings.places import Place, Places
from graphprof.views.entries import Entry
from graphprof.views.units import human

_OF_A_STAGE = 3
_SLOW_DTYPE = 2  # Times slower than float32.
_OF_IMAGES = re.compile("conv|pool|upsample")
_NEVER_WAITS = ("torch/nn/modules/", "torch/nn/functional.py", "torch/_tensor.py")
_OF_ACTIVATIONS = re.compile("conv|bmm|attention")  # Products whose bytes grow with the batch.


class Case(NamedTuple):
    """What a cause has to its name in one place."""

    latency: Latency
    place: Place
    ops: Sequence[tuple[OpSplit, float]]  # Each with its share of the latency under this cause.
    share: float

    def main_ops(self) -> str:
        """Such as "mostly add and mul": the one or two that have most of the time, or else the largest."""
        by_name = Counter[str]()
        for op, share in self.ops:
            by_name[op.name] += share  # type: ignore[assignment]
        ranked, whole = by_name.most_common(2), sum(by_name.values())
        named = ranked[:1] if ranked[0][1] >= NEARLY_ALL * whole else ranked
        lead = "mostly" if sum(share for _, share in named) > MOST * whole else "led by"
        return f"{lead} {' and '.join(name for name, _ in named)}"

    def roof(self, cause: str, what: str) -> str:
        bound = [op for op, _ in self.ops if op.split.bound == cause]
        if not bound or (pct := add_up([op.split for op in bound]).roof_pct) is None:
            return ""
        return of_roof(pct, any(op.roof and op.roof.given for op in bound), what)

    def prefill(self) -> str:
        """Such as "the prefill is 80% of its time", if that is much of it."""
        timings = [self.latency.paths[path].timing for path in self.place.stage.paths]
        part = sum(t.generations.prefill_ns for t in timings) / (sum(t.total_ns for t in timings) or 1)
        whose = "its" if self.place.node == self.place.stage.name else f"{self.place.stage.name}'s"
        return f"the prefill is {min(part, 1):.0%} of {whose} time" if part > MUCH else ""


def _compute(case: Case) -> tuple[str, str]:
    largest = max(case.ops, key=lambda item: item[1])[0]
    evidence = f"bound by compute, {case.main_ops()}{case.roof('compute', f'{largest.dtype} peak')}"
    usual = largest.roof and case.latency.roofs.of(largest.roof.device, "float32")
    if largest.roof and usual and (slower := usual.macs_per_s / largest.roof.macs_per_s) >= _SLOW_DTYPE:
        return evidence, f"That peak is {slower:.0f} times lower than float32's, so float32 usually helps"
    if prefill := case.prefill():
        evidence += f"; {prefill}"
        # An image or a sound has a fixed size, however short the prompt is.
        if not any("float" in case.latency.paths[path].metering.input_shape for path in case.place.stage.paths):
            return evidence, "A shorter prompt, or a cache of its fixed start, usually helps"
    return evidence, "A smaller model or input, quantization or faster hardware usually helps"


def _memory(case: Case) -> tuple[str, str]:
    moved = sum(op.moved_bytes or 0 for op, _ in case.ops if op.split.bound == "memory") / case.latency.explained_runs
    evidence = f"bound by memory, {case.main_ops()}" + f": {human(moved, 'B')} moved in a run" * bool(moved)
    evidence += case.roof("memory", "bandwidth")
    if sum(share for op, share in case.ops if op.macs and not _OF_ACTIVATIONS.search(op.name)) > MOST * case.share:
        return evidence, "Smaller weights or a larger batch usually help"
    return evidence, "Fusing the ops with torch.compile, fewer copies or a smaller dtype usually helps"


def _overhead(case: Case) -> tuple[str, str]:
    evidence = "the overhead of calling ops and layers"
    if small := [(op, share) for op, share in case.ops if op.split.bound == "overhead"]:
        calls, ns = sum(op.calls for op, _ in small), sum(op.split.overhead for op, _ in small)
        each = human(ns * case.share / sum(share for _, share in small) / calls / 1e9, "s")
        evidence = f"the overhead of small ops, {case.main_ops()}: "
        evidence += f"{calls / case.latency.explained_runs:,.0f} in a run, at {each} each with the Python round them"
    return evidence, "Fewer and larger ops, a larger batch or torch.compile usually help"


def _hot_spot(case: Case, waiting: bool) -> str:
    spot = hottest(case.latency.analysis, case.place.paths, waiting)
    if spot is None:
        return ""
    pct = 100 * spot.critical_ns / (case.latency.analysis.root_ns or 1)
    part = f" ({pct:.0f}% of the latency)" if pct < NEARLY_ALL * case.share else ""
    return f", with the most{part} in {spot.describe()}"


def _python(case: Case) -> tuple[str, str]:
    evidence = f"Python and other code outside torch's ops{_hot_spot(case, False)}"
    return evidence, "Doing that work once, vectorizing it or compiling it usually helps"


def _waiting(case: Case) -> tuple[str, str]:
    spot = hottest(case.latency.analysis, case.place.paths, waiting=True)
    if spot and spot.file.startswith(_NEVER_WAITS):
        evidence = "waiting between its ops, as for the GIL while other threads run"
        return evidence, "Fewer threads, batching their calls together, or more processes usually help"
    evidence = f"waiting, off the processor{_hot_spot(case, True)}"
    return evidence, "Caching what it waits for, or overlapping the wait with other work, usually helps"


def _no_roof(case: Case) -> tuple[str, str]:
    if sum(share for _, share in case.ops) < MOST * case.share:
        return "computing outside torch's ops", "That runtime's own profiler can say more"
    if not any(case.latency.analysis.metered_calls[path] for path in case.place.paths):
        return f"in ops, {case.main_ops()}", "A run inside profiler.metering() would show what bounds them"
    largest = max(case.ops, key=lambda item: item[1])[0].name
    if largest == COMPILED:
        return "in compiled kernels, whose ops cannot be timed apart", "Explaining it uncompiled can say more"
    layout = "The channels_last layout" if _OF_IMAGES.search(largest) else "Another algorithm, dtype or layout"
    return f"in large ops that no roof explains, {case.main_ops()}", f"{layout} usually helps"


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
            ops = list(latency.ops(place.paths, name))
            share = latency.take(place.paths, [name])
            evidence, remedy = words(Case(latency, place, ops, share))
            where = f", chiefly in {place.inside}," if place.inside else ""
            cause = "compute" if name == NO_ROOF else cast(Cause, name)
            text = f"{place.node}: {latency.words(share)}{where} is {evidence}. {remedy}."
            stages.setdefault(place.stage, []).append(Finding(place.node, cause, share, text))
    # Any large model has some of every cause, and the other stages deserve their place.
    by_stage = [sorted(found, key=lambda finding: -(finding.share_pct or 0)) for found in stages.values()]
    return [finding for found in by_stage for finding in found[:_OF_A_STAGE]]
