"""Made-up inputs, of a given shape or of the one that a model states."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import islice, takewhile
from typing import Any

import torch
from torch import nn

from graphprof.oneshot.inputs import Arguments
from graphprof.oneshot.stated import (
    AS_FORWARD,
    TOKENS,
    Shape,
    Stated,
    Wanted,
    named_shapes,
    parameters_of,
    session_inputs,
    timm_image,
    tokens,
)

_INTEGERS = ("_ids", "_mask", "bbox", "spatial_shapes")
_CONVOLUTION_SIZES = {nn.Conv1d: (1024,), nn.Conv2d: (224, 224), nn.Conv3d: (16, 112, 112)}


def _is_matrix(parameter: torch.Tensor | None) -> bool:
    return parameter is not None and (nn.parameter.is_lazy(parameter) or parameter.dim() > 1)


def _first_layer(modules: Sequence[nn.Module]) -> nn.Module | None:
    return next((m for m in modules if any(map(_is_matrix, m._parameters.values()))), None)


def _layers(model: object, modules: Sequence[nn.Module]) -> list[nn.Module]:
    """In declared order, leaving out models whose own weights are mere tokens or scales."""
    ordered = model.modules() if isinstance(model, nn.Module) else modules
    return [module for module in ordered if not module._modules or isinstance(module, nn.MultiheadAttention)]


def _is_shape(shape: object) -> bool:
    return isinstance(shape, tuple | list) and all(type(size) is int and size >= 0 for size in shape)


def _integers(
    name: str, shape: Shape, dtype: torch.dtype, model: object, first: nn.Module | None, noise: torch.Generator
) -> torch.Tensor:
    """Values that are valid as the model's tokens."""
    stated = Stated(model if name and isinstance(model, nn.Module) else nn.Module())
    sizes = [size for size in stated.values("vocab_size") if type(size) is int and size > 1]
    vocabulary = 2 if name == "token_type_ids" else min(sizes, default=getattr(first, "num_embeddings", 2))
    ids = torch.randint(
        min(vocabulary, 1000, torch.iinfo(dtype).max), shape, dtype=dtype, generator=noise, device="cpu"
    )
    # Classifiers on an encoder and a decoder read the end-of-sequence token, and need one in each row.
    if name == "input_ids" and any(stated.values("is_encoder_decoder")) and ids.dim() and dtype is torch.int64:
        end = stated.size("eos_token_id")
        if 0 < end < vocabulary:
            ids[ids == end] = end - 1
            ids[..., -1:] = end
    return ids


def wanted_inputs(model: object, modules: Sequence[nn.Module], input_shape: Any, dtype: Any) -> list[Wanted]:
    """For one shape, a list of shapes, or a dict of keyword names to shapes."""
    named = isinstance(input_shape, Mapping)
    shapes = list(input_shape.values()) if named else [input_shape] if _is_shape(input_shape) else input_shape
    if not isinstance(shapes, tuple | list) or not all(map(_is_shape, shapes)):
        raise ValueError(f"input_shape must be like (1, 3, 224, 224), or a list or dict of such, not {input_shape!r}")
    dtypes = list(dtype) if isinstance(dtype, tuple | list) else [dtype] * len(shapes)
    if len(dtypes) != len(shapes):
        raise ValueError(f"there are {len(dtypes)} dtypes for {len(shapes)} input shapes")

    layers = _layers(model, modules)
    takes_tokens = isinstance(_first_layer(layers), nn.Embedding | nn.EmbeddingBag)
    floats = (p.dtype for m in layers for p in m._parameters.values() if p is not None and p.is_floating_point())
    real, stated = next(floats, torch.get_default_dtype()), session_inputs(model)
    wanted = []
    for at, (shape, kind) in enumerate(zip(shapes, dtypes, strict=True)):
        name = list(input_shape)[at] if named else ""
        if kind is None and (own := stated.get(name or next(islice(stated, at, None), ""))):
            kind = own.dtype
        is_tokens = name.endswith(_INTEGERS) if named else takes_tokens
        chosen = (torch.int64 if is_tokens else real) if kind is None else getattr(torch, str(kind), kind)
        if not isinstance(chosen, torch.dtype):
            raise ValueError(f"dtype must be a torch dtype or its name, such as 'float16', not {kind!r}")
        wanted.append(Wanted(name, tuple(shape), chosen))
    return wanted


def make_up(model: object, modules: Sequence[nn.Module], inputs: Sequence[Wanted]) -> Arguments:
    """Random tensors. They are the same each time, and the program's random stream is not used."""
    patches = next((shape[1] for name, shape, _ in inputs if name == "pixel_values" and len(shape) == 3), 0)
    tensors = []
    for seed, (name, shape, dtype) in enumerate(inputs):
        noise = torch.Generator().manual_seed(seed)  # On shapes alone, they may be drawn in another order.
        if name.endswith("_mask") or dtype is torch.bool:
            tensors.append(torch.ones(shape, dtype=dtype))
        elif name == "bbox":
            tensors.append(torch.zeros(shape, dtype=dtype))
        elif name == "spatial_shapes" and patches:  # A square of them.
            tensors.append(torch.full(shape, math.isqrt(patches), dtype=dtype))
        elif dtype.is_floating_point or dtype.is_complex:
            tensors.append(torch.randn(shape, generator=noise, device="cpu").to(dtype))
        else:
            tensors.append(_integers(name, shape, dtype, model, _first_layer(_layers(model, modules)), noise))
    named: dict[str, object] = {one.name: tensor for one, tensor in zip(inputs, tensors, strict=True) if one.name}
    return ((), named) if named else (tuple(tensors), {})


def guess_shape(model: object, method: str) -> Any:
    """The input shape that a model states or that its first layer suggests, or None."""
    if not isinstance(model, nn.Module):
        return {name: wanted.shape for name, wanted in session_inputs(model).items()} or None
    if (shapes := named_shapes(model, method)) or method not in AS_FORWARD:
        return shapes
    first: Any = _first_layer(_layers(model, ()))
    required = sum(parameters_of(model).values())
    up_to_first = takewhile(lambda module: module is not first, model.modules())
    if required <= 1 and (image := timm_image(up_to_first)):
        return (1, *image)
    width = getattr(first, "input_size", None) or getattr(first, "embed_dim", None)
    if isinstance(first, nn.RNNCellBase):
        return (1, width)
    if width and hasattr(first, "batch_first"):
        sequence = (1, TOKENS, width) if first.batch_first else (TOKENS, 1, width)
        # Attention takes a query, a key and a value, and a decoder takes a target and a memory.
        return [sequence] * required if required > 1 and isinstance(first, nn.MultiheadAttention) else sequence
    if required > 1 or isinstance(first, nn.modules.lazy.LazyModuleMixin):
        return None
    for kind, sizes in _CONVOLUTION_SIZES.items():
        if isinstance(first, kind):
            stated = (299, 299) if type(model).__name__ == "Inception3" else Stated(model).image_size(len(sizes))
            return (1, first.in_channels, *(stated or sizes))
    if isinstance(first, nn.Embedding):
        return tokens(Stated(model))
    return (1, first.in_features) if isinstance(first, nn.Linear) else None
