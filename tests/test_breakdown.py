import pytest
import torch
from helpers import Model, Sleeper, documented_pipeline, record, run_in_fake_time
from torch import nn

import graphprof


def cells(report, view, column, **options):
    table = report.table(view, [column], **options).to_dict()
    return dict(zip(table["name"], table[column], strict=True))


def products(report, **options):
    return {kind: macs for kind, macs in cells(report, "kinds", "macs", **options).items() if macs}


@pytest.fixture(scope="module")
def vision():
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 8), nn.Linear(8, 2)
    return graphprof.profile(nn.Sequential(*layers), torch.ones(1, 3, 2, 2), warmup=0, repeats=2)


@pytest.mark.parametrize("view", ["types", "kinds"])
@pytest.mark.parametrize(
    "options", [{}, {"fold": False}, {"where": "Linear"}, {"where": lambda row: row.macs}, {"max_rows": 2}]
)
def test_the_rows_add_up(vision, view, options):
    for column in ("net_s", "net_pct", "params", "macs", "flops", "flops_pct", "params_pct"):
        assert sum(cells(vision, view, column, **options).values()) == pytest.approx(vision.totals[column])


def test_a_class_has_one_row(vision, clock):
    assert cells(vision, "types", "macs", where="Linear") == {"Linear": 144, "... 5 more": 48}
    assert cells(vision, "types", "count")["Linear"] == 2
    assert cells(vision, "kinds", "kind", where="MLP", fold=False) == {"4": "MLP", "5": "MLP", "... 5 more": None}
    assert products(vision) == {"convolution": 48, "MLP": 144}
    assert cells(vision, "kinds", "params")["norm"] == 8
    assert cells(record(documented_pipeline(clock), clock, runs=2), "types", "run_s") == {"Model": 3.5}
    with pytest.raises(ValueError, match="depth applies"):
        vision.table("kinds", depth=1)


def test_calls_in_no_run_are_in_no_row(clock):
    model = Model(clock, 1, part=Model(clock, 2))
    with graphprof.Profiler(model, clock=clock) as profiler:
        assert len(profiler.report().table("kinds")) == 0
        model.predict()
        model.model_dependencies["part"].predict()
    assert cells(profiler.report(), "types", "net_s") == {"Model": 3}


@pytest.mark.parametrize(("family", "matrices"), [("GPT2", 2), ("Llama", 3), ("Bert", 2), ("OPT", 2)])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_kinds_of_a_transformer_are_the_textbook_s(family, matrices, attention):
    transformers = pytest.importorskip("transformers")
    tokens, width, inner, words = 5, 8, 32, 50
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": words}
    config = getattr(transformers, f"{family}Config")(intermediate_size=inner, ffn_dim=inner, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    found = products(graphprof.summary(model, torch.ones(1, tokens, dtype=torch.long)))
    assert found["attention"] == 4 * tokens * width**2 + 2 * tokens**2 * width
    assert found["MLP"] == matrices * tokens * width * inner
    assert found["other"] == tokens * width * (words + width * (family == "Bert"))


def test_attention_is_known_by_its_kernel_whatever_its_name():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(4, 4)

        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(self.project(x), x, x)

    report = graphprof.summary(nn.Sequential(Mixer(), nn.Linear(4, 1)), torch.ones(1, 1, 3, 4))
    assert products(report) == {"attention": 48 + 72, "MLP": 12}


def test_what_ran_as_one_piece_is_not_given_to_one_kind():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.ones(1, 3, 8)
    for report in graphprof.summary(layer, x), graphprof.summary(nn.Sequential(nn.Linear(8, 8)), x, layers=0):
        assert cells(report, "kinds", "macs") == {"mixed": report.totals.macs}
        assert "Mixed is what ran as one piece" in str(report.table("kinds"))
    assert products(graphprof.summary(layer, x, mode="train")) == {"attention": 912, "MLP": 768}


def test_a_lower_bound_marks_its_row_and_the_total():
    @torch.library.custom_op("graphprof_breakdown::secret", mutates_args=())
    def secret(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    class Secret(nn.Linear):
        def forward(self, x):
            return secret(super().forward(x))

    table = graphprof.summary(nn.Sequential(Secret(4, 4), nn.Linear(4, 2)), torch.ones(1, 4)).table("types", ["macs"])
    rows = [line.split() for line in str(table).splitlines()]
    assert all(row in rows for row in (["Secret", ">=16"], ["Linear", "8"], ["Total", ">=24"]))


@pytest.mark.parametrize("name", ["fc", "classifier"])
def test_a_classifier_is_a_head_unless_it_is_inside_a_block(name):
    block, model = nn.Sequential(), nn.Sequential()
    block.add_module(name, nn.Linear(4, 3))
    model.add_module("block", block)
    model.add_module(name, nn.Linear(3, 2))
    assert products(graphprof.summary(model, torch.ones(1, 4))) == {"MLP": 12, "other": 6}


def test_a_total_above_100_is_explained(clock, vision):
    model = Sleeper(1, {"slow": Sleeper(3), "quick": Sleeper(1)})
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, model.predict())
    assert "Calls overlap" in profiler.report().table("types").render("latex").rpartition("raggedright")[2]
    assert "Calls overlap" not in str(vision.table("types"))


def test_the_blocks_of_a_backbone_share_a_row_only_if_they_are_of_one_size():
    def rows(widths):
        model = nn.Sequential()
        model.add_module("blocks", nn.Sequential(*map(nn.Linear, widths, widths[1:])))
        model.add_module("pool", nn.Flatten())
        return graphprof.summary(model, torch.ones(1, widths[0])).summary(True)

    assert "(x3)" in rows([8, 8, 8, 8]) and "(x3)" not in rows([8, 9, 10, 11])


def test_the_weights_of_a_shared_model_are_not_listed_as_ties():
    class Stage:
        def __init__(self, *parts):
            self.parts = parts

        def predict(self, x):
            return [part(x) if callable(part) else part.predict(x) for part in self.parts]

    layer = nn.Linear(2, 2)
    report = graphprof.summary(Stage(Stage(layer), Stage(layer)), torch.ones(1, 2))
    assert "Tied: 2 tensors in models that several stages share; counted per path, parameters are 12" in str(report)
