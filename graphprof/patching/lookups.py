"""Being told when a runtime's model is about to be called, just before the program looks up the method."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from graphprof.patching.process import Shared, Undo, patch_everywhere, when_imported
from graphprof.tracing.objects import Function

Observer = Callable[[Any], None]

_observers: list[Observer] = []


def _announcing(entries: tuple[str, ...], original: Function) -> Function:
    def look_up(model: object, name: str) -> object:
        for observer in _observers[:] if name.startswith(entries) else ():
            observer(model)
        return original(model, name)

    return look_up


def _install(name: str, entries: tuple[str, ...], package: ModuleType) -> Undo:
    if not isinstance(cls := vars(package).get(name), type):  # It is still being imported.
        return lambda: None
    return patch_everywhere(cls, "__getattribute__", partial(_announcing, entries))


def _install_all() -> list[Undo]:
    runtimes = import_module("graphprof.integrations").RUNTIMES
    return [when_imported(package, partial(_install, *what)) for package, what in runtimes.items()]


_patches = Shared(_install_all)


def observe(observer: Observer) -> Undo:
    return _patches.use_for(_observers, observer)
