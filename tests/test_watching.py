"""Models that no search finds get their rows by being seen to run."""

import asyncio
import collections
import functools
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import column
from torch import nn

import graphprof
from graphprof.discovery.watch import WATCHED_RUNS

X = torch.ones(1, 8)
MODEL = None
Settings = types.SimpleNamespace()
REGISTRY = {}


class Encoder(nn.Module):
    """64 MACs in its layer, and 64 of its own."""

    def __init__(self, clock=None):
        super().__init__()
        self.layer, self.clock = nn.Linear(8, 8, bias=False), clock

    def forward(self, x):
        x = self.layer(x)
        if self.clock:
            self.clock.spend(0.003)
        return x @ torch.eye(8)

    @torch.no_grad()
    def encode(self, x):
        return self.forward(x)


class Pipeline:
    def __init__(self, work):
        self._work = work

    def predict(self, x):
        return self._work(x)


def in_a_global(model):
    globals()["MODEL"] = model
    return lambda x: MODEL(x)


def by_its_own_method(model):
    globals()["MODEL"] = model
    return lambda x: MODEL.encode(x)


def by_forward(model):
    globals()["MODEL"] = model
    return lambda x: MODEL.forward(x)


def in_a_closure(embedder):
    return lambda x: embedder(x)


def in_settings(model):
    Settings._embedder = types.SimpleNamespace(network=model)
    return lambda x: Settings._embedder.network(x)


def in_a_registry(model):
    REGISTRY["small"] = model
    return lambda x: REGISTRY["small"](x)


def behind_a_cache(model):
    load = functools.cache([model].pop)

    def work(x):
        loaded = load()
        return loaded(x)

    return work


def on_a_pool(model):
    globals()["MODEL"] = model

    def work(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: MODEL.encode(x)).result()

    return work


PLACES = [
    (in_a_global, "MODEL"),
    (by_its_own_method, "MODEL"),
    (by_forward, "MODEL"),
    (in_a_closure, "embedder"),
    (in_settings, "Settings._embedder.network"),
    (in_a_registry, "REGISTRY.small"),
    (behind_a_cache, "loaded"),
    (on_a_pool, "MODEL"),
]


@pytest.mark.parametrize(("keep", "name"), PLACES)
def test_a_live_profiler_finds_a_model_wherever_it_is_kept(clock, keep, name):
    pipeline = Pipeline(keep(Encoder(clock)))
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        for _ in range(WATCHED_RUNS + 5):
            pipeline.predict(X)
        assert vars(nn.Module)["_compiled_call_impl"] is None
        with profiler.metering():
            pipeline.predict(X)
    report = profiler.report()
    assert column(report, "calls") == dict.fromkeys(["Pipeline", name, f"{name}.layer"], WATCHED_RUNS + 5)
    assert column(report, "net_pct") == {"Pipeline": 0, name: 100, f"{name}.layer": 0}
    assert (report.totals.params, report.totals.macs, report.totals.gaps, report.totals.tied) == (64, 128, (), ())
    assert sys.getprofile() is None


@pytest.mark.parametrize(("keep", "name"), PLACES)
def test_one_metered_run_is_enough(keep, name):
    report = graphprof.summary(Pipeline(keep(Encoder())), X)
    assert column(report, "net_macs") == {"Pipeline": 0, name: 64, f"{name}.layer": 64}
    assert column(report, "params")[name] == 64


def test_the_row_is_under_the_real_caller():
    outer = Pipeline(lambda x: outer.stage.predict(x))
    outer.stage = Pipeline(in_a_closure(Encoder()))
    graph = graphprof.summary(outer, X).graph
    assert list(graph.predecessors("stage.embedder")) == ["stage"]


def test_a_model_built_by_the_first_call_is_named_by_its_attribute(clock):
    class Lazy:
        network = None

        def predict(self, x):
            self.network = self.network or Encoder(clock)
            return self.network(x)

    lazy = Lazy()
    with graphprof.Profiler(lazy, clock=clock) as profiler:
        for _ in range(3):
            lazy.predict(X)
    assert column(profiler.report(), "calls") == {"Lazy": 3, "network": 3, "network.layer": 3}


def test_a_global_that_is_loaded_again_much_later_takes_the_same_row(clock):
    pipeline = Pipeline(in_a_global(first := Encoder(clock)))
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        for run in range(4 * WATCHED_RUNS):
            if run == 2 * WATCHED_RUNS:
                in_a_global(Encoder(clock))
            pipeline.predict(X)
        with profiler.metering():
            pipeline.predict(X)
        assert "forward" not in vars(first)
    assert column(profiler.report(), "calls")["MODEL"] == 4 * WATCHED_RUNS
    assert profiler.report().totals.params == 64


def test_a_model_built_for_each_request_has_one_row_and_is_freed(clock):
    def work(x):
        network = Encoder(clock)
        made.append(weakref.ref(network))
        return network(x)

    pipeline, made = Pipeline(work), []
    with graphprof.Profiler(pipeline, clock=clock) as profiler, torch.no_grad():
        for _ in range(2 * WATCHED_RUNS):
            pipeline.predict(X)
        assert [network() for network in made[:-1]] == [None] * (len(made) - 1)
        with profiler.metering():
            pipeline.predict(X)
    assert column(profiler.report(), "calls") == dict.fromkeys(
        ["Pipeline", "network", "network.layer"], 2 * WATCHED_RUNS
    )
    assert (profiler.report().totals.params, profiler.report().totals.macs) == (64, 128)


def test_such_models_do_not_add_up_while_they_wait_for_the_collector(clock):
    def work(x):
        network = Encoder(clock)
        waiting.append(network)
        return network(x)

    pipeline, waiting = Pipeline(work), collections.UserList()  # Out of the reach of naming, as garbage is.
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        for _ in range(5):
            pipeline.predict(X)
        with profiler.metering():
            pipeline.predict(X)
    assert column(profiler.report(), "calls") == dict.fromkeys(["Pipeline", "network", "network.layer"], 5)
    assert profiler.report().totals.params == 64


@pytest.mark.parametrize("requests", [[[0, 1]] * 3, [[0], [1]] * 3])
def test_cached_models_that_pass_through_one_variable_all_count(requests):
    def work(keys):
        for key in keys:
            network = load(key)
            network(X)

    pipeline, load = Pipeline(work), functools.cache(lambda key: Encoder())
    with graphprof.Profiler(pipeline) as profiler, profiler.metering():
        for keys in requests:
            pipeline.predict(keys)
    assert (profiler.report().totals.params, profiler.report().totals.macs) == (128, 128 * len(requests[0]))


def test_requests_that_all_start_before_any_model_runs_do_not_end_the_watch(clock):
    class Service:
        async def predict(self, x):
            await asyncio.sleep(0)
            return work(x)

    async def traffic():
        await asyncio.gather(*(service.predict(X) for _ in range(50)))

    service, work = Service(), in_a_global(Encoder(clock))
    with graphprof.Profiler(service, clock=clock) as profiler:
        asyncio.run(traffic())
    assert column(profiler.report(), "calls")["MODEL"] == 50


def test_a_layer_entered_only_by_forward_is_found_by_its_weights():
    report = graphprof.summary(Pipeline(by_forward(nn.Linear(8, 8))), X)
    assert column(report, "net_macs") == {"Pipeline": 0, "MODEL": 64}
    assert (report.totals.params, report.totals.unused) == (72, ())


def test_activations_and_slices_made_for_each_call_get_no_rows():
    pipeline = Pipeline(lambda x: nn.Softmax(-1)(pipeline.layers[:1](x)))
    pipeline.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    assert set(graphprof.summary(pipeline, X).nodes) == {"Pipeline", "layers", "layers.0", "layers.1"}


def test_models_that_run_outside_every_call_are_left_alone(clock):
    pipeline, other = Pipeline(lambda x: x), Encoder()
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        other(X)
        pipeline.predict(X)
    assert list(profiler.report().nodes) == ["Pipeline"]


def test_an_error_in_the_call_that_was_found_running_ends_its_span(clock):
    pipeline = Pipeline(by_its_own_method(Encoder(clock)))
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        with pytest.raises(RuntimeError, match="shapes"):
            pipeline.predict(torch.ones(3))
        pipeline.predict(X)
    assert column(profiler.report(), "errors") == {"Pipeline": 1, "MODEL": 1, "MODEL.layer": 1}
    assert (profiler.report().totals.runs, sys.getprofile()) == (2, None)


def test_someone_elses_profile_function_stays_and_the_missed_call_is_a_gap(clock):
    def theirs(*event):
        pass

    pipeline = Pipeline(by_its_own_method(Encoder(clock)))
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        sys.setprofile(theirs)
        pipeline.predict(X)
        kept = sys.getprofile()
        sys.setprofile(None)
    assert kept is theirs
    assert [(gap.kind, gap.node) for gap in profiler.report().totals.gaps] == [("found_late", "MODEL")]


@pytest.mark.parametrize("compiles_first", [True, False])
def test_watching_makes_nothing_compile_again(compiles_first):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    network, graphs = Encoder(), []
    network.layer.register_forward_hook(lambda *event: None)  # Then dynamo traces through `__call__`.
    pipeline = Pipeline(in_a_global(torch.compile(network, backend=backend)))
    if compiles_first:
        pipeline.predict(X)
    with graphprof.Profiler(pipeline):
        for _ in range(WATCHED_RUNS + 2):
            pipeline.predict(X)
    pipeline.predict(X)
    assert len(graphs) == 1


def test_nothing_is_left_after_detaching():
    pipeline = Pipeline(in_a_closure(network := Encoder()))
    before = dict(vars(nn.Module)), dict(vars(torch.Tensor)), set(vars(network))
    with graphprof.Profiler(pipeline) as profiler, profiler.metering():
        pipeline.predict(X)
    assert (dict(vars(nn.Module)), dict(vars(torch.Tensor)), set(vars(network))) == before
    assert not torch.nn.modules.module._global_parameter_registration_hooks
