"""The `ops` view: what the meters counted of each op and, once calls have been explained, how long it took."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphprof.core.analysis import Analysis, Value
from graphprof.core.metrics import percent
from graphprof.core.record import add_up
from graphprof.core.recording import OpCount
from graphprof.core.roofline import OpSplit, moved_bytes, split_ops
from graphprof.core.sums import add_costs
from graphprof.views.entries import in_execution_order
from graphprof.views.grid import Heading
from graphprof.views.listing import METER, NODE, Item, Listing, headings_of, need, with_total

_HEADINGS = headings_of(
    NODE,
    *("output_shape", "flops", "calls", "macs", "net_macs", "net_flops", "flops_pct"),
    Heading("moved_bytes", "Moved", "B", "sum", "lower"),
)
_TIME_HEADINGS = headings_of(
    Heading("time_s", "Time", "s", "sum", "lower"),
    Heading("time_pct", "Time %", "%", "sum"),
    "flops_per_s",
    Heading("roof_pct", "Roof %", "%", "pooled", "higher"),
    Heading("bound", "Bound", "text"),
)


class _Counted(NamedTuple):
    path: int
    op: OpCount


class _Timed(NamedTuple):
    op: OpSplit
    runs: float  # That it is summed over.


def ops(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    need(analysis.metered or analysis.explained, "ops", METER)
    listing = (_timed_ops if analysis.explained else _counted_ops)(analysis, fold, max_rows)
    return with_total(analysis, listing, "flops_pct")


def _is_grouped(rows: int, fold: bool | None, max_rows: int | None) -> tuple[bool, str]:
    """With a note if that was not asked for."""
    if fold is None and max_rows is not None and rows > max_rows:
        return True, f"{rows:,} rows are grouped by op; fold=False lists each."
    return bool(fold), ""


def _in_order(analysis: Analysis) -> Iterator[_Counted]:
    tops = analysis.counted([path for path in analysis.top_paths if analysis.metered_calls[path]])
    stack: list[int | _Counted] = [*reversed(tops)]  # Paths that are yet to be opened, and ops.
    while stack:
        step = stack.pop()
        if isinstance(step, _Counted):
            yield step
            continue
        children = [(analysis.node_of[child], child) for child in analysis.children[step]]
        metering = analysis.meterings[step]
        own = [(op.after, _Counted(step, op)) for op in (*metering.ops, *metering.moves)]
        steps: list[int | _Counted] = in_execution_order(children, own)
        stack += reversed(steps)


def _counts(analysis: Analysis, members: Sequence[_Counted]) -> dict[str, Value]:
    """For one run."""
    scale = analysis.scale
    row: dict[str, Value] = {"calls": analysis.per_run(sum(op.calls * scale[path] for path, op in members))}
    if moved_bytes(op for _, op in members) is not None:
        row["moved_bytes"] = analysis.per_run(sum((op.moved_bytes or 0) * scale[path] for path, op in members))
    if all(op.known for _, op in members):
        cost = add_costs(analysis.op_cost(op, path) for path, op in members)
        macs, flops = analysis.per_run(cost.macs), analysis.per_run(cost.flops)
        row.update(macs=macs, net_macs=macs, flops=flops, net_flops=flops)
        if members[0].path not in analysis.apart:
            row["flops_pct"] = percent(cost.flops, analysis.whole.flops) or 0.0
    return row


def _counted_ops(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    executed = list(_in_order(analysis))
    grouped, note = _is_grouped(len(executed), fold, max_rows)
    groups: dict[object, list[_Counted]] = {}
    for index, step in enumerate(executed):
        groups.setdefault((step.op.name, step.op.known) if grouped else index, []).append(step)
    items = []
    for members in groups.values():
        row, (path, op) = _counts(analysis, members), members[0]
        if not grouped:
            row.update(node=analysis.recording.nodes[analysis.node_of[path]].name, output_shape=op.output_shape)
        items.append(Item(op.name, row, float(row.get("flops") or 0)))
    default = [*([] if grouped else ["node", "output_shape"]), "calls", "macs", "flops", "flops_pct"]
    return Listing(items, _HEADINGS, default, sort="flops" if grouped else "order", note=note)


def _explained_runs(analysis: Analysis) -> dict[int, float]:
    """For each path under an explained root. As for the meters, runs stay those of the whole after `focus`."""
    recording, calls = analysis.recording, Counter[int]()
    tops = analysis.counted([path for path in analysis.top_paths if analysis.explanations[path].calls])
    for top in tops:
        calls[analysis.node_of[top]] += analysis.explanations[top].calls
    runs = {}
    for top in tops:
        metering, each_run = analysis.meterings[top], 1.0
        if metering.runs:
            each_run = metering.calls / metering.runs or analysis.calls[top] / max(recording.runs, 1) or 1.0
        runs.update(dict.fromkeys(analysis.call_tree.subtrees([top]), calls[analysis.node_of[top]] / each_run))
    return runs


def _timed_ops(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    """A row is one op of one node, whatever its shapes, since its times are not kept by shape."""
    recording = analysis.recording
    rows: dict[tuple[str, int], tuple[list[_Counted], list[_Timed]]] = {}
    for step in _in_order(analysis):
        rows.setdefault((step.op.name, analysis.node_of[step.path]), ([], []))[0].append(step)
    for path, runs in _explained_runs(analysis).items():
        for op in split_ops(recording.paths[path], analysis.roofs):
            rows.setdefault((op.name, analysis.node_of[path]), ([], []))[1].append(_Timed(op, runs))
    whole_ns = sum(op.split.ns / runs for _, timed in rows.values() for op, runs in timed)

    grouped, note = _is_grouped(len(rows), fold, max_rows)
    if grouped:
        by_node, rows = rows, {}
        for (name, _), (counts, times) in by_node.items():
            group = rows.setdefault((name, 0), ([], []))
            group[0].extend(counts)
            group[1].extend(times)
    items = []
    for (name, node), (counts, times) in rows.items():
        row = {**(_times(analysis, times, whole_ns) if times else {}), **(_counts(analysis, counts) if counts else {})}
        if not grouped:
            shapes = {op.output_shape for _, op in counts}
            row.update(
                node=recording.nodes[node].name,
                output_shape="various" if len(shapes) > 1 else min(shapes, default=None),
            )
        items.append(Item(name, row, float(row.get("time_s") or 0)))
    default = [*([] if grouped else ["node"]), "calls", "time_s", "time_pct"]
    if analysis.metered:
        default += ["flops", "flops_pct", "moved_bytes", "roof_pct", "bound"]
    else:
        note += " FLOPs, bytes and the roofline also need a call inside profiler.metering()."
    return Listing(items, {**_HEADINGS, **_TIME_HEADINGS}, default, sort="time_s", note=note.strip())


def _times(analysis: Analysis, members: Sequence[_Timed], whole_ns: float) -> dict[str, Value]:
    """For one run."""
    ns, split = sum(op.split.ns / runs for op, runs in members), add_up([op.split for op, _ in members])
    flops = sum(analysis.flops(op.macs, op.other_flops) for op, _ in members)
    calls = sum(op.calls / runs for op, runs in members)
    return {
        "calls": round(calls) if abs(calls - round(calls)) < 1e-9 else calls,
        "time_s": ns / 1e9,
        "time_pct": percent(ns, whole_ns),
        "flops_per_s": 1e9 * flops / split.ns if flops and split.ns else None,
        "roof_pct": split.roof_pct,
        "bound": split.bound if analysis.metered else None,
    }
