"""The public adapter interface, on classes of no library."""

import inspect
import subprocess
import sys

import pytest
from helpers import Model, column

import graphprof


def test_a_subclass_adds_to_the_adapter_of_its_base(clock):
    class Base:
        def run(self):
            self.load()

        def load(self):
            clock.spend(1)

    class Derived(Base):
        def ask(self):
            self.load()
            self.check()

        def check(self):
            clock.spend(4)

    graphprof.register_adapter(Derived, entries=["ask"], stages=["check"])
    graphprof.register_adapter(Base, entries=["run"], stages=["load"], opaque=True)
    model = Derived()
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.run()
        model.ask()
    report = profiler.report()
    assert (report.totals.runs, column(report, "net_s")) == (2, {"Derived": 0, "load": 2, "check": 4})
    assert graphprof.summary(model, method="run").totals.macs is None


def test_profile_calls_the_default_method():
    class Engine:
        def transform(self, text):
            raise AssertionError

        def answer(self, text):
            seen.append(text)

    seen = []
    graphprof.register_adapter(Engine, default_method="answer")
    graphprof.summary(Engine(), "why")
    assert seen == ["why"]


def test_an_object_that_wraps_a_model_shares_its_row(clock):
    class Retry:
        def __init__(self, inner):
            self.inner = inner

        def predict(self, item):
            clock.spend(1)
            self.inner.predict()

    graphprof.register_adapter(Retry, wraps="inner")
    root = Model(clock, ranker=Retry(Model(clock, 2)))
    with graphprof.Profiler(root, clock=clock) as profiler:
        root.predict()
    assert column(profiler.report(), "net_s") == {"Model": 0, "ranker": 3}


def test_an_adapter_that_no_longer_fits_its_class_leaves_it_to_the_search():
    class Moved(Model): ...

    graphprof.register_adapter(Moved, children=lambda model: model.steps)
    model = Moved(None)
    model.ranker = Model(None)
    with pytest.warns(UserWarning, match="Moved.*steps"), graphprof.Profiler(model) as profiler:
        assert profiler.report().nodes == ["Moved", "ranker"]


def test_a_pipe_is_not_billed_for_the_pipes_before_it(clock):
    class Filter:
        def __init__(self, seconds):
            self.seconds = seconds

        def pipe(self, items):
            for item in items:
                clock.spend(self.seconds)
                yield item

    class Line:
        def __init__(self):
            self.slow, self.quick = Filter(4), Filter(1)

        def predict(self):
            assert inspect.isgeneratorfunction(self.slow.pipe)
            assert str(inspect.signature(self.slow.pipe)) == "(items)"
            return list(self.quick.pipe(self.slow.pipe(range(2))))

    graphprof.register_adapter(Filter, pipes=["pipe"])
    line = Line()
    with graphprof.Profiler(line, clock=clock) as one, graphprof.Profiler(line, clock=clock) as other:
        assert line.predict() == [0, 1]
    for report in (one.report(), other.report()):
        assert column(report, "total_s") == {"Line": 10, "slow": 8, "quick": 2}
        assert column(report, "calls") == {"Line": 1, "slow": 1, "quick": 1}


def test_a_call_goes_on_in_a_streamed_result_and_reports_tokens(clock):
    class Answer:
        def __init__(self, words):
            self.words = words

    class Writer:
        def generate(self):
            return Answer(clock.spend(1) or word for word in ["", "North", "Sea", 3])

    def read_usage(usage, word):
        usage.new_tokens += len(word.split())  # It raises on the answer and on the number.
        usage.is_content = bool(word)

    graphprof.register_adapter(Writer, read_usage=read_usage)
    graphprof.register_stream(Answer, "words")
    with graphprof.Profiler(writer := Writer(), clock=clock) as profiler:
        assert list(writer.generate().words) == ["", "North", "Sea", 3]
    totals = profiler.report().totals
    assert (totals.runs, totals.total_s, totals.first_item_s, totals.new_tokens) == (1, 4, 2, 2)
    with pytest.raises(TypeError, match="attribute's name"):
        graphprof.register_stream(Answer, 3)


@pytest.mark.parametrize(
    "option",
    [
        *("entries", "non_entries", "children", "default_method", "inner_entry", "wraps", "name", "pipes"),
        *("read_usage", "type_name", "stands_for", "non_errors"),
    ],
)
def test_a_wrong_option_is_named(option):
    with pytest.raises(TypeError, match=option):
        graphprof.register_adapter(Model, **{option: [3]})


def test_an_integration_loads_with_its_first_object_and_yields_to_the_user():
    pytest.importorskip("sklearn")
    program = """if True:
        import sys, graphprof
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler
        loaded = lambda: [name for name in sys.modules if name.startswith("graphprof.integrations.")]
        graphprof.register_adapter("sklearn.BaseEstimator", children=lambda estimator: ())
        assert loaded() == []
        model = make_pipeline(StandardScaler()).fit([[0.0], [1.0]])
        with graphprof.Profiler(model) as profiler:
            model.inverse_transform([[1.0]])
        assert loaded() == ["graphprof.integrations.sklearn"]
        assert (profiler.report().nodes, profiler.report().totals.runs) == (["Pipeline"], 1)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
