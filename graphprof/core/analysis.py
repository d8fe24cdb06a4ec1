"""What is derived once from a recording, and the share of it that a node or a row stands for."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from graphprof.core.durations import Durations, pool
from graphprof.core.errors import unknown
from graphprof.core.graph import Dag, Edge, Holdings, Size
from graphprof.core.recording import NO_PARENT, Metering, OpCount, Recording, Timing


class Cost(NamedTuple):
    """The amounts that have exactly one owner."""

    ns: int = 0
    critical_ns: int = 0
    macs: int = 0
    flops: int = 0
    params: int = 0


def add_costs(costs: Iterable[Sequence[int]]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


class Analysis:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        paths = recording.paths
        self.timed = any(path.timing.calls or path.timing.total_ns for path in paths)
        self.metered = recording.metered_runs > 0
        self.weighed = recording.weights is not None
        self.paths_of: list[list[int]] = [[] for _ in recording.nodes]
        self.children: list[list[int]] = [[] for _ in paths]
        self.root_paths: list[int] = []
        self.own: list[Cost] = []
        # A path's meters are per run of its own root. Counting in 1 / run_unit of a run keeps them whole.
        root_runs: Counter[int] = Counter()
        for path in paths:
            if path.parent == NO_PARENT:
                root_runs[path.node] += path.metering.calls
        runs = {at: p.metering.runs or root_runs[p.node] or 1 for at, p in enumerate(paths) if p.parent == NO_PARENT}
        self.run_unit = math.lcm(*runs.values())
        self.scale: list[int] = []
        for index, (parent, node, _, timing, metering) in enumerate(paths):
            scale = self.run_unit // runs[index] if parent == NO_PARENT else self.scale[parent]
            self.scale.append(scale)
            self.paths_of[node].append(index)
            (self.root_paths if parent == NO_PARENT else self.children[parent]).append(index)
            macs = other = 0
            for op in metering.ops:
                macs += op.macs * scale
                other += op.other_flops * scale
            self.own.append(Cost(timing.net_ns, timing.critical_ns, macs, self.flops(macs, other)))
        self.macs_below = self.sum_below(cost.macs for cost in self.own)
        self.flops_below = self.sum_below(cost.flops for cost in self.own)
        self.root_ns = sum(paths[index].timing.total_ns for index in self.root_paths)

    def sum_below(self, amounts: Iterable[int]) -> list[int]:
        """For each path, its own amount plus those of all the paths it leads to."""
        sums, paths = list(amounts), self.recording.paths
        for index in reversed(range(len(paths))):
            if (parent := paths[index].parent) != NO_PARENT:
                sums[parent] += sums[index]
        return sums

    def flops(self, macs: int, other_flops: int) -> int:
        return self.recording.flops_per_mac * macs + other_flops

    def op_cost(self, op: OpCount, path: int) -> Cost:
        scale = self.scale[path]
        return Cost(macs=op.macs * scale, flops=self.flops(op.macs, op.other_flops) * scale)

    def per_run(self, amount: int) -> float:
        whole, rest = divmod(amount, self.run_unit)
        return amount / self.run_unit if rest else whole

    def node_named(self, name: str) -> int:
        if name not in self._by_name:
            raise unknown("node", name, self._by_name)
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {node.name: index for index, node in enumerate(self.recording.nodes)}

    @cached_property
    def overlaps(self) -> bool:
        return any(cost.ns != cost.critical_ns for cost in self.own)

    @cached_property
    def outermost(self) -> list[bool]:
        """For each path, whether no caller above it is the same node: recursion's time counts once."""
        flags = [True] * len(self.own)
        entered = [0] * len(self.paths_of)
        stack = list(self.root_paths)
        while stack:
            index = stack.pop()
            node = self.recording.paths[index if index >= 0 else ~index].node
            if index >= 0:
                flags[index] = not entered[node]
                stack.append(~index)
                stack += self.children[index]
            entered[node] += 1 if index >= 0 else -1
        return flags

    @cached_property
    def call_edges(self) -> dict[Edge, list[int]]:
        paths = self.recording.paths
        edges: dict[Edge, list[int]] = {}
        for index, path in enumerate(paths):
            if path.parent != NO_PARENT:
                edges.setdefault((paths[path.parent].node, path.node), []).append(index)
        return edges

    @cached_property
    def dag(self) -> Dag:
        nodes = self.recording.nodes
        declared = ((index, child) for index, node in enumerate(nodes) for child in node.declares)
        return Dag(len(nodes), self.call_edges, declared)

    @cached_property
    def holdings(self) -> Holdings:
        return Holdings(self.recording, self.dag)

    @cached_property
    def whole(self) -> Share:
        net = add_costs([*self.own, Cost(params=sum(self.holdings.owned_params))])
        tops = [node for node, parents in enumerate(self.dag.parents) if not parents]
        called = [self.recording.paths[index].node for index in self.root_paths]
        share = Share(self, list(dict.fromkeys(called or self.recording.roots)), self.root_paths, net)
        share.size = self.holdings.below(tops)
        return share

    def share(self, node: int, paths: Sequence[int] | None = None) -> Share:
        """The node's calls on `paths`, by default on all of its paths."""
        if paths is None:
            paths = self.paths_of[node]
        net = add_costs([Cost(params=self.holdings.owned_params[node]), *(self.own[index] for index in paths)])
        return Share(self, [node], paths, net, [index for index in paths if self.outermost[index]])


class Share:
    """Some calls of some nodes: what a metric reads.

    `net` may hold more than these calls' own cost, since a row also owns what is hidden below it. `top` is
    the part of `paths` that is not nested in the rest. `fixed` gives metric values outright.
    """

    def __init__(
        self,
        analysis: Analysis,
        nodes: Sequence[int],
        paths: Sequence[int],
        net: Cost,
        top: Sequence[int] | None = None,
        fixed: dict[str, Any] | None = None,
    ) -> None:
        self.analysis = analysis
        self.nodes = nodes
        self.paths = paths
        self.top = paths if top is None else top
        self.net = net
        self.fixed = fixed or {}
        recorded = analysis.recording.paths
        self.timings: list[Timing] = [recorded[index].timing for index in paths]
        self.meterings: list[Metering] = [recorded[index].metering for index in paths]
        self.calls = sum([timing.calls for timing in self.timings])
        self.metered_calls = sum([metering.calls for metering in self.meterings])
        self.total_ns = sum([recorded[index].timing.total_ns for index in self.top])
        self.macs = sum([analysis.macs_below[index] for index in self.top])
        self.flops = sum([analysis.flops_below[index] for index in self.top])
        opaque = bool(nodes) and all(analysis.recording.nodes[node].opaque for node in nodes)
        self.timed = analysis.timed and bool(nodes)
        self.weighed = analysis.weighed and bool(nodes) and not (opaque and not self.size.params)
        # Calls that were timed but never metered have an unknown cost; a node that never ran has none.
        self.metered = (
            analysis.metered and bool(self.metered_calls or not self.calls) and not (opaque and not self.flops)
        )

    @cached_property
    def durations(self) -> Durations:
        return pool(timing.durations for timing in self.timings)

    @cached_property
    def size(self) -> Size:
        return self.analysis.holdings.below(self.nodes)
