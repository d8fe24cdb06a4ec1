"""Folding numbered siblings of the same structure into one entry: `h.0..11`, or `0,2..498` where they alternate."""

from __future__ import annotations

import re
from itertools import groupby
from operator import attrgetter

from graphprof.core.analysis import Analysis
from graphprof.views.entries import Entry

_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,17})", re.DOTALL)
_STRUCTURE = attrgetter("label", "structure")
_LONGEST_PATTERN = 6
_FEW_STAGES = 16
_OUTLIER_SHARE, _OUTLIER_FACTOR = 0.05, 4


def fold(analysis: Analysis, entries: list[Entry], tops: list[Entry]) -> None:
    """`entries` is all of `tops`, parents first."""
    nodes = analysis.recording.nodes
    structures: dict[object, int] = {}
    for entry in reversed(entries):
        inside = map(_STRUCTURE, entry.children)
        entry.structure = structures.setdefault((nodes[entry.nodes[0]].type, not entry.paths, *inside), len(structures))
    pending, roots = list(tops), set(tops)
    for entry in pending:
        if len(entry.children) > 1:
            is_top = entry in roots
            if is_top and len(entry.children) <= _FEW_STAGES:  # These fold only if they are also of one size.
                for child in entry.children:
                    size = analysis.weights.params_below[child.nodes[0]]
                    child.structure = structures.setdefault((child.structure, size), len(structures))
            entry.children = _fold_siblings(entry.children, 3 if is_top else 2)
        for child in entry.children:
            if child.prefix:
                child.prefix = f"{entry.name}."
        pending += entry.children


def _fold_siblings(siblings: list[Entry], least: int) -> list[Entry]:
    matches = [_NUMBERED.fullmatch(entry.label) for entry in siblings]
    folded: list[Entry] = []

    def run_of(index: int) -> object:
        match = matches[index]
        return (match[1], int(match[2]) - index) if match else index

    for key, indices in groupby(range(len(siblings)), run_of):
        run = [siblings[index] for index in indices]
        folded += _fold_run(run, key[0], least) if isinstance(key, tuple) and len(run) >= least else run
    return folded


def _fold_run(run: list[Entry], base: str, least: int) -> list[Entry]:
    # A block that costs far more than those like it is what the reader is looking for.
    weights: dict[int, list[float]] = {}
    for entry in run:
        weights.setdefault(entry.structure, []).append(entry.weight)
    if len(weights) == len(run):
        return run
    limits = {k: max(_OUTLIER_SHARE, _OUTLIER_FACTOR * sorted(w)[(len(w) - 1) // 2]) for k, w in weights.items()}
    structures = [
        entry.structure if entry.weight <= limits[entry.structure] else -1 - at for at, entry in enumerate(run)
    ]

    folded, start = [], 0
    while start < len(run):
        length, period = 1, 1
        for trial in range(1, _LONGEST_PATTERN + 1):
            end = start + trial
            while end < len(run) and structures[end] == structures[end - trial]:
                end += 1
            if (end - start) // trial >= least and end - start > length:
                length, period = end - start, trial
        folded += [_merge(run[start + offset : start + length : period], base, period) for offset in range(period)]
        start += length
    return folded


def _merge(repeats: list[Entry], base: str, period: int) -> Entry:
    if len(repeats) == 1:
        return repeats[0]
    first, second, last = (repeats[index].label[len(base) :] for index in (0, 1, -1))
    span = f"{first}..{last}" if period == 1 else f"{first},{second}" + (f"..{last}" if len(repeats) > 2 else "")
    merged = combine(repeats, base + span)
    merged.repeats = len(repeats)
    pending = [(merged, repeats)]
    for target, parts in pending:
        for alike in zip(*(part.children for part in parts), strict=True):
            target.children.append(combine(list(alike), alike[0].label))
            pending.append((target.children[-1], list(alike)))
    return merged


def combine(parts: list[Entry], label: str) -> Entry:
    nodes = list(dict.fromkeys([node for part in parts for node in part.nodes]))
    paths = [path for part in parts for path in part.paths]
    weight = sum([part.weight for part in parts])
    return Entry(label, nodes, paths, prefix=parts[0].prefix, structure=parts[0].structure, weight=weight)
