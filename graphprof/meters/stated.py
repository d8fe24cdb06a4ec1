"""Taking in the weights and ops that adapters state for models outside torch. What fails to be stated is a gap."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from math import prod
from typing import Any, TypeVar

from msgspec.structs import replace

from graphprof.core.recording import Figures, Gap, Recording, Weight
from graphprof.discovery.adapters import Adapter, adapter_for
from graphprof.discovery.costs import Call, OpInfo, WeightInfo
from graphprof.discovery.nodes import Found, in_declared_order
from graphprof.meters.dispatch import unwatched
from graphprof.meters.tally import MeteredCall, OpTally
from graphprof.tracing.shapes import shape_text
from graphprof.tracing.span import FAILED, SUSPENDED, Span

Item = TypeVar("Item", OpInfo, WeightInfo)


class _Adapters(dict[type, Adapter]):
    def __missing__(self, cls: type) -> Adapter:
        return self.setdefault(cls, adapter_for(cls) or Adapter())


def _checked_op(op: OpInfo) -> OpInfo:
    macs, other_flops = _counts([op.macs, op.other_flops])
    return OpInfo(str(op.name), macs, other_flops, str(op.output_shape), bool(op.known))


def _checked_weight(weight: WeightInfo) -> WeightInfo:
    if weight.kind not in ("trainable", "frozen", "buffer"):
        raise ValueError(f"a weight is trainable, frozen or a buffer, not {weight.kind!r}")
    hash(weight.identity)
    size, *shape = _counts([weight.bytes, *weight.shape])
    return weight._replace(shape=tuple(shape), bytes=size)


def _counts(values: Iterable[int]) -> list[int]:
    counts = list(map(operator.index, values))
    if min(counts) < 0:
        raise ValueError(f"{min(counts)} is no count")
    return counts


class StatedCosts:
    """One meter's share of what adapters state."""

    def __init__(self, nodes: Sequence[Found]) -> None:
        self._nodes, self._adapters = nodes, _Adapters()
        self.computes: dict[int, bool | None] = {}  # What the adapter of each metered node says.
        self._open: dict[int, tuple[int, Call]] = {}  # With the model's node, by the id of the span.
        self._caches: dict[Found, dict[Any, Any]] = {}
        self._counted: set[int] = set()
        self._weighed: set[int] = set()
        self._gaps: set[Gap] = set()

    def on_start(self, span: Span, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if (site := span.route.site) is None:
            return
        node = self._nodes[site.node]
        adapter = self._adapters[type(model := node.model())]
        self.computes[site.node] = adapter.computes
        if adapter.ops and span.id not in self._open:
            cache = self._caches.setdefault(node, {})
            self._open[span.id] = site.node, Call(model, site.method, args, kwargs, None, cache)
        elif node.type == "stage" and (outer := self._open.get(span.parent.id)) and outer[1].method == site.method:
            self._open[span.id] = self._open.pop(span.parent.id)  # The entry is a stage too, whose work the ops are.

    def on_end(self, span: Span, metered: MeteredCall, result: object) -> None:
        if span.flags & SUSPENDED or (opened := self._open.pop(span.id, None)) is None or span.flags & FAILED:
            return
        index, call = opened
        node, state = self._nodes[index], self._adapters[type(call.model)].ops
        if (ops := self._ask(node, state, call._replace(result=result), _checked_op, "compute")) is None:
            return
        for op in ops:
            key = op.name, op.output_shape, op.known, False, "cpu"
            metered.tally.ops.setdefault(key, OpTally(metered.last_child)).add(op.macs, op.other_flops, None)
        if metered.caller:
            metered.caller.macs += sum(op.macs for op in ops)
        self._counted.add(index)
        own = metered if metered.node == index else metered.caller
        if own and own.caller:  # What it handed to NumPy was for this call, so that is no sign of unseen work.
            own.caller.has_exported = False
        text = f"{node.name} allocates outside torch, so peak memory leaves out its tensors."
        self._gaps.update(Gap("unseen_memory", self._nodes[at].name, text, ("memory",)) for at in (index, metered.node))

    def weights(self, starts: Sequence[int]) -> tuple[Weight, ...]:
        weights: dict[Hashable, Weight] = {}
        for index in in_declared_order(self._nodes, starts):
            node = self._nodes[index]
            if (state := self._adapters[type(model := node.model())].weights) is None:
                continue
            if (infos := self._ask(node, state, model, _checked_weight, "parameters")) is not None:
                self._weighed.add(index)
            for info in infos or ():
                name, key = f"{node.prefix}{info.name}", object() if info.identity is None else info.identity
                if known := weights.get(key):
                    weights[key] = replace(known, names=(*known.names, name), nodes=(*known.nodes, index))
                else:
                    shape = shape_text(info.dtype, info.shape)
                    weights[key] = Weight((name,), (index,), info.kind, shape, prod(info.shape), info.bytes)
        return tuple(weights.values())

    def _ask(
        self, node: Found, state: Any, subject: object, check: Callable[[Item], Item], figures: Figures
    ) -> list[Item] | None:
        """None if the adapter could state nothing."""
        try:
            with unwatched():
                items = [item if isinstance(item, Gap) else check(item) for item in state(subject)]
        except Exception as error:  # The watched program must go on. The message might quote an input.
            text = f"The adapter of {node.type} raised {type(error).__name__}, so {node.name} has unknown {figures}."
            items = [Gap("adapter_failed", "", text, (figures,))]
        self._gaps.update(replace(item, node=node.name) for item in items if isinstance(item, Gap))
        stated = [item for item in items if not isinstance(item, Gap)]
        return None if items and not stated else stated

    def release(self) -> None:
        """Let go of the user's objects, and of what adapters have cached."""
        self._open, self._caches = {}, {}
        self._adapters.clear()

    def completed(self, recording: Recording) -> Recording:
        """A model is no longer opaque once both its weights and its ops have been stated."""
        seen = self._counted & self._weighed
        nodes = [replace(node, opaque=False) if at in seen else node for at, node in enumerate(recording.nodes)]
        return replace(recording, nodes=tuple(nodes), gaps=tuple(sorted({*recording.gaps, *self._gaps})))
