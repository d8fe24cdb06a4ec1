"""What is derived once from a recording, and the share of it that a node or a row stands for."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from msgspec import Struct

from graphprof.core.durations import Durations, pool
from graphprof.core.errors import unknown
from graphprof.core.forest import Forest
from graphprof.core.graph import Dag, Edge
from graphprof.core.recording import NO_PARENT, Metering, OpCount, Recording, Timing
from graphprof.core.weights import Size, WeightSums, owned_params, total_sizes

Value = int | float | str | None


class Cost(Struct, frozen=True, gc=False):
    """The amounts that have exactly one owner."""

    ns: int = 0
    critical_ns: int = 0
    macs: int = 0
    flops: int = 0
    params: int = 0


def add_costs(costs: Iterable[Cost]) -> Cost:
    ns = critical_ns = macs = flops = params = 0
    for cost in costs:
        ns += cost.ns
        critical_ns += cost.critical_ns
        macs += cost.macs
        flops += cost.flops
        params += cost.params
    return Cost(ns, critical_ns, macs, flops, params)


class Analysis:
    """Most of its lists have an entry for each path."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        parents = [path.parent for path in recording.paths]
        self.node_of = [path.node for path in recording.paths]
        self.timings = [path.timing for path in recording.paths]
        self.meterings = [path.metering for path in recording.paths]
        self.calls = [timing.calls for timing in self.timings]
        self.total_ns = [timing.total_ns for timing in self.timings]
        self.metered_calls = [metering.calls for metering in self.meterings]
        self.parent_of = parents
        self.call_tree = Forest(parents)
        self.timed = any(self.calls) or any(self.total_ns)
        self.metered = recording.metered_runs > 0
        self.weighed = recording.weights is not None
        self.opaque_nodes = {index for index, node in enumerate(recording.nodes) if node.opaque}
        self.unweighed_nodes = {index for index, node in enumerate(recording.nodes) if node.opaque or node.replaced}
        self.overlaps = any(timing.net_ns != timing.critical_ns for timing in self.timings)
        self.paths_of = _group(self.node_of, len(recording.nodes))
        *self.children, self.root_paths = _group(parents, len(parents) + 1)
        self.root_ns = sum(map(self.total_ns.__getitem__, self.root_paths))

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
        return Cost(timing.net_ns, timing.critical_ns, macs * scale, self.flops(macs, other_flops) * scale)

    def _scales(self) -> tuple[int, list[int]]:
        """A path's meters are per run of its own root. Counting in a fraction of a run keeps them whole."""
        root_runs: Counter[int] = Counter()
        for root in self.root_paths:
            root_runs[self.node_of[root]] += self.metered_calls[root]
        runs = {root: self.meterings[root].runs or root_runs[self.node_of[root]] or 1 for root in self.root_paths}
        unit, scale = math.lcm(*runs.values()), [1] * len(self.node_of)
        if len(set(runs.values())) > 1:
            for index in range(len(scale)):
                scale[index] = unit // runs[index] if index in runs else scale[self.parent_of[index]]
        return unit, scale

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
    def dag(self) -> Dag:
        return Dag(self.recording.nodes, self.call_edges)

    @cached_property
    def weights(self) -> WeightSums:
        return WeightSums(self.recording.weights or (), self.dag)

    @cached_property
    def owned_params(self) -> list[int]:
        return owned_params(self.recording.weights or (), len(self.recording.nodes))

    @cached_property
    def whole(self) -> Share:
        sizes = total_sizes(self.recording.weights or ())
        called = [self.node_of[index] for index in self.root_paths]
        net = add_costs([*self.own, Cost(params=sizes["params"])])
        roots = list(dict.fromkeys(called or self.recording.roots))
        # A proxy, so that a dropped report is freed at once and not by the collector.
        share = Share(weakref.proxy(self), roots, self.root_paths, net, self.root_paths)
        share.sizes.update(sizes)
        return share

    def share(self, node: int, paths: Sequence[int] | None = None) -> Share:
        """The node's calls on `paths`, by default on all of its paths."""
        if paths is None:
            paths = self.paths_of[node]
        return Share(self, [node], paths, self.net_cost(node, paths), [at for at in paths if at in self.outermost])

    def net_cost(self, node: int, paths: Sequence[int]) -> Cost:
        return add_costs([Cost(params=self.owned_params[node]), *(self.own[path] for path in paths)])

    def op_share(self, op: OpCount, cost: Cost) -> Share:
        """An op has compute and an output shape, and is no node."""
        share = Share(self, [], [], cost)
        share.macs, share.flops, share.metered = cost.macs, cost.flops, op.known
        calls = None if self.timed else op.calls
        share.fixed = {"type": "op", "output_shape": op.output_shape, "net_params": 0, "calls": calls}
        return share


def _group(keys: Iterable[int], size: int) -> list[list[int]]:
    """For each key, the positions that have it."""
    groups: list[list[int]] = [[] for _ in range(size)]
    for position, key in enumerate(keys):
        groups[key].append(position)
    return groups


class Share:
    """Some calls of some nodes: what a metric reads.

    `net` may hold more than these calls' own cost, since a row also owns what is hidden below it. `top` is
    the part of `paths` that is not nested in the rest. A `mixed` share lumps unlike nodes together.
    """

    fixed: Mapping[str, Value] = {}  # Values by metric id, for what no formula can tell.

    def __init__(
        self,
        analysis: Analysis,
        nodes: Sequence[int],
        paths: Sequence[int],
        net: Cost,
        top: Sequence[int] | None = None,
        mixed: bool = False,
    ) -> None:
        self.analysis = analysis
        self.nodes = nodes
        self.paths = paths
        self.top = top = analysis.call_tree.outermost(paths) if top is None else top
        self.net = net
        self.mixed = mixed
        self.sizes: dict[Size, int] = {}
        calls = metered_calls = total_ns = macs = flops = 0
        for path in paths:
            calls += analysis.calls[path]
            metered_calls += analysis.metered_calls[path]
        for path in top:
            total_ns += analysis.total_ns[path]
            macs += analysis.macs_below[path]
            flops += analysis.flops_below[path]
        self.calls, self.metered_calls = calls, metered_calls
        self.total_ns, self.macs, self.flops = total_ns, macs, flops
        opaque = bool(nodes) and analysis.opaque_nodes.issuperset(nodes)
        self.timed = analysis.timed and bool(nodes)
        unweighed = analysis.unweighed_nodes.issuperset(nodes)
        self.weighed = analysis.weighed and bool(nodes) and not (unweighed and not self.size("params"))
        # Calls that were timed but never metered have an unknown cost; a node that never ran has none.
        self.metered = (
            analysis.metered and bool(self.metered_calls or not self.calls) and not (opaque and not self.flops)
        )
        self.sized = self.metered and bool(nodes)

    @property
    def timings(self) -> list[Timing]:
        return [self.analysis.timings[path] for path in self.paths]

    @property
    def meterings(self) -> list[Metering]:
        return [self.analysis.meterings[path] for path in self.paths]

    @cached_property
    def durations(self) -> Durations:
        return pool([timing.durations for timing in self.timings])

    def size(self, size: Size) -> int:
        """Of the distinct weights below the nodes."""
        if size not in self.sizes:
            self.sizes[size] = self.analysis.weights.below(self.nodes, size)
        return self.sizes[size]
