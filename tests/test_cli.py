import json
import subprocess
import sys

import pytest
from helpers import column
from test_compare import timed

import graphprof

MODELS = """
import torch
print("loading")
def make():
    return torch.nn.Sequential(torch.nn.Linear(4, 2))
def batch():
    return torch.ones(3, 4)
class Upper:
    def predict(self, text, times=1):
        return text.upper() * times
"""
SCRIPT = """
import copy, sys, torch
from torch import nn

class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
    def forward(self, x):
        return torch.relu(self.head(x))
    def generate(self, x):
        x = self.encoder(x)
        return [self(x) for _ in range(3)]

writer = Writer()
scripted = torch.jit.script(copy.deepcopy(writer))
for _ in range(2):
    writer.generate(torch.ones(1, 4))
    nn.MSELoss()(scripted(torch.ones(1, 4)), torch.ones(1, 2))
print("arguments:", *sys.argv[1:])
sys.exit(3)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    for name, seconds in {"base": 1, "jitter": 1.05, "slow": 2}.items():
        timed(a=seconds).save(tmp_path / f"{name}.json")

    def run(*arguments, python=()):
        command = [sys.executable, *python, "-m", "graphprof", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_summary_and_profile_of_factories(run, tmp_path):
    done = run("summary", "models:make", "--input-shape", "5,4", "--columns", "macs", "-f", "csv")
    assert (done.stdout.split(), done.stderr) == (
        ["name,macs,made_up_input", "Sequential,40,True", "0,40,True"],
        "loading\n",
    )
    assert (
        run("profile", "models:make", "--input-from", "models:batch", "--repeats", "4", "-o", "out.json").stdout == ""
    )
    totals = graphprof.load(tmp_path / "out.json").totals
    assert (totals.runs, totals.macs) == (4, 24)
    done = run("profile", "models:Upper", "--input", '"hi"', "--kwargs", '{"times": 2}', "--repeats", "2", "-f", "json")
    assert json.loads(done.stdout)["runs"] == 2


@pytest.mark.parametrize("meter", [False, True])
def test_run_profiles_an_unchanged_script(run, tmp_path, meter):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = run("run", *["--meter"] * meter, "-o", "out.json", "job.py", "--depth", "x")
    assert (done.returncode, done.stdout) == (3, "arguments: --depth x\n")
    report, runs = graphprof.load(tmp_path / "out.json"), 2 - meter
    assert column(report, "calls") == {
        "writer": runs,
        "writer.encoder": runs,
        "writer.head": 3 * runs,
        "scripted": runs,
    }
    assert report.graph.nodes["writer"]["macs"] == (16 + 3 * 8 if meter else None)


def test_run_finds_modelkit_models_and_reports_after_a_failure(run, tmp_path):
    pytest.importorskip("modelkit")
    (tmp_path / "job.py").write_text("""
import modelkit
class Echo(modelkit.Model):
    CONFIGURATIONS = {"echo": {}}
    def _predict(self, item):
        return item
modelkit.ModelLibrary(models=Echo).get("echo").predict_batch([1, 2])
1 / 0
""")
    done = run("run", "-f", "csv", "--columns", "calls", "job.py")
    assert (done.returncode, done.stdout.split()[-1]) == (1, "echo,1")
    assert "ZeroDivisionError" in done.stderr and "runpy" not in done.stderr


def test_show_merges_and_neither_it_nor_compare_imports_torch(run):
    done = run(
        "show",
        "base.json",
        "slow.json",
        "--view",
        "flat",
        "--columns",
        "calls",
        "-f",
        "csv",
        python=["-X", "importtime"],
    )
    assert done.stdout.split() == ["name,calls", "a,10", "Model,10"]
    imports = done.stderr + run("compare", "base.json", "slow.json", python=["-X", "importtime"]).stderr
    assert "graphprof.report" in imports
    assert not any(f" {name}\n" in imports for name in ("torch", "numpy"))
    assert run("show", "base.json", "-f", "mermaid").stdout.startswith("flowchart")
    assert r"\caption{Mine}" in run("show", "base.json", "-f", "latex_booktabs", "--caption", "Mine").stdout


def test_compare_saves_a_table_with_its_options_as_html(run, tmp_path):
    assert run("compare", "base.json", "slow.json", "--columns", "p95_s", "-o", "out.html").returncode == 0
    assert ">p95</th>" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize(("other", "threshold", "status"), [("slow", "10", 1), ("slow", "150", 0), ("jitter", "1", 0)])
def test_compares_threshold_sets_the_exit_status(run, other, threshold, status):
    done = run("compare", "base.json", f"{other}.json", "--threshold", threshold, "--by", "node")
    assert (done.returncode, "worse than in base" in done.stderr) == (status, bool(status))
    assert "Change %" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show missing.json", "does not exist"),
        ("show models.py", "not JSON"),
        ("show base.json --columns nope", "unknown column"),
        ("show base.json -f json --depth 1", "--depth does not apply"),
        ("show base.json --caption x", "--caption does not apply"),
        ("show base.json -o no/where.md", "folder does not exist"),
        ("compare base.json slow.json -f mermaid", "unknown format 'mermaid'"),
        ("compare base.json", "two or more"),
        ("compare base.json slow.json --threshold 1 --metric macs", "macs was not measured in base"),
        ("summary nowhere:model", "No module named 'nowhere'"),
        ("summary models", "package.module:object"),
        ("summary models:make --input hi", "not JSON"),
        ("frobnicate", "No such command"),
    ],
)
def test_a_users_error_is_one_line(run, arguments, message):
    done = run(*arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_name_beyond_the_locales_encoding_is_escaped(run, tmp_path, monkeypatch):
    timed(café=1).save(tmp_path / "accent.json")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "caf\\xe9" in run("show", "accent.json").stdout
