"""Re-rooting a recording at one of its nodes."""

from __future__ import annotations

from typing import Any

from graphprof.core.analysis import Analysis
from graphprof.core.graph import reach
from graphprof.core.merge import PathTree, renumber_ops
from graphprof.core.recording import NO_PARENT, Path, Recording, Run


def focus(analysis: Analysis, root: int) -> Recording:
    """Keep the calls of `root` and all below them. Per-run figures stay per run of the whole pipeline."""
    recording = analysis.recording
    tops = {index for index in analysis.paths_of[root] if analysis.outermost[index]}
    inside = sorted(reach(tops, analysis.children))
    called = {root, *(recording.paths[index].node for index in inside)}
    held = [
        [child for child in node.declares if child in children]
        for node, children in zip(recording.nodes, map(set, analysis.dag.children), strict=True)
    ]
    moved = {old: new for new, old in enumerate([root, *sorted(reach(called, held) - {root})])}

    critical = _critical_ns(analysis, tops, inside)
    tree = PathTree()
    placed: dict[int, int] = {}
    divisors: dict[int, int] = {}
    old_roots = _old_roots(analysis)
    for index in inside:
        parent, node, shapes, timing, metering = recording.paths[index]
        timing = timing._replace(critical_ns=critical[index])
        metering = renumber_ops(metering, moved)._replace(under=old_roots[index] if index in tops else "")
        parent = NO_PARENT if index in tops else placed[parent]
        placed[index] = tree.add(Path(parent, moved[node], shapes, timing, metering))
        divisors[placed[index]] = analysis.run_unit // analysis.scale[index] if index in tops else 0
    paths = [p._replace(metering=p.metering._replace(runs=divisors[at])) for at, p in enumerate(tree.paths())]

    weights = []
    for weight in recording.weights or ():
        if kept := [(name, moved[at]) for name, at in zip(weight.names, weight.nodes, strict=True) if at in moved]:
            names, nodes = zip(*kept, strict=True)
            weights.append(weight._replace(names=names, nodes=nodes))
    return recording._replace(
        nodes=tuple(recording.nodes[old]._replace(declares=tuple(moved[c] for c in held[old])) for old in moved),
        roots=(0,),
        paths=tuple(paths),
        weights=tuple(weights) if analysis.weighed else None,
        timeline=tuple(part for run in recording.timeline for part in _split(run, tops, placed)),
        outside_ops=(),
        optimizer_bytes=None,
        allocator_peak_bytes=None,
        rank_ns=tuple(tuple(rank[old] for old in moved) for rank in recording.rank_ns),
    )


def _old_roots(analysis: Analysis) -> list[str]:
    """For each path, the root whose runs it is counted by. A lone root needs no name."""
    recording, names = analysis.recording, list[str]()
    several = len({*recording.roots, *(analysis.node_of[index] for index in analysis.root_paths)}) > 1
    for parent, node, _, _, metering in recording.paths:
        names.append(
            names[parent] if parent != NO_PARENT else metering.under or (recording.nodes[node].name if several else "")
        )
    return names


def _critical_ns(analysis: Analysis, tops: set[int], inside: list[int]) -> dict[int, int]:
    paths = analysis.recording.paths
    critical = {index: paths[index].timing.critical_ns for index in inside}
    if sum(critical.values()) == sum(paths[index].timing.total_ns for index in tops):
        return critical
    # The old root did not always wait for the new one: share its time out by what each caller waited for.
    for index in inside:
        timing = paths[index].timing
        if index in tops:
            critical[index] = timing.total_ns
        budget = critical[index]
        for child in analysis.children[index]:
            share = budget * paths[child].timing.waited_ns // max(timing.total_ns, 1)
            critical[child] = min(share, critical[index])
            critical[index] -= critical[child]
    return critical


def _split(run: Run, tops: set[int], placed: dict[int, int]) -> list[Run]:
    """One run for each call of the new root."""
    parts: list[list[tuple[Any, ...]]] = []
    position: dict[int, tuple[int, int]] = {}
    for span, (path, parent, *rest) in enumerate(zip(*run[3:], strict=True)):
        if path in tops:
            part, parent = len(parts), NO_PARENT
            parts.append([])
        elif parent in position and path in placed:
            part, parent = position[parent]
        else:
            continue
        position[span] = part, len(parts[part])
        parts[part].append((placed[path], parent, *rest))
    return [Run(run.started_ns, run.process, run.tracks, *zip(*part, strict=True)) for part in parts]
