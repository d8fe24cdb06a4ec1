"""What discovery knows of each node. It holds the user's objects weakly, so a replaced model can be freed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from graphprof.core.recording import Node
from graphprof.tracing.objects import Ref

Step = tuple[Callable[[Any, Any], object], Hashable]  # Gets a member of an object by its key.


class Entry(Struct, frozen=True, gc=False):
    """Calling `holder.attribute` enters a node through `method`."""

    node: int
    holder: Ref
    attribute: str
    method: str
    is_relay: bool = False


class Link(Struct, frozen=True, gc=False):
    """Where a model keeps a sub-model. Without steps, that place cannot be looked at cheaply."""

    steps: Sequence[Step]
    target: Ref

    def newcomer(self, model: object) -> object:
        """What `model` keeps there in the target's place, if anything."""
        try:
            for get, key in self.steps:
                model = get(model, key)
        except (AttributeError, LookupError, TypeError):
            return None
        return None if model is self.target() else model


class Seen(Struct, frozen=True, gc=False):
    """A model that a node was seen to run, though no search of the node finds it."""

    name: str
    model: Ref


class Build(Struct, frozen=True, gc=False):
    """What a model must have in common with one that is gone, to take over its node."""

    name: str
    type: str
    shapes: Hashable


def _nothing() -> None:
    return None


class Found:
    """A node while its profiler is attached. Most nodes never change most of these."""

    model: Ref = staticmethod(_nothing)  # Stages and sections have none.
    level = 0  # How many layers deep it is in its stage.
    declares: tuple[int, ...] = ()
    given: tuple[int, ...] = ()  # The stages and dependencies that it declares, which no search finds.
    borrows: tuple[int, ...] = ()  # The models that it keeps a method of, or has lent out.
    seen: Mapping[str | int, Seen] = {}  # By lasting place, or else by id.
    links: Sequence[Link] = ()
    entries: Sequence[Entry] = ()
    kept: Sequence[Entry] = ()  # The stand-ins that it holds, which are entries of other nodes.
    held_modules: Sequence[tuple[str, Ref]] = ()  # The modules whose weights are its own, by path.
    held_parameters: Sequence[tuple[str, Ref]] = ()  # Its parameters that are in no module.
    is_module = compiled = opaque = False
    is_temporary = False  # Its model may be dropped after a call, so no patch may keep it alive.
    vacant = False  # Its model is gone. Another of the same name and build may take its place.
    described: Node | None = None

    def __init__(self, name: str, build: Build) -> None:
        self.name, self.prefix, self.type, self.build = name, f"{name}.", build.type, build

    def modules(self) -> Iterator[tuple[str, Any]]:
        return _alive(self.held_modules)

    def parameters(self) -> Iterator[tuple[str, Any]]:
        return _alive(self.held_parameters)

    def has_died(self) -> bool:
        return self.model is not _nothing and self.model() is None

    def vacated(self) -> Found:
        node = Found(self.name, self.build)
        node.prefix, node.declares, node.opaque = self.prefix, self.declares, self.opaque
        node.described, node.vacant = self.described, True
        return node


def _alive(held: Sequence[tuple[str, Ref]]) -> Iterator[tuple[str, Any]]:
    return ((path, thing) for path, reference in held if (thing := reference()) is not None)


def in_declared_order(nodes: Sequence[Found], starts: Sequence[int], *, borrowed: bool = False) -> dict[int, None]:
    """The nodes below `starts`, depth first, as torch lists modules."""
    order: dict[int, None] = {}
    stack = list(reversed(starts))
    while stack:
        if (index := stack.pop()) not in order:
            order[index] = None
            stack += (nodes[index].declares + nodes[index].borrows * borrowed)[::-1]
    return order
