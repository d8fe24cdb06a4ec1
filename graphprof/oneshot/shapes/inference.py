"""What an op would give on the CPU, worked out by torch's fake tensors. The model never sees those."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from graphprof.meters.costs.rules import names
from graphprof.meters.memory import PLAIN
from graphprof.oneshot.shapes.tape import CPU, Layout, leaves, map_leaves
from graphprof.oneshot.state.saved import is_dense

_LOG = logging.getLogger(FakeTensorMode.__module__)
# Where fake tensors differ from the CPU's kernels, as found by running both on the samples of torch's own tests.
_MISSIZED = names("""_embedding_bag _embedding_bag_forward_only binary_cross_entropy mse_loss smooth_l1_loss
    soft_margin_loss native_batch_norm_backward""")
_RIGHT_IF_CONTIGUOUS = names("copysign floor_divide xlogy native_dropout_backward log_sigmoid_forward")
_IN_THE_INPUTS_FORMAT = names("""native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_no_update native_group_norm channel_shuffle reflection_pad3d replication_pad3d
    _transformer_encoder_layer_fwd""")


class Result(NamedTuple):
    layout: Layout
    size: int  # Of its storage.
    operand: int | None  # Its place among the op's tensors, if it is one of them.


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and _is_ordinary(tensor)


def _is_ordinary(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return tensor.device == CPU and is_dense(tensor) and not (tensor.is_quantized or is_lazy)


def _is_misjudged(func: Any, tensors: list[Tensor], kwargs: Any) -> bool:
    """Another library's op may also do more than compute."""
    name = func._opname
    if name in _RIGHT_IF_CONTIGUOUS or kwargs.get("rounding_mode"):
        return not all(tensor.is_contiguous() for tensor in tensors)
    return func.namespace != "aten" or name in _MISSIZED or (name == "mkldnn_rnn_layer" and torch.is_grad_enabled())


def _corrected(name: str, args: Any, out: Any) -> Any:
    if name in _IN_THE_INPUTS_FORMAT:
        first = leaves(Tensor, out)[0].contiguous(memory_format=suggest_memory_format(args[0]))
        return (first, *out[1:]) if type(out) is tuple else first
    if name in ("_native_multi_head_attention", "mkldnn_rnn_layer") and not out[-1].numel():
        return *out[:-1], None
    return out


class Inference:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_fallback_kernels=False)
        self._known: dict[object, Any] = {}  # Layers repeat.

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What the op gives, with a `Result` for each tensor. `NotImplemented` if only running it can tell."""
        if not all(map(is_plain, tensors := leaves(Tensor, (args, kwargs)))) or _is_misjudged(func, tensors, kwargs):
            return NotImplemented
        key = func, torch.get_default_dtype(), repr(map_leaves(Tensor, Layout.of, (args, kwargs)))
        if key not in self._known:
            self._known[key] = self._infer(func, *map_leaves(Tensor, self._fake, (args, kwargs)))
        return self._known[key]

    def _fake(self, tensor: Tensor) -> FakeTensor:
        storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device="meta")
        return FakeTensor(self._mode, Layout.of(tensor).over(storage), CPU)

    def _infer(self, func: Any, args: Any, kwargs: Any) -> Any:
        operands = leaves(Tensor, (args, kwargs))
        before, places = list(map(Layout.of, operands)), {id(fake): at for at, fake in enumerate(operands)}
        _LOG.addFilter(quiet := lambda _: False)  # It logs each failure before it raises.
        try:
            with self._mode:
                out = _corrected(func._opname, args, func(*args, **kwargs))
        except Exception:  # It needs values, or it is wrong and the real op will say why.
            return NotImplemented
        finally:
            _LOG.removeFilter(quiet)
        is_resized = before != list(map(Layout.of, operands))  # As by `out=`.
        if is_resized or leaves(int, out) or leaves(float, out) or not all(map(_is_ordinary, leaves(Tensor, out))):
            return NotImplemented
        return map_leaves(Tensor, lambda t: Result(Layout.of(t), t.untyped_storage().nbytes(), places.get(id(t))), out)
