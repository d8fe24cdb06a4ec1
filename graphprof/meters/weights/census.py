"""The census of parameters and buffers: each distinct one once, in its real dtype."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.parameter import UninitializedParameter, is_lazy

from graphprof.core.recording import Gap, Weight
from graphprof.discovery.nodes import Found, in_declared_order
from graphprof.meters.memory import PLAIN, parts_of
from graphprof.meters.weights import frozen, packed, sharded
from graphprof.meters.weights.held import BUFFER, Doubt, Held, distinct, hold, tensor_bytes
from graphprof.meters.weights.mixtures import Choices, Mixtures
from graphprof.tracing.shapes import arrays_in

_LAZY = Doubt("lazy", "has weights that get their size on its first call; give an input that runs it.", ("parameters",))
_MATERIALIZE = UninitializedParameter.materialize.__code__


def is_making_a_lazy_weight() -> bool:
    """Whether the op being reported allocates a lazy module's weight, which is no part of a call's memory."""
    frame: Any = sys._getframe(1)
    for _ in range(5):
        if (frame := frame.f_back) is None or frame.f_code is _MATERIALIZE:
            return frame is not None
    return False


def weight_ids(nodes: Sequence[Found]) -> set[int]:
    """The identities of the parameters, and of the tensors that they wrap."""
    registered = chain.from_iterable([module._parameters.values() for found in nodes for _, module in found.modules()])
    tensors = [*registered, *(tensor for found in nodes for _, tensor in found.parameters())]
    wrappers = [tensor for tensor in tensors if type(tensor) not in PLAIN and hasattr(tensor, "__tensor_flatten__")]
    return {*map(id, tensors), *map(id, chain.from_iterable(map(parts_of, wrappers)))} - {id(None)}


def _is_quantized_or_scripted(cls: type) -> bool:
    return cls.__module__.startswith(("torch.ao.", "torch.jit."))


class _Census:
    def __init__(self, nodes: Sequence[Found]) -> None:
        self.held: list[Held] = []
        self.gaps: set[Gap] = set()
        self._nodes = nodes
        # By the module's id.
        self._modules: dict[int, tuple[Any, str]] = {}  # With its prefix.
        self._holdings: dict[int, list[Held]] = {}
        self._node_of: dict[int, int] = {}
        self._sharded: dict[int, dict[str, Held]] = {}
        self._leftovers: set[int] = set()
        self._ties: dict[int, Tensor] = {}
        self._is_special: dict[type, bool] = {}  # Whether it may have weights that it does not register.

    def add(self, node: int, prefix: str, found: Iterable[Held | Doubt]) -> list[Held]:
        added = []
        for item in found:
            if isinstance(item, Held):
                item.name, item.node = prefix + item.name, node
                added.append(item)
            else:
                self._doubt(node, prefix, item)
        self.held += added
        return added

    def _doubt(self, node: int, prefix: str, doubt: Doubt) -> None:
        name = self._nodes[node].name
        text = f"{prefix.removesuffix('.') or name} {doubt.text}"
        self.gaps.add(Gap(doubt.kind, name, text, doubt.lower_bounds, doubt.estimates))

    def add_module(self, node: int, prefix: str, module: Any) -> None:
        key, cls = id(module), type(module)
        self._node_of.setdefault(key, node)
        self._modules.setdefault(key, (module, prefix))
        if cls not in self._is_special:
            self._is_special[cls] = sharded.manages_shards(cls) or _is_quantized_or_scripted(cls)
        has_tensors = module._parameters or module._buffers or key in self._sharded
        if not (has_tensors or self._is_special[cls] or "_hf_hook" in module.__dict__):
            return
        found: list[Held | Doubt] = []
        try:
            found += self._read(module, self._is_special[cls])
        except Exception as error:  # These are other libraries' private parts, and the program must go on.
            text = f"has weights that could not be read ({type(error).__name__}); count them on the plain model."
            found.append(Doubt("packed", text, ("parameters",)))
        self._holdings.setdefault(key, self.add(node, prefix, found))

    def _read(self, module: Any, is_special: bool) -> Iterator[Held | Doubt]:
        for layer, shard in sharded.taken_over(module) if is_special and sharded.manages_shards(type(module)) else ():
            self._sharded.setdefault(id(layer), {})[shard.name] = shard
        shards = self._sharded.get(id(module), {})
        held = {name: replace(shard) for name, shard in shards.items()} if shards else {}
        for kind, named in (("", module._parameters.items()), (BUFFER, module._buffers.items())):
            for name, tensor in named:
                if tensor is None or name in shards or name == "_flat_param":
                    continue
                if type(tensor) in PLAIN or not is_lazy(tensor):
                    held[name] = hold(name, tensor, BUFFER if id(tensor) in self._leftovers else kind)
                else:
                    yield _LAZY
        yield from held.values()

        for name, mask in held.items():
            if name[-5:] == "_mask" and (pruned := held.get(name[:-4] + "orig")) and not mask.tensor.is_meta:
                pruned.pruned = int((mask.tensor == 0).sum())
        if "_hf_hook" in module.__dict__:
            self._ties |= sharded.stated_ties(module)
            for name, weight in [item for item in held.items() if item[1].tensor.is_meta]:
                original = sharded.offloaded(module, name)
                weight.tensor = self._ties.get(id(weight.tensor), weight.tensor) if original is None else original
                weight.is_hidden = True
        if not all(map(packed.is_ordinary, held.values())) or packed.hides_weights(module):
            self._leftovers.update(map(id, packed.replaced_by_pt2e(module)))
            yield from packed.read(module, list(held.values()))
        if is_special and _is_quantized_or_scripted(type(module)):
            yield from packed.in_script_objects(module)
            yield from frozen.read(module) if frozen.is_frozen(module) else ()

    def add_strays(self, strays: list[tuple[int, Tensor]]) -> None:
        known = {id(tensor) for held in self.held for tensor in (held.tensor, *held.twins)} if strays else ()
        for number, (node, tensor) in enumerate([stray for stray in strays if id(stray[1]) not in known]):
            [held] = self.add(node, self._nodes[node].prefix, [hold(f"undeclared.{number}", tensor)])
            held.is_stray = True

    def note_use(self, usage: dict[int, bool], strays: set[int], ran: Collection[int]) -> None:
        """A tensor that was not there when the metering began may have been used."""
        for held in self.held:
            if held.twins or held.is_hidden:
                seen = any(usage.get(id(tensor)) or id(tensor) in strays for tensor in (held.tensor, *held.twins))
                held.used = seen or (held.is_hidden and held.node in ran)
            else:
                held.used = usage.get(id(held.tensor), True)

    def note_idle(self, choices: Choices) -> None:
        mixtures = Mixtures(self._holdings, self._node_of, choices)
        for block, doubt in mixtures.mark(module for module, _ in self._modules.values()):
            self._doubt(self._node_of[id(block)], self._modules[id(block)][1], doubt)


def census(
    nodes: Sequence[Found],
    starts: list[int],
    strays: list[tuple[int, Tensor]],
    usage: dict[int, bool],
    ran: Collection[int],
    earlier: Iterable[Weight],
    choices: Choices,
    gaps: set[Gap],
) -> tuple[Weight, ...]:
    """The weights below `starts`, and the `strays` that nodes used without holding them. Adds to `gaps`.

    They come in torch's order, so that a tied weight has the owner that torch gives it. A model that has been
    deleted, and not replaced, keeps its `earlier` ones.
    """
    taken, order = _Census(nodes), in_declared_order(nodes, starts)
    for index in order:
        found = nodes[index]
        if found.held_parameters:
            taken.add(index, found.prefix, [_LAZY if is_lazy(p) else hold(name, p) for name, p in found.parameters()])
        for path, module in found.modules():
            taken.add_module(index, found.prefix + path, module)
    taken.add_strays(strays)
    if ran:
        taken.note_use(usage, {id(tensor) for _, tensor in strays}, ran)
    taken.note_idle(choices)
    gaps |= taken.gaps
    deleted = {index for index in order if nodes[index].vacant or nodes[index].has_died()}
    return (*distinct(taken.held), *(weight for weight in earlier if weight.nodes[0] in deleted))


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
