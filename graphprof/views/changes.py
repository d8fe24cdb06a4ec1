"""Whether a metric got better or worse between two reports, beyond noise."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from graphprof.core.analysis import Share
from graphprof.core.errors import check_choice
from graphprof.core.marks import Mark, mark_of_ratio
from graphprof.core.metrics import METRICS, Metric, percent
from graphprof.core.totals import Results

Verdict = Literal["same", "noise", "better", "worse", "unsure"]
_RESOLUTION = 0.01  # Of the percentiles.


class Change(NamedTuple):
    before: float | None
    after: float | None
    percent: float | None = None
    verdict: Verdict | None = None  # None where a side was not measured.
    harm: float = 0.0  # `percent`, signed so that worse is positive.
    mark: Mark = ""  # That of `percent`.


def compared_metric(id: str | None, reports: Iterable[Results]) -> Metric:
    """By default the median if all the reports were timed, else MACs."""
    id = id or ("p50_s" if all(results.analysis.timed for results in reports) else "macs")
    check_choice("metric", id, [metric.id for metric in METRICS.values() if metric.comparable])
    return METRICS[id]


def per_run(share: Share, metric: Metric) -> float | None:
    value, recording = metric.number(share), share.analysis.recording
    runs = recording.runs if share.analysis.timed else recording.metered_runs
    return value / runs if value is not None and runs and metric.over_runs else value


def change(before: Share, after: Share, metric: Metric) -> Change:
    """A change in time is noise if it is within the larger of the two IQRs, each taken relative to its median."""
    old, new = per_run(before, metric), per_run(after, metric)
    if old is None or new is None:
        return Change(old, new)
    mark = mark_of_ratio(metric.mark(after), metric.mark(before))
    if old == new:
        return Change(old, new, 0.0, "unsure" if mark else "same", mark=mark)
    worse = (new > old) != (metric.better == "higher")
    verdict: Verdict = "worse" if worse else "better"
    if metric.from_clock and per_run(before, METRICS["calls"]) == per_run(after, METRICS["calls"]):
        bands = [band for band in (_noise(before, old), _noise(after, new)) if band is not None]
        verdict = "unsure" if not bands else "noise" if abs(new - old) <= max(bands) else verdict
    if mark not in ("", "lower" if new > old else "upper"):  # What was missed could turn the change round.
        verdict = "unsure"
    growth = percent(new - old, old)
    size = math.inf if growth is None else abs(growth)
    return Change(old, new, growth, verdict, size if worse else -size, mark)


def _noise(share: Share, value: float) -> float | None:
    iqr, median = share.durations.iqr_ns, share.durations.percentile(50)
    return value * max(iqr / median, _RESOLUTION) if iqr is not None and median else None


def regressions(variants: Mapping[str, Results], metric_id: str | None, threshold: float) -> list[str]:
    """A sentence for each variant that is more than `threshold` percent worse than the first, beyond noise."""
    (baseline, first), *others = variants.items()
    metric = compared_metric(metric_id, [first])
    found = []
    for name, variant in others:
        result = change(first.analysis.whole, variant.analysis.whole, metric)
        if result.verdict is None:
            raise ValueError(f"{metric.id} was not measured in {baseline if result.before is None else name}")
        if result.verdict != "noise" and result.harm > threshold:
            text = f"{name}: {metric.id} is {result.harm:.1f}% worse than in {baseline} (limit {threshold:g}%)"
            found.append(text + (", as far as it was measured" if result.mark else ""))
    return found
