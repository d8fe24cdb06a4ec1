"""torch.compile, export, TorchScript and fx, before and after attaching."""

import functools

import pytest
import torch
from helpers import column
from test_patching import X, small
from torch import nn

import graphprof


class Backend:
    def __init__(self):
        self.graphs = 0
        torch.compiler.reset()

    def __call__(self, graph, inputs):
        self.graphs += 1
        return graph.forward


@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_modules_are_leaves_and_are_not_recompiled(in_place):
    backend, body = Backend(), Functional()
    if in_place:
        body.compile(backend=backend, fullgraph=True)
    model = nn.Sequential(body if in_place else torch.compile(body, backend=backend, fullgraph=True), nn.Linear(2, 2))
    plain = model(X)
    with graphprof.Profiler(model) as profiler:
        assert torch.equal(model(X), plain)
        with profiler.metering():
            model(X)
        model(X)
    model(X)
    report = profiler.report()
    assert backend.graphs == 1
    assert column(report, "calls") == {"Sequential": 2, "0": 2, "1": 2}
    assert (report.graph.nodes["0"]["macs"], report.graph.nodes["0"]["params"]) == (2 * (16 + 8), 30)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid(self.body(x))


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
        lambda model: torch.export.export(model, (X,)).module(),
        pytest.param(
            lambda model: torch.export.export(model, (X,), strict=True).module(),
            marks=pytest.mark.xfail(torch.__version__ < "2.10", reason="torch 2.9 loses track of the parameters"),
        ),
        torch.jit.script,
        torch.fx.symbolic_trace,
    ],
)
def test_compiling_exporting_and_scripting_work_while_attached(convert):
    model = Functional()
    plain = model(X)
    with graphprof.Profiler(model) as profiler:
        converted = convert(model)
        assert profiler.report().totals.calls == 0
        assert torch.equal(converted(X), plain)


@pytest.mark.parametrize(
    "convert",
    [torch.jit.script, lambda m: torch.jit.trace(m, X), lambda m: torch.jit.freeze(torch.jit.script(m.eval()))],
)
def test_a_torchscript_module_is_a_leaf(convert):
    report = graphprof.profile(nn.Sequential(convert(small())), X, repeats=4)
    assert column(report, "calls") == {"Sequential": 4, "0": 4}
    assert (report.totals.macs, report.totals.params, report.totals.unused) == (48, 30, ())


class Scale:
    def __call__(self, x):
        return x * 2


class Inherited(Scale):
    pass


class Borrower:
    def __init__(self):
        self.scale = Inherited().__call__

    def predict(self, x):
        return self.scale(x)


def test_plain_models_inside_a_module_compile_whole_while_attached():
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third, self.last = Scale(), Scale(), Inherited(), Borrower()

        def forward(self, x):
            return self.last.predict(self.third(self.second(self.first(x))))

    network, before = Network(), (dict(vars(Scale)), dict(vars(Inherited)))
    with graphprof.Profiler(network) as outer, graphprof.Profiler(network) as inner:
        assert network(torch.ones(1)) == 16
        for profiler in (outer, inner):
            assert profiler.summary()["Num call"] == [1] * 6
        whole = torch.__version__ >= "2.10"  # 2.9 breaks its graph at the borrowed method.
        assert torch.compile(network, backend="eager", fullgraph=whole)(torch.ones(1)) == 16
    assert (dict(vars(Scale)), dict(vars(Inherited))) == before


def test_compiled_code_keeps_the_order_of_inheritance():
    class Tenfold(Scale):
        def __call__(self, x):
            return super().__call__(x) * 10

    class Both(Inherited, Tenfold):
        pass

    both = Both()
    with graphprof.Profiler(Inherited()):
        assert Inherited.__call__ is Scale.__call__
        assert torch.compile(lambda x: both(x), backend="eager")(torch.ones(1)) == 20


class Steps:
    """Reaches its models in every way that patching could disturb."""

    def __init__(self):
        self.body, self.plain, self.last, self.kept = Functional(), Scale(), Borrower(), [nn.Linear(2, 2).forward]
        self.hooked = nn.Linear(2, 2)
        self.hooked.forward = functools.partial(nn.Linear.forward, self.hooked)

    def step(self, x):
        return self.hooked(self.kept[0](self.plain(self.body.forward(x) + self.body(x))))


def call_step(steps, x):
    return steps.step(x)


def as_a_method(backend):
    class Compiled(Steps):
        step = torch.compile(Steps.step, backend=backend, fullgraph=True)

        def predict(self, x):
            return self.step(x)

    return Compiled()


def as_an_attribute(backend):
    steps = Steps()
    steps.run = torch.compile(steps.step, backend=backend, fullgraph=True)
    steps.predict = lambda x: steps.run(x)
    return steps


def as_a_function(backend):
    steps, run = Steps(), torch.compile(call_step, backend=backend, fullgraph=True)
    steps.predict = lambda x: run(steps, x)
    return steps


@pytest.mark.parametrize("make", [as_a_method, as_an_attribute, as_a_function])
def test_attaching_recompiles_nothing_and_eager_calls_are_still_recorded(make):
    backend = Backend()
    model = make(backend)
    plain = model.predict(X)
    with torch.compiler.set_stance("fail_on_recompile"):
        with graphprof.Profiler(model) as profiler:
            assert torch.equal(model.predict(X), plain)
            model.body.forward(X)
            model.hooked(torch.ones(2))
        model.predict(X)
    calls = column(profiler.report(), "calls")
    assert (backend.graphs, calls["body"], calls["body.body.2"], calls["hooked"]) == (1, 1, 1, 1)


@pytest.mark.parametrize("make", [as_a_method, as_an_attribute, as_a_function])
def test_profile_compiles_a_model_once(make):
    backend = Backend()
    model = make(backend)
    model.kept = [torch.tanh]
    graphprof.profile(model, X, repeats=3, mode="as-is")
    model.predict(X)
    assert backend.graphs == 1


def test_modules_patched_through_their_class_compile_whole():
    torch.compile(Functional(), backend="eager")(X)
    model = Steps()
    model.predict, model.kept = model.step, [torch.tanh]
    with graphprof.Profiler(model):
        assert "forward" not in vars(model.body)
        for function in (model.body, Functional(), lambda x: model.body.forward(x), model.step):
            assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(X), function(X))


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class DecoratedLayer(nn.Linear):
    forward = decorated(nn.Linear.forward)


class DecoratedPlain:
    predict = decorated(Scale.__call__)


class DecoratedCall:
    __call__ = decorated(Scale.__call__)


@pytest.mark.parametrize(
    ("part", "use"),
    [
        (DecoratedLayer(4, 4), lambda part, x: part.forward(part(x))),
        (DecoratedPlain(), lambda part, x: part.predict(x)),
        (DecoratedCall(), lambda part, x: part(x)),
    ],
)
def test_decorated_methods_compile_while_attached(part, use):
    plain = torch.compile(lambda x: use(part, x), backend="eager", fullgraph=True)(X)
    whole = not isinstance(part, DecoratedCall)
    with graphprof.Profiler(part):
        assert torch.equal(torch.compile(lambda x: use(part, x), backend="eager", fullgraph=whole)(X), plain)


@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_transformers_model_compiles_before_or_after_attaching(compiled_first):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, x = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes)), torch.ones(1, 4).long()
    compiled, plain = torch.compile(model, backend="eager"), model(x).logits
    if compiled_first:
        compiled(x)
    stance = "fail_on_recompile" if compiled_first else "default"
    with graphprof.Profiler(model) as profiler, torch.compiler.set_stance(stance):
        assert torch.equal(compiled(x).logits, plain)
    assert profiler.report().totals.calls == 1
