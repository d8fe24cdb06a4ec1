"""The vocabulary: each metric's id, header, unit and formula, defined once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from graphprof.core.analysis import Share


class Metric(NamedTuple):
    """`unit` is s, %, count, amount, B, /s, FLOP/s, shape or text."""

    id: str
    header: str
    unit: str
    group: str
    formula: Callable[[Share], Any]

    def read(self, share: Share) -> Any:
        """The value, or None where it was not measured."""
        if self.id in share.fixed:
            return share.fixed[self.id]
        return self.formula(share) if getattr(share, _NEEDS[self.group]) else None


_NEEDS = {"time": "timed", "parameters": "weighed", "compute": "metered", "memory": "metered", "description": "nodes"}


def _seconds(ns: float | None) -> float | None:
    return None if ns is None else ns / 1e9


def _ratio(part: float, whole: float, scale: float = 100.0) -> float | None:
    return scale * part / whole if whole else None


def _common(texts: Iterable[str]) -> str | None:
    distinct = set(texts) - {""}
    return "various" if len(distinct) > 1 else next(iter(distinct), None)


def _of_nodes(field: str) -> Callable[[Share], str | None]:
    return lambda s: _common(getattr(s.analysis.recording.nodes[node], field) for node in s.nodes)


def _calls(s: Share) -> float:
    return s.calls if s.analysis.timed else s.metered_calls


def _first_item(s: Share) -> float | None:
    return _ratio(sum(t.first_item_ns for t in s.timings), sum(t.streams for t in s.timings), 1e-9)


def _flop_rate(s: Share) -> float | None:
    """Each timed call is taken to do the work of the metered calls on its path."""
    flops = 0.0
    for index in s.top:
        timing, metering = s.analysis.timings[index], s.analysis.meterings[index]
        if timing.calls and not metering.calls:
            return None
        flops += s.analysis.flops_below[index] * timing.calls / (s.analysis.scale[index] * (metering.calls or 1))
    return _ratio(flops, s.total_ns, 1e9) if flops else None


def _params_pct(s: Share) -> float | None:
    return _ratio(s.size("params"), s.analysis.whole.size("params"))


def _output_bytes(s: Share) -> float:
    paths, scale = s.analysis.recording.paths, s.analysis.scale
    return s.analysis.per_run(sum(paths[index].metering.output_bytes * scale[index] for index in s.top))


def _input_shape(s: Share) -> str | None:
    given = _common(s.analysis.recording.paths[index].shapes for index in s.paths)
    return given or _common(m.input_shape for m in s.meterings)


def _slowest_rank(s: Share) -> tuple[int | None, float | None]:
    totals = [sum(rank[node] for node in s.nodes) for rank in s.analysis.recording.rank_ns]
    return (totals.index(max(totals)), max(totals) / 1e9) if any(totals) else (None, None)


_DEFINITIONS = [
    Metric("calls", "Calls", "count", "description", _calls),
    Metric("errors", "Errors", "count", "time", lambda s: sum(t.errors for t in s.timings)),
    Metric("total_s", "Total", "s", "time", lambda s: s.total_ns / 1e9),
    Metric("net_s", "Net", "s", "time", lambda s: s.net.ns / 1e9),
    Metric("total_pct", "Total %", "%", "time", lambda s: _ratio(s.total_ns, s.analysis.root_ns)),
    Metric("net_pct", "Net %", "%", "time", lambda s: _ratio(s.net.ns, s.analysis.root_ns)),
    Metric("critical_pct", "Critical %", "%", "time", lambda s: _ratio(s.net.critical_ns, s.analysis.root_ns)),
    Metric("mean_s", "Mean", "s", "time", lambda s: _seconds(s.durations.mean_ns)),
    Metric("std_s", "SD", "s", "time", lambda s: _seconds(s.durations.std_ns)),
    Metric("p50_s", "Median", "s", "time", lambda s: _seconds(s.durations.percentile(50))),
    Metric("p95_s", "p95", "s", "time", lambda s: _seconds(s.durations.percentile(95))),
    Metric("p99_s", "p99", "s", "time", lambda s: _seconds(s.durations.percentile(99))),
    Metric("iqr_s", "IQR", "s", "time", lambda s: _seconds(s.durations.iqr_ns)),
    Metric("first_item_s", "First item", "s", "time", _first_item),
    Metric("throughput", "Throughput", "/s", "time", lambda s: _ratio(s.durations.samples, s.durations.sum_ns, 1e9)),
    Metric("slowest_rank", "Slowest rank", "count", "time", lambda s: _slowest_rank(s)[0]),
    Metric("slowest_rank_s", "Its total", "s", "time", lambda s: _slowest_rank(s)[1]),
    Metric("params", "Params", "amount", "parameters", lambda s: s.size("params")),
    Metric("net_params", "Net params", "amount", "parameters", lambda s: s.net.params),
    Metric("params_pct", "Params %", "%", "parameters", _params_pct),
    Metric("trainable_params", "Trainable", "amount", "parameters", lambda s: s.size("trainable")),
    Metric("effective_params", "Effective", "amount", "parameters", lambda s: s.size("params") - s.size("pruned")),
    Metric("param_bytes", "Param size", "B", "parameters", lambda s: s.size("param_bytes")),
    Metric("buffer_bytes", "Buffer size", "B", "parameters", lambda s: s.size("buffer_bytes")),
    Metric("macs", "MACs", "amount", "compute", lambda s: s.analysis.per_run(s.macs)),
    Metric("net_macs", "Net MACs", "amount", "compute", lambda s: s.analysis.per_run(s.net.macs)),
    Metric("flops", "FLOPs", "amount", "compute", lambda s: s.analysis.per_run(s.flops)),
    Metric("net_flops", "Net FLOPs", "amount", "compute", lambda s: s.analysis.per_run(s.net.flops)),
    Metric("flops_pct", "FLOPs %", "%", "compute", lambda s: _ratio(s.flops, s.analysis.whole.flops)),
    Metric("flops_per_s", "Achieved", "FLOP/s", "compute", _flop_rate),
    Metric("output_bytes", "Output size", "B", "memory", _output_bytes),
    Metric("peak_bytes", "Peak memory", "B", "memory", lambda s: max([m.peak_bytes for m in s.meterings], default=0)),
    Metric("type", "Type", "text", "description", _of_nodes("type")),
    Metric("device", "Device", "text", "description", _of_nodes("device")),
    Metric("input_shape", "Input", "shape", "description", _input_shape),
    Metric("output_shape", "Output", "shape", "description", lambda s: _common(m.output_shape for m in s.meterings)),
    Metric("details", "Details", "text", "description", _of_nodes("details")),
    Metric("mode", "Mode", "text", "description", _of_nodes("mode")),
]  # fmt: skip
METRICS = {metric.id: metric for metric in _DEFINITIONS}


def read_all(share: Share) -> dict[str, Any]:
    return {metric.id: metric.read(share) for metric in _DEFINITIONS}
