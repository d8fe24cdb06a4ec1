"""The few lines that say what a table cannot: what was missed, the totals and the conventions."""

from __future__ import annotations

from collections.abc import Iterator

from graphprof.core.analysis import Analysis, Share
from graphprof.core.generation import generators
from graphprof.core.metrics import METRICS, percent
from graphprof.core.recording import NO_PARENT
from graphprof.core.totals import Results, Totals, is_noisy
from graphprof.core.words import counted, some
from graphprof.views.units import human, raw

_NOTABLE_OVERHEAD_PCT = 2
_GAPS_OF_A_KIND, _LATENCIES = 3, 8
MARK_WORDS = {"": "", "lower": "at least ", "upper": "at most ", "estimate": "about "}


def overview(results: Results) -> list[str]:
    return [*gaps(results.analysis), *figures(results)]


def gaps(analysis: Analysis) -> list[str]:
    by_kind: dict[str, dict[str, None]] = {}
    for gap in analysis.audit.gaps:
        by_kind.setdefault(gap.kind, {})[gap.text] = None
    lines = []
    for texts in map(list, by_kind.values()):
        lines += texts[:_GAPS_OF_A_KIND]
        if rest := texts[_GAPS_OF_A_KIND:]:
            lines.append(f"totals.gaps has {len(rest):,} more like these.")
    return lines


def figures(results: Results) -> list[str]:
    analysis, totals = results.analysis, results.totals
    whole, lines = analysis.whole, []
    if methods := called_methods(analysis):
        lines.append(f"Method: {methods}")
    if totals.input_shape or totals.made_up_input:
        lines.append(f"Input: {totals.input_shape or 'unknown'}{' (made up)' if totals.made_up_input else ''}")
    if totals.params is not None:
        lines += _parameters(whole, totals)
    if totals.flops is not None or totals.macs is not None:
        macs = "unknown" if totals.macs is None else _figure(whole, "macs", exactly=True)
        flops = _figure(whole, "flops", exactly=True)
        lines.append(f"Compute: {macs} MACs, {flops} FLOPs per run ({convention(analysis)})")
    if totals.peak_bytes is not None:
        lines.append(_memory(whole, totals))
    if whole.timed:
        lines += _times(analysis, totals)
    lines += map(_generation, generators(analysis, outermost=True)[:_GAPS_OF_A_KIND])
    return [*lines, *apart(analysis)] or ([] if analysis.recording.paths else ["Nothing has been recorded yet."])


def with_caveats(results: Results) -> dict[str, str]:
    """The configuration, for the formats that have no other place to say what a reader must know."""
    caveats = {"input": "made up" * results.recording.made_up_input, "gaps": " ".join(gaps(results.analysis))}
    return {**dict(results.recording.configuration), **{key: text for key, text in caveats.items() if text}}


def convention(analysis: Analysis) -> str:
    text = f"1 MAC = {counted(analysis.recording.flops_per_mac, 'FLOP')}"
    return text + ("; attention counts the full square" if analysis.recording.attention else "")


def called_methods(analysis: Analysis) -> str:
    roots = [analysis.recording.nodes[root] for root in analysis.recording.roots]
    return some(root.method if len(roots) == 1 else f"{root.name}.{root.method}" for root in roots if root.method)


def apart(analysis: Analysis) -> list[str]:
    if not (paths := analysis.apart_paths):
        return []
    calls = counted(sum(analysis.calls[path] or analysis.metered_calls[path] for path in paths), "call")
    names = some(analysis.recording.nodes[analysis.node_of[path]].name for path in paths)
    per_call = "; their compute is for one call" if any(analysis.metered_calls[path] for path in paths) else ""
    return [f"In no run, and so in no total: {calls} of {names} with no root open{per_call}"]


def timed_roots(analysis: Analysis) -> list[Share]:
    """The runs that began at each root, stage or section. The longest in all come first."""
    by_node: dict[int, list[int]] = {}
    for path in analysis.root_paths:
        by_node.setdefault(analysis.node_of[path], []).append(path)
    shares = [analysis.share(node, paths) for node, paths in by_node.items()]
    return sorted((share for share in shares if share.timed), key=lambda share: -share.total_ns)


def _figure(share: Share, id: str, *, exactly: bool = False, unit: str = "") -> str:
    metric = METRICS[id]
    value = metric.read(share)
    text = (raw if exactly else human)(value, unit or metric.unit)
    return text if value is None else MARK_WORDS[metric.mark(share)] + text


def _parameters(whole: Share, totals: Totals) -> Iterator[str]:
    frozen = totals.params - whole.size("trainable")
    trained = f" ({f'{frozen:,} frozen' if frozen else 'all trainable'})" if totals.params else ""
    parts = [_figure(whole, "params", exactly=True) + trained]
    for id, words in {"effective_params": "after pruning", "active_params": "active for a token"}.items():
        if totals[id] not in (totals.params, None):
            parts.append(f"{_figure(whole, id, exactly=True)} {words}")
    parts += [
        what + _figure(whole, id) for id, what in {"param_bytes": "", "buffer_bytes": "buffers "}.items() if totals[id]
    ]
    if totals.optimizer_bytes:
        parts.append(f"optimizer state {human(totals.optimizer_bytes, 'B')}")
    yield "Parameters: " + ", ".join(parts)
    if totals.tied:
        ties = some(" = ".join(names) for names in totals.tied if len(names) > 1)
        if shared := sum(len(names) == 1 for names in totals.tied):
            ties += f"{', ' * bool(ties)}{counted(shared, 'tensor')} in models that several stages share"
        yield f"Tied: {ties}; counted per path, parameters are {totals.per_path_params:,}"
    if totals.unused:
        yield f"Never ran: {totals.unused_params:,} parameters in {some(totals.unused)}"


def _memory(whole: Share, totals: Totals) -> str:
    parts = [f"peak {_figure(whole, 'peak_bytes')} without weights"]
    if totals.footprint_bytes is not None:
        parts.append(f"footprint {_figure(whole, 'footprint_bytes')} with them")
    if totals.output_bytes:
        parts.append(f"output {_figure(whole, 'output_bytes')}")
    if totals.allocator_peak_bytes is not None:
        parts.append(f"allocator peak {human(totals.allocator_peak_bytes, 'B')}")
    return "Memory: " + ", ".join(parts)


def _generation(share: Share) -> str:
    words = {
        "prompt_tokens": "{} prompt tokens",
        "new_tokens": "{} new",
        "first_token_s": "the first after {}",
        "tokens_per_s": "then {} tokens/s",
        "kv_bytes": "KV cache {}",
    }
    parts = [
        text.format(_figure(share, id, unit="number" if "tokens" in id else ""))
        for id, text in words.items()
        if METRICS[id].read(share) is not None
    ]
    return f"Generation by {share.analysis.recording.nodes[share.nodes[0]].name}: {', '.join(parts)}"


def _latency(share: Share, runs: int) -> str:
    errors = METRICS["errors"].read(share)
    count = counted(runs, "run") + (f", {errors:,} failed" if errors else "")
    if share.durations.iqr_ns is None:
        return f"{_figure(share, 'total_s')} ({count})"
    names = {"p50_s": "median", "iqr_s": "IQR", "p95_s": "p95", "p99_s": "p99"}
    text = ", ".join(f"{name} {_figure(share, id)}" for id, name in names.items())
    return f"{text} ({count}{'; noisy' if is_noisy(share.durations) else ''})"


def _times(analysis: Analysis, totals: Totals) -> Iterator[str]:
    nodes, whole, roots = analysis.recording.nodes, analysis.whole, timed_roots(analysis)
    if len(analysis.recording.roots) > 1 or len(roots) > 1 or any(nodes[r.nodes[0]].type == "stage" for r in roots):
        for root in roots[:_LATENCIES]:
            yield f"Latency of {nodes[root.nodes[0]].name}: {_latency(root, root.calls)}"
        if rest := roots[_LATENCIES:]:
            yield f"The table has the latency of {len(rest):,} more."
    else:
        yield f"Latency: {_latency(whole, totals.runs)}"
    if totals.throughput and len(roots) == 1:
        rate = f", {_figure(whole, 'flops_per_s')}" if totals.flops_per_s else ""
        yield f"Throughput: {_figure(whole, 'throughput', unit='number')} runs/s, one at a time{rate}"
    if len(totals.device_s) > 1:
        yield "Devices: " + ", ".join(f"{device} {human(s, 's')}" for device, s in totals.device_s.items())
    net_ns = sum(timing.net_ns for path, timing in enumerate(analysis.timings) if path not in analysis.apart)
    if "gpu" in dict(analysis.recording.configuration) and (net := percent(net_ns, analysis.root_ns) or 0) >= 101:
        yield f"Overlap: some calls ran while the device did others' work, so Net % adds up to {net:.0f}"
    inner = (
        path for path, parent in enumerate(analysis.parent_of) if parent != NO_PARENT and path not in analysis.apart
    )
    overhead_ns = sum(analysis.timings[path].overhead_ns for path in inner)
    if (share := min(percent(overhead_ns, analysis.root_ns) or 0, 100)) > _NOTABLE_OVERHEAD_PCT:
        yield f"Overhead: recording is at least {share:.0f}% of these times; Profiler(layers=...) records less"
    yield from (f"{node.name}: {node.details}" for node in nodes if node.type == "deployment" and node.details)
