"""Methods that were bound before any patch, as in `self.steps = [encoder.encode]`. Each gets a stand-in."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cache
from types import MethodType

from msgspec.structs import replace

from graphprof.discovery.nodes import Entry, Found
from graphprof.patching.disguise import unwrapped
from graphprof.patching.standins import KeptMethods, original_of
from graphprof.tracing.objects import method_of, ref


def place_stand_ins(
    keepers: Iterable[tuple[Found, KeptMethods]], nodes: Iterable[Found], tracer_id: int, guarded: Collection[int]
) -> None:
    """Give each keeper the entries of its stand-ins. Compiled code checks the classes whose ids are `guarded`."""
    by_holder: dict[int, list[Entry]] = {}
    for node in nodes:
        for entry in node.entries:
            by_holder.setdefault(id(entry.holder()), []).append(entry)

    @cache
    def by_function(holder_id: int) -> dict[int, list[Entry]]:
        functions: dict[int, list[Entry]] = {}
        for entry in by_holder.get(holder_id, ()):
            holder = entry.holder()
            function = unwrapped(getattr(original_of(method_of(holder, entry.attribute)), "__func__", None))[0]
            functions.setdefault(id(function), []).append(entry)
            # Whoever patched it, as accelerate does, keeps the original and may put it back.
            if (original := getattr(type(holder), entry.attribute, function)) is not function:
                functions.setdefault(id(original), []).append(replace(entry, method=f"original {entry.method}"))
        return functions

    def entered_by(method: MethodType) -> list[Entry]:
        function, tracer_ids = unwrapped(method.__func__)
        return [] if tracer_id in tracer_ids else by_function(id(method.__self__)).get(id(function), [])

    for keeper, kept in keepers:
        is_guarded = id(type(keeper.model())) in guarded

        def wanted(method: MethodType, is_guarded: bool = is_guarded) -> bool:
            return bool(entered_by(method)) and not (is_guarded and id(type(method.__self__)) in guarded)

        keeper.kept = [
            Entry(entry.node, ref(stand_in), "__call__", entry.method)
            for stand_in in kept.place_stand_ins(wanted)
            for entry in entered_by(original_of(stand_in))
        ]
