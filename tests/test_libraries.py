"""Real libraries, with no configuration."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from helpers import column

import graphprof


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def data():
    pytest.importorskip("sklearn")
    features = np.random.default_rng(0).normal(size=(60, 4))
    return features, features[:, 0] > 0


def test_a_scikit_learn_pipeline(data):
    from sklearn import compose, decomposition, ensemble, pipeline, preprocessing

    columns = [("scale", preprocessing.StandardScaler(), [0, 1]), ("pca", decomposition.PCA(1), [2, 3])]
    forest = ensemble.RandomForestClassifier(60, n_jobs=2, random_state=0)
    model = pipeline.Pipeline([("features", compose.ColumnTransformer(columns)), ("forest", forest)]).fit(*data)
    plain, saved = model.predict(data[0]), len(pickle.dumps(model))
    with graphprof.Profiler(model) as profiler:
        assert not hasattr(model, "transform")
        assert len(pickle.dumps(model)) == saved
        assert (model.predict(data[0]) == plain).all()
        with profiler.metering():
            model.predict(data[0])
    report = profiler.report()
    assert set(column(report, "calls").values()) == {1}
    assert report.nodes[:5] == ["Pipeline", "features", "forest", "features.scale", "features.pca"]
    assert report.graph.edges["forest", "forest.estimators_.59"]["calls"] == report.totals.runs == 1
    assert report.totals.macs is None
    assert "PCA (outside torch)" in report.totals.unknown_ops
    assert "DecisionTreeClassifier x" in str(report)


def test_unfitted_estimators_and_worker_processes(data):
    from sklearn import ensemble, linear_model

    with graphprof.Profiler(ensemble.RandomForestClassifier()) as profiler:
        assert profiler.report().nodes == ["RandomForestClassifier"]
    bagging = ensemble.BaggingClassifier(linear_model.LogisticRegression(), 2, n_jobs=2).fit(*data)
    plain = bagging.predict(data[0])
    with graphprof.Profiler(bagging) as profiler:
        assert (bagging.predict(data[0]) == plain).all()
    assert profiler.report().totals.calls == 1


def test_a_patched_class_travels_by_value():
    cloudpickle = pytest.importorskip("cloudpickle")

    class Local:
        def predict(self):
            return 7

    model = Local()
    with graphprof.Profiler(model):
        data = cloudpickle.dumps(model)
    assert b"graphprof.patching" not in data
    assert pickle.loads(data).predict() == 7


def test_modelkit_async_models_under_a_sync_parent(clock):
    modelkit = pytest.importorskip("modelkit")

    class Leaf(modelkit.core.model.AsyncModel):
        CONFIGURATIONS = {"leaf": {}}  # noqa: RUF012

        async def _predict(self, item):
            clock.spend(4)
            return item

    class Middle(modelkit.core.model.AsyncModel):
        CONFIGURATIONS = {"middle": {"model_dependencies": {"leaf"}}}  # noqa: RUF012

        async def _predict(self, item):
            clock.spend(2)
            leaf = self.model_dependencies["leaf"]
            return await getattr(leaf, "async_model", leaf).predict(item)

    class Top(modelkit.Model):
        CONFIGURATIONS = {"top": {"model_dependencies": {"middle"}}}  # noqa: RUF012

        def _predict(self, item):
            clock.spend(1)
            return self.model_dependencies["middle"].predict(item)

    top = modelkit.ModelLibrary(models=[Leaf, Middle, Top]).get("top")
    with graphprof.Profiler(top, clock=clock) as profiler:
        assert [top.predict(n) for n in range(3)] == [0, 1, 2]
    report = profiler.report()
    assert column(report, "calls") == {"top": 3, "middle": 3, "leaf": 3}
    assert column(report, "net_s") == {"top": 3.0, "middle": 6.0, "leaf": 12.0}
    assert list(report.graph.edges) == [("top", "middle"), ("middle", "leaf")]


def test_resnet50():
    model = pytest.importorskip("torchvision").models.resnet50()
    report = graphprof.profile(model, warmup=0, repeats=1)
    assert (report.totals.params, report.totals.macs) == (25_557_032, 4_089_184_256)
    assert {"conv1", "layer1", "layer2", "layer3", "layer4", "fc"} <= set(report.table().to_dict()["name"])


@pytest.mark.download
def test_a_text_classification_pipeline(transformers, tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classifier = transformers.pipeline("text-classification", name, device="cpu")
    plain = classifier("A fine film.")
    with graphprof.Profiler(classifier) as profiler:
        assert classifier("A fine film.") == plain
        classifier.tokenizer.batch_decode([[101, 102], [101]])
        classifier.tokenizer.save_pretrained(tmp_path)
        copy.deepcopy(classifier.tokenizer)("unrecorded")
    graph = profiler.report().graph
    for edge in [("preprocess", "tokenizer"), ("forward", "model"), ("TextClassificationPipeline", "postprocess")]:
        assert graph.edges[edge]["calls"] == 1
    assert graph.nodes["tokenizer"]["calls"] == 2
    saved = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert saved["tokenizer_class"] == type(classifier.tokenizer).__name__


@pytest.mark.download
def test_left_padded_generation_is_unchanged(transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    batch = tokenizer(["Hi", "The longest river in all of Europe is"], padding=True, return_tensors="pt")
    plain = model.generate(**batch, max_new_tokens=6)
    with graphprof.Profiler(model) as profiler:
        assert torch.equal(model.generate(**batch, max_new_tokens=6), plain)
    calls = column(profiler.report(), "calls")
    assert (calls["GPT2LMHeadModel"], calls["transformer"]) == (1, 6)


@pytest.mark.download
def test_whisper_runs_its_encoder_under_two_callers(transformers):
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    report = graphprof.summary(model, torch.zeros(1, 80, 3000), {"max_new_tokens": 3}, method="generate")
    callers = {caller for caller, _, calls in report.graph.in_edges("model.encoder", data="calls") if calls}
    assert callers == {"WhisperForConditionalGeneration", "model"}
    assert (report.totals.params, report.totals.unknown_ops) == (model.num_parameters(), {})


@pytest.mark.download
def test_a_list_of_strings_in_and_an_array_out():
    model = pytest.importorskip("sentence_transformers").SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    report = graphprof.summary(model, ["one secret", "another"])
    assert (report.totals.input_shape, report.totals.output_shape) == ("list[2]", "float32[2, 384]")
    assert report.graph.nodes["0.model"]["calls"] == report.graph.nodes["0.processor"]["calls"] == 1
    assert "secret" not in report.render("json")
