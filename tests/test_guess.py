"""Inputs that are guessed from what a model states. `benchmarks/inputs.py` tries hundreds more."""

import pytest
import torch
from torch import nn

import graphprof

TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**TINY, "vocab_size": 50, "max_position_embeddings": 12, "bos_token_id": 1, "eos_token_id": 2}
VISION = {**TINY, "image_size": 16, "patch_size": 8}
TOWERS = {"text_config": TEXT, "vision_config": VISION}
SEQ2SEQ = {"d_model": 8, "vocab_size": 50, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2} | {
    f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")
}
CODEC = {"hidden_size": 8, "num_filters": 2, "sampling_rate": 640, "codebook_size": 4, "target_bandwidths": [0.1]}


def guessed(model, **options):
    return graphprof.summary(model, **options).totals.input_shape


def built(name, **settings):
    kind = getattr(pytest.importorskip("transformers"), name)
    return kind(kind.config_class(**settings))


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("CLIPModel", TOWERS, "int64[1, 12], float32[1, 3, 16, 16]"),
        ("SiglipModel", TOWERS, "int64[1, 12], float32[1, 3, 16, 16]"),
        ("BlipForConditionalGeneration", TOWERS, "int64[1, 12], float32[1, 3, 16, 16]"),
        (
            "Siglip2VisionModel",
            {**TINY, "num_patches": 9, "patch_size": 2},
            "float32[1, 9, 12], int64[1, 9], int64[1, 2]",
        ),
        ("ViTModel", {**VISION, "image_size": [16, 24], "num_channels": 1}, "float32[1, 1, 16, 24]"),
        ("VideoMAEModel", {**VISION, "num_frames": 4}, "float32[1, 4, 3, 16, 16]"),
        ("EncodecModel", {**CODEC, "audio_channels": 2}, "float32[1, 2, 640]"),
        ("ASTModel", {**TINY, "max_length": 32, "num_mel_bins": 16}, "float32[1, 32, 16]"),
        (
            "WhisperModel",
            {**SEQ2SEQ, "num_mel_bins": 4, "max_source_positions": 5, "max_target_positions": 6},
            "float32[1, 4, 10], int64[1, 6]",
        ),
        ("Speech2TextModel", {**SEQ2SEQ, "conv_channels": 8}, "float32[1, 100, 80], int64[1, 128]"),
        ("XLNetModel", {"d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8, "vocab_size": 50}, "int64[1, 128]"),
        ("RobertaModel", {**TEXT, "pad_token_id": 1}, "int64[1, 10]"),
        ("PerceiverModel", {"d_model": 8, "d_latents": 8, "num_self_attends_per_block": 1}, "float32[1, 128, 8]"),
        ("BartForSequenceClassification", SEQ2SEQ, "int64[1, 128], int64[1, 128]"),
        ("LlavaModel", {**TOWERS, "image_token_index": 50}, "int64[1, 12]"),
    ],
    ids=lambda value: value if isinstance(value, str) and "[" not in value else "",
)
def test_transformers_get_the_inputs_that_their_configs_state(name, settings, shape):
    assert guessed(built(name, **settings)) == shape


def test_both_towers_are_counted_as_with_a_real_input():
    model = built("CLIPModel", **TOWERS)
    real = {"input_ids": torch.ones(1, 12, dtype=torch.int64), "pixel_values": torch.ones(1, 3, 16, 16)}
    assert graphprof.summary(model).totals.macs == graphprof.summary(model, kwargs=real).totals.macs


def test_another_method_gets_the_inputs_that_it_names():
    assert guessed(built("CLIPModel", **TOWERS), method="get_image_features") == "float32[1, 3, 16, 16]"


def test_a_lazy_layer_states_no_size():
    assert graphprof.summary(nn.LazyLinear(3), input_shape=(1, 2)).totals.macs == 6
    with pytest.raises(ValueError, match="cannot guess"):
        graphprof.summary(nn.LazyConv2d(3, 1))


def test_a_recurrent_cell_gets_one_step():
    assert guessed(nn.LSTMCell(3, 4)) == "float32[1, 3]"


def test_a_model_that_holds_a_transformer_follows_its_config():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = built("BertModel", **TEXT)

        def forward(self, input_ids, attention_mask, labels=None):
            return self.bert(input_ids, attention_mask).pooler_output

    assert guessed(Classifier()) == guessed(nn.DataParallel(Classifier())) == "int64[1, 12], int64[1, 12]"
    assert guessed(nn.Sequential(built("BertModel", **TEXT))) == "int64[1, 12]"
    assert guessed(nn.Sequential(built("ViTModel", **VISION))) == "float32[1, 3, 16, 16]"


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("test_resnet", {}, [1, 3, 160, 160]),
        ("test_resnet", {"in_chans": 1}, [1, 1, 160, 160]),
        ("test_resnet", {"features_only": True}, [1, 3, 160, 160]),
        ("test_resnet", {"features_only": True, "in_chans": 1}, [1, 1, 160, 160]),
        ("test_vit", {"img_size": (32, 48)}, [1, 3, 32, 48]),
        ("tresnet_m", {}, [1, 3, 224, 224]),  # Its first layer has 48 channels.
    ],
)
def test_timm_models_get_the_size_that_they_were_built_for(name, settings, shape):
    timm = pytest.importorskip("timm")
    with torch.device("meta"):
        model = timm.create_model(name, **settings)
    assert guessed(model) == guessed(nn.Sequential(model, nn.Identity())) == f"float32{shape}"


def test_a_backbone_behind_another_layer_does_not_decide():
    timm = pytest.importorskip("timm")
    assert guessed(nn.Sequential(nn.Conv2d(5, 3, 1), timm.create_model("test_resnet"))) == "float32[1, 5, 224, 224]"


def test_a_timm_backbone_sizes_the_image_among_named_inputs():
    timm = pytest.importorskip("timm")

    class Captioner(nn.Module):
        def __init__(self):
            super().__init__()
            self.vision, self.text = timm.create_model("test_resnet"), built("BertModel", **TEXT)

        def forward(self, input_ids, pixel_values):
            return self.text(input_ids), self.vision(pixel_values)

    assert guessed(Captioner()) == "int64[1, 12], float32[1, 3, 160, 160]"


def test_attention_gets_each_sequence_that_it_requires():
    assert guessed(nn.MultiheadAttention(8, 2)) == ", ".join(["float32[128, 1, 8]"] * 3)
    assert guessed(nn.Transformer(8, 2, 1, 1, 8, batch_first=True)) == ", ".join(["float32[1, 128, 8]"] * 2)


def test_a_familiar_name_does_not_overrule_the_first_layer():
    class Net(nn.Conv2d):
        def forward(self, pixel_values):
            return super().forward(pixel_values)

    assert guessed(Net(1, 1, 3)) == "float32[1, 1, 224, 224]"


def test_several_unknown_inputs_are_not_guessed():
    class Denoiser(nn.Linear):
        def forward(self, x, step):
            return super().forward(x) * step

    with pytest.raises(ValueError, match="cannot guess"):
        graphprof.summary(Denoiser(2, 2))


def test_an_onnx_session_states_its_inputs():
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    graph = """<ir_version: 8, opset_import: ["": 17]>
        net (double[batch, 6, 4] x, double[4, 2] w, int64[batch, length] ids)
            => (double[batch, 6, 2] y) { y = MatMul(x, w) }"""
    session = runtime.InferenceSession(onnx.parser.parse_model(graph).SerializeToString())
    totals = graphprof.summary(session).totals
    assert totals.macs == 48
    assert all(shape in totals.input_shape for shape in ("float64[1, 6, 4]", "int64[1, 128]"))
    assert graphprof.summary(session, input_shape=[(3, 6, 4), (4, 2), (3, 5)]).totals.macs == 144
