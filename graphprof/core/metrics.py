"""The vocabulary: each metric's id, header, unit, formula and behaviour, defined once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from graphprof.core.analysis import Share, Value

Adds = Literal[
    "sum",  # Each amount is in one row, so any rows add up.
    "inclusive",  # It includes what is below, so rows add up only where none is below another.
    "pooled",  # For several rows together it is worked out afresh.
    "never",  # It describes one kind of call, and says nothing of unlike ones together.
]
Better = Literal["lower", "higher"] | None
Group = Literal["time", "ranks", "parameters", "compute", "memory", "description"]


class Metric(NamedTuple):
    id: str
    header: str
    unit: str  # s, %, count, amount, B, /s, FLOP/s, shape or text
    group: Group  # What must have been measured.
    adds: Adds
    better: Better
    formula: Callable[[Share], Value]
    over_runs: bool = False  # It grows with the number of runs, so reports compare by its mean for one.
    spread_of: str | None = None  # The metric whose spread it is.
    first_only: bool = False  # It is a list, of which a table shows the first.

    def read(self, share: Share) -> Value:
        """The value, or None where it was not measured."""
        if self.id in share.fixed:
            return share.fixed[self.id]
        if share.mixed and self.adds == "never":
            return None
        return self.formula(share) if getattr(share, _NEEDS[self.group]) else None

    def number(self, share: Share) -> float | None:
        value = self.read(share)
        return None if isinstance(value, str) else value

    @property
    def comparable(self) -> bool:
        """Whether its ratio between two reports means anything."""
        return self.unit not in ("text", "shape", "%") and self.group != "ranks"

    @property
    def from_clock(self) -> bool:
        """Whether it varies from run to run, as the durations do."""
        return self.unit in ("s", "/s", "FLOP/s")


# The attribute of a share that says whether a group was measured.
_NEEDS: dict[Group, str] = {
    "time": "timed",
    "ranks": "timed",
    "parameters": "weighed",
    "compute": "metered",
    "memory": "sized",
    "description": "nodes",
}


def percent(part: float, whole: float) -> float | None:
    return _ratio(part, whole, 100.0)


def _seconds(ns: float | None) -> float | None:
    return None if ns is None else ns / 1e9


def _ratio(part: float, whole: float, scale: float) -> float | None:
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


def _throughput(s: Share) -> float | None:
    return _ratio(s.durations.samples, s.durations.sum_ns, 1e9)


def _percentile(rank: int) -> Callable[[Share], float | None]:
    return lambda s: _seconds(s.durations.percentile(rank))


def _params_pct(s: Share) -> float | None:
    return percent(s.size("params"), s.analysis.whole.size("params"))


def _peak_bytes(s: Share) -> int:
    return max([metering.peak_bytes for metering in s.meterings], default=0)


def _output_shape(s: Share) -> str | None:
    return _common(metering.output_shape for metering in s.meterings)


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
    Metric("calls", "Calls", "count", "description", "sum", None, _calls, over_runs=True),
    Metric("errors", "Errors", "count", "time", "sum", "lower",
           lambda s: sum(timing.errors for timing in s.timings), over_runs=True),
    Metric("total_s", "Total", "s", "time", "inclusive", "lower", lambda s: s.total_ns / 1e9, over_runs=True),
    Metric("net_s", "Net", "s", "time", "sum", "lower", lambda s: s.net.ns / 1e9, over_runs=True),
    Metric("total_pct", "Total %", "%", "time", "inclusive", None, lambda s: percent(s.total_ns, s.analysis.root_ns)),
    Metric("net_pct", "Net %", "%", "time", "sum", None, lambda s: percent(s.net.ns, s.analysis.root_ns)),
    Metric("critical_pct", "Critical %", "%", "time", "sum", None,
           lambda s: percent(s.net.critical_ns, s.analysis.root_ns)),
    Metric("mean_s", "Mean", "s", "time", "never", "lower", lambda s: _seconds(s.durations.mean_ns)),
    Metric("std_s", "SD", "s", "time", "never", None, lambda s: _seconds(s.durations.std_ns), spread_of="mean_s"),
    Metric("p50_s", "Median", "s", "time", "never", "lower", _percentile(50)),
    Metric("p95_s", "p95", "s", "time", "never", "lower", _percentile(95)),
    Metric("p99_s", "p99", "s", "time", "never", "lower", _percentile(99)),
    Metric("iqr_s", "IQR", "s", "time", "never", None, lambda s: _seconds(s.durations.iqr_ns), spread_of="p50_s"),
    Metric("first_item_s", "First item", "s", "time", "never", "lower", _first_item),
    Metric("throughput", "Throughput", "/s", "time", "never", "higher", _throughput),

    Metric("slowest_rank", "Slowest rank", "count", "ranks", "pooled", None, lambda s: _slowest_rank(s)[0]),
    Metric("slowest_rank_s", "Its total", "s", "ranks", "pooled", "lower", lambda s: _slowest_rank(s)[1]),

    Metric("params", "Params", "amount", "parameters", "inclusive", "lower", lambda s: s.size("params")),
    Metric("net_params", "Net params", "amount", "parameters", "sum", "lower", lambda s: s.net.params),
    Metric("params_pct", "Params %", "%", "parameters", "inclusive", None, _params_pct),
    Metric("trainable_params", "Trainable", "amount", "parameters", "inclusive", "lower",
           lambda s: s.size("trainable")),
    Metric("effective_params", "Effective", "amount", "parameters", "inclusive", "lower",
           lambda s: s.size("params") - s.size("pruned")),
    Metric("param_bytes", "Param size", "B", "parameters", "inclusive", "lower", lambda s: s.size("param_bytes")),
    Metric("buffer_bytes", "Buffer size", "B", "parameters", "inclusive", "lower", lambda s: s.size("buffer_bytes")),

    Metric("macs", "MACs", "amount", "compute", "inclusive", "lower", lambda s: s.analysis.per_run(s.macs)),
    Metric("net_macs", "Net MACs", "amount", "compute", "sum", "lower", lambda s: s.analysis.per_run(s.net.macs)),
    Metric("flops", "FLOPs", "amount", "compute", "inclusive", "lower", lambda s: s.analysis.per_run(s.flops)),
    Metric("net_flops", "Net FLOPs", "amount", "compute", "sum", "lower", lambda s: s.analysis.per_run(s.net.flops)),
    Metric("flops_pct", "FLOPs %", "%", "compute", "inclusive", None,
           lambda s: percent(s.flops, s.analysis.whole.flops)),
    Metric("flops_per_s", "Achieved", "FLOP/s", "compute", "pooled", "higher", _flop_rate),

    Metric("output_bytes", "Output size", "B", "memory", "inclusive", "lower", _output_bytes),
    Metric("peak_bytes", "Peak memory", "B", "memory", "pooled", "lower", _peak_bytes),

    Metric("type", "Type", "text", "description", "never", None, _of_nodes("type")),
    Metric("device", "Device", "text", "description", "pooled", None, _of_nodes("device")),
    Metric("input_shape", "Input", "shape", "description", "never", None, _input_shape),
    Metric("output_shape", "Output", "shape", "description", "never", None, _output_shape, first_only=True),
    Metric("details", "Details", "text", "description", "never", None, _of_nodes("details")),
    Metric("mode", "Mode", "text", "description", "pooled", None, _of_nodes("mode")),
]  # fmt: skip
METRICS = {metric.id: metric for metric in _DEFINITIONS}


def read_all(share: Share) -> dict[str, Value]:
    return {metric.id: metric.read(share) for metric in _DEFINITIONS}
