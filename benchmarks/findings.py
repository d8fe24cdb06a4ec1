"""Plant a bottleneck in a pipeline, and check that the first finding names its node and its cause."""

import copy
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from tabulate import tabulate
from torch import nn

import graphprof


class Step(nn.Module):
    """Does some work, and passes its input on."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, x):
        self.work()
        return x


class Pipeline:
    def __init__(self, **stages):
        self.model_dependencies = {"encoder": mlp(), **stages, "head": mlp()}

    def predict(self, x):
        for stage in self.model_dependencies.values():
            stage(x)


class Concurrent(Pipeline):
    def predict(self, x):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(torch.no_grad()(lambda stage: stage(x)), self.model_dependencies.values()))


class OneAtATime(Pipeline):
    def predict(self, x):
        encoded = self.model_dependencies["encoder"](x.repeat(16, 1))
        self.model_dependencies["head"](torch.cat([self.model_dependencies["scorer"](row[None]) for row in encoded]))


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(1024)

    def forward(self, x, attention_mask):
        return (self.body(x) * attention_mask[..., None]).sum(1)


class PadsToTheLimit(Pipeline):
    def predict(self, x):
        mask = torch.arange(256) < torch.arange(8, 40, 4)[:, None]
        self.model_dependencies["embedder"](x[:8, None].repeat(1, 256, 1), attention_mask=mask)


def mlp(width=64):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 64))


def products(size=1024):
    a = torch.randn(size, size)
    return Step(lambda: a @ a)


def convolutions():
    images, kernels = torch.randn(2, 128, 48, 48), torch.randn(128, 128, 3, 3)
    return Step(lambda: nn.functional.conv2d(images, kernels))


def elementwise(size=16_000_000):
    a = torch.randn(size)
    return Step(lambda: (a * 2 + a).relu_())


def large_weights():
    return nn.Sequential(nn.Flatten(0), nn.Linear(1024, 8192), nn.Linear(8192, 4096))


def tiny_ops(count=4000):
    def work():
        a = torch.zeros(4)
        for _ in range(count):
            a = a + a

    return Step(work)


def python_loop(count=400_000):
    return Step(lambda: sum(i * i % 7 for i in range(count)))


def deep_copies():
    documents = [{"id": i, "tags": [str(j) for j in range(8)]} for i in range(2000)]
    return Step(lambda: copy.deepcopy(documents))


def sleep(seconds=0.04):
    return Step(lambda: time.sleep(seconds))


@contextmanager
def slow_server():
    """Gives a stage that calls it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(0.04)
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            yield Step(lambda: opener.open(f"http://127.0.0.1:{server.server_port}").close())
        finally:
            server.shutdown()


def model(**layers):
    net = nn.Sequential()
    for name, layer in {"stem": mlp(), **layers, "head": mlp()}.items():
        net.add_module(name, layer)
    return net


def planted(client):
    """What was planted, the model, and the node and the cause that the first finding must name."""
    yield "large products", Pipeline(slow=products()), "slow", "compute"
    yield "convolutions", Pipeline(slow=convolutions()), "slow", "compute"
    yield "large elementwise ops", Pipeline(slow=elementwise()), "slow", "memory"
    yield "large weights, one item", Pipeline(slow=large_weights()), "slow", "memory"
    yield "4,000 tiny ops", Pipeline(slow=tiny_ops()), "slow", "overhead"
    yield "1,000 tiny layers", Pipeline(slow=nn.Sequential(*(nn.Tanh() for _ in range(1000)))), "slow", "overhead"
    yield "a Python loop", Pipeline(slow=python_loop()), "slow", "python"
    yield "deep copies", Pipeline(slow=deep_copies()), "slow", "python"
    yield "a sleep", Pipeline(slow=sleep()), "slow", "waiting"
    yield "a slow server", Pipeline(client=client), "client", "waiting"
    yield "a loop of single calls", OneAtATime(scorer=mlp(256)), "scorer", "overhead"
    yield "padding", PadsToTheLimit(embedder=Padded()), "embedder", "compute"
    yield "products, a short sleep", Pipeline(a=sleep(0.005), b=products()), "b", "compute"
    yield "a sleep, some of all", Pipeline(a=products(512), b=sleep(), c=python_loop(80_000)), "b", "waiting"
    yield "Python, some tiny ops", Pipeline(a=tiny_ops(1000), b=python_loop(), c=products(384)), "b", "python"
    yield "elementwise, some products", Pipeline(a=elementwise(), b=products(512)), "a", "memory"
    yield "a sleep beside products", Concurrent(a=products(), b=sleep(0.15)), "b", "waiting"
    yield "one layer of a model", model(a=products(384), b=python_loop()), "b", "python"
    yield "repeated blocks", model(blocks=nn.Sequential(*(products(512) for _ in range(6)))), "blocks", "compute"


def healthy():
    """Each has a bottleneck, as any model has, but none is called in a wasteful way."""
    import torchvision
    import transformers

    yield "resnet18", torchvision.models.resnet18(), torch.randn(2, 3, 112, 112), {}
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    yield "a transformer", nn.TransformerEncoder(layer, 2), torch.randn(4, 128, 256), {}
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=256, n_head=4))
    options = {"method": "generate", "kwargs": {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}}
    yield "GPT-2's generate", gpt2, torch.ones(1, 8, dtype=torch.long), options
    net, batch = nn.Sequential(mlp(2048), nn.Dropout()), torch.randn(512, 64)
    yield "a training step", lambda x: net(x).sum().backward(), batch, {"mode": "train"}


def _row(name, findings, is_right):
    node, cause, share_pct = findings[0][:3] if findings else [None] * 3
    return [name, node, cause, share_pct, "yes" if is_right else "NO"]


def first_findings():
    rows = []
    with slow_server() as client:
        for name, net, node, cause in planted(client):
            findings = graphprof.explain(net, torch.randn(16, 64), repeats=5).findings
            rows.append(_row(name, findings, findings and findings[0][:2] == (node, cause)))
    for name, net, x, options in healthy():
        findings = graphprof.explain(net, x, repeats=5, **options).findings
        is_calm = all(finding.kind == "bottleneck" and finding.cause != "waiting" for finding in findings)
        rows.append(_row(f"healthy: {name}", findings, is_calm))
    print(tabulate(rows, ["Planted", "Node", "Cause", "Share %", "Right"], floatfmt=".0f"))
    print(f"\n{sum(row[-1] == 'yes' for row in rows)} of {len(rows)} right")
