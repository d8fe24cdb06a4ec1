"""An ONNX Runtime session is a stage, however it was made and however it is run."""

import functools
import gc
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import column
from test_onnx_counts import ones, onnx, ort, session_of

import graphprof

GRAPH = "(float[batch, 4] x) => (float[batch, 5] y) { y = MatMul (x, w) }"
WEIGHT = np.arange(20, dtype="float32").reshape(4, 5)


@pytest.fixture
def session():
    return session_of(GRAPH, w=WEIGHT)


def saved(session, path, **options):
    onnx.save(onnx.load_from_string(session._model_bytes), path, **options)
    return path


def metered(model, work):
    with graphprof.Profiler(model) as profiler, profiler.metering():
        work()
    return profiler.report().totals


def gap_texts(totals):
    return " ".join(gap.text for gap in totals.gaps)


class Classifier:
    def __init__(self, session):
        self.encoder, self.head = session, torch.nn.Linear(5, 2)

    def predict(self, x):
        return self.head(torch.from_numpy(self.encoder.run(None, {"x": x})[0]))


class SlowFeed(dict):
    """ONNX Runtime asks a feed for its keys once in each run."""

    def __init__(self, clock, **inputs):
        super().__init__(inputs)
        self.clock = clock

    def keys(self):
        self.clock.spend(0.25)
        return super().keys()


def test_a_session_is_a_stage_with_its_time_weights_and_macs(session, clock):
    model = Classifier(session)
    with graphprof.Profiler(model, clock=clock) as profiler:
        for _ in range(2):
            model.predict(ones(3, 4))
    assert column(profiler.report(), "calls") == {"Classifier": 2, "encoder": 2, "head": 2}
    report = graphprof.profile(model, ones(3, 4), repeats=2)
    assert column(report, "params") == {"Classifier": 32, "encoder": 20, "head": 12}
    assert column(report, "macs") == {"Classifier": 90, "encoder": 60, "head": 30}
    assert not report.totals.unknown_ops
    with graphprof.Profiler(session, clock=clock) as profiler:
        session.run(None, SlowFeed(clock, x=ones(3, 4)))
    assert profiler.report().totals.total_s == 0.25


@pytest.mark.parametrize("door", [graphprof.summary, functools.partial(graphprof.profile, repeats=2)])
def test_sessions_that_are_loaded_late_or_kept_in_no_attribute_are_found_as_they_run(session, door):
    class Service(torch.nn.Module):
        def forward(self, x):
            if "late" not in vars(self):
                self.late = session_of(GRAPH, w=WEIGHT)
            feed = {"x": x.numpy()}
            return torch.from_numpy(session.run(None, feed)[0] + self.late.run(None, feed)[0])

    members = dict(vars(ort.InferenceSession))
    report = door(Service(), torch.ones(3, 4))
    assert column(report, "macs") == {"Service": 120, "session": 60, "late": 60}
    assert (report.totals.params, report.totals.lower_bound) == (40, False)
    assert dict(vars(ort.InferenceSession)) == members


def test_each_call_counts_at_its_own_shapes(session):
    totals = metered(session, lambda: [session.run(["y"], input_feed={"x": ones(rows, 4)}) for rows in (1, 8)])
    assert (totals.metered_runs, totals.macs) == (2, 90)


@pytest.mark.parametrize(
    "arguments",
    [
        {"args": ones(3, 4)},
        {"args": torch.ones(3, 4)},
        {"args": {"x": ones(3, 4)}},
        {"args": (None, {"x": ones(3, 4)})},
        {"args": (["y"], {"x": ones(3, 4)})},
        {"kwargs": {"x": ones(3, 4)}},
        {"kwargs": {"output_names": None, "input_feed": {"x": ones(3, 4)}}},
        {"input_shape": (3, 4)},
    ],
)
def test_profile_takes_the_input_in_any_form(session, arguments):
    totals = graphprof.profile(session, **arguments, repeats=2).totals
    assert (totals.runs, totals.macs) == (2, 60)


def test_too_many_inputs_are_refused_with_the_names_of_the_right_ones(session):
    with pytest.raises(TypeError, match="got 2 inputs for a session that has 1: x"):
        graphprof.summary(session, (ones(3, 4), ones(3, 4)))


def with_values(session, x):
    return session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)})[0].numpy()


def with_vectors(session, x):
    vector = ort.capi.onnxruntime_pybind11_state.OrtValueVector
    feeds, fetches, value = vector(), vector(), ort.OrtValue.ortvalue_from_numpy(x)
    feeds.push_back(value._get_c_value())
    session.run_with_ortvaluevector(
        ort.RunOptions(), ["x"], feeds, ["y"], fetches, [ort.OrtDevice.make("cpu", 0)._get_c_device()]
    )
    return fetches[0].numpy().copy()


def bound(bind):
    def run(session, x):
        binding = session.io_binding()
        bind(binding, x)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return run


by_address = bound(lambda binding, x: binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.ctypes.data))
WAYS = {
    "values": with_values,
    "vectors": with_vectors,
    "bound array": bound(lambda binding, x: binding.bind_cpu_input("x", x)),
    "bound value": bound(lambda binding, x: binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))),
    "bound address": by_address,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_run_is_counted_and_gives_the_same_result(session, way):
    x, results = np.arange(12, dtype="float32").reshape(3, 4), []
    totals = metered(session, lambda: results.append(WAYS[way](session, x)))
    assert (totals.metered_runs, totals.macs, totals.lower_bound) == (1, 60, False)
    assert np.array_equal(results[0], x @ WEIGHT)


def test_an_input_bound_by_address_whose_shape_nothing_gives_away_is_a_gap():
    session = session_of(
        "(float[batch, 4] x) => (float y) { h = MatMul (x, w) y = ReduceSum <keepdims = 0> (h) }", w=WEIGHT
    )
    totals = metered(session, lambda: by_address(session, ones(3, 4)))
    assert (totals.params, totals.macs) == (20, None)
    assert "bind_ortvalue_input" in gap_texts(totals)


def test_run_async_is_counted_and_says_that_its_time_is_not(session):
    options, done, x = ort.SessionOptions(), threading.Event(), ones(3, 4)
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(session._model_bytes, options)
    totals = metered(session, lambda: (session.run_async(None, {"x": x}, lambda *_: done.set(), None), done.wait()))
    assert totals.macs == 60
    assert "run_async returns before" in gap_texts(totals)


@pytest.mark.parametrize("linked", [False, True])
def test_external_data(session, tmp_path, linked):
    path = saved(session, tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    if linked:  # As in the Hugging Face cache.
        for folder in ("blobs", "snapshot"):
            (tmp_path / folder).mkdir()
        for name in ("model.onnx", "data"):
            (tmp_path / "snapshot" / name).symlink_to((tmp_path / name).rename(tmp_path / "blobs" / f"{name}-hash"))
        path = tmp_path / "snapshot" / "model.onnx"
    totals = graphprof.summary(ort.InferenceSession(path), ones(3, 4)).totals
    assert (totals.params, totals.param_bytes, totals.macs) == (20, 80, 60)


def test_counting_writes_no_file_prints_nothing_and_keeps_nothing(session, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.enable_profiling, options.log_severity_level = "saved.onnx", True, 3
    session = ort.InferenceSession(saved(session, "model.onnx"), options)
    files, state = {path: path.read_bytes() for path in tmp_path.glob("*.onnx")}, dict(vars(session))
    others = sum(type(thing) is ort.InferenceSession for thing in gc.get_objects())
    with graphprof.Profiler(session) as profiler:
        with profiler.metering():
            session.run(None, {"x": ones(3, 4)})
        assert sum(type(thing) is ort.InferenceSession for thing in gc.get_objects()) <= others
    assert (profiler.report().totals.macs, vars(session)) == (60, state)
    profile = tmp_path / session.end_profiling()
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path != profile} == files
    assert capfd.readouterr() == ("", "")
    alive = weakref.ref(session)
    del session, state
    assert alive() is None


def test_a_wrong_input_raises_the_runtimes_own_error(session):
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match="invalid dimensions"):
        metered(session, lambda: session.run(None, {"x": ones(3, 9)}))


def assert_timed_but_not_counted(session, remedy):
    report = graphprof.profile(Classifier(session), ones(3, 4), repeats=2)
    row = report.graph.nodes["encoder"]
    assert (row["calls"], row["params"], row["macs"]) == (2, None, None)
    assert (report.totals.macs, report.totals.lower_bound) == (30, True)
    assert remedy in gap_texts(report.totals)


def test_without_onnx_the_gap_names_the_extra(session, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert_timed_but_not_counted(session, "'onnx' extra")


def test_a_deleted_model_file_is_a_gap(session, tmp_path):
    session = ort.InferenceSession(saved(session, tmp_path / "model.onnx"))
    (tmp_path / "model.onnx").unlink()
    assert_timed_but_not_counted(session, "make the session from bytes")


def test_a_model_in_the_ort_format_is_a_gap(session, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 3
    ort.InferenceSession(session._model_bytes, options)
    assert_timed_but_not_counted(ort.InferenceSession(tmp_path / "model.ort"), "ORT format")


def test_random_shapes_make_the_count_an_estimate():
    graph = """(float[n, 4] x) => (float[kept, 5] y) { noise = RandomUniform <shape = [4000], seed = 1.0> ()
        keep = Less (noise, half) some = Compress <axis = 0> (x, keep) y = MatMul (some, w) }"""
    session = session_of(graph, w=WEIGHT, half=np.float32(0.5))
    session.run(None, {"x": ones(4000, 4)})  # From here on, a new session draws other numbers than this one.
    gaps = graphprof.summary(session, ones(4000, 4)).totals.gaps
    assert [gap.estimates for gap in gaps if gap.kind == "onnx"] == [("compute",)]


def test_the_code_in_the_docs_runs(capsys):
    page = (Path(__file__).parents[1] / "docs" / "onnx.md").read_text(encoding="utf-8")
    exec(page.partition("```python")[2].partition("```")[0], {})
    assert "Compute: 5,120 MACs" in capsys.readouterr().out


def test_a_stage_that_is_the_sessions_own_method_has_its_ops(session):
    report = graphprof.summary(Classifier(session), ones(3, 4), stages=["encoder.run"])
    assert [column(report, "macs")[name] for name in ("encoder", "encoder.run")] == [60, 60]
    assert column(report, "peak_bytes")["encoder.run"] is None
    assert (report.totals.macs, report.totals.lower_bound) == (60 + 30, False)
