import copy

import pytest
import torch
from helpers import FakeClock, Model, record
from torch import nn

import graphprof

JITTER = (0.9, 0.95, 1, 1.05, 1.1)


def timed(**seconds):
    clock = FakeClock()
    model = Model(clock, **{name: Model(clock) for name in seconds})
    with graphprof.Profiler(model, clock=clock) as profiler:
        for factor in JITTER:
            for name, child in model.model_dependencies.items():
                child.seconds = seconds[name] * factor
            model.predict()
    return profiler.report()


def compare(before, after, **options):
    return graphprof.compare({"before": before, "after": after}, by="node", **options)


def statuses(before, after, **options):
    table = compare(before, after, **options).to_dict()
    return dict(zip(table["name"], table["status"], strict=True))


def test_the_verdict_comes_first_and_then_only_what_changed():
    before, after = timed(same=1, jitter=1, slow=1, quick=4, old=1), timed(same=1, jitter=1.05, slow=9, quick=2, new=2)
    changed = {"Model": "worse", "slow": "worse", "quick": "better", "new": "added", "old": "removed"}
    assert statuses(before, after) == changed
    assert statuses(before, after, max_rows=None) == {**changed, "same": "same", "jitter": "noise"}
    assert list(statuses(before, after, max_rows=2)) == ["Model", "slow"]
    assert "3 smaller changes did not fit" in str(compare(before, after, max_rows=2))
    verdict, table, notes = compare(before, after).render("github").split("\n\n")
    assert verdict.startswith("**Time per run: up 8") and verdict.endswith("s in after.**")
    assert len(table.splitlines()) == 2 + 5 and "Time per run" not in notes
    assert str(compare(timed(a=1), timed(a=1.05))).startswith("Time per run: no change beyond noise")
    assert str(compare(timed(a=1), timed(a=3))).startswith("Time per run: up 3.0x")


def test_single_runs_give_no_verdict(clock):
    before, after = (record(Model(clock, seconds), clock) for seconds in (1, 2))
    assert "single runs cannot tell" in str(compare(before, after))


def ranking(batch, stall=0):
    clock = FakeClock()
    stalls = [stall]

    class Ranker:
        def predict(self, size):
            clock.spend(4 + 2 * size + (stalls.pop() if stalls else 0))

    class Pipeline:
        def __init__(self):
            self.ranker = Ranker()

        def predict(self):
            for _ in range(8 // batch):
                self.ranker.predict(batch)

    return record(Pipeline(), clock, runs=5)


def test_batching_is_judged_by_the_cost_of_a_run():
    table = compare(ranking(1), ranking(8)).to_dict()
    row = {key: values[1] for key, values in table.items()}
    assert row.pop("change_pct") == pytest.approx(-58.3, abs=0.1)
    assert row == {"name": "ranker", "before": 48, "after": 20, "calls_before": 8, "calls_after": 1, "status": "better"}
    assert statuses(ranking(1), ranking(8), metric="p50_s")["ranker"] == "fewer calls"


def test_one_stall_is_no_regression():
    assert statuses(ranking(1), ranking(1, stall=100), max_rows=None)["ranker"] == "noise"


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)


class Pipeline:
    def __init__(self, net):
        self.first, self.net = nn.Linear(4, 4), net

    def predict(self, x):
        return self.net(self.first(x))


def blocks(*widths):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4), nn.ReLU()) for width in widths))


def counted(model, **options):
    return graphprof.summary(model, torch.ones(1, 4), **options)


@pytest.mark.parametrize("hold", [lambda net: net, Pipeline], ids=["root", "stage"])
def test_nodes_match_across_a_wrapper(hold):
    plain, wrapped = counted(hold(blocks(4, 8))), counted(hold(Wrapper(Wrapper(blocks(4, 8)))))
    for before, after in (plain, wrapped), (wrapped, plain):
        found = statuses(before, after, max_rows=None)
        assert (set(found.values()), len(found)) == ({"same"}, len(plain.nodes))


def test_layers_that_one_side_does_not_record_were_not_removed():
    before, after = counted(Pipeline(blocks(4, 4))), counted(Pipeline(blocks(8, 8)), layers=0)
    assert statuses(before, after) == {"Pipeline": "worse", "net": "worse"}
    assert "removed" not in statuses(before, after, max_rows=None).values()


def test_repeats_share_a_row_unless_one_stands_out():
    before = counted(blocks(4, 4, 4, 4))
    assert list(statuses(before, counted(blocks(8, 8, 8, 8)))) == ["Sequential", "0..3"]
    assert list(statuses(before, counted(blocks(4, 4, 40, 4)))) == ["Sequential", "2"]


def test_merging_lora_names_the_projections():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
    lora, x = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])), torch.ones(1, 4).long()
    before, after = graphprof.summary(lora, x), graphprof.summary(copy.deepcopy(lora).merge_and_unload(), x)
    table = compare(before, after).to_dict()
    assert table["name"] == ["LlamaForCausalLM", "model.layers.0..1.self_attn.q_proj"]
    assert table["before"][1] - table["after"][1] == 2 * 4 * 2 * 16 * 2
