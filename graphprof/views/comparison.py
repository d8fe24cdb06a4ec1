"""Several recordings side by side: as variants, or node by node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

from graphprof.core.analysis import Analysis, Share
from graphprof.core.errors import check_choice
from graphprof.core.marks import Mark, mark_of_ratio
from graphprof.core.metrics import METRICS, Metric
from graphprof.core.totals import Results
from graphprof.views import budget, captions
from graphprof.views.changes import change, per_run
from graphprof.views.columns import Cells, Choice, choose, row_of
from graphprof.views.grid import METRIC_HEADINGS, Cell, Grid, Heading, Row
from graphprof.views.style import Style

Extra = Mapping[str, Mapping[Cell, Cell]]  # The user's own columns: by header, then by variant.
_VARIANT_HEADINGS = {**METRIC_HEADINGS, "speedup": Heading("speedup", "Speed-up", "x", better="higher")}
_USUAL_COLUMNS = ("params", "param_bytes", "macs", "p50_s", "iqr_s", "speedup", "throughput", "peak_bytes")


def _conditions(variants: Mapping[str, Results]) -> list[str]:
    if len({variant.recording.flops_per_mac for variant in variants.values()}) > 1:
        raise ValueError("cannot compare reports that count FLOPs differently: their flops_per_mac differ")
    each = {name: captions.conditions(variant) for name, variant in variants.items()}
    common = [sentence for sentence in next(iter(each.values())) if all(sentence in own for own in each.values())]
    return common + [f"{name}: {s}" for name, own in each.items() for s in own if s not in common]


def variants_grid(
    variants: Mapping[str, Results],
    baseline: str,
    columns: Choice,
    extra: Extra,
    lower_is_better: Iterable[str],
    style: Style,
) -> Grid:
    figures = {name: dict(variant.totals) for name, variant in variants.items()}
    marks = {name: dict(variant.totals.bounds) for name, variant in variants.items()}
    own = _add_extra(figures, extra, lower_is_better)
    compared = [METRIC_HEADINGS[id] for id, metric in METRICS.items() if metric.comparable]
    compared += [heading for heading in own if not heading.is_text]
    ratios = _add_ratios(figures, figures[baseline], compared)
    _mark_ratios(marks, baseline, compared)
    headings = {heading.id: heading for heading in (*_VARIANT_HEADINGS.values(), *own, *ratios)}
    headings["p50_s"] = headings["p50_s"]._replace(header="Latency")

    default = [id for id in _USUAL_COLUMNS if any(row[id] is not None for row in figures.values())]
    if "speedup" not in default and "macs" in default:
        default.insert(default.index("macs") + 1, "macs_ratio")
    chosen = choose(columns, headings, [*default, *extra], style)
    shown = [heading for heading, _ in chosen]
    rows = [row_of(chosen, Cells(name, row.get, headings, marks[name].get)) for name, row in figures.items()]
    best = {at: _best(heading, at, rows) for at, heading in enumerate(shown)}
    ranked = {at: value for at, value in best.items() if value is not None}
    rows = [row._replace(best=frozenset(at for at, value in ranked.items() if row.values[at] == value)) for row in rows]

    against = [f"Ratios are against {baseline}."] if any(heading.unit == "x" for heading in shown) else []
    sentences = against + _conditions(variants)
    noisy = [name for name, variant in variants.items() if variant.totals.noisy]
    notes = [*sentences, *([f"Noisy timings: {', '.join(noisy)}."] if noisy else [])]
    notes += [*captions.made_up(variants), *([captions.PEAK] if captions.shows_peak(shown) else [])]
    caption = " ".join([f"Comparison of {', '.join(variants)}; the best is in bold.", *sentences])
    return captions.annotated(Grid(shown, rows, style, footer=notes, caption=caption, name_header="Variant"), variants)


def _add_extra(figures: dict[str, dict[str, Cell]], extra: Extra, lower_is_better: Iterable[str]) -> list[Heading]:
    lower = [lower_is_better] if isinstance(lower_is_better, str) else list(lower_is_better)
    headings = []
    for header, by_variant in extra.items():
        if header in _VARIANT_HEADINGS or header == "name" or not isinstance(by_variant, Mapping):
            raise ValueError(f"extra[{header!r}] must have a header of its own, and map variant names to values")
        for name, value in by_variant.items():
            check_choice(f"variant in extra[{header!r}]:", str(name), figures)
            is_plain = isinstance(value, int | str | None) and not hasattr(value, "item")
            figures[str(name)][header] = value if is_plain else float(value)
        unit = "text" if any(isinstance(value, str) for value in by_variant.values()) else "number"
        headings.append(Heading(header, header, unit, better="lower" if header in lower else "higher"))
    for header in lower:
        check_choice("column in lower_is_better:", header, extra)
    return headings


def _add_ratios(figures: dict[str, dict[str, Cell]], base: dict[str, Cell], compared: list[Heading]) -> list[Heading]:
    for row in figures.values():
        for id in (heading.id for heading in compared):
            row[f"{id}_ratio"] = row[id] / base[id] if row.get(id) is not None and base.get(id) else None
        row["speedup"] = 1 / row["p50_s_ratio"] if row["p50_s_ratio"] else None
    return [
        Heading(f"{heading.id}_ratio", f"{heading.header} ratio", "x", better=heading.better) for heading in compared
    ]


def _mark_ratios(marks: dict[str, dict[str, Mark]], baseline: str, compared: list[Heading]) -> None:
    """The baseline's own ratios are 1, whatever it missed."""
    for name, row in marks.items():
        for id in (heading.id for heading in compared if name != baseline):
            row[f"{id}_ratio"] = mark_of_ratio(row.get(id, ""), marks[baseline].get(id, ""))
        row["speedup"] = mark_of_ratio("", row.get("p50_s_ratio", ""))


def _best(heading: Heading, column: int, rows: Sequence[Row]) -> Cell:
    """The winning value, if the column is ranked, its values differ, and nothing that was missed could change it."""
    known = [(row.values[column], row.marks.get(column, "")) for row in rows if isinstance(row.values[column], Real)]
    values = {value for value, _ in known}
    if heading.better is None or len(values) < 2:
        return None
    is_higher = heading.better == "higher"
    best, even_better, even_worse = (max(values), "lower", "upper") if is_higher else (min(values), "upper", "lower")
    is_sure = all(mark in ("", even_better if value == best else even_worse) for value, mark in known)
    return best if is_sure else None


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
    variants: Mapping[str, Results], metric: Metric, columns: Choice, max_rows: int | None, style: Style
) -> Grid:
    """`variants` holds the baseline, then the other."""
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
    caption = " ".join(notes + _conditions(variants))
    has_peak = metric.id == "peak_bytes"
    notes += [*([captions.PEAK] if has_peak else []), *captions.made_up(variants)]
    if rest := nodes[len(rows) :]:
        changed = sum(node.changed for node in rest)
        notes.append(f"Of {len(nodes):,} nodes, {len(rest):,} are left out; {changed:,} of those changed.")
    grid = Grid([heading for heading, _ in chosen], rows, style, footer=notes, caption=caption)
    return captions.annotated(grid, variants, has_peak=has_peak)
