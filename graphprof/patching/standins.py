"""Stand-ins for callables that are kept as values, where no patch on their object or class would be passed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

from graphprof.patching.disguise import unwrapped
from graphprof.patching.stack import Stack
from graphprof.tracing.objects import Function, Ref, builtin_base, pickled_as, state_of


class StandInStack(Stack):
    __slots__ = ("call", "home", "original")

    def __init__(self, original: Function) -> None:
        super().__init__(original)
        self.call = self.original = original
        self.home: tuple[Ref, str] | None = None  # The attribute to give back when the last wrapper is off.

    def _install(self) -> None:
        self.call = self._bound()

    def _uninstall(self) -> None:
        self.call = self.original
        if self.home is not None:
            state, name = state_of(self.home[0]()), self.home[1]
            if type(state.get(name)) is StandIn and state[name]._stack is self:
                state[name] = self.original


class _OfTheOriginal(str):
    """For `__doc__` and `__module__`, which every class has, so that `__getattr__` is never asked."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: StandIn | None, owner: type) -> str:
        return self if instance is None else getattr(instance._stack.original, self.name)


class StandIn:
    # It acts as its original does, even to `inspect`. A copy or a pickle of it is the original.
    __slots__ = ("__dict__", "__weakref__", "_stack")
    __doc__, __module__ = _OfTheOriginal(), _OfTheOriginal(__name__)

    def __new__(cls, original: Any, *owner: object) -> Any:
        # `WeakMethod` binds again through the type of what it was given.
        return MethodType(original, *owner) if owner else super().__new__(cls)

    def __init__(self, original: Function) -> None:
        self._stack = StandInStack(original)
        self.__dict__ = dict(state_of(getattr(original, "__func__", original)))

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._stack.call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._stack.original)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stack.original, name)

    def __eq__(self, other: object) -> bool:
        own, other = self._stack.original, original_of(other)
        if type(own) is MethodType and type(other) is MethodType:  # One of them may have been bound to a wrapper.
            return own.__self__ is other.__self__ and unwrapped(own.__func__)[0] is unwrapped(other.__func__)[0]
        return own == other

    def __hash__(self) -> int:
        return hash(self._stack.original)

    def __repr__(self) -> str:
        return repr(self._stack.original)

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(self._stack.original)


def original_of(thing: Any) -> Any:
    return thing._stack.original if type(thing) is StandIn else thing


def stand_in_stack(stand_in: StandIn) -> StandInStack:
    return stand_in._stack


class KeptMethods:
    """Where one model keeps bound methods, directly or in tuples."""

    def __init__(self) -> None:
        self.places: list[tuple[Any, Hashable]] = []  # A list, a deque, a dict or an object's `__dict__`, and a key.
        self.partials: list[Any] = []
        self.tuples: dict[int, tuple[object, ...]] = {}

    def __bool__(self) -> bool:
        return bool(self.places or self.partials)

    def place_stand_ins(self, wanted: Callable[[MethodType], object]) -> list[StandIn]:
        """Give each `wanted` method a stand-in, unless it has one."""
        stand_ins = []

        def change(kept: Any) -> object:
            if type(method := original_of(kept)) is not MethodType or not wanted(method):
                return kept
            stand_ins.append(kept if type(kept) is StandIn else StandIn(kept))
            return stand_ins[-1]

        self._rewrite(change)
        return stand_ins

    def remove_stand_ins(self) -> None:
        """Those that no profiler has a wrapper on."""
        self._rewrite(lambda kept: kept if type(kept) is StandIn and kept._stack.wraps else original_of(kept))

    def _changed(self, change: Callable[[Any], object], item: Any) -> object:
        if type(item) is MethodType or type(item) is StandIn:
            return change(item)
        if id(item) not in self.tuples:
            return item
        parts = [self._changed(change, part) for part in item]
        return item if all(map(operator.is_, parts, item)) else tuple.__new__(type(item), parts)

    def _rewrite(self, change: Callable[[Any], object]) -> None:
        changed = partial(self._changed, change)
        for call in self.partials:
            call.__setstate__((changed(call.func), changed(call.args), call.keywords, vars(call)))
        for container, key in self.places:
            base = builtin_base(container)
            with suppress(LookupError):  # Another thread may have changed it.
                if (new := changed(old := base.__getitem__(container, key))) is not old:
                    base.__setitem__(container, key, new)
