"""Telling a cache of answers, which would spare later runs their work, from what a model sets up once.

The keys tell them apart. An answer is kept under its input or a hash of it, and a part under a name or a shape.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn

from graphprof.discovery.kinds import Kinds
from graphprof.oneshot.inputs import Arguments
from graphprof.oneshot.state.saved import Saved, SavedAttributes, SavedItems, SavedStore, restore_all
from graphprof.oneshot.state.snapshot import Change
from graphprof.oneshot.state.variables import named_dicts
from graphprof.tracing.objects import state_of

_WORD, _NAME, _DIGEST = re.compile(r"\w+"), re.compile(r"[\w./-]+"), re.compile("[0-9a-f]{32}")
_SETTINGS = (torch.Size, torch.dtype, torch.device, type, bool, type(None))
_MOST_PARTS = 200
_MOST_TURNS = 16  # One call adds no more entries than that to a conversation.
_LEAST_HASH = 1 << 24
_MOST_KEYS, _NEWEST = 100, 4  # That many keys tell what a dict is for.


def _leaves(value: object, *, in_objects: bool = False) -> list[object]:
    leaves, reached = [], [value]
    for thing in islice(reached, _MOST_PARTS):
        if type(thing) in (tuple, list, frozenset, dict):
            items: Any = thing
            reached += islice(items.values() if type(thing) is dict else items, _MOST_PARTS)
        elif in_objects and not callable(thing) and type(state := state_of(thing)) is dict and state:
            reached.append(state)
        else:
            leaves.append(thing)
    return leaves


def with_items(values: list[Any]) -> list[object]:
    inside = [item for value in values if type(value) in (list, tuple) for item in value]
    return values + inside + [item for value in values if type(value) is dict for item in value.values()]


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


class CacheKeys:
    """Judges keys by one input."""

    def __init__(self, arguments: Arguments) -> None:
        leaves = _leaves(arguments)
        self._strings = [leaf for leaf in leaves if type(leaf) is str]
        self._numbers: list[object] = leaves if all(type(leaf) in (int, float) for leaf in leaves) else []
        self._texts = list(filter(None, map(_words, self._strings)))
        self._words = _words(" ".join(str(leaf) for leaf in leaves if type(leaf) in (str, int, float)))
        self._most_answers = 8 * (len(leaves) + len(self._words))  # More entries than that are a table, as of labels.

    def has_text(self, value: object) -> bool:
        """Whether it has most of the words of one of the input's texts."""
        held = _words(" ".join(leaf for leaf in _leaves(value) if type(leaf) is str)) if self._texts else set()
        return any(2 * len(words & held) > len(words) for words in self._texts)

    def is_input(self, key: object) -> bool:
        """Bytes are taken for an array or a hash, unless they spell a word, as an HTTP client's `b"https"` does."""
        return self.has_text(key) or any(
            (type(leaf) is bytes and not leaf.isalpha()) or (type(leaf) is str and _DIGEST.search(leaf))
            for leaf in _leaves(key)
        )

    def _stands_for_input(self, key: Any) -> bool:
        """For a dict that may have nothing to do with the model. Numbers count if they are the input or a hash."""
        numbers = [leaf for leaf in _leaves(key) if type(leaf) in (int, float)]
        is_hash = any(type(number) is int and abs(number) >= _LEAST_HASH for number in numbers)
        return is_hash or bool(numbers and numbers == self._numbers) or self.is_input(key)

    def may_be_input(self, key: object) -> bool:
        return self.is_input(key) or not all(map(self._is_setting, _leaves(key)))

    def _is_setting(self, leaf: object) -> bool:
        if type(leaf) is str:
            return bool(_NAME.fullmatch(leaf)) and self._words.isdisjoint(_words(leaf))
        return issubclass(type(leaf), _SETTINGS)

    def take_out_answers(self, changes: Sequence[Change], is_model: Callable[[object], bool]) -> list[Saved]:
        """Undo the changes that keep the input or an answer to it, and give them."""
        caches = [change for change in changes if self.is_cache(change, is_model)]
        owners = {id(owner) for owner, _ in caches}
        undone = [saved for _, saved in caches]
        undone += [saved for owner, saved in changes if id(owner) in owners and self._lists_keys(saved)]
        undone += [saved for _, saved in changes if self._is_history(saved)]
        restore_all(undone)
        for _, saved in changes:
            if isinstance(saved, SavedAttributes) and (names := self._last_inputs(saved)):
                saved.restore_only(names)
                undone.append(saved)
        return undone

    def is_cache(self, change: Change, is_model: Callable[[object], bool]) -> bool:
        """A dict that has gained results. Models, weights, compiled functions and CUDA graphs are none."""
        owner, saved = change
        gained = saved.gained_items() if isinstance(saved, SavedItems) and isinstance(saved.thing, dict) else []
        # A module's ops show its work, and it often keeps a table for each length.
        is_doubtful = isinstance(owner, nn.Module) or len(gained) > self._most_answers
        fits = self.is_input if is_doubtful else self.may_be_input
        sample = [fits(key) for key, _ in gained[:_MOST_KEYS]]
        return 2 * sum(sample) >= len(sample) > 0 and not any(
            callable(value) or is_model(value) or issubclass(type(value), nn.Parameter | torch.cuda.CUDAGraph)
            for value in with_items([value for _, value in gained])
        )

    def _lists_keys(self, saved: Saved) -> bool:
        """A cache may keep the order of its keys beside it."""
        gained = saved.gained() if isinstance(saved, SavedItems) and not isinstance(saved.thing, dict) else []
        return any(map(self.may_be_input, gained[:_MOST_KEYS])) and not any(map(callable, gained))

    def _is_history(self, saved: Saved) -> bool:
        """A conversation that has gained the input would give later runs a longer prompt."""
        gained = saved.gained() if self._strings and isinstance(saved, SavedItems) else []
        held = [leaf for leaf in _leaves(gained, in_objects=True) if type(leaf) is str]
        has_input = any(text in leaf if " " in text else text == leaf for text in self._strings for leaf in held)
        return isinstance(saved, SavedStore) or (has_input and len(gained) <= _MOST_TURNS)

    def _last_inputs(self, saved: SavedAttributes) -> list[str]:
        """The attributes of a cache of the last answer alone."""
        changed = saved.differing().items()
        return [name for name, value in changed if type(value) in (str, tuple) and self.has_text(value)]

    def caches_in(self, models: Sequence[object]) -> set[tuple[str, int]]:
        """The dicts that keep something under the input, each as its name and the id of its newest key."""
        tables = named_dicts(models, Kinds())
        found = [(name, table) for name, table in tables if type(table) is not Counter and self._is_in(table)]
        return {(name, id(next(dict.__reversed__(table), None))) for name, table in found}

    def _is_in(self, table: dict[Any, Any]) -> bool:
        newest = list(islice(dict.__reversed__(table), _NEWEST))
        return any(dict.__contains__(table, text) for text in self._strings) or any(map(self._stands_for_input, newest))
