"""What a table must say of its reports when it stands alone, as in a paper."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from graphprof.core.totals import Results
from graphprof.core.words import counted, some
from graphprof.views import footer
from graphprof.views.grid import Grid, Heading
from graphprof.views.units import MEANINGS, SIGNS

MADE_UP = "The input is made up."
PEAK = "Peak memory leaves weights out."
_FULL_SQUARE = "Attention is counted in full, whatever its mask."
_VERSIONS_IN_A_NOTE = 2

Reports = Mapping[str, Results | Sequence[Results]]  # The runs of each variant, by its name. A lone report's is "".


def _each(reports: Reports) -> Iterator[tuple[str, Results]]:
    for name, runs in reports.items():
        yield from ((name, run) for run in ([runs] if isinstance(runs, Results) else runs))


def _facts(results: Results) -> dict[str, str]:
    """The method, the input and the hardware, by the words that lead up to each."""
    analysis, settings = results.analysis, dict(results.recording.configuration)
    methods = footer.called_methods(analysis)
    facts = {"Method:": "" if methods == "forward" else methods, "Input:": results.totals.input_shape}
    if hardware := settings.get("gpu") or settings.get("cpu"):
        threads = settings.get("threads") if "gpu" not in settings else None
        parts = [hardware, *([f"{threads} thread{'s' * (threads != '1')}"] if threads else [])]
        library = [f"PyTorch {settings['torch']}"] if "torch" in settings else []
        if analysis.timed:
            facts["Measured on"] = ", ".join([*parts, *library])
        else:
            facts["Counted with"] = "".join(library)
    if len(roots := footer.timed_roots(analysis)) > 1:
        facts["The total's times pool the runs of"] = f"{len(roots):,} roots"
    return {lead: fact for lead, fact in facts.items() if fact}


def _as_ranges(shapes: Sequence[str]) -> str:
    """Such as "float32[1 to 256, 64]", if the inputs differ only in their sizes."""
    parts = [re.split(r"\b(\d+)\b", shape) for shape in shapes]
    if len({tuple(pieces[::2]) for pieces in parts}) > 1:
        return ""
    return "".join(
        versions[0] if len(set(versions)) == 1 else f"{min(versions, key=int)} to {max(versions, key=int)}"
        for versions in zip(*parts, strict=True)
    )


def compared(reports: Reports, most: int, *, flops: bool = True) -> list[str]:
    """The conditions, each said once. Those that differ name their variants, up to `most` inputs and variants."""
    runs = list(_each(reports))
    if len({results.recording.flops_per_mac for _, results in runs}) > 1:
        raise ValueError("cannot compare reports that count FLOPs differently: their flops_per_mac differ")
    versions: dict[str, dict[str, list[str]]] = {}
    for name, results in runs:
        for lead, fact in _facts(results).items():
            versions.setdefault(lead, {}).setdefault(fact, []).append(name)
    sentences = []
    for lead, names in versions.items():
        listed = [fact if len(whose) == len(runs) else f"{fact} ({some(whose, most)})" for fact, whose in names.items()]
        if lead == "Input:" and len(listed) > most:
            listed = [ranges] if (ranges := _as_ranges(list(names))) else [*listed[:most], "and others"]
        sentences.append(f"{lead} {'; '.join(listed)}.")
    if list(reports) == [""] and (lone := runs[0][1]).analysis.whole.timed:
        sentences.append(f"Times are from {counted(lone.recording.runs, 'run')}.")
    if metered := [results.recording for _, results in runs if results.analysis.metered]:
        sentences += [f"1 MAC = {counted(metered[0].flops_per_mac, 'FLOP')}."] if flops else []
        sentences += [_FULL_SQUARE] if any(recording.attention for recording in metered) else []
    return sentences


def caption(results: Results) -> str:
    recording = results.recording
    return f"Cost of {some(recording.nodes[root].name for root in recording.roots)}."


def made_up(reports: Reports) -> list[str]:
    names = {name: None for name, results in _each(reports) if results.recording.made_up_input}
    if not names:
        return []
    return [MADE_UP if len(names) == len(reports) else f"The input of {some(names, len(names))} is made up."]


def shows_peak(headings: Sequence[Heading]) -> bool:
    return any(heading.id in ("peak_bytes", "peak_bytes_ratio") for heading in headings)


def annotated(grid: Grid, reports: Reports, *, has_peak: bool = False) -> Grid:
    """With the reports' gaps at the head of its footer, their conditions, and the caveats that no note may drop."""
    lines, missed = dict[str, list[str]](), list[str]()
    for name, results in _each(reports):
        for line in footer.gaps(results.analysis):
            lines.setdefault(line, []).append(name)
        root = results.recording.nodes[results.recording.roots[0]].name
        missed += [name or gap.node or root for gap in results.totals.gaps]
    gaps = [f"{some(names)}: {line}" if any(names) else line for line, names in lines.items()]
    made = made_up(reports)
    shows_flops = "FLOP" in grid.caption or any("flops" in heading.id.lower() for heading in grid.headings)
    return grid._replace(
        rows=[row._replace(made_up=True) for row in grid.rows] if made else grid.rows,
        footer=[*gaps, *grid.footer],
        gaps=gaps,
        conditions=[*grid.conditions, *compared(reports, _VERSIONS_IN_A_NOTE, flops=shows_flops)],
        caveats=[*made, *[PEAK] * has_peak, *([f"Not fully measured: {some(missed)}."] if missed else [])],
    )


def caveats(grid: Grid) -> list[str]:
    """The grid's own, and those that its columns and their marks call for."""
    sentences = [*grid.caveats, *[PEAK] * shows_peak(grid.headings)]
    marks = {mark for row in (*grid.rows, *grid.totals) for mark in row.marks.values()}
    if meanings := [f"{sign} marks {MEANINGS[mark]}" for mark, sign in SIGNS.items() if mark in marks]:
        sentences.append(f"The sign {', '.join(meanings)}.")
    return list(dict.fromkeys(sentences))
