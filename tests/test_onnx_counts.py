"""The weights and ops of ONNX graphs, against their torch originals and against closed forms."""

import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import graphprof

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")


def exported(model, x, **options):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (x,), file, dynamo=False, input_names=["x"], **options)
    return file.getvalue()


def session_of(graph, opset=20, functions="", **weights):
    """From ONNX's text format, with the keyword arguments as its initializers."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {graph} {functions}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return ort.InferenceSession(model.SerializeToString())


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def counted(session, *inputs):
    totals = graphprof.summary(session, inputs).totals
    assert [gap.kind for gap in totals.gaps] == ["unseen_memory"]
    return totals


class Does(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(shape)) if shape else None

    def forward(self, x):
        return self.function(x) if self.weight is None else self.function(x, self.weight)


def einsum(equation, *shape):
    return lambda: Does(lambda x, w: torch.einsum(equation, x, w), *shape)


LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), (3, 6)),
    "one output": (lambda: nn.Linear(6, 1), (2, 3, 6)),
    "grouped conv": (lambda: nn.Conv2d(4, 6, 3, stride=2, groups=2), (2, 4, 9, 9)),
    "transposed conv": (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2), (2, 4, 9)),
    "lstm": (lambda: nn.LSTM(4, 6, num_layers=2, bidirectional=True), (5, 2, 4)),
    "gru": (lambda: nn.GRU(4, 6), (5, 2, 4)),
    "rnn": (lambda: nn.RNN(4, 6, bias=False), (5, 2, 4)),
    "vector product": (lambda: Does(torch.matmul, 6), (2, 3, 6)),
    "einsum": (einsum("bij,jk->bik", 6, 5), (2, 3, 6)),
    "einsum with an ellipsis": (einsum("...j,kj->...k", 5, 6), (2, 3, 6)),
    "outer product": (einsum("i,j->ij", 5), (3,)),
    "softmax": (lambda: nn.Softmax(-1), (3, 6)),
    "pooling": (lambda: nn.Sequential(nn.MaxPool2d(3, 2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)), (1, 2, 13, 13)),
    "bilinear": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), (1, 2, 4, 4)),
    "activations": (lambda: nn.Sequential(nn.Hardswish(), nn.GELU(), nn.Tanh()), (3, 6)),
    "embedding": (lambda: Does(lambda x, w: w[x.long() * 0 + 1], 7, 4), (3,)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_exported_layer_equals_its_original(name):
    make, shape = LAYERS[name]
    model, x = make(), torch.randn(shape)
    ours, original = counted(ort.InferenceSession(exported(model, x)), x), graphprof.summary(model, x).totals
    assert (ours.params, ours.macs, ours.flops) == (original.params, original.macs, original.flops)


def test_resnet_equals_its_original_at_the_size_that_ran():
    model = pytest.importorskip("torchvision").models.resnet18()
    for tensor in model.state_dict().values():  # The exporter stores equal tensors once.
        tensor.copy_(torch.rand(tensor.shape))
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    data = exported(model, torch.randn(1, 3, 32, 32), dynamic_axes=axes, do_constant_folding=False)
    x = torch.randn(2, 3, 48, 64)
    ours, original = counted(ort.InferenceSession(data), x), graphprof.summary(model, x).totals
    assert ours.params == original.params == 11_689_512
    assert (ours.param_bytes, ours.macs, ours.flops) == (original.param_bytes, original.macs, original.flops)


@pytest.mark.download
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm_equals_its_original(file):
    transformers = pytest.importorskip("transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(["a sentence about rivers"] * 2, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    ours, original = counted(ort.InferenceSession(path), tokens), graphprof.summary(model, kwargs=tokens).totals
    assert (ours.params, ours.macs) == (original.params, original.macs)
    assert ours.flops == pytest.approx(original.flops, rel=0.01)


@pytest.mark.parametrize("how", ["dynamic", "QDQ", "QOperator"])
def test_a_quantized_model_has_the_parameters_and_macs_of_its_float_one(how, tmp_path):
    from onnxruntime import quantization

    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(36, 16), nn.Flatten(), nn.Linear(128, 4)
    )
    x, source, target = torch.randn(2, 3, 8, 8), tmp_path / "float.onnx", tmp_path / "int8.onnx"
    source.write_bytes(exported(model, x))
    if how == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8, per_channel=True)
    else:
        feeds = iter([{"x": x.numpy()}])
        reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
        quantization.quantize_static(source, target, reader, quantization.QuantFormat[how], per_channel=True)
    ours, original = counted(ort.InferenceSession(target), x), graphprof.summary(model, x).totals
    assert (ours.params, ours.macs) == (original.params, original.macs)
    assert ours.param_bytes < original.param_bytes / 3


def test_a_model_that_the_runtime_has_fused_and_saved_keeps_its_macs(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Conv1d(4, 5, 3), nn.ReLU(), layer, nn.Flatten(), nn.Linear(40, 3), nn.Tanh())
    x, options = torch.randn(2, 4, 10), ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(exported(model, x), options)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert counted(ort.InferenceSession(tmp_path / "fused.onnx"), x).macs == graphprof.summary(model, x).totals.macs


def test_four_bit_weights_count_by_element_and_take_half_a_byte():
    graph = """(float[3, 32] x) => (float[3, 6] y) {
        y = com.microsoft.MatMulNBits <K = 32, N = 6, bits = 4, block_size = 16> (x, packed, scales) }"""
    totals = counted(session_of(graph, packed=ones(6, 2, 8, dtype="uint8"), scales=ones(12)), ones(3, 32))
    assert (totals.params, totals.param_bytes, totals.buffer_bytes, totals.macs) == (192, 96, 48, 3 * 192)


def attention_cost(heads, queries, keys, width):
    q, k = torch.ones(2, heads, queries, width), torch.ones(2, heads, keys, width)
    return graphprof.summary(nn.functional.scaled_dot_product_attention, (q, k, k)).totals


@pytest.mark.parametrize(
    ("node", "opset"),
    [("com.microsoft.MultiHeadAttention <num_heads = 4>", 20), ("Attention <q_num_heads = 4, kv_num_heads = 4>", 23)],
)
def test_fused_attention_costs_what_torchs_does(node, opset):
    session = session_of(
        f"(float[2, 3, 32] q, float[2, 5, 32] k) => (float[2, 3, 32] y) {{ y = {node} (q, k, k) }}", opset
    )
    ours, original = counted(session, ones(2, 3, 32), ones(2, 5, 32)), attention_cost(4, 3, 5, 8)
    assert (ours.macs, ours.flops) == (original.macs, original.flops)


def test_attention_with_its_own_projection_counts_that_too():
    graph = "(float[2, 3, 32] x) => (float[2, 3, 32] y) { y = com.microsoft.Attention <num_heads = 4> (x, w, b) }"
    totals = counted(session_of(graph, w=ones(32, 96), b=ones(96)), ones(2, 3, 32))
    assert (totals.params, totals.macs) == (33 * 96, 6 * 32 * 96 + attention_cost(4, 3, 3, 8).macs)


def test_grouped_query_attention_attends_to_the_filled_part_of_its_cache():
    graph = """(float[2, 1, 32] q, float[2, 1, 16] k, float[2, 2, 64, 8] past, int32[2] lengths, int32 total)
        => (float[2, 1, 32] y) { y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
        (q, k, k, past, past, lengths, total) }"""
    inputs = ones(2, 1, 32), ones(2, 1, 16), ones(2, 2, 64, 8), np.array([6, 6], "int32"), np.array(7, "int32")
    assert counted(session_of(graph), *inputs).macs == attention_cost(4, 1, 7, 8).macs


@pytest.mark.parametrize(
    ("node", "flops"),
    [
        ("LayerNormalization (x, g, g)", 7 * 24),
        ("com.microsoft.SkipLayerNormalization (x, x, g, g, g)", 9 * 24),
        ("SimplifiedLayerNormalization (x, g)", 4 * 24 + 2 * 6),
        ("com.microsoft.SkipSimplifiedLayerNormalization (x, x, g)", 5 * 24 + 2 * 6),
        ("com.microsoft.BiasGelu (x, g)", 2 * 24),
        ("com.microsoft.FusedMatMul <transA = 1, alpha = 0.5> (x, x)", 2 * 32 * 3 + 32),
        ("Sum (x, x, x)", 2 * 24),
    ],
)
def test_fused_ops(node, flops):
    session = session_of(f"(float[2, 3, 4] x) => (float[a, b, c] y) {{ y = {node} }}", g=ones(4))
    assert counted(session, ones(2, 3, 4)).flops == flops


@pytest.mark.parametrize(("shape", "flops"), [((2, 64), 2.5), ((2, 64, 1), 2.5), ((2, 64, 2), 5)])
def test_a_short_time_fourier_transform_costs_an_fft_and_a_window_for_each_frame(shape, flops):
    graph = f"(float{list(shape)} x) => (float[2, 7, 16, 2] y) {{ y = STFT <onesided = 0> (x, step, window) }}"
    assert counted(session_of(graph, step=8, window=ones(16)), ones(*shape)).flops == 2 * 7 * 16 * (flops * 4 + 1)


def test_rotary_embedding_and_grid_sampling():
    graph = """(float[1, 2, 3, 4] x, int64[1, 3] at, float[1, 5, 5, 2] grid) => (float[1, 2, 5, 5] y) {
        h = com.microsoft.RotaryEmbedding (x, at, table, table) y = GridSample (h, grid) }"""
    totals = counted(session_of(graph, table=ones(8, 2)), ones(1, 2, 3, 4), ones(1, 3, dtype="int64"), ones(1, 5, 5, 2))
    assert (totals.params, totals.buffer_bytes, totals.flops) == (0, 64, 3 * 24 + 8 * 50)


def test_a_quantized_lstm_has_the_parameters_and_macs_of_its_float_one(tmp_path):
    from onnxruntime import quantization

    model, x = nn.LSTM(4, 6), torch.randn(5, 2, 4)
    (tmp_path / "float.onnx").write_bytes(exported(model, x))
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx")
    ours, original = counted(ort.InferenceSession(tmp_path / "int8.onnx"), x), graphprof.summary(model, x).totals
    assert (ours.params, ours.macs) == (original.params, original.macs)


def test_a_recurrent_layer_counts_the_real_lengths():
    graph = "(float[9, 2, 3] x, int32[2] n) => (float[1, 2, 5] h) { y, h = GRU <hidden_size = 5> (x, w, r, , n) }"
    session = session_of(graph, w=ones(1, 15, 3), r=ones(1, 15, 5))
    assert counted(session, ones(9, 2, 3), np.array([2, 4], "int32")).macs == 6 * 15 * 8


def test_shapes_that_depend_on_values_are_those_that_ran():
    graph = (
        "(float[9, 4] x, bool[9] keep) => (float[n, 5] y) { kept = Compress <axis = 0> (x, keep) y = MatMul (kept, w) }"
    )
    session = session_of(graph, w=ones(4, 5))
    assert [counted(session, ones(9, 4), np.arange(9) < n).macs for n in (2, 7, 0)] == [40, 140, 0]


BRANCH = """If (wide) <then_branch = a () => (float[4, 4] p) { t = MatMul (h, w) p = MatMul (t, w) },
    else_branch = b () => (float[4, 4] q) { q = MatMul (h, w) }>"""


def test_only_the_branch_that_ran_counts():
    session = session_of(f"(float[4, 4] h, bool wide) => (float[4, 4] y) {{ y = {BRANCH} }}", w=ones(4, 4))
    assert [counted(session, ones(4, 4), np.array(wide)).macs for wide in (True, False)] == [128, 64]


@pytest.mark.parametrize("rounds", [0, 1, 5])
@pytest.mark.parametrize(("step", "extra"), [("MatMul (h, w)", 0), (BRANCH, 64)], ids=["plain", "branching"])
def test_a_loop_counts_each_round(rounds, step, extra):
    graph = f"""(float[4, 4] x, int64 n) => (float[4, 4] y, float[r, 4, 4] all) {{
        y, all = Loop (n, , x) <body = each (int64 i, bool go, float[4, 4] h) => (bool on, float[4, 4] z, float[4, 4] s)
        {{ on = Identity (go) wide = Less (i, one) z = {step} s = Identity (z) }}> }}"""
    totals = counted(session_of(graph, w=ones(4, 4), one=1), ones(4, 4), np.array(rounds))
    assert (totals.params, totals.macs) == (16, 64 * rounds + extra * bool(rounds))


def test_a_scan_counts_each_row():
    graph = """(float[4] x, float[n, 4] rows) => (float[4] y, float[4, n] all) {
        y, all = Scan (x, rows) <num_scan_inputs = 1, scan_output_axes = [1], body = each (float[4] h, float[4] row)
        => (float[4] z, float[4] s) { z = MatMul (row, w) s = Identity (z) }> }"""
    assert counted(session_of(graph, w=ones(4, 4)), ones(4), ones(3, 4)).macs == 48


def test_a_models_own_functions_are_counted_by_their_bodies():
    function = '<domain: "local", opset_import: ["" : 20]> Square (a) => (b) { b = MatMul (a, a) }'
    graph = "(float[4, 4] x) => (float[4, 4] y) { h = local.Square (x) y = local.Square (h) }"
    assert counted(session_of(graph, functions=function), ones(4, 4)).macs == 128


def test_weights_that_are_kept_in_nodes_count():
    graph = """(float[3, 2] x) => (float[3, 1] y) { w = Constant <value = float[2, 2] {1, 2, 3, 4}> () h = MatMul (x, w)
        y = ai.onnx.ml.LinearRegressor <coefficients = [1.0, 2.0], intercepts = [3.0]> (h) }"""
    totals = counted(session_of(graph), ones(3, 2))
    assert (totals.params, totals.macs) == (4 + 3, 12 + 6)


def test_an_op_without_a_rule_is_named_and_the_rest_is_counted():
    session = session_of("(float[4, 4] x) => (float y) { h = MatMul (x, x) y = Det (h) }")
    totals = graphprof.summary(session, ones(4, 4)).totals
    assert (totals.macs, totals.unknown_ops, totals.lower_bound) == (64, {"onnx.Det": 1}, True)
