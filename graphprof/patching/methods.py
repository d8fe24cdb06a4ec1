"""Putting a wrapper on one method of one object, in the way that suits the object, and taking it off again."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from graphprof.patching.classes import class_stack
from graphprof.patching.instances import InstanceStack, instance_stack
from graphprof.patching.stack import Wrap
from graphprof.patching.standins import StandIn, stand_in_stack
from graphprof.tracing.objects import Ref, is_module_class, is_mutable_class, method_of, ref, state_of

_COPY_HOOKS = ("__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")


class Patch:
    """It does not keep the patched object alive."""

    __slots__ = ("_stack", "_wrap", "can_be_displaced")

    def __init__(self, stack: Ref, wrap: Wrap) -> None:
        self._stack, self._wrap = stack, wrap
        self.can_be_displaced = type(stack()) is InstanceStack
        stack().add(wrap)

    def is_displaced(self) -> bool:
        stack = self._stack()
        return type(stack) is InstanceStack and not stack.is_in_place()

    def remove(self) -> None:
        if (stack := self._stack()) is not None:
            stack.remove(self._wrap)


@lru_cache(maxsize=256)
def _takes_instance_patch(cls: type) -> bool:
    """A module that copies itself its own way would take an instance's patch along."""
    if not is_module_class(cls):
        return not is_mutable_class(cls) and cls.__dictoffset__ != 0
    return all(getattr(cls, hook, None) is getattr(object, hook, None) for hook in _COPY_HOOKS)


def patch(
    holder: object, name: str, wrap: Wrap, *, on_class: bool = False, is_needless: Callable[[], bool] | None = None
) -> Patch | None:
    """Put a wrapper on `holder.name`. Gives None if the object does not offer that method.

    on_class: leave even a torch module's own state as it is, if that can be done.
    is_needless: tells when the wrapper would only pass the call on.
    """
    if type(holder) is StandIn:
        return Patch(ref(stand_in_stack(holder)), wrap)
    if not callable(method := method_of(holder, name)):
        return None
    cls: type = type(holder)
    state = state_of(holder)
    is_own = name != "__call__" and state.get(name) is method
    if is_own and type(method) is StandIn:
        return patch(method, "__call__", wrap)
    on_instance = is_module_class(cls) if is_own else name != "__call__" and not on_class
    if on_instance and _takes_instance_patch(cls):
        return Patch(ref(instance_stack(holder, name, method)), wrap)
    if is_own:
        stand_in = state[name] = StandIn(method)
        stand_in_stack(stand_in).home = ref(holder), name
        return patch(stand_in, "__call__", wrap)
    stack = class_stack(holder, name, method)
    stack.is_needless = None if stack.wraps else is_needless
    return Patch(lambda: stack, wrap)
