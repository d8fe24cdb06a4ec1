"""Patching an instance, which suits torch modules: it is the quickest way, and no other module is touched."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

from graphprof.patching.process import MISSING
from graphprof.patching.stack import Stack
from graphprof.tracing.objects import Function


class InstanceStack(Stack):
    __slots__ = ("holder", "name", "own", "value")

    def __init__(self, holder: Any, name: str, method: Function) -> None:
        super().__init__(method)
        self.holder, self.name = holder, name
        self.own = self.value = holder.__dict__.get(name, MISSING)  # What it held before, and what we put there.

    def is_in_place(self) -> bool:
        """Whether nobody has put another method over it."""
        return self.holder.__dict__.get(self.name, MISSING) is self.value

    def _install(self) -> None:
        if self.is_in_place():
            self.value = self.holder.__dict__[self.name] = self._bound()

    def _uninstall(self) -> None:
        state = self.holder.__dict__
        self.restore(state)
        stacks = state.get("__getstate__")
        if type(stacks) is _Stacks and self in stacks:
            stacks.remove(self)
            if not stacks:
                stacks.strip(state)

    def restore(self, state: dict[str, object]) -> None:
        """Leave alone what someone else has put on top. Our wrapper below it passes calls on."""
        if state.get(self.name) is self.value:
            if self.own is MISSING:
                del state[self.name]
            else:
                state[self.name] = self.own


class _Stacks(list[InstanceStack]):
    """Sits on a patched instance as its `__getstate__`, and keeps the patches out of copies."""

    __slots__ = ()

    def __call__(self) -> object:
        holder = self[0].holder
        state = getattr(type(holder), "__getstate__", vars)(holder)
        return self.strip(state.copy()) if isinstance(state, dict) else state

    def __deepcopy__(self, memo: dict[int, Any]) -> _Stacks:
        """For a module that got a `__deepcopy__` after it was patched. The copy's wrappers pass calls on."""
        twins = memo[id(self)] = _Stacks()
        for stack in self:
            value = deepcopy(stack.value, memo)
            twins.append(twin := InstanceStack(deepcopy(stack.holder, memo), stack.name, value))
            twin.own, twin.value = stack.own if stack.own is MISSING else deepcopy(stack.own, memo), value
        return twins

    def replicate(self) -> object:
        holder = self[0].holder
        replica = type(holder)._replicate_for_data_parallel(holder)
        self.strip(replica.__dict__)
        return replica

    def strip(self, state: dict[str, object]) -> dict[str, object]:
        for stack in reversed(self):
            stack.restore(state)
        state.pop("__getstate__", None)
        state.pop("_replicate_for_data_parallel", None)
        return state


def unpatched(state: dict[str, Any]) -> dict[str, Any]:
    """An instance's attributes as they would be without patches. It may be the given dict itself."""
    stacks = state.get("__getstate__")
    return stacks.strip(state.copy()) if type(stacks) is _Stacks else state


def instance_stack(holder: Any, name: str, method: Function) -> InstanceStack:
    state = holder.__dict__
    if type(stacks := state.get("__getstate__")) is not _Stacks:
        stacks = _Stacks()
    for stack in stacks:
        if stack.name == name and stack.value is method:
            return stack
    stacks.append(stack := InstanceStack(holder, name, method))
    state["__getstate__"], state["_replicate_for_data_parallel"] = stacks, stacks.replicate
    return stack
