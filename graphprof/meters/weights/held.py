"""One tensor as one module holds it, and the distinct weights that such tensors add up to."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from math import prod

import torch
from msgspec import Struct
from torch import Tensor

from graphprof.core.recording import Figures, Weight
from graphprof.meters.memory import PLAIN, parts_of
from graphprof.tracing.shapes import shape_text

BUFFER, FROZEN, TRAINABLE = "buffer", "frozen", "trainable"
_STRIDED = torch.strided


class Held(Struct, eq=False, gc=False):
    name: str
    tensor: Tensor
    kind: str
    shape: tuple[int, ...]  # Of the weight that it stands for, which packing changes.
    dtype: object
    bytes: int
    # Ops do not always take the tensor itself. Then they take its twins, or only its module's call shows the use.
    twins: Sequence[object] = ()
    is_hidden: bool = False
    is_stray: bool = False
    node: int = 0
    pruned: int = 0
    used: bool = True
    idle: int = 0

    @property
    def elements(self) -> int:
        return prod(self.shape)


class Doubt(Struct, frozen=True):
    """A gap, before it is known whose it is. `text` follows the module's name."""

    kind: str
    text: str
    lower_bounds: tuple[Figures, ...] = ()
    estimates: tuple[Figures, ...] = ()


def tensor_bytes(tensor: Tensor) -> int:
    """What it takes up in this process."""
    if type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_quantized:
        return tensor.nbytes
    size = sum([part.numel() * part.element_size() for part in parts_of(tensor)])
    per_byte = {torch.quint4x2: 2, torch.quint2x4: 4}.get(tensor.dtype, 1) if tensor.is_quantized else 1
    return -(-size // per_byte)


def hold(name: str, tensor: Tensor, kind: str = "", *, is_hidden: bool = False) -> Held:
    """Without a `kind`, it is a parameter."""
    kind = kind or (TRAINABLE if tensor.requires_grad else FROZEN)
    if type(tensor) in PLAIN and tensor.layout is _STRIDED and not (tensor.is_quantized or tensor.is_nested):
        return Held(name, tensor, kind, tensor.shape, tensor.dtype, tensor.nbytes, (), is_hidden)
    shape = (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)
    held = Held(name, tensor, kind, shape, tensor.dtype, tensor_bytes(tensor), (), is_hidden)
    if type(tensor) not in PLAIN and hasattr(tensor, "__tensor_flatten__"):
        held.twins, held.is_hidden = parts_of(tensor), True
        if (shard := getattr(tensor, "_local_tensor", None)) is not None:  # A DTensor counts whole on every rank.
            per_element = held.bytes / shard.numel() if shard.numel() else tensor.element_size()
            held.bytes = round(per_element * tensor.numel())
    return held


def _storage(tensor: Tensor) -> Hashable:
    """Unlike the address of the data, this tells meta tensors apart."""
    has_one = torch._C._has_storage(tensor) and tensor.numel() and not tensor.is_nested
    return torch._C._storage_address(tensor) if has_one else ("tensor", id(tensor))  # type: ignore[attr-defined]


def _pieces(holders: list[Held]) -> Iterator[tuple[list[Held], float]]:
    """Each set of holders that share some of one storage, and that part's share of the first one's tensor."""
    spans: dict[Held, range] = {}
    scattered: dict[Hashable, list[Held]] = {}
    for held in holders:
        tensor, size = held.tensor, held.tensor.element_size()
        start, count = int(tensor.storage_offset()), tensor.numel()
        if count == 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True)):
            spans[held] = range(start * size, (start + count) * size)
        else:  # With holes in it, a view is only the same as its like.
            scattered.setdefault((start, tensor.shape, tensor.stride()), []).append(held)
    yield from ((alike, 1) for alike in scattered.values())

    position = {held: at for at, held in enumerate(holders)}
    waiting = sorted(spans, key=lambda held: -spans[held].start)
    covering: list[Held] = []
    lengths: dict[tuple[Held, ...], int] = {}
    for start, stop in pairwise(sorted({edge for span in spans.values() for edge in (span.start, span.stop)})):
        while waiting and spans[waiting[-1]].start == start:
            covering.append(waiting.pop())
        if covering := [held for held in covering if spans[held].stop > start]:
            owners = _owners(sorted(covering, key=position.__getitem__))
            lengths[tuple(owners)] = lengths.get(tuple(owners), 0) + stop - start
    yield from ((list(owners), length / len(spans[owners[0]])) for owners, length in lengths.items())


def _owners(holders: list[Held]) -> list[Held]:
    """A buffer or a passing view on a parameter's memory is no tie."""
    parameters = [held for held in holders if held.kind != BUFFER]
    owners = [held for held in parameters if not held.is_stray] or parameters[:1] or holders
    owners[0].used = any(held.used for held in holders)
    return owners


def _weight(holders: list[Held], share: float = 1, suffix: str = "") -> Weight:
    held = holders[0]
    names, nodes = (held.name + suffix, *[h.name for h in holders[1:]]), tuple([h.node for h in holders])
    elements, size, idle = held.elements, held.bytes, held.idle
    pruned = held.pruned if len(holders) == 1 and share == 1 else 0  # Each holder may prune a tied weight its own way.
    if share != 1:
        elements, size, idle = (round(share * amount) for amount in (elements, size, idle))
    shape = shape_text(held.dtype, held.shape if share == 1 else (elements,))
    return Weight(names, nodes, held.kind, shape, elements, size, pruned, held.used, idle)


def distinct(everything: Sequence[Held]) -> list[Weight]:
    """Each element once, however many tensors are views of it, in the order of the first holders."""
    by_storage: dict[Hashable, list[Held]] = {}
    for held in everything:
        by_storage.setdefault(_storage(held.tensor), []).append(held)
    owned: dict[Held, list[Weight]] = {}
    for holders in by_storage.values():
        if len(holders) == 1:
            held = holders[0]
            sizes = shape_text(held.dtype, held.shape), prod(held.shape), held.bytes, held.pruned
            owned[held] = [Weight((held.name,), (held.node,), held.kind, *sizes, held.used, held.idle)]
            continue
        is_one_tensor = all(held.tensor is holders[0].tensor for held in holders)
        for sharing, share in [(holders, 1)] if is_one_tensor else _pieces(holders):
            owners = _owners(sharing)
            parts = owned.setdefault(owners[0], [])
            parts.append(_weight(owners, share, f"[part {len(parts) + 1}]" if parts else ""))
    return [weight for held in everything for weight in owned.get(held, ())]
