"""Several recordings side by side, as variants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

from graphprof.core.errors import check_choice
from graphprof.core.marks import Mark, mark_of_ratio
from graphprof.core.metrics import METRICS
from graphprof.core.totals import Results
from graphprof.views import captions
from graphprof.views.columns import Cells, Choice, choose, row_of
from graphprof.views.grid import METRIC_HEADINGS, Cell, Grid, Heading, Row
from graphprof.views.style import Style

Extra = Mapping[str, Mapping[Cell, Cell]]  # The user's own columns: by header, then by variant.
_VARIANT_HEADINGS = {**METRIC_HEADINGS, "speedup": Heading("speedup", "Speed-up", "x", better="higher")}
_USUAL_COLUMNS = ("params", "param_bytes", "macs", "p50_s", "iqr_s", "speedup", "throughput", "peak_bytes")


def conditions(variants: Mapping[str, Results]) -> list[str]:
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
    sentences = against + conditions(variants)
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
