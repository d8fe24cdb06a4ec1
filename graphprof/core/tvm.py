"""The JSON and CSV of TVM's profiling report (`tvm::runtime::profiling::Report`)."""

from __future__ import annotations

import math
from typing import Any, TypeGuard

from graphprof.core.analysis import Analysis
from graphprof.core.recording import NO_PARENT, Node, Path, Recording, Timing
from graphprof.core.totals import Totals

_ROOT = "TVM report"


def _tvm_device(device: str) -> str:
    return device.replace(":", "") if device[-1:].isdigit() else f"{device}0"


def _duration(ns: float, analysis: Analysis) -> dict[str, dict[str, float]]:
    return {"Duration (us)": {"microseconds": ns / 1e3}, "Percent": {"percent": 100 * ns / (analysis.root_ns or 1)}}


def to_tvm(analysis: Analysis, totals: Totals) -> dict[str, Any]:
    """A call for each node and argument shape. TVM's calls do not nest, so each holds its net time."""
    if not analysis.timed:
        raise ValueError("TVM's report holds durations, and this report has no timed run")
    recording = analysis.recording
    groups: dict[tuple[int, str], list[Timing]] = {}
    for path in recording.paths:
        groups.setdefault((path.node, path.shapes or path.metering.input_shape), []).append(path.timing)
    calls = [
        {
            "Name": {"string": recording.nodes[node].name},
            **_duration(sum(timing.net_ns for timing in timings), analysis),
            "Device": {"string": _tvm_device(recording.nodes[node].device)},
            "Count": {"count": sum(timing.calls for timing in timings)},
            "Argument Shapes": {"string": shapes},
        }
        for (node, shapes), timings in groups.items()
        if any(timing.calls or timing.net_ns for timing in timings)
    ]
    devices = {
        _tvm_device(device): {
            "Name": {"string": "Total"},
            **_duration(seconds * 1e9, analysis),
            "Device": {"string": _tvm_device(device)},
            "Count": {"count": recording.runs},
        }
        for device, seconds in totals.device_s.items()
    }
    settings = {key: {"string": value} for key, value in recording.configuration}
    return {"calls": calls, "device_metrics": devices, "configuration": settings}


def is_tvm(document: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(document, dict) and "calls" in document and "device_metrics" in document


def _bare(value: Any) -> Any:
    return next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value


def _field(metrics: Any, key: str, kind: Any, default: Any = None) -> Any:
    value = _bare(metrics.get(key, default)) if isinstance(metrics, dict) else None
    if not isinstance(value, kind) or (not isinstance(value, str) and not 0 <= value < 1e18):
        raise ValueError(f"damaged TVM report: {key!r} is missing or wrong in {metrics!r:.80}")
    return value


def from_tvm(document: dict[str, Any]) -> Recording:
    """Put the flat calls under one root that holds the time that no call accounts for."""
    calls, devices, settings = (document["calls"], document["device_metrics"], document.get("configuration", {}))
    if not isinstance(calls, list) or not isinstance(devices, dict) or not isinstance(settings, dict):
        raise ValueError("damaged TVM report: calls must be a list, device_metrics and configuration objects")
    sums: dict[tuple[str, str], dict[str, list[int]]] = {}
    for call in calls:
        by_shape = sums.setdefault((_field(call, "Name", str), _field(call, "Device", str, "cpu0")), {})
        entry = by_shape.setdefault(_field(call, "Argument Shapes", str, ""), [0, 0])
        entry[0] += _field(call, "Count", int, 1)
        entry[1] += round(_field(call, "Duration (us)", int | float) * 1e3)

    nodes: dict[str, Node] = {}
    paths = []
    for (name, device), by_shape in sums.items():
        while name in nodes:
            name += f" ({device})"
        nodes[name] = Node(name, "call", device=device)
        for shapes, (count, ns) in by_shape.items():
            paths.append(Path(0, len(nodes), shapes, Timing(count, 0, ns, ns, ns, ns)))
    root = _ROOT
    while root in nodes:
        root += "'"
    called_ns = sum(path.timing.total_ns for path in paths)
    device_ns = [_field(metrics, "Duration (us)", int | float, 0) * 1e3 for metrics in devices.values()]
    total_ns = max(called_ns, math.floor(max(device_ns, default=0) + 0.5))
    own_ns = total_ns - called_ns
    return Recording(
        nodes=(Node(root, "report", tuple(range(1, len(nodes) + 1)), next(iter(devices), "cpu0")), *nodes.values()),
        roots=(0,),
        paths=(Path(NO_PARENT, 0, "", Timing(1, 0, total_ns, own_ns, own_ns, total_ns)), *paths),
        runs=1,
        configuration=tuple((key, str(_bare(value))) for key, value in settings.items()),
    )
