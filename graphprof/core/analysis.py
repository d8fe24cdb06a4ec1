"""A recording with its sums and gaps, and the share of it that a node or a row stands for."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from graphprof.core.audit import Audit
from graphprof.core.durations import Durations, pool
from graphprof.core.items import Items
from graphprof.core.marks import Mark, Marks
from graphprof.core.recording import Figures, Generations, Metering, OpCount, Recording, Timing
from graphprof.core.sums import Cost, Sums
from graphprof.core.weights import Size, total_sizes

Value = int | float | str | None


class Analysis(Sums):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.audit = Audit(self)
        self.marks = Marks(self, self.audit.gaps)

    @cached_property
    def items(self) -> Items:
        return Items(weakref.proxy(self))

    @cached_property
    def generates(self) -> bool:
        parts: list[Timing | Metering] = [*self.timings, *self.meterings]
        return bool({part.generations for part in parts} - {Generations()})

    @cached_property
    def whole(self) -> Share:
        sizes = total_sizes(self.recording.weights or ())
        called = [self.node_of[index] for index in self.root_paths]
        net = self.own_cost([at for at in range(len(self.own)) if at not in self.apart], sizes["params"])
        roots = list(dict.fromkeys(called or self.recording.roots))
        # A proxy, so that a dropped report is freed at once and not by the collector.
        share = Share(weakref.proxy(self), roots, self.root_paths, net, self.root_paths)
        share.sizes.update(sizes)
        share.is_whole = True
        share.timed &= bool(share.calls or share.total_ns)
        share.sized = share.metered = share.metered and bool(self.root_paths)
        return share

    def share(self, node: int, paths: Sequence[int] | None = None) -> Share:
        """The node's calls on `paths`, by default on all of its paths."""
        if paths is None:
            paths = self.paths_of[node]
        return Share(self, [node], paths, self.net_cost(node, paths), [at for at in paths if at in self.outermost])

    def net_cost(self, node: int, paths: Sequence[int]) -> Cost:
        return self.own_cost(paths, self.owned_params[node])

    def op_share(self, op: OpCount, path: int, cost: Cost) -> Share:
        """An op has compute and an output shape, and is no node."""
        share = Share(self, [], [], cost)
        share.macs, share.flops, share.metered = cost.macs, cost.flops, op.known
        share.in_runs = path not in self.apart
        calls = None if self.timed else op.calls
        amounts = {"calls": calls, "moved_bytes": op.moved_bytes and self.per_run(op.moved_bytes * self.scale[path])}
        share.fixed = {"type": "op", "output_shape": op.output_shape, "net_params": 0, **amounts}
        return share


class Share:
    """Some calls of some nodes: what a metric reads.

    `net` may hold more than these calls' own cost, since a row also owns the nodes `hidden` below it. `top` is
    the part of `paths` that is not nested in the rest. A `mixed` share lumps unlike nodes together. Calls that were
    in no run add to the calls and times. They have no percentages, and give the meters' figures only if all are such.
    """

    fixed: Mapping[str, Value] = {}  # Values by metric id, for what no formula can tell.
    hidden: Collection[int] = ()
    is_whole = False
    _durations: Durations | None = None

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
        self._marks: dict[tuple[Figures, bool], Mark] = {}
        calls = metered_calls = total_ns = macs = flops = 0
        for path in paths:
            calls += analysis.calls[path]
        for path in analysis.counted(paths):
            metered_calls += analysis.metered_calls[path]
        for path in top:
            total_ns += analysis.total_ns[path]
        self.counted_top = analysis.counted(top)
        self.in_runs = not top or self.counted_top[0] not in analysis.apart
        for path in self.counted_top:
            macs += analysis.macs_below[path]
            flops += analysis.flops_below[path]
        self.calls, self.metered_calls = calls, metered_calls
        self.total_ns, self.macs, self.flops = total_ns, macs, flops
        opaque = bool(nodes) and analysis.opaque_nodes.issuperset(nodes)
        audit = analysis.audit  # A node without calls may have run all the same.
        self.unseen = not paths and not audit.unknown_calls.isdisjoint(nodes)
        never_timed = bool(metered_calls) and not (calls or total_ns)
        self.timed = analysis.timed and bool(nodes) and not (never_timed or self.unseen)
        unweighed = analysis.unweighed_nodes.issuperset(nodes)
        self.weighed = analysis.weighed and bool(nodes) and not (unweighed and not self.size("params"))
        # Calls that were timed but never metered have an unknown cost; a node that never ran has none.
        never_metered = not metered_calls and (calls or not audit.unknown_compute.isdisjoint(nodes))
        self.metered = analysis.metered and not never_metered and not (opaque and not flops)
        self.sized = self.metered and bool(nodes)

    @property
    def run_ns(self) -> int:
        """The part of `total_ns` that was spent in runs."""
        return sum(map(self.analysis.total_ns.__getitem__, self.counted_top)) if self.in_runs else 0

    @property
    def timings(self) -> list[Timing]:
        return [self.analysis.timings[path] for path in self.paths]

    @property
    def meterings(self) -> list[Metering]:
        return [self.analysis.meterings[path] for path in self.analysis.counted(self.paths)]

    @property
    def durations(self) -> Durations:
        if self._durations is None:  # Before Python 3.12, `cached_property` takes a lock.
            timings = self.analysis.timings
            self._durations = pool([timings[path].durations for path in self.paths])
        return self._durations

    def mark(self, figures: Figures, net: bool = False) -> Mark:
        """How these figures, with what is below or `net` of it, stand to the truth. An op's count is exact."""
        if (mark := self._marks.get((figures, net))) is None:
            marks = self.analysis.marks
            if self.is_whole:
                mark = marks.of_whole(figures)
            elif net and self.nodes:
                mark = marks.of_own(figures, [*self.nodes, *self.hidden])
            else:
                mark = marks.of_nodes(figures, self.nodes)
            self._marks[figures, net] = mark
        return mark

    def size(self, size: Size) -> int:
        """Of the distinct weights below the nodes."""
        if size not in self.sizes:
            self.sizes[size] = self.analysis.weights.below(self.nodes, size)
        return self.sizes[size]
