"""Autograd, training mode, padding and loops, as the meter sees them in real models."""

import pytest
import torch
from torch import nn

import graphprof


def net(*more):
    return nn.Sequential(nn.Linear(8, 8), *more, nn.Linear(8, 8))


class App:
    def __init__(self, work, model=None):
        self.model, self._work = model or net(), work

    def predict(self, x):
        return self._work(self.model, x)


def kinds(report):
    return [(finding.node, finding.kind) for finding in report.findings]


def metered(model, run):
    with graphprof.Profiler(model) as profiler, profiler.metering():
        run()
    return profiler.report()


def denoise(model, x):
    latent = x[:1]
    for _ in x:
        latent = latent - 0.1 * model(latent)


def decode_through_python(model, x):
    token = 0
    for _ in range(5):
        token = model(torch.tensor([[float(token)] * 8])).argmax().item()


def fill_in_place(model, x):
    for at in range(1, len(x)):
        x[at] = model(x[at - 1 : at])[0]


class Stateful(nn.Linear):
    state = 0

    def forward(self, x):
        self.state = super().forward(x + self.state)
        return self.state


@pytest.mark.parametrize(
    "work",
    [
        lambda model, x: [model(row) for row in x],
        lambda model, x: [model(row[None] * 2).sum().item() for row in x[:5]],
        lambda model, x: [model(torch.tensor([row])) for row in x.tolist()],
    ],
    ids=["rows", "prepared rows", "lists"],
)
def test_a_loop_of_single_items(work):
    assert kinds(graphprof.summary(App(work), torch.ones(12, 8))) == [("model", "loop")]


@pytest.mark.parametrize(
    "app",
    [
        App(denoise),
        App(decode_through_python),
        App(fill_in_place),
        App(lambda model, x: [model(row[None]) for row in x], Stateful(8, 8)),
        App(lambda model, x: [model(batch) for batch in x.split(2)]),
        App(lambda model, x: model(x)),
    ],
    ids=["diffusion", "decoding", "in place", "state", "batches", "one call"],
)
def test_other_loops(app):
    assert kinds(graphprof.summary(app, torch.ones(12, 8))) == []


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_is_no_loop_of_items(use_cache):
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1))
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "use_cache": use_cache, "pad_token_id": 0, "eos_token_id": 1}
    assert kinds(graphprof.summary(model, torch.full((1, 6), 2), options, method="generate")) == []


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(8)])
def test_only_the_mode_that_ran_is_told(layer):
    model, x = net(layer), torch.randn(4, 8)
    assert kinds(graphprof.summary(model, x)) == kinds(graphprof.summary(model, x, mode="train")) == []
    assert {kind for _, kind in kinds(graphprof.summary(model, x, mode="as-is"))} == {"autograd", "training"}
    with torch.inference_mode():
        assert kinds(metered(model, lambda: model(x))) == [("Sequential", "training")]
    model.eval()
    assert kinds(metered(model, lambda: model(x))) == [("Sequential", "autograd")]
    model.requires_grad_(False)
    assert kinds(metered(model, lambda: model(x))) == []


def test_training_mode_that_changes_nothing_is_no_finding():
    model = net(nn.Dropout(0), nn.LayerNorm(8), nn.InstanceNorm1d(4))
    with torch.no_grad():
        assert kinds(metered(model, lambda: model(torch.randn(2, 4, 8)))) == []


def test_a_backward_pass_needs_autograd():
    model, x = net(nn.Dropout()), torch.randn(4, 8)
    assert kinds(metered(model, lambda: model(x).sum().backward())) == []
    forces = App(lambda model, x: torch.autograd.grad(model(x.requires_grad_()).sum(), x))
    assert kinds(graphprof.summary(forces, x)) == []


@pytest.mark.parametrize("steps", [True, False], ids=["optimizer", "accumulation"])
@pytest.mark.parametrize("trains", [True, False])
def test_a_backward_pass_outside_the_block_is_training_too(trains, steps):
    model, x = net(nn.Dropout()), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(out):
        out.sum().backward()
        if steps:
            optimizer.step()
            optimizer.zero_grad()

    train(model(x))
    with graphprof.Profiler(model) as profiler:
        with profiler.metering():
            out = model(x)
        if trains:
            train(out)
    assert len(kinds(profiler.report())) == (0 if trains else 2)


class Masked(nn.Linear):
    def forward(self, x, attention_mask=None):
        return super().forward(x)


def test_padding_is_counted_and_no_value_is_kept():
    def report(mask, device="cpu"):
        x = torch.ones(4, 10, 8, device=device)
        return graphprof.summary(Masked(8, 8, device=device), x, {"attention_mask": mask.to(device)})

    mask = (torch.arange(10) < torch.tensor([10, 2, 2, 2])[:, None]).long()
    (finding,) = report(mask).findings
    assert finding.kind == "padding" and "60% padding" in finding.text
    assert report(mask).totals.flops == report(mask, "meta").totals.flops
    causal = torch.ones(10, 10).triu(1).bool()
    assert kinds(report(1 - mask)) == kinds(report(causal)) == kinds(report(mask, "meta")) == []


def test_padding_that_torch_skips_is_no_finding():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    mask = {"src_key_padding_mask": torch.arange(10) >= torch.tensor([10, 2, 2, 2])[:, None]}
    for nested, expected in {True: [], False: [("TransformerEncoder", "padding")]}.items():
        model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested)
        assert kinds(graphprof.summary(model, torch.ones(4, 10, 8), mask)) == expected
