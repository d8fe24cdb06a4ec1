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
    if value is None or not runs or not metric.over_runs:
        return value
    return value // runs if isinstance(value, int) and not value % runs else value / runs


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
    if metric.from_clock and (metric.over_runs or _calls(before) == _calls(after)):
        noise = _noise_of_a_sum if metric.over_runs else _noise
        bands = [band for band in (noise(before, old), noise(after, new)) if band is not None]
        verdict = "unsure" if not bands else "noise" if abs(new - old) <= max(bands) else verdict
    if mark not in ("", "lower" if new > old else "upper"):  # What was missed could turn the change round.
        verdict = "unsure"
    growth = percent(new - old, old)
    size = math.inf if growth is None else abs(growth)
    return Change(old, new, growth, verdict, size if worse else -size, mark)


def time_of_a_run(before: Share, after: Share) -> Change:
    """The median where each run has one call. Otherwise the runs' own sums are not kept, and it is their mean."""
    return change(before, after, METRICS["p50_s" if _calls(before) == _calls(after) == 1 else "total_s"])


def _calls(share: Share) -> float | None:
    return per_run(share, METRICS["calls"])


def _noise_of_a_sum(share: Share, value: float) -> float | None:
    """The calls of a run average out, but not below the spread of whole runs. A few stalls can move a mean."""
    of_runs, runs = _noise(share.analysis.whole, value), share.analysis.recording.runs
    of_calls = _noise(share, value)
    if of_runs is None or of_calls is None:
        return of_calls
    durations = share.durations
    usual_ns = durations.percentile(75) or 0
    stall_ns = max(durations.max_ns - usual_ns, durations.sum_ns - durations.samples * usual_ns)
    return max(of_runs, of_calls / math.sqrt(max(_calls(share) or 1, 1))) + stall_ns / runs / 1e9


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
