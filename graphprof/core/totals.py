"""The figures of a whole recording."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from graphprof.core.analysis import Analysis
from graphprof.core.audit import unknown_ops
from graphprof.core.durations import Durations
from graphprof.core.graph import declaration_counts
from graphprof.core.marks import Mark
from graphprof.core.metrics import marks_of, read_all
from graphprof.core.recording import Gap, Recording

_NOISY_SPREAD = 0.1  # IQR over median


class Totals(Mapping[str, Any]):
    """Plain values by metric id, read as `totals.macs` or `totals["macs"]`."""

    __slots__ = ("_values",)

    # Beside the metrics. docs/metrics.md explains them.
    runs: int
    metered_runs: int
    noisy: bool | None
    device_s: dict[str, float]
    flops_per_mac: int
    unknown_ops: dict[str, int]
    gaps: tuple[Gap, ...]
    lower_bound: bool
    bounds: dict[str, Mark]
    made_up_input: bool
    per_path_params: int | None
    tied: tuple[tuple[str, ...], ...]
    unused: tuple[str, ...]
    unused_params: int | None
    optimizer_bytes: int | None
    allocator_peak_bytes: int | None

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"totals has no {name!r}; list(report.totals) names what it has")
        return self._values[name]

    def __repr__(self) -> str:
        return f"Totals({', '.join(f'{key}={value!r}' for key, value in self.items() if value is not None)})"


class Results:
    """A recording and what is derived from it, each on first use. Views of a whole report take one."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    @cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.recording)

    @cached_property
    def totals(self) -> Totals:
        return _totals(self.analysis)


def is_noisy(durations: Durations) -> bool | None:
    median, spread = durations.percentile(50), durations.iqr_ns
    return None if spread is None or median is None else spread > _NOISY_SPREAD * median


def _totals(analysis: Analysis) -> Totals:
    recording, whole = analysis.recording, analysis.whole
    parameters = [weight for weight in recording.weights or () if weight.kind != "buffer"]
    routes = declaration_counts(recording.nodes) if parameters else []
    tied = [(weight, uses) for weight in parameters if (uses := sum([routes[node] for node in weight.nodes])) > 1]
    repeated = sum(weight.elements * (uses - 1) for weight, uses in tied)
    unused = analysis.audit.never_ran
    gaps, metrics = analysis.audit.gaps, read_all(whole)
    return Totals(
        {
            **metrics,
            "runs": recording.runs,
            "metered_runs": recording.metered_runs,
            "noisy": is_noisy(whole.durations),
            "device_s": _seconds_by_device(analysis),
            "flops_per_mac": recording.flops_per_mac,
            "unknown_ops": unknown_ops(analysis),
            "gaps": gaps,
            "lower_bound": any({"parameters", "compute"}.intersection(gap.lower_bounds) for gap in gaps),
            "bounds": marks_of(whole, metrics),
            "made_up_input": recording.made_up_input,
            "per_path_params": whole.size("params") + repeated if analysis.weighed else None,
            "tied": tuple(weight.names for weight, _ in tied),
            "unused": tuple(weight.names[0] for weight in unused),
            "unused_params": sum(weight.elements for weight in unused) if analysis.weighed else None,
            "optimizer_bytes": recording.optimizer_bytes,
            "allocator_peak_bytes": recording.allocator_peak_bytes,
        }
    )


def _seconds_by_device(analysis: Analysis) -> dict[str, float]:
    recording = analysis.recording
    device_ns: Counter[str] = Counter()
    for node, cost in zip(analysis.node_of, analysis.own, strict=True) if analysis.timed else ():
        device_ns[recording.nodes[node].device] += cost.run_ns
    return {device: ns / 1e9 for device, ns in sorted(device_ns.items()) if ns}
