"""Every operation and command at 100, 2,000 and 20,000 nodes."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from timing import in_a_new_process, seconds, show
from torch import nn

import graphprof

SIZES = (100, 2_000, 20_000)
VIEWS = ("tree", "flat", "ops", "params", "calls")
TABLE_FORMATS = ("text", "github", "latex_booktabs", "html", "csv")


def network(size):
    def block():
        return nn.Sequential(*(nn.Tanh() if index % 2 else nn.Linear(4, 4) for index in range(9)))

    return nn.Sequential(*(nn.Sequential(*(block() for _ in range(10))) for _ in range(size // 100)))


def operations_on(size, folder):
    model, x, path = network(size), torch.ones(1, 4), folder / f"{size}.json"
    with graphprof.Profiler(model) as profiler, torch.no_grad():
        for _ in range(5):
            model(x)
        with profiler.metering():
            model(x)
    profiler.report().save(path)
    loaded = graphprof.load(path)
    table = loaded.table(max_rows=None)

    def fresh():
        """A report that has cached nothing yet."""
        return graphprof.Report(loaded._recording)

    return {
        "attach and detach": lambda: graphprof.Profiler(model).detach(),
        "summary()": lambda: graphprof.summary(model, x),
        "report(), detached": profiler.report,
        "load": lambda: graphprof.load(path),
        "save": lambda: fresh().save(path),
        "merge two": lambda: graphprof.merge([loaded, loaded]),
        "compare by node": lambda: str(graphprof.compare({"a": fresh(), "b": fresh()}, by="node")),
        "graph": lambda: fresh().graph,
        "focus": lambda: fresh().focus("0"),
        "summary dict": lambda: fresh().summary(),
        **{f"{view} view": lambda view=view: str(fresh().table(view)) for view in VIEWS},
        "all rows: table": lambda: fresh().table(max_rows=None),
        **{f"all rows: {form}": partial(table.render, form) for form in TABLE_FORMATS},
        "all rows: xlsx": lambda: table.save(folder / "table.xlsx"),
        "Mermaid": lambda: str(fresh().diagram()),
        **{form: lambda form=form: fresh().render(form) for form in ("page", "trace", "tvm-json")},
    }


def operations():
    """The sizes take turns, since the machine's speed drifts."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        sizes = [operations_on(size, Path(folder)) for size in SIZES]
        for name in sizes[0]:
            rounds = [[seconds(works[name]) for works in sizes] for _ in range(3)]
            best = list(map(min, zip(*rounds, strict=True)))
            rows.append((name, *(f"{time * 1e3:,.1f}" for time in best), f"{best[2] / best[1]:.0f}"))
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
