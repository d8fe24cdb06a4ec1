"""The kept runs as a Chrome trace and as OpenTelemetry spans."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from itertools import count

from graphprof.core.analysis import Analysis
from graphprof.core.errors import import_extra
from graphprof.core.metrics import METRICS
from graphprof.core.recording import Run
from graphprof.core.totals import Results
from graphprof.render.delivery import delivering
from graphprof.views import footer


def _kept_runs(analysis: Analysis) -> list[Run]:
    if not analysis.recording.timeline:
        raise ValueError("this report keeps no timed run: time at least one, with keep_runs above 0")
    return sorted(analysis.recording.timeline)


def _attributes(analysis: Analysis, index: int) -> dict[str, str | int]:
    """A span's description, and what the meters counted for one call on its path."""
    path = analysis.recording.paths[index]
    node = analysis.recording.nodes[path.node]
    found: dict[str, str | int] = {"type": node.type, "device": node.device}
    if shapes := path.shapes or path.metering.input_shape:
        found["input_shape"] = shapes
    if (calls := path.metering.calls) and not node.opaque:
        if (params := analysis.weights.params_below[path.node]) or not node.replaced:
            found["params"] = params
        found.update(
            macs=analysis.macs_below[index] // (calls * analysis.scale[index]),
            flops=analysis.flops_below[index] // (calls * analysis.scale[index]),
            peak_bytes=path.metering.peak_bytes,
        )
    share = analysis.share(path.node, [index])
    for id in ("params", "macs", "flops", "peak_bytes") if analysis.marks else ():
        if id in found and (mark := METRICS[id].mark(share)):
            if found[id]:
                found[f"{id}_bound"] = mark
            else:  # "At least 0" says nothing.
                del found[id]
    if analysis.recording.made_up_input:
        found["made_up_input"] = True
    return found


@dataclass
class _ViewerRow:
    id: int
    busy_until_ns: int = 0


def chrome_trace(results: Results) -> str:
    recording, runs = results.recording, _kept_runs(results.analysis)
    attributes = cache(lambda path: _attributes(results.analysis, path))
    events: list[dict[str, object]] = []
    rows: dict[tuple[int, str], list[_ViewerRow]] = {}  # By process and track name.
    ids = count(1)
    for run in runs:
        origin = run.started_ns - runs[0].started_ns
        by_track: dict[int, list[int]] = {}
        for span in sorted(range(len(run.path)), key=run.start_ns.__getitem__):
            by_track.setdefault(run.track[span], []).append(span)
        for track, spans in by_track.items():
            # Threads may share a name, and a viewer needs the spans of one row to nest.
            named = rows.setdefault((run.process, run.tracks[track].name), [])
            row = next((row for row in named if row.busy_until_ns <= origin + run.start_ns[spans[0]]), None)
            if row is None:
                named.append(row := _ViewerRow(next(ids)))
                name = {"name": run.tracks[track].name}
                events.append({"ph": "M", "name": "thread_name", "pid": run.process, "tid": row.id, "args": name})
            row.busy_until_ns = origin + max(run.end_ns[span] for span in spans)
            for span in spans:
                path = run.path[span]
                events.append(
                    {
                        "ph": "X",
                        "name": recording.nodes[recording.paths[path].node].name,
                        "cat": "graphprof",
                        "pid": run.process,
                        "tid": row.id,
                        "ts": (origin + run.start_ns[span]) / 1e3,
                        "dur": (run.end_ns[span] - run.start_ns[span]) / 1e3,
                        "args": {**attributes(path), "failed": True} if run.failed[span] else attributes(path),
                    }
                )
    document = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": footer.with_caveats(results)}
    return json.dumps(document, separators=(",", ":"))


def export_spans(analysis: Analysis, tracer_provider: object) -> int:
    trace = import_extra("opentelemetry.trace", "otel")
    outside = import_extra("opentelemetry.context", "otel").Context()
    recording, runs = analysis.recording, _kept_runs(analysis)
    provider = trace.get_tracer_provider() if tracer_provider is None else tracer_provider
    attributes = cache(lambda path: {f"graphprof.{k}": v for k, v in _attributes(analysis, path).items()})
    with delivering(provider) as delivery:
        tracer = trace.get_tracer("graphprof", tracer_provider=provider)
        for run in runs:
            spans: list[object] = []
            for index, (path, parent) in enumerate(zip(run.path, run.parent, strict=True)):
                span = tracer.start_span(
                    recording.nodes[recording.paths[path].node].name,
                    trace.set_span_in_context(spans[max(parent, 0)], outside) if index else outside,
                    attributes={
                        **attributes(path),
                        "graphprof.net_s": run.net_ns[index] / 1e9,
                        "thread.name": run.tracks[run.track[index]].name,
                    },
                    start_time=run.started_ns + run.start_ns[index],
                )
                if run.failed[index]:
                    span.set_status(trace.StatusCode.ERROR)
                delivery.end(span, run.started_ns + run.end_ns[index])
                spans.append(span)
    return delivery.delivered
