"""Running a model whose weights are on the meta device, where tensors have shapes and no values.

Such a model still asks what is in its inputs, as in `mask.all()`. So the values that follow from the inputs alone are
also computed on the CPU, as long as they are small, and answer those questions.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from graphprof.core.recording import Gap, Recording
from graphprof.discovery.devices import device_of
from graphprof.discovery.nodes import Found
from graphprof.meters.dispatch import unwatched
from graphprof.oneshot.state.saved import is_dense

META, _CPU = torch.device("meta"), torch.device("cpu")
_MOST_KNOWN_BYTES = 1 << 25
_aten = torch.ops.aten
_COPIES = (_aten._to_copy.default, _aten.copy_.default)


def is_on_meta(nodes: Sequence[Found]) -> bool:
    """Whether most weights are. Under accelerate, offloaded weights only read as "meta" until they are needed."""
    devices = list(filter(None, map(device_of, nodes)))
    if not devices or devices.count(META) < len(devices) / 2:
        return False
    return not any("_hf_hook" in vars(module) for node in nodes for _, module in node.modules())


def _is_meta(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def _to_meta(value: Any) -> Any:
    """A scalar may be on any device."""
    return value.to(META) if isinstance(value, Tensor) and value.dim() else value


class _KnownValues(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._known = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()  # Views share theirs.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports dynamo, which takes seconds.

    def _on_cpu(self, value: Any) -> Any:
        if not _is_meta(value):
            return _CPU if isinstance(value, torch.device) and value == META else value
        storage = self._known[value.untyped_storage()]
        return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())

    def _is_known(self, tensor: Tensor) -> bool:
        return is_dense(tensor) and tensor.untyped_storage() in self._known

    def _note(self, tensor: Tensor, values: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._known[storage] = torch.UntypedStorage(storage.nbytes())
        self._on_cpu(tensor).copy_(values)

    def _with_values(self, values: Any) -> Any:
        if not isinstance(values, Tensor):
            return values
        self._note(tensor := values.to(META), values)
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        metas = [tensor for tensor in tensors if tensor.is_meta]
        if types or not hasattr(func, "_schema") or func.is_view or not (metas or kwargs.get("device") == META):
            return func(*args, **kwargs)

        def on_cpu() -> Any:
            return func(*tree_map(self._on_cpu, args), **tree_map(self._on_cpu, kwargs))

        is_arbitrary = "empty" in func.__name__ or torch.Tag.nondeterministic_seeded in func.tags
        is_known = not is_arbitrary and all(map(self._is_known, metas))
        try:
            out = _on_meta(func, args, kwargs, is_mixed=len(metas) < len(tensors))
        except RuntimeError:
            if not (metas and is_known):
                raise
            # It needs values. What is asked for on the CPU stays there.
            return on_cpu() if func in _COPIES else tree_map(self._with_values, on_cpu())
        results = [result for result in tree_leaves(out) if _is_meta(result) and is_dense(result)]
        storages = [result.untyped_storage() for result in results]
        if is_known and sum(storage.nbytes() for storage in storages) <= _MOST_KNOWN_BYTES:
            with suppress(RuntimeError):  # The CPU may lack the kernel.
                for result, values in zip(tree_leaves(out), tree_leaves(on_cpu()), strict=True):
                    if _is_meta(result) and is_dense(result) and not self._is_known(result):
                        self._note(result, values)
                return out
        if func._schema.is_mutable:
            for storage in storages:
                self._known.pop(storage, None)
        return out


def _on_meta(func: Any, args: Any, kwargs: Any, *, is_mixed: bool) -> Any:
    """A weight that was left on the CPU joins the others. Lengths and indices may have to stay there."""
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        if not is_mixed or func in _COPIES:
            raise
    return func(*tree_map(_to_meta, args), **tree_map(_to_meta, kwargs))


class _AsOnADevice(TorchFunctionMode):
    """For the functions that take another way on meta before any op is called."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Attention would make the whole matrix of scores, which the kernel of a real device never holds.
        if func is nn.functional.scaled_dot_product_attention and (out := _fused(*args, **kwargs)) is not None:
            return out
        is_literal = func in (torch.tensor, torch.as_tensor) and not any(map(torch.is_tensor, tree_leaves(args)))
        if is_literal and str(kwargs.get("device")) == "meta" and not kwargs.get("requires_grad"):
            with unwatched():  # Its values would be dropped.
                return func(*args, **{**kwargs, "device": _CPU}).to(META)
        return func(*args, **kwargs)


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The result of the CPU's kernel, or None where torch would not choose that."""
    alike = query.dim() == key.dim() == 4 and key.shape == value.shape and query.shape[::3] == key.shape[::3]
    if not (query.is_meta and alike) or dropout_p or (query.size(1) != key.size(1) and not enable_gqa):
        return None
    if attn_mask is not None and (attn_mask.requires_grad or attn_mask.dim() not in (2, 4)):
        return None
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    attend = _aten._scaled_dot_product_flash_attention_for_cpu
    return attend(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


@contextmanager
def running_on_meta() -> Iterator[None]:
    with _KnownValues(), _AsOnADevice():
        yield


def unfused_kernels(recording: Recording, nodes: Sequence[Found]) -> list[Gap]:
    """Where a real device would have run one kernel in place of the many that ran on meta."""
    unfused = any(op.name == "_safe_softmax" for path in recording.paths for op in path.metering.ops) or any(
        isinstance(module, nn.MultiheadAttention | nn.RNNBase) for node in nodes for _, module in node.modules()
    )
    text = (
        "On the meta device, attention or a recurrent layer ran without its fused kernel, so memory is an estimate: "
        "put the model on a real device."
    )
    return [Gap("meta_kernels", "", text, estimates=("memory",))] if unfused else []
