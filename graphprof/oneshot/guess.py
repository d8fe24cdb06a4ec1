"""Made-up inputs, of a given shape or of the one that a model states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from graphprof.oneshot.inputs import Arguments

_TOKENS = 128
_CONVOLUTION_SIZES = {nn.Conv1d: (1024,), nn.Conv2d: (224, 224), nn.Conv3d: (16, 112, 112)}


def _first_layer(modules: Sequence[nn.Module]) -> nn.Module | None:
    return next((m for m in modules if any(p is not None and p.dim() > 1 for p in m._parameters.values())), None)


def _layers(model: object, modules: Sequence[nn.Module]) -> list[nn.Module]:
    """In declared order, leaving out models whose own weights are mere tokens or scales."""
    ordered = model.modules() if isinstance(model, nn.Module) else modules
    return [module for module in ordered if not module._modules or isinstance(module, nn.MultiheadAttention)]


def _is_shape(shape: object) -> bool:
    return isinstance(shape, tuple | list) and all(type(size) is int and size >= 0 for size in shape)


def make_up(model: object, modules: Sequence[nn.Module], input_shape: Any, dtype: Any) -> Arguments:
    """Random tensors for one shape, a list of shapes, or a dict of keyword names to shapes."""
    named = isinstance(input_shape, Mapping)
    shapes = list(input_shape.values()) if named else [input_shape] if _is_shape(input_shape) else input_shape
    if not isinstance(shapes, tuple | list) or not all(map(_is_shape, shapes)):
        raise ValueError(f"input_shape must be like (1, 3, 224, 224), or a list or dict of such, not {input_shape!r}")
    dtypes = list(dtype) if isinstance(dtype, tuple | list) else [dtype] * len(shapes)
    if len(dtypes) != len(shapes):
        raise ValueError(f"there are {len(dtypes)} dtypes for {len(shapes)} input shapes")

    layers = _layers(model, modules)
    first = _first_layer(layers)
    floats = (p.dtype for m in layers for p in m._parameters.values() if p is not None and p.is_floating_point())
    real = next(floats, torch.get_default_dtype())
    vocabulary = min(getattr(first, "num_embeddings", 2), 1000)
    tensors = []
    for name, shape, kind in zip(input_shape if named else [""] * len(shapes), shapes, dtypes, strict=True):
        tokens = name.endswith(("_ids", "_mask")) if named else isinstance(first, nn.Embedding | nn.EmbeddingBag)
        chosen = (torch.int64 if tokens else real) if kind is None else getattr(torch, str(kind), kind)
        if not isinstance(chosen, torch.dtype):
            raise ValueError(f"dtype must be a torch dtype or its name, such as 'float16', not {kind!r}")
        if name.endswith("_mask") or chosen is torch.bool:
            tensors.append(torch.ones(shape, dtype=chosen))
        elif chosen.is_floating_point or chosen.is_complex:
            tensors.append(torch.randn(shape).to(chosen))
        else:
            high = min(2 if name == "token_type_ids" else vocabulary, torch.iinfo(chosen).max)
            tensors.append(torch.randint(high, shape, dtype=chosen))
    return ((), dict(zip(input_shape, tensors, strict=True))) if named else (tuple(tensors), {})


def guess_shape(model: object, method: str) -> Any:
    """The input shape of a common kind of model, or None."""
    if not isinstance(model, nn.Module) or method not in ("__call__", "forward", "generate"):
        return None
    if isinstance(name := getattr(model, "main_input_name", None), str):
        return _guess_for_transformers(model.config, name, method)
    first: Any = _first_layer(_layers(model, ()))
    for kind, sizes in _CONVOLUTION_SIZES.items():
        if isinstance(first, kind):
            side = 299 if type(model).__name__ == "Inception3" else getattr(model, "image_size", None)
            return (1, first.in_channels, *((side,) * len(sizes) if type(side) is int else sizes))
    if isinstance(first, nn.Embedding):
        return (1, _TOKENS)
    width = getattr(first, "input_size", None) or getattr(first, "embed_dim", None)
    if width:
        return (1, _TOKENS, width) if first.batch_first else (_TOKENS, 1, width)
    return (1, first.in_features) if isinstance(first, nn.Linear) else None


def _guess_for_transformers(config: object, name: str, method: str) -> dict[str, tuple[int, ...]] | None:
    def setting(key: str, default: int) -> int:
        return value if type(value := getattr(config, key, None)) is int else default

    length = min(_TOKENS, setting("max_position_embeddings", _TOKENS), setting("max_target_positions", _TOKENS))
    side = setting("image_size", 224)
    shapes = {
        "input_ids": (1, length // 2 if method == "generate" else length),
        "pixel_values": (1, setting("num_channels", 3), side, side),
        "input_features": (1, setting("num_mel_bins", 80), 2 * setting("max_source_positions", 1500)),
        "input_values": (1, 16_000),
    }
    if name not in shapes:
        return None
    decodes = getattr(config, "is_encoder_decoder", False) and method != "generate"
    return {name: shapes[name], **({"decoder_input_ids": (1, length)} if decodes else {})}
