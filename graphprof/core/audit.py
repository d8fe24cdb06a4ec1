"""What a recording missed: the gaps that were noticed while recording, and those that its own figures show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphprof.core.analysis import Analysis
from graphprof.core.recording import Gap


def audit(analysis: Analysis) -> tuple[Gap, ...]:
    return (*analysis.recording.gaps, *_unknown_ops(analysis))


def _unknown_ops(analysis: Analysis) -> Iterator[Gap]:
    if names := ", ".join(unknown_ops(analysis)):
        remedy = "; see graphprof.register_rule" if any("(outside" not in n for n in unknown_ops(analysis)) else ""
        if "outside any call" in names:
            remedy += "; name the method that you call in methods=[...]"
        yield Gap("unknown_ops", "", f"Not counted: {names}. Compute is a lower bound{remedy}.", ("compute",))


def unknown_ops(analysis: Analysis) -> dict[str, int]:
    recording = analysis.recording
    counts = Counter(f"{name} (outside any call)" for name in recording.outside_ops)
    for path in recording.paths:
        node = recording.nodes[path.node]
        if node.opaque and path.metering.calls and not node.declares:
            counts[f"{node.type} (outside torch)"] += path.metering.calls
        for op in path.metering.ops:
            if not op.known:
                counts[op.name] += op.calls
    return dict(sorted(counts.items()))
