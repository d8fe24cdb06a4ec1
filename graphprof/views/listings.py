"""The views that are plain lists: `ops`, `params`, `calls` and `values`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import asdict

from graphprof.core.analysis import Analysis, add_costs
from graphprof.core.merge import add_values
from graphprof.core.metrics import METRICS
from graphprof.views.columns import METRIC_HEADINGS
from graphprof.views.entries import in_execution_order
from graphprof.views.grid import Heading

Record = dict[str, Any]


class Listing(NamedTuple):
    """`sums` names the columns that add up over records. The first is the measure of a record's importance."""

    records: list[Record]
    headings: dict[str, Heading]
    default: Sequence[str]
    sums: Sequence[str]
    sort: str = "order"
    note: str = ""


def _headings(*columns: str | tuple[str, str, str]) -> dict[str, Heading]:
    headings = [METRIC_HEADINGS[column] if isinstance(column, str) else Heading(*column) for column in columns]
    return {heading.id: heading for heading in headings}


def _need(measured: bool, view: str, remedy: str) -> None:
    if not measured:
        raise ValueError(f"the {view} view has nothing to show: {remedy}")


_METER = "use graphprof.summary(), or call the model inside profiler.metering()"


def ops(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    _need(analysis.metered, "ops", _METER)
    recording = analysis.recording
    executed = []
    stack: list[Any] = analysis.root_paths[::-1]
    while stack:
        item = stack.pop()
        if not isinstance(item, int):
            executed.append(item)
            continue
        children = [(recording.paths[child].node, child) for child in analysis.children[item]]
        own_ops: list[tuple[int, Any]] = [(op.after, (item, op)) for op in recording.paths[item].metering.ops]
        stack += reversed(in_execution_order(children, own_ops))

    grouped = max_rows is not None and len(executed) > max_rows if fold is None else fold
    groups: dict[Any, list[Any]] = {}
    for index, (at, op) in enumerate(executed):
        groups.setdefault((op.name, op.known) if grouped else index, []).append((at, op))
    records = []
    for members in groups.values():
        at, first = members[0]
        cost = add_costs(analysis.op_cost(op, at) for at, op in members)
        record = {
            "name": first.name,
            "calls": analysis.per_run(sum(op.calls * analysis.scale[at] for at, op in members)),
        }
        if not grouped:
            record.update(node=recording.nodes[recording.paths[at].node].name, output_shape=first.output_shape)
        if first.known:
            macs, flops = analysis.per_run(cost.macs), analysis.per_run(cost.flops)
            record.update(macs=macs, net_macs=macs, flops=flops, net_flops=flops)
            record["flops_pct"] = 100 * cost.flops / (analysis.whole.flops or 1)
        records.append(record)
    sums = ("flops", "calls", "macs", "net_macs", "net_flops", "flops_pct")
    headings = _headings(("node", "Node", "text"), "output_shape", *sums)
    default = [*([] if grouped else ["node", "output_shape"]), "calls", "macs", "flops", "flops_pct"]
    note = f"{len(executed):,} rows are grouped by op; fold=False lists each." if grouped and fold is None else ""
    return Listing(records, headings, default, sums, "flops" if grouped else "order", note)


def params(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    _need(analysis.weighed, "params", _METER)
    recording = analysis.recording
    records = [
        {
            "name": weight.names[0],
            "node": recording.nodes[weight.nodes[0]].name,
            "shape": weight.shape,
            "params": weight.elements,
            "net_params": weight.elements,
            "params_pct": 100 * weight.elements / (analysis.whole.size("params") or 1),
            "trainable_params": weight.elements if weight.kind == "trainable" else 0,
            "effective_params": weight.elements - weight.pruned,
            "param_bytes": weight.bytes,
            "state": ", ".join(
                [weight.kind, *([] if weight.used else ["never ran"]), *(f"also {n}" for n in weight.names[1:])]
            ),
        }
        for weight in recording.weights or ()
        if weight.kind != "buffer"
    ]
    sums = ("params", "net_params", "params_pct", "trainable_params", "effective_params", "param_bytes")
    headings = _headings(("node", "Node", "text"), ("shape", "Shape", "shape"), *sums, ("state", "State", "text"))
    pruned = ["effective_params"] if analysis.whole.size("pruned") else []
    return Listing(records, headings, ["shape", "params", *pruned, "params_pct", "param_bytes", "state"], sums)


def calls(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    _need(analysis.timed, "calls", "use graphprof.profile(), or call the model outside metering()")
    if fold is False:
        return _single_calls(analysis)
    paths = analysis.recording.paths
    groups: dict[tuple[int, str], list[int]] = {}
    for index, path in enumerate(paths):
        if path.timing.calls or path.timing.total_ns:
            groups.setdefault((path.node, path.shapes), []).append(index)
    columns = ["type", "device", "calls", *(id for id, metric in METRICS.items() if metric.group == "time")]
    records = []
    for (node, shapes), members in groups.items():
        share = analysis.share(node, members)
        record = {column: METRICS[column].read(share) for column in columns}
        records.append({"name": analysis.recording.nodes[node].name, "input_shape": shapes or None, **record})
    shaped = ["input_shape"] if any(shapes for _, shapes in groups) else []
    default = [*shaped, "device", "calls", "p50_s", "net_s", "net_pct"]
    sums = ("net_s", "calls", "errors", "net_pct", "critical_pct")
    return Listing(records, _headings("input_shape", *columns), default, sums, "net_s")


def _single_calls(analysis: Analysis) -> Listing:
    recording = analysis.recording
    _need(bool(recording.timeline), "calls", "single calls come from the kept runs, and none was kept")
    whole_ns = sum(run.duration_ns for run in recording.timeline) or 1
    records = []
    for number, run in enumerate(recording.timeline, 1):
        for span in sorted(range(len(run.path)), key=run.start_ns.__getitem__):
            path = recording.paths[run.path[span]]
            node = recording.nodes[path.node]
            records.append(
                {
                    "name": node.name,
                    "type": node.type,
                    "device": node.device,
                    "input_shape": path.shapes or None,
                    "run": number,
                    "track": run.tracks[run.track[span]].name,
                    "errors": int(run.failed[span]),
                    "start_s": (run.start_ns[span] - run.start_ns[0]) / 1e9,
                    "total_s": (run.end_ns[span] - run.start_ns[span]) / 1e9,
                    "net_s": run.net_ns[span] / 1e9,
                    "net_pct": 100 * run.net_ns[span] / whole_ns,
                }
            )
    own = ("run", "Run", "count"), ("track", "Track", "text"), ("start_s", "Start", "s")
    headings = _headings("type", "device", "input_shape", *own, "errors", "total_s", "net_s", "net_pct")
    shaped = ["input_shape"] if any(path.shapes for path in recording.paths) else []
    default = [*shaped, "device", "run", "start_s", "total_s", "net_s", "net_pct"]
    note = f"The calls of the last {len(recording.timeline):,} of {recording.runs:,} runs."
    return Listing(records, headings, default, ("net_s", "errors", "net_pct"), note=note)


def values(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    recording = analysis.recording
    records = []
    for node in dict.fromkeys(analysis.node_of):
        if found := add_values(recording.paths[index].metering.values for index in analysis.paths_of[node]):
            record: Record = {
                "name": recording.nodes[node].name,
                "type": recording.nodes[node].type,
                "state": found.state,
            }
            if found.elements:
                record.update(asdict(found), sd=None if found.variance is None else math.sqrt(found.variance))
                record["not_finite"] = found.nans + found.infs
            records.append(record)
    _need(bool(records), "values", "pass values=True, and meter a run")
    figures = [(id, id.capitalize() if id != "sd" else "SD", "number") for id in ("mean", "sd", "min", "max")]
    counts = [("zeros", "Zeros", "count"), ("nans", "NaN", "count"), ("infs", "Inf", "count")]
    headings = _headings(("elements", "Count", "count"), *figures, *counts, ("state", "State", "text"))
    sums = ("not_finite", "elements", "zeros", "nans", "infs")
    return Listing(records, {**headings, **_headings("type")}, list(headings), sums)


LISTINGS: dict[str, Callable[[Analysis, bool | None, int | None], Listing]] = {
    "ops": ops,
    "params": params,
    "calls": calls,
    "values": values,
}


def add_up(name: str, records: Sequence[Record], sums: Sequence[str]) -> Record:
    total: Record = {"name": name}
    for column in sums:
        known = [record[column] for record in records if record.get(column) is not None]
        total[column] = sum(known) if known else None
    return total
