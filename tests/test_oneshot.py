import asyncio
import copy
import dataclasses
import functools
import gc
import itertools
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from helpers import Model, column
from torch import nn

import graphprof


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self, fails):
        super().__init__()
        self.norm, self.drop, self.table = (nn.BatchNorm1d(4), nn.Dropout().eval(), nn.Embedding(3, 4, max_norm=0.1))
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("grown", torch.zeros(1))
        self.fails = fails

    def forward(self, batch):
        self.steps = self.steps + random.random() + np.random.rand() + torch.rand(())
        self.grown.resize_(5).fill_(1)
        batch["array"] += 1
        batch["items"].append(0)
        out = self.drop(self.norm(batch["x"].relu_() + self.table(torch.tensor([1]))))
        if self.fails:
            raise KeyError("mine")
        return out


@pytest.mark.parametrize("door", [graphprof.summary, functools.partial(graphprof.profile, repeats=2)])
@pytest.mark.parametrize(("mode", "fails"), list(itertools.product(["eval", "train", "as-is"], [False, True])))
def test_the_model_and_the_inputs_are_left_as_they_were(door, mode, fails):
    model, batch = Restless(fails), {"x": torch.randn(3, 4), "array": np.zeros(2), "items": []}

    def state():
        tensors = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
        inputs = batch["x"].tolist(), batch["array"].tolist(), batch["items"][:]
        return (tensors, inputs, [(m.training, set(vars(m))) for m in model.modules()], torch.is_grad_enabled())

    before = state()
    if fails:
        with pytest.raises(KeyError, match="mine"):
            door(model, batch, mode=mode)
    else:
        modes = column(door(model, batch, mode=mode), "mode")
        assert (modes["norm"], modes["drop"]) == {"as-is": ("train", "eval")}.get(mode, (mode, mode))
    assert state() == before


def test_a_pending_backward_pass_survives():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    loss = model(torch.randn(3, 4)).square().sum()
    graphprof.summary(model, torch.randn(3, 4), mode="train")
    loss.backward()
    assert model[0].weight.grad is not None


def test_a_function_shows_the_models_that_it_uses():
    encoder, heads = nn.Linear(4, 4), [nn.Linear(4, 1)]

    def score(x, extra):
        return heads[0](extra(encoder(x))) * 2

    report = graphprof.summary(score, (torch.ones(1, 4), nn.Linear(4, 4)))
    assert column(report, "macs") == {"score": 36, "encoder": 16, "heads.0": 4, "extra": 16}
    assert report.totals.params == 45
    assert graphprof.summary(torch.matmul, (torch.ones(2, 3), torch.ones(3, 4))).totals.macs == 24
    assert graphprof.summary(functools.partial(score, extra=encoder), torch.ones(1, 4)).totals.macs == 36


@dataclasses.dataclass
class Request:
    x: torch.Tensor


class Service:
    def __init__(self):
        self.net = nn.Linear(4, 2)

    def predict(self, request):
        return Request(self.net(request.x))

    async def answer(self, request):
        await asyncio.sleep(0)
        return self.net(request.x)

    def each(self, requests):
        for request in requests:
            yield self.net(request.x)

    async def stream(self, request):
        for _ in range(2):
            yield await self.answer(request)


@pytest.mark.parametrize("inside_a_loop", [False, True])
@pytest.mark.parametrize(("method", "calls"), [(None, 1), ("answer", 1), ("each", 3), ("stream", 2)])
def test_any_method_and_any_input(method, calls, inside_a_loop):
    request = Request(torch.ones(1, 4))

    def run():
        return graphprof.profile(
            Service(), iter([request] * 3) if method == "each" else request, method=method, repeats=4
        )

    async def in_loop():
        return run()

    report = asyncio.run(in_loop()) if inside_a_loop else run()
    assert column(report, "calls") == {"Service": 4, "net": 4 * calls}
    assert (report.totals.macs, report.totals.metered_runs) == (8 * calls, 1)


def test_bound_methods_and_several_roots():
    assert graphprof.summary(Service().answer, Request(torch.ones(1, 4))).nodes == ["Service", "net"]
    report = graphprof.summary({"a": nn.Linear(4, 1), "b": nn.Linear(4, 2)}, torch.ones(1, 4))
    assert column(report, "macs") == {"a": 4, "b": 8}


@pytest.mark.parametrize(
    ("model", "options", "shape"),
    [
        (nn.Conv2d(1, 2, 3), {}, "float32[1, 1, 224, 224]"),
        (nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4)), {}, "int64[1, 128]"),
        (nn.LSTM(3, 4), {}, "float32[128, 1, 3]"),
        (nn.TransformerEncoderLayer(8, 2, batch_first=True), {}, "float32[1, 128, 8]"),
        (nn.Linear(4, 4).double(), {"input_shape": (2, 4)}, "float64[2, 4]"),
        (nn.Bilinear(2, 3, 1), {"input_shape": [(1, 2), (1, 3)]}, "float32[1, 2], float32[1, 3]"),
        (nn.ReLU(), {"input_shape": {"input": (3,)}, "dtype": "float16"}, "float16[3]"),
    ],
)
def test_made_up_inputs_are_disclosed(model, options, shape):
    assert f"Input: {shape} (made up)" in str(graphprof.summary(model, **options))


def test_inputs_follow_the_models_device_and_keep_their_identity():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    x = torch.ones(1, 4, 8)
    report = graphprof.summary(attention, (x, x, x))
    assert report.table("ops").to_dict()["name"] == ["_native_multi_head_attention"]
    on_meta = graphprof.summary(copy.deepcopy(attention).to("meta"), (x, x, x))
    assert (on_meta.totals.flops, on_meta.totals.device) == (report.totals.flops, "meta")
    packed = nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])
    assert graphprof.summary(nn.RNN(2, 5), packed).totals.macs == 4 * (2 * 5 + 5 * 5)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.ReLU(), {}, "cannot guess.*input_shape"),
        (
            nn.Sequential(nn.Conv2d(1, 1, 3), nn.Linear(7, 1)),
            {},
            r"made-up input float32\[1, 1, 224, 224\].*input_shape",
        ),
        (nn.ReLU(), {"args": torch.ones(1), "input_shape": (1,)}, "not both"),
        (nn.ReLU(), {"input_shape": (1, -1)}, "input_shape must be"),
        (nn.ReLU(), {"input_shape": (1,), "dtype": "nn"}, "torch dtype"),
        (nn.ReLU(), {"args": torch.ones(1), "dtype": "float16"}, "made-up"),
        (nn.ReLU(), {"mode": "test"}, "eval, train, as-is"),
        (nn.ReLU(), {"input_size": (1,)}, "unknown option 'input_size'.*input_shape"),
        (nn.ReLU(), {"method": "generate"}, "unknown method 'generate'"),
        (nn.ReLU(), {"repeats": 0}, "repeats"),
        (nn.ReLU(), {"repeats": 2, "max_time_s": 1}, "max_time_s"),
        (nn.ReLU(), {"inputs": []}, "inputs is empty"),
        (nn.ReLU(), {"inputs": torch.ones(2, 2)}, "inputs must be a list"),
        (nn.ReLU(), {"inputs": itertools.count()}, "repeats="),
        (nn.ReLU(), {"inputs": [1], "args": 1}, "one of an input, inputs"),
        (nn.ReLU(), {"inputs": [1], "max_time_s": 1}, "max_time_s does not apply"),
        (abs, {"method": "predict"}, "function has no method"),
        (object(), {}, "no entry method"),
    ],
)
def test_bad_calls_say_what_to_pass(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        graphprof.profile(model, **options)


class Varying(Model):
    def predict(self, item=None):
        self.clock.spend(next(self.seconds))


def test_warm_up_is_left_out_and_every_figure_is_from_the_same_runs(clock):
    model = Model(clock, 0, inner=Varying(clock, iter([100, 100, 100, 1, 2, 3, 4, 5, 100])))
    report = graphprof.profile(model, warmup=2, repeats=5, clock=clock)
    for node in (report.totals, report.graph.nodes["inner"]):
        figures = [node[id] for id in ("calls", "mean_s", "p50_s", "iqr_s", "p95_s", "std_s", "throughput")]
        assert figures == pytest.approx([5, 3, 3, 2, 4.8, 2.5**0.5, 1 / 3], rel=0.02)
    assert report.totals.noisy
    assert "noisy" in report.overview()


@pytest.mark.parametrize(("seconds", "runs"), [([0.01], 15), ([0.01, 0.03], 251), ([10], 3)])
def test_repeats_go_on_until_the_median_is_steady_or_time_is_up(clock, seconds, runs):
    assert graphprof.profile(Varying(clock, itertools.cycle(seconds)), clock=clock).totals.calls == runs


def test_a_cache_goes_back_together_with_its_length():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 0
            self.register_buffer("table", None)

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table, self.last = len(x), torch.arange(len(x)), x
                self.register_buffer("extra", x)
            return x + self.table[: len(x)]

    model = Positions()
    graphprof.summary(model, torch.ones(8))
    assert (model.length, dict(model.state_dict()), hasattr(model, "last")) == (0, {}, False)
    assert model(torch.ones(2)).tolist() == [1, 2]


def test_a_flag_goes_back_with_the_change_to_parameters_that_it_describes():
    class Rescaling(nn.Linear):
        def forward(self, x):
            if not getattr(self, "rescaled", False):
                self.weight.data /= 2
                self.rescaled = True
            return super().forward(x)

    model = Rescaling(2, 2)
    twin = copy.deepcopy(model)
    graphprof.summary(model)
    assert not hasattr(model, "rescaled")
    assert torch.equal(model(torch.ones(2)), twin(torch.ones(2)))


def test_modules_reached_through_arguments_and_other_functions_are_protected():
    norm = nn.BatchNorm1d(4)

    def inner(x):
        return norm(x)

    class Applying(nn.Module):
        def forward(self, x, extra):
            return extra(x)

    assert graphprof.summary(lambda x: inner(x), torch.randn(3, 4)).nodes == ["<lambda>", "norm"]
    assert graphprof.summary(Applying(), (torch.randn(3, 4), norm)).nodes == ["Applying", "extra"]
    assert norm.num_batches_tracked == 0


def test_a_model_loaded_during_the_warm_up_gets_its_row():
    class Lazy:
        net = None

        def predict(self, x):
            self.net = self.net or nn.Linear(4, 2)
            return self.net(x)

    assert column(graphprof.profile(Lazy(), torch.ones(4), repeats=2), "params") == {"Lazy": 10, "net": 10}


def test_sequence_lengths_stay_on_the_cpu():
    class Packing(nn.RNN):
        def forward(self, x, lengths):
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths))

    report = graphprof.summary(Packing(2, 5, device="meta"), (torch.ones(3, 2, 2), torch.tensor([3, 1])))
    assert report.totals.macs == 4 * (2 * 5 + 5 * 5)


@pytest.mark.parametrize("with_thread", [False, True])
def test_nothing_waits_for_the_collector_to_let_go_of_the_model(with_thread):
    done = threading.Event()
    if with_thread:
        threading.Thread(target=done.wait).start()
    gc.disable()
    try:
        model = nn.Sequential(nn.Linear(2, 2))
        alive = weakref.ref(model[0])
        report = graphprof.profile(model, repeats=2)
        del model
        assert (alive(), report.totals.params) == (None, 6)
    finally:
        done.set()
        gc.enable()


def having(*names, base=object):
    return type("Model", (base,), {name: lambda self, x: None for name in names})()


class Trained(nn.Module):
    def forward(self, x, labels): ...

    def predict(self, x): ...


class Tagger(nn.Module):
    def forward(self, x): ...

    def encode(self, text):
        return self.lower(text)

    def predict(self, text):
        return self(self.encode(text))

    lower = staticmethod(str.lower)


class Abstract:
    def __call__(self, x):
        raise NotImplementedError

    def embed(self, x): ...


@pytest.mark.parametrize(
    ("model", "args", "method"),
    [
        (having("forward", "predict", "transform"), 1, "predict"),
        (having("forward", "generate"), 1, "generate"),
        (having("transform", "invoke"), 1, "invoke"),
        (having("predict", "__call__"), 1, "__call__"),
        (having("forward", "generate", base=nn.Module), 1, "forward"),
        (having("generate", base=nn.Module), 1, "generate"),
        (Trained(), 1, "predict"),
        (Trained(), (1, 2), "forward"),
        (Tagger(), torch.ones(1), "forward"),
        (Tagger(), "text", "predict"),
        (Abstract(), 1, "embed"),
        (Tagger().encode, "text", "encode"),
        (abs, 1, ""),
    ],
)
def test_the_method_that_users_call_is_called_and_named(model, args, method):
    assert graphprof.summary(model, args)._recording.nodes[0].method == method


def test_each_of_several_inputs_is_timed_and_compute_is_their_mean(clock):
    class Scaling(nn.Linear):
        def forward(self, x, scale=1, *, extra):
            clock.spend(len(x) * scale + extra)
            return super().forward(x)

    items = [torch.ones(1, 4), (torch.ones(2, 4), 2), torch.ones(9, 4)]
    totals = graphprof.profile(Scaling(4, 1), kwargs={"extra": 1}, inputs=iter(items), clock=clock).totals
    assert (totals.runs, totals.metered_runs, totals.macs, totals.gaps) == (3, 3, 16, ())
    assert [totals.mean_s, totals.p50_s] == pytest.approx([17 / 3, 5], rel=0.02)
    for inputs, repeats, mean_s in [(items, 6, 14 / 3), (itertools.cycle(items), 2, 2.5)]:
        totals = graphprof.profile(Scaling(4, 1), (), {"extra": 0}, inputs=inputs, repeats=repeats, clock=clock).totals
        assert (totals.runs, totals.mean_s) == (repeats, pytest.approx(mean_s))


INDEX = np.ones((100, 4), np.float32)


class Embedder:
    def __init__(self, after, **held):
        self.encoder, self.after = nn.Linear(4, 4), after
        vars(self).update(held)

    def predict(self, x):
        return self.after(self, self.encoder(x))


@pytest.mark.parametrize(
    ("after", "held", "is_marked"),
    [
        (lambda self, y: int((self.index @ y.numpy()[0]).argmax()), {"index": INDEX}, True),
        (lambda self, y: int((INDEX @ y.numpy()[0]).argmax()), {}, True),
        (lambda self, y: {"scores": y.numpy() @ y.numpy().T}, {}, True),
        (lambda self, y: self.encoder(torch.from_numpy(np.linalg.pinv(y.numpy()).T)), {}, True),
        (lambda self, y: y.numpy()[0], {}, False),
        (lambda self, y: np.stack([row.numpy() for row in y]), {}, False),
        (lambda self, y: y.numpy().argmax(1), {}, False),
    ],
)
def test_numpy_work_beside_a_torch_model_makes_a_summary_a_lower_bound(after, held, is_marked):
    totals = graphprof.summary(Embedder(after, **held), torch.ones(2, 4)).totals
    assert [(gap.kind, gap.node) for gap in totals.gaps] == [("outside_torch", "Embedder")] * is_marked
    assert totals.lower_bound == is_marked


def test_a_matrix_that_is_too_small_to_matter_marks_nothing():
    pipeline = Embedder(lambda self, y: int((self.index @ y.numpy()[0]).argmax()), index=INDEX[:2])
    assert not graphprof.summary(pipeline, torch.ones(10_000, 4)).totals.lower_bound


def test_an_openai_client_needs_a_request():
    client = pytest.importorskip("openai").OpenAI(base_url="http://127.0.0.1:1", api_key="none")
    with pytest.raises(TypeError, match="pass a function that makes one"):
        graphprof.profile(client)


def test_a_serve_handle_is_for_a_profiler():
    handle = pytest.importorskip("ray.serve.handle").DeploymentHandle
    with pytest.raises(TypeError, match=r"Profiler\(handle\)"):
        graphprof.profile(handle.__new__(handle), 1)


def test_the_method_shown_is_the_one_that_an_adapter_chose():
    nlp = pytest.importorskip("spacy").blank("en")
    assert "Method: pipe" in str(graphprof.profile(nlp, ["A river.", "A sea."], repeats=1))
    assert "Method: __call__" in str(graphprof.summary(nlp, "A river."))
