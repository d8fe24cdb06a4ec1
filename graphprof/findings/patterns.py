"""The findings about how a model is called: in a loop, on padding, with autograd on or in training mode."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from graphprof.core.recording import NO_PARENT
from graphprof.core.roofline import Cause
from graphprof.core.words import counted, some
from graphprof.findings.latency import LEAST_PCT, MOST, NEARLY_ALL, NO_ROOF, UNKNOWN, Finding, Kind, Latency

_LEAST_CALLS = 4
_LENGTH = re.compile(r"\[(\d{1,18})")
_VECTOR = re.compile(r"b?float\d+\[\d+\]")  # One of integers is more likely a batch of ids.


def _counts(latency: Latency, field: str) -> dict[int, int]:
    """By path, where there are any."""
    counts = enumerate(getattr(metering.patterns, field) for metering in latency.analysis.meterings)
    return {path: count for path, count in counts if count > 0 and path not in latency.analysis.apart}


def _by_node(latency: Latency, paths: Iterable[int]) -> Iterable[list[int]]:
    """The outermost of the paths."""
    groups: dict[int, list[int]] = {}
    for path in latency.analysis.call_tree.outermost(list(paths)):
        groups.setdefault(latency.paths[path].node, []).append(path)
    return groups.values()


def _finding(
    latency: Latency, paths: Sequence[int], causes: Sequence[str] | None, cause: Cause, kind: Kind, text: str
) -> Iterator[Finding]:
    """If the calls have enough of the latency or, where nothing was timed, of the FLOPs."""
    below, name = latency.below(paths), latency.name(paths[0])
    if latency.is_known and latency.left(below, causes) >= LEAST_PCT:
        share = latency.take(below, causes)
        yield Finding(name, cause, share, f"{name}: {latency.words(share)} {text}", kind)
    elif not latency.is_known and (flops_pct := sum(latency.inclusive[path] for path in paths)) >= LEAST_PCT:
        yield Finding(name, cause, None, f"{name}: {flops_pct:.0f}% of the counted work {text}", kind)


def loops(latency: Latency) -> Iterator[Finding]:
    analysis = latency.analysis
    calls, parents = analysis.metered_calls, analysis.parent_of
    repeated = (at for at, up in enumerate(parents) if up != NO_PARENT and calls[at] >= _LEAST_CALLS * calls[up] > 0)
    # What runs beside a chain, as the embedding of a diffusion step does, is part of that chain.
    chains = {parents[path] for path in _counts(latency, "chained_loops")}
    found = [at for at in repeated if parents[at] not in chains and at not in analysis.apart and _is_loop(latency, at)]
    for paths in _by_node(latency, found):
        count = sum(calls[path] for path in paths) / sum(calls[parents[path]] for path in paths)
        waits = latency.left(below := latency.below(paths), ["waiting"]) > MOST * latency.left(below)
        remedy = "One call for all, or concurrent calls," if waits else "One call on a batch"
        text = f"goes to {count:,.0f} calls in a loop in {latency.name(parents[paths[0]])}, with one item each. "
        text += f"{remedy} usually helps, where no call needs the one before."
        yield from _finding(latency, paths, None, "waiting" if waits else "overhead", "loop", text)


def _is_loop(latency: Latency, path: int) -> bool:
    """Whether a model is called for one item after another, and would gain from a batch."""
    analysis = latency.analysis
    metering, parent, node = analysis.meterings[path], analysis.parent_of[path], analysis.node_of[path]
    if latency.inclusive[path] < 1:  # Most paths end here.
        return False
    if analysis.items.of_call(path) != 1 and not _VECTOR.fullmatch(metering.input_shape):
        return False
    # Python values cannot be followed. There the sign is a call for each item of what the caller was given or fetched.
    at_hand = [analysis.meterings[parent].input_shape]
    at_hand += [analysis.meterings[other].output_shape for other in analysis.children[parent] if other != path]
    lengths = {int(size) * analysis.metered_calls[parent] for size in _LENGTH.findall(" ".join(at_hand))}
    if not metering.patterns.independent_loops and metering.calls not in lengths:
        return False
    if analysis.timings[path].waited_ns < NEARLY_ALL * analysis.total_ns[path]:  # The calls overlap already.
        return False
    # A batch shares the cost of a call, a round trip and the reading of weights. It saves no arithmetic.
    below = latency.below([path])
    saved = latency.left(below, ["waiting"])
    if node in analysis.opaque_nodes or analysis.weights.params_below[node]:
        saved += latency.left(below, ["overhead", "python", UNKNOWN])
        saved += sum(share for op, share in latency.ops(below, "memory") if op.macs)
        return saved >= MOST * latency.left(below)
    return saved > MOST * latency.left(below)


def padding(latency: Latency) -> Iterator[Finding]:
    positions, padded = _counts(latency, "positions"), _counts(latency, "padded_positions")
    for paths in _by_node(latency, positions):
        part = sum(padded.get(path, 0) for path in paths) / sum(positions[path] for path in paths)
        ops = (op for path in latency.below(paths) for op in latency.paths[path].metering.ops)
        # With nested tensors, or an attention kernel for unequal lengths, the padding is skipped.
        if part > MOST and not any("*" in op.output_shape or "varlen" in op.name for op in ops):
            text = f"goes to batches that are {part:.0%} padding. "
            text += "Padding to the longest item, and batching items of like length, usually helps."
            causes = ["compute", "memory", "overhead", NO_ROOF, UNKNOWN]
            yield from _finding(latency, paths, causes, "compute", "padding", text)


def mistakes(latency: Latency) -> list[Finding]:
    """Autograd and training mode, in runs that show no sign of training."""
    recording = latency.analysis.recording
    is_training = recording.optimizer_bytes or ("mode", "train") in recording.configuration
    if is_training or _counts(latency, "backward_ops"):
        return []
    found = []
    if stages := _by_stage(latency, _counts(latency, "autograd_ops")):
        name, count, others = _largest(latency, stages)
        text = f"{name}: autograd recorded {counted(count, 'op')} in a run{others}, and no backward pass was seen. "
        text += "For inference, torch.inference_mode() usually saves time and memory."
        found.append(Finding(name, "overhead", None, text, "autograd"))
    # Dropout in a model that is otherwise in eval mode is there on purpose.
    stages = _by_stage(latency, _counts(latency, "training_ops"))
    if stages := {stage: counts for stage, counts in stages.items() if recording.nodes[stage].mode == "train"}:
        name, count, others = _largest(latency, stages)
        share = latency.take([path for counts in stages.values() for path in counts]) if latency.is_known else None
        cost = "" if share is None else f", in layers that take {latency.words(share)}"
        text = f"{name}: training mode ran {counted(count, 'op')} of dropout or batch norm in a run{others}{cost}. "
        text += "For inference, call eval(): it changes the results too."
        found.append(Finding(name, "overhead", share, text, "training"))
    return found


def _by_stage(latency: Latency, counts: dict[int, int]) -> dict[int, dict[int, int]]:
    analysis, stages = latency.analysis, dict[int, dict[int, int]]()
    for path, count in counts.items():
        stages.setdefault(analysis.stage_of[path], {})[path] = count
    return stages


def _largest(latency: Latency, stages: dict[int, dict[int, int]]) -> tuple[str, int, str]:
    """The stage with the highest count, that count for one run, and words for the other stages."""
    analysis = latency.analysis
    sums = {
        analysis.recording.nodes[stage].name: sum(count * analysis.scale[path] for path, count in counts.items())
        for stage, counts in stages.items()
    }
    name, *others = sorted(sums, key=lambda name: -sums[name])
    return name, max(round(analysis.per_run(sums[name])), 1), f" (and more in {some(others)})" * bool(others)
