"""The whole report as one page that works offline. Its template, style and scripts are in `page/`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from importlib.resources import files
from string import Template

from graphprof import findings
from graphprof.core.metrics import METRICS
from graphprof.core.totals import Results
from graphprof.render.html import headline, html_table, text
from graphprof.render.page_data import page_data
from graphprof.views import footer
from graphprof.views.arrows import marked_route
from graphprof.views.captions import MADE_UP
from graphprof.views.request import Request
from graphprof.views.stages import Outline
from graphprof.views.style import Style
from graphprof.views.tables import make_grid
from graphprof.views.units import SIGNS, human

_SCRIPTS = ["common", "shares", "chart", "timeline", "graph", "flame", "folds", "table", "controls"]
_HEADLINES = [
    ("p50_s", "Median latency", "s"),
    ("throughput", "Runs per second", "number"),
    ("params", "Parameters", "amount"),
    ("macs", "MACs per run", "amount"),
    ("flops", "FLOPs per run", "amount"),
    ("peak_bytes", "Peak, without weights", "B"),
    ("footprint_bytes", "Footprint, with weights", "B"),
]
_LATENCIES, _WHY_ROWS = 4, 8
_CRITICAL = "Calls overlap here, so time is <b>critical</b> time: only what the run waited for."


def webpage(results: Results) -> str:
    recording, analysis = results.recording, results.analysis
    machine = " \xb7 ".join(f"{key} {value}" for key, value in recording.configuration)
    outline = Outline(analysis)
    folder = files("graphprof.render") / "page"
    return Template((folder / "report.html").read_text("utf-8")).substitute(
        title=text(", ".join(recording.nodes[root].name for root in recording.roots)),
        answer=headline(findings.headline([outline.finding()], findings.find(analysis))),
        gaps="".join(f"<li>{text(line)}</li>" for line in footer.gaps(analysis)),
        cards="".join(f"<div><b>{text(figure)}</b>{text(label)}</div>" for figure, label in _cards(results)),
        made_up=MADE_UP if recording.made_up_input else "",
        why="".join(_why(results)),
        critical=_CRITICAL if analysis.overlaps else "",
        route=marked_route(analysis),
        notes="".join(f"<li>{text(line)}</li>" for line in [*footer.figures(results), machine] if line),
        style=(folder / "report.css").read_text("utf-8"),
        script="\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
        # No name can close the script element that holds it.
        data=json.dumps(page_data(analysis, outline.selection), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _why(results: Results) -> Iterator[str]:
    """The costliest ops and functions of the explained runs."""
    analysis = results.analysis
    views = {
        "Ops": any(found.ops for found in analysis.explanations) and Request("ops", fold=True),
        "Python and waiting": analysis.timed and any(f.samples for f in analysis.explanations) and Request("python"),
    }
    for title, request in views.items():
        if request:
            grid = make_grid(results, request._replace(max_rows=_WHY_ROWS), Style())
            table = html_table(grid._replace(footer=()))
            yield f'<section><header><h2>{title}</h2></header><div class="panel">{table}</div></section>'


def _cards(results: Results) -> list[tuple[str, str]]:
    analysis, roots = results.analysis, footer.timed_roots(results.analysis)
    figures = [(analysis.whole, *headline) for headline in _HEADLINES]
    if len(roots) > 1:  # No one latency stands for them all.
        names = [analysis.recording.nodes[root.nodes[0]].name for root in roots[:_LATENCIES]]
        figures[:2] = [(root, "p50_s", f"Median of {name}", "s") for root, name in zip(roots, names, strict=False)]
    return [
        (SIGNS[METRICS[id].mark(share)] + human(value, unit), label)
        for share, id, label, unit in figures
        if (value := METRICS[id].read(share)) is not None
    ]
