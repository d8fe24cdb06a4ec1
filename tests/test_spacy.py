"""Every component of a spaCy pipeline gets its own time, whether texts come singly or in a stream."""

import gc
import pickle
import weakref

import pytest
import torch
from helpers import column

import graphprof

spacy = pytest.importorskip("spacy")

TEXT = "Apple is looking at buying a startup in London."
TRAINED = {"tagger": 0.1, "parser": 0.4, "ner": 0.8}  # Seconds for each document.
ENCODER = {
    "@architectures": "spacy.HashEmbedCNN.v2",
    "width": 8,
    "depth": 1,
    "embed_size": 16,
    "window_size": 1,
    "maxout_pieces": 2,
    "subword_features": False,
    "pretrained_vectors": None,
}


@spacy.Language.factory("graphprof_given")
def given(nlp, name):
    return nlp.meta.pop("given")


def add(nlp, name, component):
    nlp.meta["given"] = component
    nlp.add_pipe("graphprof_given", name=name)


@pytest.fixture
def nlp():
    nlp = spacy.blank("en")
    for name in TRAINED:
        nlp.add_pipe(name, config={"model": {"tok2vec": ENCODER}}).add_label("X")
    nlp.initialize()
    return nlp


class Batched:
    """A user's component with a `pipe` of its own."""

    def __init__(self, clock):
        self.clock = clock

    def __call__(self, doc):
        self.clock.spend(0.05)
        return doc

    def pipe(self, docs, batch_size):
        for batch in spacy.util.minibatch(docs, batch_size):
            self.clock.spend(0.05 * len(batch))
            yield from batch


@pytest.fixture
def slow(nlp, clock):
    """With a delay in each component, and the delays by name."""

    def delayed(forward, seconds):
        return lambda model, docs, is_train: (clock.spend(seconds * len(docs)), forward(model, docs, is_train))[1]

    for name, seconds in TRAINED.items():
        model = nlp.get_pipe(name).model
        model._func = delayed(model._func, seconds)
    add(nlp, "function", lambda doc: (clock.spend(0.02), doc)[1])
    add(nlp, "batched", Batched(clock))
    return nlp, {"English": 0, "tokenizer": 0, **TRAINED, "function": 0.02, "batched": 0.05}


WAYS = {
    "call": lambda nlp, texts: [nlp(text) for text in texts],
    "pipe": lambda nlp, texts: list(nlp.pipe(texts)),
    "batches": lambda nlp, texts: list(nlp.pipe(iter(texts), batch_size=2)),
    "tuples": lambda nlp, texts: [doc for doc, _ in nlp.pipe([(text, 0) for text in texts], as_tuples=True)],
}


@pytest.mark.parametrize("way", WAYS)
def test_each_component_has_its_own_time(slow, clock, way):
    nlp, seconds = slow
    expected = [doc.to_json() for doc in WAYS[way](nlp, [TEXT] * 3)]
    with graphprof.Profiler(nlp, clock=clock) as profiler:
        assert [doc.to_json() for doc in WAYS[way](nlp, [TEXT] * 3)] == expected
    report, runs = profiler.report(), 3 if way == "call" else 1
    assert column(report, "net_s") == pytest.approx({name: 3 * each for name, each in seconds.items()})
    assert column(report, "total_s")["ner"] == pytest.approx(3 * seconds["ner"])
    own = {"English": runs + (way == "tuples"), "tokenizer": 3, "function": 3}  # With tuples, `pipe` calls itself.
    assert (report.totals.runs, column(report, "calls")) == (runs, dict.fromkeys(seconds, runs) | own)
    assert {caller for caller, _ in report.graph.edges} == {"English"}


def test_the_time_of_whoever_reads_a_stream_is_not_the_pipelines(slow, clock):
    nlp, seconds = slow
    with graphprof.Profiler(nlp, clock=clock) as profiler:
        for _ in nlp.pipe([TEXT] * 2, batch_size=1):
            clock.spend(100)
    assert profiler.report().totals.total_s == pytest.approx(2 * sum(seconds.values()))


def test_disabled_components_do_not_run(slow, clock):
    nlp, _ = slow
    with graphprof.Profiler(nlp, clock=clock) as profiler:
        nlp(TEXT, disable=["ner"])
        with nlp.select_pipes(disable=["ner", "parser"]):
            nlp(TEXT)
    calls = column(profiler.report(), "calls")
    assert (calls["tagger"], calls["parser"], calls["ner"]) == (2, 1, 0)


def test_a_tokenizer_or_component_that_is_put_in_later_gets_a_row(nlp, clock):
    def tokenizer(text):
        clock.spend(0.5)
        return spacy.tokens.Doc(nlp.vocab, text.split())

    with graphprof.Profiler(nlp, clock=clock) as profiler:
        nlp.tokenizer = tokenizer
        nlp(TEXT)
        add(nlp, "added", lambda doc: (clock.spend(0.25), doc)[1])
        nlp(TEXT)
    assert nlp.tokenizer is tokenizer
    report = profiler.report()
    spent = {name.partition("~")[0]: seconds for name, seconds in column(report, "net_s").items() if seconds}
    assert (spent, column(report, "calls")["ner"]) == ({"tokenizer": 1, "added": 0.25}, 2)


def test_profile_gives_parameters_and_types_and_leaves_compute_unknown(nlp):
    def size(model):
        return sum(layer.get_param(name).size for layer in model.walk() for name in layer.param_names)

    nlp.vocab.vectors = spacy.vectors.Vectors(shape=(10, 4))
    report = graphprof.profile(nlp, TEXT, repeats=2)
    sizes = {name: size(nlp.get_pipe(name).model) for name in TRAINED}
    assert {name: column(report, "params")[name] for name in TRAINED} == sizes
    assert report.totals.params == sum(sizes.values()) + 40
    assert (column(report, "type")["ner"], column(report, "macs")["ner"]) == ("EntityRecognizer", None)
    assert column(report, "calls")["parser"] == 2
    assert report.totals.lower_bound


def test_profile_takes_several_texts_or_one_component(nlp):
    calls = column(graphprof.profile(nlp, [TEXT] * 3, repeats=2), "calls")
    assert (calls["English"], calls["ner"], calls["tokenizer"]) == (2, 2, 6)
    for name in TRAINED:
        assert graphprof.profile(nlp.get_pipe(name), nlp.make_doc(TEXT), repeats=2).totals.calls == 2


def test_torch_models_inside_components_are_counted():
    from thinc.api import PyTorchWrapper

    class Scorer:
        def __init__(self):
            self.head = torch.nn.Linear(4, 2)

        def __call__(self, doc):
            self.head(torch.ones(len(doc), 4))
            return doc

    class Wrapped(spacy.pipeline.TrainablePipe):
        def predict(self, docs):
            return self.model.predict(self.model.ops.alloc2f(len(docs[0]), 4))

        def set_annotations(self, docs, scores):
            pass

    nlp = spacy.blank("en")
    add(nlp, "scorer", Scorer())
    add(nlp, "wrapped", Wrapped(nlp.vocab, PyTorchWrapper(torch.nn.Linear(4, 3)), "wrapped"))
    report = graphprof.summary(nlp, "three short words")
    macs = column(report, "macs")
    assert (macs["scorer.head"], macs["wrapped.model"], report.totals.params) == (24, 36, 10 + 15)


def test_a_pipeline_inside_a_model_has_rows_below_it(nlp):
    class Extractor:
        def __init__(self):
            self.nlp = nlp

        def predict(self, texts):
            return [doc.ents for doc in self.nlp.pipe(texts)]

    calls = column(graphprof.profile(Extractor(), [TEXT] * 2, repeats=3), "calls")
    assert (calls["nlp"], calls["nlp.ner"], calls["nlp.tokenizer"]) == (3, 3, 6)


def test_the_pipeline_shows_its_own_components_and_is_left_as_it_was(nlp):
    members, components, tokenizer, saved = dict(vars(spacy.Language)), nlp.pipeline, nlp.tokenizer, nlp.to_bytes()
    with graphprof.Profiler(nlp), graphprof.Profiler(nlp) as inner:
        assert nlp.to_bytes() == saved
        nlp(TEXT)
        assert nlp.tokenizer is tokenizer
        assert all(now is was for (_, now), (_, was) in zip(nlp.pipeline, components, strict=True))
        assert b"graphprof" not in pickle.dumps(nlp)
        assert len(spacy.blank("en")("another pipeline")) == 2
    assert column(inner.report(), "calls")["ner"] == 1
    assert dict(vars(spacy.Language)) == members


def test_an_error_in_a_component_passes_unchanged():
    nlp = spacy.blank("en")
    add(nlp, "broken", lambda doc: 1 / 0)
    with graphprof.Profiler(nlp) as profiler, pytest.raises(ZeroDivisionError):
        nlp(TEXT)
    assert column(profiler.report(), "errors")["broken"] == 1


def test_a_profiler_does_not_keep_the_pipeline_alive(clock):
    nlp, component = spacy.blank("en"), Batched(clock)
    component.nlp = nlp
    add(nlp, "batched", component)
    with graphprof.Profiler(nlp):
        nlp(TEXT)
        alive = weakref.ref(nlp)
        del nlp, component
        gc.collect()
        assert alive() is None


def test_the_rows_of_a_stream_are_in_the_pipelines_order(slow, clock):
    nlp, seconds = slow
    with graphprof.Profiler(nlp, clock=clock) as profiler:
        list(nlp.pipe([TEXT] * 2))
    assert [line.split()[0] for line in str(profiler.report().table()).splitlines()[2:9]] == list(seconds)


def test_components_in_other_processes_are_a_gap(nlp):
    with graphprof.Profiler(nlp) as profiler, graphprof.Profiler(spacy.blank("en")) as other:
        assert len(list(nlp.pipe([TEXT] * 2, n_process=2))) == 2
    assert {(gap.node, gap.kind) for gap in profiler.report().totals.gaps} == {("English", "other_process")}
    assert "other_process" not in {gap.kind for gap in other.report().totals.gaps}


def test_a_component_can_be_named_as_a_dependency(nlp):
    report = graphprof.summary(
        nlp, TEXT, dependencies={"entities": nlp.get_pipe("ner"), "parser": nlp.get_pipe("parser")}
    )
    assert [column(report, "calls").get(name) for name in ("entities", "parser", "ner")] == [1, 1, None]
