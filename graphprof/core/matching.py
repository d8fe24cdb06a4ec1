"""Which nodes of two recordings are the same, even if a wrapper on one side has put a prefix on their names."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from graphprof.core.recording import Recording

_LONGEST_PREFIX = 4  # In parts. peft's is `base_model.model`, and torch.compile's `_orig_mod`.


@dataclass(eq=False, slots=True)
class _Name:
    """One part of the dotted names, with the parts that follow it."""

    node: int | None = None
    size: int = 0
    below: dict[str, _Name] = field(default_factory=dict)

    def endings(self) -> set[str]:
        found = [("", self)]
        for text, name in found:
            found += [(f"{text}.{part}", inner) for part, inner in name.below.items()]
        return {text for text, name in found[1:] if name.node is not None}

    def inward(self) -> list[_Name]:
        """Itself, and where a wrapper might keep the real model."""
        chain = [self]
        while chain[-1].below and len(chain) <= _LONGEST_PREFIX:
            chain.append(max(chain[-1].below.values(), key=lambda name: name.size))
        return chain


class Matches(NamedTuple):
    pairs: dict[int, int]  # From the nodes before to those after.
    wrapped: tuple[set[int], set[int]]  # On each side, the nodes inside a wrapper that stands for them.


def _names(recording: Recording) -> _Name:
    top = _Name(recording.roots[0] if len(recording.roots) == 1 else None)  # A lone root is the whole, by any name.
    for index, node in enumerate(recording.nodes):
        if index != top.node:
            name = top
            for part in node.name.split("."):
                name = name.below.get(part) or name.below.setdefault(part, _Name())
                name.size += 1
            name.node = index
    return top


def _unwrapped(old: _Name, new: _Name) -> tuple[list[_Name], list[_Name]]:
    """The way into one side after which the two have most names in common."""
    ways = [([old], [new])]
    if old.below.keys() == new.below.keys() or not old.below or not new.below:
        return ways[0]
    olds, news = old.inward(), new.inward()
    ways += [(olds[:end], [new]) for end in range(2, len(olds) + 1)]
    ways += [([old], news[:end]) for end in range(2, len(news) + 1)]
    endings = {name: name.endings() for name in (*olds, *news)}
    return max(ways, key=lambda way: len(endings[way[0][-1]] & endings[way[1][-1]]))


def match(before: Recording, after: Recording) -> Matches:
    matches = Matches({}, (set(), set()))
    if before.roots == after.roots and [n.name for n in before.nodes] == [n.name for n in after.nodes]:
        return matches._replace(pairs={node: node for node in range(len(before.nodes))})
    pending = [(_names(before), _names(after))]
    for old, new in pending:
        chains = _unwrapped(old, new)
        olds, news = ([name.node for name in chain if name.node is not None] for chain in chains)
        if olds and news:
            matches.pairs[olds[0]] = news[0]
            matches.wrapped[0].update(olds[1:])
            matches.wrapped[1].update(news[1:])
        inside_old, inside_new = (chain[-1].below for chain in chains)
        pending += [(name, inside_new[part]) for part, name in inside_old.items() if part in inside_new]
    return matches
