"""`layers=` limits the rows and the wrappers, and changes no total."""

import pytest
import torch
from helpers import column
from torch import nn

import graphprof


class Tokenizer:
    def __call__(self, x):
        return x


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.BatchNorm1d(4)) for _ in range(2))
        self.blocks[0].tokenizer, self.again, self.spare = Tokenizer(), self.embed, nn.Linear(4, 1)
        self.kept = [self.embed.forward]

    def forward(self, x):
        x = self.kept[0](self.again(self.blocks[0].tokenizer(x)))
        return self.blocks[1](self.blocks[0](x))


class Pipeline:
    def __init__(self):
        self.encoder, self.head = Encoder(), nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(4, 2))))
        self.block = self.encoder.blocks[1]

    def predict(self, x):
        return self.head(self.block(self.encoder(x)))


STAGES = {"Pipeline", "encoder", "head", "block", "encoder.blocks.0.tokenizer"}
FIRST = {"encoder.embed", "encoder.blocks.0", "encoder.spare", "head.0", "block.0", "block.1"}
SECOND = {"encoder.blocks.0.0", "encoder.blocks.0.1", "block.0.0"}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(("layers", "rows"), [(0, STAGES), (1, STAGES | FIRST), (2, STAGES | FIRST | SECOND)])
def test_layers_choose_the_rows_and_leave_the_figures_exact(layers, rows):
    model, x = Pipeline(), torch.ones(2, 4)
    whole, report = graphprof.summary(model, x), graphprof.summary(model, x, layers=layers)
    assert set(report.nodes) == rows
    for metric in ("params", "buffer_bytes", "macs", "flops", "peak_bytes"):
        assert column(report, metric) == {name: column(whole, metric)[name] for name in rows}
    for field in ("unused", "per_path_params"):
        assert report.totals[field] == whole.totals[field]


def test_only_stages_are_patched():
    model = Encoder()
    with graphprof.Profiler(model, layers=0) as profiler:
        assert not any("__getstate__" in vars(layer) for layer in list(model.modules())[1:])
        model(torch.ones(2, 4))
    assert column(profiler.report(), "calls") == {"Encoder": 1, "blocks.0.tokenizer": 1}


@pytest.mark.parametrize("layers", [-1, 1.5, True, "all"])
def test_layers_is_a_count(layers):
    with pytest.raises(ValueError, match="layers must be a whole number"):
        graphprof.Profiler(Encoder(), layers=layers)
