"""The census of parameters and buffers: each distinct one once, in its real dtype."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch

from graphprof.capture.discovery import Found
from graphprof.capture.shapes import arrays_in, describe_array
from graphprof.core.recording import Weight
from graphprof.meters.memory import PLAIN, parts_of


def tensor_bytes(tensor: Any) -> int:
    if type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_quantized:
        return tensor.nbytes
    size = sum([part.numel() * part.element_size() for part in parts_of(tensor)])
    per_byte = {torch.quint4x2: 2, torch.quint2x4: 4}.get(tensor.dtype, 1) if tensor.is_quantized else 1
    return -(-size // per_byte)


def _unpack(packed: Any) -> list[Any]:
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


def _held(found: Found) -> Iterator[tuple[str, Any, str, Any]]:
    """The name, tensor, kind and pruning mask of each weight that a node holds."""
    for prefix, module in found.holds:
        if isinstance(module, torch.Tensor):
            yield prefix, module, "parameter", None
            continue
        buffers = module._buffers
        for name, tensor in module._parameters.items():
            if tensor is not None:
                masked = name.endswith("_orig") and name[:-4] + "mask" in buffers
                yield prefix + name, tensor, "parameter", buffers[name[:-4] + "mask"] if masked else None
        for name, tensor in buffers.items():
            if tensor is not None:
                yield prefix + name, tensor, "buffer", None
        if type(module).__module__.startswith(("torch.ao.", "torch.jit.")):
            for name in ("_packed_params", "_packed_weight", "param", "_packed_weight_ih", "_packed_weight_hh"):
                if isinstance(packed := getattr(module, name, None), torch.ScriptObject):
                    labels = ("weight", "bias", "2", "3") if name != "param" else ("w_ih", "w_hh", "b_ih", "b_hh")
                    for label, tensor in zip(labels, _unpack(packed), strict=False):
                        if tensor is not None:
                            yield f"{prefix}{name}.{label}", tensor, "packed", packed


def weight_ids(nodes: Sequence[Found]) -> set[int]:
    """The identities of the parameters."""
    return {
        id(tensor)
        for found in nodes
        for _, held in found.holds
        for tensor in ((held,) if isinstance(held, torch.Tensor) else held._parameters.values())
        if tensor is not None
    }


def _in_declared_order(nodes: Sequence[Found], starts: list[int]) -> Iterator[int]:
    """Depth first, as torch lists parameters, so that a tied weight has the owner that torch gives it."""
    seen = set()
    stack = starts[::-1]
    while stack:
        if (index := stack.pop()) not in seen:
            seen.add(index)
            yield index
            stack += reversed(nodes[index].declares)


def census(
    nodes: Sequence[Found],
    starts: list[int],
    strays: list[tuple[int, Any]],
    usage: dict[int, bool],
    ran: Container[int],
) -> tuple[Weight, ...]:
    """The weights below `starts`, and the `strays` that nodes used without holding them."""
    weights: dict[int, Weight] = {}
    alive = []  # Unpacked tensors are temporary, and a freed one's id would be used again.
    for index in _in_declared_order(nodes, starts):
        found = nodes[index]
        for name, tensor, kind, extra in _held(found):
            name = found.prefix + name
            if (known := weights.get(id(tensor))) is not None:
                weights[id(tensor)] = known._replace(names=(*known.names, name), nodes=(*known.nodes, index))
            elif type(tensor) in PLAIN or not torch.nn.parameter.is_lazy(tensor):
                alive.append(tensor)
                if kind == "packed":
                    kind, pruned, used = "frozen", 0, index in ran
                else:
                    kind = kind if kind == "buffer" else "trainable" if tensor.requires_grad else "frozen"
                    pruned = 0 if extra is None or extra.is_meta else int((extra == 0).sum())
                    used = usage.get(id(tensor), True)
                    if not used and hasattr(tensor, "__tensor_flatten__"):  # Ops see only what it wraps.
                        used = index in ran
                shape, size = describe_array(tensor), tensor_bytes(tensor)
                weights[id(tensor)] = Weight((name,), (index,), kind, shape, tensor.numel(), size, pruned, used)
    for number, (index, tensor) in enumerate(stray for stray in strays if id(stray[1]) not in weights):
        name, kind = f"{nodes[index].prefix}undeclared.{number}", "trainable" if tensor.requires_grad else "frozen"
        weights[id(tensor)] = Weight(
            (name,), (index,), kind, describe_array(tensor), tensor.numel(), tensor_bytes(tensor)
        )
    return tuple(weights.values())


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
