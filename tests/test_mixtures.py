"""The parameters that one token of a mixture of experts uses, against closed forms."""

import pytest
import torch
from torch import nn

import graphprof

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
EXPERT = 6 * 7 + 7 + 7 * 6 + 6


def idle_and_gaps(model, x=X, **options):
    totals = graphprof.summary(model, x, **options).totals
    idle = None if totals.active_params is None else totals.params - totals.active_params
    return idle, [gap.node for gap in totals.gaps]


def expert(hidden=7):
    return nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, 6))


class Block(nn.Module):
    def __init__(self, choose, name="experts", sizes=(7,) * 4, **stated):
        super().__init__()
        self.gate, self.shared_experts = nn.Linear(6, len(sizes)), nn.ModuleList([expert()])
        self.add_module(name, nn.ModuleList(map(expert, sizes)))
        vars(self).update(stated, choose=choose, name=name)

    def forward(self, x):
        chosen, out = self.choose(self.gate(x)).reshape(len(x), -1), self.shared_experts[0](x)
        for number, layer in enumerate(getattr(self, self.name)):
            if (rows := (chosen == number).any(1)).any():
                out[rows] += layer(x[rows])
        return out


def top_two(scores):
    return scores.topk(2).indices


def by_sorting(scores):
    return scores.argsort(-1)[:, :3]


@pytest.mark.parametrize("layers", [None, 0])
@pytest.mark.parametrize(
    ("choose", "options", "k"),
    [
        (top_two, {}, 2),
        (top_two, {"name": "ffns"}, 2),
        (lambda scores: scores.argmax(-1), {}, 1),
        (lambda scores: scores.max(dim=1).indices, {}, 1),
        (by_sorting, {"top_k": 3}, 3),
        (by_sorting, {"num_experts_per_tok": 3}, 3),
        (lambda scores: scores.topk(4).indices, {}, 4),
    ],
)
def test_a_list_of_experts(choose, options, k, layers):
    assert idle_and_gaps(nn.Sequential(Block(choose, **options)), layers=layers) == ((4 - k) * EXPERT, [])


def test_idle_shares_add_up_exactly_and_leave_out_what_experts_share():
    block = Block(top_two, sizes=(7,) * 3)
    assert idle_and_gaps(block) == (EXPERT, [])
    for layer in block.experts:
        layer[0] = block.experts[0][0]
    assert idle_and_gaps(block) == (7 * 6 + 6, [])


@pytest.mark.parametrize(
    "block",
    [
        Block(by_sorting),
        Block(top_two, sizes=(7, 7, 7, 9)),
        Block(top_two, num_experts=8),  # The other four are on another rank.
        Block(lambda scores: torch.stack([scores.argmax(-1), (-scores).argmax(-1)], 1)),
        Block(lambda scores: scores.topk(2, dim=0).indices.new_zeros(5)),  # The experts choose their tokens.
    ],
)
def test_what_cannot_be_known_is_a_gap(block):
    assert idle_and_gaps(nn.Sequential(block)) == (None, ["0"])


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 4, bias=False)
        self.up, self.up_bias = nn.Parameter(torch.ones(4, 6, 6)), nn.Parameter(torch.ones(4, 6))

    def forward(self, x):
        chosen = self.router(x).topk(3).indices
        return (torch.einsum("tkij,tj->tki", self.up[chosen], x) + self.up_bias[chosen]).sum(1)


def test_stacked_weights_in_a_model_named_after_them():
    class TinyMoE(nn.Sequential):
        pass

    assert idle_and_gaps(TinyMoE(Stacked(), Stacked())) == (2 * 42, [])


class Unnamed(nn.Module):
    def __init__(self, choose=top_two, stacked=False):
        super().__init__()
        self.picker, self.choose, self.after = nn.Linear(6, 4), choose, nn.Linear(6, 6)
        self.nets = nn.Parameter(torch.ones(4, 6, 6)) if stacked else nn.ModuleList(expert() for _ in range(4))

    def forward(self, x):
        chosen = self.choose(self.picker(x)).reshape(len(x), -1).tolist()
        nets = self.nets if isinstance(self.nets, nn.ModuleList) else [weight.matmul for weight in self.nets]
        return self.after(torch.stack([sum(nets[at](row) for at in ats) for row, ats in zip(x, chosen, strict=True)]))


@pytest.mark.parametrize("layers", [None, 0])
@pytest.mark.parametrize(("stacked", "size"), [(False, EXPERT), (True, 36)])
def test_a_mixture_without_a_telling_name_is_known_by_its_choice(stacked, size, layers):
    model = nn.Sequential(Unnamed(stacked=stacked), Unnamed(stacked=stacked))
    assert idle_and_gaps(model, layers=layers) == (2 * 2 * size, [])
    assert idle_and_gaps(Unnamed(lambda scores: scores.argmax(-1), stacked), layers=layers) == (3 * size, [])


@pytest.mark.parametrize("layers", [None, 0])
def test_a_model_with_as_many_layers_as_classes_is_no_mixture(layers):
    class Generating(Unnamed):
        def forward(self, x):
            for _ in range(3):
                for net in self.nets:
                    x = net(x)
                x = x + self.choose(self.picker(x))[:, :1]

    assert idle_and_gaps(Generating(), layers=layers) == (0, [])


@pytest.mark.parametrize("choose", [lambda x: x.max(0)[0], lambda x: x + (x @ x.T).topk(2)[0].sum()])
def test_a_model_with_as_many_layers_and_classes_as_points_to_choose_from_is_no_mixture(choose):
    class Pooling(Unnamed):
        def forward(self, x):
            x = choose(x[:1].expand(4, -1))
            for net in self.nets:
                x = net(x)
            return self.picker(x)

    assert idle_and_gaps(Pooling()) == (0, [])


def test_a_gate_alone_makes_no_mixture():
    class Highway(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.action_expert = nn.Linear(6, 2), nn.Linear(6, 6)
            self.layers = nn.ModuleList([expert(), expert()])

        def forward(self, x):
            return self.action_expert(self.layers[1](self.layers[0](x))) * self.gate(x).sigmoid()[:, :1]

    assert idle_and_gaps(Highway()) == (0, [])


SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 9}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "pad_token_id": 0}
T5 = {"d_model": 16, "d_ff": 24, "num_layers": 2, "num_sparse_encoder_layers": 1, "num_experts": 4, "vocab_size": 9}
DBRX = {"d_model": 16, "n_heads": 2, "n_layers": 1, "vocab_size": 9}
DBRX["attn_config"] = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}
DBRX["ffn_config"] = {"hidden_size": 16, "ffn_hidden_size": 24, "moe_num_experts": 5, "moe_top_k": 2}


@pytest.mark.parametrize(
    ("name", "config", "idle"),
    [
        ("MixtralModel", {**SMALL, "num_local_experts": 5}, 2 * 3 * (3 * 16 * 24)),
        ("Qwen2MoeModel", {**SMALL, "num_experts": 5, "moe_intermediate_size": 8}, 2 * 3 * (3 * 16 * 8)),
        ("GptOssModel", {**SMALL, "num_local_experts": 5}, 2 * 3 * (3 * 16 * 24 + 2 * 24 + 16)),
        (
            "JetMoeModel",
            {**SMALL, "num_local_experts": 5, "kv_channels": 4, "num_attention_heads": 4},
            2 * 3 * (3 * 16 * 24 + 2 * 16 * 8),
        ),
        ("DogeModel", {**SMALL, "is_moe": True, "num_experts": 9}, 2 * 7 * (2 * 16)),
        ("DbrxModel", DBRX, 3 * (3 * 16 * 24)),
        ("SwitchTransformersEncoderModel", T5, 3 * (2 * 16 * 24)),
    ],
)
def test_transformers(name, config, idle):
    model_class = getattr(pytest.importorskip("transformers"), name)
    assert idle_and_gaps(model_class(model_class.config_class(**config)), torch.tensor([[1, 2, 3]])) == (idle, [])
