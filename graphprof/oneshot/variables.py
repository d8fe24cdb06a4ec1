"""The containers that a model's code can name: its attributes, and also globals, class attributes and closures."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from graphprof.discovery.adapters import package_of
from graphprof.discovery.captured import captured
from graphprof.discovery.kinds import Kinds
from graphprof.tracing.objects import SCALARS, state_of

_LIBRARY_FOLDERS = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"))
# Their dicts of words are no caches.
_WITH_VOCABULARIES = ("torch", "transformers", "sentence_transformers", "sklearn")
_MEMOIZED: type = type(functools.cache(abs))
_MOST_SEARCHED = 2_000


@functools.cache
def is_programs(module: str) -> bool:
    """Whether the module of that name is the program's own, and not an installed library's."""
    if str(module).partition(".")[0] in (*sys.stdlib_module_names, "graphprof"):
        return False
    file = str(state_of(sys.modules.get(module)).get("__file__"))
    return not any(folder in file for folder in _LIBRARY_FOLDERS)


class Named(NamedTuple):
    name: str
    thing: Any
    is_variable: bool = False  # It is the value of a global, class attribute or closure variable of the program's.


def named_containers(models: Iterable[object], kinds: Kinds) -> Iterator[Named]:
    reached = [Named("", model) for model in models]
    seen = {(id(named.thing), False) for named in reached}
    for named in islice(reached, _MOST_SEARCHED):
        if package_of(cls := type(named.thing)) in _WITH_VOCABULARIES:
            continue
        if issubclass(cls, dict | list | deque):
            yield from () if named.name.startswith("__") else [named]
            continue
        for members, are_variables in _namespaces(named, kinds):
            for name, member in list(members.items()):
                if type(member) not in SCALARS and (key := (id(member), are_variables)) not in seen:
                    seen.add(key)
                    reached.append(Named(name, member, are_variables))


def _namespaces(named: Named, kinds: Kinds) -> Iterator[tuple[Mapping[str, object], bool]]:
    """The names that something gives access to, and whether they are the program's variables."""
    cls = type(thing := named.thing)
    if cls is _MEMOIZED:
        own = getattr(thing, "__name__", named.name)
        yield from (({own if own.isidentifier() else named.name: p}, False) for p in gc.get_referents(thing)[-8:])
    elif cls is FunctionType:
        yield captured(thing), is_programs(thing.__module__)
        if "__wrapped__" in vars(thing):  # A decorator may keep a cache.
            yield vars(thing), False
            if is_programs(thing.__globals__.get("__name__")):
                cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
                yield {name: value for name, cell in cells for value in gc.get_referents(cell)}, True
    elif cls is ModuleType:
        if is_programs(thing.__name__):
            yield vars(thing), True
    elif not named.name or ((kinds[cls].may_be_model or kinds[cls].is_record) and not kinds[cls].is_module):
        yield state_of(thing), False
        for base in [base for base in cls.__mro__[:-1] if package_of(base) not in _WITH_VOCABULARIES]:
            members = {name: _unpatched(member) for name, member in list(vars(base).items())}
            yield members, is_programs(base.__module__)


def _unpatched(member: Any) -> object:
    """The function behind one of our descriptors, a static method or a class method."""
    member = state_of(member).get("original") if package_of(type(member)) == "graphprof" else member
    return member.__func__ if type(member) in (staticmethod, classmethod) else member


def variables_of(models: Iterable[object], kinds: Kinds) -> list[Named]:
    """The local variables of the functions that have called graphprof are left out: those collect its runs' results."""
    found = [named for named in named_containers(models, kinds) if named.is_variable]
    callers: set[str] = set()
    frame = inspect.currentframe() if found else None
    while frame:
        callers.update(frame.f_code.co_cellvars if is_programs(frame.f_globals.get("__name__", "")) else ())
        frame = frame.f_back
    return [named for named in found if named.name not in callers]
