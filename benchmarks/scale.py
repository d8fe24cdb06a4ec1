"""Every feature at two sizes. Ten times the nodes, requests or replicas should cost about ten times as much."""

import asyncio
import gc
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from timing import in_a_new_process, seconds, show
from torch import nn

import graphprof

NODES = 300
X = torch.ones(1, 4)
ROOFS = {"flops_per_s": 1e11, "bytes_per_s": 1e10}
TABLE_FORMATS = ("text", "github", "latex_booktabs", "html", "csv")


class Each(nn.ModuleDict):
    def forward(self, x):
        for module in self.values():
            module(x)
        return x


class Pipeline:
    def __init__(self, stages):
        self.model_dependencies = stages

    def __call__(self, x):
        return [stage(x) for stage in self.model_dependencies.values()]


def block(size=9):
    return nn.Sequential(*(nn.Tanh() if index % 2 else nn.Linear(4, 4) for index in range(size)))


def repeated(nodes):
    return nn.Sequential(*(nn.Sequential(*(block() for _ in range(10))) for _ in range(nodes // 100)))


def distinct(nodes):
    """No two siblings fold."""
    chance = random.Random(0)

    def part(size):
        if size < 2:
            return nn.Linear(4, chance.randrange(1, 50))
        count = min(chance.randrange(2, 12), size - 1)
        return Each({f"{chance.getrandbits(24):x}x": part((size - 1) // count) for _ in range(count)})

    return Each({f"part{index}x": part(125) for index in range(nodes // 100)})


def wide(nodes):
    return Pipeline({f"stage_{index}": nn.Linear(4, 1 + index % 7) for index in range(nodes)})


def deep(nodes):
    model = nn.Identity()
    for _ in range(nodes // 25):
        model = nn.Sequential(block(23), model)
    return model


def diamonds(nodes):
    """Stages that share one encoder, and whose heads are tied in pairs."""
    encoder, heads = block(), [nn.Linear(4, 4) for _ in range(nodes // 2)]
    for first, second in zip(heads[::2], heads[1::2], strict=True):
        second.weight = first.weight
    stages = [nn.Sequential(*[encoder] * (index % 10 == 0), head) for index, head in enumerate(heads)]
    return Pipeline({f"task_{index}": stage for index, stage in enumerate(stages)})


@torch.library.custom_op("scale::ruleless", mutates_args=())
def ruleless(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


class Uncounted(nn.Linear):
    def forward(self, x):
        return ruleless(x)


def gaps(nodes):
    """Each layer runs an op that has no rule, and leaves its weights unused."""
    return nn.Sequential(*(nn.Sequential(*(Uncounted(4, 4) for _ in range(9))) for _ in range(nodes // 10)))


class Ops(nn.Linear):
    def forward(self, x):
        return [x.expand(rows + 1, 4).sum() for rows in range(self.out_features)]


def ops(count):
    """Few layers, whose ops all differ in shape."""
    return Each({f"layer_{index}": Ops(4, 10) for index in range(count // 20)})


SHAPES = (repeated, distinct, wide, deep, diamonds, gaps, ops)


def fresh(report):
    """The same report with nothing cached."""
    return graphprof.Report(report._recording)


def recorded(model):
    with graphprof.Profiler(model) as profiler, torch.no_grad():
        for _ in range(3):
            model(X)
        with profiler.metering():
            model(X)
    return profiler


def of_a_report(report, folder):
    report.save(path := Path(tempfile.mkdtemp(dir=folder), "report.json"))
    part = report.nodes[1]

    def new(work):
        return lambda: work(fresh(report))

    return {
        "load": lambda: graphprof.load(path),
        "save": lambda: report.save(path),
        "merge two": lambda: graphprof.merge([report, report]),
        "compare": new(lambda a: str(graphprof.compare({"a": a, "b": fresh(a)}))),
        "compare by node": new(lambda a: str(graphprof.compare({"a": a, "b": fresh(a)}, by="node"))),
        "focus": new(lambda r: r.focus(part)),
        "what_if": new(lambda r: r.what_if({part: 2})),
        "tree view": new(str),
        "calls view": new(lambda r: str(r.table("calls"))),
        "page": new(lambda r: r.render("page")),
        "trace": new(lambda r: r.render("trace")),
    }


def of_a_model(model, folder):
    profiler = recorded(model)
    report = profiler.report()
    table = report.table(max_rows=None)
    views = ("flat", "types", "kinds", "ops", "params")
    return {
        "attach and detach": lambda: graphprof.Profiler(model).detach(),
        "summary()": lambda: graphprof.summary(model, X),
        "profile()": lambda: graphprof.profile(model, X, warmup=0, repeats=1),
        "report()": profiler.report,
        **of_a_report(report, folder),
        **{f"{view} view": lambda view=view: str(fresh(report).table(view)) for view in views},
        "where": lambda: str(fresh(report).table(where="Linear")),
        "graph": lambda: fresh(report).graph,
        "summary dict": lambda: fresh(report).summary(),
        "Mermaid": lambda: str(fresh(report).diagram()),
        "breakdown plot": lambda: fresh(report).plot(),
        "tvm-json": lambda: fresh(report).render("tvm-json"),
        "all rows": lambda: fresh(report).table(max_rows=None),
        "all rows, 5 formats": lambda: [table.render(form) for form in TABLE_FORMATS],
    }


def processor_seconds(work):
    """The collector starts afresh, but passes over only what the work makes, and not the benchmark's models."""
    gc.freeze()
    start = time.process_time()
    work()
    spent = time.process_time() - start
    gc.unfreeze()
    return spent


def growth(small, large):
    """For each name, the larger work's milliseconds and how many times the smaller's that is."""
    cells = {}
    for name in small:
        less = min(processor_seconds(small[name]) for _ in range(2))
        more = processor_seconds(large[name])
        cells[name] = f"{more * 1e3:,.0f} ({more / less:.0f}x)"
    return cells


def show_columns(columns, title):
    names = dict.fromkeys(name for cells in columns.values() for name in cells)
    show([(name, *(cells.get(name, "-") for cells in columns.values())) for name in names], [title, *columns])


def nodes(folder):
    columns = {
        shape.__name__: growth(*(of_a_model(shape(size), folder) for size in (NODES, 10 * NODES))) for shape in SHAPES
    }
    show_columns(columns, f"ms at {10 * NODES:,} nodes (over {NODES:,})")


def of_explaining(model):
    explain = partial(graphprof.explain, model, X, warmup=0, repeats=1, roofs=ROOFS)
    report = explain()
    views = ("tree", "ops", "python")
    return {
        "explain()": explain,
        "findings": lambda: fresh(report).findings,
        **{f"{view} view": lambda view=view: str(fresh(report).table(view)) for view in views},
        "each op": lambda: fresh(report).table("ops", fold=False, max_rows=None),
        "roofline plot": lambda: fresh(report).plot("roofline"),
        "page": lambda: fresh(report).render("page"),
        "merge two": lambda: graphprof.merge([report, report]),
    }


class Writer:
    def __call__(self, x):
        yield from range(1, 11)


def count_tokens(usage, token):
    usage.prompt_tokens, usage.new_tokens = 5, token


class Writers(Pipeline):
    def __call__(self, x):
        return [list(stream) for stream in super().__call__(x)]


def of_generating(count):
    graphprof.register_adapter(Writer, read_usage=count_tokens)
    report = recorded(Writers({f"writer_{index}": Writer() for index in range(count)})).report()
    return {f"{view} view": lambda view=view: str(fresh(report).table(view)) for view in ("tree", "generation")}


def explaining():
    shapes = (distinct, wide, deep, ops)
    columns = {shape.__name__: growth(of_explaining(shape(100)), of_explaining(shape(1_000))) for shape in shapes}
    columns["generators"] = growth(of_generating(100), of_generating(1_000))
    show_columns(columns, "ms at 1,000 explained nodes (over 100)")


class Step:
    def __call__(self, x):
        time.sleep(0)  # Another thread may run, so that calls overlap.

    async def predict(self, x):
        await asyncio.sleep(0)


def in_turn(steps):
    for step in steps:
        step(X)


def in_threads(steps):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: step(X), steps))


def in_tasks(steps):
    async def gather():
        await asyncio.gather(*(step.predict(X) for step in steps))

    asyncio.run(gather())


class Service:
    def __init__(self, call, items):
        self.first, self.second, self._call, self._items = Step(), Step(), call, items

    def __call__(self):
        self._call([self.first, self.second] * (self._items // 2))


def of_traffic(call, requests, items, folder):
    def serve():
        with graphprof.Profiler(service := Service(call, items), keep_runs=requests) as profiler:
            for _ in range(requests):
                service()
        return profiler.report()

    report, provider = serve(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(InMemorySpanExporter()))
    return {
        "serve and report": serve,
        **of_a_report(report, folder),
        "single calls": lambda: str(fresh(report).table("calls", fold=False)),
        "export_spans": lambda: fresh(report).export_spans(provider),
    }


def traffic(folder):
    """Many requests of ten calls each, and one request of many calls."""
    cases = {
        "1,000 requests": (in_turn, (100, 10), (1_000, 10)),
        "1,000, with threads": (in_threads, (100, 10), (1_000, 10)),
        "10,000 jobs in one": (in_threads, (1, 1_000), (1, 10_000)),
        "10,000 tasks in one": (in_tasks, (1, 1_000), (1, 10_000)),
    }
    columns = {
        name: growth(*(of_traffic(call, *size, folder) for size in sizes)) for name, (call, *sizes) in cases.items()
    }
    show_columns(columns, "ms (over a tenth as many)")


def of_reports(report, count):
    def named():
        return {f"variant {index}": fresh(report) for index in range(count)}

    return {
        "merge": lambda: str(graphprof.merge([report] * count)),
        "compare": lambda: str(graphprof.compare(named())),
        "compare, as runs of one": lambda: str(graphprof.compare({"a": list(named().values())})),
        "compare, in LaTeX": lambda: graphprof.compare(named()).render("latex_booktabs"),
        "Pareto plot": lambda: graphprof.compare(named()).plot("pareto", x="macs", y="p50_s"),
        "sweep": lambda: str(swept(report, count)),
        "sweep and plot": lambda: swept(report, count).plot(x="batch", y="p50_s"),
    }


def swept(report, count):
    return graphprof.sweep(lambda batch: fresh(report), batch=range(count), progress=False)


def replicas():
    report = recorded(repeated(100)).report()
    cells = growth(of_reports(report, 20), of_reports(report, 200))
    show(cells.items(), ["200 reports of 100 nodes", "ms (over 20)"])


def double(item):
    return 2 * item


class Mapper:
    def __call__(self, pool, count, chunk):
        return list(pool.map(double, range(count), chunksize=chunk))


def process_pools():
    """By the wall clock, since the workers do most of it."""
    rows, mapper, context = [], Mapper(), multiprocessing.get_context("fork")
    for name, pool in {"Pool": context.Pool(2), "ProcessPoolExecutor": ProcessPoolExecutor(2, context)}.items():
        for chunk, count in ((1, 200), (1, 2_000), (1_000, 10_000), (1_000, 100_000)):
            plain = min(seconds(partial(mapper, pool, count, chunk)) for _ in range(2))
            with graphprof.Profiler(mapper):
                mapper(pool, 10, 1)
                attached = seconds(partial(mapper, pool, count, chunk))
            rows.append((name, f"{count:,}", f"{chunk:,}", *(f"{s / count * 1e6:.1f}" for s in (plain, attached))))
        pool.__exit__(None, None, None)
    show(rows, ["map", "items", "chunk", "µs for an item", "attached"])


def operations():
    process_pools()
    with tempfile.TemporaryDirectory() as folder:
        nodes(folder)
        traffic(folder)
    replicas()
    explaining()


def commands():
    def command(*arguments, tries=1):
        words = [sys.executable, "-m", "graphprof", *map(str, arguments)]
        run = partial(subprocess.run, words, cwd=folder, check=True, capture_output=True)
        return min(seconds(run) for _ in range(tries))

    columns = {}
    with tempfile.TemporaryDirectory() as folder:
        for size in (200, 2_000, 20_000):
            torch.save(repeated(size), Path(folder, "model.pt"))
            code = "import torch\nmodel = torch.load('model.pt', weights_only=False)\n"
            Path(folder, "subject.py").write_text(code + "if __name__ == '__main__': model(torch.ones(1, 4))\n")
            columns[f"{size:,} nodes"] = {
                "profile": command("profile", "subject:model", "--repeats", 5, "-o", "a.json"),
                "summary": command("summary", "subject:model", "-o", "b.json"),
                "run": command("run", "subject.py"),
                "show": command("show", "a.json", tries=3),
                "compare": command("compare", "a.json", "b.json", tries=3),
                "compare --by node": command("compare", "a.json", "b.json", "--by", "node"),
            }
    rows = [(name, [times[name] for times in columns.values()]) for name in next(iter(columns.values()))]
    cells = [(name, *(f"{s:.2f}" for s in times), f"{times[2] / times[1]:.1f}") for name, times in rows]
    show(cells, ["whole command, s", *columns, "last over middle"])
    code = "import time; start = time.perf_counter(); import graphprof; {}; print(time.perf_counter() - start)"
    uses = {"import graphprof": "pass", **{f"and graphprof.{use}": f"graphprof.{use}" for use in ("load", "Profiler")}}
    times = {name: min(in_a_new_process(code.format(use)) for _ in range(3)) for name, use in uses.items()}
    show([(name, f"{spent * 1e3:.1f}") for name, spent in times.items()], ["", "ms"])
