"""Without its extra, a feature names the extra, and all else works."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import FakeClock, documented_pipeline, record

import graphprof

PYPROJECT = (Path(__file__).parents[1] / "pyproject.toml").read_text()
FOR_DEVELOPERS = {"all", "bench", "examples", "lint", "test"}


def meter_an_onnx_session(report, folder):
    """A model may hold one unasked, so the extra is named in a gap."""
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(Path(runtime.__file__).parent / "datasets" / "sigmoid.onnx")
    x = pytest.importorskip("numpy").ones((3, 4, 5), "float32")
    with graphprof.Profiler(session) as profiler, profiler.metering():
        session.run(None, {"x": x})
    raise ImportError(" ".join(gap.text for gap in profiler.report().totals.gaps))


def profile_a_serve_application(report, folder):
    handle = pytest.importorskip("ray.serve.handle").DeploymentHandle
    with pytest.MonkeyPatch.context() as patch:  # Whoever has a handle has some Ray, but maybe not all that is needed.
        patch.setitem(sys.modules, "ray.serve.context", None)
        patch.delitem(sys.modules, "graphprof.remote.serve", raising=False)
        graphprof.Profiler(object.__new__(handle))


FEATURES = [
    ("onnx", "onnx", meter_an_onnx_session),
    ("otel", "opentelemetry.trace", lambda report, folder: report.export_spans()),
    ("pandas", "pandas", lambda report, folder: report.table().to_pandas()),
    ("plots", "matplotlib", lambda report, folder: report.plot()),
    ("plots", "matplotlib", lambda report, folder: graphprof.compare({"a": report}).plot(y="p50_s")),
    ("serve", "", profile_a_serve_application),
    ("xlsx", "xlsxwriter", lambda report, folder: report.table().save(folder / "table.xlsx")),
    ("yaml", "yaml", lambda report, folder: graphprof.Style().save(folder / "style.yaml")),
    ("yaml", "yaml", lambda report, folder: graphprof.Style.load(folder / "style.yaml")),
]


def test_every_extra_has_a_feature_here():
    section = PYPROJECT.partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    assert set(re.findall(r"^(\w+) = ", section, re.MULTILINE)) - FOR_DEVELOPERS == {row[0] for row in FEATURES}


@pytest.mark.parametrize(("extra", "module", "feature"), FEATURES, ids=[row[0] for row in FEATURES])
def test_a_feature_names_its_missing_extra(extra, module, feature, monkeypatch, tmp_path):
    clock = FakeClock()
    report = record(documented_pipeline(clock), clock)
    if module:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"install graphprof with its '{extra}' extra"):
        feature(report, tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_main_job_needs_no_extra(tmp_path):
    program = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "onnx", "opentelemetry", "pandas", "ray", "xlsxwriter", "yaml"]))
import graphprof, torch
report = graphprof.profile(torch.nn.Linear(4, 2), torch.ones(1, 4), repeats=2)
for name in ("report.json", "report.html"):
    report.save(name)
print(graphprof.load("report.json").table().render("latex"))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert r"\begin{table}" in done.stdout, done.stderr
