"""How the cost of one report or several divides among stages or kinds, as bars to stack."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.errors import check_choice
from graphprof.core.kinds import KINDS, kinds_of
from graphprof.core.marks import Mark, mark_of_sum
from graphprof.core.recording import NO_PARENT
from graphprof.core.totals import Results
from graphprof.core.words import some
from graphprof.views import captions
from graphprof.views.entries import NEARLY_ALL
from graphprof.views.grid import METRIC_HEADINGS, Grid, Heading, Row
from graphprof.views.style import Style

OTHER = "other"
MOST_PARTS = 6  # More could not be told apart in grey.
_TIME = METRIC_HEADINGS["mean_s"]._replace(header="Mean latency")  # Medians would not add up.
_METRICS = {"time": _TIME, **{id: METRIC_HEADINGS[id] for id in ("macs", "flops", "params")}}
_SHARE = Heading("share", "Share", "%")
_SLIGHT = 0.005


class Bar(NamedTuple):
    label: str
    heading: Heading
    values: Mapping[str, float]
    total: float | None
    mark: Mark = ""


class Stacks(NamedTuple):
    bars: list[Bar]
    parts: dict[str, int | None]  # In order, each with the number of its look. "other" has none.
    heading: Heading  # Of the axis.
    is_share: bool
    notes: list[str]


def make_stacks(runs: Mapping[str, Sequence[Results]], by: str, metric: str | None, share: bool | None) -> Stacks:
    """A bar for each name, from the mean of its runs. Without a metric, a lone name gets a bar for each metric."""
    check_choice("by", by, ("stage", "kind"))
    measured = {name: own for name, own in runs.items() if own}
    known = [id for id, h in _METRICS.items() if any(own[0].totals[h.id] for own in measured.values())]
    if metric is not None:
        check_choice("metric", metric, _METRICS)
    if not known or metric not in (None, *known):
        raise ValueError(f"{metric or 'no cost'} was {'not ' if metric else ''}measured: see graphprof.profile()")
    if is_overview := metric is None and len(runs) == 1:
        if share is False:
            raise ValueError("time, MACs and parameters share no unit: choose a metric, or leave share out")
        (own,) = runs.values()
        ids = [id for id in known if id != "flops" or "macs" not in known]
        bars = [_bar("Time" if id == "time" else _METRICS[id].header, own, by, id) for id in ids]
    else:
        ids = [metric or known[0]]
        bars = [_bar(name or _METRICS[ids[0]].header, own, by, ids[0]) for name, own in runs.items()]

    parts, lumped = _choose_parts(bars, by)
    bars = [bar._replace(values=_added(bar.values, parts)) for bar in bars]
    notes = _notes(measured, bars, lumped, "time" in ids)
    heading = _METRICS[ids[0]]
    if share or is_overview:
        what = heading.header if heading.id in ("macs", "flops") else heading.header.lower()
        heading = _SHARE if is_overview else _SHARE._replace(header=f"Share of {what}")
    return Stacks(bars, parts, heading, bool(share or is_overview), notes)


def _bar(label: str, runs: Sequence[Results], by: str, metric: str) -> Bar:
    heading = _METRICS[metric]
    totals = [run.totals[heading.id] for run in runs]
    if not runs or None in totals:
        return Bar(label, heading, {}, None)
    values: dict[str, float] = {}
    for run, total in zip(runs, totals, strict=True):
        costs = _costs(run.analysis, by, metric)
        whole = sum(costs.values()) or 1
        for part, cost in costs.items():
            values[part] = values.get(part, 0) + total * cost / whole / len(runs)
    return Bar(label, heading, values, fmean(totals), mark_of_sum(r.totals.bounds.get(heading.id, "") for r in runs))


def _costs(analysis: Analysis, by: str, metric: str) -> Counter[str]:
    """Time is that on the critical path, which adds up even where calls overlap."""
    if by == "stage":
        of_path, of_node = _stages(analysis)
    else:
        of_node = kinds_of(analysis)
        of_path = [of_node[node] for node in analysis.node_of]
    costs = Counter[str]()
    if metric == "params":
        for part, params in zip(of_node, analysis.owned_params, strict=True):
            costs[part] += params
    else:
        for path, part in enumerate(of_path):
            if path not in analysis.apart:
                costs[part] += getattr(analysis.own[path], "critical_ns" if metric == "time" else metric)
    return costs


def _stages(analysis: Analysis) -> tuple[list[str], list[str]]:
    """The part of each path and of each node: the outermost stage or main block that it is in."""
    nodes = analysis.recording.nodes
    tops, prefix = list(analysis.root_paths), ""
    is_single = len({analysis.node_of[path] for path in tops}) == 1
    outside = f"{nodes[analysis.node_of[tops[0]]].name} itself" if is_single else OTHER
    if is_single:
        tops = _called_by(analysis, tops) or tops
        while (wrapper := _wrapper(analysis, tops)) is not None:
            inner = [path for path in tops if analysis.node_of[path] == wrapper]
            tops, prefix = [*_called_by(analysis, inner), *sorted(set(tops) - set(inner))], f"{nodes[wrapper].name}."
    names = {analysis.node_of[path]: _short(nodes[analysis.node_of[path]].name, prefix) for path in tops}
    if len(names) > MOST_PARTS:
        repeated = _repeated(analysis, names)
        names = {node: _pattern(name) if _pattern(name) in repeated else name for node, name in names.items()}

    of_path: list[str] = []
    starts = set(tops)
    for path, parent in enumerate(analysis.parent_of):
        of_path.append(
            names[analysis.node_of[path]] if path in starts else outside if parent == NO_PARENT else of_path[parent]
        )
    of_node = [outside] * len(nodes)
    for node in analysis.dag.top_down:
        paths, parents = analysis.paths_of[node], analysis.dag.parents[node]
        of_node[node] = names.get(node) or (of_path[paths[0]] if paths else of_node[parents[0]] if parents else outside)
    return of_path, of_node


def _called_by(analysis: Analysis, paths: Sequence[int]) -> list[int]:
    return [child for path in paths for child in analysis.children[path]]


def _wrapper(analysis: Analysis, paths: Sequence[int]) -> int | None:
    """The node to look into, since it would be the whole bar: a lone one, or a layer that is nearly the model."""
    called, whole = {analysis.node_of[path] for path in paths}, analysis.whole
    for node in {analysis.node_of[path] for path in paths if analysis.children[path]}:
        is_layer = analysis.weighed and node not in analysis.stages
        if len(called) == 1:
            return node
        if is_layer and analysis.weights.params_below[node] > NEARLY_ALL * whole.size("params"):
            return node
        if is_layer and analysis.share(node).flops > NEARLY_ALL * whole.flops:
            return node
    return None


def _short(name: str, prefix: str) -> str:
    """A bare number would not read as a name, and would be taken for another model's."""
    return name if name.removeprefix(prefix)[:1].isdigit() else name.removeprefix(prefix)


def _repeated(analysis: Analysis, names: Mapping[int, str]) -> set[str]:
    """The patterns of numbered blocks that are mostly of one size, unlike the stages of a CNN."""
    members = Counter(map(_pattern, names.values()))
    alike = Counter((_pattern(name), analysis.weights.params_below[node]) for node, name in names.items())
    return {pattern for (pattern, _), count in alike.items() if count > 1 and 2 * count > members[pattern]}


def _pattern(name: str) -> str:
    return re.sub(r"\.\d+$", ".*", name)


def _choose_parts(bars: Sequence[Bar], by: str) -> tuple[dict[str, int | None], list[str]]:
    """The parts that are largest in some bar, and those left to "other". A kind has one look in all figures."""
    largest: dict[str, float] = {}
    for bar in bars:
        for part, value in bar.values.items():
            largest[part] = max(largest.get(part, 0), value / (bar.total or 1))
    named = [part for part in largest if largest[part] and part != OTHER]
    kept = sorted((part for part in named if largest[part] >= _SLIGHT), key=largest.__getitem__)[-MOST_PARTS:]
    in_order = sorted((part for part in named if part in kept), key=lambda part: part.endswith(" itself"))
    order = [kind for kind in KINDS if kind != OTHER] if by == "kind" else in_order
    parts: dict[str, int | None] = {part: at for at, part in enumerate(order) if part in kept}
    lumped = sorted((part for part in named if part not in kept), key=lambda part: -largest[part])
    if lumped or largest.get(OTHER):
        parts[OTHER] = None
    return parts, [part for part in lumped if largest[part] >= _SLIGHT]


def _added(values: Mapping[str, float], parts: Mapping[str, int | None]) -> dict[str, float]:
    added = dict.fromkeys(parts, 0.0)
    for part, value in values.items():
        if value:
            added[part if part in parts else OTHER] += value
    return added


def _notes(runs: Mapping[str, Sequence[Results]], bars: Sequence[Bar], lumped: list[str], has_time: bool) -> list[str]:
    notes = [f"Other includes {some(lumped)}."] if lumped else []
    if any(bar.values.get("mixed") for bar in bars):
        notes.append("Mixed ran as one piece of several kinds.")
    if has_time and any(run.analysis.overlaps for own in runs.values() for run in own):
        notes.append("Where calls overlap, the time goes to the one that was waited for.")
    rows = [Row(bar.label, bar.label, [bar.total], marks={0: bar.mark} if bar.mark else {}) for bar in bars]
    return [*notes, *captions.caveats(captions.annotated(Grid([_SHARE], rows, Style()), runs))]
