"""The views `types` and `kinds`: each node's own cost, added up by its class or by the kind of its work."""

from __future__ import annotations

from collections.abc import Sequence

from graphprof.core.analysis import Analysis, Share, Value
from graphprof.core.kinds import kinds_of
from graphprof.core.marks import Mark
from graphprof.core.metrics import METRICS, marks_of, percent
from graphprof.core.words import some
from graphprof.views.columns import Cells, matcher
from graphprof.views.grid import METRIC_HEADINGS, Heading
from graphprof.views.listings import Item, Listing, add_up

BREAKDOWNS = ("types", "kinds")
_NET = ("calls", "net_s", "net_pct", "critical_pct", "net_params", "net_macs", "net_flops")
_SAME = {"params": "net_params", "macs": "net_macs", "flops": "net_flops"}  # No row is below another.
_SHARES = {"params_pct": "params", "flops_pct": "flops"}
_HEADINGS = [
    METRIC_HEADINGS["type"],
    Heading("kind", "Kind", "text"),
    Heading("count", "Count", "count", "sum"),
    Heading("run_s", "Time per run", "s", "sum"),
    *(METRIC_HEADINGS[id] for id in (*_NET, *_SAME, *_SHARES) if id != "net_pct"),
    METRIC_HEADINGS["net_pct"]._replace(header="Time %"),
]


def breakdown(analysis: Analysis, view: str, fold: bool | None = None, pattern: str | None = None) -> Listing:
    """With `fold=False` each node has a row. `pattern` chooses the nodes that count, by name, class or kind."""
    nodes, headings = analysis.recording.nodes, {heading.id: heading for heading in _HEADINGS}
    kinds, matches = kinds_of(analysis), None if pattern is None else matcher(pattern)
    groups: dict[str, list[int]] = {}
    others = []
    for index, node in enumerate(nodes):
        if _paths(analysis, [index]) or analysis.owned_params[index]:
            cells = Cells(node.name, {"type": node.type}.get, {"type": headings["type"]})
            if matches is None or matches(cells) or pattern == kinds[index]:
                key = node.name if fold is False else node.type if view == "types" else kinds[index]
                groups.setdefault(key, []).append(index)
            else:
                others.append(index)
    items = [_item(analysis, name, members, kinds) for name, members in groups.items()]
    rest = [_item(analysis, nodes[index].name, [index], kinds) for index in others]

    timed, metered = analysis.timed or not analysis.metered, analysis.metered
    wanted = {
        view[:-1]: fold is False,
        "count": view == "types" and fold is not False,
        "calls": view == "types",
        **dict.fromkeys(["run_s", "net_pct"], timed),
        "critical_pct": analysis.overlaps,
        **dict.fromkeys(["params", "macs", "flops_pct"], metered),
    }
    if view == "types":
        note = "A row holds the own cost of its class, without that of the models and layers in it."
    else:
        note = "Attention includes its projections. MLP is the other linear layers, except output heads."
        if mixed := [node.name for at, node in enumerate(nodes) if kinds[at] == "mixed" and analysis.paths_of[at]]:
            note += f" Mixed is what ran as one piece, without rows for its layers: {some(mixed)}."
    if analysis.overlaps:
        note += " Calls overlap, so their times add up to more than a run takes; Critical % adds up to 100."
    default = [id for id, shown in wanted.items() if shown]
    listing = Listing(items, headings, default, sort="net_s" if timed else "flops", note=note, rest=rest)
    total = add_up("Total", [*items, *rest], listing)
    whole = marks_of(analysis.whole, {id: total.values[id] for id in (*_NET, *_SAME) if not id.endswith("_pct")})
    return listing._replace(totals=[total._replace(marks={**whole, "run_s": whole.get("net_s", "")})] if items else [])


def _paths(analysis: Analysis, nodes: Sequence[int]) -> list[int]:
    return [path for node in nodes for path in analysis.paths_of[node] if path not in analysis.apart]


def own_share(analysis: Analysis, nodes: list[int]) -> Share:
    paths = _paths(analysis, nodes)
    net = analysis.own_cost(paths, sum(analysis.owned_params[node] for node in nodes))
    return Share(analysis, nodes, paths, net)


def _item(analysis: Analysis, name: str, nodes: list[int], kinds: Sequence[str]) -> Item:
    share, whole = own_share(analysis, nodes), analysis.whole
    values: dict[str, Value] = {id: METRICS[id].read(share) for id in (*_NET, "type")}
    marks: dict[str, Mark] = marks_of(share, values)
    for id, source in {**_SAME, "run_s": "net_s"}.items():
        values[id], marks[id] = values[source], marks.get(source, "")
    if isinstance(seconds := values["run_s"], float):
        values["run_s"] = seconds / analysis.recording.runs if analysis.recording.runs else None
    for id, source in _SHARES.items():
        part, total = values[source], METRICS[source].number(whole)
        values[id] = percent(part, total) if isinstance(part, int | float) and total else None
        marks[id] = METRICS[id].percent_mark(marks[source], whole)
    distinct = {kinds[node] for node in nodes}
    values.update(count=len(nodes), kind=distinct.pop() if len(distinct) == 1 else "various")
    return Item(name, values, share.net.ns if analysis.timed else share.net.flops, marks)
