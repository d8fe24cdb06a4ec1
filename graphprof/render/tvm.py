"""Writing the JSON and CSV of TVM's profiling report. `core/tvm.py` reads it."""

from __future__ import annotations

import json
import re
from typing import Any

from graphprof.core.analysis import Analysis
from graphprof.core.metrics import percent
from graphprof.core.recording import Timing
from graphprof.core.totals import Results
from graphprof.render.sheets import csv_text
from graphprof.views import footer

_Metrics = dict[str, dict[str, str | float]]  # TVM wraps each value in an object whose one key is its kind.
# TVM's reader knows only the escapes \\ \" \n \r and \t, and JSON cannot hold these characters without another.
_UNREADABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def _readable(value: Any) -> Any:
    """Spell out each character that TVM cannot read, as Python would."""
    if isinstance(value, dict):
        return {_readable(key): _readable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_readable(item) for item in value]
    return _UNREADABLE.sub(lambda found: ascii(found[0])[1:-1], value) if isinstance(value, str) else value


def _metrics(analysis: Analysis, name: str, ns: float, device: str, count: int) -> _Metrics:
    return {
        "Name": {"string": name},
        "Duration (us)": {"microseconds": ns / 1e3},
        "Percent": {"percent": percent(ns, analysis.root_ns) or 0.0},
        "Device": {"string": _device(device)},
        "Count": {"count": count},
    }


def _device(device: str) -> str:
    return device.replace(":", "") if device[-1:].isdigit() else f"{device}0"


def _calls(analysis: Analysis) -> list[_Metrics]:
    """One for each node and argument shape. TVM's calls do not nest, so each holds its net time."""
    if not analysis.timed:
        raise ValueError("TVM's report holds durations, and this report has no timed run")
    groups: dict[tuple[int, str], list[Timing]] = {}
    for index in analysis.counted(range(len(analysis.recording.paths))):
        path = analysis.recording.paths[index]
        groups.setdefault((path.node, path.shapes or path.metering.input_shape), []).append(path.timing)
    calls: list[_Metrics] = []
    for (index, shapes), timings in groups.items():
        node = analysis.recording.nodes[index]
        net_ns, count = sum(timing.net_ns for timing in timings), sum(timing.calls for timing in timings)
        if count or net_ns:
            calls.append(_metrics(analysis, node.name, net_ns, node.device, count))
            calls[-1]["Argument Shapes"] = {"string": shapes}
    return calls


def tvm_json(results: Results) -> str:
    recording, analysis = results.recording, results.analysis
    devices = {
        _device(device): _metrics(analysis, "Total", seconds * 1e9, device, recording.runs)
        for device, seconds in results.totals.device_s.items()
    }
    settings = {key: {"string": value} for key, value in footer.with_caveats(results).items()}
    document = {"calls": _calls(analysis), "device_metrics": devices, "configuration": settings}
    return json.dumps(_readable(document), ensure_ascii=False)


def tvm_csv(results: Results) -> str:
    calls = _calls(results.analysis)
    header = sorted({key for call in calls for key in call})
    return csv_text(header, ([next(iter(call[key].values())) for key in header] for call in calls))
