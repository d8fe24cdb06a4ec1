"""The sums and indexes that are derived once from a recording, for all its views."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from graphprof.core.errors import unknown
from graphprof.core.forest import Forest
from graphprof.core.graph import Dag, Edge
from graphprof.core.record import add_up
from graphprof.core.recording import NO_PARENT, Explanation, OpCount, Recording
from graphprof.core.roofline import Roofs, Split, as_timed, moved_bytes, split_path
from graphprof.core.runs import run_starters
from graphprof.core.weights import WeightSums, owned_params

Amount = TypeVar("Amount", int, float)


class Cost(Struct, frozen=True, gc=False):
    """The amounts that have exactly one owner."""

    ns: int = 0
    critical_ns: int = 0
    macs: int = 0
    flops: int = 0
    params: int = 0
    run_ns: int = 0  # The part of `ns` that was spent in runs.
    # How `ns` divides. They add up to it unless some of it is of calls that were never explained.
    op_ns: int = 0
    python_ns: int = 0
    wait_ns: int = 0
    split: Split | None = None  # The same by cause.

    @property
    def is_explained(self) -> bool:
        return self.op_ns + self.python_ns + self.wait_ns == self.ns


def add_costs(costs: Iterable[Cost]) -> Cost:
    ns = critical_ns = macs = flops = params = run_ns = op_ns = python_ns = wait_ns = 0
    splits = []
    for cost in costs:
        ns += cost.ns
        critical_ns += cost.critical_ns
        macs += cost.macs
        flops += cost.flops
        params += cost.params
        run_ns += cost.run_ns
        op_ns += cost.op_ns
        python_ns += cost.python_ns
        wait_ns += cost.wait_ns
        if cost.split:
            splits.append(cost.split)
    split = add_up(splits) if splits else None
    return Cost(ns, critical_ns, macs, flops, params, run_ns, op_ns, python_ns, wait_ns, split)


def _divided(net_ns: int, explanation: Explanation) -> tuple[int, int, int]:
    """The timed calls' net time, in the proportions of the explained calls. One too short to measure is Python."""
    if not explanation.calls:
        return 0, 0, 0
    whole = explanation.op_ns + explanation.python_ns + explanation.wait_ns
    if whole <= 0:
        return 0, net_ns, 0
    op_ns, busy_ns = (net_ns * part // whole for part in (explanation.op_ns, whole - explanation.wait_ns))
    return op_ns, busy_ns - op_ns, net_ns - busy_ns


class Sums:
    """Most of its lists have an entry for each path."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        parents = [path.parent for path in recording.paths]
        self.node_of = [path.node for path in recording.paths]
        self.timings = [path.timing for path in recording.paths]
        self.meterings = [path.metering for path in recording.paths]
        self.explanations = [as_timed(path) for path in recording.paths]
        self.calls = [timing.calls for timing in self.timings]
        self.total_ns = [timing.total_ns for timing in self.timings]
        self.metered_calls = [metering.calls for metering in self.meterings]
        self.parent_of = parents
        self.call_tree = Forest(parents)
        self.timed = any(self.calls) or any(self.total_ns)
        self.metered = recording.metered_runs > 0 or any(self.metered_calls)
        self.explained = any(explanation.calls for explanation in self.explanations)
        self.weighed = recording.weights is not None
        self.opaque_nodes = {index for index, node in enumerate(recording.nodes) if node.opaque}
        self.unweighed_nodes = {index for index, node in enumerate(recording.nodes) if node.opaque or node.replaced}
        self.overlaps = any(timing.net_ns != timing.critical_ns for timing in self.timings)
        self.paths_of = _group(self.node_of, len(recording.nodes))
        *self.children, self.top_paths = _group(parents, len(parents) + 1)
        starters = run_starters(recording)
        self.root_paths = [path for path in self.top_paths if self.node_of[path] in starters]
        self.apart_paths = [path for path in self.top_paths if self.node_of[path] not in starters]
        self.apart = set(self.call_tree.subtrees(self.apart_paths) if self.apart_paths else ())  # They are in no run.
        self.root_ns = sum(map(self.total_ns.__getitem__, self.root_paths))

        self.roofs = Roofs(recording.roofs)
        self._with_unseen_kernels = {gap.node for gap in recording.gaps if gap.kind in ("mkldnn", "unseen_kernel")}
        explained = (path for path, explanation in enumerate(self.explanations) if explanation.calls)
        self.explained_splits = {path: self._explained_split(path) for path in explained}
        self.run_unit, self.scale = self._scales()
        self.own = [self._own_cost(index) for index in range(len(parents))]
        self.macs_below = self.call_tree.sum_below(cost.macs for cost in self.own)
        self.flops_below = self.call_tree.sum_below(cost.flops for cost in self.own)

    def _own_cost(self, path: int) -> Cost:
        macs = other_flops = 0
        for op in self.meterings[path].ops:
            macs += op.macs
            other_flops += op.other_flops
        timing, scale = self.timings[path], self.scale[path]
        critical_ns, run_ns = (0, 0) if path in self.apart else (timing.critical_ns, timing.net_ns)
        parts = _divided(timing.net_ns, self.explanations[path])
        split = self.explained_splits[path].scaled_to(timing.net_ns) if path in self.explained_splits else None
        flops = self.flops(macs, other_flops)
        return Cost(timing.net_ns, critical_ns, macs * scale, flops * scale, 0, run_ns, *parts, split)

    def _explained_split(self, path: int) -> Split:
        """The net time of the path's explained calls, by cause."""
        nodes = self.recording.nodes
        layers = (at for at in (path, *self.children[path]) if nodes[self.node_of[at]].mode)
        layer_calls = sum(self.explanations[at].calls for at in layers)
        has_unseen_kernels = nodes[self.node_of[path]].name in self._with_unseen_kernels
        return split_path(self.recording.paths[path], self.roofs, layer_calls, has_unseen_kernels)

    def counted(self, paths: Sequence[int]) -> Sequence[int]:
        """Those that per-run figures are made of: the paths in runs or, if there are none, all."""
        return ([path for path in paths if path not in self.apart] or paths) if self.apart else paths

    def own_cost(self, paths: Sequence[int], params: int) -> Cost:
        counted = self.counted(paths)
        apart = {*paths} - {*counted} if counted is not paths else ()
        left_out = [replace(self.own[path], macs=0, flops=0) for path in apart]
        return add_costs([Cost(params=params), *map(self.own.__getitem__, counted), *left_out])

    def _scales(self) -> tuple[int, list[int]]:
        """A path's meters are per run of its own root. Counting in a fraction of a run keeps them whole."""
        root_runs: Counter[int] = Counter()
        for root in self.top_paths:
            root_runs[self.node_of[root]] += self.metered_calls[root]
        runs = {root: self.meterings[root].runs or root_runs[self.node_of[root]] or 1 for root in self.top_paths}
        unit, scale = math.lcm(*runs.values()), [1] * len(self.node_of)
        if len(set(runs.values())) > 1:
            for index in range(len(scale)):
                scale[index] = unit // runs[index] if index in runs else scale[self.parent_of[index]]
        return unit, scale

    def flops(self, macs: Amount, other_flops: Amount) -> Amount:
        return self.recording.flops_per_mac * macs + other_flops

    def op_cost(self, op: OpCount, path: int) -> Cost:
        scale = self.scale[path]
        return Cost(macs=op.macs * scale, flops=self.flops(op.macs, op.other_flops) * scale)

    def per_run(self, amount: int) -> float:
        whole, rest = divmod(amount, self.run_unit)
        return amount / self.run_unit if rest else whole

    def node_named(self, name: str) -> int:
        if name not in self.by_name:
            raise unknown("node", name, self.by_name)
        return self.by_name[name]

    @cached_property
    def by_name(self) -> dict[str, int]:
        return {node.name: index for index, node in enumerate(self.recording.nodes)}

    @cached_property
    def stages(self) -> set[int]:
        """The nodes that are models in their own right. The others are layers, and what only layers hold."""
        nodes, roots = self.recording.nodes, self.recording.roots  # Only a torch module has a mode.
        in_modules = {child for node in nodes if node.mode for child in node.declares}
        in_modules -= {child for node in nodes if not node.mode for child in node.declares}
        layers = {index for index in in_modules.difference(roots) if nodes[index].mode}
        of_stages = {child for index, node in enumerate(nodes) if index not in layers for child in node.declares}
        parts = {index for index in in_modules.difference(roots, of_stages) if nodes[index].type != "stage"}
        return set(range(len(nodes))) - layers - parts

    @cached_property
    def stage_of(self) -> list[int]:
        """For each path, its own node if that is a stage or has no caller, and else the nearest such node above it."""
        stages: list[int] = []
        for node, parent in zip(self.node_of, self.parent_of, strict=True):
            stages.append(node if parent == NO_PARENT or node in self.stages else stages[parent])
        return stages

    @cached_property
    def holders(self) -> set[int]:
        """The nodes that hold the weights of layers which have no node, as with `layers=0` or in a compiled model."""
        nodes = self.recording.nodes
        owned = ((weight.nodes[0], weight.names[0]) for weight in self.recording.weights or ())
        return {node for node, name in owned if "." in name.removeprefix(nodes[node].name + ".")}

    @cached_property
    def outermost(self) -> set[int]:
        """The paths that have no caller of the same node above them: recursion's time counts once."""
        return {path for paths in self.paths_of for path in self.call_tree.outermost(paths)}

    @cached_property
    def call_edges(self) -> dict[Edge, list[int]]:
        edges: dict[Edge, list[int]] = {}
        for index, node in enumerate(self.node_of):
            if (parent := self.parent_of[index]) != NO_PARENT:
                edges.setdefault((self.node_of[parent], node), []).append(index)
        return edges

    @cached_property
    def timed_flops_below(self) -> list[int]:
        """Without those of a backward pass that ran after the calls, and so in none of their times."""
        later = [[op for op in metering.ops if op.outside] for metering in self.meterings]
        own = (sum(self.op_cost(op, path).flops for op in ops) for path, ops in enumerate(later))
        return [flops - less for flops, less in zip(self.flops_below, self.call_tree.sum_below(own), strict=True)]

    @cached_property
    def moved_below(self) -> list[int | None]:
        """None where the bytes of any op below are unknown, and everywhere in a report from before they were kept."""
        own = [moved_bytes((*metering.ops, *metering.moves)) for metering in self.meterings]
        unknown = self.call_tree.sum_below(moved is None for moved in own) if any(own) else [1] * len(own)
        sums = self.call_tree.sum_below((moved or 0) * scale for moved, scale in zip(own, self.scale, strict=True))
        return [None if is_unknown else moved for moved, is_unknown in zip(sums, unknown, strict=True)]

    @cached_property
    def edges(self) -> list[Edge]:
        """From each node to those that it calls or declares, cycles included."""
        return [*self.dag.edges, *self.dag.cycles]

    @cached_property
    def dag(self) -> Dag:
        return Dag(self.recording.nodes, self.call_edges)

    @cached_property
    def weights(self) -> WeightSums:
        return WeightSums(self.recording.weights or (), self.dag)

    @cached_property
    def owned_params(self) -> list[int]:
        return owned_params(self.recording.weights or (), len(self.recording.nodes))


def _group(keys: Iterable[int], size: int) -> list[list[int]]:
    """For each key, the positions that have it."""
    groups: list[list[int]] = [[] for _ in range(size)]
    for position, key in enumerate(keys):
        groups[key].append(position)
    return groups
