"""The views that are plain lists: `ops`, `params`, `calls` and `values`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphprof.core.analysis import Analysis, Value
from graphprof.core.marks import Mark, mark_of_sum
from graphprof.core.merge import add_values
from graphprof.core.metrics import METRICS, marks_of, percent
from graphprof.core.recording import OpCount
from graphprof.core.sums import add_costs
from graphprof.views.entries import in_execution_order
from graphprof.views.grid import METRIC_HEADINGS, Heading

_METER = "use graphprof.summary(), or call the model inside profiler.metering()"
_NODE, _STATE = Heading("node", "Node", "text"), Heading("state", "State", "text")


class Item(NamedTuple):
    name: str
    values: dict[str, Value]  # By column id. One that is missing is unknown.
    weight: float = 0  # The heaviest items stay when not all fit.
    marks: Mapping[str, Mark] = {}


class Listing(NamedTuple):
    items: list[Item]
    headings: dict[str, Heading]
    default: Sequence[str]
    totals: Sequence[Item] = ()
    sort: str = "order"
    note: str = ""
    nested: bool = False  # Items may lie below each other, as calls do.
    rest: Sequence[Item] = ()  # Those that count only in the last row.


def add_up(name: str, items: Sequence[Item], listing: Listing) -> Item:
    """The sums of the columns that add up."""
    sums: dict[str, Value] = {}
    for id, heading in listing.headings.items():
        if heading.adds == "sum" or (heading.adds == "inclusive" and not listing.nested):
            known = [value for item in items if isinstance(value := item.values.get(id), int | float)]
            sums[id] = sum(known) if known else None
    return Item(name, sums, marks={id: mark_of_sum(item.marks.get(id, "") for item in items) for id in sums})


def _with_total(analysis: Analysis, listing: Listing, pct: str) -> Listing:
    """Each item is exact, but their total lacks what the report missed, and so its percentages are too high."""
    total = add_up("Total", listing.items, listing)
    if analysis.marks:
        marks = marks_of(analysis.whole, {id: value for id, value in total.values.items() if id != pct})
        total = total._replace(marks=marks)
        total.values.update({id: None for id in marks if total.values[id] == 0})
        of_items = {pct: METRICS[pct].percent_mark("", analysis.whole)}
        listing = listing._replace(items=[item._replace(marks=of_items) for item in listing.items])
    return listing._replace(totals=[total])


def _with_device_totals(listing: Listing) -> Listing:
    """A sum, and then a total for each device, as TVM's table ends."""
    totals = [add_up("Sum", listing.items, listing)]
    for device in sorted({item.values["device"] for item in listing.items}, key=str):
        totals.append(add_up("Total", [item for item in listing.items if item.values["device"] == device], listing))
        totals[-1].values["device"] = device
    return listing._replace(totals=totals)


def _headings(*columns: str | Heading) -> dict[str, Heading]:
    headings = [METRIC_HEADINGS[column] if isinstance(column, str) else column for column in columns]
    return {heading.id: heading for heading in headings}


def _need(measured: bool, view: str, remedy: str) -> None:
    if not measured:
        raise ValueError(f"the {view} view has nothing to show: {remedy}")


class _Executed(NamedTuple):
    path: int
    op: OpCount


def _executed_ops(analysis: Analysis) -> Iterator[_Executed]:
    tops = analysis.counted([path for path in analysis.top_paths if analysis.metered_calls[path]])
    stack: list[int | _Executed] = [*reversed(tops)]  # Paths that are yet to be opened, and ops.
    while stack:
        step = stack.pop()
        if isinstance(step, _Executed):
            yield step
            continue
        children = [(analysis.node_of[child], child) for child in analysis.children[step]]
        own = [(op.after, _Executed(step, op)) for op in analysis.meterings[step].ops]
        steps: list[int | _Executed] = in_execution_order(children, own)
        stack += reversed(steps)


def ops(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    _need(analysis.metered, "ops", _METER)
    executed = list(_executed_ops(analysis))
    grouped = max_rows is not None and len(executed) > max_rows if fold is None else fold
    groups: dict[object, list[_Executed]] = {}
    for index, step in enumerate(executed):
        groups.setdefault((step.op.name, step.op.known) if grouped else index, []).append(step)
    items = []
    for members in groups.values():
        first = members[0]
        cost = add_costs(analysis.op_cost(op, path) for path, op in members)
        macs, flops = analysis.per_run(cost.macs), analysis.per_run(cost.flops)
        row: dict[str, Value] = {"calls": analysis.per_run(sum(op.calls * analysis.scale[at] for at, op in members))}
        if not grouped:
            node = analysis.recording.nodes[analysis.node_of[first.path]]
            row.update(node=node.name, output_shape=first.op.output_shape)
        if first.op.known:
            row.update(macs=macs, net_macs=macs, flops=flops, net_flops=flops)
            if first.path not in analysis.apart:
                row["flops_pct"] = percent(cost.flops, analysis.whole.flops) or 0.0
        items.append(Item(first.op.name, row, flops))
    headings = _headings(_NODE, "output_shape", "flops", "calls", "macs", "net_macs", "net_flops", "flops_pct")
    default = [*([] if grouped else ["node", "output_shape"]), "calls", "macs", "flops", "flops_pct"]
    note = f"{len(executed):,} rows are grouped by op; fold=False lists each." if grouped and fold is None else ""
    listing = Listing(items, headings, default, sort="flops" if grouped else "order", note=note)
    return _with_total(analysis, listing, "flops_pct")


def params(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    _need(analysis.weighed, "params", _METER)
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
    headings = _headings(_NODE, Heading("shape", "Shape", "shape"), *sizes, _STATE)
    pruned = ["effective_params"] if analysis.whole.size("pruned") else []
    default = ["shape", "params", *pruned, "params_pct", "param_bytes", "state"]
    return _with_total(analysis, Listing(items, headings, default), "params_pct")


def calls(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    _need(analysis.timed, "calls", "use graphprof.profile(), or call the model outside metering()")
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
    return Listing(items, _headings("input_shape", *columns), default, sort="net_s", nested=True)


def _single_calls(analysis: Analysis) -> Listing:
    recording = analysis.recording
    _need(bool(recording.timeline), "calls", "single calls come from the kept runs, and none was kept")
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
    headings = _headings("type", "device", "input_shape", *own, "errors", "total_s", "net_s", "net_pct")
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
    _need(bool(items), "values", "pass values=True, and meter a run")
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
    return Listing(items, _headings(*shown, "type"), [heading.id for heading in shown])


LISTINGS: dict[str, Callable[[Analysis, bool | None, int | None], Listing]] = {
    "ops": ops,
    "params": params,
    "calls": calls,
    "values": values,
}
