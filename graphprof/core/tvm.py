"""Reading the JSON of TVM's profiling report (`tvm::runtime::profiling::Report`)."""

from __future__ import annotations

import math
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from graphprof.core.recording import NO_PARENT, Node, Path, Recording, Timing

_ROOT = "TVM report"
_Microseconds = Annotated[float, Meta(ge=0, lt=1e15)]  # As nanoseconds it must fit in 64 bits.


class _Report(Struct):
    calls: list[dict[str, object]]
    device_metrics: dict[str, dict[str, object]]
    configuration: dict[str, object] = field(default_factory=dict)


class _Call(Struct):
    name: str = field(name="Name")
    duration_us: _Microseconds = field(name="Duration (us)")
    device: str = field(name="Device", default="cpu0")
    shapes: str = field(name="Argument Shapes", default="")
    count: Annotated[int, Meta(ge=0, lt=10**18)] = field(name="Count", default=1)


class _Device(Struct):
    duration_us: _Microseconds = field(name="Duration (us)", default=0)


def is_tvm(document: object) -> bool:
    return isinstance(document, dict) and "calls" in document and "device_metrics" in document


def _unwrapped(metrics: dict[str, object]) -> dict[str, object]:
    """TVM writes `{"count": 3}` for 3, though its manual shows some values bare."""
    return {
        key: next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value
        for key, value in metrics.items()
    }


def from_tvm(document: object) -> Recording:
    """Put the flat calls under one root that holds the time that no call accounts for."""
    try:
        report = msgspec.convert(document, _Report)
        calls = msgspec.convert([_unwrapped(call) for call in report.calls], list[_Call])
        devices = [msgspec.convert(_unwrapped(device), _Device) for device in report.device_metrics.values()]
    except msgspec.ValidationError as error:
        raise ValueError(f"damaged TVM report: {error}") from None

    groups: dict[tuple[str, str], dict[str, list[_Call]]] = {}
    for call in calls:
        groups.setdefault((call.name, call.device), {}).setdefault(call.shapes, []).append(call)
    nodes: dict[str, Node] = {}
    paths = []
    for (name, device), by_shapes in groups.items():
        while name in nodes:
            name += f" ({device})"
        nodes[name] = Node(name, "call", device=device)
        for shapes, alike in by_shapes.items():
            ns = sum(round(call.duration_us * 1e3) for call in alike)
            paths.append(Path(0, len(nodes), shapes, _timing(sum(call.count for call in alike), ns, ns)))

    name = _ROOT
    while name in nodes:
        name += "'"
    root = Node(name, "report", tuple(range(1, len(nodes) + 1)), next(iter(report.device_metrics), "cpu0"))
    called_ns = sum(path.timing.total_ns for path in paths)
    total_ns = max([called_ns, *(math.floor(device.duration_us * 1e3 + 0.5) for device in devices)])
    return Recording(
        nodes=(root, *nodes.values()),
        roots=(0,),
        paths=(Path(NO_PARENT, 0, timing=_timing(1, total_ns, total_ns - called_ns)), *paths),
        runs=1,
        configuration=tuple((key, str(value)) for key, value in _unwrapped(report.configuration).items()),
    )


def _timing(calls: int, total_ns: int, net_ns: int) -> Timing:
    return Timing(calls, total_ns=total_ns, net_ns=net_ns, critical_ns=net_ns, waited_ns=total_ns)
