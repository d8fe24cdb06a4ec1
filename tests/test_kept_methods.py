"""Methods that were bound before the profiler attached."""

import collections
import copy
import functools
import inspect
import pickle
import weakref
from types import MethodType

import pytest
import torch
from helpers import Model, column, run_in_fake_time

import graphprof

Step = collections.namedtuple("Step", "name call")
# How a method is kept, and how it is taken out again.
KEEPS = {
    "attribute": (lambda method: method, lambda kept: kept),
    "list": (lambda method: [1, method], lambda kept: kept[1]),
    "tuple": (lambda method: (1, method), lambda kept: kept[1]),
    "dict": (lambda method: {"a": method}, lambda kept: kept["a"]),
    "ordered dict": (lambda method: collections.OrderedDict(a=method), lambda kept: kept["a"]),
    "deque": (lambda method: collections.deque([method]), lambda kept: kept[0]),
    "named steps": (lambda method: [Step("a", method)], lambda kept: kept[0].call),
    "list in a tuple": (lambda method: ("a", [method]), lambda kept: kept[1][0]),
    "partial": (lambda method: functools.partial(method, item=1), lambda kept: kept),
    "partials in a dict": (lambda method: {1: (functools.partial(method, 1),)}, lambda kept: kept[1][0]),
    "partial's keyword": (lambda method: functools.partial(dict, f=method), lambda kept: kept()["f"]),
}


class Pipeline:
    def __init__(self, encoder, how):
        self.encoder, self.how = encoder, how
        self.kept = KEEPS[how][0](encoder.predict)

    def step(self):
        return KEEPS[self.how][1](self.kept)

    def predict(self):
        self.step()()


def one_call(profiler):
    return column(profiler.report(), "calls"), column(profiler.report(), "net_s")


ONE_CALL = {"Pipeline": 1, "encoder": 1}, {"Pipeline": 0, "encoder": 2}


@pytest.mark.parametrize("how", KEEPS)
@pytest.mark.parametrize("first_to_leave", [0, 1])
def test_a_kept_method_is_recorded_and_put_back(clock, how, first_to_leave):
    pipeline = Pipeline(Model(clock, 2), how)
    kept, step = pipeline.kept, pipeline.step()
    profilers = [graphprof.Profiler(pipeline, clock=clock) for _ in range(2)]
    profilers.pop(first_to_leave).detach()
    with profilers[0] as profiler:
        with profiler.metering():  # Discovery runs again, and meets its own stand-ins.
            pass
        pipeline.predict()
    assert one_call(profiler) == ONE_CALL
    assert pipeline.kept is kept or (type(kept) is tuple and pipeline.kept == kept)
    assert pipeline.step() is step


@pytest.mark.parametrize("how", KEEPS)
def test_a_method_bound_while_attached_counts_once(clock, how):
    pipeline = Pipeline(Model(clock, 2), how)
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        pipeline.kept = KEEPS[how][0](pipeline.encoder.predict)
        with profiler.metering():
            pass
        pipeline.predict()
    assert one_call(profiler) == ONE_CALL
    with graphprof.Profiler(pipeline, clock=clock) as later:
        pipeline.predict()
    assert one_call(later) == ONE_CALL


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_get_the_method_itself(clock, duplicate):
    pipeline = Pipeline(Model(clock, 2), "named steps")
    with graphprof.Profiler(pipeline, clock=clock):
        twin = duplicate(pipeline)
    assert type(twin.step()) is MethodType
    assert twin.step() == twin.encoder.predict


def test_a_stand_in_answers_as_its_method_does(clock):
    class Slow:
        async def predict(self, item, top=3):
            """Find things."""
            clock.spend(2)

    class Chain:
        def __init__(self):
            self.encoder = Slow()
            self.steps = [self.encoder.predict]

        async def predict(self):
            for step in self.steps:
                assert inspect.iscoroutinefunction(step)
                assert (str(inspect.signature(step)), step.__name__) == ("(item, top=3)", "predict")
                assert (inspect.getdoc(step), step.__module__, vars(step)) == ("Find things.", __name__, {})
                assert step == weakref.WeakMethod(step)()
                await step(1)

    chain = Chain()
    with graphprof.Profiler(chain, clock=clock) as profiler:
        run_in_fake_time(clock, chain.predict())
        assert chain.steps.index(chain.encoder.predict) == 0
        chain.steps.insert(0, print)
    assert column(profiler.report(), "net_s") == {"Chain": 0, "encoder": 2}
    assert [type(step) for step in chain.steps] == [type(print), MethodType]


def test_stages_in_a_list_get_their_rows(clock):
    class Chain:
        def __init__(self):
            self.steps, self.last = [self.clean, self.clean], self.clean

        def clean(self):
            clock.spend(1)

        def predict(self):
            for step in [*self.steps, self.last]:
                step()

    chain = Chain()
    with graphprof.Profiler(chain, stages=["clean"], clock=clock) as profiler:
        chain.predict()
    assert one_call(profiler) == ({"Chain": 1, "clean": 3}, {"Chain": 0, "clean": 3})


def test_a_model_that_borrows_its_entry_is_the_caller(clock):
    pipeline = Pipeline(Model(clock, 2), "attribute")
    pipeline.predict = pipeline.encoder.predict
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        pipeline.predict()
    assert one_call(profiler) == ONE_CALL
    assert list(profiler.report().graph.edges(data="calls")) == [("Pipeline", "encoder", 1)]


@pytest.mark.parametrize("how", ["attribute", "dict"])
def test_the_original_under_the_users_own_patch_is_no_second_call(clock, how):
    pipeline = Pipeline(Model(clock, 2), how)
    pipeline.encoder.predict = functools.wraps(pipeline.step())(lambda: pipeline.step()())
    pipeline.predict = lambda: pipeline.encoder.predict()
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        pipeline.predict()
    assert one_call(profiler) == ONE_CALL


def test_layers_run_through_kept_methods_are_metered_and_compile():
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(2, 3), torch.nn.Linear(3, 5)
            self.steps = [self.first.forward, self.second.forward]

        def forward(self, x):
            for step in self.steps:
                x = step(x)
            return x

    network, x = Network(), torch.ones(1, 2)
    assert column(graphprof.summary(network, x), "net_macs") == {"Network": 0, "first": 6, "second": 15}
    with graphprof.Profiler(network):
        assert torch.equal(torch.compile(network, backend="eager", fullgraph=True)(x), network(x))


def test_a_partial_stays_the_same_object(clock):
    pipeline = Pipeline(Model(clock, 2), "partials in a dict")
    call = pipeline.step()
    with graphprof.Profiler(pipeline, clock=clock):
        assert pipeline.step() is call
    assert type(call.func) is MethodType


def test_stand_ins_are_removed_from_wherever_the_model_has_put_them(clock):
    pipeline = Pipeline(Model(clock, 2), "list")
    with graphprof.Profiler(pipeline, clock=clock):
        pipeline.kept = [*pipeline.kept]
        pipeline.active, pipeline.encoder.more = pipeline.step(), (pipeline.step(),)
    assert {type(pipeline.step()), type(pipeline.active), type(pipeline.encoder.more[0])} == {MethodType}


def test_the_data_beside_a_kept_method_is_not_read(clock):
    pipeline = Pipeline(Model(clock, 2), "list")
    pipeline.kept += [*range(100_000), pipeline.encoder.predict]
    with graphprof.Profiler(pipeline, clock=clock):
        assert type(pipeline.step()) is not MethodType
        assert type(pipeline.kept[-1]) is MethodType


@pytest.mark.parametrize("keep", [lambda layer: layer.forward, functools.partial])
def test_a_kept_method_ties_no_weights(keep):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layer, hidden = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
            self.steps = [keep(layer), keep(hidden), keep(hidden)]
            self.block = torch.nn.Sequential(layer)

        def forward(self, x):
            return [step(x) for step in self.steps]

    report = graphprof.summary(Network(), torch.ones(1, 2))
    assert report.nodes == ["Network", "block", "block.0", "steps.1"]
    assert (report.totals.params, report.totals.per_path_params, report.totals.tied) == (12, 12, ())
