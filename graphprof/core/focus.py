"""Re-rooting a recording at one of its nodes."""

from __future__ import annotations

from msgspec.structs import replace

from graphprof.core.analysis import Analysis
from graphprof.core.critical import critical_from
from graphprof.core.graph import reachable
from graphprof.core.merge import PathTree, renumber_ops
from graphprof.core.recording import NO_PARENT, Recording, Run


def focus(analysis: Analysis, root: int) -> Recording:
    """Keep the calls of `root` and all below them. Per-run figures stay per run of the whole pipeline.

    Calls that were in no run are dropped, unless the node had no others.
    """
    recording = analysis.recording
    tops = analysis.outermost.intersection(analysis.counted(analysis.paths_of[root]))
    critical = critical_from(analysis, tops)
    called = {root, *(analysis.node_of[index] for index in critical)}
    held = [
        [child for child in node.declares if (index, child) not in analysis.dag.cycles]
        for index, node in enumerate(recording.nodes)
    ]
    kept_nodes = reachable(called, ((node, child) for node, children in enumerate(held) for child in children))
    moved = {old: new for new, old in enumerate([root, *sorted(kept_nodes - {root})])}

    tree = PathTree()
    placed: dict[int, int] = {}
    divisors: dict[int, int] = {}
    old_roots = _old_roots(analysis)
    for index, critical_ns in critical.items():
        path, is_top = recording.paths[index], index in tops
        timing = replace(path.timing, critical_ns=critical_ns, overhead_ns=0 if is_top else path.timing.overhead_ns)
        metering = replace(renumber_ops(path.metering, moved), under=old_roots[index] if is_top else "")
        parent = NO_PARENT if is_top else placed[path.parent]
        placed[index] = tree.add(replace(path, parent=parent, node=moved[path.node], timing=timing, metering=metering))
        divisors[placed[index]] = analysis.run_unit // analysis.scale[index] if index in tops else 0
    paths = [replace(p, metering=replace(p.metering, runs=divisors[at])) for at, p in enumerate(tree.paths())]

    weights = []
    for weight in recording.weights or ():
        if kept := [(name, moved[at]) for name, at in zip(weight.names, weight.nodes, strict=True) if at in moved]:
            names, nodes = zip(*kept, strict=True)
            weights.append(replace(weight, names=names, nodes=nodes))
    if tops and tops <= analysis.apart:  # They are the runs now.
        runs, metered_runs = (sum(calls[top] for top in tops) for calls in (analysis.calls, analysis.metered_calls))
        recording = replace(recording, runs=runs, metered_runs=metered_runs)
    dropped = {node.name for old, node in enumerate(recording.nodes) if old not in moved}
    return replace(
        recording,
        gaps=tuple(gap for gap in recording.gaps if gap.node not in dropped),
        nodes=tuple(replace(recording.nodes[old], declares=tuple(moved[c] for c in held[old])) for old in moved),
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
    several = len({*recording.roots, *(analysis.node_of[index] for index in analysis.top_paths)}) > 1
    for path in recording.paths:
        if path.parent != NO_PARENT:
            names.append(names[path.parent])
        else:
            names.append(path.metering.under or (recording.nodes[path.node].name if several else ""))
    return names


def _split(run: Run, tops: set[int], placed: dict[int, int]) -> list[Run]:
    """One run for each call of the new root."""
    parts: list[dict[int, int]] = []  # The spans of each new run, with their new positions.
    part_of: dict[int, dict[int, int]] = {}
    for span, (path, parent) in enumerate(zip(run.path, run.parent, strict=True)):
        if path in tops:
            parts.append({})
            part_of[span] = parts[-1]
        elif parent in part_of and path in placed:
            part_of[span] = part_of[parent]
        else:
            continue
        part_of[span][span] = len(part_of[span])
    return [
        replace(
            run,
            path=tuple(placed[run.path[span]] for span in spans),
            parent=tuple(spans.get(run.parent[span], NO_PARENT) for span in spans),
            start_ns=tuple(run.start_ns[span] for span in spans),
            end_ns=tuple(run.end_ns[span] for span in spans),
            net_ns=tuple(run.net_ns[span] for span in spans),
            track=tuple(run.track[span] for span in spans),
            failed=tuple(run.failed[span] for span in spans),
        )
        for spans in parts
    ]
