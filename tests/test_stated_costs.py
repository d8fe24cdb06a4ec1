"""An adapter can state the weights and ops of a model that computes outside torch."""

import weakref

import numpy as np
import pytest
from helpers import column

import graphprof
from graphprof import Gap, OpInfo, WeightInfo


def weights(model):
    yield WeightInfo("matrix", "float32", model.matrix.shape, model.matrix.nbytes, identity=id(model.matrix))


def ops(call):
    yield OpInfo("matmul", macs=len(call.args[0]) * call.model.matrix.size)


def projection(matrix=None, **adapter):
    """Of a class of its own, since an adapter stays registered."""

    class Projection:
        def transform(self, rows):
            return rows @ self.matrix

        def stream(self, rows):
            yield from self.transform(rows)

    graphprof.register_adapter(Projection, **{"weights": weights, "ops": ops, "opaque": True, **adapter})
    model = Projection()
    model.matrix = np.ones((4, 4), "float32") if matrix is None else matrix
    return model


ROWS = np.ones((3, 4), "float32")


def test_stated_costs_add_up_and_a_shared_weight_counts_once():
    class Twice:
        def __init__(self):
            self.first = projection()
            self.second = projection(self.first.matrix)

        def predict(self, rows):
            return self.second.transform(self.first.transform(rows)[:1])

    report = graphprof.summary(Twice(), ROWS)
    assert column(report, "macs") == {"Twice": 64, "first": 48, "second": 16}
    assert (report.totals.params, report.totals.param_bytes) == (16, 64)
    assert (report.totals.tied, report.totals.lower_bound) == ((("first.matrix", "second.matrix"),), False)


def test_a_stream_is_counted_once():
    assert graphprof.summary(projection(), ROWS, method="stream").totals.macs == 48


def test_unknown_ops_and_gaps_reach_the_report_under_the_models_name():
    stated = [OpInfo("fft", known=False), OpInfo("add", other_flops=5), Gap("mine", "", "Some is missing.")]
    totals = graphprof.summary(projection(ops=lambda call: stated), ROWS).totals
    assert (totals.flops, totals.unknown_ops) == (5, {"fft": 1})
    assert Gap("mine", "Projection", "Some is missing.") in totals.gaps


@pytest.mark.parametrize(
    ("option", "state", "metric"),
    [
        ("ops", lambda call: {}["secret"], "macs"),
        ("ops", lambda call: [OpInfo("matmul", macs=-1)], "macs"),
        ("ops", lambda call: [OpInfo("matmul", macs=1.5)], "macs"),
        ("weights", lambda model: [("matrix", model.matrix)], "params"),
        ("weights", lambda model: [WeightInfo("matrix", "float32", (4,), 16, "learned")], "params"),
    ],
)
def test_an_adapter_that_fails_leaves_a_gap_and_not_an_error(option, state, metric):
    totals = graphprof.summary(projection(**{option: state}), ROWS).totals
    assert (totals[metric], totals.lower_bound) == (None, True)
    (text,) = [gap.text for gap in totals.gaps if gap.kind == "adapter_failed"]
    assert "secret" not in text


def test_the_cache_lasts_for_one_metering_block_and_timed_calls_ask_nothing():
    made, asked = [], []

    def caching(call):
        asked.append(call.method)
        if not call.cache:
            made.append(weakref.ref(call.cache.setdefault("copy", call.model.matrix.copy())))
        return ops(call)

    model = projection(ops=caching)
    with graphprof.Profiler(model) as profiler:
        model.transform(ROWS)
        with profiler.metering():
            model.transform(ROWS)
            model.transform(ROWS)
        assert (asked, [copy() for copy in made]) == (["transform"] * 2, [None])
