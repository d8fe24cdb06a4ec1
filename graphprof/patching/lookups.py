"""Being told when a runtime's model is about to be called, just before the program looks up the method."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from graphprof.patching.process import Shared, Undo, patch_everywhere, when_imported
from graphprof.tracing.objects import Function

Observer = Callable[[Any], None]

# By package: the class, and how the names of its entries begin. They run no torch op that would give them away.
_RUNTIMES = {
    "onnxruntime": ("InferenceSession", ("run",)),
    "xgboost": ("Booster", ("predict", "inplace_predict")),
    "lightgbm": ("Booster", ("predict",)),
}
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


_patches = Shared(lambda: [when_imported(name, partial(_install, *what)) for name, what in _RUNTIMES.items()])


def observe(observer: Observer) -> Undo:
    _observers.append(observer)
    release = _patches.use()

    def undo() -> None:
        _observers.remove(observer)
        release()

    return undo
