"""What a table must say of its reports when it stands alone, as in a paper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphprof.core.totals import Results
from graphprof.core.words import counted, some
from graphprof.views import footer
from graphprof.views.grid import Grid, Heading
from graphprof.views.units import SIGNS

MADE_UP = "The input is made up."
PEAK = "Peak memory leaves weights out."
_MEANINGS = {"lower": "a lower bound", "upper": "an upper bound", "estimate": "an estimate"}

Reports = Mapping[str, Results]  # By the name of their variant. A lone report's is "".


def conditions(results: Results) -> list[str]:
    """The method, the input, the hardware and the FLOP convention."""
    analysis, totals = results.analysis, results.totals
    settings = dict(analysis.recording.configuration)
    sentences = [f"Method: {methods}."] if (methods := footer.called_methods(analysis)) else []
    if totals.input_shape:
        sentences.append(f"Input: {totals.input_shape}.")
    if hardware := settings.get("gpu") or settings.get("cpu"):
        threads = settings.get("threads") if "gpu" not in settings else None
        parts = [hardware, *([f"{threads} thread{'s' * (threads != '1')}"] if threads else [])]
        parts += [f"PyTorch {settings['torch']}"] if "torch" in settings else []
        sentences.append(f"Measured on {', '.join(parts)}.")
    if analysis.metered:
        sentences.append(f"{footer.convention(analysis)}.")
    if len(roots := footer.timed_roots(analysis)) > 1:
        sentences.append(f"The total's times pool the runs of {len(roots):,} roots.")
    return sentences


def caption(results: Results) -> str:
    recording = results.recording
    subject = f"Cost of {', '.join(recording.nodes[root].name for root in recording.roots)}."
    runs = [f"Times are from {counted(recording.runs, 'run')}."] if results.analysis.whole.timed else []
    return " ".join([subject, *conditions(results), *runs])


def made_up(reports: Reports) -> list[str]:
    names = [name for name, results in reports.items() if results.recording.made_up_input]
    if len(names) == len(reports):
        return [MADE_UP]
    return [f"The input of {some(names, len(names))} is made up."] if names else []


def shows_peak(headings: Sequence[Heading]) -> bool:
    return any(heading.id in ("peak_bytes", "peak_bytes_ratio") for heading in headings)


def annotated(grid: Grid, reports: Reports, *, has_peak: bool = False) -> Grid:
    """With the reports' gaps at the head of its footer, and with the caveats that no caption may drop."""
    gaps, missed = list[str](), list[str]()
    for name, results in reports.items():
        gaps += [f"{name}: {line}" if name else line for line in footer.gaps(results.analysis)]
        root = results.recording.nodes[results.recording.roots[0]].name
        missed += [name or gap.node or root for gap in results.totals.gaps]
    caveats = made_up(reports)
    if has_peak or shows_peak(grid.headings):
        caveats.append(PEAK)
    if missed:
        caveats.append(f"Not fully measured: {some(missed)}.")
    marks = {mark for row in (*grid.rows, *grid.totals) for mark in row.marks.values()}
    if meanings := [f"{sign} marks {_MEANINGS[mark]}" for mark, sign in SIGNS.items() if mark in marks]:
        caveats.append(f"The sign {', '.join(meanings)}.")

    rows = grid.rows
    if made := {name for name, results in reports.items() if results.recording.made_up_input}:
        is_variant = grid.name_header == "Variant"
        rows = [row._replace(made_up=not is_variant or row.name in made) for row in rows]
    return grid._replace(rows=rows, footer=[*gaps, *grid.footer], gaps=gaps, caveats=caveats)
