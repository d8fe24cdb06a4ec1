"""An XGBoost or LightGBM model is one stage with a time. Its compute is unknown, not zero."""

import numpy as np
import pytest
from helpers import column

import graphprof

X = np.random.default_rng(0).random((60, 4))
Y = (X[:, 0] > 0.5).astype(int)


def xgboost_booster():
    xgboost = pytest.importorskip("xgboost")
    return xgboost.train({"nthread": 1}, xgboost.DMatrix(X, Y), 3)


def lightgbm_booster():
    lightgbm = pytest.importorskip("lightgbm")
    return lightgbm.train({"num_threads": 1, "verbose": -1}, lightgbm.Dataset(X, Y), 3)


def xgboost_classifier():
    pytest.importorskip("sklearn")
    return pytest.importorskip("xgboost").XGBClassifier(n_estimators=3, n_jobs=1).fit(X, Y)


def lightgbm_classifier():
    pytest.importorskip("sklearn")
    return pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1).fit(X, Y)


@pytest.mark.parametrize("make", [xgboost_booster, lightgbm_booster, xgboost_classifier, lightgbm_classifier])
def test_profile_gives_one_row_whose_compute_is_unknown(make):
    model = make()
    report = graphprof.profile(model, X, repeats=2)
    assert column(report, "calls") == {type(model).__name__: 2}
    assert (report.totals.macs, report.totals.params, report.totals.lower_bound) == (None, None, True)


def test_no_run_on_a_dmatrix_is_answered_from_the_boosters_cache():
    xgboost, matrices = pytest.importorskip("xgboost"), []

    class Noting(xgboost.Booster):
        def predict(self, data):
            matrices.append(data)
            return super().predict(data)

    booster = Noting(model_file=xgboost_booster().save_raw())
    assert graphprof.profile(booster, xgboost.DMatrix(X), repeats=2).totals.calls == 2
    assert len(set(map(id, matrices))) == len(matrices)
    assert {matrix.num_row() for matrix in matrices} == {len(X)}


@pytest.mark.parametrize("make", [xgboost_booster, lightgbm_booster])
def test_a_booster_in_no_attribute_is_found_as_it_runs(make):
    trees = make()

    class Service:
        def predict(self):
            return getattr(trees, "inplace_predict", trees.predict)(X)

    with graphprof.Profiler(service := Service()) as profiler:
        service.predict()
    assert column(profiler.report(), "calls") == {"Service": 1, "trees": 1}


class SlowRows(np.ndarray):
    """Takes some time when it is first asked for its shape, which both libraries do inside their call."""

    delay = None

    @property
    def shape(self):
        if delay := vars(self).pop("delay", None):
            delay()
        return super().shape


def slow_rows(clock, seconds):
    rows = X.view(SlowRows)
    rows.delay = lambda: clock.spend(seconds)
    return rows


def test_boosters_inside_a_model_have_their_own_time(clock):
    class Ensemble:
        def __init__(self):
            self.first, self.second = xgboost_booster(), lightgbm_booster()

        def predict(self):
            clock.spend(0.1)
            return self.first.inplace_predict(slow_rows(clock, 0.25)) + self.second.predict(slow_rows(clock, 0.5))

    model = Ensemble()
    expected = model.predict()
    with graphprof.Profiler(model, clock=clock) as profiler:
        assert np.array_equal(model.predict(), expected)
    assert column(profiler.report(), "net_s") == pytest.approx({"Ensemble": 0.1, "first": 0.25, "second": 0.5})


@pytest.mark.parametrize("make", [xgboost_classifier, lightgbm_classifier])
def test_a_classifier_in_a_scikit_learn_pipeline_is_one_row(make):
    classifier = make()
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    pipeline = Pipeline([("scale", StandardScaler()), ("trees", classifier)]).fit(X, Y)
    with graphprof.Profiler(pipeline) as profiler:
        pipeline.predict(X)
        pipeline.predict_proba(X)
    assert column(profiler.report(), "calls") == {"Pipeline": 2, "scale": 2, "trees": 2}
