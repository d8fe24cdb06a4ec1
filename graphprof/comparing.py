"""Several reports side by side."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from graphprof.core.errors import check_choice
from graphprof.report import Report, checked, chosen_style
from graphprof.table import Table
from graphprof.views import comparison, differences
from graphprof.views.budget import MAX_ROWS, check_max_rows
from graphprof.views.columns import Choice
from graphprof.views.style import Style


def compare(
    reports: Mapping[Any, Report],
    *,
    by: str = "variant",
    baseline: object = None,
    columns: Choice = None,
    extra: comparison.Extra | None = None,
    lower_is_better: Iterable[str] = (),
    metric: str | None = None,
    max_rows: int | None = MAX_ROWS,
    units: str | None = None,
    style: Style | None = None,
) -> Table:
    """Set named reports side by side: a row for each variant, or with `by="node"` a row for each node of two.

    baseline: the variant that ratios and changes refer to; by default the first.
    extra: your own columns, as {"Accuracy": {"fp32": 0.91, "int8": 0.90}}. Higher is best,
        except in those named in `lower_is_better`.
    metric, max_rows: for `by="node"`, what is compared (by default the median, else MACs) and the row budget.
    """
    check_choice("by", by, ("variant", "node"))
    if not isinstance(reports, Mapping) or not reports:
        raise TypeError("compare takes a dict of names and reports, such as {'before': a, 'after': b}")
    named = zip(map(str, reports), checked(reports.values()), strict=True)
    variants = {name: report._results for name, report in named}
    first = next(iter(variants)) if baseline is None else str(baseline)
    check_choice("baseline", first, variants)
    look = chosen_style(style, units)
    if by == "variant":
        if metric is not None or max_rows != MAX_ROWS:
            raise ValueError("metric and max_rows apply to by='node': choose a variant table's figures with columns")
        return Table(comparison.variants_grid(variants, first, columns, extra or {}, lower_is_better, look))
    if len(variants) != 2 or extra or lower_is_better:
        raise ValueError("by='node' takes exactly two reports, and neither extra nor lower_is_better")
    check_max_rows(max_rows)
    return Table(differences.nodes_grid({first: variants[first], **variants}, metric, columns, max_rows, look))
