"""From a recording and a request to a grid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from graphprof.core.analysis import Analysis, Share
from graphprof.core.errors import check_choice, check_count
from graphprof.core.metrics import METRICS
from graphprof.core.totals import Totals
from graphprof.views import footer, nodes
from graphprof.views.columns import METRIC_HEADINGS, Cells, Choice, Where, choose, matcher, sorter, values_of
from graphprof.views.entries import NODE
from graphprof.views.grid import Grid, Heading, Row
from graphprof.views.listings import LISTINGS, Listing, Record, add_up
from graphprof.views.nodes import MAX_ROWS
from graphprof.views.style import Style

VIEWS = ("tree", "flat", *LISTINGS)


class Request(NamedTuple):
    view: str = "tree"
    columns: Choice = None
    depth: int | None = None
    where: Where | None = None
    sort: str | None = None
    fold: bool | None = None
    max_rows: int | None = MAX_ROWS

    def check(self) -> None:
        check_choice("view", self.view, VIEWS)
        if self.max_rows is not None:
            check_count("max_rows", self.max_rows, 1)
        if self.fold is not None and not isinstance(self.fold, bool):
            raise ValueError(f"fold must be True, False or None, not {self.fold!r}")
        if self.depth is not None:
            check_count("depth", self.depth, 0)
            if self.view in LISTINGS:
                raise ValueError(f"depth applies to the tree and flat views, not to {self.view}: use where")
        if self.fold is not None and self.view in ("params", "values"):
            raise ValueError(f"fold applies to the tree, flat, ops and calls views, not to {self.view}")

    def select(self, analysis: Analysis, *, extras: bool = True) -> nodes.Selection:
        self.check()
        options: dict[str, Any] = {key: getattr(self, key) for key in self._fields[2:]}
        return nodes.select(analysis, flat=self.view == "flat", extras=extras, **options)


def available_columns(analysis: Analysis, view: str) -> Mapping[str, Heading]:
    check_choice("view", view, VIEWS)
    return LISTINGS[view](analysis, None, None).headings if view in LISTINGS else METRIC_HEADINGS


def make_grid(analysis: Analysis, totals: Totals, request: Request, style: Style) -> Grid:
    request.check()
    if request.view in LISTINGS:
        grid = _list_grid(LISTINGS[request.view](analysis, request.fold, request.max_rows), request, style)
    else:
        grid = _node_grid(analysis, request, style)
    recording = analysis.recording
    subject = f"Cost of {', '.join(recording.nodes[root].name for root in recording.roots)}."
    runs = [f"Times are from {totals.runs:,} run{'s' * (totals.runs != 1)}."] if analysis.timed else []
    return grid._replace(
        footer=[*filter(None, grid.footer), *footer.overview(analysis, totals)],
        caption=" ".join([subject, *footer.conditions(analysis, totals), *runs]),
    )


def bar_share(share: Share) -> float | None:
    """A row's part of the time if that was measured, else of the compute."""
    analysis = share.analysis
    if analysis.timed:
        return share.total_ns / analysis.root_ns if analysis.root_ns and share.timed else None
    return share.flops / analysis.whole.flops if analysis.whole.flops else None


def _node_grid(analysis: Analysis, request: Request, style: Style) -> Grid:
    flat = request.view == "flat"
    chosen = choose(request.columns, METRIC_HEADINGS, nodes.default_columns(analysis, flat), style)
    if flat and request.sort is None:
        request = request._replace(sort="net_s" if analysis.timed else "net_flops")
    lines, _, note = request.select(analysis)
    typed = all(heading.id != "type" for heading, _ in chosen)
    rows = [
        Row(
            line.entry.name,
            nodes.label_of(line, full=flat, typed=typed),
            values_of(chosen, nodes.cells_of(line.entry.name, line.share)),
            line.depth,
            bar_share(line.share),
            line.entry.kind != NODE,
        )
        for line in lines
    ]
    whole = Row("Total", "Total", values_of(chosen, nodes.cells_of("Total", analysis.whole)))
    rooted = not flat and sum(not row.depth for row in rows) == 1
    return Grid([heading for heading, _ in chosen], rows, style, [whole] if rows else [], [note], rooted=rooted)


def _list_grid(listing: Listing, request: Request, style: Style) -> Grid:
    chosen = choose(request.columns, listing.headings, listing.default, style)

    def cells(record: Record) -> Cells:
        return Cells(record["name"], record.get, listing.headings)

    def row(record: Record, muted: bool = False) -> Row:
        return Row(record["name"], record["name"], values_of(chosen, cells(record)), muted=muted)

    everything = records = listing.records
    if request.where is not None:
        matches = matcher(request.where)
        records = [record for record in records if matches(cells(record))]
    records = sorter(request.sort or listing.sort, listing.headings)(records, cells)
    limit = request.max_rows
    if limit is not None and len(records) + (len(records) < len(everything)) > limit:
        # Keep the first of a sorted list, and the weightiest of one in its natural order.
        ranked = records if request.sort else sorted(records, key=lambda r: -(r.get(listing.sums[0]) or 0))
        kept = set(map(id, ranked[: limit - 1]))
        records = [record for record in records if id(record) in kept]
    rows, notes = [row(record) for record in records], [listing.note]
    shown = set(map(id, records))
    if rest := [record for record in everything if id(record) not in shown]:
        rows.append(row(add_up(f"... {len(rest):,} more", rest, listing.sums), muted=True))
        notes.append(f"Of {len(everything):,} rows, {len(rest):,} are summed in the last.")

    sums = [add_up("Sum" if request.view == "calls" else "Total", everything, listing.sums)]
    for device in sorted({record["device"] for record in everything}) if request.view == "calls" else ():
        on_device = [record for record in everything if record["device"] == device]
        sums.append({**add_up("Total", on_device, listing.sums), "device": device})
    totals = [] if request.view == "values" else [row(record) for record in sums]
    return Grid([heading for heading, _ in chosen], rows, style, totals, notes)


_MODELKIT = [
    Heading("net_per_call_s", "Net duration per call (s)", "s"),
    Heading("net_pct", "Net percentage %", "%"),
    Heading("calls", "Num call", "count"),
    Heading("per_call_s", "Duration per call (s)", "s"),
    Heading("total_s", "Total duration (s)", "s"),
    Heading("total_pct", "Total percentage %", "%"),
]
_PER_CALL = {"net_per_call_s": "net_s", "per_call_s": "total_s"}
_METERED = [*(METRIC_HEADINGS[id] for id in ("params", "macs", "flops")), Heading("peak_bytes", "Peak memory (B)", "B")]


def modelkit_grid(analysis: Analysis, totals: Totals, request: Request) -> Grid:
    """The flat view under the headers of modelkit's profiler."""
    headings = _MODELKIT + (_METERED if analysis.metered else [])
    request = request._replace(view="flat", sort="total_s" if analysis.timed else "flops")
    lines, _, note = request.select(analysis, extras=False)
    metrics = [METRICS[_PER_CALL.get(heading.id, heading.id)] for heading in headings]
    divided = [at for at, heading in enumerate(headings) if heading.id in _PER_CALL]
    rows = []
    for line in lines:
        values = [metric.read(line.share) for metric in metrics]
        calls = line.share.calls if line.entry.kind == NODE else 0
        for at in divided:
            values[at] = values[at] / calls if calls else None
        rows.append(Row(line.entry.name, nodes.label_of(line, full=True, typed=False), values))
    notes = [note] if note else []
    if analysis.metered:
        notes += [f"Compute and memory are per run; {footer.convention(analysis)}.", *footer.unknown_ops(totals)]
    return Grid(headings, rows, Style(units="raw"), footer=notes, caption=" ".join(footer.conditions(analysis, totals)))
