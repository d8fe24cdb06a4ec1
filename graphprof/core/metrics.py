"""The vocabulary: each metric's id, header, unit, formula and behaviour, defined once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, cast

from graphprof.core import generation
from graphprof.core.analysis import Share, Value
from graphprof.core.marks import Mark, mark_of_ratio, mark_of_sum
from graphprof.core.recording import Figures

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
    net: bool = False  # It leaves out what is below the row.

    def read(self, share: Share) -> Value:
        """The value, or None where it was not measured."""
        if self.id in share.fixed:
            return share.fixed[self.id]
        if share.mixed and self.adds == "never":
            return None
        if not getattr(share, _NEEDS[self.group]) or (self.unit == "%" and not self._has_percentage(share)):
            return None
        value = self.formula(share)
        return None if value == 0 and self._own_mark(share) else value  # "At least 0" says nothing.

    def _has_percentage(self, share: Share) -> bool:
        return share.in_runs or self.group == "parameters"

    def mark(self, share: Share) -> Mark:
        """How the value stands to the truth, if the report has missed something that it rests on."""
        if not share.analysis.marks:
            return ""
        own = self._own_mark(share)
        if self.unit == "%":
            is_all = not self.net and self.formula(share) == 100 and share.top == share.analysis.root_paths
            return "" if is_all else self.percent_mark(own, share.analysis.whole)
        if self.unit == "FLOP/s":
            return mark_of_ratio(own, share.mark("time"))
        if self.spread_of:
            return own and "estimate"
        return mark_of_ratio("", own) if self.unit == "/s" else own

    def percent_mark(self, part: Mark, whole: Share) -> Mark:
        return mark_of_ratio(part, self._own_mark(whole))

    def _own_mark(self, share: Share) -> Mark:
        """Of what the share adds to the value, before any division."""
        if not share.analysis.marks or self.group == "description" or self.id in share.fixed:
            return ""
        if self.group in ("time", "ranks"):
            return share.mark("time", self.net) if self.unit in ("s", "%", "/s") else ""
        own = share.mark(cast(Figures, self.group), self.net)
        return mark_of_sum([own, share.mark("parameters")]) if self.id == "footprint_bytes" else own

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


def _calls(s: Share) -> float | None:
    if s.unseen or (s.analysis.timed and not s.timed and s.metered_calls):
        return None
    return s.calls if s.analysis.timed else s.metered_calls


def _part(field: str) -> Callable[[Share], float | None]:
    return lambda s: getattr(s.net, field) / 1e9 if s.analysis.explained and s.net.is_explained else None


def _of_split(field: str) -> Callable[[Share], Value]:
    return lambda s: getattr(s.net.split, field) if s.net.split and s.net.is_explained else None


def _moved_bytes(s: Share) -> float | None:
    amounts = [s.analysis.moved_below[path] for path in s.counted_top]
    return None if None in amounts or not s.nodes else s.analysis.per_run(sum(filter(None, amounts)))


def _first_item(s: Share) -> float | None:
    return _ratio(sum(t.first_item_ns for t in s.timings), sum(t.streams for t in s.timings), 1e-9)


def _flop_rate(s: Share) -> float | None:
    """Each timed call is taken to do the work of the metered calls on its path."""
    flops = 0.0
    for index in s.counted_top:
        timing, metering = s.analysis.timings[index], s.analysis.meterings[index]
        if timing.calls and not metering.calls:
            return None
        if timing.calls:
            flops += s.analysis.timed_flops_below[index] * timing.calls / (s.analysis.scale[index] * metering.calls)
    return _ratio(flops, s.run_ns or s.total_ns, 1e9) if flops else None


def _throughput(s: Share) -> float | None:
    return _ratio(s.durations.samples, s.durations.sum_ns, 1e9)


def _item_rate(s: Share) -> float | None:
    items = 0
    for path in s.paths:
        if calls := s.analysis.timings[path].durations.samples:
            if (size := s.analysis.items.of_call(path)) is None:
                return None
            items += size * calls
    return _ratio(items, s.durations.sum_ns, 1e9)


def _percentile(rank: int) -> Callable[[Share], float | None]:
    return lambda s: _seconds(s.durations.percentile(rank))


def _params_pct(s: Share) -> float | None:
    return percent(s.size("params"), s.analysis.whole.size("params"))


def _peak_bytes(s: Share) -> int:
    return max([metering.peak_bytes for metering in s.meterings], default=0)


def _footprint_bytes(s: Share) -> int | None:
    return s.size("param_bytes") + s.size("buffer_bytes") + _peak_bytes(s) if s.weighed else None


def _active_params(s: Share) -> int | None:
    mixtures = s.analysis.marks.above_mixtures
    return None if mixtures and (s.is_whole or not mixtures.isdisjoint(s.nodes)) else s.size("params") - s.size("idle")


def _output_shape(s: Share) -> str | None:
    return _common(metering.output_shape for metering in s.meterings)


def _output_bytes(s: Share) -> float:
    paths, scale = s.analysis.recording.paths, s.analysis.scale
    return s.analysis.per_run(sum(paths[index].metering.output_bytes * scale[index] for index in s.counted_top))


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
    Metric("net_s", "Net", "s", "time", "sum", "lower", lambda s: s.net.ns / 1e9, over_runs=True, net=True),
    Metric("total_pct", "Total %", "%", "time", "inclusive", None, lambda s: percent(s.run_ns, s.analysis.root_ns)),
    Metric("net_pct", "Net %", "%", "time", "sum", None, lambda s: percent(s.net.run_ns, s.analysis.root_ns), net=True),
    Metric("critical_pct", "Critical %", "%", "time", "sum", None,
           lambda s: percent(s.net.critical_ns, s.analysis.root_ns), net=True),
    Metric("op_s", "Ops", "s", "time", "sum", "lower", _part("op_ns"), over_runs=True, net=True),
    Metric("python_s", "Python", "s", "time", "sum", "lower", _part("python_ns"), over_runs=True, net=True),
    Metric("wait_s", "Waiting", "s", "time", "sum", "lower", _part("wait_ns"), over_runs=True, net=True),
    Metric("roof_pct", "Roof %", "%", "time", "pooled", "higher", _of_split("roof_pct"), net=True),
    Metric("bound", "Bound", "text", "time", "pooled", None, _of_split("bound"), net=True),
    Metric("mean_s", "Mean", "s", "time", "never", "lower", lambda s: _seconds(s.durations.mean_ns)),
    Metric("std_s", "SD", "s", "time", "never", None, lambda s: _seconds(s.durations.std_ns), spread_of="mean_s"),
    Metric("p50_s", "Median", "s", "time", "never", "lower", _percentile(50)),
    Metric("p95_s", "p95", "s", "time", "never", "lower", _percentile(95)),
    Metric("p99_s", "p99", "s", "time", "never", "lower", _percentile(99)),
    Metric("iqr_s", "IQR", "s", "time", "never", None, lambda s: _seconds(s.durations.iqr_ns), spread_of="p50_s"),
    Metric("first_item_s", "First item", "s", "time", "never", "lower", _first_item),
    Metric("throughput", "Throughput", "/s", "time", "never", "higher", _throughput),
    Metric("items_per_s", "Items", "/s", "time", "never", "higher", _item_rate),

    Metric("slowest_rank", "Slowest rank", "count", "ranks", "pooled", None, lambda s: _slowest_rank(s)[0]),
    Metric("slowest_rank_s", "Its total", "s", "ranks", "pooled", "lower", lambda s: _slowest_rank(s)[1]),

    Metric("params", "Params", "amount", "parameters", "inclusive", "lower", lambda s: s.size("params")),
    Metric("net_params", "Net params", "amount", "parameters", "sum", "lower", lambda s: s.net.params, net=True),
    Metric("params_pct", "Params %", "%", "parameters", "inclusive", None, _params_pct),
    Metric("trainable_params", "Trainable", "amount", "parameters", "inclusive", "lower",
           lambda s: s.size("trainable")),
    Metric("effective_params", "Effective", "amount", "parameters", "inclusive", "lower",
           lambda s: s.size("params") - s.size("pruned")),
    Metric("active_params", "Active", "amount", "parameters", "inclusive", "lower", _active_params),
    Metric("param_bytes", "Param size", "B", "parameters", "inclusive", "lower", lambda s: s.size("param_bytes")),
    Metric("buffer_bytes", "Buffer size", "B", "parameters", "inclusive", "lower", lambda s: s.size("buffer_bytes")),

    Metric("macs", "MACs", "amount", "compute", "inclusive", "lower", lambda s: s.analysis.per_run(s.macs)),
    Metric("net_macs", "Net MACs", "amount", "compute", "sum", "lower",
           lambda s: s.analysis.per_run(s.net.macs), net=True),
    Metric("flops", "FLOPs", "amount", "compute", "inclusive", "lower", lambda s: s.analysis.per_run(s.flops)),
    Metric("net_flops", "Net FLOPs", "amount", "compute", "sum", "lower",
           lambda s: s.analysis.per_run(s.net.flops), net=True),
    Metric("flops_pct", "FLOPs %", "%", "compute", "inclusive", None,
           lambda s: percent(s.flops, s.analysis.whole.flops)),
    Metric("flops_per_s", "Achieved", "FLOP/s", "compute", "pooled", "higher", _flop_rate),
    Metric("moved_bytes", "Moved", "B", "compute", "inclusive", "lower", _moved_bytes),

    Metric("output_bytes", "Output size", "B", "memory", "inclusive", "lower", _output_bytes),
    Metric("peak_bytes", "Peak memory", "B", "memory", "pooled", "lower", _peak_bytes),
    Metric("footprint_bytes", "Footprint", "B", "memory", "pooled", "lower", _footprint_bytes),

    Metric("prompt_tokens", "Prompt tokens", "amount", "description", "never", None,
           generation.ratio("prompt_tokens", "counted")),
    Metric("new_tokens", "New tokens", "amount", "description", "never", None,
           generation.ratio("new_tokens", "counted")),
    Metric("first_token_s", "First token", "s", "time", "never", "lower",
           generation.seconds("first_token_ns", "followed")),
    Metric("prefill_s", "Prefill", "s", "time", "never", "lower", generation.seconds("prefill_ns", "local")),
    Metric("decode_s", "Decode", "s", "time", "never", "lower", generation.seconds("decode_ns", "decodes")),
    Metric("tokens_per_s", "Token rate", "/s", "time", "never", "higher", generation.tokens_per_s),
    Metric("prefill_macs", "Prefill MACs", "amount", "compute", "never", "lower",
           generation.ratio("prefill_macs", "local", generation.metered)),
    Metric("decode_macs", "Decode MACs", "amount", "compute", "never", "lower",
           generation.ratio("decode_macs", "local", generation.metered)),
    Metric("kv_bytes", "KV cache", "B", "description", "never", "lower", generation.ratio("kv_bytes", "caches")),
    Metric("accepted_pct", "Accepted %", "%", "description", "never", "higher",
           generation.ratio("accepted_tokens", "proposed_tokens", scale=100)),

    Metric("type", "Type", "text", "description", "never", None, _of_nodes("type")),
    Metric("device", "Device", "text", "description", "pooled", None, _of_nodes("device")),
    Metric("input_shape", "Input", "shape", "description", "never", None, _input_shape),
    Metric("output_shape", "Output", "shape", "description", "never", None, _output_shape, first_only=True),
    Metric("details", "Details", "text", "description", "never", None, _of_nodes("details")),
    Metric("mode", "Mode", "text", "description", "pooled", None, _of_nodes("mode")),
    Metric("method", "Method", "text", "description", "never", None, _of_nodes("method")),
]  # fmt: skip
METRICS = {metric.id: metric for metric in _DEFINITIONS}


def read_all(share: Share) -> dict[str, Value]:
    return {metric.id: metric.read(share) for metric in _DEFINITIONS}


def marks_of(share: Share, values: dict[str, Value]) -> dict[str, Mark]:
    """For those of the share's `values` that are not exact."""
    known = [id for id, value in values.items() if value is not None] if share.analysis.marks else []
    return {id: mark for id in known if (mark := METRICS[id].mark(share))}
