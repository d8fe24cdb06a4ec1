"""The figures of a whole recording."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from graphprof.core.analysis import Analysis
from graphprof.core.graph import declaration_counts
from graphprof.core.metrics import read_all

_NOISY_SPREAD = 0.1  # IQR over median


class Totals(Mapping[str, Any]):
    """Plain values by metric id, read as `totals.macs` or `totals["macs"]`."""

    __slots__ = ("_values",)

    def __init__(self, values: dict[str, Any]) -> None:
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


def totals_of(analysis: Analysis) -> Totals:
    recording = analysis.recording
    values = read_all(analysis.whole)
    unknown_ops = Counter(f"{name} (outside any call)" for name in recording.outside_ops)
    for index, metering in zip(analysis.node_of, analysis.meterings, strict=True):
        if index in analysis.opaque_nodes and metering.calls and not (node := recording.nodes[index]).declares:
            unknown_ops[f"{node.type} (outside torch)"] += metering.calls
        for op in metering.ops:
            if not op.known:
                unknown_ops[op.name] += op.calls
    device_ns: Counter[str] = Counter()
    for index, cost in zip(analysis.node_of, analysis.own, strict=True) if analysis.timed else ():
        device_ns[recording.nodes[index].device] += cost.ns

    parameters = [weight for weight in recording.weights or () if weight.kind != "buffer"]
    routes = (declaration_counts(recording.nodes) if parameters else []).__getitem__
    tied = [(weight, uses) for weight in parameters if (uses := sum(map(routes, weight.nodes))) > 1]
    unused = [weight for weight in parameters if not weight.used]
    weighed, median, spread = analysis.weighed, values["p50_s"], values["iqr_s"]
    values.update(
        runs=recording.runs,
        metered_runs=recording.metered_runs,
        noisy=spread > _NOISY_SPREAD * median if spread is not None else None,
        device_s={device: ns / 1e9 for device, ns in sorted(device_ns.items()) if ns},
        flops_per_mac=recording.flops_per_mac,
        unknown_ops=dict(sorted(unknown_ops.items())),
        per_path_params=analysis.whole.size("params") + sum(w.elements * (n - 1) for w, n in tied) if weighed else None,
        tied=tuple(weight.names for weight, _ in tied),
        unused=tuple(weight.names[0] for weight in unused),
        unused_params=sum(weight.elements for weight in unused) if weighed else None,
        optimizer_bytes=recording.optimizer_bytes,
        allocator_peak_bytes=recording.allocator_peak_bytes,
    )
    return Totals(values)
