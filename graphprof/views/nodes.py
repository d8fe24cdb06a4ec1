"""The views whose rows are nodes: `tree` and `flat`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphprof.core.analysis import Analysis, Share
from graphprof.core.metrics import METRICS
from graphprof.core.recording import NO_PARENT
from graphprof.core.sums import Cost, add_costs
from graphprof.views import budget, entries, folding
from graphprof.views.columns import Cells, Order, cells_of, matcher
from graphprof.views.entries import Entry
from graphprof.views.grid import METRIC_HEADINGS, Heading
from graphprof.views.request import Request


class Line(NamedTuple):
    entry: Entry
    depth: int
    share: Share


class Selection(NamedTuple):
    """`owners` gives, for each call path, the entry whose net holds its cost."""

    lines: list[Line]
    owners: list[Entry]
    note: str


def select(analysis: Analysis, request: Request, *, extras: bool = True) -> Selection:
    """Choose the rows: build, prune, fold, trim, and give each its share. `extras` allows ops and idle nodes."""
    request.check()
    order = Order(request.sort or "order", METRIC_HEADINGS)
    flat, depth, where, max_rows = request.view == "flat", request.depth, request.where, request.max_rows

    tops = entries.build(analysis, once=flat, idle=extras)
    kept = entries.walk(tops)
    if depth is not None or where is not None:
        entries.prune(tops, depth, None if where is None else _entry_test(analysis, matcher(where)))
        kept = entries.walk(tops)
    entries.shorten_labels(kept)

    folded = kept
    if request.fold or (max_rows is not None and len(kept) > max_rows):
        entries.weigh(analysis, kept)
        if request.fold is not False:
            folding.fold(analysis, kept, tops)
            if where is not None:
                folding.fold_inner_numbers(tops)
            folded = entries.walk(tops)
    if max_rows is not None and len(folded) > max_rows:
        tops = budget.trim_tree(tops, max_rows, flat)
    elif extras and not flat and len(folded) == len(kept) and where is None and analysis.metered:
        entries.add_ops(analysis, tops, (max_rows or budget.MAX_ROWS) - len(kept), depth)

    shown = entries.walk(tops)
    owners, shares = _assign(analysis, shown)
    lines = _lines(tops, shares, order if request.sort and not flat else None)
    if flat:
        lines = [Line(line.entry, 0, line.share) for line in lines]
        lines = order.sorted(lines, lambda line: cells_of(line.entry.name, line.share))
        lines.sort(key=lambda line: not line.share.in_runs)
    left_out = len(folded) - sum(entry.kind == "node" for entry in shown)
    return Selection(lines, owners, _note(len(kept), len(kept) - len(folded), left_out, where is not None))


def selection_of(analysis: Analysis, tops: list[Entry]) -> Selection:
    """For entries that have been chosen in some other way."""
    owners, shares = _assign(analysis, entries.walk(tops))
    return Selection(_lines(tops, shares, None), owners, "")


def _lines(tops: list[Entry], shares: dict[Entry, Share], order: Order | None) -> list[Line]:
    """Depth first. With an order, siblings are sorted, but calls in no run and the row for those left out stay last."""

    def arranged(siblings: list[Entry]) -> list[Entry]:
        if order is None:
            return siblings
        ordered = order.sorted(siblings, lambda entry: cells_of(entry.name, shares[entry]))
        return sorted(ordered, key=lambda entry: (entry.kind == "rest", not shares[entry].in_runs))

    lines = []
    stack = [(entry, 0) for entry in reversed(arranged(tops))]
    while stack:
        entry, depth = stack.pop()
        lines.append(Line(entry, depth, shares[entry]))
        if entry.children:
            stack += [(child, depth + 1) for child in reversed(arranged(entry.children))]
    return lines


def _entry_test(analysis: Analysis, matches: Callable[[Cells], bool]) -> Callable[[Entry], bool]:
    def keeps(entry: Entry) -> bool:
        net = analysis.net_cost(entry.nodes[0], entry.paths)
        return matches(cells_of(entry.name, _share(analysis, entry, net)))

    return keeps


def _assign(analysis: Analysis, shown: list[Entry]) -> tuple[list[Entry], dict[Entry, Share]]:
    """Give each cost to its own row, or else to the nearest row above it."""
    if not shown:
        return [], {}
    by_path = {path: entry for entry in shown if entry.kind != "op" for path in entry.paths}
    paths_of: dict[Entry, list[int]] = {entry: [] for entry in shown}
    owners: list[Entry] = []
    for path, parent in enumerate(analysis.parent_of):
        owners.append(owner := by_path.get(path) or (shown[0] if parent == NO_PARENT else owners[parent]))
        paths_of[owner].append(path)
    ops: dict[Entry, list[Cost]] = {}  # An op's row takes its cost out of its caller's.
    for entry in shown:
        if entry.op is not None:
            ops[entry] = [cost := analysis.op_cost(entry.op, entry.paths[0])]
            ops.setdefault(owners[entry.paths[0]], []).append(Cost(macs=-cost.macs, flops=-cost.flops))
    params, idle = dict.fromkeys(shown, 0), dict[Entry, list[int]]()
    if analysis.weighed:
        by_node = {node: entry for entry in reversed(shown) for node in entry.nodes}
        for node in analysis.dag.top_down:
            if (holder := by_node.get(node)) is None:
                paths, parents = analysis.paths_of[node], analysis.dag.parents[node]
                holder = by_node[node] = owners[paths[0]] if paths else by_node[parents[0]] if parents else shown[0]
                if not paths:
                    idle.setdefault(holder, []).append(node)
            params[holder] += analysis.owned_params[node]
    shares = {}
    for entry, paths in paths_of.items():
        net = analysis.own_cost(paths, params[entry])
        shares[entry] = share = _share(analysis, entry, add_costs([net, *ops[entry]]) if entry in ops else net)
        share.hidden = (*map(analysis.node_of.__getitem__, paths), *idle.get(entry, ()))
    return owners, shares


def _share(analysis: Analysis, entry: Entry, net: Cost) -> Share:
    if entry.op is not None:
        return analysis.op_share(entry.op, entry.paths[0], net)
    return Share(analysis, entry.nodes, entry.paths, net, mixed=entry.kind == "rest")


def _note(count: int, folded: int, left_out: int, filtered: bool) -> str:
    if not left_out:
        return "The cost of what does not match is in the net of the row above it." if filtered else ""
    repeats = f"{folded:,} folded into repeats and " if folded else ""
    return f"Of {count:,} rows, {repeats}{left_out:,} left out; the rows shown hold their cost."


def folding_note(lines: Sequence[Line], headings: Sequence[Heading]) -> str:
    """Says which figures of a folded row are not sums."""
    repeats = next((len(line.entry.nodes) for line in lines if line.entry.repeats > 1), None)
    if repeats is None:
        return ""
    note = f"A row marked x{repeats} adds up {repeats} repeats"
    single = [h.header for h in headings if h.adds in ("never", "pooled") and h.unit in ("s", "B")]
    listed = " and ".join(filter(None, [", ".join(single[:-1]), *single[-1:]]))
    return f"{note}, but its {listed} {'are' if len(single) > 1 else 'is'} of one call." if single else f"{note}."


def stages_among_layers(lines: Sequence[Line]) -> set[Entry]:
    """The rows to set off from the others: none if all are stages, or if there is only one."""
    shown = [line.entry for line in lines if line.entry.kind == "node"]
    stages = {entry for entry in shown if entry.is_stage}
    return stages if 1 < len(stages) < len(shown) else set()


def label_of(line: Line, *, full: bool, typed: bool) -> str:
    entry = line.entry
    text = entry.name if full else entry.label
    if entry.kind != "node":
        return f"{text}()" if entry.kind == "op" else text
    kind = METRICS["type"].read(line.share) if typed else None
    copies = len(entry.nodes) if full else entry.repeats
    tags = [*([str(kind)] if kind and kind != text else []), *([f"x{copies}"] if copies > 1 else [])]
    text = f"{text} ({' '.join(tags)})" if tags else text
    return text if line.share.in_runs or line.depth else f"{text}, in no run"


def default_columns(analysis: Analysis, flat: bool) -> list[str]:
    """What was measured, and of the rarer figures those that have something to say."""
    recording = analysis.recording
    timings = analysis.timings if analysis.timed else ()
    timed, metered = analysis.timed or not analysis.metered, analysis.metered
    generations = (part.generations for path in recording.paths for part in (path.timing, path.metering))
    wanted = {
        "output_shape": not timed,
        "calls": timed or not {1}.issuperset(analysis.metered_calls),
        "errors": any(timing.errors for timing in timings),
        "p50_s": timed,
        "p95_s": timed and not metered,
        "first_item_s": any(timing.streams for timing in timings),
        **dict.fromkeys(["prompt_tokens", "new_tokens"], any(g.counted > g.local for g in generations)),
        **dict.fromkeys(["prefill_s", "decode_s"], any(timing.generations.local for timing in timings)),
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
