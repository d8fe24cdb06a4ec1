"""The weights of a frozen TorchScript module, which are constants in its graphs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graphprof.meters.weights.held import BUFFER, FROZEN, Doubt, Held, hold
from graphprof.meters.weights.packed import unpack

_LAYERS = re.compile(r"linear|conv|matmul|addmm|embedding|_norm|LayerNorm|lstm|gru|rnn|prelu|attention|encoder_layer")
_UNSURE = Doubt(
    "frozen",
    "is frozen, which makes parameters and buffers look alike; count them before `torch.jit.freeze`.",
    estimates=("parameters",),
)
_UNSEEN = Doubt(
    "mkldnn",
    "runs its convolutions straight in oneDNN, where they cannot be seen; count them before `optimize_for_inference`.",
    lower_bounds=("compute", "memory"),
)


def is_frozen(module: Any) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training")


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, torch.ScriptObject):
        value = unpack(value)
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def read(module: Any) -> Iterator[Held | Doubt]:
    """Freezing folds norms into convolutions and merges equal tensors. This is what is left."""
    seen: dict[int, Tensor] = {}
    for method in module._c._method_names():
        graph = module._c._get_method(method).graph
        if graph.findAllNodes("prim::mkldnn_convolution"):
            yield _UNSEEN
        for node in graph.findAllNodes("prim::Constant") + graph.findAllNodes("prim::ConstantMKLDNNTensor"):
            if not node.hasAttribute("value") or node.kindOf("value") not in ("t", "ival"):
                continue
            constant = node.output()
            name = constant.debugName().removeprefix("self.").removesuffix("_mkldnn")
            uses = [(use.user.kind(), use.offset) for use in constant.uses()]
            is_statistic = all(kind == "aten::batch_norm" and place > 2 for kind, place in uses)
            is_weight = re.search("weight|bias", name) or any(_LAYERS.search(kind) for kind, _ in uses)
            tensors = _tensors(node.t("value") if node.kindOf("value") == "t" else constant.toIValue())
            for number, tensor in enumerate(tensors):
                if id(tensor) in seen:
                    continue
                seen[id(tensor)] = tensor
                may_be_weight = tensor.dim() and (is_weight or tensor.is_floating_point()) and not is_statistic
                label = f"{name}.{number}" if len(tensors) > 1 else name
                yield hold(label, tensor, FROZEN if may_be_weight else BUFFER, is_hidden=True)
                if may_be_weight and not is_weight:
                    yield _UNSURE
