"""The ways into nodes, among them the methods that were bound before any patch and so need one of their own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any, NamedTuple

from graphprof.capture.disguise import unwrapped
from graphprof.capture.patching import Undo, method_of
from graphprof.capture.search import Contents
from graphprof.capture.standins import Swap


class Entry(NamedTuple):
    """Calling `holder.attribute` enters a node through `method`."""

    node: int
    holder: Any
    attribute: str
    method: str
    is_relay: bool = False


def aliases_of(entries: Sequence[Entry], searched: Iterable[Contents], recorder: int, undo: list[Undo]) -> list[Entry]:
    """An entry for each kept method, as in `self.embed = encoder.encode`. `recorder` is the serial of our own."""
    by_holder: dict[int, list[Entry]] = {}
    for entry in entries:
        by_holder.setdefault(id(entry.holder), []).append(entry)

    def entered_by(method: MethodType) -> list[Entry]:
        """Not a method that records already, nor the original under someone's patch, which is inside the call."""
        function, recorders = unwrapped(method)
        own = [] if recorder in recorders else by_holder.get(id(method.__self__), [])
        return [entry for entry in own if unwrapped(method_of(entry.holder, entry.attribute))[0] is function]

    kept = []
    for contents in searched:
        kept += contents.aliases
        for container, is_state in contents.keepers.values():
            stand_ins = Swap.place(container, is_state, entered_by, recorder, undo)
            kept += [(stand_in, "patched", stand_in.method) for stand_in in stand_ins]
    aliases = []
    for holder, attribute, method in kept:
        known = by_holder.setdefault(id(holder), [])
        for entry in entered_by(method):
            if not any(other.node == entry.node and other.attribute == attribute for other in known):
                aliases.append(Entry(entry.node, holder, attribute, entry.method))
                known.append(aliases[-1])
    return aliases
