"""Stand-ins for bound methods in lists, dicts, tuples and partials, where there is no attribute to patch."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

from graphprof.capture.disguise import unwrapped
from graphprof.capture.kinds import builtin_base, keyed_items, state_of


class Socket:
    """Has the attribute that takes a stand-in's patches."""

    def __init__(self, method: MethodType) -> None:
        self.call = method


class _OfTheMethod(str):
    """For `__doc__` and `__module__`, which every class has, so that `__getattr__` is never asked."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else getattr(instance._method, self.name)


class StandIn:
    # It acts as its method does, even to `inspect`. A copy or a pickle of it is the method itself.
    __slots__ = ("__dict__", "__weakref__", "_method", "_socket")
    __doc__, __module__ = _OfTheMethod(), _OfTheMethod(__name__)
    _method: MethodType
    _socket: Socket

    def __new__(cls, method: Any, *model: Any) -> Any:
        if model:  # `WeakMethod` binds again through the type of what it was given.
            return MethodType(method, *model)
        self = super().__new__(cls)
        self._method, self._socket = method, Socket(method)
        self.__dict__ = dict(state_of(method.__func__))
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._socket.call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MethodType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)

    def __eq__(self, other: Any) -> bool:
        same_model = isinstance(other, MethodType) and other.__self__ is self._method.__self__
        return same_model and unwrapped(other)[0] is unwrapped(self._method)[0]

    def __hash__(self) -> int:
        return hash(self._method)

    def __repr__(self) -> str:
        return repr(self._method)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._method], 0)


class Kept:
    """Where one model keeps bound methods."""

    def __init__(self) -> None:
        self.attributes: list[tuple[Any, str, MethodType]] = []  # These take a patch where they are.
        self.states: list[dict[str, Any]] = []  # Of objects that keep one inside an attribute's value.
        self.containers: list[tuple[Any, int]] = []  # With how many items were searched.
        self.partials: list[partial[Any]] = []
        self.tuples: dict[int, tuple[Any, ...]] = {}

    def __bool__(self) -> bool:
        return bool(self.attributes or self.states or self.containers or self.partials)

    def place_stand_ins(self, wanted: Callable[[MethodType], Any]) -> list[tuple[Socket, MethodType]]:
        """Give each `wanted` method a stand-in, unless another profiler has."""
        sockets = []

        def change(method: Any) -> Any:
            if not wanted(method._method if type(method) is StandIn else method):
                return method
            stand_in = method if type(method) is StandIn else StandIn(method)
            sockets.append((stand_in._socket, stand_in._method))
            return stand_in

        self._rewrite(change)
        return sockets

    def remove_stand_ins(self) -> None:
        """Those that no profiler has a patch on."""
        self._rewrite(lambda m: m._method if type(m) is StandIn and m._socket.call is m._method else m)

    def _changed(self, change: Callable[[Any], Any], item: Any) -> Any:
        if type(item) is MethodType or type(item) is StandIn:
            return change(item)
        if id(item) not in self.tuples:
            return item
        parts = [self._changed(change, part) for part in item]
        if all(map(operator.is_, parts, item)):
            return item
        twin = tuple.__new__(type(item), parts)
        self.tuples[id(twin)] = twin
        return twin

    def _rewrite(self, change: Callable[[Any], Any]) -> None:
        changed = partial(self._changed, change)
        for call in self.partials:
            call.__setstate__((changed(call.func), changed(call.args), call.keywords, vars(call)))  # type: ignore[attr-defined]
        for state in self.states:
            for name, value in state.copy().items():
                if type(value) is not MethodType:
                    _replace(state, name, value, changed(value))
        for container, size in self.containers:
            for key, item in keyed_items(container, 0, size):
                _replace(container, key, item, changed(item))


def _replace(container: Any, key: Any, old: Any, new: Any) -> None:
    if new is not old:
        base = builtin_base(container)
        with suppress(LookupError):  # Another thread may have changed it.
            if base.__getitem__(container, key) is old:
                base.__setitem__(container, key, new)
