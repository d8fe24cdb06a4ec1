"""What a recording missed: the gaps that were noticed while recording, and those that its own figures show.

Each check gives a gap for every node concerned. They share one sentence, which a footer shows once.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from graphprof.core.durations import pool
from graphprof.core.graph import reachable
from graphprof.core.recording import NO_PARENT, Figures, Gap, Node, Sample, Weight
from graphprof.core.sums import Sums
from graphprof.core.words import some

_UNCOUNTED: tuple[Figures, ...] = ("parameters", "compute", "memory")
# A stage's own time is much if it is this share of the runs', and more for each run than a few lines of Python take.
_MUCH, _LEAST_NS = 0.25, 1_000_000
_FEW_RUNS, _LEAST_OF_FEW_NS = 3, 250_000_000  # In fewer runs, a cold start or a stall looks like work.
# Their tokenizers, processors, prompts and pipelines hold no model but those that discovery finds.
_KNOWN_PACKAGES = (
    *("transformers", "tokenizers", "sentencepiece", "tiktoken", "torchvision", "diffusers", "ultralytics"),
    *("langchain_core", "langgraph", "haystack", "llama_index"),
)
_USERS_FUNCTIONS = ("RunnableLambda", "RunnableGenerator", "RunnableCallable")  # Any code can be in these.
_PLAIN_MODULES = sys.stdlib_module_names - {"asyncio", "concurrent", "contextlib", "functools", "threading"}


class Audit:
    """`never_ran` has the parameters that no op touched, less those that may have run where work was missed.

    Their holders are among the nodes of `unknown_compute`. Of those in `unknown_calls` even the calls may be missing.
    """

    def __init__(self, sums: Sums) -> None:
        recording = sums.recording
        never_metered, elsewhere = _never_metered(sums), _unknown_stages(sums)
        missed = _reach(sums, [*recording.gaps, *never_metered, *elsewhere]) | sums.opaque_nodes
        self.never_ran = [
            weight
            for weight in recording.weights or ()
            if not weight.used and weight.kind != "buffer" and missed.isdisjoint(weight.nodes)
        ]
        if recording.other_workers and self.never_ran:
            elsewhere += _other_workers(sums, self.never_ran)
            self.never_ran = []
        self.unknown_calls = _reach(sums, elsewhere)
        self.unknown_compute = missed | self.unknown_calls
        first = [*_never_entered(sums), *recording.gaps, *_never_timed(sums)]
        self.gaps = (*first, *never_metered, *elsewhere, *_uncounted_ops(sums), *_outside_torch(sums))


def _gaps(sums: Sums, kind: str, nodes: Iterable[int], text: str, bounds: tuple[Figures, ...] = ()) -> list[Gap]:
    return [Gap(kind, sums.recording.nodes[node].name, text, bounds) for node in dict.fromkeys(nodes)]


def _names(sums: Sums, nodes: Iterable[int]) -> str:
    return some(sums.recording.nodes[node].name for node in nodes)


def _reach(sums: Sums, gaps: Iterable[Gap]) -> set[int]:
    """The nodes at which compute was missed, and those below them that had no metered call of their own."""
    starts = [sums.by_name[gap.node] for gap in gaps if "compute" in gap.lower_bounds and gap.node in sums.by_name]
    if not starts:
        return set()
    metered = {node for node, calls in zip(sums.node_of, sums.metered_calls, strict=True) if calls}
    edges = [edge for edge in sums.edges if edge[1] not in metered]
    return reachable(starts, edges) if edges else set(starts)


def _never_entered(sums: Sums) -> list[Gap]:
    """A root whose work is done in sections or stages has no need to be entered."""
    recording = sums.recording
    roots = [root for root in recording.roots if not sums.paths_of[root]]
    if roots and {sums.node_of[path] for path in sums.root_paths}.difference(recording.roots):
        parts = {sums.node_of[path] for path in sums.apart_paths}
        above = reachable(parts, ((child, parent) for parent, child in sums.edges)) if parts else set()
        roots = [root for root in roots if root in above]
    text = (
        f"No call of {_names(sums, roots)} was seen, so it has no runs and no latency: look its method up after "
        "attaching, or name the one that you call in methods=[...]."
    )
    return _gaps(sums, "root_never_entered", roots, text)


def _only_in(sums: Sums, first: Sequence[int], second: Sequence[int]) -> list[int]:
    """The outermost nodes that have calls in the `first` list, which is by path, and none in the `second`."""
    nodes = sums.recording.nodes
    in_second = {node for node, calls in zip(sums.node_of, second, strict=True) if calls}
    only = {node for node, calls in zip(sums.node_of, first, strict=True) if calls and node not in in_second}
    only = {node for node in only if nodes[node].type != "section"}
    return _outermost(sums, only)


def _outermost(sums: Sums, nodes: Collection[int]) -> list[int]:
    """Those that have a call from outside their number."""
    return [
        node
        for node in sorted(nodes)
        if any(
            sums.parent_of[at] == NO_PARENT or sums.node_of[sums.parent_of[at]] not in nodes
            for at in sums.paths_of[node]
        )
    ]


def _timed(sums: Sums) -> list[int]:
    """A generator that is still open has time and no call."""
    return [calls or ns for calls, ns in zip(sums.calls, sums.total_ns, strict=True)]


def _never_timed(sums: Sums) -> list[Gap]:
    nodes = _only_in(sums, sums.metered_calls, _timed(sums)) if sums.timed and sums.metered else []
    text = (
        f"Metered but never timed: {_names(sums, nodes)}, so that time is unknown; "
        "make the same call outside metering(), or profile() an input that takes the same branch every time."
    )
    return _gaps(sums, "never_timed", nodes, text)


def _never_metered(sums: Sums) -> list[Gap]:
    nodes = _only_in(sums, _timed(sums), sums.metered_calls) if sums.timed and sums.metered else []
    nodes = [node for node in nodes if node in sums.opaque_nodes or sums.weights.params_below[node]]
    text = (
        f"Timed but never metered: {_names(sums, nodes)}, so that compute is in no total; "
        "meter a run that takes the same branch, or call it directly inside metering() if another thread runs it."
    )
    return _gaps(sums, "never_metered", nodes, text, ("compute", "memory"))


def _is_of_unknown_kind(node: Node) -> bool:
    if node.mode or node.opaque or node.type in ("section", "stage") or "Tokenizer" in node.type:
        return False
    return node.package not in _KNOWN_PACKAGES or node.type in _USERS_FUNCTIONS


def _unknown_stages(sums: Sums) -> list[Gap]:
    if not (sums.root_ns and sums.metered):
        return []
    explained = {gap.node for gap in sums.recording.gaps}
    nodes = [
        index
        for index, node in enumerate(sums.recording.nodes)
        if _is_of_unknown_kind(node) and node.name not in explained and _is_slow_without_ops(sums, index)
    ]
    text = (
        f"Much of the time goes to {_names(sums, nodes)} with no op that graphprof can see, so a model there is not "
        "counted: name it in dependencies={...} or register_adapter(), or put plain code in a section or stages=."
    )
    return _gaps(sums, "unknown_stage", nodes, text, _UNCOUNTED)


def _is_slow_without_ops(sums: Sums, node: int) -> bool:
    meterings = [sums.meterings[path] for path in sums.paths_of[node]]
    has_no_ops = any(m.calls for m in meterings) and not any(m.ops for m in meterings)
    if not has_no_ops or _waits_for_workers(sums, node):
        return False
    paths = sums.paths_of[node]
    own = sums.own_cost(paths, 0)  # Ops that only move data, as a sort does, may explain the time.
    samples = [sample for path in paths for sample in sums.explanations[path].samples]
    known_ns = own.op_ns + own.python_ns * _plain_share(samples, "python_ns", _is_standard)
    known_ns += own.wait_ns * _plain_share(samples, "wait_ns", _is_plain_wait)
    return 2 * known_ns <= own.ns and _is_slow(sums, node)


def _plain_share(samples: Sequence[Sample], field: str, is_plain: Callable[[Sample], bool]) -> float:
    return sum(getattr(s, field) for s in samples if is_plain(s)) / (sum(getattr(s, field) for s in samples) or 1)


def _is_standard(sample: Sample) -> bool:
    """Any other function may be calling a model that is written in C."""
    return sample.file.partition("/")[0].removesuffix(".py") in _PLAIN_MODULES


def _is_plain_wait(sample: Sample) -> bool:
    """A sleep, or a wait in the stage's own file. One in a library, as for HTTP, may be for a model elsewhere."""
    return sample.function == "sleep" or not sample.caller or f"({sample.file.rpartition('/')[2]}:" in sample.caller


def _waits_for_workers(sums: Sums, node: int) -> bool:
    """Then its own time is a batcher's window, or a pool's queue and pickling."""
    children = [child for path in sums.paths_of[node] for child in sums.children[path]]
    # Callers wait longer for a call than it takes only if several of them share it.
    has_batches = any(sums.timings[at].waited_ns > sums.timings[at].total_ns for at in children)
    return has_batches or any(sums.recording.nodes[sums.node_of[at]].type == "job" for at in children)


def _is_slow(sums: Sums, node: int) -> bool:
    """Whether its own time is much of the runs'."""
    paths = [path for path in sums.paths_of[node] if path not in sums.apart]
    timings = [sums.timings[path] for path in paths]
    net_ns, total_ns = sum(timing.net_ns for timing in timings), sum(timing.total_ns for timing in timings)
    # A stall in a few calls is not the stage's work, so take every call to last as long as a quick one.
    quick_ns = pool(timing.durations for timing in timings).percentile(25) or 0
    net_ns -= max(total_ns - round(quick_ns * sum(timing.calls for timing in timings)), 0)
    net_ns -= sum(sums.timings[child].overhead_ns for path in paths for child in sums.children[path])
    runs = sum(sums.calls[path] for path in sums.root_paths)
    return net_ns >= max(_MUCH * sums.root_ns, _LEAST_NS * runs if runs >= _FEW_RUNS else _LEAST_OF_FEW_NS)


def _highest_uncalled(sums: Sums, nodes: Iterable[int]) -> list[int]:
    """For each node, the largest part of the model around it that had no call. One that had a call stands alone."""
    highest = list(range(len(sums.recording.nodes)))
    for node in sums.dag.top_down:
        for parent in sums.dag.parents[node][:1]:
            if not sums.paths_of[node] and not sums.paths_of[parent]:
                highest[node] = highest[parent]
    return list(dict.fromkeys(highest[node] for node in nodes if not sums.paths_of[node]))


def _other_workers(sums: Sums, untouched: Sequence[Weight]) -> list[Gap]:
    holders = [weight.nodes[0] for weight in untouched]
    nodes = [*_highest_uncalled(sums, holders), *(node for node in holders if sums.paths_of[node])]
    text = (
        f"No op was seen on {sum(weight.elements for weight in untouched):,} parameters in {_names(sums, nodes)}, "
        "which may have run in another thread or process: profile them there, and merge() the reports."
    )
    return _gaps(sums, "other_workers", nodes, text, ("compute", "memory"))


def _uncounted_ops(sums: Sums) -> list[Gap]:
    recording = sums.recording
    ruleless = [(path.node, op.name) for path in recording.paths for op in path.metering.ops if not op.known]
    text = f"Not counted: {some(sorted(name for _, name in ruleless), 8)}, so compute is a lower bound"
    is_onnx = all(name.startswith(("onnx.", "ai.onnx", "com.microsoft")) for _, name in ruleless)
    remedy = "; count such nodes of the ONNX graph yourself." if is_onnx else "; see graphprof.register_rule."
    gaps = _gaps(sums, "unknown_op", (n for n, _ in ruleless), text + remedy, ("compute",))

    if recording.outside_ops:
        text = (
            f"Not counted: {some(recording.outside_ops, 8)} (outside any call), so compute is a lower bound; "
            "name the method that you call in methods=[...]."
        )
        gaps += _gaps(sums, "op_outside_calls", recording.roots, text, ("compute",))

    return gaps


def _outside_torch(sums: Sums) -> list[Gap]:
    opaque = {node for node in sums.opaque_nodes if any(sums.metered_calls[at] for at in sums.paths_of[node])}
    with_torch = {node for node in opaque if any(sums.flops_below[at] for at in sums.paths_of[node])}
    # A pipeline of torch models may keep an array, such as a search index. That matters unless it is seen to be quick.
    if sums.root_ns:
        opaque -= {node for node in with_torch if sums.recording.nodes[node].declares and not _is_slow(sums, node)}
    outermost = _outermost(sums, opaque)
    text = (
        f"Not counted: the work of {_names(sums, outermost)} outside torch; "
        "go by its time, or state its cost with graphprof.register_adapter."
    )
    gaps = []
    for node in dict.fromkeys([*outermost, *sorted(with_torch & opaque)]):
        has_stated_weights = node not in with_torch and sums.weights.params_below[node]
        gaps += _gaps(sums, "outside_torch", [node], text, ("compute", "memory") if has_stated_weights else _UNCOUNTED)
    return gaps


def unknown_ops(sums: Sums) -> dict[str, int]:
    """By name, how often each thing that has no count ran."""
    recording = sums.recording
    counts = Counter(f"{name} (outside any call)" for name in recording.outside_ops)
    for path in recording.paths:
        node = recording.nodes[path.node]
        if node.opaque and path.metering.calls and not node.declares:
            counts[f"{node.type} (outside torch)"] += path.metering.calls
        for op in path.metering.ops:
            if not op.known:
                counts[op.name] += op.calls
    return dict(sorted(counts.items()))
