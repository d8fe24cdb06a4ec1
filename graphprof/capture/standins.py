"""Stand-ins for bound methods in lists, dicts, tuples and partials, where there is no attribute to patch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any, ClassVar

from graphprof.capture.disguise import unwrapped
from graphprof.capture.kinds import builtin_base
from graphprof.capture.patching import Undo

_MAX_NESTING = 8


class StandIn:
    """Acts as its method does, even to `inspect`. A copy or a pickle of it is the method itself."""

    def __init__(self, method: MethodType) -> None:
        self.method = self.patched = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.patched(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MethodType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.method, name)

    def __eq__(self, other: Any) -> bool:
        same_model = isinstance(other, MethodType) and other.__self__ is self.method.__self__
        return same_model and unwrapped(other)[0] is unwrapped(self.method)[0]

    def __hash__(self) -> int:
        return hash(self.method)

    def __repr__(self) -> str:
        return repr(self.method)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.method], 0)


def _parts(item: Any) -> tuple[Any, ...]:
    """What an item holds, if it cannot be changed in place but can be built again."""
    if type(item) is partial:
        return item.func, *item.args, *item.keywords.values()
    return item if type(item) is tuple or (issubclass(type(item), tuple) and "_fields" in vars(type(item))) else ()


def _methods_in(item: Any, depth: int = 0) -> Iterator[Any]:
    if type(item) in (MethodType, StandIn):
        yield item
    for part in _parts(item) if depth < _MAX_NESTING else ():
        yield from _methods_in(part, depth + 1)


def _with_stand_ins(item: Any, depth: int = 0) -> Any:
    if type(item) is MethodType:
        return StandIn(item)
    if not any(type(method) is MethodType for method in _methods_in(item, depth)):
        return item
    parts = [_with_stand_ins(part, depth + 1) for part in _parts(item)]
    if type(item) is not partial:
        return tuple.__new__(type(item), parts)
    named = 1 + len(item.args)
    twin = partial(parts[0], *parts[1:named], **dict(zip(item.keywords, parts[named:], strict=True)))
    vars(twin).update(vars(item))
    return twin


def _slots(container: Any) -> list[tuple[Any, Any]]:
    base = builtin_base(container)
    return list(dict.items(container) if base is dict else enumerate(base.__iter__(container)))


class Swap:
    """The stand-ins in one list, deque or dict. Profilers share them, and the last puts the originals back."""

    _all: ClassVar[dict[int, Swap]] = {}

    def __init__(self, container: Any) -> None:
        self._container = container
        self._originals: dict[int, tuple[Any, Any]] = {}  # With what replaced each, by its id.
        self._users: set[int] = set()

    @classmethod
    def place(
        cls, container: Any, is_state: bool, wanted: Callable[[MethodType], Any], user: int, undo: list[Undo]
    ) -> list[StandIn]:
        """Give each `wanted` method a stand-in. An object's own state needs them only inside its values."""
        swap, stand_ins = cls._all.get(id(container)) or cls(container), list[StandIn]()
        for key, item in _slots(container):
            methods = [] if is_state and type(item) is MethodType else _methods_in(item)
            if any(wanted(method.method if type(method) is StandIn else method) for method in methods):
                if user not in swap._users:
                    undo.append(partial(swap._leave, user))
                    swap._users.add(user)
                    cls._all[id(container)] = swap
                if (twin := _with_stand_ins(item)) is not item:
                    swap._originals[id(twin)] = item, twin
                    swap._replace(key, item, twin)
                stand_ins += _methods_in(twin)
        return stand_ins

    def _replace(self, key: Any, old: Any, new: Any) -> None:
        base = builtin_base(self._container)
        with suppress(LookupError):  # Another thread may have changed it.
            if base.__getitem__(self._container, key) is old:
                base.__setitem__(self._container, key, new)

    def _leave(self, user: int) -> None:
        self._users.discard(user)
        if not self._users:
            del self._all[id(self._container)]
            for key, item in _slots(self._container):
                if id(item) in self._originals:
                    self._replace(key, item, self._originals[id(item)][0])
