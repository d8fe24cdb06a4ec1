"""The census of parameters and buffers: each distinct one once, in its real dtype."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from graphprof.core.recording import Weight
from graphprof.discovery.nodes import Found, in_declared_order
from graphprof.meters.memory import PLAIN, parts_of
from graphprof.tracing.shapes import arrays_in, describe_array


def tensor_bytes(tensor: Tensor) -> int:
    if type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_quantized:
        return tensor.nbytes
    size = sum([part.numel() * part.element_size() for part in parts_of(tensor)])
    per_byte = {torch.quint4x2: 2, torch.quint2x4: 4}.get(tensor.dtype, 1) if tensor.is_quantized else 1
    return -(-size // per_byte)


def _unpack(packed: Any) -> list[Tensor]:
    """The tensors inside a quantized kernel's packed weights."""
    kind = packed._type().name()
    if kind == "CellParamsBase":  # A recurrent cell: its biases, and a packed weight for input and for state.
        _, biases, _, _, matrices = packed.__getstate__()[0]
        return [*(_unpack(matrix)[0] for matrix in matrices), *biases]
    if kind == "EmbeddingPackedParamsBase":
        return [torch.ops.quantized.embedding_bag_unpack(packed)]
    if kind == "LinearPackedParamsBase":
        weight, bias = packed.__getstate__()[0][:2]
        # A float16 kernel hands its weight back widened.
        return [weight if weight.is_quantized else weight.half(), bias]
    return list(packed.unpack()) if "PackedParams" in kind else []


def _packed(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The weights that a quantized or scripted layer keeps outside its parameters."""
    for name in ("_packed_params", "_packed_weight", "param", "_packed_weight_ih", "_packed_weight_hh"):
        if isinstance(packed := getattr(module, name, None), torch.ScriptObject):
            labels = ("weight", "bias", "2", "3") if name != "param" else ("w_ih", "w_hh", "b_ih", "b_hh")
            yield from zip((f"{name}.{label}" for label in labels), _unpack(packed), strict=False)


def weight_ids(nodes: Sequence[Found]) -> set[int]:
    """The identities of the parameters."""
    registered = chain.from_iterable([module._parameters.values() for found in nodes for _, module in found.modules()])
    return {*map(id, registered), *(id(tensor) for found in nodes for _, tensor in found.parameters())} - {id(None)}


class _Census:
    def __init__(self, usage: dict[int, bool], ran: Container[int]) -> None:
        self.weights: dict[int, Weight] = {}
        self._usage, self._ran = usage, ran
        self._alive: list[object] = []  # Unpacked tensors are temporary, and a freed one's id would be used again.

    def add_module(self, node: int, prefix: str, module: Any) -> None:
        if parameters := module._parameters.items():
            self.add(node, prefix, parameters)
        if buffers := module._buffers.items():
            self.add(node, prefix, buffers, "buffer")
            for name, mask in buffers:
                if name[-5:] == "_mask":
                    self._note_pruning(dict(parameters).get(name[:-4] + "orig"), mask)
        if type(module).__module__.startswith(("torch.ao.", "torch.jit.")):
            self._alive.append(packed := list(_packed(module)))
            self.add(node, prefix, packed, "frozen")

    def add(self, node: int, prefix: str, named: Iterable[tuple[str, Tensor]], kind: str = "") -> None:
        """Without a `kind`, these are parameters that ops can be seen to use."""
        weights = self.weights
        for name, tensor in named:
            if (key := id(tensor)) in weights:
                known = weights[key]
                weights[key] = replace(known, names=(*known.names, prefix + name), nodes=(*known.nodes, node))
            elif type(tensor) in PLAIN or not (tensor is None or torch.nn.parameter.is_lazy(tensor)):
                used = kind != "frozen" and self._usage.get(key, True)
                # Ops see what holds a packed weight, and what a tensor subclass wraps.
                if not used and (kind or hasattr(tensor, "__tensor_flatten__")):
                    used = node in self._ran
                own_kind = kind or ("trainable" if tensor.requires_grad else "frozen")
                shape, size = describe_array(tensor), tensor_bytes(tensor)
                weights[key] = Weight((prefix + name,), (node,), own_kind, shape, tensor.numel(), size, 0, used)

    def _note_pruning(self, parameter: Tensor | None, mask: Tensor | None) -> None:
        """A tied weight is pruned as its owner has it."""
        weight = self.weights.get(id(parameter))
        if weight and len(weight.names) == 1 and mask is not None and not mask.is_meta:
            self.weights[id(parameter)] = replace(weight, pruned=int((mask == 0).sum()))


def census(
    nodes: Sequence[Found],
    starts: list[int],
    strays: list[tuple[int, Tensor]],
    usage: dict[int, bool],
    ran: Container[int],
    earlier: Iterable[Weight],
) -> tuple[Weight, ...]:
    """The weights below `starts`, and the `strays` that nodes used without holding them.

    They come in torch's order, so that a tied weight has the owner that torch gives it. A model that has been
    deleted, and not replaced, keeps its `earlier` ones.
    """
    taken, order = _Census(usage, ran), in_declared_order(nodes, starts)
    for index in order:
        found = nodes[index]
        if found.held_parameters:
            taken.add(index, found.prefix, found.parameters())
        for path, module in found.modules():
            taken.add_module(index, found.prefix + path, module)
    for number, (index, tensor) in enumerate([stray for stray in strays if id(stray[1]) not in taken.weights]):
        taken.add(index, nodes[index].prefix, [(f"undeclared.{number}", tensor)])
    deleted = {index for index in order if nodes[index].vacant or nodes[index].has_died()}
    return (*taken.weights.values(), *(weight for weight in earlier if weight.nodes[0] in deleted))


def optimizer_bytes(optimizer: Any) -> int | None:
    """The size of the optimizer's state. If it has none yet, a twin takes one step on the meta device."""
    if optimizer.state:
        return sum(map(tensor_bytes, arrays_in(list(optimizer.state.values()))))
    groups = []
    for group in optimizer.param_groups:
        twins = [torch.empty_like(p, device="meta", requires_grad=True) for p in group["params"] if p.requires_grad]
        for twin in twins:
            twin.grad = torch.empty_like(twin)
        plain = {key: False for key in ("foreach", "fused", "capturable") if key in group}
        groups.append({**group, **plain, "params": twins})
    try:
        rehearsal = type(optimizer)(groups, lr=1e-3)
        rehearsal.step()
    except (RuntimeError, TypeError, ValueError):  # It needs real values or a closure: the size is unknown.
        return None
    return sum(map(tensor_bytes, arrays_in(list(rehearsal.state.values()))))
