"""The view `python`: the functions in which each stage's net time outside ops was spent."""

from __future__ import annotations

from typing import NamedTuple

from graphprof.core.analysis import Analysis, Value
from graphprof.core.hotspots import HotSpot, hot_spots
from graphprof.core.metrics import METRICS, percent
from graphprof.core.words import counted
from graphprof.views import budget, entries, folding
from graphprof.views.grid import METRIC_HEADINGS, Heading
from graphprof.views.listing import NODE, Item, Listing, add_up, headings_of, need

_SLIGHT = 0.01  # Of the table's total.
_HEADINGS = headings_of(
    NODE,
    *(Heading(id, id.title(), "text") for id in ("location", "file", "line", "caller", "state")),
    Heading("samples", "Samples", "count", "sum"),
    Heading("run_s", "Time per run", "s", "sum"),
    METRIC_HEADINGS["net_pct"]._replace(header="Time %"),
    "critical_pct",
    "python_s",
    "wait_s",
)


class Owner(NamedTuple):
    name: str
    nodes: tuple[int, ...]


def python(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    """A row is a function under one stage. With `fold=False` it is one line, with one caller, under one node."""
    need(analysis.explained, "python", "use graphprof.explain(), or call the model inside profiler.explaining()")
    need(analysis.timed, "python", "it divides the time of timed runs, so also call the model outside explaining()")
    spots = [
        (_item(analysis, owner, spot), spot)
        for owner, paths in _paths_by_owner(analysis, layers=fold is False).items()
        for waiting in (False, True)
        for spot in hot_spots(analysis, paths, waiting, by_line=fold is False)
    ]
    items, shown, rest = [item for item, _ in spots], list[Item](), list[Item]()
    least, shows_all = _SLIGHT * sum(item.weight for item in items), max_rows is None or fold is False
    for item, spot in spots:
        (shown if shows_all or (item.weight >= least and not spot.is_chance) else rest).append(item)
    default = ["node", "run_s", "net_pct", *["critical_pct"] * analysis.overlaps, "state", "location", "caller"]
    note = f"The time outside ops, divided among functions by {counted(sum(s.samples for _, s in spots), 'sample')}."
    note += " The last row holds those that are slight or were seldom found." * bool(rest)
    listing = Listing(shown, _HEADINGS, default, sort="run_s", note=note, rest=rest)
    return listing._replace(totals=[add_up("Total", items, listing)])


def _paths_by_owner(analysis: Analysis, layers: bool) -> dict[Owner, list[int]]:
    """The paths in runs, by their node or by the stage that it is in. Many like stages, as in a forest, are one."""
    folded = [] if layers else entries.walk(folding.node_tree(analysis, budget.MAX_ROWS))
    repeats = (Owner(entry.name, tuple(entry.nodes)) for entry in folded if entry.is_stage and len(entry.nodes) > 1)
    together = {node: owner for owner in repeats for node in owner.nodes}
    paths: dict[Owner, list[int]] = {}
    for path, at in enumerate(analysis.node_of if layers else analysis.stage_of):
        if path not in analysis.apart:
            paths.setdefault(together.get(at) or Owner(analysis.recording.nodes[at].name, (at,)), []).append(path)
    return paths


def _item(analysis: Analysis, owner: Owner, spot: HotSpot) -> Item:
    ns, runs = spot.python_ns + spot.wait_ns, analysis.recording.runs
    row: dict[str, Value] = {
        "node": owner.name,
        "location": spot.location,
        "file": spot.file,
        "line": spot.line or None,
        "caller": spot.caller,
        "state": "waiting" if spot.wait_ns else "running",
        "samples": spot.samples,
        "python_s": spot.python_ns / 1e9,
        "wait_s": spot.wait_ns / 1e9,
        "run_s": ns / 1e9 / runs if runs else None,
        "net_pct": percent(ns, analysis.root_ns),
        "critical_pct": percent(spot.critical_ns, analysis.root_ns),
    }
    times = {id: analysis.marks.of_own("time", owner.nodes) for id in ("run_s", "python_s", "wait_s")}
    shares = {id: METRICS[id].percent_mark(times["run_s"], analysis.whole) for id in ("net_pct", "critical_pct")}
    return Item(spot.function, row, ns, times | shares)
