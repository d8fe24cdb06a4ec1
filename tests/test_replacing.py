"""Sub-models that are replaced, and methods that are patched again, while a profiler is attached."""

import collections
import copy
import functools
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import Model, column
from torch import nn

import graphprof

X = torch.ones(1, 4)


class Helper:
    pass


def helper_with(net):
    helper = Helper()
    helper.net = net
    return helper


# How a model is kept: how the place is made, how it is filled again, and how the model is taken out.
PLACES = {
    "attribute": (lambda net: net, None, lambda kept: kept),
    "list": (lambda net: [1, net], lambda kept, net: kept.__setitem__(1, net), lambda kept: kept[1]),
    "tuple": (lambda net: (net,), None, lambda kept: kept[0]),
    "dict": (lambda net: {"a": net}, lambda kept, net: kept.update(a=net), lambda kept: kept["a"]),
    "deque": (lambda net: collections.deque([net], 1), lambda kept, net: kept.append(net), lambda kept: kept[0]),
    "helper": (helper_with, lambda kept, net: setattr(kept, "net", net), lambda kept: kept.net),
    "namespace": (lambda net: SimpleNamespace(net=net), None, lambda kept: kept.net),
    "layer": (nn.Sequential, lambda kept, net: kept.__setitem__(0, net), lambda kept: kept),
    "method": (lambda net: [net.forward], None, lambda kept: kept[0]),
}


class Service:
    def __init__(self, place):
        self.place, self.nets = place, []
        self.kept = PLACES[place][0](self.load())

    def load(self):
        self.nets.append(weakref.ref(net := nn.Linear(4, 4)))
        return net

    def reload(self):
        make, refill, _ = PLACES[self.place]
        if refill:
            refill(self.kept, self.load())
        else:
            self.kept = make(self.load())

    def predict(self, x):
        return PLACES[self.place][2](self.kept)(x)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("meters", [False, True])
def test_a_reloaded_model_takes_its_row_and_the_old_one_is_freed_by_the_next_request(no_collector, place, meters):
    service = Service(place)
    with graphprof.Profiler(service) as profiler:
        names = profiler.report().nodes
        for _ in range(4):
            service.reload()
            if meters:
                with profiler.metering():
                    service.predict(X)
            service.predict(X)
            assert [net() is not None for net in service.nets].count(True) == 1
    report = profiler.report()
    assert column(report, "calls") == dict.fromkeys(names, 4)
    assert (report.totals.params, report.totals.macs) == ((20, 16) if meters else (None, None))


def test_nothing_is_kept_alive_without_a_further_request(clock):
    root, dependency = Model(clock, plain=Model(clock)), Model(clock)
    root.net = nn.Sequential(nn.Linear(4, 4))
    with graphprof.Profiler(root, dependencies={"other": dependency}) as profiler:
        with profiler.metering():
            root.predict()
            root.net(X)
        references = list(map(weakref.ref, (root, root.model_dependencies["plain"], root.net[0].weight, dependency)))
        del root, dependency
        gc.collect()
        assert [reference() for reference in references] == [None] * 4
        assert (profiler.report().totals.params, profiler.report().graph.nodes["net.0"]["mode"]) == (20, "train")


def test_another_build_gets_another_row_and_the_old_ones_parameters_are_unknown():
    model = nn.Sequential(nn.Linear(4, 100))
    with graphprof.Profiler(model) as profiler:
        for width in (100, 2, 100, 2):
            model[0] = nn.Linear(4, width)
            model(X)
        with profiler.metering():
            model(X)
    report = profiler.report()
    assert column(report, "calls") == {"Sequential": 4, "0": 2, "0~2": 2}
    assert column(report, "params") == {"Sequential": 10, "0": None, "0~2": 10}


def test_a_model_that_is_still_held_keeps_its_row(clock):
    root = Model(clock, live=Model(clock, 1))
    with graphprof.Profiler(root, clock=clock) as profiler:
        root.predict()
        root.previous, root.model_dependencies["live"] = root.model_dependencies["live"], Model(clock, 2)
        root.predict()
    assert column(profiler.report(), "total_s") == {"Model": 3, "live": 1, "live~2": 2}


def test_stages_follow_a_replaced_model(clock):
    class Ranker(Model):
        def prepare(self):
            clock.spend(1)

        def predict(self, item=None):
            self.prepare()

    root = Model(clock, ranker=Ranker(clock))
    with graphprof.Profiler(root, stages=["ranker.prepare"], clock=clock) as profiler:
        for _ in range(3):
            root.model_dependencies["ranker"] = Ranker(clock)
            root.predict()
    assert column(profiler.report(), "net_s") == {"Model": 0, "ranker": 0, "ranker.prepare": 3}


def test_a_layer_of_a_large_model_is_noticed_at_once():
    model = nn.Sequential(*(nn.Identity() for _ in range(500)))
    with graphprof.Profiler(model) as profiler:
        for _ in range(3):
            model(0)
            model[499] = nn.Identity()
    assert profiler.report().graph.nodes["499"]["calls"] == 3


@pytest.mark.parametrize("hooked_first", [True, False])
@pytest.mark.parametrize("root_is_hooked", [True, False])
def test_a_forward_that_accelerate_hooks_again_keeps_its_row(hooked_first, root_is_hooked):
    accelerate = pytest.importorskip("accelerate")

    class Pipeline:
        def __init__(self):
            self.unet = nn.Sequential(nn.Linear(4, 4))

        def hook(self):
            accelerate.hooks.remove_hook_from_module(self.unet, recurse=True)
            accelerate.cpu_offload_with_hook(self.unet, "cpu")

        def __call__(self):
            for _ in range(2):
                self.unet(X)
                self.hook()

    pipeline = Pipeline()
    if hooked_first:
        pipeline.hook()
    with graphprof.Profiler(pipeline.unet if root_is_hooked else pipeline) as profiler:
        for _ in range(20):
            pipeline()
    assert list(column(profiler.report(), "calls").values())[-2:] == [40, 40]
    assert profiler.report().totals.runs == (40 if root_is_hooked else 20)


@pytest.mark.parametrize("wraps", [True, False])
def test_a_forward_that_is_swapped_out_and_back_counts_once_and_leaves_no_trace(wraps):
    model = nn.Sequential(nn.Linear(4, 4))
    layer, before = model[0], set(vars(model[0]))
    with graphprof.Profiler(model) as profiler:
        for _ in range(3):
            saved = layer.forward
            layer.forward = functools.partial(saved if wraps else functools.partial(nn.Linear.forward, layer))
            model(X)
            layer.forward = saved
            model(X)
        assert set(vars(copy.deepcopy(layer))) == before
    assert (column(profiler.report(), "calls"), set(vars(layer))) == ({"Sequential": 6, "0": 6}, before)


def test_models_that_are_lent_out_or_unloaded_for_a_while_keep_their_rows():
    class Pool:
        def __init__(self):
            self.free, self.net = [nn.Linear(4, 4), nn.Linear(4, 4)], nn.Linear(4, 4)

        def predict(self, nested):
            self.net = self.net or nn.Linear(4, 4)
            replica = self.free.pop()
            if nested:
                self.predict(False)
            self.net(replica(X))
            self.free.append(replica)

    pool = Pool()
    with graphprof.Profiler(pool) as profiler:
        pool.predict(True)
        lent, pool.net = pool.free.pop(), None
        with profiler.metering():
            pass
        pool.free.append(lent)
        for _ in range(3):
            pool.predict(True)
    calls = column(profiler.report(), "calls")
    assert (calls["free.0"], calls["free.1"], calls["net"]) == (4, 4, 8)


def test_a_part_that_is_made_anew_in_ever_other_shapes_has_a_few_rows():
    model = nn.Sequential(nn.Linear(4, 1))
    with graphprof.Profiler(model) as profiler:
        for width in range(1, 101):
            model[0] = nn.Linear(4, width)
            model(X)
    calls = column(profiler.report(), "calls")
    assert (len(calls), sum(calls.values())) == (1 + 8, 200)


def test_a_step_of_a_scikit_learn_pipeline_may_be_replaced():
    pytest.importorskip("sklearn")
    from sklearn import dummy, linear_model, pipeline

    old, data = dummy.DummyRegressor(), ([[0], [1]], [0, 1])
    model = pipeline.Pipeline([("last", old)]).fit(*data)
    with graphprof.Profiler(model) as profiler:
        model.set_params(last=linear_model.Ridge()).fit(*data).predict([[2]])
    assert column(profiler.report(), "calls") == {"Pipeline": 1, "last": 0, "last~2": 1}
