"""Parameter counts and bytes, however the weights are stored."""

import copy
import os

import pytest
import torch
from helpers import column
from torch import nn

import graphprof

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.ones(4, 64)
PARAMS, MATRICES, MACS = 12_448, 12_288, 4 * 12_288


def mlp(linear=nn.Linear):
    return nn.Sequential(linear(64, 128), nn.ReLU(), linear(128, 32)).eval()


def clean_totals(model, *inputs, **options):
    totals = graphprof.summary(model, inputs, **options).totals
    assert (totals.unused, totals.tied, totals.unknown_ops, totals.gaps) == ((), (), {}, ())
    return totals


def holding(**tensors):
    module = nn.Identity()
    for name, tensor in tensors.items():
        setattr(module, name, nn.Parameter(tensor))
    return module


# One storage


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.t, torch.flatten])
def test_two_parameters_on_one_storage_are_tied(view, device):
    weight = torch.ones(50, 8, device=device)
    totals = graphprof.summary(nn.Sequential(holding(w=weight), holding(w=view(weight))), X).totals
    assert (totals.params, totals.param_bytes, totals.tied) == (400, 1600, (("0.w", "1.w"),))


@pytest.mark.parametrize("dim", [0, 1])
def test_separate_parts_of_one_storage_are_not_tied(dim):
    parts = torch.ones(6, 6).chunk(3, dim)
    model = nn.Sequential(*(holding(w=part, none=torch.ones(0)) for part in parts))
    totals = graphprof.summary(model, X).totals
    assert (totals.params, totals.param_bytes, totals.tied) == (36, 144, ())


def test_overlapping_parameters_count_each_element_once():
    whole = torch.ones(10, 4)
    model = nn.Sequential(holding(w=whole), holding(w=whole[2:5]), holding(w=whole[4:6]))
    report = graphprof.summary(model, X)
    assert column(report, "params") == {"Sequential": 40, "0": 40, "1": 12, "2": 8}
    assert graphprof.merge([report, report]).totals.param_bytes == 160


def test_a_buffer_on_a_parameters_storage_adds_nothing():
    layer = nn.Linear(64, 2)
    model = nn.Sequential(layer)
    model.register_buffer("view", layer.weight.detach()[:1])
    totals = clean_totals(model, X)
    assert (totals.params, totals.buffer_bytes) == (130, 0)


def test_a_tied_weight_is_used_if_either_parameter_is():
    model = nn.Linear(64, 2)
    model.spare = holding(w=model.weight.detach())
    assert graphprof.summary(nn.Sequential(model), X).totals.unused == ()


def test_meta_and_scripted_weights_are_not_tied_by_chance():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20)))
    assert clean_totals(torch.jit.script(model), X).params == 20 * 65 * 64
    assert clean_totals(model.to("meta"), X.to("meta")).params == 20 * 65 * 64


# Lazy modules


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(2)).eval()


def test_lazy_weights_are_counted_and_are_not_in_the_peak():
    ready = lazy()
    ready(X)
    with graphprof.Profiler(model := lazy()) as profiler, profiler.metering(), torch.no_grad():
        model(X)
    expected = clean_totals(ready, X)
    for totals in (clean_totals(lazy(), X), profiler.report().totals):
        assert (totals.params, totals.buffer_bytes, totals.peak_bytes) == (554, 72, expected.peak_bytes)


def test_a_lazy_layer_that_has_not_run_is_a_gap():
    model = nn.Linear(64, 2)
    model.spare = nn.LazyLinear(3)
    totals = graphprof.summary(model, X).totals
    assert [(gap.kind, gap.node) for gap in totals.gaps] == [("lazy", "spare")]
    assert (totals.params, totals.lower_bound) == (130, True)


# Quantized layers


@pytest.fixture
def bnb(monkeypatch):
    if "HF_HUB_OFFLINE" not in os.environ:  # Or it looks for a kernel on the hub.
        monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)
    return pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_bitsandbytes_4_bit(bnb, storage, has_run):
    model = mlp(lambda *sizes: bnb.nn.Linear4bit(*sizes, quant_type="nf4", quant_storage=storage)).to("cpu")
    if has_run:
        model(X)
    totals = clean_totals(model, X)
    assert (totals.params, totals.param_bytes, totals.macs) == (PARAMS, MATRICES // 2 + 160 * 4, MACS)
    assert (totals.trainable_params, totals.buffer_bytes >= MATRICES // 64) == (160, True)


@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_bitsandbytes_8_bit(bnb, threshold):
    model = mlp(lambda *sizes: bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=threshold)).to("cpu")
    for _ in range(2):
        totals = clean_totals(model, X)
        assert (totals.params, totals.param_bytes, totals.buffer_bytes) == (PARAMS, MATRICES + 160 * 4, 160 * 4)
        assert totals.macs == MACS
        model(X)


def test_bitsandbytes_parametrizations_embeddings_and_spare_layers(bnb):
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    model = mlp()
    replace_parameter_4bit(model[0], "weight")
    assert clean_totals(model, X).params == PARAMS
    assert clean_totals(bnb.nn.EmbeddingNF4(10, 64).to("cpu"), torch.tensor([1])).params == 640
    model[2].spare = bnb.nn.Linear4bit(64, 32, bias=False).to("cpu")
    assert graphprof.summary(model, X).totals.unused_params == 64 * 32


def test_qlora_counts_as_peft_does(bnb):
    peft = pytest.importorskip("peft")
    base = mlp(bnb.nn.Linear4bit).to("cpu")
    base.is_loaded_in_4bit = True
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "2"]))
    totals = clean_totals(model, X)
    assert (totals.trainable_params, totals.params) == model.get_nb_trainable_parameters() == (704, PARAMS + 704)


class Packed(nn.Module):
    """As GPTQ and AWQ layers are: eight weights in each integer of a buffer."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.infeatures, self.outfeatures = inputs, outputs
        self.qweight = nn.Buffer(torch.ones(inputs // 8, outputs, dtype=torch.int32))
        self.qzeros = nn.Buffer(torch.ones(1, outputs // 8, dtype=torch.int32))
        self.scales = nn.Parameter(torch.ones(1, outputs))
        self.bias = nn.Buffer(torch.ones(outputs))

    def forward(self, x):
        weight = (self.qweight[:, None] >> torch.arange(0, 32, 4)[:, None]) & 15
        return x @ (weight.flatten(0, 1) * self.scales) + self.bias


def test_weights_packed_in_buffers():
    totals = clean_totals(mlp(Packed), X)
    assert (totals.params, totals.trainable_params, totals.macs) == (PARAMS, 0, MACS)
    assert (totals.param_bytes, totals.buffer_bytes) == (MATRICES // 2 + 160 * 4, 160 * 4 + 160 // 2)


def test_a_packing_that_is_not_stated_is_a_gap():
    model = mlp(Packed)
    del model[0].infeatures
    totals = graphprof.summary(model, X).totals
    assert ([(gap.kind, gap.node) for gap in totals.gaps], totals.lower_bound) == ([("packed", "0")], True)


def test_buffers_that_only_look_like_weights_stay_buffers():
    blur = nn.Identity()
    blur.weight = nn.Buffer(torch.ones(1, 1, 3, 3))
    cached = nn.Linear(64, 2)
    cached.merged_weight = nn.Buffer(torch.ones(2, 64))
    assert clean_totals(nn.Sequential(blur, cached), X).params == 130
    blur.order = nn.Parameter(torch.ones(2, 3, dtype=torch.int32), requires_grad=False)
    totals = graphprof.summary(blur, X).totals
    assert (totals.params, totals.gaps) == (6, ())


def test_transformers_packed_layers():
    pytest.importorskip("transformers")
    from transformers import GptOssConfig
    from transformers.integrations.bitnet import BitLinear
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    assert clean_totals(mlp(lambda *sizes: BitLinear(*sizes, bias=True, dtype=torch.float32)), X).params == PARAMS
    experts = Mxfp4GptOssExperts(GptOssConfig(num_local_experts=2, hidden_size=32, intermediate_size=64))
    with graphprof.Profiler(experts) as profiler, profiler.metering():
        pass
    assert profiler.report().totals.params == 2 * (3 * 32 * 64 + 2 * 64 + 32)


def test_torchao_weights_that_are_used_without_a_call():
    quantization = pytest.importorskip("torchao.quantization")

    class Direct(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.spare = nn.Linear(64, 32, bias=False), nn.Linear(64, 8, bias=False)

        def forward(self, x):
            return nn.functional.linear(x, self.head.weight)

    quantization.quantize_(model := Direct(), quantization.Int8WeightOnlyConfig())
    totals = graphprof.summary(model, X).totals
    assert (totals.params, totals.unused, totals.macs) == (64 * 40, ("spare.weight",), 4 * 64 * 32)


def test_pt2e_counts_the_quantized_weights():
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    model = prepare_pt2e(torch.export.export(mlp(), (X,)).module(), quantizer)
    model(X)
    totals = clean_totals(convert_pt2e(model), X)
    assert (totals.params, totals.param_bytes, totals.macs) == (PARAMS, MATRICES + 160 * 4, MACS)


# TorchScript and oneDNN


@pytest.mark.parametrize("convert", [torch.jit.script, lambda model: torch.jit.trace(model, X)])
def test_frozen_torchscript(convert, tmp_path):
    torch.jit.freeze(convert(mlp())).save(str(tmp_path / "model.pt"))
    totals = clean_totals(nn.Sequential(torch.jit.load(str(tmp_path / "model.pt"))), X)
    assert (totals.params, totals.param_bytes, totals.trainable_params, totals.macs) == (PARAMS, 4 * PARAMS, 0, MACS)


def test_frozen_statistics_recurrent_weights_and_quantized_weights():
    norm = nn.BatchNorm1d(64).eval()
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        tensor.data.uniform_()
    totals = clean_totals(torch.jit.freeze(torch.jit.script(norm)), X)
    assert (totals.params, totals.buffer_bytes) == (128, 512 + 8)
    assert clean_totals(torch.jit.freeze(torch.jit.trace(nn.GRU(64, 2).eval(), X)), X).params == 6 * 68
    quantized = torch.ao.quantization.quantize_dynamic(mlp())
    totals = clean_totals(torch.jit.freeze(torch.jit.script(quantized)), X)
    assert (totals.params, totals.param_bytes) == (PARAMS, MATRICES + 160 * 4)


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Buffer(torch.rand(64))

    def forward(self, x):
        return x + self.position


def test_a_frozen_constant_that_may_be_a_buffer_is_a_gap():
    [gap] = graphprof.summary(torch.jit.freeze(torch.jit.script(Shift().eval())), X).totals.gaps
    assert (gap.kind, gap.estimates) == ("frozen", ("parameters",))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_mkldnn():
    from torch.utils.mkldnn import to_mkldnn

    totals = clean_totals(to_mkldnn(mlp()), X)
    assert (totals.params, totals.param_bytes, totals.buffer_bytes, totals.macs) == (PARAMS, 4 * PARAMS, 0, MACS)
    convolutions = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).eval()
    image, params = torch.ones(1, 3, 8, 8), 8 * 28 + 8 * 73
    assert clean_totals(to_mkldnn(copy.deepcopy(convolutions)), image).params == params
    totals = graphprof.summary(torch.jit.optimize_for_inference(torch.jit.script(convolutions)), image).totals
    assert (totals.params, totals.lower_bound) == (params, True)
    assert "mkldnn" in [gap.kind for gap in totals.gaps]


def test_offloaded_weights():
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)))
    model[11].weight = model[0].weight
    accelerate.cpu_offload(model, torch.device("cpu"))
    for _ in range(2):
        totals = graphprof.summary(model, X).totals
        assert (totals.params, totals.unused, totals.tied) == (11 * 64 * 64 + 768, (), (("0.weight", "11.weight"),))


def test_a_tie_survives_offloading_to_disk(tmp_path):
    accelerate, transformers = pytest.importorskip("accelerate"), pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9))
    params = model.num_parameters()
    accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    totals = graphprof.summary(model, torch.tensor([[1, 2]])).totals
    assert (totals.params, totals.unused, len(totals.tied)) == (params, (), 1)
