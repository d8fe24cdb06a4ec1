"""Which calls are runs. A sub-model that is called with no root open is apart from them."""

from __future__ import annotations

from msgspec.structs import replace

from graphprof.core.recording import NO_PARENT, Recording


def run_starters(recording: Recording) -> set[int]:
    """The nodes whose calls are runs when nothing is above them: roots, their stages, and sections."""
    nodes = recording.nodes
    stages = [child for root in recording.roots for child in nodes[root].declares if nodes[child].type == "stage"]
    outermost = [path.node for path in recording.paths if path.parent == NO_PARENT]
    return {*recording.roots, *stages, *(node for node in outermost if nodes[node].type == "section")}


def with_runs_counted(recording: Recording) -> Recording:
    """The recorder counts every outermost call, and so do the files that earlier releases saved."""
    starters = run_starters(recording)
    outermost = [path for path in recording.paths if path.parent == NO_PARENT]
    runs = [path for path in outermost if path.node in starters]
    if len(runs) == len(outermost):  # A focused recording keeps the counts of the whole pipeline.
        return recording
    return replace(
        recording, runs=sum(path.timing.calls for path in runs), metered_runs=sum(path.metering.calls for path in runs)
    )
