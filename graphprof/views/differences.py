"""What changed between two recordings, node by node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from graphprof.core.analysis import Analysis, Share
from graphprof.core.marks import Mark
from graphprof.core.metrics import METRICS, Metric
from graphprof.core.totals import Results
from graphprof.views import budget, captions
from graphprof.views.changes import change, compared_metric, per_run
from graphprof.views.columns import Cells, Choice, choose, row_of
from graphprof.views.grid import Grid, Heading
from graphprof.views.style import Style


class _NodeChange(NamedTuple):
    """The fields between the name and the marks are the ids of the columns."""

    name: str
    before: float | None = None
    after: float | None = None
    change_pct: float | None = None
    calls_before: float | None = None
    calls_after: float | None = None
    status: str | None = None
    marks: Mapping[str, Mark] = {}

    @property
    def changed(self) -> bool:
        return self.status not in ("same", "noise", None)

    def impact(self, metric: Metric) -> float:
        """How much of a run has changed: the time of one call counts once for each call."""
        before, after = self.before or 0, self.after or 0
        if metric.unit == "s" and not metric.over_runs:
            before, after = before * (self.calls_before or 0), after * (self.calls_after or 0)
        return abs(after - before)


def _node_change(name: str, was: Share | None, now: Share | None, metric: Metric) -> _NodeChange:
    calls_before, calls_after = (None if share is None else per_run(share, METRICS["calls"]) for share in (was, now))
    marks = {id: metric.mark(share) for id, share in {"before": was, "after": now}.items() if share}
    if was is None or now is None:
        before, after = (None if share is None else per_run(share, metric) for share in (was, now))
        return _NodeChange(name, before, after, None, calls_before, calls_after, "removed" if was else "added", marks)
    found = change(was, now, metric)
    status: str | None = found.verdict
    if None not in (calls_before, calls_after) and calls_before != calls_after:
        status = "more calls" if (calls_after or 0) > (calls_before or 0) else "fewer calls"
    marks["change_pct"] = found.mark
    return _NodeChange(name, found.before, found.after, found.percent, calls_before, calls_after, status, marks)


def _shares_by_name(analysis: Analysis) -> dict[str, Share]:
    return {analysis.recording.nodes[node].name: analysis.share(node) for node in dict.fromkeys(analysis.node_of)}


def nodes_grid(
    variants: Mapping[str, Results], metric_id: str | None, columns: Choice, max_rows: int | None, style: Style
) -> Grid:
    """`variants` holds the baseline, then the other."""
    metric = compared_metric(metric_id, variants.values())
    (old_name, old), (new_name, new) = variants.items()
    before, after = _shares_by_name(old.analysis), _shares_by_name(new.analysis)
    if len(old.recording.roots) == len(new.recording.roots) == 1:  # A lone root is the whole, whatever its name.
        old_root, new_root = (side.recording.nodes[side.recording.roots[0]].name for side in (old, new))
        if new_root not in before:
            before = {new_root if name == old_root else name: share for name, share in before.items()}
    nodes = [_node_change(name, before.get(name), after.get(name), metric) for name in {**before, **after}]
    nodes.sort(key=lambda node: (not node.changed, -node.impact(metric)))

    listed = [
        Heading("before", old_name, metric.unit),
        Heading("after", new_name, metric.unit),
        Heading("change_pct", "Change %", "change"),
        Heading("calls_before", "Calls before", "count"),
        Heading("calls_after", "Calls after", "count"),
        Heading("status", "Status", "text"),
    ]
    headings = {heading.id: heading for heading in listed}
    recounted = any("calls" in (node.status or "") for node in nodes)
    chosen = choose(columns, headings, [id for id in headings if recounted or "calls" not in id], style)
    rows = [
        row_of(chosen, Cells(node.name, node._asdict().get, headings, node.marks.get))
        for node in budget.trim_list(nodes, max_rows)
    ]
    notes = [f"{metric.header}{' per run' if metric.over_runs else ''} of each node, largest changes first."]
    if metric.unit == "s":
        notes.append("A change within the larger IQR is noise; with single calls it is unsure.")
    caption = " ".join(notes)
    has_peak = metric.id == "peak_bytes"
    notes += [*([captions.PEAK] if has_peak else []), *captions.made_up(variants)]
    if rest := nodes[len(rows) :]:
        changed = sum(node.changed for node in rest)
        notes.append(f"Of {len(nodes):,} nodes, {len(rest):,} are left out; {changed:,} of those changed.")
    grid = Grid([heading for heading, _ in chosen], rows, style, footer=notes, caption=caption)
    return captions.annotated(grid, variants, has_peak=has_peak)
