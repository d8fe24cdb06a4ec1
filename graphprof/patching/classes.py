"""Patching one object through its class, which leaves its state clean for whatever copies, compares or saves it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from graphprof.patching.compilers import has_checked_parts, is_being_compiled, never_compile, traceable_binding
from graphprof.patching.process import MISSING, restore
from graphprof.patching.stack import Stack
from graphprof.tracing.objects import Function, is_mutable_class, pickled_as, ref
from graphprof.tracing.torchstate import compiling_test


class _Descriptor:
    """Gives patched instances their wrapper, and all others what they got before."""

    def __init__(self, cls: type, name: str) -> None:
        self.cls, self.name, self.compiling = cls, name, compiling_test()
        never_compile(_Descriptor.__get__.__code__, nor_its_callees=True)
        self.traceable_binding = traceable_binding()
        self.original: Any = vars(cls).get(name, MISSING)
        self.stacks: dict[int, ClassStack] = {}  # By the id of the instance.

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        compiling = self.compiling
        if compiling():
            if type(self.original) is FunctionType and instance is not None:
                return self.traceable_binding(self.original, instance)
        elif (stack := self.stacks.get(id(instance))) is not None:
            bind = stack.bind
            return bind(instance)
        if self.original is MISSING:
            return getattr(super(self.cls, owner if instance is None else instance), self.name)
        get = getattr(type(self.original), "__get__", None)
        return get(self.original, instance, owner) if get else self.original

    def __reduce__(self) -> tuple[object, ...]:
        # cloudpickle copies a script's classes member by member, to processes that have no profiler.
        inherited = (vars(base)[self.name] for base in self.cls.__mro__[1:] if self.name in vars(base))
        return pickled_as(next(inherited, None) if self.original is MISSING else self.original)


class _CallDescriptor(_Descriptor):
    """Dynamo compiles the call of an object only through a function, so to dynamo this is the one that it hides."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType if is_being_compiled() else _CallDescriptor

    def __getattr__(self, name: str) -> object:
        return getattr(self.original, name)


class ClassStack(Stack):
    __slots__ = ("_descriptor", "_holder", "_key", "_method", "bind", "is_needless")
    bind: Callable[[object], Function]

    def __init__(self, descriptor: _Descriptor, holder: object, method: Function) -> None:
        super().__init__(method)
        # Only a method of the holder itself would keep it alive. That one is bound anew on each use.
        self._method = None if type(method) is MethodType and method.__self__ is holder else method
        self._descriptor, self._key = descriptor, id(holder)
        self._holder = ref(holder, partial(descriptor.stacks.pop, self._key))
        self.is_needless: Callable[[], bool] | None = None  # Tells when a lone wrapper would only pass the call on.

    def _install(self) -> None:
        if self._method is not None:
            self.bind = staticmethod(self._bound()).__get__
        elif (is_needless := self.is_needless) and len(self.wraps) == 1:
            function, wrapper = self._function, self._wrapped()
            self.bind = lambda holder: MethodType(function if is_needless() else wrapper, holder)
        else:
            self.bind = self._wrapped().__get__
        descriptor = self._descriptor
        if self._holder() is not None:
            descriptor.stacks[self._key] = self
        if vars(descriptor.cls).get(descriptor.name, MISSING) is descriptor.original:
            type.__setattr__(descriptor.cls, descriptor.name, descriptor)

    def _uninstall(self) -> None:
        descriptor = self._descriptor
        if descriptor.stacks.get(self._key) is self:
            del descriptor.stacks[self._key]
        self._holder = lambda: None
        if not descriptor.stacks:
            restore(descriptor.cls, descriptor.name, descriptor, descriptor.original)


def class_stack(holder: object, name: str, method: Function) -> ClassStack:
    """The descriptor goes where the method is defined, unless that class cannot change or is every module's."""
    cls = next((base for base in type(holder).__mro__ if name in vars(base)), object)
    if not is_mutable_class(cls) or cls.__module__ == "torch.nn.modules.module":
        cls = type(holder)
    if not is_mutable_class(cls):
        raise TypeError(f"cannot patch {cls.__name__}.{name}, a built-in: call it inside profiler.section(name)")
    descriptor: Any = vars(cls).get(name)
    if not issubclass(type(descriptor), _Descriptor):
        is_call = name == "__call__" and type(descriptor) is FunctionType and not has_checked_parts(descriptor)
        descriptor = (_CallDescriptor if is_call else _Descriptor)(cls, name)
    return descriptor.stacks.get(id(holder)) or ClassStack(descriptor, holder, method)
