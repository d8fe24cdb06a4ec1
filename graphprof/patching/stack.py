"""The wrappers on one method of one object. Several profilers may each have one there."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType

from graphprof.tracing.objects import Function, Ref, ref

# Takes a function, and its first argument if it is a method. Gives the wrapper.
Wrap = Callable[[Function, Ref | None], Function]


class Stack:
    """Its subclasses differ in where they put the wrapped method."""

    __slots__ = ("__weakref__", "_function", "_owner", "wraps")

    def __init__(self, method: Function) -> None:
        self.wraps: list[Wrap] = []  # Innermost first.
        self._function, self._owner = method, None
        if type(method) is MethodType:
            self._function, self._owner = method.__func__, ref(method.__self__)

    def add(self, wrap: Wrap) -> None:
        self.wraps.append(wrap)
        self._install()

    def remove(self, wrap: Wrap) -> None:
        self.wraps.remove(wrap)
        if self.wraps:
            self._install()
        else:
            self._uninstall()

    def _wrapped(self) -> Function:
        function = self._function
        for wrap in self.wraps:
            function = wrap(function, self._owner)
        return function

    def _bound(self) -> Function:
        return self._wrapped() if self._owner is None else MethodType(self._wrapped(), self._owner())

    def _install(self) -> None:
        raise NotImplementedError

    def _uninstall(self) -> None:
        raise NotImplementedError
