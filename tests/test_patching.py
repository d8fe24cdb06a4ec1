import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import io
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import pytest
import torch
from helpers import Model, column
from torch import nn

import graphprof

X = torch.ones(2, 4)


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))


def traces(model):
    return [(dict(vars(module)), dict(vars(type(module)))) for module in model.modules()]


class Callable:
    def __call__(self, x):
        return x + 1


class Slotted:
    __slots__ = ("inner",)

    def __init__(self):
        self.inner = Callable()

    def predict(self, x):
        return self.inner(x)


def test_detach_leaves_no_trace_on_objects_classes_or_the_process():
    model = small()
    classes = (threading.Thread, ThreadPoolExecutor, ThreadPool, Slotted, Callable)
    before = traces(model), [dict(vars(cls)) for cls in classes]
    with graphprof.Profiler({"net": model, "plain": Slotted()}) as profiler:
        assert traces(model) != before[0]
        with profiler.metering():
            model(X)
    assert (traces(model), [dict(vars(cls)) for cls in classes]) == before


def test_direct_forward_calls_count_and_the_fused_kernel_stays_on():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(1, 4, 8)
    with torch.no_grad():
        plain = layer(x)
        with graphprof.Profiler(layer) as profiler:
            assert torch.equal(layer.forward(x), plain)
            with profiler.metering():
                assert torch.equal(layer(x), plain)
    report = profiler.report()
    assert report.totals.calls == 1
    assert report.table("ops").to_dict()["name"] == ["_transformer_encoder_layer_fwd"]
    assert report.graph.nodes["linear1"]["calls"] == 0
    assert report.totals.unused == ()


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"graphprof" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


MODELS = {
    "plain": small,
    "graph": lambda: torch.fx.symbolic_trace(small()),
    "parametrized": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))),
}


@pytest.mark.parametrize(
    ("make", "duplicate"),
    [
        *itertools.product(
            ["plain", "graph"], [copy.deepcopy, through_torch_save, lambda m: pickle.loads(pickle.dumps(m))]
        ),
        ("parametrized", copy.deepcopy),
    ],
)
def test_copies_are_clean_and_run_their_own_weights(make, duplicate):
    model = MODELS[make]()
    expected = [set(vars(module)) for module in duplicate(model).modules()]
    with graphprof.Profiler(model) as profiler:
        twin = duplicate(model)
        assert [set(vars(module)) for module in twin.modules()] == expected
        for parameter in twin.parameters():
            parameter.data.fill_(2)
        assert not torch.equal(twin(X), model(X))
    assert profiler.report().totals.calls == 1


def test_shallow_copies_replicas_and_copied_methods_are_clean():
    layer = nn.Linear(4, 2)
    keys = set(vars(layer))
    with graphprof.Profiler(layer) as profiler:
        assert set(vars(copy.copy(layer))) == keys
        assert set(vars(layer._replicate_for_data_parallel())) == keys | {"_is_replica"}
        method = copy.deepcopy(layer.forward)
        method.__self__.weight.data.zero_()
        assert torch.equal(method(X), layer.bias.expand(2, 2))
    assert profiler.report().totals.calls == 0


def test_call_and_slots_are_patched_for_this_instance_alone():
    ours, other = Slotted(), Slotted()
    with graphprof.Profiler(ours) as profiler:
        assert ours.predict(1) == other.predict(1) == pickle.loads(pickle.dumps(ours)).predict(1) == 2
        assert type(ours) is Slotted
    assert column(profiler.report(), "calls") == {"Slotted": 1, "inner": 1}


def test_frozen_static_inherited_and_attribute_entries():
    @dataclasses.dataclass(frozen=True)
    class Base:
        def predict(self, x):
            return x

        @staticmethod
        def encode(x):
            return x

    class Derived(Base):
        def predict(self, x):
            return super().predict(x)

    class Holder:
        def __init__(self):
            self.predict = lambda x: x

    models = {"base": Base(), "derived": Derived(), "holder": Holder(), "space": SimpleNamespace(predict=abs)}
    own = models["holder"].predict
    with graphprof.Profiler(models) as profiler:
        assert [model.predict(1) for model in models.values()] == [1] * 4
        assert models["derived"].encode(1) == Holder().predict(1) == 1
        assert vars(models["holder"]) == {"predict": own}
    assert column(profiler.report(), "calls") == {"base": 1, "derived": 2, "holder": 1, "space": 1}
    assert vars(models["space"]) == {"predict": abs}
    assert "predict" not in vars(Holder)


def test_signatures_and_kinds_are_kept():
    class Kinds:
        def predict(self, item, *, top_k=3):
            """Says what it does."""

        async def generate(self, prompt): ...

        def predict_gen(self, items):
            yield

        async def stream(self, prompt):
            yield

    def describe(model):
        tests = (
            inspect.signature,
            inspect.iscoroutinefunction,
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
        )
        methods = [model.predict, model.generate, model.predict_gen, model.stream]
        return [[test(method) for test in (*tests, inspect.getdoc)] for method in methods]

    model = Kinds()
    before = describe(model)
    with graphprof.Profiler(model) as profiler:
        assert describe(model) == before
        asyncio.run(model.generate(prompt="hi"))
    assert profiler.report().totals.calls == 1


@pytest.mark.parametrize("theirs_first", [True, False])
def test_another_librarys_patch_survives(theirs_first):
    layer, seen = nn.Linear(4, 2), []

    def hook():
        inner = layer.forward
        layer.forward = functools.wraps(inner)(functools.partial(lambda x: seen.append(1) or inner(x)))
        return layer.forward

    theirs = hook() if theirs_first else None
    with graphprof.Profiler(layer) as profiler:
        theirs = theirs or hook()
        layer(X)
    layer(X)
    assert vars(layer)["forward"] is theirs
    assert (len(seen), profiler.report().totals.calls) == (2, 1)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("make", [small, Callable])
def test_two_profilers_detach_in_either_order(make, first):
    model = make()
    before = dict(vars(model)), dict(vars(type(model)))
    profilers = [graphprof.Profiler(model), graphprof.Profiler(model)]
    model(X)
    profilers[first].detach()
    model(X)
    profilers[1 - first].detach()
    model(X)
    assert [profilers[index].report().totals.calls for index in (first, 1 - first)] == [1, 2]
    assert (vars(model), dict(vars(type(model)))) == before


def test_a_failed_attach_leaves_nothing_patched():
    model = Model(None, net=small())
    model.cache = {}
    before = traces(model.model_dependencies["net"]), dict(vars(Model)), threading.Thread.start
    with pytest.raises(TypeError, match="cannot patch"):
        graphprof.Profiler({"fine": model, "built-in": "text"}, methods=["upper"])
    assert (traces(model.model_dependencies["net"]), dict(vars(Model)), threading.Thread.start) == before


def test_a_cached_method_keeps_its_attributes():
    class Cached:
        @functools.lru_cache  # noqa: B019
        def predict(self, x):
            return x

    model = Cached()
    with graphprof.Profiler(model) as profiler:
        assert [model.predict(1), model.predict(1), model.predict.cache_info().hits] == [1, 1, 1]
    assert profiler.report().totals.calls == 2


def test_a_layer_parametrized_after_attaching_can_be_copied():
    model = small()
    with graphprof.Profiler(model) as profiler:
        nn.utils.parametrizations.weight_norm(model[0])
        twin = copy.deepcopy(model)
        twin[0].bias.data += 1
        assert not torch.equal(twin[0](X), model[0](X))
    assert profiler.report().graph.nodes["0"]["calls"] == 1


def test_a_layers_argument_can_still_be_passed_by_keyword():
    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 2)

        def forward(self, x):
            return self.layer(input=x)

    model = Caller()
    with graphprof.Profiler(model) as profiler:
        for width in (4, 4, 5):
            with contextlib.suppress(RuntimeError):
                model(x=torch.ones(width))
    assert [profiler.report().graph.nodes["layer"][id] for id in ("calls", "errors")] == [3, 1]


def test_a_models_module_may_shadow_builtins(clock):
    names = {"__name__": "script", "torch": torch, "len": 1, "type": "resnet", "id": 7}
    exec(
        "class Layer(torch.nn.Module):\n def forward(self, x): return x\n"
        "class Plain:\n def predict(self, x, times=3): return [self.layer(x) for _ in range(times)]",
        names,
    )
    root = Model(clock, plain=names["Plain"]())
    root.model_dependencies["plain"].layer = names["Layer"]()
    with graphprof.Profiler(root, clock=clock) as profiler:
        root.predict(1)
        root.predict(1)
    assert profiler.summary()["Num call"] == [2, 2, 6]


def test_a_scripts_callable_class_goes_to_other_processes_without_its_patch():
    cloudpickle = pytest.importorskip("cloudpickle")

    class Local:
        def __call__(self, x):
            return x

    model = Local()
    with graphprof.Profiler(model):
        assert b"graphprof.patching" not in cloudpickle.dumps(model)


def test_a_copy_that_joins_the_model_counts_once():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with graphprof.Profiler(model) as profiler:
        torch.nn.utils.parametrizations.weight_norm(model[0])
        model.append(copy.deepcopy(model[0]))
        with profiler.metering():
            pass
        for _ in range(3):
            model(torch.ones(2))
    assert profiler.report().graph.nodes["1"]["calls"] == 3
