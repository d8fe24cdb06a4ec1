"""Adding recordings together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from graphprof.core.durations import pool
from graphprof.core.record import add_alike, add_up
from graphprof.core.recording import (
    NO_PARENT,
    Explanation,
    Generations,
    Metering,
    Node,
    OpCount,
    Path,
    Recording,
    Timing,
    Values,
    Weight,
)

_KEPT_SPANS = 500_000
_NO_GENERATIONS, _UNEXPLAINED = Generations(), Explanation()


def add_timings(timings: Sequence[Timing]) -> Timing:
    if not timings:
        return Timing()
    generations = add_generations(timing.generations for timing in timings)
    return add_up(timings, durations=pool(timing.durations for timing in timings), generations=generations)


def add_generations(parts: Iterable[Generations]) -> Generations:
    filled = [part for part in parts if part != _NO_GENERATIONS]
    return add_up(filled) if len(filled) > 1 else filled[0] if filled else _NO_GENERATIONS


def add_explanations(parts: Sequence[Explanation]) -> Explanation:
    if parts.count(_UNEXPLAINED) == len(parts):
        return _UNEXPLAINED
    ops = add_alike((op for part in parts for op in part.ops), "name")
    samples = add_alike((sample for part in parts for sample in part.samples), "function", "file", "line", "caller")
    return add_up(parts, ops=ops, samples=samples)


def add_values(parts: Iterable[Values | None]) -> Values | None:
    given = [part for part in parts if part is not None]
    if len(given) < 2:
        return given[0] if given else None
    states = {part.state for part in given}
    state = states.pop() if len(states) == 1 else "partial"
    elements, zeros = sum(part.elements for part in given), sum(part.zeros for part in given)
    nans, infs = sum(part.nans for part in given), sum(part.infs for part in given)
    finite = [(part, part.elements - part.nans - part.infs, part.mean) for part in given if part.mean is not None]
    if not finite:
        return Values(state, elements, zeros, nans, infs)
    total = sum(count for _, count, _ in finite)
    mean = math.fsum(count * own for _, count, own in finite) / total
    variance = math.fsum(count * ((part.variance or 0.0) + (own - mean) ** 2) for part, count, own in finite) / total
    low, high = min(part.min or 0.0 for part, _, _ in finite), max(part.max or 0.0 for part, _, _ in finite)
    return Values(state, elements, zeros, nans, infs, mean, variance, low, high)


def _add_ops(counts: Iterable[OpCount]) -> tuple[OpCount, ...]:
    ops: dict[tuple[object, ...], OpCount] = {}
    for op in counts:
        key = op.name, op.output_shape, op.known, op.outside, op.device
        if seen := ops.get(key):
            moved = None if seen.moved_bytes is None or op.moved_bytes is None else seen.moved_bytes + op.moved_bytes
            op = replace(
                seen,
                calls=seen.calls + op.calls,
                macs=seen.macs + op.macs,
                other_flops=seen.other_flops + op.other_flops,
                moved_bytes=moved,
            )
        ops[key] = op
    return tuple(ops.values())


def add_meterings(meterings: Sequence[Metering]) -> Metering:
    filled = [m for m in meterings if m.calls or m.ops or m.moves or m.generations != _NO_GENERATIONS]
    if len(filled) < 2:
        return filled[0] if filled else Metering()
    return replace(
        filled[0],
        calls=sum(metering.calls for metering in filled),
        runs=sum(metering.runs for metering in filled),
        ops=_add_ops(op for metering in filled for op in metering.ops),
        moves=_add_ops(op for metering in filled for op in metering.moves),
        output_bytes=sum(metering.output_bytes for metering in filled),
        peak_bytes=max(metering.peak_bytes for metering in filled),
        values=add_values(metering.values for metering in filled),
        patterns=add_up([metering.patterns for metering in filled]),
        generations=add_generations(metering.generations for metering in filled),
    )


def renumber_ops(metering: Metering, nodes: dict[int, int]) -> Metering:
    def renumbered(ops: Sequence[OpCount]) -> tuple[OpCount, ...]:
        return tuple(replace(op, after=nodes.get(op.after, NO_PARENT)) for op in ops)

    if not (metering.ops or metering.moves):
        return metering
    return replace(metering, ops=renumbered(metering.ops), moves=renumbered(metering.moves))


class PathTree:
    """Collects paths, adding up those with the same chain of nodes."""

    def __init__(self) -> None:
        self._index: dict[tuple[int, int, str, str], int] = {}
        self._parts: list[list[Path]] = []

    def add(self, path: Path) -> int:
        index = self._index.setdefault((path.parent, path.node, path.shapes, path.metering.under), len(self._parts))
        if index == len(self._parts):
            self._parts.append([])
        self._parts[index].append(path)
        return index

    def paths(self) -> tuple[Path, ...]:
        return tuple(
            replace(
                parts[0],
                timing=add_timings([part.timing for part in parts]),
                metering=add_meterings([part.metering for part in parts]),
                explanation=add_explanations([part.explanation for part in parts]),
            )
            if len(parts) > 1
            else parts[0]
            for parts in self._parts
        )


def merge(recordings: Sequence[Recording]) -> Recording:
    """Match nodes by name and add everything up. The order of `recordings` makes no difference."""
    if not recordings:
        raise ValueError("merge needs at least one report")
    if len({recording.flops_per_mac for recording in recordings}) > 1:
        raise ValueError("cannot merge reports that count FLOPs differently: their flops_per_mac differ")
    recordings = sorted(recordings, key=lambda recording: (recording.nodes, repr(recording.paths[:64])))
    index_of: dict[str, int] = {}
    nodes: list[Node] = []
    roots: dict[int, None] = {}
    weights: dict[str, Weight] = {}
    tree = PathTree()
    runs = []

    for recording in recordings:
        moved = {old: index_of.setdefault(node.name, len(index_of)) for old, node in enumerate(recording.nodes)}
        is_in_place = all(old == new for old, new in moved.items())  # As in replicas of one model.
        for old, node in enumerate(recording.nodes):
            if not is_in_place:
                node = replace(node, declares=tuple(moved[child] for child in node.declares))
            if moved[old] == len(nodes):
                nodes.append(node)
            elif nodes[moved[old]] != node:
                nodes[moved[old]] = _merge_node(nodes[moved[old]], node)
        roots.update(dict.fromkeys(moved[root] for root in recording.roots))
        for weight in recording.weights or ():
            if not is_in_place:
                weight = replace(weight, nodes=tuple(moved[node] for node in weight.nodes))
            if (kept := weights.setdefault(weight.names[0], weight)) != weight:
                weights[weight.names[0]] = _merge_weight(kept, weight)
        placed: list[int] = []
        for path in recording.paths:
            parent = NO_PARENT if path.parent == NO_PARENT else placed[path.parent]
            metering = path.metering if is_in_place else renumber_ops(path.metering, moved)
            placed.append(tree.add(replace(path, parent=parent, node=moved[path.node], metering=metering)))
        runs += [replace(run, path=tuple(placed[path] for path in run.path)) for run in recording.timeline]

    runs.sort()
    spans = sum(len(run.path) for run in runs)
    while spans > _KEPT_SPANS and len(runs) > 1:
        spans -= len(runs.pop(0).path)
    settings: dict[str, set[str]] = {}
    for recording in recordings:
        for key, value in recording.configuration:
            settings.setdefault(key, set()).update(value.split(" / "))

    return Recording(
        nodes=tuple(nodes),
        roots=tuple(roots),
        paths=tree.paths(),
        runs=sum(recording.runs for recording in recordings),
        metered_runs=sum(recording.metered_runs for recording in recordings),
        weights=tuple(weights.values()) if any(r.weights is not None for r in recordings) else None,
        timeline=tuple(runs),
        flops_per_mac=recordings[0].flops_per_mac,
        outside_ops=tuple(sorted({name for recording in recordings for name in recording.outside_ops})),
        attention=any(recording.attention for recording in recordings),
        made_up_input=any(recording.made_up_input for recording in recordings),
        optimizer_bytes=_largest(recording.optimizer_bytes for recording in recordings),
        allocator_peak_bytes=_largest(recording.allocator_peak_bytes for recording in recordings),
        configuration=tuple((key, " / ".join(sorted(values))) for key, values in settings.items()),
        other_workers=any(recording.other_workers for recording in recordings),
        gaps=tuple(sorted({gap for recording in recordings for gap in recording.gaps})),
        roofs=tuple(sorted({roof for recording in recordings for roof in recording.roofs})),
    )


def _largest(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _merge_node(kept: Node, other: Node) -> Node:
    if kept.type != other.type:
        raise ValueError(f"cannot merge different models: {kept.name!r} is a {kept.type} and a {other.type}")
    known = set(kept.declares)
    return replace(
        kept,
        declares=kept.declares + tuple(child for child in other.declares if child not in known),
        device=kept.device if kept.device == other.device else "various",
        replaced=kept.replaced or other.replaced,
        method=" / ".join(sorted({*kept.method.split(" / "), *other.method.split(" / ")} - {""})),
    )


def _merge_weight(kept: Weight, other: Weight) -> Weight:
    if kept.shape != other.shape:
        raise ValueError(f"cannot merge different models: {kept.names[0]!r} is {kept.shape} and {other.shape}")
    return replace(kept, used=kept.used or other.used)
