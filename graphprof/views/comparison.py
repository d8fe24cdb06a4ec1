"""Several recordings side by side: as variants, or node by node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from graphprof.core.analysis import Analysis, Share
from graphprof.core.errors import check_choice
from graphprof.core.metrics import METRICS
from graphprof.core.totals import Totals
from graphprof.views import footer
from graphprof.views.columns import METRIC_HEADINGS, Cells, Choice, choose, values_of
from graphprof.views.grid import Grid, Heading, Row
from graphprof.views.style import Style

COMPARABLE = [id for id, metric in METRICS.items() if metric.unit not in ("text", "shape", "%") and "rank" not in id]
_HIGHER_IS_BETTER = {"throughput", "flops_per_s", "speedup"}
_UNRANKED = {"calls", "iqr_s", "std_s"}
_SUMMED_OVER_RUNS = {"total_s", "net_s", "calls", "errors"}
_RESOLUTION = 0.01  # Of the percentiles.


class Variant(NamedTuple):
    analysis: Analysis
    totals: Totals


class Change(NamedTuple):
    before: float | None
    after: float | None
    percent: float | None
    verdict: str  # same, noise, better, worse, unsure or empty.
    harm: float = 0.0  # `percent`, signed so that worse is positive.


def _value(share: Share, metric: str) -> float | None:
    value = METRICS[metric].read(share)
    recording = share.analysis.recording
    runs = recording.runs if share.analysis.timed else recording.metered_runs
    return value / runs if value is not None and runs and metric in _SUMMED_OVER_RUNS else value


def change(before: Share, after: Share, metric: str) -> Change:
    """A change in time is noise if it is within the larger of the two IQRs, each taken relative to its median."""
    old, new = _value(before, metric), _value(after, metric)
    if old is None or new is None:
        return Change(old, new, None, "")
    if old == new:
        return Change(old, new, 0.0, "same")
    percent = 100 * (new - old) / old if old else None
    worse = (new > old) != (metric in _HIGHER_IS_BETTER)
    verdict = "worse" if worse else "better"
    if METRICS[metric].unit in ("s", "/s", "FLOP/s") and _value(before, "calls") == _value(after, "calls"):
        spreads = [
            (side.durations.iqr_ns, side.durations.percentile(50), v) for side, v in ((before, old), (after, new))
        ]
        bands = [value * max(iqr / median, _RESOLUTION) for iqr, median, value in spreads if iqr is not None and median]
        verdict = "unsure" if not bands else "noise" if abs(new - old) <= max(bands) else verdict
    size = float("inf") if percent is None else abs(percent)
    return Change(old, new, percent, verdict, size if worse else -size)


def default_metric(variants: Iterable[Variant]) -> str:
    return "p50_s" if all(variant.analysis.timed for variant in variants) else "macs"


def regressions(variants: Mapping[str, Variant], metric: str | None, threshold: float) -> list[str]:
    """A sentence for each variant that is more than `threshold` percent worse than the first, beyond noise."""
    (baseline, first), *others = variants.items()
    metric = metric or default_metric([first])
    check_choice("metric", metric, COMPARABLE)
    found = []
    for name, variant in others:
        result = change(first.analysis.whole, variant.analysis.whole, metric)
        if not result.verdict:
            raise ValueError(f"{metric} was not measured in {baseline if result.before is None else name}")
        if result.verdict != "noise" and result.harm > threshold:
            found.append(f"{name}: {metric} is {result.harm:.1f}% worse than in {baseline} (limit {threshold:g}%)")
    return found


def _conditions(variants: Mapping[str, Variant]) -> list[str]:
    if len({variant.analysis.recording.flops_per_mac for variant in variants.values()}) > 1:
        raise ValueError("cannot compare reports that count FLOPs differently: their flops_per_mac differ")
    each = {name: footer.conditions(*variant) for name, variant in variants.items()}
    common = [sentence for sentence in next(iter(each.values())) if all(sentence in own for own in each.values())]
    return common + [f"{name}: {s}" for name, own in each.items() for s in own if s not in common]


def variants_grid(
    variants: Mapping[str, Variant],
    baseline: str,
    columns: Choice,
    extra: Mapping[str, Mapping[str, Any]],
    lower_is_better: Iterable[str],
    style: Style,
) -> Grid:
    headings = {**METRIC_HEADINGS, "speedup": Heading("speedup", "Speed-up", "x")}
    records = {name: dict(variant.totals) for name, variant in variants.items()}
    for header, by_variant in extra.items():
        if header in headings or header == "name" or not isinstance(by_variant, Mapping):
            raise ValueError(f"extra[{header!r}] must have a header of its own, and map variant names to values")
        for name, value in by_variant.items():
            check_choice(f"variant in extra[{header!r}]:", name, variants)
            number = float(value) if hasattr(value, "item") or not isinstance(value, int | str | None) else value
            records[name][header] = number
        is_text = any(isinstance(value, str) for value in by_variant.values())
        headings[header] = Heading(header, header, "text" if is_text else "number")
    lower = [lower_is_better] if isinstance(lower_is_better, str) else list(lower_is_better)
    for header in lower:
        check_choice("column in lower_is_better:", header, extra)
    base = records[baseline]
    for id in [*COMPARABLE, *(header for header in extra if headings[header].unit == "number")]:
        headings[f"{id}_ratio"] = Heading(f"{id}_ratio", f"{headings[id].header} ratio", "x")
        for record in records.values():
            record[f"{id}_ratio"] = record[id] / base[id] if record.get(id) is not None and base.get(id) else None
    for record in records.values():
        record["speedup"] = 1 / record["p50_s_ratio"] if record["p50_s_ratio"] else None

    usual = ["params", "param_bytes", "macs", "p50_s", "iqr_s", "speedup", "throughput", "peak_bytes"]
    default = [id for id in usual if any(record[id] is not None for record in records.values())]
    if "speedup" not in default and "macs" in default:
        default.insert(default.index("macs") + 1, "macs_ratio")
    headings["p50_s"] = headings["p50_s"]._replace(header="Latency")
    chosen = choose(columns, headings, [*default, *extra], style)
    table = [values_of(chosen, Cells(name, record.get, headings)) for name, record in records.items()]

    higher = _HIGHER_IS_BETTER | (extra.keys() - lower)
    best: list[set[int]] = [set() for _ in table]
    for index, (heading, formula) in enumerate(chosen):
        id = heading.id.removesuffix("_ratio")
        known = {row[index] for row in table if isinstance(row[index], Real)}
        if len(known) > 1 and formula is None and id not in _UNRANKED and heading.unit != "%":
            winner = max(known) if id in higher else min(known)
            for marks, row in zip(best, table, strict=True):
                marks.update([index] if row[index] == winner else [])
    rows = [Row(n, n, values, best=frozenset(marks)) for n, values, marks in zip(records, table, best, strict=True)]
    ratios = any(heading.unit == "x" for heading, _ in chosen)
    sentences = [*([f"Ratios are against {baseline}."] if ratios else []), *_conditions(variants)]
    noisy = [name for name, variant in variants.items() if variant.totals.noisy]
    notes = [*sentences, *([f"Noisy timings: {', '.join(noisy)}."] if noisy else [])]
    caption = " ".join([f"Comparison of {', '.join(variants)}; the best is in bold.", *sentences])
    return Grid([heading for heading, _ in chosen], rows, style, (), notes, caption, "Variant")


def nodes_grid(
    variants: Mapping[str, Variant], metric: str, columns: Choice, max_rows: int | None, style: Style
) -> Grid:
    """`variants` holds the baseline, then the other."""
    check_choice("metric", metric, COMPARABLE)
    (old_name, (old, _)), (new_name, (new, _)) = variants.items()
    sides = []
    for analysis in (old, new):
        nodes = analysis.recording.nodes
        sides.append({nodes[n].name: analysis.share(n) for n in dict.fromkeys(analysis.node_of)})
    before, after = sides
    if len(old.recording.roots) == len(new.recording.roots) == 1:  # A lone root is the whole, whatever its name.
        old_root, new_root = (a.recording.nodes[a.recording.roots[0]].name for a in (old, new))
        if new_root not in before:
            before = {new_root if name == old_root else name: share for name, share in before.items()}

    records = []
    for name in {**before, **after}:
        was, now = before.get(name), after.get(name)
        record: dict[str, Any] = {"name": name}
        for side, share in (("before", was), ("after", now)):
            if share is not None:
                record[f"calls_{side}"] = _value(share, "calls")
        if was is None:
            record.update(after=_value(after[name], metric), status="added")
        elif now is None:
            record.update(before=_value(was, metric), status="removed")
        else:
            found = change(was, now, metric)
            record.update(before=found.before, after=found.after, change_pct=found.percent)
            record["status"] = found.verdict or None
            if record["calls_before"] != record["calls_after"]:
                record["status"] = "more calls" if record["calls_after"] > record["calls_before"] else "fewer calls"
        records.append(record)

    def impact(record: dict[str, Any]) -> tuple[bool, float]:
        per_call = METRICS[metric].unit == "s" and metric not in _SUMMED_OVER_RUNS
        was, now = (
            (record.get(s) or 0) * (record.get(f"calls_{s}", 0) if per_call else 1) for s in ("before", "after")
        )
        return record["status"] in ("same", "noise", None), -abs(now - was)

    records.sort(key=impact)
    unit, header = METRICS[metric].unit, METRICS[metric].header
    listed = [
        Heading("before", old_name, unit),
        Heading("after", new_name, unit),
        Heading("change_pct", "Change %", "change"),
        Heading("calls_before", "Calls before", "count"),
        Heading("calls_after", "Calls after", "count"),
        Heading("status", "Status", "text"),
    ]
    headings = {heading.id: heading for heading in listed}
    recounted = any("calls" in (record["status"] or "") for record in records)
    chosen = choose(columns, headings, [id for id in headings if recounted or "calls" not in id], style)
    rows = [Row(r["name"], r["name"], values_of(chosen, Cells(r["name"], r.get, headings))) for r in records[:max_rows]]
    notes = [f"{header}{' per run' if metric in _SUMMED_OVER_RUNS else ''} of each node, largest changes first."]
    if unit == "s":
        notes.append("A change within the larger IQR is noise; with single calls it is unsure.")
    caption = " ".join(notes + _conditions(variants))
    if rest := records[len(rows) :]:
        changed = sum(not impact(record)[0] for record in rest)
        notes.append(f"Of {len(records):,} nodes, {len(rest):,} are left out; {changed:,} of those changed.")
    return Grid([heading for heading, _ in chosen], rows, style, (), notes, caption)
