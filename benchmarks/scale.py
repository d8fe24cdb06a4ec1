"""Every operation and command at 100, 2,000 and 20,000 nodes."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from timing import in_a_new_process, seconds, show
from torch import nn

import graphprof

SIZES = (100, 2_000, 20_000)


def network(size):
    def block():
        return nn.Sequential(*(nn.Tanh() if index % 2 else nn.Linear(4, 4) for index in range(9)))

    return nn.Sequential(*(nn.Sequential(*(block() for _ in range(10))) for _ in range(size // 100)))


def measure(size, folder):
    model, x, times = network(size), torch.ones(1, 4), {}

    def timed(name, work):
        results = []
        times[name] = min(seconds(lambda: results.append(work())) for _ in range(3 if size < 10_000 else 2))
        return results[-1]

    timed("attach and detach", lambda: graphprof.Profiler(model).detach())
    timed("summary()", lambda: graphprof.summary(model, x))
    with graphprof.Profiler(model) as profiler, torch.no_grad():
        for _ in range(5):
            model(x)
        with profiler.metering():
            model(x)
        timed("report()", profiler.report).save(folder / "run.json")
    loaded = timed("load", lambda: graphprof.load(folder / "run.json"))

    def fresh():
        """A report that has cached nothing yet."""
        return graphprof.Report(loaded._recording)

    timed("save", lambda: fresh().save(folder / "run.json"))
    timed("merge two", lambda: graphprof.merge([loaded, loaded]))
    timed("compare by node", lambda: str(graphprof.compare({"a": fresh(), "b": fresh()}, by="node")))
    timed("graph", lambda: fresh().graph)
    timed("focus", lambda: fresh().focus("0"))
    timed("summary dict", lambda: fresh().summary())
    for view in ("tree", "flat", "ops", "params", "calls"):
        timed(f"{view} view", lambda view=view: str(fresh().table(view)))
    table = timed("all rows: table", lambda: fresh().table(max_rows=None))
    for form in ("text", "github", "latex_booktabs", "html", "csv"):
        timed(f"all rows: {form}", lambda form=form: table.render(form))
    timed("all rows: xlsx", lambda: table.save(folder / "table.xlsx"))
    timed("Mermaid", lambda: str(fresh().diagram()))
    for form in ("page", "trace", "tvm-json"):
        timed(form, lambda form=form: fresh().render(form))
    return times


def operations():
    with tempfile.TemporaryDirectory() as folder:
        columns = [measure(size, Path(folder)) for size in SIZES]
    rows = [
        (name, *(f"{times[name] * 1e3:,.1f}" for times in columns), f"{columns[2][name] / columns[1][name]:.0f}")
        for name in columns[0]
    ]
    show(rows, ["ms", *(f"{size:,} nodes" for size in SIZES), "last over middle"])


def commands():
    def command(*arguments):
        words = [sys.executable, "-m", "graphprof", *map(str, arguments)]
        return min(
            seconds(lambda: subprocess.run(words, cwd=folder, check=True, capture_output=True)) for _ in range(2)
        )

    columns = []
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            torch.save(network(size), Path(folder, "model.pt"))
            code = "import torch\nmodel = torch.load('model.pt', weights_only=False)\n"
            Path(folder, "subject.py").write_text(code + "if __name__ == '__main__': model(torch.ones(1, 4))\n")
            columns.append(
                {
                    "profile": command("profile", "subject:model", "--repeats", 5, "-o", "a.json"),
                    "summary": command("summary", "subject:model", "-o", "b.json"),
                    "run": command("run", "subject.py"),
                    "show": command("show", "a.json"),
                    "compare": command("compare", "a.json", "b.json"),
                }
            )
    rows = [(name, *(f"{times[name]:.2f}" for times in columns)) for name in columns[0]]
    show(rows, ["whole command, s", *(f"{size:,} nodes" for size in SIZES)])
    code = "import time; start = time.perf_counter(); import graphprof; {}; print(time.perf_counter() - start)"
    uses = {
        "import graphprof": "pass",
        "and graphprof.load": "graphprof.load",
        "and graphprof.Profiler": "graphprof.Profiler",
    }
    show(
        [
            (name, f"{min(in_a_new_process(code.format(use)) for _ in range(5)) * 1e3:.1f}")
            for name, use in uses.items()
        ],
        ["", "ms"],
    )
