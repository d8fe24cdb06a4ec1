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
    device_ns: Counter[str] = Counter()
    for path in recording.paths:
        node = recording.nodes[path.node]
        device_ns[node.device] += path.timing.net_ns
        if node.opaque and path.metering.calls and not node.declares:
            unknown_ops[f"{node.type} (outside torch)"] += path.metering.calls
        for op in path.metering.ops:
            if not op.known:
                unknown_ops[op.name] += op.calls

    parameters = [weight for weight in recording.weights or () if weight.kind != "buffer"]
    routes = declaration_counts(recording) if parameters else []
    uses = [sum([routes[node] for node in weight.nodes]) for weight in parameters]
    unused = [weight for weight in parameters if not weight.used]
    weighed, median, spread = analysis.weighed, values["p50_s"], values["iqr_s"]
    values.update(
        runs=recording.runs,
        metered_runs=recording.metered_runs,
        noisy=spread > _NOISY_SPREAD * median if spread is not None else None,
        device_s={device: ns / 1e9 for device, ns in sorted(device_ns.items()) if ns},
        flops_per_mac=recording.flops_per_mac,
        unknown_ops=dict(sorted(unknown_ops.items())),
        per_path_params=sum(w.elements * n for w, n in zip(parameters, uses, strict=True)) if weighed else None,
        tied=tuple(weight.names for weight, count in zip(parameters, uses, strict=True) if count > 1),
        unused=tuple(weight.names[0] for weight in unused),
        unused_params=sum(weight.elements for weight in unused) if weighed else None,
        optimizer_bytes=recording.optimizer_bytes,
        allocator_peak_bytes=recording.allocator_peak_bytes,
    )
    return Totals(values)
