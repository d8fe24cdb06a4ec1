"""Ops that have been put off, and the placeholders that stand for their results.

A placeholder is a plain CPU tensor whose storage has a size and no memory, so no library takes it for a fake or traced
tensor. A kernel that reads one raises `NO_VALUES`. Running the tape gives every living placeholder its true values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C
CPU = torch.device("cpu")
NO_VALUES = "This tensor has no values, since graphprof runs the model on shapes alone: pass shapes_only=False."
IS_SUPPORTED = hasattr(_C, "_clear_storage_data_ptr_access_error_msg") and hasattr(UntypedStorage, "_swap_data_ptr_")


def map_leaves(kind: type, function: Callable[[Any], object], value: Any) -> Any:
    """Apply a function to all of one kind in an op's arguments or results."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_leaves(kind, function, item) for item in value])
    if type(value) is dict:
        return {key: map_leaves(kind, function, item) for key, item in value.items()}
    return value


def leaves(kind: type, value: object) -> list[Any]:
    found: list[Any] = []
    map_leaves(kind, found.append, value)
    return found


class Layout(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def over(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self[1:])


class _Memory:
    """What the tape has in place of a storage, which it must not keep alive: that would add to the peak."""

    def __init__(self, size: int, values: UntypedStorage | None) -> None:
        self.size, self.values = size, values


class _Operand(NamedTuple):
    memory: _Memory
    layout: Layout

    def read(self) -> Tensor:
        assert self.memory.values is not None
        return self.layout.over(self.memory.values)

    def take(self, result: Tensor) -> None:
        memory, storage = self.memory, result.untyped_storage()
        if Layout.of(result) == self.layout and storage.nbytes() == memory.size:
            memory.values = storage
        else:
            memory.values = UntypedStorage(memory.size)
            self.read().copy_(result)


class _Step(NamedTuple):
    op: Any
    arguments: Any  # The positional and the keyword ones, with an `_Operand` for each tensor.
    results: dict[int, _Operand]  # The new tensors, by their place among all that the op gives.
    changes: set[_Memory]  # Those of the results too.

    def run(self) -> None:
        args, kwargs = map_leaves(_Operand, _Operand.read, self.arguments)
        results = leaves(Tensor, self.op(*args, **kwargs))
        for place, operand in self.results.items():
            operand.take(results[place])


class Tape:
    """Use it where no dispatch mode is active."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._memories = WeakKeyDictionary[UntypedStorage, _Memory]()
        self.placeholders = WeakSet[UntypedStorage]()
        self.made = WeakSet[UntypedStorage]()  # By the ops of this run, with values or without.
        self.exported = WeakSet[UntypedStorage]()  # Other code may have their addresses.

    def _operand(self, tensor: Tensor) -> _Operand:
        storage = tensor.untyped_storage()
        may_have_changed = storage in self.made and not self.may_empty(tensor)  # With no op.
        if (memory := self._memories.get(storage)) is None or may_have_changed:
            values = storage.clone() if storage in self.made else storage
            memory = self._memories[storage] = _Memory(storage.nbytes(), values)
        return _Operand(memory, Layout.of(tensor))

    def before_write(self, tensor: Tensor) -> None:
        """For a tensor with values. The ops that were put off keep the present ones."""
        storage = tensor.untyped_storage()
        if (memory := self._memories.pop(storage, None)) and memory.values is storage:
            memory.values = storage.clone()

    def placeholder(self, layout: Layout, size: int) -> Tensor:
        storage = _C._construct_storage_from_data_pointer(0, CPU, size)
        tensor = layout.over(storage)
        self._memories[storage] = _Memory(size, None)
        self.made.add(storage)
        self._empty(storage)
        return tensor

    def lacks_values(self, tensor: Tensor) -> bool:
        return _C._has_storage(tensor) and tensor.untyped_storage() in self.placeholders

    def may_empty(self, tensor: Tensor) -> bool:
        """Not if it was there before the run, nor if others share its memory. NumPy's cannot be resized."""
        if not _C._has_storage(tensor) or (storage := tensor.untyped_storage()) not in self.made:
            return False
        return storage in self.placeholders or (storage.resizable() and storage not in self.exported)

    def _empty(self, storage: UntypedStorage) -> None:
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, NO_VALUES)
        self.placeholders.add(storage)

    def append(self, op: Any, arguments: object, written: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """What it writes becomes a placeholder, or else stays as it is."""
        operands = map_leaves(Tensor, self._operand, arguments)
        changes = {self._operand(tensor).memory for tensor in (*results, *written)}
        new = {at: self._operand(tensor) for at, tensor in enumerate(results) if id(tensor) not in map(id, written)}
        for tensor in written:
            if self.may_empty(tensor):
                self._empty(tensor.untyped_storage())
            else:
                self.before_write(tensor)
        self._steps.append(_Step(op, operands, new, changes))

    def run(self) -> None:
        """Run the ops that the living placeholders depend on, and forget the others."""
        living = {storage: self._memories[storage] for storage in self.placeholders}
        steps, self._steps = _needed(self._steps, set(living.values())), []
        self._memories.clear()
        self.placeholders.clear()
        with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), _C._DisableAutocast(), torch.no_grad():
            while steps:
                steps.pop().run()  # Its operands are freed as soon as no later step has them.
            for storage, memory in living.items():
                _C._clear_storage_data_ptr_access_error_msg(storage._cdata)
                storage._swap_data_ptr_(memory.values)  # type: ignore[attr-defined]


def _needed(steps: Sequence[_Step], memories: set[_Memory]) -> list[_Step]:
    """The steps that those memories depend on, the last one first."""
    needed = []
    for step in reversed(steps):
        if not memories.isdisjoint(step.changes):
            needed.append(step)
            memories.update(operand.memory for operand in leaves(_Operand, step.arguments))
    return needed
