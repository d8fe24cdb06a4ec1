"""Folding numbered siblings of the same structure into one entry: `h.0..11`, or `0,2..498` where they alternate."""

from __future__ import annotations

import re
from itertools import groupby
from operator import attrgetter

from graphprof.core.analysis import Analysis
from graphprof.views.entries import Entry

_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,17})", re.DOTALL)
_STRUCTURE = attrgetter("label", "shape")
_LONGEST_PATTERN = 6
_FEW_STAGES = 16
_OUTLIER_SHARE, _OUTLIER_FACTOR = 0.05, 4


def fold(analysis: Analysis, entries: list[Entry], tops: list[Entry]) -> None:
    """`entries` is all of `tops`, parents first."""
    nodes = analysis.recording.nodes
    shapes: dict[object, int] = {}
    for entry in reversed(entries):
        inside = map(_STRUCTURE, entry.children)
        entry.shape = shapes.setdefault((nodes[entry.nodes[0]].type, not entry.paths, *inside), len(shapes))
    pending, roots = list(tops), set(tops)
    for entry in pending:
        if len(entry.children) > 1:
            is_top = entry in roots
            if is_top and len(entry.children) <= _FEW_STAGES:  # These fold only if they are also of one size.
                for child in entry.children:
                    size = analysis.weights.params_below[child.nodes[0]]
                    child.shape = shapes.setdefault((child.shape, size), len(shapes))
            entry.children = _fold_siblings(entry.children, 3 if is_top else 2)
        for child in entry.children:
            if child.stem:
                child.stem = f"{entry.name}."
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


def _fold_run(run: list[Entry], prefix: str, least: int) -> list[Entry]:
    # A block that costs far more than its twins is what the reader is looking for.
    weights: dict[int, list[float]] = {}
    for entry in run:
        weights.setdefault(entry.shape, []).append(entry.weight)
    if len(weights) == len(run):
        return run
    limits = {k: max(_OUTLIER_SHARE, _OUTLIER_FACTOR * sorted(w)[(len(w) - 1) // 2]) for k, w in weights.items()}
    shapes = [entry.shape if entry.weight <= limits[entry.shape] else -1 - at for at, entry in enumerate(run)]

    folded, start = [], 0
    while start < len(run):
        length, period = 1, 1
        for trial in range(1, _LONGEST_PATTERN + 1):
            end = start + trial
            while end < len(run) and shapes[end] == shapes[end - trial]:
                end += 1
            if (end - start) // trial >= least and end - start > length:
                length, period = end - start, trial
        folded += [_merge(run[start + offset : start + length : period], prefix, period) for offset in range(period)]
        start += length
    return folded


def _merge(twins: list[Entry], prefix: str, period: int) -> Entry:
    if len(twins) == 1:
        return twins[0]
    first, second, last = (twins[index].label[len(prefix) :] for index in (0, 1, -1))
    span = f"{first}..{last}" if period == 1 else f"{first},{second}" + (f"..{last}" if len(twins) > 2 else "")
    merged = combine(twins, prefix + span)
    merged.repeats = len(twins)
    pending = [(merged, twins)]
    for target, parts in pending:
        for cousins in zip(*(part.children for part in parts), strict=True):
            target.children.append(combine(list(cousins), cousins[0].label))
            pending.append((target.children[-1], list(cousins)))
    return merged


def combine(parts: list[Entry], label: str) -> Entry:
    nodes = list(dict.fromkeys([node for part in parts for node in part.nodes]))
    entry = Entry(label, nodes, [path for part in parts for path in part.paths])
    entry.stem, entry.shape, entry.weight = (parts[0].stem, parts[0].shape, sum([part.weight for part in parts]))
    return entry
