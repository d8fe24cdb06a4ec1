"""The tree of possible rows, before folding and the budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

from msgspec import Struct, field

from graphprof.core.analysis import Analysis
from graphprof.core.recording import OpCount

Kind = Literal["node", "op", "rest"]  # "rest" stands for the siblings that were left out.
Step = TypeVar("Step")
NEARLY_ALL = 0.9  # A part that has this much of a whole can stand for it.


class Entry(Struct, eq=False, gc=False):
    """A possible row: some calls of some nodes, or an op. The collector skips it, so it may be in no cycle."""

    label: str  # The name as seen from the parent.
    nodes: Sequence[int]
    paths: Sequence[int]
    kind: Kind = "node"
    prefix: str = ""  # The rest of the name.
    op: OpCount | None = None
    is_stage: bool = False  # Otherwise it is a layer or an op.
    repeats: int = 1
    structure: int = 0  # Equal for entries that can fold together.
    weight: float = 0.0  # Its largest share of the time, the compute or the parameters.
    children: list[Entry] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.prefix + self.label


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
    nodes, node_of, children, stages = analysis.recording.nodes, analysis.node_of, analysis.children, analysis.stages
    top = Entry("", (), ())
    first: dict[int, Entry] = {}
    pending = [(top, [*analysis.root_paths, *analysis.apart_paths])]
    for parent, paths in pending:
        by_node: dict[int, list[int]] = {}
        for path in paths:
            by_node.setdefault(node_of[path], []).append(path)
        for node, own in by_node.items():
            if once and node in first:
                continue
            own = analysis.paths_of[node] if once else own
            entry = Entry(nodes[node].name, (node,), tuple(own), is_stage=node in stages)
            first.setdefault(node, entry)
            parent.children.append(entry)
            if below := children[own[0]] if len(own) == 1 else [child for path in own for child in children[path]]:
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
            first[node] = Entry(recording.nodes[node].name, [node], [], is_stage=node in analysis.stages)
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
    """Under `encoder`, the row of `encoder.layer` reads `layer`."""
    for entry in [entry for entry in entries if entry.children]:
        prefix = entry.name + "."
        for child in entry.children:
            if child.label.startswith(prefix):
                child.prefix, child.label = prefix, child.label[len(prefix) :]


def weigh(analysis: Analysis, entries: list[Entry]) -> None:
    """Set each entry's `weight`, by which folding and the budget judge what matters."""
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
    """Give the functional ops of composite nodes rows among their layers, if all of them fit. Never among stages."""
    paths = analysis.recording.paths
    found: list[tuple[Entry, list[tuple[int, OpCount]]]] = []
    for entry in walk(tops):
        ops = [(path, op) for path in entry.paths for op in paths[path].metering.ops]
        is_whole_model = tops == [entry] and len(ops) > 1 and depth != 0 and entry.nodes[0] not in analysis.holders
        if (entry.children or is_whole_model) and not any(child.is_stage for child in entry.children):
            found.append((entry, ops))
    if sum(len(ops) for _, ops in found) > room:
        return
    for entry, ops in found:
        rows = []
        for path, op in ops:
            rows.append((op.after, Entry(op.name, [], [path], "op", prefix=f"{entry.name}:", op=op)))
        entry.children = in_execution_order([(child.nodes[0], child) for child in entry.children], rows)
