"""Several reports side by side."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from graphprof.core.errors import check_choice
from graphprof.report import Report, checked, chosen_style
from graphprof.table import Table
from graphprof.views import comparison, differences
from graphprof.views.budget import MAX_ROWS, check_max_rows
from graphprof.views.columns import Choice, listed
from graphprof.views.style import Style
from graphprof.views.trusted import as_text
from graphprof.views.variants import Variant, by_title, find


def compare(
    reports: Mapping[Any, Any],
    *,
    by: str = "variant",
    baseline: object = None,
    columns: Choice = None,
    extra: comparison.Extra | None = None,
    lower_is_better: Iterable[str] = (),
    unranked: Iterable[str] = (),
    best: str | None = "overall",
    decimals: Mapping[str, int] | None = None,
    metric: str | None = None,
    max_rows: int | None = MAX_ROWS,
    units: str | None = None,
    style: Style | None = None,
) -> Table:
    """Set named reports side by side: a row for each variant, or with `by="node"` a row for each node of two.

    reports: by name, each a report, a list of independent runs, or a dict of quoted figures such as
        {"params": 86e6}. A dict of those is a group of rows.
    baseline: the variant that ratios and changes refer to; by default the first that was measured.
    extra: your own columns, as {"Accuracy": {"fp32": 0.91, "int8": 0.90}}. A value may be a tuple of a mean and its
        sd, or a list with one number for each run. Higher is best, except in those named in `lower_is_better`.
    unranked: columns that have no best.
    best: whether the best is found "overall", in each "group", or not at all (None).
    decimals: fixed decimals, by column.
    metric, max_rows: for `by="node"`, what is compared (by default the median, else MACs) and the row budget.
    """
    check_choice("by", by, ("variant", "node"))
    if not isinstance(reports, Mapping) or not reports:
        raise TypeError("compare takes a dict of names and reports, such as {'before': a, 'after': b}")
    if not isinstance(extra, Mapping | None):
        raise TypeError("extra takes a dict of headers, each with a dict of variant names and values")
    if best not in ("overall", "group", None):
        raise ValueError(f"best must be 'overall', 'group' or None, not {best!r}")
    variants = list(_variants(reports))
    measured = next((variant for variant in variants if variant.runs), variants[0])
    base = measured if baseline is None else find(variants, baseline, "baseline")
    ranking = comparison.Ranking(tuple(listed(lower_is_better)), tuple(listed(unranked)), best)
    look = chosen_style(style, units)
    if decimals is not None:
        look = replace(look, decimals={**look.decimals, **decimals} if isinstance(decimals, Mapping) else decimals)
    if by == "variant":
        if metric is not None or max_rows != MAX_ROWS:
            raise ValueError("metric and max_rows apply to by='node': choose a variant table's figures with columns")
        if best == "group" and not any(variant.group for variant in variants):
            raise ValueError("best='group' needs groups, such as {'CNNs': {'a': report, 'b': report}}")
        runs = {title: variant.runs for title, variant in by_title(variants).items() if not variant.quoted}
        return Table(comparison.variants_grid(variants, base, columns, extra or {}, ranking, look), runs)
    are_two = [(len(variant.runs), variant.group) for variant in variants] == [(1, None)] * 2
    if not are_two or extra or ranking != comparison.Ranking():
        raise ValueError("by='node' takes exactly two reports, and none of extra, lower_is_better, unranked and best")
    check_max_rows(max_rows)
    sides = {variant.name: variant.runs[0] for variant in (base, *variants)}
    return Table(differences.nodes_grid(sides, metric, columns, max_rows, look))


def _is_measured(value: object) -> bool:
    return isinstance(value, Report) or (isinstance(value, list | tuple) and any(isinstance(v, Report) for v in value))


def _variants(reports: Mapping[Any, Any], group: str | None = None) -> Iterator[Variant]:
    for key, value in reports.items():
        name = as_text(key)
        if not isinstance(value, Mapping):
            runs = checked(value if isinstance(value, list | tuple) else [value])
            if not runs:
                raise ValueError(f"the list of runs of {name} is empty")
            yield Variant(name, group, [run._results for run in runs])
        elif not any(isinstance(member, Mapping) or _is_measured(member) for member in value.values()):
            yield Variant(name, group, quoted=value)
        elif group is None:
            yield from _variants(value, name)
        else:
            raise ValueError(f"{name} is a group inside the group {group}, and groups do not nest")
