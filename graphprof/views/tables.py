"""From a recording and a request to a grid."""

from __future__ import annotations

from collections.abc import Mapping

from graphprof.core.analysis import Analysis
from graphprof.core.errors import check_choice
from graphprof.core.metrics import METRICS
from graphprof.core.totals import Results
from graphprof.views import budget, captions, footer, nodes
from graphprof.views.breakdown import BREAKDOWNS, breakdown
from graphprof.views.columns import Cells, Order, cells_of, choose, matcher, row_of
from graphprof.views.grid import METRIC_HEADINGS, Grid, Heading, Row
from graphprof.views.listings import LISTINGS, Item, Listing, add_up
from graphprof.views.request import VIEWS, Request
from graphprof.views.style import Style


def available_columns(analysis: Analysis, view: str) -> Mapping[str, Heading]:
    check_choice("view", view, VIEWS)
    if view in BREAKDOWNS:
        return breakdown(analysis, view).headings
    return LISTINGS[view](analysis, None, None).headings if view in LISTINGS else METRIC_HEADINGS


def make_grid(results: Results, request: Request, style: Style) -> Grid:
    request.check()
    if request.view in BREAKDOWNS:  # A pattern chooses nodes before they are added up, and a function rows after.
        pattern, test = (request.where, None) if isinstance(request.where, str) else (None, request.where)
        listing = breakdown(results.analysis, request.view, request.fold, pattern)
        grid = _list_grid(listing, request._replace(where=test), style)
    elif request.view in LISTINGS:
        grid = _list_grid(LISTINGS[request.view](results.analysis, request.fold, request.max_rows), request, style)
    else:
        grid = _node_grid(results.analysis, request, style)
    notes = [*filter(None, grid.footer), *footer.figures(results)]
    return captions.annotated(grid._replace(footer=notes, caption=captions.caption(results)), {"": results})


def _node_grid(analysis: Analysis, request: Request, style: Style) -> Grid:
    flat = request.view == "flat"
    chosen = choose(request.columns, METRIC_HEADINGS, nodes.default_columns(analysis, flat), style)
    if flat and request.sort is None:
        request = request._replace(sort="net_s" if analysis.timed else "net_flops")
    selection = nodes.select(analysis, request)
    typed = all(heading.id != "type" for heading, _ in chosen)
    bar = METRICS["total_pct" if analysis.timed else "flops_pct"]
    stages = nodes.stages_among_layers(selection.lines)
    rows = [
        row_of(chosen, cells_of(line.entry.name, line.share))._replace(
            label=nodes.label_of(line, full=flat, typed=typed),
            depth=line.depth,
            bar=(bar.number(line.share) or 0) / 100,
            muted=line.entry.kind != "node",
            stage=line.entry in stages,
        )
        for line in selection.lines
    ]
    totals = [row_of(chosen, cells_of("Total", analysis.whole))] if analysis.root_paths else []
    tops = [line for line in selection.lines if not line.depth]
    rooted = not flat and len(tops) == 1 and tops[0].share.in_runs
    headings = [heading for heading, _ in chosen]
    needed = list(filter(None, [nodes.folding_note(selection.lines, headings)]))
    return Grid(headings, rows, style, totals, [*needed, selection.note], rooted=rooted, conditions=needed)


def _list_grid(listing: Listing, request: Request, style: Style) -> Grid:
    chosen = choose(request.columns, listing.headings, listing.default, style)

    def cells(item: Item) -> Cells:
        return Cells(item.name, item.values.get, listing.headings, item.marks.get)

    def row(item: Item, muted: bool = False) -> Row:
        return row_of(chosen, cells(item))._replace(muted=muted)

    items, everything = listing.items, [*listing.items, *listing.rest]
    if request.where is not None:
        matches = matcher(request.where)
        items = [item for item in items if matches(cells(item))]
    items = Order(request.sort or listing.sort, listing.headings).sorted(items, cells)
    if request.max_rows is not None and len(items) + (len(items) < len(everything)) > request.max_rows:
        items = budget.trim_list(items, request.max_rows - 1, None if request.sort else lambda item: item.weight)

    rows, notes = [row(item) for item in items], [listing.note]
    shown = set(map(id, items))
    if rest := [item for item in everything if id(item) not in shown]:
        rows.append(row(add_up(budget.rest_label(len(rest)), rest, listing), muted=True))
        if not listing.rest:
            notes.append(f"Of {len(everything):,} rows, {len(rest):,} are summed in the last.")
    totals, needed = [row(item) for item in listing.totals], list(filter(None, [listing.note]))
    return Grid([heading for heading, _ in chosen], rows, style, totals, notes, conditions=needed)
