"""Following the storages that ops allocate, to know how many tensor bytes are alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from graphprof.tracing.objects import SCALARS, state_of
from graphprof.tracing.shapes import members

PLAIN = (torch.Tensor, torch.nn.Parameter)
_TENSOR, _STRIDED, _STORAGE = torch.Tensor, torch.strided, torch.UntypedStorage
_NOT_DATA = (torch.nn.Module, type, ModuleType, FunctionType)
_MOST_HELD = 1_000_000
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold a tensor's data."""
    if type(tensor) not in PLAIN and hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for item in inner if isinstance(item, torch.Tensor) for part in parts_of(item)]
    if tensor.layout is _STRIDED or tensor.layout not in _SPARSE_PARTS:
        return [tensor]
    return [getattr(tensor.detach(), name)() for name in _SPARSE_PARTS[tensor.layout]]


def _holders(tensors: Iterable[Tensor]) -> list[Any]:
    """The objects that live as long as the tensors' memory. An mkldnn tensor shows no storage."""
    holders: list[Tensor | torch.UntypedStorage] = []
    for tensor in tensors:
        try:
            if type(tensor) is _TENSOR and tensor.layout is _STRIDED:
                holders.append(tensor.untyped_storage())
            else:
                holders += [part.untyped_storage() if part.layout is _STRIDED else part for part in parts_of(tensor)]
        except RuntimeError:  # Inside vmap or grad, a module's output only stands for a real tensor.
            continue
    return holders


def tensors_held(value: object, kind: type = Tensor) -> list[Any]:
    """Those in its containers and plain objects, such as a key-value cache. Models and code are not looked into."""
    tensors, waiting, seen = [], [value], {id(value)}
    for thing in islice(waiting, _MOST_HELD):
        if isinstance(thing, kind):
            tensors.append(thing)
        elif not isinstance(thing, _NOT_DATA):
            items = state_of(thing).values() if (inside := members(thing)) is None else inside
            fresh = {
                id(item): item
                for item in islice(items, _MOST_HELD)
                if type(item) not in SCALARS and id(item) not in seen
            }
            seen.update(fresh)
            waiting += fresh.values()
    return tensors


def has_storage(tensor: Tensor) -> bool:
    return bool(_holders([tensor]))


class _Block(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("born", "key", "size")
    born: int
    key: int
    size: int


class LiveBytes:
    """The storages made during one run. Views and in-place results share theirs, so they add nothing."""

    def __init__(self) -> None:
        self.now = 0
        self.births = 0
        self._blocks: dict[int, _Block] = {}

    def _free(self, block: _Block) -> None:
        self.now -= block.size
        self._blocks.pop(block.key, None)

    def note(self, tensors: Iterable[Tensor], fresh: bool) -> int:
        """Take in an op's results. Gives the bytes now alive."""
        for holder in _holders(tensors):
            size = holder.nbytes() if type(holder) is _STORAGE else holder.numel() * holder.element_size()
            if (key := id(holder)) in self._blocks:  # `resize_` and `out=` can grow a storage.
                block = self._blocks[key]
                self.now += size - block.size
                block.size = size
            elif fresh:
                block = self._blocks[key] = _Block(holder, self._free)
                block.key, block.size, block.born = key, size, self.births
                self.births += 1
                self.now += size
        return self.now

    def made_since(self, births: int, tensors: Iterable[Tensor]) -> int:
        """The bytes of the storages under `tensors` that are younger than `births`."""
        sizes = {}
        for holder in _holders(tensors) if births < self.births else ():
            if (block := self._blocks.get(id(holder))) is not None and block.born >= births:
                sizes[block.key] = block.size
        return sum(sizes.values())
