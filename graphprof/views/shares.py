"""What the page opens on: the stages by total share, and the types and the nodes by net share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphprof.core.analysis import Analysis, Share
from graphprof.core.marks import mark_of_sum
from graphprof.core.recording import NO_PARENT
from graphprof.views.breakdown import own_share
from graphprof.views.budget import rest_label
from graphprof.views.entries import Entry
from graphprof.views.measures import Measure, Part
from graphprof.views.nodes import Selection, label_of, select
from graphprof.views.request import Request

_BARS = 10


class Bar(NamedTuple):
    label: str
    depth: int
    nodes: Sequence[int]
    part: Part
    is_rest: bool = False


class BarList(NamedTuple):
    id: str
    title: str
    kind: str  # total or net
    bars: list[Bar]


class Shares:
    """The rows are chosen once, and ordered anew for each measure."""

    def __init__(self, analysis: Analysis, outline: Selection) -> None:
        self._outline = {line.entry: line for line in outline.lines if line.share.in_runs}
        self._root_paths = set(analysis.root_paths)
        self._shared = {entry for entry in self._outline if _is_shared(analysis, entry)}
        flat = select(analysis, Request("flat", fold=True, max_rows=None)).lines
        self._nodes = [(label_of(line, full=True, typed=False), line.share) for line in flat]
        by_type: dict[str, list[int]] = {}
        for index, node in enumerate(analysis.recording.nodes):
            by_type.setdefault(node.type, []).append(index)
        self._types = [(name, own_share(analysis, nodes)) for name, nodes in by_type.items()]

    def lists(self, measure: Measure) -> list[BarList]:
        """Those that have something to compare."""
        has_blocks = any(not entry.is_stage and entry.kind == "node" for entry in self._outline)
        found = [
            BarList("stages", "Main blocks" if has_blocks else "Stages", "total", self.stages(measure)),
            BarList("types", "Types", "net", _ranked(measure, self._types)),
            BarList("ranking", "Costliest nodes", "net", _ranked(measure, self._nodes)),
        ]
        return [listed for listed in found if len(listed.bars) > 1]

    def stages(self, measure: Measure) -> list[Bar]:
        """Siblings come costliest first, and then what is left of their caller. A lone root needs no bar.

        A shared stage may be larger than any one caller, so it is below none of them, and comes last.
        """
        lines = self._outline
        bars: list[Bar] = []
        shared: list[Entry] = []

        def add(entries: list[Entry], depth: int, caller: Entry | None) -> None:
            shared.extend(entry for entry in entries if depth and entry in self._shared)
            shown = [lines[entry] for entry in entries if entry in lines and not (depth and entry in self._shared)]
            for line in sorted(shown, key=lambda line: (line.entry.kind == "rest", -measure.total_of(line.share))):
                entry, label = line.entry, label_of(line, full=line.entry in self._shared, typed=False)
                label += " (shared)" * (entry in self._shared)
                bars.append(Bar(label, depth, entry.nodes, measure.total(line.share), entry.kind == "rest"))
                add(entry.children, depth + 1, entry)
            if shown and caller and measure.net_of(share := lines[caller].share):
                bars.append(Bar(f"the rest of {caller.label}", depth, caller.nodes, measure.net(share), True))

        # A stage that was also called outside the runs is among the tops, though it is no root.
        tops = [entry for entry, line in lines.items() if not line.depth]
        roots = [top for top in tops if not self._root_paths.isdisjoint(top.paths)]
        if len(roots) == 1:
            add([*roots[0].children, *(top for top in tops if top not in roots)], 0, roots[0])
        else:
            add(tops, 0, None)
        for entry in shared:
            add([entry], 0, None)
        return bars


def _is_shared(analysis: Analysis, entry: Entry) -> bool:
    if not entry.is_stage or len(entry.nodes) > 1:
        return False
    parents = {analysis.parent_of[path] for path in entry.paths if path not in analysis.apart} - {NO_PARENT}
    return len({analysis.node_of[parent] for parent in parents} - set(entry.nodes)) > 1


def _ranked(measure: Measure, named: Sequence[tuple[str, Share]]) -> list[Bar]:
    costly = sorted((item for item in named if measure.net_of(item[1])), key=lambda item: -measure.net_of(item[1]))
    room = _BARS - (len(costly) > _BARS)
    bars = [Bar(label, 0, share.nodes, measure.net(share)) for label, share in costly[:room]]
    if rest := [share for _, share in costly[room:]]:
        part = measure.part(sum(map(measure.net_of, rest)), mark_of_sum(map(measure.net_metric.mark, rest)))
        bars.append(Bar(rest_label(len(rest)), 0, [node for share in rest for node in share.nodes], part, True))
    return bars
