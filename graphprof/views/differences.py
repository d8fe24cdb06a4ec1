"""What changed between two recordings, as a review comment: the verdict, and then the rows that changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphprof.core.metrics import METRICS, Metric
from graphprof.core.totals import Results
from graphprof.core.words import counted
from graphprof.views import captions
from graphprof.views.changes import Change, change, compared_metric
from graphprof.views.columns import Cells, Choice, Chosen, choose, row_of
from graphprof.views.footer import MARK_WORDS
from graphprof.views.grid import Cell, Grid, Heading, Row
from graphprof.views.pairs import Difference, Differences
from graphprof.views.style import Style
from graphprof.views.units import human

_OTHER_TOTALS = {"params": "parameters", "macs": "MACs", "peak_bytes": "peak memory"}


def nodes_grid(
    variants: Mapping[str, Results], metric_id: str | None, columns: Choice, max_rows: int | None, style: Style
) -> Grid:
    """`variants` holds the baseline, then the other."""
    (old_name, old), (new_name, new) = variants.items()
    by_time = metric_id is None and old.analysis.timed and new.analysis.timed
    metric = compared_metric("total_s" if by_time else metric_id, variants.values())
    subject = "Time per run" if by_time else metric.header + " per run" * metric.over_runs
    differences = Differences(old.analysis, new.analysis, None if by_time else metric)
    found = differences.everything() if max_rows is None else differences.notable()
    shown = _trimmed(found, max_rows)

    listed = [
        Heading("before", old_name, metric.unit),
        Heading("after", new_name, metric.unit),
        Heading("change_pct", "Change %", "change"),
        Heading("calls_before", "Calls before", "count"),
        Heading("calls_after", "Calls after", "count"),
        Heading("status", "Status", "text"),
    ]
    headings = {heading.id: heading for heading in listed}
    recounted = any(None not in one.calls and one.calls[0] != one.calls[1] for one in shown)
    chosen = choose(columns, headings, [id for id in headings if recounted or "calls" not in id], style)

    verdict = _verdict(subject, differences.whole.change, metric, old_name, new_name)
    notes = [_other_totals(old, new, metric)]
    if len(found) > len(shown):
        notes.append(f"{counted(len(found) - len(shown), 'smaller change')} did not fit.")
    if by_time:
        runs = " and ".join(dict.fromkeys(counted(results.recording.runs, "run") for results in (old, new)))
        notes.append(f"Times are medians of {runs}, or means for what is not called once in each run.")
    if max_rows is not None:
        notes.append(f"Not shown: what changed little{' or within its noise' * metric.from_clock}.")
    has_peak = metric.id == "peak_bytes"
    notes += [captions.PEAK * has_peak, *captions.made_up(variants)]
    grid = Grid(
        [heading for heading, _ in chosen],
        _rows(shown, chosen, headings, metric),
        style,
        footer=list(filter(None, notes)),
        caption=verdict,
        headline=[verdict],
    )
    return captions.annotated(grid, variants, has_peak=has_peak)


def _trimmed(found: Sequence[Difference], max_rows: int | None) -> Sequence[Difference]:
    """The deepest rows go first, and of those the smallest, so that no row loses the one above it."""
    ranked = sorted(range(len(found)), key=lambda at: (found[at].depth, -found[at].impact))
    return found if max_rows is None else [found[at] for at in sorted(ranked[:max_rows])]


def _rows(shown: Sequence[Difference], chosen: Chosen, headings: Mapping[str, Heading], metric: Metric) -> list[Row]:
    rows, above = [], list[str]()
    mixes = len({one.is_stage for one in shown if one.depth}) > 1
    for one in shown:
        found = one.change
        figures = found.before, found.after, found.percent, *one.calls, one.status
        values: dict[str, Cell] = dict(zip(headings, figures, strict=True))
        marks = {id: metric.mark(share) for id, share in zip(("before", "after"), one.shares, strict=True) if share}
        row = row_of(chosen, Cells(one.name, values.get, headings, {**marks, "change_pct": found.mark}.get))
        label = one.name.removeprefix(f"{above[one.depth - 1]}.") if one.depth else one.name
        label += f" (x{len(one.pairs)})" * (len(one.pairs) > 1)
        above[one.depth :] = [one.name]
        rows.append(row._replace(label=label, depth=one.depth, stage=mixes and one.is_stage))
    return rows


def _verdict(subject: str, found: Change, metric: Metric, old_name: str, new_name: str) -> str:
    if found.before is None or found.after is None:
        return f"{subject}: not measured in {old_name if found.before is None else new_name}."
    old, new = human(found.before, metric.unit), human(found.after, metric.unit)
    sides = f"{old} in {old_name} to {new} in {new_name}"
    if found.verdict == "same":
        return f"{subject}: no change, at {old} in both {old_name} and {new_name}."
    if found.verdict == "noise":
        return f"{subject}: no change beyond noise, from {sides}."
    if found.verdict == "unsure":
        doubt = (
            "what was not measured could turn that round" if found.mark else "single runs cannot tell that from noise"
        )
        return f"{subject}: from {sides}, but {doubt}."
    return f"{subject}: {_movement(found)}, from {sides}."


def _movement(found: Change) -> str:
    """As "down 58%", or "up 3.2x" from twice as much."""
    rose = (found.after or 0) > (found.before or 0)
    if found.percent is None:
        return "up" if rose else "down"
    size = abs(found.percent)
    amount = f"{size / 100 + 1:.1f}x" if size >= 100 and rose else f"{size:.1f}%" if size >= 0.05 else "under 0.1%"
    bound = "" if not found.mark else MARK_WORDS["lower"]  # Any other mark makes a change unsure.
    return f"{'up' if rose else 'down'} {bound}{amount}"


def _other_totals(old: Results, new: Results, compared: Metric) -> str:
    parts, same = [], []
    for metric in (METRICS[id] for id in _OTHER_TOTALS if id != compared.id):
        found = change(old.analysis.whole, new.analysis.whole, metric)
        if found.verdict == "same":
            same.append(_OTHER_TOTALS[metric.id])
        elif found.verdict in ("better", "worse"):
            value = MARK_WORDS[metric.mark(new.analysis.whole)] + human(found.after, metric.unit)
            parts.append(f"{metric.header} {_movement(found)}, to {value}")
    parts += [f"Unchanged: {', '.join(same)}"] if same else []
    return " ".join(f"{part}." for part in parts)
