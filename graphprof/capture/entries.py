"""The ways into nodes, among them the methods that were bound before any patch and so need one of their own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from types import MethodType
from typing import Any, NamedTuple

from graphprof.capture.disguise import unwrapped
from graphprof.capture.patching import method_of
from graphprof.capture.standins import Kept


class Entry(NamedTuple):
    """Calling `holder.attribute` enters a node through `method`."""

    node: int
    holder: Any
    attribute: str
    method: str
    is_relay: bool = False


def aliases_of(entries: Sequence[Entry], kept: Iterable[Kept], recorder: int) -> list[Entry]:
    """An entry for each kept method, as in `self.embed = encoder.encode`. `recorder` is the serial of our own."""
    known = {(entry.node, id(entry.holder), entry.attribute) for entry in entries}
    by_holder: dict[int, list[Entry]] = {}
    for entry in entries:
        by_holder.setdefault(id(entry.holder), []).append(entry)

    @cache
    def by_function(holder: int) -> dict[int, list[Entry]]:
        functions: dict[int, list[Entry]] = {}
        for entry in by_holder.get(holder, ()):
            functions.setdefault(id(unwrapped(method_of(entry.holder, entry.attribute))[0]), []).append(entry)
        return functions

    def entered_by(method: MethodType) -> list[Entry]:
        """Not a method that records already, nor the original under someone's patch, which is inside the call."""
        function, recorders = unwrapped(method)
        return [] if recorder in recorders else by_function(id(method.__self__)).get(id(function), [])

    aliases = []
    for own in kept:
        sockets = [(socket, "call", method) for socket, method in own.place_stand_ins(entered_by)]
        for holder, attribute, method in own.attributes + sockets:
            for entry in entered_by(method):
                if (key := (entry.node, id(holder), attribute)) not in known:
                    known.add(key)
                    aliases.append(Entry(entry.node, holder, attribute, entry.method))
    return aliases
