"""Checks graphprof's figures on this machine's accelerator, or on the CPU if it has none.

Each check yields rows: what was measured, graphprof's figure, the reference, the limit, and whether that was kept.
"""

import contextlib
import copy
import gc
import importlib.util
import os
import shutil
import statistics
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch
import torchvision
import transformers
from timing import seconds, show
from torch import nn

import graphprof

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
ON_CPU = DEVICE.type == "cpu"


def synchronize():
    if not ON_CPU:
        torch.accelerator.synchronize()


def stopwatch(work):
    synchronize()
    return seconds(lambda: (work(), synchronize()))


def close(name, ours, reference, tolerance, unit="ms", scale=1e3):
    error = ours / reference - 1
    figures = f"{ours * scale:.2f} {unit} ({error:+.1%})", f"{reference * scale:.2f} {unit}"
    return name, *figures, f"{tolerance:.0%}", abs(error) <= tolerance


def equal(name, ours, reference):
    return name, str(ours), str(reference), "equal", ours == reference


def resnet(batch):
    images = torch.randn(1 if ON_CPU else batch, 3, 224, 224, device=DEVICE)
    return torchvision.models.resnet50().eval().to(DEVICE), images


def llama():
    width, layers = (128, 4) if ON_CPU else (1024, 16)
    config = transformers.LlamaConfig(
        hidden_size=width, intermediate_size=2 * width, num_hidden_layers=layers, num_attention_heads=8, vocab_size=1000
    )
    return transformers.LlamaForCausalLM(config).eval().to(DEVICE), torch.randint(3, 1000, (1, 16), device=DEVICE)


def workloads(batch):
    """Each is a name, a model, an input, a method and its keyword arguments."""
    yield "ResNet-50", *resnet(batch), "__call__", {}
    model, prompt = llama()
    settings = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    yield "Llama decoding", model, prompt, "generate", {**settings, "attention_mask": torch.ones_like(prompt)}


def caller(model, x, method, kwargs):
    """It looks the method up each time, so that it passes a wrapper that was put on later."""
    return lambda: getattr(model, method)(x, **kwargs)


def mlp(width, layers=4):
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU()))).to(DEVICE)


def latency():
    for name, model, x, method, kwargs in workloads(32):
        work, options = caller(model, x, method, kwargs), {} if method == "__call__" else {"method": method}
        for _ in range(3):
            work()
        pairs = []
        for _ in range(5):
            plain = [stopwatch(work) for _ in range(4)]
            reported = graphprof.profile(model, x, kwargs, warmup=1, repeats=8, **options).totals.p50_s
            pairs.append((reported, statistics.median(plain + [stopwatch(work) for _ in range(4)])))
        yield close(f"{name}: latency, against a stopwatch", *sorted(pairs, key=lambda p: p[0] / p[1])[2], 0.02)


def macs():
    def training_step(model, x):
        with torch.enable_grad():
            model(x).sum().backward()

    cases = {
        "ResNet-50": resnet(1),
        "Llama": llama(),
        "a transformer layer": (nn.TransformerEncoderLayer(64, 4, batch_first=True), torch.randn(2, 16, 64)),
        "an LSTM": (nn.LSTM(16, 32, 2), torch.randn(8, 2, 16)),
        "a training step": (mlp(64, 2), torch.randn(8, 64)),
    }
    for name, (model, x) in cases.items():
        counts = []
        for device in (DEVICE, "cpu"):
            arguments = copy.deepcopy(model).to(device), x.to(device)
            totals = graphprof.summary(*((training_step, arguments) if "training" in name else arguments)).totals
            counts.append(f"{totals.macs:,}" + "".join(f", no rule for {op}" for op in totals.unknown_ops))
        yield equal(f"{name}: MACs, against the CPU's", *counts)


def allocator():
    model, x = resnet(32)
    model(x)
    has_peak = DEVICE.type in ("cuda", "xpu")
    if has_peak:
        gc.collect()
        torch.accelerator.reset_peak_memory_stats()
        model(x)
        peak = torch.accelerator.max_memory_allocated()
        torch.empty(peak, dtype=torch.uint8, device=DEVICE)  # graphprof cannot now take torch's own figure.
    with graphprof.Profiler(model) as profiler, profiler.metering():
        model(x)
    ours = profiler.report().totals.allocator_peak_bytes
    if has_peak:
        yield close("ResNet-50: allocator peak, against torch's", ours, peak, 0.05, "MiB", 2**-20)
    else:
        yield equal("ResNet-50: has an allocator peak (torch has none here)", ours is not None, not ON_CPU)


class Tokenizer:
    def __init__(self):
        self.times = []

    def encode(self):
        self.times.append(seconds(lambda: time.sleep(0.005)))


class Service:
    def __init__(self, net):
        self.tokenizer, self.net = Tokenizer(), net

    @torch.no_grad()
    def predict(self, x):
        self.tokenizer.encode()
        return self.net(x).sum().item()


def threads():
    width = 512 if ON_CPU else 4096
    service, x = Service(mlp(width)), torch.randn(width, width, device=DEVICE)
    with ThreadPoolExecutor(4) as pool, graphprof.Profiler(service) as profiler:
        for _ in range(2):  # The first round warms each thread up.
            profiler.reset()
            service.tokenizer.times.clear()
            waited = list(pool.map(lambda _: seconds(lambda: service.predict(x)), range(64)))
    report, encoded = profiler.report(), statistics.mean(service.tokenizer.times)
    yield close("Four threads: mean latency, against the callers'", report.totals.total_s / 64, sum(waited) / 64, 0.02)
    yield close("Four threads: a tokenizer, against its own", report.graph.nodes["tokenizer"]["mean_s"], encoded, 0.05)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index < 2:
            gc.collect()  # This frees whatever the child has let go of.
        return torch.ones(64)


def fork():
    if not hasattr(os, "fork"):
        return
    gc.collect()  # Or the workers would free the earlier checks' tensors.
    model = mlp(64)
    loader = torch.utils.data.DataLoader(Rows(), num_workers=2, multiprocessing_context="fork", timeout=60)
    with graphprof.Profiler(model) as profiler:
        for _ in range(3):  # Each epoch forks, and the later ones do so with events in the log.
            for rows in loader:
                model(rows.to(DEVICE))
    yield equal("A DataLoader's forked workers: batches", profiler.report().totals.calls, 24)


def graphs():
    options = {"backend": "aot_eager"}
    if DEVICE.type == "cuda":
        can_compile = importlib.util.find_spec("triton") and (shutil.which("gcc") or shutil.which("clang"))
        options = {"mode": "reduce-overhead"} if can_compile else {"backend": "cudagraphs"}
    width = 512 if ON_CPU else 4096
    plain, x = mlp(width), torch.randn(width, width, device=DEVICE)
    model = torch.compile(copy.deepcopy(plain), **options)
    with graphprof.Profiler(model) as profiler:
        results = [model(x).clone() for _ in range(4)]  # It compiles, captures and replays while attached.
        profiler.reset()
        took = stopwatch(lambda: [model(x) is None for _ in range(20)])
    name = f"Compiled with {next(iter(options.values()))}"
    is_same = all(torch.allclose(result, plain(x), rtol=1e-2, atol=1e-3) for result in results)
    yield equal(f"{name}: results are the model's", is_same, True)
    yield equal(f"{name}: CUDA graphs skipped", torch._dynamo.utils.counters["inductor"]["cudagraph_skips"], 0)
    yield close(f"{name}: 20 runs, against a stopwatch", profiler.report().totals.total_s, took, 0.05)
    torch.compiler.reset()


def kernel_seconds(work):
    """On the CPU, the ops stand for the kernels."""
    with torch.profiler.profile() as profiler:
        stopwatch(work)
    kernels = [event for event in profiler.events() if event.device_type != torch.autograd.DeviceType.CPU]
    if ON_CPU:
        return sum(event.self_cpu_time_total for event in profiler.events()) / 1e6
    return sum(event.time_range.elapsed_us() for event in kernels) / 1e6


def stages():
    if DEVICE.type == "mps":  # torch.profiler does not see its kernels.
        return
    model, x = resnet(64)
    with graphprof.Profiler(model, layers=1) as profiler:
        model(x)
        profiler.reset()
        for _ in range(9):
            model(x)
    nodes = profiler.report().graph.nodes
    x = model.maxpool(model.conv1(x))
    for name in ("layer1", "layer2", "layer3", "layer4"):
        stage = model.get_submodule(name)
        kernels = statistics.median(kernel_seconds(caller(stage, x, "__call__", {})) for _ in range(3))
        if not kernels:
            raise RuntimeError("torch.profiler saw no kernel, so its tracing library does not work on this machine")
        yield close(f"ResNet-50's {name}, against torch.profiler's kernels", nodes[name]["p50_s"], kernels, 0.05)
        x = stage(x)


def slowdown():
    """Of runs that launch small kernels, where it shows most. Reading the results afterwards is left out."""
    for name, model, x, method, kwargs in workloads(1):
        work, runs = caller(model, x, method, kwargs), 3 if ON_CPU or method == "generate" else 30
        watchers = [contextlib.nullcontext, lambda model=model: graphprof.Profiler(model), torch.profiler.profile]
        rounds = []
        for _ in range(5):
            rounds.append(times := [])
            for watcher in watchers:
                with watcher() as watching:
                    for _ in range(20 if isinstance(watching, graphprof.Profiler) and not ON_CPU else 1):
                        work()  # graphprof's first runs make its events, and look for models that it has missed.
                    times.append(sum(stopwatch(work) for _ in range(runs)))
        ours, theirs = (statistics.median(times[at] / times[0] - 1 for times in rounds) for at in (1, 2))
        yield (
            f"{name}: slowdown, against torch.profiler's",
            f"{ours:+.1%}",
            f"{theirs:+.1%}",
            "half",
            ours <= theirs / 2,
        )


# torch.profiler comes last, since a device stays slower once it has been traced.
CHECKS = (latency, macs, allocator, threads, fork, graphs, stages, slowdown)


@torch.no_grad()
def check_all():
    start, rows = time.perf_counter(), []
    settings = graphprof.summary(mlp(8), torch.ones(8)).configuration
    print(f"On {settings.get('gpu') or settings['cpu']} ({DEVICE.type}), with torch {torch.__version__}.\n", flush=True)
    for check in CHECKS:
        try:
            rows += check()
        except Exception as error:
            traceback.print_exc()
            rows.append((check.__name__, type(error).__name__, "", "", False))
    show([(*row[:-1], "yes" if row[-1] else "NO") for row in rows], ["check", "graphprof", "reference", "limit", "ok"])
    print(f"{sum(row[-1] for row in rows)} of {len(rows)} checks passed in {time.perf_counter() - start:.0f} s.")
