"""Folding numbered siblings of the same structure into one entry: `h.0..11`, or `0,2..498` where they alternate."""

from __future__ import annotations

import re
from functools import cache
from itertools import groupby
from operator import attrgetter

from graphprof.core.analysis import Analysis
from graphprof.views.entries import NEARLY_ALL, Entry, build, shorten_labels, walk, weigh

_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,17})", re.DOTALL)
_INNER = re.compile(r"(?<![0-9])(?<!\.\.)(?:0|[1-9][0-9]{0,17})(?=\.[^.])")
_STRUCTURE = attrgetter("label", "structure")
_LONGEST_PATTERN = 6
FEW_STAGES = 16
_OUTLIER_SHARE, _OUTLIER_FACTOR = 0.05, 4


def node_tree(analysis: Analysis, room: int | None) -> list[Entry]:
    """The tops of a tree that has each called node once, weighed. Unless `room` is None, it is folded."""
    tops = build(analysis, once=True, idle=False)
    everything = walk(tops)
    shorten_labels(everything)
    weigh(analysis, everything)
    if room is not None:
        fold(analysis, everything, tops, room=room)
    return tops


def fold(analysis: Analysis, entries: list[Entry], tops: list[Entry], *, room: int = 0) -> None:
    """`entries` is all of `tops`, parents first. Given `room`, a few stages and alternating layers stay apart."""
    keeps_stages = sum(entry.is_stage for entry in entries) <= min(room, FEW_STAGES)
    nodes = analysis.recording.nodes
    structures: dict[object, int] = {}
    for entry in reversed(entries):
        inside = map(_STRUCTURE, entry.children) if entry.children else ()
        entry.structure = structures.setdefault((nodes[entry.nodes[0]].type, not entry.paths, *inside), len(structures))
    pending, roots = list(tops), set(tops)
    for entry in pending:
        if len(entry.children) > 1 and not (keeps_stages and all(child.is_stage for child in entry.children)):
            is_top = entry in roots
            is_whole = is_top or (entry.weight > NEARLY_ALL and entry.repeats == 1)
            if is_whole and len(entry.children) <= FEW_STAGES:  # These fold only if they are also of one size.
                for child in entry.children:
                    size = analysis.weights.params_below[child.nodes[0]]
                    child.structure = structures.setdefault((child.structure, size), len(structures))
            longest = _LONGEST_PATTERN if len(entry.children) > room else 1
            entry.children = _fold_siblings(entry.children, 3 if is_top else 2, longest)
        for child in entry.children:
            if child.prefix:
                child.prefix = f"{entry.name}."
        pending += entry.children


def _fold_siblings(siblings: list[Entry], least: int, longest: int) -> list[Entry]:
    matches = [_NUMBERED.fullmatch(entry.label) for entry in siblings]
    folded: list[Entry] = []

    def run_of(index: int) -> object:
        match = matches[index]
        return (match[1], int(match[2]) - index) if match else index

    for key, indices in groupby(range(len(siblings)), run_of):
        run = [siblings[index] for index in indices]
        folded += _fold_run(run, key[0], least, longest) if isinstance(key, tuple) and len(run) >= least else run
    return folded


def fold_inner_numbers(tops: list[Entry]) -> None:
    """After `fold`, for the siblings that a filter has taken out of their blocks: `h.0.mlp` and `h.1.mlp`."""
    pending, numbers = list(tops), cache(_inner_numbers)
    for parent in pending:
        order = {child.nodes[0]: at for at, child in enumerate(parent.children)}
        for place in reversed(range(max((len(numbers(child.label)) for child in parent.children), default=0))):
            groups: dict[tuple[str, str, int], list[tuple[int, Entry]]] = {}
            folded = []
            for child in parent.children:
                if place < len(spans := numbers(child.label)):
                    label, (start, end) = child.label, spans[place]
                    key = label[:start], label[end:], child.structure
                    groups.setdefault(key, []).append((int(label[start:end]), child))
                else:
                    folded.append(child)
            if len(folded) + len(groups) == len(parent.children):
                continue
            for (base, tail, _), members in groups.items():
                for _, run in groupby(enumerate(members), lambda member: member[1][0] - member[0]):
                    folded += _fold_run([entry for _, (_, entry) in run], base, 2, 1, tail)
            parent.children = sorted(folded, key=lambda child: order[child.nodes[0]])
        for child in parent.children:
            child.prefix = child.prefix and f"{parent.name}."
        pending += parent.children


def _inner_numbers(label: str) -> list[tuple[int, int]]:
    return [found.span() for found in _INNER.finditer(label)]


def _fold_run(run: list[Entry], base: str, least: int, longest: int, tail: str = "") -> list[Entry]:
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
        for trial in range(1, longest + 1):
            end = start + trial
            while end < len(run) and structures[end] == structures[end - trial]:
                end += 1
            if (end - start) // trial >= least and end - start > length:
                length, period = end - start, trial
        folded += [_merge(run[start + at : start + length : period], base, period, tail) for at in range(period)]
        start += length
    return folded


def _merge(repeats: list[Entry], base: str, period: int, tail: str) -> Entry:
    if len(repeats) == 1:
        return repeats[0]
    first, second, last = (repeats[index].label[len(base) :].removesuffix(tail) for index in (0, 1, -1))
    span = f"{first}..{last}" if period == 1 else f"{first},{second}" + (f"..{last}" if len(repeats) > 2 else "")
    merged = combine(repeats, base + span + tail)
    merged.repeats = sum(entry.repeats for entry in repeats)
    pending = [(merged, repeats)]
    for target, parts in pending:
        for alike in zip(*(part.children for part in parts), strict=True):
            target.children.append(combine(list(alike), alike[0].label))
            target.children[-1].repeats = alike[0].repeats
            pending.append((target.children[-1], list(alike)))
    return merged


def combine(parts: list[Entry], label: str) -> Entry:
    nodes = list(dict.fromkeys([node for part in parts for node in part.nodes]))
    paths = [path for part in parts for path in part.paths]
    weight = sum([part.weight for part in parts])
    first, is_stage = parts[0], all(part.is_stage for part in parts)
    return Entry(label, nodes, paths, prefix=first.prefix, is_stage=is_stage, structure=first.structure, weight=weight)
