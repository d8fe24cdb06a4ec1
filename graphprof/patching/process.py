"""Patches that apply to the whole process. Each gives a function that undoes it."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TypeVar

from graphprof.tracing.objects import Function

T = TypeVar("T")
Undo = Callable[[], None]
lock = threading.RLock()  # Held while anything is patched or unpatched.
MISSING = object()
_SHALLOW, _FRAMES_PER_LEVEL = 32, 6

with suppress(AttributeError):  # Windows does not fork.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def restore(home: type | ModuleType, name: str, ours: object, original: object) -> None:
    """Leave alone what someone else has put on top. Our wrapper below it passes calls on."""
    if vars(home).get(name) is ours:
        setter = type if isinstance(home, type) else ModuleType  # A metaclass may forbid assignment.
        if original is MISSING:
            setter.__delattr__(home, name)
        else:
            setter.__setattr__(home, name, original)


def patch_everywhere(home: type | ModuleType, name: str, wrap: Callable[[Function], Function]) -> Undo:
    """Replace a function of a module, or a method for every instance of a class."""
    original, ours = vars(home).get(name, MISSING), wrap(getattr(home, name))
    setattr(home, name, ours)
    return lambda: restore(home, name, ours, original)


class Shared:
    """Patches that go on with their first user, and come off with their last."""

    def __init__(self, apply: Callable[[], Sequence[Undo]]) -> None:
        self._apply, self._users = apply, 0
        self._applied = ExitStack()

    def use(self) -> Undo:
        with lock:
            if not self._users:
                for undo in self._apply():
                    self._applied.callback(undo)
            self._users += 1
        return self._release

    def use_for(self, observers: list[T], observer: T) -> Undo:
        """For patches that tell some `observers`. This one is among them from before they go on."""
        observers.append(observer)
        release = self.use()

        def undo() -> None:
            observers.remove(observer)
            release()

        return undo

    def _release(self) -> None:
        with lock:
            self._users -= 1
            if not self._users:
                self._applied.close()


def when_imported(name: str, patch: Callable[[ModuleType], Undo]) -> Undo:
    """Patch a module now, or as soon as the program imports it."""
    if name in sys.modules:
        return patch(sys.modules[name])
    finder = _ImportWatcher(name, patch)
    sys.meta_path = [finder, *sys.meta_path]  # A new list, since another thread may be going through the old one.
    return finder.undo


class _ImportWatcher:
    def __init__(self, name: str, patch: Callable[[ModuleType], Undo]) -> None:
        self._name, self._patch = name, patch
        self._undo: Undo | None = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None and (loader := spec.loader) is not None:

            def exec_module(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                loader.exec_module(module)
                with lock:
                    if self in sys.meta_path:
                        self.undo()
                        self._undo = self._patch(module)

            vars(loader)["exec_module"] = exec_module
        return spec

    def undo(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        if self._undo:
            self._undo()


def raise_recursion_limit(depth: int) -> Undo:
    """Wrappers take stack frames, which must not push a deep model over the limit."""
    extra = _FRAMES_PER_LEVEL * depth if depth > _SHALLOW else 0

    def change(amount: int) -> None:
        with suppress(RecursionError, ValueError):  # The program has lowered the limit since.
            if amount:
                sys.setrecursionlimit(sys.getrecursionlimit() + amount)

    change(extra)
    return lambda: change(-extra)
