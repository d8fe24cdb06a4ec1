"""The tree of possible rows, before folding and the budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

from graphprof.core.analysis import Analysis
from graphprof.core.recording import OpCount

Kind = Literal["node", "op", "rest"]  # "rest" stands for the siblings that were left out.
Step = TypeVar("Step")


class Entry:
    """Some calls of some nodes, or an op. `label` is the name as seen from the parent; `stem` is the rest."""

    stem = ""
    op: OpCount | None = None
    repeats = 1
    shape = 0  # Equal for entries of the same structure.
    weight = 0.0  # Its largest share of the time, the compute or the parameters.

    def __init__(self, label: str, nodes: list[int], paths: list[int], kind: Kind = "node") -> None:
        self.label = label
        self.nodes = nodes
        self.paths = paths
        self.kind = kind
        self.children: list[Entry] = []

    @property
    def name(self) -> str:
        return self.stem + self.label


def walk(tops: Iterable[Entry]) -> list[Entry]:
    """All entries, parents first."""
    entries = list(tops)
    for entry in entries:
        entries += entry.children
    return entries


def build(analysis: Analysis, *, once: bool, idle: bool) -> list[Entry]:
    """An entry for each chain of callers or, with `once`, for each node under its nearest caller.

    `idle` adds the nodes that were never called and hold parameters that never ran.
    """
    recording = analysis.recording
    top = Entry("", [], [])
    first: dict[int, Entry] = {}
    pending = [(top, analysis.root_paths)]
    for parent, paths in pending:
        by_node: dict[int, list[int]] = {}
        for path in paths:
            by_node.setdefault(analysis.node_of[path], []).append(path)
        for node, own in by_node.items():
            if once and node in first:
                continue
            entry = Entry(recording.nodes[node].name, [node], analysis.paths_of[node] if once else own)
            first.setdefault(node, entry)
            parent.children.append(entry)
            below = []
            for path in entry.paths:
                below += analysis.children[path]
            if below:
                pending.append((entry, below))

    if idle:
        _add_idle_nodes(analysis, top, first)
    return top.children


def _add_idle_nodes(analysis: Analysis, top: Entry, first: dict[int, Entry]) -> None:
    """Hang each holder of unused parameters under its first parent, and so on up to a node that has an entry."""
    recording = analysis.recording
    wanted = {weight.nodes[0] for weight in recording.weights or () if not weight.used and weight.kind != "buffer"}
    if not wanted:
        return
    dag = analysis.dag
    for node in reversed(dag.top_down):
        if node in wanted and node not in first:
            wanted.update(dag.parents[node][:1])
    for node in dag.top_down:
        if node in wanted and node not in first:
            first[node] = Entry(recording.nodes[node].name, [node], [])
            (first[dag.parents[node][0]] if dag.parents[node] else top).children.append(first[node])


def prune(tops: list[Entry], depth: int | None, keeps: Callable[[Entry], bool] | None) -> None:
    """Drop what is too deep or unwanted. Roots stay, and a kept entry moves up to its nearest kept ancestor."""
    stack = [(child, top, 1) for top in reversed(tops) for child in reversed(top.children)]
    for top in tops:
        top.children = []
    while stack:
        entry, parent, level = stack.pop()
        if depth is not None and level > depth:
            continue
        children, entry.children = entry.children, []
        if keeps is None or keeps(entry):
            parent.children.append(entry)
            parent = entry
        stack += [(child, parent, level + 1) for child in reversed(children)]


def shorten_labels(entries: list[Entry]) -> None:
    for entry in [entry for entry in entries if entry.children]:
        stem = entry.stem + entry.label + "."
        for child in entry.children:
            if child.label.startswith(stem):
                child.stem, child.label = stem, child.label[len(stem) :]


def weigh(analysis: Analysis, entries: list[Entry]) -> None:
    whole, total_ns, flops_below = analysis.whole, analysis.total_ns, analysis.flops_below
    params_below = analysis.weights.params_below
    # Time counts most where it was measured, then compute, then parameters.
    discount = 0.25 if analysis.timed else 1.0
    per_ns, per_flop = 1 / (analysis.root_ns or 1), discount / (whole.flops or 1)
    per_param = 0.5 * discount**2 / (whole.size("params") or 1)
    for entry in entries:
        ns = flops = 0
        for path in entry.paths:
            ns += total_ns[path]
            flops += flops_below[path]
        entry.weight = max(ns * per_ns, flops * per_flop, params_below[entry.nodes[0]] * per_param)


def in_execution_order(children: Sequence[tuple[int, Step]], ops: Sequence[tuple[int, Step]]) -> list[Step]:
    """Merge children, each paired with its node, and ops, each paired with the node that was called before it."""
    position = {node: index for index, (node, _) in enumerate(children)}
    steps = [(index, step) for index, (_, step) in enumerate(children)]
    steps += [(position.get(after, -1), step) for after, step in ops]
    return [step for _, step in sorted(steps, key=lambda item: item[0])]  # Stable: a child precedes its ops.


def add_ops(analysis: Analysis, tops: list[Entry], room: int, depth: int | None) -> None:
    """Give the functional ops of composite nodes rows among their children, if all of them fit."""
    paths = analysis.recording.paths
    found: list[tuple[Entry, list[tuple[int, OpCount]]]] = []
    for entry in walk(tops):
        ops = [(path, op) for path in entry.paths for op in paths[path].metering.ops]
        if entry.children or (entry in tops and len(ops) > 1 and depth != 0):
            found.append((entry, ops))
    if sum(len(ops) for _, ops in found) > room:
        return
    for entry, ops in found:
        rows = []
        for path, op in ops:
            row = Entry(op.name, [], [path], "op")
            row.op, row.stem = op, f"{entry.name}:"
            rows.append((op.after, row))
        entry.children = in_execution_order([(child.nodes[0], child) for child in entry.children], rows)
