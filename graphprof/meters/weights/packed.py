"""The weights of quantized and converted layers, which count as the parameters that they stand for."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from graphprof.meters.weights.held import BUFFER, FROZEN, Doubt, Held, hold
from graphprof.tracing.shapes import arrays_in

_WEIGHT = re.compile(r"(?!.*(scale|zero|mask|max|min|idx|shape))(.*weight.*|w_q|embedding_quantized)", re.IGNORECASE)
_SCALES = re.compile(r"scale|zero|qbias|tables|g_idx|shape")
_SIZES = [("out_features", "in_features"), ("outfeatures", "infeatures"), ("num_embeddings", "embedding_dim")]
_FLOATS = {torch.float32, torch.float16, torch.bfloat16, torch.float64}
_ONE_VALUE_EACH = re.compile(r"torch\.(q?int8|quint|float8)")
_UNKNOWN_PACKING = Doubt(
    "packed",
    "keeps weights in integers that may hold several each; give it `in_features` and `out_features` to count them all.",
    lower_bounds=("parameters",),
)
_UNREADABLE = Doubt(
    "packed", "keeps weights outside torch's tensors; count them on the unquantized model.", ("parameters",)
)


def unpack(packed: Any) -> list[Tensor]:
    """The tensors inside a kernel's packed weights."""
    kind = packed._type().name()
    if kind == "CellParamsBase":  # A recurrent cell: its biases, and a packed weight for input and for state.
        _, biases, _, _, matrices = packed.__getstate__()[0]
        return [*(unpack(matrix)[0] for matrix in matrices), *biases]
    if kind == "EmbeddingPackedParamsBase":
        return [torch.ops.quantized.embedding_bag_unpack(packed)]
    if kind == "LinearPackedParamsBase":
        weight, bias = packed.__getstate__()[0][:2]
        # A float16 kernel hands its weight back widened.
        return [weight if weight.is_quantized else weight.half(), bias]
    if kind.endswith("OpContext"):
        return arrays_in(packed.__getstate__())
    return list(packed.unpack()) if "PackedParams" in kind else []


def in_script_objects(module: Any) -> Iterator[Held]:
    """What torch's own quantized layers keep outside their parameters."""
    for name in ("_packed_params", "_packed_weight", "param", "_packed_weight_ih", "_packed_weight_hh"):
        if isinstance(packed := getattr(module, name, None), torch.ScriptObject):
            labels = ("weight", "bias", "2", "3") if name != "param" else ("w_ih", "w_hh", "b_ih", "b_hh")
            for label, tensor in zip(labels, unpack(packed), strict=False):
                if tensor is not None:
                    yield hold(f"{name}.{label}", tensor, FROZEN, is_hidden=True)


def is_ordinary(held: Held) -> bool:
    """Whether it is sure to be just what it seems."""
    if held.kind == BUFFER:
        return not _names_a_weight(held.name)
    return type(held.tensor) is torch.nn.Parameter and held.dtype in _FLOATS


@lru_cache(maxsize=1024)
def _names_a_weight(name: str) -> bool:
    return name.startswith("_frozen_param") or bool(_WEIGHT.fullmatch(name))


def hides_weights(module: Any) -> bool:
    """transformers' MXFP4 experts hand theirs to Triton once they are loaded."""
    return "gate_up_proj_precision_config" in module.__dict__


def read(module: Any, held: list[Held]) -> Iterator[Held | Doubt]:
    """Correct what a module seems to hold, and give what else it holds."""
    state = vars(module)
    for weight in held:
        if weight.tensor.is_mkldnn and not weight.name.startswith("running_"):
            weight.kind = FROZEN
        elif weight.name.startswith("_frozen_param") and weight.tensor.dim() > 1:  # Folded by PT2E.
            weight.kind, weight.is_hidden = FROZEN, True
        elif (quantization := _four_bit_state(module, weight)) is not None:
            weight.shape, weight.dtype, weight.is_hidden = tuple(quantization.shape), quantization.quant_type, True
            for level, prefix in ((quantization, ""), (getattr(quantization, "state2", None), "nested_")):
                yield from _scales(f"{weight.name}.{prefix}", level, "absmax", "code", "offset")
        elif hasattr(weight.tensor, "SCB"):  # bitsandbytes moves its 8-bit scales to the layer on the first call.
            weight.is_hidden = True
            owner = weight.tensor if weight.tensor.SCB is not None else state.get("state")
            yield from _scales(f"{weight.name}.", owner, "SCB")
    if hides_weights(module):
        if not (matrices := [weight for weight in held if weight.dtype is torch.uint8]):
            yield _UNREADABLE
        for weight in matrices:
            weight.shape, weight.dtype = (*weight.shape[:-1], 2 * weight.shape[-1]), "fp4"
    elif matrix := max(filter(_may_be_packed, held), key=lambda weight: weight.bytes, default=None):
        yield from _read_matrix(state, matrix, held)


def _four_bit_state(module: Any, weight: Held) -> Any:
    """bitsandbytes keeps it on the parameter and on its layer, or on the parametrization that unpacks it."""
    owner = next(module.children(), None) if weight.name == "original" else module if weight.name == "weight" else None
    found = getattr(weight.tensor, "quant_state", None) or getattr(owner, "__dict__", {}).get("quant_state")
    return found if hasattr(found, "quant_type") else None


def _scales(prefix: str, owner: object, *names: str) -> Iterator[Held]:
    for name in names:
        if isinstance(tensor := getattr(owner, name, None), Tensor):
            yield hold(prefix + name, tensor, BUFFER)


def _may_be_packed(weight: Held) -> bool:
    tensor = weight.tensor
    if weight.dtype is not tensor.dtype or tensor.dim() < 2 or weight.name.startswith("_frozen_param"):
        return False
    if weight.kind == BUFFER:
        return bool(_WEIGHT.fullmatch(weight.name)) and tensor.dtype is not torch.bool
    is_narrow = tensor.element_size() == 1 or not (tensor.is_floating_point() or tensor.is_complex())
    return is_narrow and tensor.dtype not in (torch.bool, torch.int64) and not _SCALES.search(weight.name)


def _read_matrix(state: dict[str, Any], matrix: Held, held: list[Held]) -> Iterator[Doubt]:
    """Packings differ from library to library, but nearly every layer states the size of its matrix."""
    sizes = [tuple(map(state.get, names)) for names in _SIZES]
    stated: Any = next((size for size in sizes if all(type(length) is int for length in size)), None)
    stored, element_size = matrix.tensor.numel(), matrix.tensor.element_size()
    if stated and any(weight.kind != BUFFER and weight.elements >= prod(stated) for weight in held if weight != matrix):
        return  # It is a copy of a parameter, kept for speed.
    if not (stated or _WEIGHT.fullmatch(matrix.name) or any(_SCALES.search(weight.name) for weight in held)):
        return  # Such as a table of indices.
    if matrix.tensor.is_floating_point() and element_size > 1:
        if not (stated and stored == prod(stated)):
            return  # Such as a fixed filter.
    elif stated and stored <= prod(stated) <= 8 * element_size * stored:
        matrix.shape = matrix.shape if stored == prod(stated) else stated
    elif matrix.dtype is torch.float4_e2m1fn_x2:
        matrix.shape = (*matrix.shape[:-1], 2 * matrix.shape[-1])
    elif not _ONE_VALUE_EACH.match(str(matrix.dtype)):
        yield _UNKNOWN_PACKING
    for weight in held:
        if weight.kind == BUFFER and (weight is matrix or weight.name == "bias"):
            weight.kind, weight.is_hidden = FROZEN, True
        elif _SCALES.search(weight.name):
            weight.kind = BUFFER


def replaced_by_pt2e(module: Any) -> list[Tensor]:
    """`convert_pt2e` leaves the float weights in a model whose graph now reads their quantized copies."""
    if not isinstance(module, torch.fx.GraphModule):
        return []
    read = {node.target for node in module.graph.nodes if node.op in ("get_attr", "call_module") and node.users}
    shapes = {buffer.shape for name, buffer in module.named_buffers() if name.startswith("_frozen_param")}
    named = module.named_parameters(remove_duplicate=False)
    return [p for name, p in named if p.dim() > 1 and p.shape in shapes and not {name, name.rpartition(".")[0]} & read]
