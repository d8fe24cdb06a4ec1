"""The dicts that a model's code can name: its attributes, and also globals, class attributes and closures.

Those last three are the program's, and are only read: a cache there looks just like results that it collects.
"""

from __future__ import annotations

import functools
import gc
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from graphprof.discovery.adapters import package_of
from graphprof.discovery.captured import captured
from graphprof.discovery.kinds import Kinds
from graphprof.patching.instances import unpatched
from graphprof.patching.standins import original_of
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


def named_dicts(models: Iterable[object], kinds: Kinds) -> Iterator[Named]:
    reached = [Named("", model) for model in models]
    seen = {id(named.thing) for named in reached}
    for named in islice(reached, _MOST_SEARCHED):
        if package_of(cls := type(named.thing)) in _WITH_VOCABULARIES:
            continue
        if issubclass(cls, dict):
            yield from () if named.name.startswith("__") else [named]
            continue
        for members in _namespaces(named, kinds):
            for name, member in list(members.items()):
                if type(member) not in SCALARS and id(member) not in seen:
                    seen.add(id(member))
                    reached.append(Named(name, member))


def _namespaces(named: Named, kinds: Kinds) -> Iterator[Mapping[str, object]]:
    """The names that something gives access to."""
    cls = type(thing := named.thing)
    if cls is _MEMOIZED:
        own = getattr(thing, "__name__", named.name)
        yield from ({own if own.isidentifier() else named.name: part} for part in gc.get_referents(thing)[-8:])
    elif cls is FunctionType:
        yield captured(thing)
        if "__wrapped__" in vars(thing):  # A decorator may keep a cache.
            yield vars(thing)
            if is_programs(thing.__globals__.get("__name__")):
                cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
                yield {name: value for name, cell in cells for value in gc.get_referents(cell)}
    elif cls is ModuleType:
        if is_programs(thing.__name__):
            yield vars(thing)
    elif not named.name or ((kinds[cls].may_be_model or kinds[cls].is_record) and not kinds[cls].is_module):
        yield {name: original_of(value) for name, value in list(unpatched(state_of(thing)).items())}
        for base in [base for base in cls.__mro__[:-1] if package_of(base) not in _WITH_VOCABULARIES]:
            yield {name: _function_of(member) for name, member in list(vars(base).items())}


def _function_of(member: Any) -> object:
    """The function behind one of our descriptors, a static method or a class method."""
    member = state_of(member).get("original") if package_of(type(member)) == "graphprof" else member
    return member.__func__ if type(member) in (staticmethod, classmethod) else member
