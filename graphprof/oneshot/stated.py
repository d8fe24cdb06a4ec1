"""The shapes of inputs with well-known names, as a model's configs and layers state them.

The names are those of transformers, which many other models use too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from graphprof.discovery.functions import signature_of

Shape = tuple[int, ...]
TOKENS = 128
AS_FORWARD = ("__call__", "forward", "generate")  # The methods that take what `forward` does.
_SIDE = 224
_FRAMES = 16
_SPECTROGRAM_FRAMES = 100  # One second.
_CONTENT = ("input_ids", "pixel_values", "pixel_values_videos", "input_values", "input_features")
# Those that a model cannot do without, though its signature gives them a default.
_COMPANIONS = ("bbox", "spatial_shapes", "decoder_input_values")
_PLACEHOLDERS = [f"{kind}_token_{what}" for kind in ("image", "video", "audio") for what in ("id", "index")]


class Wanted(NamedTuple):
    """An input to make up. A positional one has no name."""

    name: str
    shape: Shape
    dtype: torch.dtype


def session_inputs(model: Any) -> dict[str, Wanted]:
    """Those of an ONNX Runtime session, if all are tensors. Its free dimensions get the sizes of other guesses."""
    is_session = any(cls.__name__ == "InferenceSession" for cls in type(model).__mro__)
    inputs = {}
    for node in model.get_inputs() if is_session else ():
        dtype = getattr(torch, node.type.removeprefix("tensor(").removesuffix(")"), None)
        if not isinstance(dtype, torch.dtype):
            return {}
        usual = (1, 3, _SIDE, _SIDE) if len(node.shape) == 4 else (1, *[TOKENS] * len(node.shape))
        shape = tuple(size if _is_size(size) else usual[at] for at, size in enumerate(node.shape))
        inputs[node.name] = Wanted(node.name, shape, dtype)
    return inputs


def _fields(config: object) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    fields = getattr(config, "__dict__", {})
    return {**{alias: fields.get(key) for alias, key in getattr(config, "attribute_map", {}).items()}, **fields}


def _configs(config: object, path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    yield path, (fields := _fields(config))
    for key, value in fields.items():
        if hasattr(type(value), "model_type") and path.count("/") < 3:
            yield from _configs(value, f"{path}/{key}")


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0


class Stated:
    """What a model says about its input."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.config = next((vars(module)["config"] for module in self.modules if "config" in vars(module)), None)
        self._configs = list(_configs(self.config))

    def values(self, *keys: str, part: str = "") -> list[Any]:
        """The settings with those names. The sub-configs named like `part` come first, and then the outermost."""
        ordered = sorted(self._configs, key=lambda item: part not in item[0])
        return [fields[key] for _, fields in ordered for key in keys if fields.get(key) is not None]

    def size(self, *keys: str, part: str = "", default: int = 0) -> int:
        return next(filter(_is_size, self.values(*keys, part=part)), default)

    def layer(self, kind: type[nn.Module]) -> Any:
        return next((module for module in self.modules if isinstance(module, kind)), None)

    def image_size(self, dimensions: int = 2) -> Shape | None:
        sizes = self.values("image_size", "img_size", "crop_size", part="vision")
        sizes += [vars(module).get(key) for module in self.modules for key in ("image_size", "img_size")]
        return next(filter(None, (_sides(size, dimensions) for size in sizes)), None)


def _sides(value: Any, dimensions: int = 2) -> Shape | None:
    """A size such as 224, (224, 160) or {"height": 224, "width": 160}."""
    if isinstance(value, Mapping):
        value = value.get("height"), value.get("width")
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,) * dimensions
    return sizes if len(sizes) == dimensions and all(map(_is_size, sizes)) else None


def timm_image(modules: Iterable[nn.Module]) -> Shape | None:
    """That of the first timm model among these.

    `pretrained_cfg` describes the published weights, and stays the same when the model is built for another input.
    """
    for module in modules:
        config = vars(module).get("pretrained_cfg") or vars(module).get("default_cfg")
        if isinstance(config, Mapping) and (size := _sides(config.get("input_size"), 3)):
            built = Stated(module).image_size() if config.get("fixed_input_size") else None
            return vars(module).get("in_chans", size[0]), *(built or size[1:])
    return None


def tokens(stated: Stated) -> Shape:
    keys = "max_position_embeddings", "max_target_positions", "max_seq_len", "context_length"
    limit = min(filter(None, (stated.size(key, part="text") for key in keys)), default=0)
    for table in stated.modules:  # RoBERTa and its heirs count positions from after that of the padding.
        if isinstance(table, nn.Embedding) and table.num_embeddings == limit and table.padding_idx is not None:
            return 1, min(TOKENS, max(limit - table.padding_idx - 1, 1))
    return 1, min(TOKENS, limit or TOKENS)


def _image(stated: Stated) -> Shape:
    usual = timm_image(stated.modules) or (3, _SIDE, _SIDE)
    channels = stated.size("num_channels", "in_channels", "in_chans", part="vision", default=usual[0])
    return channels, *(stated.image_size() or usual[1:])


def _frames(stated: Stated) -> int:
    return stated.size("num_frames", "frames_per_clip", part="vision")


def _pixels(stated: Stated) -> Shape:
    if (patches := stated.size("num_patches", part="vision")) and not stated.layer(nn.Conv2d):
        return 1, patches, _image(stated)[0] * stated.size("patch_size", part="vision") ** 2
    return (1, frames, *_image(stated)) if (frames := _frames(stated)) else (1, *_image(stated))


def _waveform(stated: Stated) -> Shape:
    """One second of sound. A codec takes it by channel, and a model with mel bins and a length takes a spectrogram."""
    if (bins := stated.size("num_mel_bins")) and (length := stated.size("max_length")):
        return 1, length, bins
    samples = stated.size("sampling_rate", "sample_rate", default=16_000)
    if stated.values("audio_channels", "codebook_size") or stated.layer(nn.ConvTranspose1d):
        return 1, stated.size("audio_channels", default=1), samples
    return 1, samples


def _spectrogram(stated: Stated) -> Shape:
    keys = "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size", "input_dim"
    bins = stated.size(*keys, part="audio", default=80)
    if side := stated.size("spec_size", part="audio"):  # It is folded into a square image.
        return 1, 1, side * side // bins, bins
    # Time comes last where a convolution reads the mel bins. Whisper and its heirs also fix the length.
    if stated.size("num_mel_bins", "feature_size") == getattr(stated.layer(nn.Conv1d), "in_channels", None):
        return 1, bins, 2 * stated.size("max_source_positions", part="audio") or _SPECTROGRAM_FRAMES
    return 1, _SPECTROGRAM_FRAMES, bins


def _series(stated: Stated) -> Shape:
    """The context, and as much before it as the longest lag looks back."""
    lags = next(iter(stated.values("lags_sequence")), [0])
    length = stated.size("context_length", default=TOKENS) + max(lags)
    if channels := stated.size("num_input_channels"):
        return 1, length, channels
    return (1, length, width) if (width := stated.size("input_size")) > 1 else (1, length)


_SHAPES: dict[str, Callable[[Stated], Shape]] = {
    "input_ids": tokens,
    "attention_mask": tokens,
    "token_type_ids": tokens,
    "bbox": lambda stated: (*tokens(stated), 4),
    "pixel_values": _pixels,
    "pixel_values_videos": lambda stated: (1, _frames(stated) or _FRAMES, *_image(stated)),
    "pixel_attention_mask": lambda stated: _pixels(stated)[:2],
    "spatial_shapes": lambda stated: (1, 2),
    "input_values": _waveform,
    "input_features": _spectrogram,
    "decoder_input_values": lambda stated: (1, _SPECTROGRAM_FRAMES, stated.size("num_mel_bins", default=80)),
    "past_values": _series,
    "past_observed_mask": _series,
    "past_time_features": lambda stated: (*_series(stated)[:2], stated.size("num_time_features")),
}


def _rule(name: str) -> Callable[[Stated], Shape] | None:
    """`decoder_input_ids` is shaped as `input_ids` is."""
    return _SHAPES.get(name) or next((rule for known, rule in _SHAPES.items() if name.endswith(f"_{known}")), None)


def parameters_of(model: nn.Module, method: str = "forward") -> dict[str, bool]:
    """Whether each named parameter of a method is required. For a mere wrapper, those of what it wraps."""
    if hasattr(model, "main_input_name"):  # PEFT and torch.compile pass on the attributes of the model inside.
        model = next((module for module in model.modules() if hasattr(type(module), "main_input_name")), model)
    try:
        parameters = signature_of(getattr(model, method)).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return {}
    named = {p.name: p.default is p.empty for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    inner = list(model.children())
    passes_on = not named and len(inner) == 1 and any(p.kind is p.VAR_KEYWORD for p in parameters)
    return parameters_of(inner[0], method) if passes_on else named


def named_shapes(model: nn.Module, method: str) -> dict[str, Shape] | None:
    """The shape of each input that the model needs, or None unless all their names are known."""
    parameters = parameters_of(model, "forward" if method in AS_FORWARD else method)
    names = [name for name, required in parameters.items() if required]
    content = [name for name in _CONTENT if name in parameters]
    main = getattr(model, "main_input_name", None) if method in AS_FORWARD else None
    # A transformer whose main input is of no known kind has no front end, and takes vectors of its own width.
    if names == [main] and not _rule(names[0]) and (width := Stated(model).size("d_model", "hidden_size")):
        return {names[0]: (1, TOKENS, width)}
    if not all(map(_rule, names)) or not (names or content or main in _CONTENT):
        return None
    stated = Stated(model)
    if stated.config is None and "input_ids" not in content:  # Its first layer tells more than the names do.
        return None
    # Such a model reads an image or a sound only where the prompt holds the right number of placeholder tokens.
    if "input_ids" in content and (
        stated.values(*_PLACEHOLDERS) or any(hasattr(type(m), "get_placeholder_mask") for m in stated.modules)
    ):
        content = ["input_ids"]
    names = [*content, *names, *(name for name in _COMPANIONS if name in parameters)] or [str(main)]
    if "spatial_shapes" in names:
        names += [name for name in parameters if name == "pixel_attention_mask"]
    if method != "generate" and "decoder_input_ids" in parameters:
        names.append("decoder_input_ids")
    shapes = {name: rule(stated) for name in names if (rule := _rule(name))}
    if method == "generate" and "input_ids" in shapes:  # The new tokens need room.
        shapes["input_ids"] = 1, shapes["input_ids"][1] // 2
    return shapes
