"""Several recordings side by side, as variants."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from graphprof.core.errors import check_choice
from graphprof.core.marks import mark_of_ratio
from graphprof.core.metrics import METRICS, Better
from graphprof.core.words import some
from graphprof.views import captions
from graphprof.views.columns import Cells, Choice, Chosen, choose, listed, row_of
from graphprof.views.grid import GROUP, METRIC_HEADINGS, Cell, Grid, Heading, Row
from graphprof.views.style import Style
from graphprof.views.trusted import as_text
from graphprof.views.variants import Variant, by_title, find, is_number, sd_id

Extra = Mapping[str, Mapping[Cell, Cell]]  # The user's own columns: by header, then by variant.
_HEADINGS = {
    **METRIC_HEADINGS,
    **{
        id: METRIC_HEADINGS[id]._replace(header=f"{metric.header} per run")
        for id, metric in METRICS.items()
        if metric.over_runs and metric.unit == "s"
    },
    "p50_s": METRIC_HEADINGS["p50_s"]._replace(header="Latency"),
    "speedup": Heading("speedup", "Speed-up", "x", better="higher"),
}
_USUAL_COLUMNS = ("params", "param_bytes", "macs", "p50_s", "iqr_s", "speedup", "throughput", "peak_bytes")
_INPUTS_IN_A_FOOTER = 3


class Ranking(NamedTuple):
    lower_is_better: Collection[str] = ()
    unranked: Collection[str] = ()
    best: str | None = "overall"


def variants_grid(
    variants: Sequence[Variant], base: Variant, columns: Choice, extra: Extra, ranking: Ranking, style: Style
) -> Grid:
    own = _add_extra(variants, extra, ranking.lower_is_better)
    compared = [METRIC_HEADINGS[id] for id, metric in METRICS.items() if metric.comparable]
    compared += [heading for heading in own if not heading.is_text]
    ratios = _add_ratios(variants, base, compared)
    headings = {**_HEADINGS, **{heading.id: heading for heading in (*own, *ratios)}}
    for id in (heading.id for heading in compared):
        headings.setdefault(sd_id(id), Heading(sd_id(id), "SD", headings[id].unit, spread_of=id))
    if _batches_differ(variants):  # The smallest batch would win all that is counted for one run.
        fair = ("items_per_s", "items_per_s_ratio", "flops_per_s", *extra)
        for id, heading in headings.items():
            headings[id] = heading if id in fair else heading._replace(better=None)

    chosen = _choose(variants, columns, headings, [heading.id for heading in own], style)
    for id in ranking.unranked:
        check_choice("column in unranked:", id, headings)
    chosen = [(h._replace(better=None) if h.id in ranking.unranked else h, function) for h, function in chosen]
    rows = [
        row_of(chosen, Cells(str(v.name), {**v.figures, GROUP.id: v.group}.get, headings, v.marks.get))
        for v in variants
    ]
    rows = [
        row._replace(label=v.name, quoted=bool(v.quoted), quartiles=v.quartiles())
        for row, v in zip(rows, variants, strict=True)
    ]
    shown = [heading for heading, _ in chosen]
    if ranking.best:
        rows = _ranked(shown, rows, [v.group if ranking.best == "group" else None for v in variants])
    grid = _described(Grid(shown, rows, style, name_header="Variant"), variants, base)
    return grid._replace(conditions=[*["Each group is ranked apart."] * (ranking.best == "group"), *grid.conditions])


def _add_extra(variants: Sequence[Variant], extra: Extra, lower_is_better: Collection[str]) -> list[Heading]:
    headings = []
    for header, by_variant in extra.items():
        is_taken = header in (*_HEADINGS, "name", GROUP.id)
        if not isinstance(header, str) or is_taken or not isinstance(by_variant, Mapping):
            raise ValueError(f"extra[{header!r}] must have a header of its own, and map variant names to values")
        id = str(header)
        for name, value in by_variant.items():
            find(variants, name, f"variant in extra[{header!r}]:").put(id, value)
        is_text = any(isinstance(variant.figures.get(id), str | bool) for variant in variants)
        better: Better = None if is_text else "lower" if header in lower_is_better or "\u2193" in id else "higher"
        headings.append(Heading(id, as_text(header), "text" if is_text else "number", better=better))
    for header in lower_is_better:
        check_choice("column in lower_is_better:", header, extra)
    for variant in variants:
        for id in variant.quoted:
            kind = f"figure of {variant.name} (a column of your own must be in extra, if only as {{{id!r}: {{}}}}):"
            check_choice(kind, id, [*METRICS, *extra])
    return headings


def _from_clock(id: str) -> bool:
    return id in METRICS and METRICS[id].from_clock


def _add_ratios(variants: Sequence[Variant], base: Variant, compared: list[Heading]) -> list[Heading]:
    """A quoted time is from another machine, so it has no ratio. The baseline's ratios are 1, whatever it missed."""
    for variant in variants:
        row, marks = variant.figures, variant.marks
        for id in (heading.id for heading in compared):
            is_known = row.get(id) is not None and base.figures.get(id)
            is_fair = variant is base or not (_from_clock(id) and (variant.quoted or base.quoted))
            row.setdefault(f"{id}_ratio", row[id] / base.figures[id] if is_known and is_fair else None)
            if variant is not base:
                marks[f"{id}_ratio"] = mark_of_ratio(marks.get(id, ""), base.marks.get(id, ""))
        row["speedup"] = 1 / row["p50_s_ratio"] if row["p50_s_ratio"] else None
        marks["speedup"] = mark_of_ratio("", marks.get("p50_s_ratio", ""))
    return [Heading(f"{h.id}_ratio", f"{h.header} ratio", "x", better=h.better) for h in compared]


def _batches_differ(variants: Sequence[Variant]) -> bool:
    rates = [(v.figures.get("items_per_s"), v.figures.get("throughput")) for v in variants if v.runs]
    return len({round(items / runs, 3) for items, runs in rates if items and runs}) > 1


def _default_columns(variants: Sequence[Variant]) -> list[str]:
    usual = dict.fromkeys(_USUAL_COLUMNS)
    if _batches_differ(variants):
        swaps = {"speedup": "items_per_s", "throughput": "items_per_s_ratio"}
        usual = dict.fromkeys(swaps.get(id, id) for id in usual)
    if any(len(variant.runs) > 1 for variant in variants):  # The spread across runs takes its place.
        del usual["iqr_s"]
    default = [id for id in usual if any(variant.figures.get(id) is not None for variant in variants)]
    if "p50_s" not in default and "macs" in default:
        default.insert(default.index("macs") + 1, "macs_ratio")
    return default


def _choose(
    variants: Sequence[Variant], columns: Choice, headings: Mapping[str, Heading], own: list[str], style: Style
) -> Chosen:
    """The user's own columns and the spreads are shown unless they are taken out with "-name"."""
    columns = style.columns if columns is None else columns
    items = [] if columns is None else listed(columns) or ["name"]
    quoted = [id for variant in variants for id in variant.quoted if id in METRICS]
    items += [f"+{id}" for id in own if f"-{id}" not in items]
    chosen = choose(items or None, headings, [*_default_columns(variants), *quoted, *own], style)

    sizes = [(v.figures.get("param_bytes"), v.figures.get("params")) for v in variants]
    precisions_differ = len({round(size / count, 1) for size, count in sizes if size and count}) > 1
    needed = {"p50_s", *quoted, *["params"] * (not _batches_differ(variants)), *["param_bytes"] * precisions_differ}
    ids = {heading.id for heading, _ in chosen}
    result: Chosen = [(GROUP, None)] if any(variant.group for variant in variants) else []
    for heading, function in chosen:
        result.append((heading._replace(optional=False) if heading.id in needed else heading, function))
        sd = sd_id(heading.id)
        if sd in headings and sd not in ids and f"-{sd}" not in items and any(v.figures.get(sd) for v in variants):
            result.append((headings[sd]._replace(decimals=heading.decimals, scale=heading.scale), None))
    return result


def _ranked(headings: Sequence[Heading], rows: Sequence[Row], groups: Sequence[str | None]) -> list[Row]:
    best: list[set[int]] = [set() for _ in rows]
    members: dict[str | None, list[int]] = {}
    for at, group in enumerate(groups):
        members.setdefault(group, []).append(at)
    for column, heading in enumerate(headings):
        for positions in members.values():
            rivals = [at for at in positions if not (rows[at].quoted and _from_clock(heading.id))]
            if (winner := _best(heading, column, [rows[at] for at in rivals])) is not None:
                for at in rivals:
                    best[at].update([column] * (rows[at].values[column] == winner))
    return [row._replace(best=frozenset(columns)) for row, columns in zip(rows, best, strict=True)]


def _best(heading: Heading, column: int, rows: Iterable[Row]) -> Cell:
    """The winning value, if the column is ranked, its values differ, and nothing that was missed could change it."""
    cells = [(row.values[column], row.marks.get(column, "")) for row in rows]
    known = [(value, mark) for value, mark in cells if is_number(value) and value == value]
    values = {value for value, _ in known}
    if heading.better is None or len(values) < 2:
        return None
    is_higher = heading.better == "higher"
    best, even_better, even_worse = (max(values), "lower", "upper") if is_higher else (min(values), "upper", "lower")
    is_sure = all(mark in ("", even_better if value == best else even_worse) for value, mark in known)
    return best if is_sure else None


def _described(grid: Grid, variants: Sequence[Variant], base: Variant) -> Grid:
    titled = by_title(variants)
    reports = {title: variant.runs for title, variant in titled.items() if variant.runs}
    against = f"Ratios are against {next(title for title, variant in titled.items() if variant is base)}."
    counts = sorted({len(runs) for runs in reports.values()}) if any(runs[1:] for runs in reports.values()) else []
    across = f"{' or '.join(map(str, counts))} independent runs"
    notes = {
        h.id: against if h.unit == "x" else f"Latency is the mean \xb1 sd of the medians of {across}."
        for h in grid.headings
        if h.unit == "x" or (h.id == sd_id("p50_s") and counts)
    }
    averaged = [f"Figures are means of {across}."] if counts and sd_id("p50_s") not in notes else []
    noisy = [title for title, runs in reports.items() if any(run.totals.noisy for run in runs)]
    quoted = [title for title, variant in titled.items() if variant.quoted]
    footer = [
        *([against] if against in notes.values() else []),
        *([f"Figures are means of {across}; SD is across them."] if counts else []),
        *captions.compared(reports, _INPUTS_IN_A_FOOTER),
        *([f"Noisy timings: {'all' if len(noisy) == len(reports) > 1 else some(noisy)}."] if noisy else []),
        *([f"Quoted, not measured: {', '.join(quoted)}."] if quoted else []),
        *captions.made_up(reports),
        *([captions.PEAK] if captions.shows_peak(grid.headings) else []),
    ]
    caption = f"Cost of {some(titled) if len(titled) <= 3 else f'{len(titled):,} variants'}."
    headings = [heading._replace(note=notes.get(heading.id, "")) for heading in grid.headings]
    grid = captions.annotated(grid._replace(headings=headings, footer=footer, caption=caption), reports)
    made_up = [any(run.recording.made_up_input for run in variant.runs) for variant in variants]
    rows = [row._replace(made_up=made) for row, made in zip(grid.rows, made_up, strict=True)]
    return grid._replace(rows=rows, conditions=[*averaged, *grid.conditions])
