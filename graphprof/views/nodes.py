"""The views whose rows are nodes: `tree` and `flat`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from graphprof.core.analysis import Analysis, Cost, Share, add_costs
from graphprof.core.metrics import METRICS
from graphprof.core.recording import NO_PARENT
from graphprof.views import budget, entries, folding
from graphprof.views.columns import METRIC_HEADINGS, Cells, Where, matcher, sorter
from graphprof.views.entries import NODE, OP, REST, Entry

MAX_ROWS = 48
# These describe one call or one node, and say nothing of a mixed bag.
_UNMIXABLE = dict.fromkeys(
    ("mean_s", "std_s", "p50_s", "p95_s", "p99_s", "iqr_s", "throughput", "first_item_s", "type", "details")
) | dict.fromkeys(("input_shape", "output_shape"))


class Line(NamedTuple):
    entry: Entry
    depth: int
    share: Share


class Selection(NamedTuple):
    """`owners` gives, for each call path, the entry whose net holds its cost."""

    lines: list[Line]
    owners: list[Entry]
    note: str


def cells_of(name: str, share: Share) -> Cells:
    return Cells(name, lambda column: METRICS[column].read(share), METRIC_HEADINGS)


def select(
    analysis: Analysis,
    *,
    flat: bool,
    depth: int | None = None,
    where: Where | None = None,
    sort: str | None = None,
    fold: bool | None = None,
    max_rows: int | None = None,
    extras: bool = True,
) -> Selection:
    """Choose the rows. `extras` allows rows for ops and for nodes that never ran."""
    arrange = sorter(sort or "order", METRIC_HEADINGS)
    tops = entries.build(analysis, once=flat, idle=extras)
    count = len(entries.walk(tops))
    if depth is not None or where is not None:
        entries.prune(tops, depth, None if where is None else _entry_test(analysis, matcher(where)))
    everything = entries.walk(tops)
    entries.shorten_labels(everything)
    filtered, kept = count - len(everything), len(everything)
    over = max_rows is not None and kept > max_rows
    if over or fold:
        entries.weigh(analysis, everything)
        if fold is not False:
            folding.fold(analysis, everything, tops)
    folded = len(entries.walk(tops))
    if max_rows is not None and folded > max_rows:
        tops = budget.trim(tops, max_rows, flat)
    elif extras and not flat and folded == kept and where is None and analysis.metered:
        entries.add_ops(analysis, tops, (max_rows or MAX_ROWS) - kept, depth)

    shown = entries.walk(tops)
    owners, nets = _assign(analysis, shown)
    shares = {entry: _share(analysis, entry, nets[entry]) for entry in shown}

    def arranged(siblings: list[Entry]) -> list[Entry]:
        last = [entry for entry in siblings if entry.kind == REST and not flat]
        rest = siblings[: len(siblings) - len(last)]
        return arrange(rest, lambda entry: cells_of(entry.name, shares[entry])) + last if sort else siblings

    lines = []
    stack = [(entry, 0) for entry in reversed(tops if flat else arranged(tops))]
    while stack:
        entry, level = stack.pop()
        lines.append(Line(entry, level, shares[entry]))
        stack += [(child, level + 1) for child in reversed(entry.children if flat else arranged(entry.children))]
    if flat:
        lines = [Line(entry, 0, shares[entry]) for entry in arranged([line.entry for line in lines])]
    left_out = folded - sum(entry.kind == NODE for entry in shown)
    return Selection(lines, owners, _note(count, filtered, kept - folded, left_out))


def _entry_test(analysis: Analysis, matches: Callable[[Cells], bool]) -> Callable[[Entry], bool]:
    def keeps(entry: Entry) -> bool:
        params = Cost(params=analysis.weights.owned_params[entry.nodes[0]])
        net = add_costs([params, *(analysis.own[path] for path in entry.paths)])
        return matches(cells_of(entry.name, _share(analysis, entry, net)))

    return keeps


def _assign(analysis: Analysis, shown: list[Entry]) -> tuple[list[Entry], dict[Entry, Cost]]:
    """Give each cost to its own row, or else to the nearest row above it."""
    if not shown:
        return [], {}
    by_path = {path: entry for entry in shown if entry.kind != OP for path in entry.paths}
    costs: dict[Entry, list[Cost]] = {entry: [] for entry in shown}
    owners: list[Entry] = []
    for index, (parent, cost) in enumerate(zip(analysis.parent_of, analysis.own, strict=True)):
        owners.append(by_path.get(index) or (shown[0] if parent == NO_PARENT else owners[parent]))
        costs[owners[index]].append(cost)
    for entry in shown:
        if entry.op is not None:
            cost = analysis.op_cost(entry.op, entry.paths[0])
            costs[entry].append(cost)
            costs[owners[entry.paths[0]]].append(Cost(macs=-cost.macs, flops=-cost.flops))
    if analysis.weighed:
        by_node = {node: entry for entry in reversed(shown) for node in entry.nodes}
        params, owned = dict.fromkeys(shown, 0), analysis.weights.owned_params
        for node in analysis.dag.top_down:
            if node not in by_node:
                paths, parents = analysis.paths_of[node], analysis.dag.parents[node]
                by_node[node] = owners[paths[0]] if paths else by_node[parents[0]] if parents else shown[0]
            params[by_node[node]] += owned[node]
        for entry, amount in params.items():
            costs[entry].append(Cost(params=amount))
    return owners, {entry: add_costs(parts) for entry, parts in costs.items()}


def _share(analysis: Analysis, entry: Entry, net: Cost) -> Share:
    if entry.op is not None:
        op = entry.op
        fixed: dict[str, Any] = dict.fromkeys(("output_bytes", "peak_bytes", "flops_per_s"))
        fixed.update(type="op", output_shape=op.output_shape, net_params=0, calls=None if analysis.timed else op.calls)
        share = Share(analysis, [], [], net, fixed=fixed)
        share.macs, share.flops, share.metered = net.macs, net.flops, op.known
        return share
    top = analysis.call_tree.outermost(entry.paths)
    return Share(analysis, entry.nodes, entry.paths, net, top, _UNMIXABLE if entry.kind == REST else None)


def _note(count: int, filtered: int, folded: int, left_out: int) -> str:
    reasons = {"not asked for": filtered, "folded into repeats": folded, "left out": left_out}
    parts = [f"{amount:,} {reason}" for reason, amount in reasons.items() if amount]
    return f"Of {count:,} rows, {' and '.join(parts)}; the rows shown hold their cost." if parts else ""


def label_of(line: Line, *, full: bool, typed: bool) -> str:
    entry = line.entry
    text = entry.name if full else entry.label
    if entry.kind != NODE:
        return f"{text}()" if entry.kind == OP else text
    kind = METRICS["type"].read(line.share) if typed else None
    copies = len(entry.nodes) if full else entry.repeats
    tags = [*([kind] if kind and kind != text else []), *([f"x{copies}"] if copies > 1 else [])]
    return f"{text} ({' '.join(tags)})" if tags else text


def default_columns(analysis: Analysis, flat: bool) -> list[str]:
    """What was measured, and of the rarer figures those that have something to say."""
    recording = analysis.recording
    timings = analysis.timings if analysis.timed else ()
    timed, metered = analysis.timed or not analysis.metered, analysis.metered
    wanted = {
        "output_shape": not timed,
        "calls": timed or not {1}.issuperset(analysis.metered_calls),
        "errors": any(timing.errors for timing in timings),
        "p50_s": timed,
        "p95_s": timed and not metered,
        "first_item_s": any(timing.streams for timing in timings),
        "total_s": timed and not metered,
        "total_pct": timed,
        "net_pct": timed,
        "critical_pct": analysis.overlaps,
        "slowest_rank": bool(recording.rank_ns),
        "slowest_rank_s": bool(recording.rank_ns),
        "params": metered,
        "macs": metered,
        "net_macs": flat and not timed,
        "flops_pct": not timed,
        "peak_bytes": metered,
    }
    return [column for column, shown in wanted.items() if shown]
