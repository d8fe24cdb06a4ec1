"""The few lines that say what a table cannot: totals, conventions and caveats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphprof.core.analysis import Analysis
from graphprof.core.metrics import percent
from graphprof.core.recording import NO_PARENT
from graphprof.core.totals import Results, Totals
from graphprof.views.units import human, raw

_NAMED = 3
_NOTABLE_OVERHEAD_PCT = 2


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def convention(analysis: Analysis) -> str:
    text = f"1 MAC = {_counted(analysis.recording.flops_per_mac, 'FLOP')}"
    return text + ("; attention counts the full square" if analysis.recording.attention else "")


def unknown_ops(totals: Totals) -> list[str]:
    if not totals.unknown_ops:
        return []
    names = ", ".join(totals.unknown_ops)
    remedy = "; see graphprof.register_rule" if any("(outside" not in name for name in totals.unknown_ops) else ""
    if "outside any call" in names:
        remedy += "; name the method that you call in methods=[...]"
    return [f"Not counted: {names}. Compute is a lower bound{remedy}."]


def _parameters(totals: Totals) -> Iterator[str]:
    frozen = totals.params - totals.trainable_params
    parts = [f"{totals.params:,} ({f'{frozen:,} frozen' if frozen else 'all trainable'})" if totals.params else "0"]
    if totals.effective_params != totals.params:
        parts.append(f"{totals.effective_params:,} after pruning")
    sizes = {"": totals.param_bytes, "buffers ": totals.buffer_bytes, "optimizer state ": totals.optimizer_bytes}
    yield "Parameters: " + ", ".join(parts + [f"{what}{human(size, 'B')}" for what, size in sizes.items() if size])
    if totals.tied:
        ties = _some([" = ".join(names) for names in totals.tied])
        yield f"Tied: {ties}; counted per path, parameters are {totals.per_path_params:,}"
    if totals.unused:
        yield f"Never ran: {totals.unused_params:,} parameters in {_some(totals.unused)}"


def _latency(analysis: Analysis, totals: Totals) -> Iterator[str]:
    runs = _counted(totals.runs, "run") + (f", {totals.errors:,} failed" if totals.errors else "")
    if totals.iqr_s is not None:
        figures = {"median": totals.p50_s, "IQR": totals.iqr_s, "p95": totals.p95_s, "p99": totals.p99_s}
        text = ", ".join(f"{name} {human(value, 's')}" for name, value in figures.items())
        yield f"Latency: {text} ({runs}{'; noisy' if totals.noisy else ''})"
    else:
        yield f"Latency: {human(totals.total_s, 's')} ({runs})"
    if totals.throughput:
        rate = f", {human(totals.flops_per_s, 'FLOP/s')}" if totals.flops_per_s else ""
        yield f"Throughput: {human(totals.throughput, 'number')} runs/s, one at a time{rate}"
    if len(totals.device_s) > 1:
        yield "Devices: " + ", ".join(f"{device} {human(s, 's')}" for device, s in totals.device_s.items())
    overhead_ns = sum(path.timing.overhead_ns for path in analysis.recording.paths if path.parent != NO_PARENT)
    if (share := min(percent(overhead_ns, analysis.root_ns) or 0, 100)) > _NOTABLE_OVERHEAD_PCT:
        yield f"Overhead: recording is at least {share:.0f}% of these times; Profiler(layers=...) records less"


def overview(results: Results) -> list[str]:
    analysis, totals = results.analysis, results.totals
    lines = [gap.text for gap in analysis.recording.gaps]
    if totals.input_shape:
        lines.append(f"Input: {totals.input_shape}{' (made up)' if analysis.recording.made_up_input else ''}")
    if totals.params is not None:
        lines += _parameters(totals)
    if totals.macs is not None:
        bound = "at least " if totals.unknown_ops else ""
        counts = f"{raw(totals.macs, 'amount')} MACs, {raw(totals.flops, 'amount')} FLOPs"
        lines.append(f"Compute: {bound}{counts} per run ({convention(analysis)})")
    lines += unknown_ops(totals)
    if totals.peak_bytes is not None:
        sizes = {
            "peak": totals.peak_bytes,
            "output": totals.output_bytes or None,
            "CUDA allocator peak": totals.allocator_peak_bytes,
        }
        lines.append("Memory: " + ", ".join(f"{k} {human(size, 'B')}" for k, size in sizes.items() if size is not None))
    if analysis.timed:
        lines += _latency(analysis, totals)
    return lines or ["Nothing has been recorded yet."]


def conditions(results: Results) -> list[str]:
    """Sentences for a caption: the input, the hardware and the FLOP convention."""
    analysis, totals = results.analysis, results.totals
    settings = dict(analysis.recording.configuration)
    sentences = [f"Input: {totals.input_shape}."] if totals.input_shape else []
    if hardware := settings.get("gpu") or settings.get("cpu"):
        threads = settings.get("threads") if "gpu" not in settings else None
        parts = [hardware, *([f"{threads} thread{'s' * (threads != '1')}"] if threads else [])]
        parts += [f"PyTorch {settings['torch']}"] if "torch" in settings else []
        sentences.append(f"Measured on {', '.join(parts)}.")
    if analysis.metered:
        bound = "; compute is a lower bound" if totals.unknown_ops else ""
        sentences.append(f"{convention(analysis)}{bound}.")
    return sentences


def caption(results: Results) -> str:
    recording = results.recording
    subject = f"Cost of {', '.join(recording.nodes[root].name for root in recording.roots)}."
    runs = [f"Times are from {_counted(recording.runs, 'run')}."] if results.analysis.timed else []
    return " ".join([subject, *conditions(results), *runs])
