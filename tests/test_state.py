"""`summary` and `profile` leave a model as it was, and all of `profile`'s runs do the same work."""

import copy
import functools
import io
import itertools
import queue
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Model, column
from torch import nn

import graphprof
from graphprof.oneshot.state.saved import SavedTensor

X = torch.ones(2, 4)
doors = pytest.mark.parametrize(
    "door", [graphprof.summary, functools.partial(graphprof.profile, repeats=3)], ids=["summary", "profile"]
)


def weights(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def gap_kinds(report):
    return [gap.kind for gap in report.totals.gaps]


WRITES = {
    "through data": lambda m: m.weight.data.add_(1),
    "a slice": lambda m: m.weight.data[1, :2].zero_(),
    "out": lambda m: torch.mul(m.weight.data, 2, out=m.weight.data),
    "foreach": lambda m: torch._foreach_add_([m.weight, m.bias], 1),
    "other data": lambda m: setattr(m.weight, "data", m.weight.data * 2),
    "a transpose": lambda m: m.weight.t_(),
    "another parameter": lambda m: setattr(m, "bias", nn.Parameter(torch.ones(4))),
    "a new module": lambda m: m.add_module("extra", nn.Linear(1, 1)),
    "freezing": lambda m: m.requires_grad_(False),
    "a hook": lambda m: m.register_forward_hook(lambda module, args, out: out * 2),
    "a large buffer": lambda m: m.large.add_(1),
    "a sparse buffer": lambda m: m.sparse.mul_(2),
    "numpy": lambda m: np.add(m.small.numpy(), 1, out=m.small.numpy()),
    "on a pool": lambda m: list(ThreadPoolExecutor(1).map(lambda _: m.weight.data.add_(1), [0])),
}


class Writing(nn.Linear):
    def __init__(self, write):
        super().__init__(4, 4)
        self.write = write
        self.register_buffer("large", torch.zeros(20_000))
        self.register_buffer("small", torch.zeros(2))
        self.register_buffer("sparse", torch.eye(2).to_sparse(), persistent=False)

    def forward(self, x):
        self.write(self)
        return super().forward(x)


@doors
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_every_kind_of_write_is_undone(door, write):
    model = Writing(write)

    def state():
        parameters = [(id(p), p.data_ptr(), p.requires_grad) for p in model.parameters()]
        return weights(model), parameters, len(model._forward_hooks), model.sparse.to_dense().tolist()

    before = state()
    assert "changed_model" not in gap_kinds(door(model, X))
    assert state() == before


@doors
def test_only_the_weights_that_are_written_are_copied(door, monkeypatch):
    model, copied, real = Writing(WRITES["through data"]), set(), SavedTensor.copy
    flat = torch.zeros(20)  # One storage for both.
    model.weight.data, model.bias.data = flat[:16].view(4, 4), flat[16:]
    monkeypatch.setattr(SavedTensor, "copy", lambda self, **how: (copied.add(id(self.thing)), real(self, **how)))
    door(model, X)
    assert copied == {id(model.weight), id(model.small)}
    assert not flat.any()


def test_a_write_that_no_op_shows_is_a_gap():
    runs = iter(range(100))
    model = Writing(lambda m: next(runs) == 2 and m.large.add_(1))
    assert "changed_model" in gap_kinds(graphprof.profile(model, X, repeats=3))


@doors
def test_what_a_function_collects_is_left_to_it(door):
    model, results = nn.LazyLinear(1), []
    door(lambda x: results.append(model(x).shape), X)
    assert len(results) >= 2
    assert model.has_uninitialized_params()


@doors
@pytest.mark.parametrize("trained", [False, True])
def test_a_training_step_leaves_weights_gradients_and_optimizer_alone(door, trained):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).square().sum().backward()
        optimizer.step()

    def state():
        gradients = [p.grad if p.grad is None else p.grad.tolist() for p in model.parameters()]
        moments = [{name: value.tolist() for name, value in own.items()} for own in optimizer.state.values()]
        return weights(model), gradients, moments

    if trained:
        step(torch.randn(3, 4))
    before = state()
    door(step, torch.randn(3, 4), mode="train")
    assert state() == before


@doors
def test_lazy_modules_stay_lazy_and_their_weights_are_not_in_the_peak(door):
    def make():
        return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(2))

    model, twin = make(), make()
    totals = door(model, X).totals
    assert [type(layer) for layer in model] == [type(layer) for layer in twin]
    for each in (model, twin):
        torch.manual_seed(0)
        each(torch.ones(2, 4))
    assert weights(model) == weights(twin)
    filled = graphprof.summary(twin, X).totals
    assert (totals.params, totals.peak_bytes, totals.gaps) == (filled.params, filled.peak_bytes, filled.gaps)


@doors
def test_a_layer_that_initialises_itself_on_its_first_input_still_does(door):
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.done = nn.Parameter(torch.zeros(4)), False

        def forward(self, x):
            if not self.done:
                self.shift.data.copy_(-x.mean(0))
                self.done = True
            return x + self.shift

    model = ActNorm()
    door(model, input_shape=(8, 4))
    assert not model(X).any()


@doors
def test_big_bird_keeps_its_attention(door):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BigBirdModel(transformers.BigBirdConfig(**sizes))
    before = [(module, module.training) for module in model.modules()]
    assert gap_kinds(door(model, torch.ones(1, 8, dtype=torch.long))) == []
    assert [(module, module.training) for module in model.modules()] == before
    assert model.attention_type == "block_sparse"


class Merging(nn.Linear):
    """Folds an adapter into its weight for inference, as LoRA does."""

    def __init__(self):
        super().__init__(4, 4)
        self.delta, self.merged = nn.Parameter(torch.full((4, 4), 1e6)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.delta if mode else self.delta
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.delta.T)


@doors
def test_a_models_own_train_is_honoured_and_undone_to_the_bit(door):
    model = nn.Sequential(Merging(), nn.Dropout().eval())
    before = weights(model)
    assert door(model, X).totals.macs == 32
    assert (weights(model), model[0].merged, [layer.training for layer in model]) == (before, False, [True, False])
    assert door(model.eval(), X, mode="train").totals.macs == 64
    assert model[0].merged


JOBS = {
    "options": ("train", lambda self, trainer=None, **settings: self.jobs(1)),
    "a flag of its own": ("train", lambda self, resume=False: self.jobs(1)),
    "a mode of its own": ("train", lambda self, mode="finetune": self.jobs(1)),
    "anything": ("train", lambda self, *args, **kwargs: self.jobs(1)),
    "nothing": ("train", lambda self: self.jobs(1)),
    "an evaluation": ("eval", lambda self: self.jobs(1)),
}


@pytest.mark.parametrize(("name", "method"), JOBS.values(), ids=JOBS)
def test_a_train_or_eval_that_starts_a_job_is_never_called(name, method):
    jobs = []
    trainable = type("Trainable", (nn.Sequential,), {name: method, "jobs": jobs.append})
    for model in (trainable(Merging()), nn.Sequential(trainable(Merging()))):
        report = graphprof.summary(model, X)
        assert (report.totals.macs, set(column(report, "mode").values())) == (32, {"eval"})
        assert all(module.training for module in model.modules())
    assert jobs == []


def test_a_part_that_refuses_to_train_stays_in_eval_mode():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    model[1].train = lambda mode=True: model[1]
    assert column(graphprof.summary(model, X, mode="train"), "mode") == {
        "Sequential": "train",
        "0": "train",
        "1": "eval",
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda model: torch.export.export(model, (X,)).module()])
def test_scripted_and_exported_models(convert):
    model = convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    before = weights(model)
    for mode in ("eval", "train"):
        assert graphprof.profile(model, X, mode=mode, repeats=2).totals.macs == 32
    assert (weights(model), model.training) == (before, True)


@dataclass(slots=True)
class Counts:
    requests: int = 0


class Remembering:
    def __init__(self):
        self.net, self.counts, self.recent = nn.Linear(4, 4), Counts(), deque([0], maxlen=1)
        self.cache, self.totals = OrderedDict(a=1, b=2), np.zeros(20_000)
        self.noise = torch.Generator(), np.random.default_rng(0)

    def predict(self, text):
        self.counts.requests += 1
        self.recent.append(text)
        self.totals += torch.rand((), generator=self.noise[0]).item() + self.noise[1].random()
        self.cache.move_to_end("a")
        if text not in self.cache:
            self.cache[text] = self.net(X)
        return self.cache[text]


@doors
def test_a_pipelines_own_state_goes_back_and_its_cache_hides_no_work(door):
    def state():
        return pipeline.counts.requests, list(pipeline.recent), list(pipeline.cache), pipeline.totals.tolist()

    pipeline = Remembering()
    twin, before = copy.deepcopy(pipeline), state()
    report = door(pipeline, "text")
    assert (report.totals.macs, gap_kinds(report), state()) == (32, [], before)
    assert report.graph.nodes["net"]["calls"] == report.totals.calls
    pipeline.predict("text"), twin.predict("text")
    assert pipeline.totals.tolist() == twin.totals.tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a thread has run")
def test_an_idle_thread_of_the_program_does_not_keep_state_from_going_back():
    jobs, pipeline = queue.SimpleQueue(), Remembering()
    worker = threading.Thread(target=lambda: jobs.get())
    worker.start()
    try:
        while Path(f"/proc/self/task/{worker.native_id}/stat").read_text().rpartition(")")[2].split()[0] != "S":
            threading.Event().wait(0.01)
        threading.Event().wait(0.2)  # It may only have been waiting for the interpreter's lock.
        graphprof.summary(pipeline, "text")
    finally:
        jobs.put(None)
        worker.join()
    assert (pipeline.counts.requests, list(pipeline.cache)) == (0, ["a", "b"])


def test_a_growing_buffer_starts_each_run_as_it_was():
    class Growing(nn.Linear):
        def forward(self, x):
            self.past = torch.cat([self.past, x])
            lengths.append(len(self.past))
            return super().forward(self.past)

    model, lengths = Growing(4, 4), []
    model.register_buffer("past", torch.zeros(1_000, 4))
    report = graphprof.profile(model, X, repeats=20)
    assert (report.totals.macs, gap_kinds(report), len(model.past)) == (1_002 * 16, [], 1_000)
    assert set(lengths[2:]) == {1_002}


def test_a_cache_of_work_that_no_op_shows_is_emptied_too(clock):
    class Caching(Model):
        def predict(self, text):
            if text not in self.cache:
                self.misses += 1
                self.cache[text] = super().predict(text)

    model = Caching(clock, 2)
    model.cache, model.misses = {}, 0
    assert graphprof.profile(model, "text", repeats=3, clock=clock).totals.mean_s == 2


@pytest.mark.parametrize(("base", "kept"), [(nn.Module, X), (object, (abs, X))], ids=["a mask", "a compiled function"])
def test_what_is_kept_for_each_shape_is_not_made_again(clock, base, kept):
    class Preparing(base):
        def forward(self, x):
            if x.shape not in self.prepared:
                clock.spend(100)
                self.prepared[x.shape] = kept
            clock.spend(1)

    model = Preparing()
    model.prepared = {}
    assert (graphprof.profile(model, X, repeats=3, clock=clock).totals.mean_s, model.prepared) == (1, {})


@pytest.mark.parametrize("caches", [False, True])
def test_what_the_first_run_sets_up_is_not_timed(clock, caches):
    class Loading:
        def __init__(self):
            self.net, self.cache = None, {}

        def predict(self, text):
            if self.net is None:
                clock.spend(100)
                self.net = nn.Linear(4, 4)
            if not (caches and text in self.cache):
                clock.spend(1)
                self.cache[text] = self.net(X)

    model = Loading()
    totals = graphprof.profile(model, "text", repeats=3, clock=clock).totals
    assert (totals.mean_s, totals.macs, totals.params, vars(model)) == (1, 32, 20, {"net": None, "cache": {}})


@doors
@pytest.mark.parametrize("kept_in", [lambda model: lambda: model, lambda model: itertools.repeat(model).__next__])
def test_a_model_that_is_first_seen_running_gets_the_mode_and_is_put_back(door, kept_in):
    class Service:
        def predict(self, x):
            modes.append(get()(x).requires_grad or get().training)

    hidden, modes = nn.Sequential(Writing(WRITES["through data"]), nn.BatchNorm1d(4)), []
    before, get = weights(hidden), kept_in(hidden)
    assert door(Service(), X).totals.macs == 32
    assert (weights(hidden), hidden.training, set(modes)) == (before, True, {False})


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_models_that_are_made_for_one_run_do_not_pile_up(in_a_cycle):
    class Service:
        def predict(self, x):
            made.add(net := nn.Linear(4, 4))
            net.finish = net.extra_repr if in_a_cycle else None
            alive.append(len(made))
            net(x)

    made, alive = weakref.WeakSet(), []
    totals = graphprof.profile(Service(), inputs=[X] * 5).totals
    assert (totals.macs, totals.params) == (32, 20)
    assert in_a_cycle or max(alive) == 1


class Memoized:
    def __init__(self, clock):
        self.net, self.clock = nn.Linear(4, 4), clock
        self.compute = functools.cache(lambda rows: (clock.spend(1), self.net(torch.ones(rows, 4))))

    def predict(self, rows):
        return self.compute(rows)


def test_a_cache_that_cannot_be_emptied_is_a_gap(clock):
    report = graphprof.profile(Memoized(clock), 2, repeats=3, clock=clock)
    (gap,) = [gap for gap in report.totals.gaps if gap.kind == "changing_work"]
    assert report.totals.macs == 32
    assert "32 MACs in the first run and 0 in the last" in gap.text
    assert "inputs=" in gap.text


def test_varied_inputs_get_past_such_a_cache(clock):
    report = graphprof.profile(Memoized(clock), inputs=range(1, 8), clock=clock)
    assert (report.totals.mean_s, report.totals.runs, report.totals.macs) == (1, 3, 4 * 16)
    assert "changing_work" not in gap_kinds(report)


@pytest.mark.parametrize("lazily", [False, True])
def test_an_object_with_a_connection_keeps_its_account_of_it(lazily):
    class Client:
        def predict(self):
            self.sent += 1
            self.connection = self.connection or {"socket": io.BytesIO()}

    client = Client()
    client.sent, client.connection = 0, None if lazily else {"socket": io.BytesIO()}
    assert "changed_model" in gap_kinds(graphprof.summary(client))
    assert client.sent == 1
    assert client.connection


def test_a_model_from_an_installed_package_goes_back_beside_its_pool():
    pipeline = type("Installed", (Remembering,), {"__module__": "msgspec"})()
    with ThreadPoolExecutor(1) as pipeline.pool:
        assert gap_kinds(graphprof.summary(pipeline, "text")) == []
    assert list(pipeline.cache) == ["a", "b"]


def test_a_worker_that_the_run_started_is_not_started_again():
    class Service:
        def work(self):
            running.set()
            done.wait()

        def predict(self):
            if not self.started:
                threading.Thread(target=self.work).start()
                self.started = running.wait()

    service, running, done = Service(), threading.Event(), threading.Event()
    service.started = False
    try:
        graphprof.summary(service)
    finally:
        done.set()
    assert service.started


@pytest.mark.parametrize(
    ("make", "runs"),
    [(None, 1), (lambda: nn.Linear(4, 4), 2), (map(copy.deepcopy, [nn.Linear(4, 4)]).__next__, 2)],
    ids=["kept", "built", "copied"],
)
def test_summary_runs_again_only_to_leave_new_weights_out(make, runs):
    class Service:
        def predict(self, x):
            calls.append(x.shape)
            self.net = self.net or (make and make())
            return (self.net or get())(x)

    service, calls, get = Service(), [], itertools.repeat(nn.Linear(4, 4)).__next__
    service.net = None
    totals = graphprof.summary(service, X).totals
    assert (len(calls), totals.macs, totals.peak_bytes) == (runs, 32, 32)


@doors
def test_a_buffer_that_cannot_be_compared(door):
    model = nn.Linear(4, 4)
    model.packed = torch.ones(2, dtype=torch.uint8).view(torch.bits8)
    assert door(model, X).totals.macs == 32
    assert model.packed.view(torch.uint8).tolist() == [1, 1]


@doors
def test_inputs_that_have_no_plain_copy_are_whole_in_every_run(door, tmp_path):
    def run(request, records, file):
        with request.lock:
            seen.add((request.items.pop(), records[0].pop("a"), file.read()))

    (path := tmp_path / "input.txt").write_text("abc")
    request, records, seen = SimpleNamespace(lock=threading.Lock(), items=[1]), np.array([{"a": 2}]), set()
    with path.open() as file:
        file.read(1)
        door(run, (request, records, file))
        assert (seen, request.items, records[0], file.read()) == ({(1, 2, "bc")}, [1], {"a": 2}, "bc")


def test_an_endless_iterator_is_refused():
    with pytest.raises(ValueError, match="more than 100,000 items"):
        graphprof.summary(next, itertools.count())


def test_a_streamer_is_given_to_generate_as_it_is():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1, vocab_size=8))
    tokenizer = SimpleNamespace(decode=lambda ids, **_: "word " * len(ids))
    streamer = transformers.TextIteratorStreamer(tokenizer, timeout=0)
    options = {"max_new_tokens": 2, "streamer": streamer}
    graphprof.summary(model, torch.ones(1, 3, dtype=torch.long), options, method="generate")
    assert "".join(streamer) == "word " * 5


def test_what_another_thread_stores_meanwhile_is_not_lost():
    class Service:
        def predict(self):
            asked.set()
            thread.join()

    service, asked = Service(), threading.Event()
    service.results = []
    thread = threading.Thread(target=lambda: asked.wait() and service.results.append("theirs"))
    thread.start()
    graphprof.summary(service)
    assert service.results == ["theirs"]


STREAMS = """
import random, threading, numpy as np, torch, graphprof

def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()

def seeded():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)

never = threading.Event()
threading.Thread(target=never.wait, daemon=True).start()
while not never._cond._waiters:
    pass
threading.Event().wait(0.2)  # Until it has blocked.
seeded()
expected = draw()
seeded()
graphprof.profile(lambda x: draw(), input_shape=(2,), repeats=2)
assert draw() == expected

theirs, asked = [], threading.Event()
thread = threading.Thread(target=lambda: asked.wait() and theirs.extend(draw()))
thread.start()
graphprof.summary(lambda: (asked.set(), thread.join()))
assert len({*theirs, *draw()}) == 6
"""


def test_random_streams_go_back_unless_another_thread_may_have_drawn():
    subprocess.run([sys.executable, "-c", STREAMS], check=True)  # Other tests leave threads behind.


@doors
def test_a_callable_input_is_data_if_it_holds_tensors(door):
    class Graph:
        def __init__(self):
            self.store = {"x": X}

        def __call__(self): ...

    class Callback:
        called = False

        def __call__(self):
            self.called = True

    class Net(nn.Linear):
        def forward(self, graph, callback):
            callback()
            graph.store["x"] = super().forward(graph.store["x"])

    graph, callback = Graph(), Callback()
    assert door(Net(4, 3, device="meta"), (graph, callback)).totals.macs == 24
    assert graph.store["x"] is X
    assert callback.called


@pytest.mark.filterwarnings("ignore")
@doors
def test_a_pytorch_geometric_graph_is_not_changed(door):
    data = pytest.importorskip("torch_geometric.data").Data(x=X)

    class Net(nn.Linear):
        def forward(self, graph):
            graph.x = super().forward(graph.x)

    assert door(Net(4, 3), data).totals.macs == 24
    assert data.x is X


@doors
def test_a_model_that_differentiates_as_it_predicts_runs(door):
    class Forces(nn.Linear):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x.requires_grad_()).sum(), x)[0]

    model = Forces(4, 1)
    report = door(model, X)
    assert (report.totals.macs, column(report, "mode"), X.requires_grad) == (16, {"Forces": "eval"}, False)
    with torch.no_grad(), pytest.raises(RuntimeError, match='mode="as-is"'):
        door(model, X, mode="as-is")


@doors
def test_a_sharded_model_keeps_its_shards_and_still_trains(door, monkeypatch):
    from torch.distributed import HashStore, device_mesh, fsdp

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        model, mesh = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), device_mesh.init_device_mesh("cpu", (1,))
        for module in (model[0], model):
            fsdp.fully_shard(module, mesh=mesh)
        shards = list(model.parameters())
        assert door(model, X).totals.macs == 64
        assert list(map(id, model.parameters())) == list(map(id, shards))
        model(X).sum().backward()
        assert all(shard.grad is not None for shard in shards)
    finally:
        torch.distributed.destroy_process_group()
