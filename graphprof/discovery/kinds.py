"""Telling models from everything else by their class, without running any of an object's code."""

from __future__ import annotations

import enum
import gc
import logging
import sys
from collections import UserDict, UserList
from itertools import filterfalse
from types import MemberDescriptorType, SimpleNamespace

from graphprof.discovery.adapters import ENTRIES, Adapter, adapter_for, package_of
from graphprof.patching.standins import original_of
from graphprof.tracing.objects import (
    COLLECTIONS,
    SCALARS,
    class_attribute,
    is_method,
    is_module_class,
    is_mutable_class,
    state_of,
)

_COMMON_NAMES = {"__call__", "encode", "decode", "transform", "stream", "invoke"}
_DATA_PACKAGES = {"graphprof", "jinja2", "numpy", "pandas", "polars", "pyarrow", "scipy", "torch", "xarray"}
_NEVER_MODELS = (str, bytes, type, enum.Enum, BaseException, logging.Logger, logging.Handler)
_HELPER_SUFFIXES = ("Config", "Logger", "Settings")
_MODULE_STATE = frozenset(
    """training _parameters _buffers _modules _non_persistent_buffers_set _is_full_backward_hook
    _backward_hooks _backward_pre_hooks _forward_hooks _forward_hooks_with_kwargs _forward_hooks_always_called
    _forward_pre_hooks _forward_pre_hooks_with_kwargs _state_dict_hooks _state_dict_pre_hooks
    _load_state_dict_pre_hooks _load_state_dict_post_hooks __getstate__ _replicate_for_data_parallel
    _all_fsdp_states""".split()  # noqa: SIM905
)
# These modules only hold a quantized layer's weights, though they define `forward`.
_PACKED_WEIGHTS = {"LinearPackedParams", "EmbeddingPackedParams"}
_FUNCTION_HOMES = ("builtins", "functools", "asgiref")


def _is_kernel_function(cls: type) -> bool:
    return package_of(forward := getattr(cls, "forward", None)) == "kernels" and ".Func." in repr(forward)


class Kind:
    """What discovery needs to know of one class."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        adapter = adapter_for(cls)
        self.adapter, self.is_adapted = adapter or Adapter(), adapter is not None
        self.is_module = is_module_class(cls)
        self.is_collection = issubclass(cls, COLLECTIONS)
        self.is_record = (
            cls is SimpleNamespace
            or issubclass(cls, UserDict | UserList)
            or class_attribute(cls, "__dataclass_fields__") is not None
        )
        foreign = package_of(cls) in _DATA_PACKAGES or package_of(cls) in sys.stdlib_module_names
        self.may_be_model = (self.is_module or adapter is not None or cls is SimpleNamespace) or (
            is_mutable_class(cls) and not foreign and not issubclass(cls, _NEVER_MODELS)
        )
        usual = [name for name in ENTRIES if name not in self.adapter.non_entries]
        self.entry_names = tuple(dict.fromkeys((*usual, *self.adapter.entries)))
        members: dict[str, object] = {}
        self.slots: dict[str, MemberDescriptorType] = {}
        wanted = {*self.entry_names, "configuration_key", "model_dependencies", "__slots__"}
        for base in cls.__mro__[-2::-1] if self.may_be_model or self.is_record else ():
            own = base.__dict__
            members.update({name: own[name] for name in own.keys() & wanted})
            if "__slots__" in own:
                self.slots.update({name: slot for name, slot in own.items() if type(slot) is MemberDescriptorType})
        self.entries = [name for name in self.entry_names if name in members and self._enters(name, members[name])]
        self.class_state = {
            name: members[name] for name in ("configuration_key", "model_dependencies") if name in members
        }
        names = {base.__name__ for base in cls.__mro__} if self.is_module else set()
        self.is_compiled = bool(names & {"OptimizedModule", "ScriptModule"})
        self.rewrites_forward = "GraphModule" in names  # Whenever it is pickled or edited.
        # transformers keeps some functions as modules of `kernels`, whose `forward` loops if it is not the class's own.
        if (
            names & _PACKED_WEIGHTS
            or (self.is_module and _is_kernel_function(cls))
            or not (is_mutable_class(cls) or cls.__dictoffset__)
        ):
            self.entries = []
        elif self.is_compiled:
            self.entries = ["__call__"] if "ScriptModule" in names else ["__call__", "forward"]
        self.is_layer = self.is_module and not (adapter or self.is_collection or self.class_state)
        self.is_surely_model = self.is_module or adapter is not None or not _COMMON_NAMES.issuperset(self.entries)

    def _enters(self, name: str, member: object) -> bool:
        if name == "__call__":
            # The `__call__` of torch's and transformers' modules adds nothing to `forward`.
            usual = self.is_module and package_of(self.cls.__call__) in ("torch", "transformers")
            return not usual and not self.cls.__name__.endswith(_HELPER_SUFFIXES) and is_method(member)
        return is_method(member) and getattr(member, "__name__", "") != "_forward_unimplemented"

    def entries_of(self, thing: object) -> list[str]:
        """The class's entry methods, and those that the object holds as plain attributes."""
        if not self.may_be_model or self.is_compiled or (self.is_module and self.entries):
            return self.entries
        state = state_of(thing)
        # A callable object under an entry's name is a sub-model, as in `self.transform = Normalize()`.
        held = [
            name
            for name in self.entry_names
            if callable(own := state.get(name))
            and name != "__call__"
            and name not in self.entries
            and package_of(type(original_of(own))) in _FUNCTION_HOMES
        ]
        return self.entries + held

    def attributes(self, thing: object) -> list[tuple[str, object]]:
        """The attributes that might hold something."""
        state = state_of(thing)
        if self.is_module:  # What the collector does not track, such as a tuple of sizes, holds no model.
            names = list(filterfalse(_MODULE_STATE.__contains__, state))
            found = [(name, value) for name in names if gc.is_tracked(value := state.get(name))]
        else:
            found = [(name, value) for name, value in state.copy().items() if type(value) not in SCALARS]
        for name, slot in self.slots.items():
            try:
                found.append((name, slot.__get__(thing)))
            except AttributeError:
                continue
        return found


class Kinds(dict[type, Kind]):
    def __missing__(self, cls: type) -> Kind:
        return self.setdefault(cls, Kind(cls))
