"""A report's ops under the machine's roofs, as points to plot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.errors import check_choice
from graphprof.core.record import add_up
from graphprof.core.recording import NO_PARENT, Roof
from graphprof.core.roofline import Cause, OpSplit, split_ops
from graphprof.core.totals import Results
from graphprof.core.words import some
from graphprof.views import captions
from graphprof.views.grid import Grid
from graphprof.views.style import Style

_SLIGHT = 0.005  # Of the ops' time. Smaller points would only stretch the axes.
_NO_TIMES = "a roofline needs the times of ops: use graphprof.explain(), or run inside profiler.explaining()"


class Spot(NamedTuple):
    label: str
    intensity: float  # FLOPs for each byte moved.
    flops_per_s: float
    share: float  # Of the time of all ops.
    bound: Cause | None


class Roofline(NamedTuple):
    spots: list[Spot]  # The largest first.
    bytes_per_s: float
    flops_per_s: dict[str, float]  # By dtype.
    notes: list[str]


def make_roofline(results: Results, by: str, device: str | None) -> Roofline:
    """A point for each op of each stage, or for each node. The device is by default the one with most op time."""
    check_choice("by", by, ("op", "node"))
    analysis, roofs = results.analysis, results.analysis.roofs
    paths = analysis.counted(range(len(analysis.node_of)))
    timed = [(at, op) for at in paths for op in split_ops(analysis.recording.paths[at], roofs) if op.split.ns > 0]
    device_ns = Counter[str]()
    for _, op in timed:
        device_ns.update({op.roof.device: round(op.split.ns)} if op.roof and _can_be_placed(op) else {})
    if not device_ns:
        raise ValueError(_why_empty(results, [op for _, op in timed]))
    device = device_ns.most_common(1)[0][0] if device is None else device
    check_choice("device", device, device_ns)

    placed = [(at, op, op.roof) for at, op in timed if op.roof and op.roof.device == device and _can_be_placed(op)]
    stages, whole_ns = _stages(analysis), sum(op.split.ns for _, op in timed)
    has_stages = len({stages[at] for at, _, _ in placed}) > 1
    groups: dict[tuple[str, str], list[OpSplit]] = {}
    for at, op, _ in placed:
        label = f"{stages[at]}: {_short(op.name)}" if has_stages else _short(op.name)
        key = (label, op.dtype) if by == "op" else (analysis.recording.nodes[analysis.node_of[at]].name, "")
        groups.setdefault(key, []).append(op)
    repeats = Counter(label for label, _ in groups)
    spots = [
        _spot(analysis, f"{label}, {dtype}" if repeats[label] > 1 else label, ops, whole_ns)
        for (label, dtype), ops in groups.items()
    ]
    spots.sort(key=lambda spot: -spot.share)
    spots = [spot for spot in spots if spot.share >= min(_SLIGHT, spots[0].share / 50)]

    used = sorted({roof for _, _, roof in placed})
    rates = {roof.dtype: roof.macs_per_s * analysis.recording.flops_per_mac for roof in used}
    roofline = Roofline(spots, used[0].bytes_per_s, rates, [])
    missing = [op for _, op in timed if not (op.roof and op.roof.device == device and _can_be_placed(op))]
    return roofline._replace(notes=_notes(results, roofline, used[0], missing, whole_ns))


def _can_be_placed(op: OpSplit) -> bool:
    """Logarithmic axes have no place for zero."""
    return bool(op.split.at_roof and op.moved_bytes and op.macs + op.other_flops > 0)


def _why_empty(results: Results, ops: Sequence[OpSplit]) -> str:
    if not ops:
        return "the explained calls ran no torch op to plot" if results.analysis.explained else _NO_TIMES
    if not results.analysis.metered:
        return "a roofline needs the counts of ops: run the model inside profiler.metering() too"
    if any(results.analysis.roofs.of(roof.device, roof.dtype) is None for roof in results.recording.roofs):
        return "the report is merged from machines or thread counts with different roofs: plot each part by itself"
    return "no timed op has FLOPs, moved bytes and a roof, so there is nothing to plot"


def _stages(analysis: Analysis) -> list[str]:
    """For each path, the stage that the root called, or the root."""
    names: list[str] = []
    for node, parent in zip(analysis.node_of, analysis.parent_of, strict=True):
        is_own = parent == NO_PARENT or (analysis.parent_of[parent] == NO_PARENT and node in analysis.stages)
        names.append(analysis.recording.nodes[node].name if is_own else names[parent])
    return names


def _short(op: str) -> str:
    if op.startswith("_scaled_dot_product") and "backward" not in op:
        return "attention"
    return op.strip("_").removeprefix("native_").removesuffix("_with_indices")


def _spot(analysis: Analysis, label: str, ops: Sequence[OpSplit], whole_ns: float) -> Spot:
    split = add_up([op.split for op in ops])
    flops = sum(analysis.flops(op.macs, op.other_flops) for op in ops)
    moved = sum(op.moved_bytes or 0 for op in ops)
    return Spot(label, flops / moved, 1e9 * flops / split.ns, split.ns / whole_ns, split.bound)


def _notes(results: Results, roofline: Roofline, roof: Roof, missing: Sequence[OpSplit], whole_ns: float) -> list[str]:
    notes = ["Areas and percentages are shares of the time in ops."]
    if any(spot.flops_per_s > spot.intensity * roofline.bytes_per_s for spot in roofline.spots):
        notes.append("A point above the slope found its data in a cache.")
    missing_ns = Counter[str]()
    for op in missing:
        missing_ns[_short(op.name)] += round(op.split.ns)
    if (share := missing_ns.total() / whole_ns) >= 0.03:
        names = some(name for name, _ in missing_ns.most_common())
        notes.append(f"Ops that are not shown, for lack of FLOPs or a roof, take {share:.0%}: {names}.")
    if roof.given:
        notes.append("The roofs are given, not measured.")
    grid = captions.annotated(Grid([], [], Style(), caption="FLOP"), {"": results})
    return [*notes, *(line for line in grid.conditions if line.startswith(("Measured", "1 MAC"))), *grid.caveats]
