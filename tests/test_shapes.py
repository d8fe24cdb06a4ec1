"""Summaries on shapes alone."""

import copy
import functools
import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import graphprof
from graphprof.oneshot.shapes import choice as shapes
from graphprof.oneshot.shapes import deferral, tape

pytestmark = pytest.mark.skipif(not tape.IS_SUPPORTED, reason="this torch has no storage without memory")
WIDE = (300, 256)  # More elements than are computed at once.


class Net(nn.Module):
    """A linear layer, and then `after`."""

    def __init__(self, after=lambda y: y):
        super().__init__()
        self.layer, self.after = nn.Linear(256, 256), after

    def forward(self, x):
        return self.after(self.layer(x))


@pytest.fixture
def replayed(monkeypatch):
    """The names of the ops that were put off, and then had to run after all."""
    names, run = [], tape._Step.run
    monkeypatch.setattr(tape._Step, "run", lambda step: (names.append(step.op._opname), run(step)))
    return names


def assert_same_report(model, *args, **options):
    alone, real = (graphprof.summary(model, *args, shapes_only=asked, **options) for asked in (True, False))
    assert alone._recording == real._recording


class Permuted(nn.Module):
    def forward(self, x):
        return x.transpose(-1, -2)


def convolutions():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(2))


def channels_last():
    layers = nn.Conv2d(4, 8, 1), nn.GroupNorm(2, 8), nn.ChannelShuffle(2), nn.Flatten()
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class Attending(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)


LAYERS = {
    "convolutions": (convolutions, (2, 4, 96, 96)),
    "channels last": (channels_last, (2, 4, 96, 96)),
    "transposed norm": (lambda: nn.Sequential(Permuted(), nn.BatchNorm1d(64), nn.Flatten()), (8, 200, 64)),
    "attention": (lambda: Attending(64, 2, batch_first=True), (8, 200, 64)),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), (8, 200, 64)),
    "LSTM": (lambda: nn.LSTM(64, 64), (8, 200, 64)),
    "GRU": (lambda: nn.GRU(64, 64), (2, 1100, 64)),
    "lazy": (lambda: nn.LazyLinear(300), WIDE),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_give_the_same_report_without_any_arithmetic(name, replayed):
    make, shape = LAYERS[name]
    assert_same_report(make(), input_shape=shape)
    assert not replayed


@pytest.mark.parametrize("name", LAYERS)
def test_training_mode_gives_the_same_report(name):
    make, shape = LAYERS[name]
    assert_same_report(make(), input_shape=shape, mode="train")


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_inference_mode_and_autocast(context, replayed):
    model = nn.Sequential(convolutions(), nn.Linear(47 * 47, 4))
    with context():
        assert_same_report(model, input_shape=(2, 4, 96, 96))
    assert not replayed


@pytest.mark.parametrize("padding", [None, 0, 7])
@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_transformers_read_their_masks_and_take_their_usual_branches(family, padding, replayed):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(vocab_size=50, **sizes))
    mask = {} if padding is None else {"attention_mask": (torch.arange(200) >= padding).long().expand(2, -1)}
    assert_same_report(model, torch.ones(2, 200, dtype=torch.long), mask)
    assert not replayed


def test_a_batch_too_large_for_any_machine_is_summarized_by_default():
    totals = graphprof.summary(Net(torch.relu), input_shape=(10**10, 256)).totals
    assert (totals.macs, totals.peak_bytes) == (10**10 * 256 * 256, 2 * 10**10 * 256 * 4)


def test_only_a_large_made_up_input_of_a_torch_model_runs_on_shapes_by_default(monkeypatch):
    class Pipeline:
        def __init__(self):
            self.net = Net()

        def __call__(self, x):
            return self.net(x)

    tapes = []
    monkeypatch.setattr(shapes, "Tape", lambda: tapes.append(tape.Tape()) or tapes[-1])
    graphprof.summary(Net(), input_shape=WIDE)
    monkeypatch.setattr(shapes, "_is_large", lambda *_: True)
    graphprof.summary(Net(), torch.ones(WIDE))
    graphprof.summary(Net(), input_shape=WIDE, values=True)
    graphprof.summary(Net(), input_shape=WIDE, shapes_only=False)
    graphprof.summary(Pipeline(), input_shape=WIDE)
    graphprof.profile(Net(), input_shape=WIDE, repeats=1)
    assert not tapes
    graphprof.summary(Net(), input_shape=WIDE)
    assert len(tapes) == 1


def on_a_thread(y):
    results = []
    thread = threading.Thread(target=lambda: results.append(y.sum().item()))
    thread.start()
    thread.join()
    return results


def in_a_pool(y):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(y.tolist).result()


def through_views(y):
    small = torch.zeros(4)
    before = small + 1
    small[1:3] = y[0, :2]
    y[:, 0].mul_(2).add_(before[0])
    before += 5
    return small.tolist(), y[:3, :3].tolist()


def into_an_array(y):
    array = np.zeros(256, np.float32)
    torch.from_numpy(array).copy_(y[0])
    return array.tolist()


def from_a_changing_array(y):
    tensor = torch.from_numpy(array := np.zeros(256, np.float32))
    y = y + tensor
    array += 1
    return (y + tensor)[0].tolist()


def into_an_exported_tensor(y):
    array = np.from_dlpack(tensor := torch.zeros(256))
    tensor += y[0]
    return array.tolist()


READS = {
    "exported": into_an_exported_tensor,
    "changing array": from_a_changing_array,
    "item": lambda y: y.sum().item(),
    "mask": lambda y: len(y[y > 0]),
    "tolist": lambda y: y[0].tolist(),
    "numpy": lambda y: np.asarray(y).sum(),
    "deep copy": lambda y: copy.deepcopy(y).sum().item(),
    "pickle": lambda y: pickle.loads(pickle.dumps(y)).sum().item(),
    "share_memory_": lambda y: y.share_memory_().sum().item(),
    "text": str,
    "often": lambda y: [y.add_(1).sum().item() for _ in range(6)],
    "resized": lambda y: torch.add(y, 1, out=torch.empty(0))[0].tolist(),
    "sparse": lambda y: y.to_sparse().sum().item(),
    "thread": on_a_thread,
    "pool": in_a_pool,
    "views": through_views,
    "shared memory": into_an_array,
}


@pytest.mark.parametrize("name", READS)
def test_a_model_that_reads_values_gets_the_true_ones_and_runs_once(name):
    seen = []
    assert_same_report(Net(lambda y: seen.append(READS[name](y))), input_shape=WIDE)
    alone, real = seen
    assert alone == real


def test_what_outlives_the_run_has_its_values_and_nothing_else_is_computed(replayed):
    @functools.cache
    def table():
        return torch.ones(WIDE).cumsum(0)[1:]

    graphprof.summary(Net(lambda y: y[1:] + table()), input_shape=WIDE, shapes_only=True)
    assert replayed == ["ones", "cumsum"]
    assert torch.equal(table(), table.__wrapped__())


def test_the_model_is_left_as_it_was_although_a_hook_keeps_its_output():
    model, kept, x = nn.Sequential(convolutions(), nn.Dropout()), [], torch.randn(2, 4, 96, 96)
    model[0].register_forward_hook(lambda module, args, out: kept.append(out) or setattr(module, "last", out))
    before, stream = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    methods = torch.Tensor.tolist, threading.Thread.start
    graphprof.summary(model, x, mode="train", shapes_only=True)
    torch.testing.assert_close(model.state_dict(), before)
    assert not hasattr(model[0], "last")
    assert torch.equal(stream, torch.get_rng_state())
    assert methods == (torch.Tensor.tolist, threading.Thread.start)
    assert torch.equal(kept[0], model[0](x))


def test_another_thread_that_uses_the_model_meets_no_placeholder():
    class Remembering(Net):
        def forward(self, x):
            self.last = self.layer(x)
            asked.set()
            thread.join()

    model, asked, sums = Remembering(), threading.Event(), []
    thread = threading.Thread(target=lambda: asked.wait() and sums.append(model.last.sum()))
    thread.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shapes, "_is_large", lambda *_: True)
        graphprof.summary(model, input_shape=WIDE)
    assert len(sums) == 1


def test_a_model_that_is_built_during_the_run_has_its_weights():
    @functools.cache
    def load():
        return nn.Sequential(nn.Linear(256, 300), nn.BatchNorm1d(300))

    totals = graphprof.summary(Net(lambda y: load()(y)), input_shape=WIDE, shapes_only=True).totals
    assert totals.macs == 300 * 256 * (256 + 300)
    assert load()[1].running_var.tolist() == [1] * 300
    assert load().training and load()(torch.randn(2, 256)).isfinite().all()


def test_a_large_weight_that_the_model_writes_is_put_back():
    model = Net(lambda y: model.table.add_(y))
    model.table = nn.Parameter(torch.ones(WIDE))
    assert_same_report(model, input_shape=WIDE)
    assert model.table.eq(1).all()


def read_unannounced(y):
    """As a C++ extension does."""
    return torch._C.TensorBase.tolist(y[0])


def test_a_read_that_cannot_be_foreseen_runs_a_torch_model_again():
    assert_same_report(Net(read_unannounced), input_shape=WIDE)


def test_a_plain_pipeline_is_never_run_twice():
    orders = []

    class Shop:
        def __init__(self):
            self.net = Net()

        def __call__(self, x):
            orders.append(1)
            return read_unannounced(self.net(x))

    with pytest.raises(RuntimeError, match="shapes_only=False"):
        graphprof.summary(Shop(), torch.ones(WIDE), shapes_only=True)
    assert orders == [1]


def test_errors_are_those_of_a_real_run(monkeypatch):
    logged = []
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "callHandlers", logged.append)
    with pytest.raises(ValueError, match="cannot be multiplied"):
        graphprof.summary(Net(), input_shape=(300, 255), shapes_only=True)
    with pytest.raises(IndexError):
        graphprof.summary(nn.Embedding(*WIDE), torch.arange(301), shapes_only=True)
    assert not logged


def test_an_error_runs_nothing_that_was_put_off(replayed):
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        graphprof.summary(Net(lambda y: 1 / 0), input_shape=WIDE, shapes_only=True)
    assert not replayed


def test_a_model_that_differentiates():
    class Forces(Net):
        def forward(self, x):
            energy = functional.silu(self.layer(x.requires_grad_())).sum()
            return torch.autograd.grad(energy, x)

    assert_same_report(Forces(), input_shape=WIDE)


def test_contradictory_options():
    with pytest.raises(ValueError, match="values="):
        graphprof.summary(Net(), input_shape=WIDE, shapes_only=True, values=True)
    with pytest.raises(TypeError, match="shapes_only"):
        graphprof.summary(Net(), input_shape=WIDE, shapes_only="yes")


def test_the_meters_read_values_too(monkeypatch):
    class Masked(Net):
        def forward(self, x, attention_mask):
            return self.layer(x)

    monkeypatch.setattr(deferral, "_SMALL_INTEGERS", 1)
    assert_same_report(Masked(), (torch.ones(2, 300, 256), torch.ones(2, 300, dtype=torch.long).triu(100)))
