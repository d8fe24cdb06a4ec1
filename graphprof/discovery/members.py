"""The attributes and items of an object, each with the step that gets it again, without running any of its code."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from graphprof.discovery.kinds import Kind, Kinds
from graphprof.discovery.nodes import Link, Step
from graphprof.tracing.objects import builtin_base, class_attribute, state_of

_PRIVATE = "__pydantic_private__"  # A dict of further attributes.
_MAX_STEPS = 4  # How far down a child that an adapter names is looked for, so that its replacement is noticed.
_MOST_REACHED = 2_000


class Member(NamedTuple):
    label: str
    step: Step | None
    value: Any


def _attribute(thing: object, name: str) -> object:
    return object.__getattribute__(thing, "__dict__")[name]


def _slot(thing: object, slot: Any) -> object:
    return slot.__get__(thing)


def submodule(module: object, name: str) -> object:
    return vars(module)["_modules"][name]


def along(thing: object, steps: Iterable[Step]) -> object:
    for get, key in steps:
        thing = get(thing, key)
    return thing


def attributes_of(thing: object, kind: Kind) -> list[Member]:
    return [
        Member(
            "" if name == _PRIVATE else name,
            (_slot, kind.slots[name]) if name in kind.slots else (_attribute, name),
            value,
        )
        for name, value in kind.attributes(thing)
    ]


def items_of(collection: Any, start: int, count: int | None) -> list[Member]:
    """Through the built-in type's own methods, so that no override runs."""
    base = builtin_base(collection)
    get, fields = vars(base).get("__getitem__"), class_attribute(type(collection), "_fields", ())
    items = dict.items(collection) if base is dict else enumerate(base.__iter__(collection))
    return [
        Member(fields[position] if position < len(fields) else _label(key, position), get and (get, key), value)
        for position, (key, value) in enumerate(list(islice(items, start, count and start + count)), start)
    ]


def _label(key: Hashable, position: int) -> str:
    if type(key) in (str, int):
        return str(key)
    return str(state_of(key).get("_name_", position))  # An enum member's name.


def steps_within(thing: object, kinds: Kinds) -> dict[int, tuple[Step, ...]]:
    """How to reach the objects near the top of `thing`, by their ids. Asking an adapter again would be slow."""
    reached: list[tuple[object, tuple[Step, ...]]] = [(thing, ())]
    for holder, steps in reached:
        if len(reached) < _MOST_REACHED and len(steps) < _MAX_STEPS:
            kind = kinds[type(holder)]
            members = items_of(holder, 0, _MOST_REACHED) if kind.is_collection else []
            members += attributes_of(holder, kind) if kind.may_be_model else []
            reached += [(value, (*steps, step)) for _, step, value in members if step]
    return {id(value): steps for value, steps in reversed(reached)}


def unmade_clients(model: object, kind: Kind) -> list[Link]:
    """A remote model's client is often made on first use. A torch model that is loaded so late is seen running."""
    holders: list[tuple[list[Step], object]] = [([(getattr, "__dict__")], state_of(model))]
    if slot := kind.slots.get(_PRIVATE):
        holders.append(([(_slot, slot)], dict(kind.attributes(model)).get(_PRIVATE)))
    return [
        Link([*steps, (dict.get, name)], lambda: None)
        for steps, state in holders
        for name, value in (list(state.items()) if type(state) is dict else ())
        if value is None and str(name).endswith("client")
    ]
