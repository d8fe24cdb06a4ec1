"""Count the timm and transformers models that `graphprof.summary(model)` runs with no input. Nothing is downloaded.

`architectures.txt` holds two samples of the 645 model types that `AutoModel` has in transformers 5.27, in alphabetical
order. The first is every fourth type, plus CLIP, SigLIP, BLIP, XLNet, and the video models and audio codecs. The second
is the types halfway between those, and was kept aside while the guesses were written. Both leave out the types that
have no package of their own, most of which are parts of another model.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import graphprof

LAYERS = 2
CPU_PARAMS = 1_500_000_000
NOT_BUILT = "not built"
# The default configs of these lack a setting that every checkpoint has, and without which no input runs.
SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": 50265},
    "chameleon": {"vocabulary_map": {"<image>": 8711}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "emu3": {"vocabulary_map": {"<image>": 151646}},
    "funnel": {"architectures": ["FunnelModel"]},
    "informer": {"prediction_length": 24, "num_time_features": 2},
    "instructblip": {"image_token_index": 50265},
    "vjepa2": {"frames_per_clip": 4},  # Only for speed: its 64 frames take minutes on the CPU.
}


def brief(error: BaseException) -> str:
    error = error.__cause__ or error
    return " ".join(f"{type(error).__name__}: {error}".split())[:110]


def timm_failure(name: str) -> str | None:
    import timm

    try:
        with torch.device("meta"):
            model = timm.create_model(name)
    except (RuntimeError, NotImplementedError):  # It works out its widths with tensors, whose values it needs.
        model = timm.create_model(name).to("meta")
    stated = f"float32{[1, *model.pretrained_cfg['input_size']]}"
    try:
        guessed = graphprof.summary(model, layers=0).totals.input_shape
    except ValueError as error:
        return brief(error)
    return None if guessed == stated else f"{guessed}, not {stated}"


def shrink(config: Any) -> None:
    """Fewer and thinner layers. Nothing that describes the input changes."""
    for key, value in list(vars(config).items()):
        if hasattr(value, "sub_configs"):
            shrink(value)
        elif type(value) is int and key.endswith(("intermediate_size", "ffn_dim", "ffn_hidden_size")):
            setattr(config, key, min(value, 64))
        elif type(value) is int and key in ("num_hidden_layers", "encoder_layers", "decoder_layers", "n_layer"):
            setattr(config, key, min(value, LAYERS))


def build(name: str, device: str, dtype: torch.dtype = torch.float32, small: bool = False) -> torch.nn.Module:
    from transformers import AutoConfig, AutoModel
    from transformers.initialization import no_init_weights

    config = AutoConfig.for_model(name, **SETTINGS.get(name, {}))
    if small:
        shrink(config)
    with torch.device(device), no_init_weights():
        model = AutoModel.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        if device == "cpu" and parameter.numel() < 10_000_000:  # Larger ones get fresh pages, which read as zero.
            parameter.data.fill_(0.01)
    return model


def failure_of(model: torch.nn.Module) -> str | None:
    try:
        graphprof.summary(model, layers=0)
    except ValueError as error:
        return brief(error)
    return None


def transformers_failure(name: str) -> str | None:
    """The default model on the meta device. One that needs its tensors' values is shrunk and run on the CPU."""
    try:
        model = build(name, "meta")
    except Exception as error:
        return f"{NOT_BUILT} ({brief(error)})"
    why = failure_of(model)
    if why and "BFloat16" in why:  # The meta device has no float32 kernel for a mixture of experts.
        why = failure_of(build(name, "meta", torch.bfloat16))
    try:
        if why and sum(parameter.numel() for parameter in build(name, "meta", small=True).parameters()) < CPU_PARAMS:
            return failure_of(build(name, "cpu", small=True))
    except Exception as error:
        return f"{why}; not shrunk ({brief(error)})"
    return why


def count(title: str, names: Iterable[str], failure: Callable[[str], str | None]) -> None:
    outcomes = {name: failure(name) for name in names}
    failed = {name: why for name, why in outcomes.items() if why}
    built = sum(not (why or "").startswith(NOT_BUILT) for why in outcomes.values())
    passed = len(outcomes) - len(failed)
    print(f"{title}: {passed} of {built} ({passed / built:.1%}).\n")
    if failed:
        print(tabulate(failed.items(), ["model", "why not"], "github") + "\n", flush=True)


def timm_families() -> list[str]:
    """The first model of each of timm's modules."""
    import timm

    return [timm.list_models(module=module)[0] for module in timm.list_modules() if timm.list_models(module=module)]


def guessed_inputs() -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRANSFORMERS_VERBOSITY="error")
    first, second = Path(__file__).with_name("architectures.txt").read_text().split("\n\n")
    count("timm families that run at the size they state", timm_families(), timm_failure)
    count("transformers architectures that run", first.split(), transformers_failure)
    count("transformers architectures that run, of those kept aside", second.split(), transformers_failure)
