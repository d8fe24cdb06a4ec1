"""Naming a running model after the place where the code on the stack keeps it."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from types import FrameType, ModuleType

from graphprof.discovery.kinds import Kinds
from graphprof.discovery.members import items_of
from graphprof.tracing.objects import COLLECTIONS, SCALARS, state_of

_MOST_OBJECTS = 5_000
# The attributes of these are reached as if they were their holder's own.
_INNER_STATE = ("_modules", "__pydantic_private__")


def owner_of(frame: FrameType) -> object:
    """A method's `self`, whatever it is called."""
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def lasting_place(model: object, frames: Sequence[FrameType], kinds: Kinds) -> str | None:
    """A path from a global, a closure or `self`, as in "Settings._embedder". The outermost frame's is the best."""
    mentioned = {name.lstrip("_") for frame in frames for name in frame.f_code.co_names}
    for frame in frames:
        code, variables = frame.f_code, frame.f_locals
        starts = [(name, variables.get(name)) for name in code.co_freevars]
        starts += [(name, frame.f_globals.get(name)) for name in code.co_names]
        if "self" in code.co_varnames[:1] and variables.get("self") is not model:
            starts.insert(0, ("", variables.get("self")))
        if path := _path_to(model, starts, mentioned, kinds):
            return path
    return None


def local_name(model: object, frames: Sequence[FrameType]) -> str:
    names = (name for frame in frames for name, value in list(frame.f_locals.items()) if value is model)
    return next((name for name in names if name != "self"), type(model).__name__)


def _path_to(model: object, starts: list[tuple[str, object]], mentioned: Collection[str], kinds: Kinds) -> str | None:
    """Breadth first, through containers and the attributes that the code mentions."""
    waiting, seen = deque(starts), set[int]()
    while waiting and len(seen) < _MOST_OBJECTS:
        path, thing = waiting.popleft()
        if thing is model:
            return path
        if type(thing) not in SCALARS and id(thing) not in seen:
            seen.add(id(thing))
            waiting += [(f"{path}.{label}".lstrip("."), member) for label, member in _members(thing, mentioned, kinds)]
    return None


def _members(thing: object, mentioned: Collection[str], kinds: Kinds) -> Iterator[tuple[str, object]]:
    cls = type(thing)
    if issubclass(cls, COLLECTIONS):
        yield from ((label, item) for label, _, item in items_of(thing, 0, _MOST_OBJECTS // 10))
        return
    attributes = dict(state_of(thing))
    if not issubclass(cls, type | ModuleType):
        attributes = {**vars(cls), **attributes, **dict(kinds[cls].attributes(thing))}
    for name in _INNER_STATE:
        if type(inner := attributes.get(name)) is dict:
            attributes.update(inner)
    yield from ((name, value) for name, value in attributes.items() if str(name).lstrip("_") in mentioned)
