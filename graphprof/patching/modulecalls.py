"""Being told of each call of any torch module, just before it looks up its `forward`.

Every call first reads the module's `_compiled_call_impl`, so a descriptor there sees it and adds no frame around it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from graphprof.patching.compilers import around_compiles, is_checked, never_compile
from graphprof.patching.process import Shared, Undo, lock, when_imported
from graphprof.tracing.torchstate import compiling_test

Observer = Callable[[Any], None]

_NAME, _MODULES = "_compiled_call_impl", "torch.nn.modules.module"
_observers: list[Observer] = []
_compiles: list[None] = []  # An entry for each that is in progress.


class _Observed:
    """Not a `property`, which torch.jit.script would try to compile."""

    def __init__(self) -> None:
        self._compiling = compiling_test()
        never_compile(_Observed.__get__.__code__, nor_its_callees=True)

    def __get__(self, module: Any, owner: type | None = None) -> object:
        if module is None:
            return None
        if not self._compiling():
            for observer in _observers:
                observer(module)
        return module.__dict__.get(_NAME)

    def __set__(self, module: Any, call: object) -> None:
        module.__dict__[_NAME] = call

    def __delete__(self, module: Any) -> None:
        module.__dict__.pop(_NAME, None)


def _update() -> None:
    """Compiled code that has seen the attribute would compile again if it changed, so it must only ever see None."""
    with lock:
        if cls := getattr(sys.modules.get(_MODULES), "Module", None):
            setattr(cls, _NAME, _Observed() if _observers and not _compiles and not is_checked(_NAME) else None)


@contextmanager
def _hidden() -> Iterator[None]:
    _compiles.append(None)
    _update()
    try:
        yield
    finally:
        _compiles.pop()


def _install(modules: ModuleType) -> Undo:
    _update()
    return _update


_patches = Shared(lambda: [around_compiles(_hidden), when_imported(_MODULES, _install)])


def observe(observer: Observer) -> Undo:
    """It is told nothing while compiled code would notice, nor after a compile until `resume` is called."""
    return _patches.use_for(_observers, observer)


def resume() -> None:
    if (cls := getattr(sys.modules.get(_MODULES), "Module", None)) and vars(cls)[_NAME] is None:
        _update()
