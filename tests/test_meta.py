"""Models whose weights are on the meta device."""

import copy

import pytest
import torch
from torch import nn

import graphprof

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("padding", [None, 0, 7])
@pytest.mark.parametrize(("family", "options"), [("Llama", {"num_key_value_heads": 1}), ("Bert", {})])
def test_compute_and_peak_are_those_of_the_real_model(family, options, padding):
    transformers = pytest.importorskip("transformers")
    build, config = (
        getattr(transformers, f"{family}Model"),
        getattr(transformers, f"{family}Config")(**SIZES, **options),
    )
    ids = torch.ones(2, 256, dtype=torch.long)
    mask = {} if padding is None else {"attention_mask": (torch.arange(256) >= padding).long().expand(2, -1)}
    real = graphprof.summary(build(config), ids, mask).totals
    with torch.device("meta"):
        model = build(config)
    meta = graphprof.summary(model, ids, mask).totals
    assert (meta.macs, meta.gaps) == (real.macs, ())
    assert meta.peak_bytes == pytest.approx(real.peak_bytes, rel=0.05)


def test_a_parameter_that_was_left_on_the_cpu():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.layer = nn.Parameter(torch.ones(1, 4)), nn.Linear(4, 2, device="meta")

        def forward(self, x):
            return self.layer(torch.cat([self.token, x]) * self.token)

    model = Net()
    assert graphprof.summary(model, torch.ones(2, 4)).totals.macs == 24
    assert graphprof.summary(model, input_shape=(2, 4)).totals.macs == 24
    assert model.token.tolist() == [[1] * 4]


def test_what_follows_from_the_inputs_is_known_and_what_follows_from_weights_is_not():
    class Selecting(nn.Linear):
        def forward(self, x, mask):
            mask[0] = False
            kept = mask & (torch.arange(4, device=x.device) != torch.tensor(3, device=x.device))
            assert kept.tolist() == [False, True, True, False]
            out = super().forward(x[kept])
            if self.asks:
                x[1, :2] = out[0]
                x.sum().item()

    model, arguments = Selecting(4, 2, device="meta"), (torch.ones(4, 4), torch.ones(4, dtype=torch.bool))
    model.asks = False
    assert graphprof.summary(model, arguments).totals.macs == 16
    model.asks = True
    with pytest.raises(RuntimeError, match="meta"):
        graphprof.summary(model, arguments)


@pytest.mark.parametrize("model", [nn.TransformerEncoderLayer(8, 2, batch_first=True), nn.LSTM(8, 8)])
def test_a_peak_without_the_real_kernels_is_marked(model):
    (gap,) = graphprof.summary(copy.deepcopy(model).to("meta"), torch.ones(1, 4, 8)).totals.gaps
    assert (gap.kind, gap.estimates) == ("meta_kernels", ("memory",))
