"""The whole report as one page that works offline. Its template, style and script are in `page/`."""

from __future__ import annotations

import json
from importlib.resources import files
from string import Template

from graphprof.core.totals import Results
from graphprof.render.cells import format_rows
from graphprof.render.html import text
from graphprof.views import footer, nodes
from graphprof.views.picture import make_picture
from graphprof.views.request import Request
from graphprof.views.style import Style
from graphprof.views.tables import make_grid
from graphprof.views.units import SIGNS, human

_HEADLINES = [
    ("p50_s", "Median latency", "s"),
    ("throughput", "Runs per second", "number"),
    ("params", "Parameters", "amount"),
    ("macs", "MACs per run", "amount"),
    ("flops", "FLOPs per run", "amount"),
    ("peak_bytes", "Peak memory, without weights", "B"),
    ("footprint_bytes", "Footprint, with weights", "B"),
]


def webpage(results: Results) -> str:
    recording, analysis, totals = results.recording, results.analysis, results.totals
    columns = nodes.default_columns(analysis, flat=False)
    measures = [
        id for id, amounts in {"total_s": analysis.total_ns, "flops": analysis.flops_below}.items() if any(amounts)
    ]
    grid = make_grid(results, Request(columns=[*columns, *measures], fold=False, max_rows=None), Style())
    position = {heading.id: index for index, heading in enumerate(grid.headings)}
    picture = make_picture(analysis, Request(max_rows=24)) if grid.rows else None
    data = {
        "columns": [[heading.header, heading.is_text] for heading in grid.headings],
        "measures": [["Time" if id == "total_s" else "FLOPs", position[id]] for id in measures],
        "rows": [
            [row.name, row.label, row.depth, row.muted, row.values, cells]
            for row, cells in zip(grid.rows, format_rows(grid, grid.rows, signs=SIGNS), strict=True)
        ],
        "runs": len({analysis.node_of[path] for path in analysis.root_paths}),  # How many of the top rows are runs.
        "boxes": picture.boxes if picture else [],
        "arrows": picture.arrows if picture else [],
    }
    # The footer gives the latency of each of several roots, which no one figure stands for.
    hidden = ("p50_s", "throughput") if len(footer.timed_roots(analysis)) > 1 else ()
    cards = [
        f"<div><b>{SIGNS[totals.bounds.get(id, '')]}{human(totals[id], unit)}</b>{label}</div>"
        for id, label, unit in _HEADLINES
        if totals[id] is not None and id not in hidden
    ]
    folder = files("graphprof.render") / "page"
    template, style, script = ((folder / f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    return Template(template).substitute(
        title=text(", ".join(recording.nodes[root].name for root in recording.roots)),
        machine=text(" \xb7 ".join(f"{key} {value}" for key, value in recording.configuration)),
        cards="".join(cards),
        notes="".join(f"<li>{text(line)}</li>" for line in footer.figures(results)),
        gaps="".join(f"<li>{text(line)}</li>" for line in footer.gaps(analysis)),
        legend=text(picture.legend if picture else ""),
        style=style,
        script=script,
        # No name can close the script element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
