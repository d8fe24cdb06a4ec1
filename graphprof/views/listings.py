"""The views that are plain lists. `params`, `calls` and `values` are made here."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphprof.core.analysis import Analysis, Value
from graphprof.core.merge import add_values
from graphprof.core.metrics import METRICS, marks_of, percent
from graphprof.views.functions import python
from graphprof.views.generation import generations
from graphprof.views.grid import Heading
from graphprof.views.listing import METER, NODE, Item, Listing, add_up, headings_of, need, with_total
from graphprof.views.ops import ops

__all__ = ["LISTINGS", "Item", "Listing", "add_up"]
_STATE = Heading("state", "State", "text")


def _with_device_totals(listing: Listing) -> Listing:
    """A sum, and then a total for each device, as TVM's table ends."""
    totals = [add_up("Sum", listing.items, listing)]
    for device in sorted({item.values["device"] for item in listing.items}, key=str):
        totals.append(add_up("Total", [item for item in listing.items if item.values["device"] == device], listing))
        totals[-1].values["device"] = device
    return listing._replace(totals=totals)


def params(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    need(analysis.weighed, "params", METER)
    recording, items = analysis.recording, []
    never_ran = {weight.names for weight in analysis.audit.never_ran}
    for weight in recording.weights or ():
        if weight.kind == "buffer":
            continue
        unused = "never ran" if weight.names in never_ran else "not seen to run"
        state = [weight.kind, *([] if weight.used else [unused]), *(f"also {name}" for name in weight.names[1:])]
        row: dict[str, Value] = {
            "node": recording.nodes[weight.nodes[0]].name,
            "shape": weight.shape,
            "params": weight.elements,
            "net_params": weight.elements,
            "params_pct": percent(weight.elements, analysis.whole.size("params")) or 0.0,
            "trainable_params": weight.elements if weight.kind == "trainable" else 0,
            "effective_params": weight.elements - weight.pruned,
            "param_bytes": weight.bytes,
            "state": ", ".join(state),
        }
        items.append(Item(weight.names[0], row, weight.elements))
    sizes = ("params", "net_params", "params_pct", "trainable_params", "effective_params", "param_bytes")
    headings = headings_of(NODE, Heading("shape", "Shape", "shape"), *sizes, _STATE)
    pruned = ["effective_params"] if analysis.whole.size("pruned") else []
    default = ["shape", "params", *pruned, "params_pct", "param_bytes", "state"]
    return with_total(analysis, Listing(items, headings, default), "params_pct")


def calls(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    need(analysis.timed, "calls", "use graphprof.profile(), or call the model outside metering()")
    return _with_device_totals(_single_calls(analysis) if fold is False else _calls_by_shape(analysis))


def _calls_by_shape(analysis: Analysis) -> Listing:
    groups: dict[tuple[int, str], list[int]] = {}
    for index, path in enumerate(analysis.recording.paths):
        if path.timing.calls or path.timing.total_ns:
            groups.setdefault((path.node, path.shapes), []).append(index)
    columns = ["type", "device", "calls", *(id for id, metric in METRICS.items() if metric.group in ("time", "ranks"))]
    items = []
    for (node, shapes), paths in groups.items():
        share = analysis.share(node, paths)
        row = {column: METRICS[column].read(share) for column in columns}
        row["input_shape"] = shapes or None
        items.append(Item(analysis.recording.nodes[node].name, row, share.net.ns, marks_of(share, row)))
    shaped = ["input_shape"] if any(shapes for _, shapes in groups) else []
    default = [*shaped, "device", "calls", "p50_s", "net_s", "net_pct"]
    return Listing(items, headings_of("input_shape", *columns), default, sort="net_s", nested=True)


def _single_calls(analysis: Analysis) -> Listing:
    recording = analysis.recording
    need(bool(recording.timeline), "calls", "single calls come from the kept runs, and none was kept")
    whole_ns = sum(run.duration_ns for run in recording.timeline if run.path[0] not in analysis.apart)
    items, number = [], 0
    for run in recording.timeline:
        is_run = run.path[0] not in analysis.apart
        number += is_run
        for span in sorted(range(len(run.path)), key=run.start_ns.__getitem__):
            path = recording.paths[run.path[span]]
            node = recording.nodes[path.node]
            row: dict[str, Value] = {
                "type": node.type,
                "device": node.device,
                "input_shape": path.shapes or None,
                "run": number if is_run else None,
                "track": run.tracks[run.track[span]].name,
                "errors": int(run.failed[span]),
                "start_s": (run.start_ns[span] - run.start_ns[0]) / 1e9,
                "total_s": (run.end_ns[span] - run.start_ns[span]) / 1e9,
                "net_s": run.net_ns[span] / 1e9,
                "net_pct": (percent(run.net_ns[span], whole_ns) or 0.0) if is_run else None,
            }
            times = {id: row[id] for id in ("total_s", "net_s", "net_pct")}
            marks = marks_of(analysis.share(path.node, [run.path[span]]), times) if analysis.marks else {}
            items.append(Item(node.name, row, run.net_ns[span], marks))
    own = Heading("run", "Run", "count"), Heading("track", "Track", "text"), Heading("start_s", "Start", "s")
    headings = headings_of("type", "device", "input_shape", *own, "errors", "total_s", "net_s", "net_pct")
    shaped = ["input_shape"] if any(path.shapes for path in recording.paths) else []
    default = [*shaped, "device", "run", "start_s", "total_s", "net_s", "net_pct"]
    note = f"The calls of the last {number:,} of {recording.runs:,} runs."
    return Listing(items, headings, default, note=note, nested=True)


def values(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    items = []
    for index in dict.fromkeys(analysis.node_of):
        if found := add_values(analysis.meterings[path].values for path in analysis.paths_of[index]):
            node = analysis.recording.nodes[index]
            row: dict[str, Value] = {"type": node.type, "state": found.state}
            if found.elements:
                sd = None if found.variance is None else math.sqrt(found.variance)
                row.update(mean=found.mean, sd=sd, min=found.min, max=found.max)
                row.update(elements=found.elements, zeros=found.zeros, nans=found.nans, infs=found.infs)
            items.append(Item(node.name, row, found.nans + found.infs))
    need(bool(items), "values", "pass values=True, and meter a run")
    shown = [
        Heading("elements", "Count", "count", "sum"),
        Heading("mean", "Mean", "number"),
        Heading("sd", "SD", "number"),
        Heading("min", "Min", "number"),
        Heading("max", "Max", "number"),
        Heading("zeros", "Zeros", "count", "sum"),
        Heading("nans", "NaN", "count", "sum"),
        Heading("infs", "Inf", "count", "sum"),
        _STATE,
    ]
    return Listing(items, headings_of(*shown, "type"), [heading.id for heading in shown])


LISTINGS: dict[str, Callable[[Analysis, bool | None, int | None], Listing]] = {
    "ops": ops,
    "python": python,
    "generation": generations,
    "params": params,
    "calls": calls,
    "values": values,
}
