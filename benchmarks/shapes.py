"""Summaries on shapes alone: how much sooner they come than the peers', and whether they equal those of a real run."""

import functools
import logging
import os
import random
from pathlib import Path
from unittest import mock

import inputs
import torch
import torchvision
from models import with_flop_counter, with_torchinfo
from timing import in_a_new_process, seconds, show

import graphprof
from graphprof.oneshot.shapes.tape import Tape

MOST_PARAMS = 150_000_000  # Of a shrunk architecture.


def language(name, **settings):
    import transformers

    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))


LARGE = {
    "resnet50, batch 32": (torchvision.models.resnet50, (32, 3, 224, 224)),
    "BERT, 4 x 512": (functools.partial(language, "bert"), (4, 512)),
    "GPT-2, 4 x 512": (functools.partial(language, "gpt2", use_cache=False), (4, 512)),
    "ViT-L/16": (torchvision.models.vit_l_16, (1, 3, 224, 224)),
}


def with_fvcore(model, x):
    from fvcore.nn import FlopCountAnalysis, flop_count_table

    logging.getLogger("fvcore").setLevel(logging.ERROR)
    return flop_count_table(FlopCountAnalysis(model, x))


def peer_seconds(peer, model, x):
    try:
        return seconds(lambda: peer(model, x))
    except Exception:  # fvcore cannot trace every model.
        return None


def peak_mb():
    """Linux only. `getrusage` would give the peak of the parent process."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def growth_mb(name, batch):
    make, shape = LARGE[name]
    model, before = make(), peak_mb()
    graphprof.summary(model, input_shape=(batch, *shape[1:]))
    return peak_mb() - before


@torch.no_grad()
def speed():
    rows = []
    for name, (make, shape) in LARGE.items():
        model = make().eval()
        ours, huge = (
            seconds(lambda: str(graphprof.summary(model, input_shape=(batch, *shape[1:]))))  # noqa: B023
            for batch in (shape[0], 4096)
        )
        x = torch.randn(shape) if len(shape) > 2 else torch.randint(1000, shape)
        peers = [peer_seconds(peer, model, x) for peer in (with_torchinfo, with_flop_counter, with_fvcore)]
        times = [f"{time:.2f}" if time else "-" for time in (ours, huge, *peers)]
        rows.append((name, *times, f"{min(filter(None, peers)) / ours:.1f}"))
    headers = ["graphprof", "at batch 4,096", "torchinfo", "FlopCounterMode", "fvcore", "best peer over graphprof"]
    show(rows, ["seconds in all", *headers])
    code = "import shapes; print(shapes.growth_mb('resnet50, batch 32', {}))"
    show([(batch, f"{in_a_new_process(code.format(batch)):.0f}") for batch in (32, 4096)], ["resnet50's batch", "MB"])


def outcome(model, **options):
    """Whether the two recordings are equal in every field, and whether the model read a value that was put off."""
    try:
        real = graphprof.summary(model, shapes_only=False, **options)._recording
    except ValueError:
        return "not run"
    run, reads = Tape.run, []
    with mock.patch.object(Tape, "run", lambda tape: (reads.append(len(tape.placeholders)), run(tape))):
        alone = graphprof.summary(model, shapes_only=True, **options)._recording
    if alone != real:  # The first run may have filled a cache.
        real = graphprof.summary(model, shapes_only=False, **options)._recording
    return "DIFFERENT" if alone != real else "equal, and values were read" if any(reads) else "equal"


def vision_outcome(name):
    with torch.device("meta" if name.startswith(("vgg", "vit", "convnext", "swin")) else "cpu"):
        model = torchvision.models.get_model(name, **({"init_weights": False} if name[:3] in ("goo", "inc") else {}))
    if next(model.parameters()).is_meta:  # Drawing their weights takes longer than running them.
        for tensor in model.to_empty(device="cpu").state_dict().values():
            tensor.zero_()
    return outcome(model)


def narrow(config):
    """So that a language model's weights fit in memory."""
    for key, value in list(vars(config).items()):
        if hasattr(value, "sub_configs"):
            narrow(value)
        elif type(value) is int and key.endswith("token_id"):
            setattr(config, key, min(value, 1999))
        elif type(value) is int and key.startswith("vocab_size"):
            setattr(config, key, min(value, 2000))
    heads = vars(config).get("num_attention_heads")
    if type(heads) is int and vars(config).get("hidden_size", 0) > 1024:
        config.hidden_size = heads * 16


def transformers_outcome(name):
    from transformers import AutoConfig, AutoModel
    from transformers.initialization import no_init_weights

    try:
        config = AutoConfig.for_model(name, **inputs.SETTINGS.get(name, {}))
        inputs.shrink(config)
        narrow(config)
        with torch.device("meta"):
            if sum(p.numel() for p in AutoModel.from_config(config).parameters()) > MOST_PARAMS:
                return "not run"
        with no_init_weights():
            model = AutoModel.from_config(config)
        for parameter in model.parameters():
            parameter.data.fill_(0.01)
    except Exception:
        return "not run"
    return outcome(model)


def tabulate_outcomes(title, names, outcome_of):
    groups = {}
    for name in names:
        groups.setdefault(outcome_of(name), []).append(name)
    show([(key, len(group), " ".join(group)) for key, group in sorted(groups.items())], [title, "models", "names"])


def identity():
    """The smallest of each torchvision family, and a sample of the architectures. ARCHITECTURES=all takes each."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRANSFORMERS_VERBOSITY="error")
    families = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t
        mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5
        squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32 r3d_18"""
    tabulate_outcomes("torchvision", families.split(), vision_outcome)
    names = Path(__file__).with_name("architectures.txt").read_text().split()
    sample = names if os.environ.get("ARCHITECTURES") == "all" else random.Random(0).sample(names, 40)
    tabulate_outcomes("transformers", sorted(sample), transformers_outcome)
