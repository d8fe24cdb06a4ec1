"""YOLO has rows for its preprocessing, its network and its postprocessing.

Importing ultralytics changes torch and the environment, so the reports are made in a process of their own.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import column

import graphprof

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="ultralytics is not installed")

PROGRAM = """
import copy, importlib.util
import numpy, torch, ultralytics.engine.model
import graphprof
from helpers import FakeClock

assert not ultralytics.settings["sync"] and not ultralytics.utils.ONLINE

def train(self, trainer=None, **settings):
    raise SystemExit("A training job would have begun, and downloaded its data.")

ultralytics.engine.model.Model.train = train
image, settings, clock = numpy.zeros((64, 64, 3), "uint8"), {"imgsz": 64}, FakeClock()
yolo = ultralytics.YOLO("yolo11n.yaml")
graphprof.summary(copy.deepcopy(yolo.model).fuse(), torch.ones(1, 3, 64, 64)).save("network.json")
graphprof.summary(yolo, image, settings, layers=0).save("summary.json")
graphprof.profile(yolo, image, settings, repeats=2, warmup=0, layers=0).save("profile.json")
assert yolo.model.training and yolo.predictor is None and "training" not in vars(yolo)

yolo.model.model[0].register_forward_hook(lambda *_: clock.spend(1))
yolo.add_callback("on_predict_batch_end", lambda predictor: clock.spend(0.25))
with graphprof.Profiler(yolo, clock=clock, layers=0) as profiler:
    yolo(image, **settings)  # This one builds the predictor.
    yolo.predict([image, image], **settings)
    for _ in yolo(image, stream=True, **settings):
        clock.spend(100)
profiler.report().save("live.json")

if importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime"):
    path = ultralytics.YOLO("yolo11n.yaml").export(format="onnx", simplify=False, **settings)
    graphprof.profile(ultralytics.YOLO(path, "detect"), image, settings, repeats=2, warmup=0).save("exported.json")
"""
ROWS = {"YOLO", "predictor", "predictor.preprocess", "predictor.model", "predictor.postprocess"}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yolo")
    (folder / "Ultralytics").mkdir()
    (folder / "Ultralytics" / "settings.json").write_text(json.dumps({"sync": False, "runs_dir": str(folder / "runs")}))
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder)}
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **offline, "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {file.stem: graphprof.load(file) for file in folder.glob("*.json")}


def ran(report):
    return {name: calls for name, calls in column(report, "calls").items() if calls}


@pytest.mark.parametrize(("door", "runs"), [("summary", 1), ("profile", 2)])
def test_a_new_model_costs_what_the_network_that_predicts_does(reports, door, runs):
    report, network = reports[door], reports["network"].totals
    assert ran(report) == dict.fromkeys(ROWS, runs)
    assert (report.totals.params, report.totals.macs) == (network.params, network.macs)
    assert column(report, "macs")["predictor.model"] == network.macs


def test_calls_batches_and_streams_are_timed(reports):
    report = reports["live"]
    assert (set(ran(report)), report.totals.runs, report.totals.total_s) == (ROWS, 3, 3.75)
    assert column(report, "net_s")["predictor.model"] == 3


def test_an_exported_model_has_the_macs_of_its_network(reports):
    if "exported" not in reports:
        pytest.skip("onnx is not installed")
    assert ran(reports["exported"]) == dict.fromkeys(ROWS, 2)
    assert column(reports["exported"], "macs")["predictor.model"] == reports["network"].totals.macs
