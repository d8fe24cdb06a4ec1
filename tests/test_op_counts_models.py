"""Whole models against published figures and closed forms, with no unknown op."""

import pytest
import torch

from graphprof.meters.dispatch import watch_ops


def count(fn, *args, **kwargs):
    costs = []

    def on_op(op, *call):
        if not op.is_free:
            costs.append(op.rule and op.rule(*call))
            assert costs[-1] is not None, f"{op.name} is unknown"

    with watch_ops(on_op):
        fn(*args, **kwargs)
    return sum(cost[0] for cost in costs), sum(cost[1] for cost in costs)


@pytest.mark.parametrize(
    ("name", "macs"),
    {
        "alexnet": 714188480,
        "resnet18": 1814073344,
        "resnet50": 4089184256,
        "resnext50_32x4d": 4230479872,
        "mobilenet_v2": 300774272,
        "mobilenet_v3_small": 56510400,
        "inception_v3": 5713216096,
        "convnext_tiny": 4455531264,
        "vit_b_16": 17563828224,
        "swin_t": 4490566656,
    }.items(),
)
def test_torchvision_reference(name, macs):
    models = pytest.importorskip("torchvision.models")
    side, options = (299, {"init_weights": False}) if name == "inception_v3" else (224, {})
    with torch.device("meta"):
        model, x = models.get_model(name, **options).eval(), torch.empty(1, 3, side, side)
    with torch.no_grad():
        assert count(model, x)[0] == macs


def test_torchvision_ops():
    ops = pytest.importorskip("torchvision.ops")
    x, boxes = torch.randn(1, 4, 8, 8), [torch.tensor([[0.0, 0, 4, 6]])]
    deformable = count(ops.DeformConv2d(4, 6, 3, groups=2), x, torch.zeros(1, 18, 6, 6))
    assert deformable == (6 * 36 * 2 * 9, 6 * 36 + 8 * 36 * 4 * 9)
    assert count(ops.roi_align, x, boxes, 2) == (0, 8 * 4 * 4 * 6)
    assert count(ops.roi_align, x, boxes, 2, sampling_ratio=2) == (0, 8 * 4 * 4 * 4)


def test_gpt2_reference():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    assert count(model, torch.zeros(1, 16, dtype=torch.long, device="meta"))[0] == 1981231104


T, D, FF, V, FRAMES = 6, 32, 48, 50, 10
HEAD, MLP = T * D * V, 2 * T * D * FF
SIZES = {"hidden_size": D, "intermediate_size": FF, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "num_key_value_heads": 2}
WHISPER = {"d_model": D, "num_mel_bins": 8, "max_source_positions": FRAMES, "pad_token_id": 0}
for stack in ("encoder", "decoder"):
    WHISPER |= {f"{stack}_layers": 1, f"{stack}_attention_heads": 4, f"{stack}_ffn_dim": FF}


def attention(queries=T, keys=T, key_width=D):
    return 2 * queries * D * D + 2 * keys * D * key_width + 2 * queries * keys * D


GROUPED = attention(key_width=D // 2)
# class: (configuration, MACs)
FAMILIES = {
    "BertModel": (SIZES, 2 * (attention() + MLP) + D * D),
    "GPT2LMHeadModel": (
        {"n_embd": D, "n_inner": FF, "n_layer": 2, "n_head": 4},
        2 * (attention() + MLP) + HEAD,
    ),
    "LlamaForCausalLM": (DECODER, 2 * (GROUPED + 3 * T * D * FF) + HEAD),
    "MixtralForCausalLM": (
        {**DECODER, "num_local_experts": 4, "num_experts_per_tok": 2},
        2 * (GROUPED + T * D * 4 + 2 * 3 * T * D * FF) + HEAD,
    ),
    "T5ForConditionalGeneration": (
        {"d_model": D, "d_ff": FF, "d_kv": 8, "num_heads": 4, "num_layers": 1},
        3 * attention() + 2 * MLP + HEAD,
    ),
    "WhisperForConditionalGeneration": (
        WHISPER,
        3 * D * FRAMES * (2 * 8 + D) + attention(FRAMES, FRAMES) + 2 * FRAMES * D * FF
        + attention() + attention(T, FRAMES) + MLP + HEAD,
    ),
}  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_closed_forms(family):
    kind = getattr(pytest.importorskip("transformers"), family)
    options, macs = FAMILIES[family]
    model, ids = kind(kind.config_class(vocab_size=V, **options)).eval(), torch.randint(V, (1, T))
    inputs = {"input_features": torch.randn(1, 8, 2 * FRAMES)} if "Whisper" in family else {"input_ids": ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    cost = count(model, **inputs)
    assert cost[0] == macs
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16)):
        with mode:
            assert count(model, **inputs) == cost


def test_cached_decoding_attends_from_one_token():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(vocab_size=V, eos_token_id=None, **DECODER)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(V, (1, T))
    first, both = (count(model.generate, ids, max_new_tokens=n, do_sample=True)[0] for n in (1, 2))
    assert both - first == 2 * (3 * D * D + 2 * (T + 1) * D + 3 * D * FF) + D * V
