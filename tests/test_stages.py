import pytest
import torch
from helpers import Model, Sleeper, documented_pipeline, record, run_in_fake_time
from torch import nn

import graphprof


class Work(nn.Module):
    def __init__(self, clock, seconds, **parts):
        super().__init__()
        self.spend = lambda: clock.spend(seconds)
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x=None):
        self.spend()
        for part in self.children():
            part(x)


def transformer(clock):
    blocks = [Work(clock, 0, attn=Work(clock, 0.003), mlp=Work(clock, 0.007)) for _ in range(6)]
    return Work(
        clock, 0, body=Work(clock, 0, embed=Work(clock, 0.005), h=nn.Sequential(*blocks)), out=Work(clock, 0.015)
    )


class Pipeline:
    def __init__(self, clock):
        self.small, self.large = Work(clock, 0, inner=Work(clock, 0.02)), transformer(clock)

    def predict(self):
        self.small()
        self.large()


def rows(report, **options):
    lines = report.summary(True, tablefmt="github", **options).splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]


def names(report, **options):
    return [row[0].replace("&nbsp;", " ") for row in rows(report, **options)[1:]]


@pytest.fixture
def pipeline(clock):
    return record(Pipeline(clock), clock, runs=2)


def test_a_pipeline_is_its_stages_under_modelkit_s_headers(pipeline):
    header, _, large, _ = rows(pipeline)
    assert rows(pipeline, units="raw")[0] == list(pipeline.summary())
    assert header == [name.removesuffix(" (s)") for name in pipeline.summary()]
    assert large == ["large", "80.0 ms", "80.0", "2", "80.0 ms", "160 ms", "80.0"]
    assert rows(pipeline, units="raw")[2][1] == "0.080"
    assert len(pipeline.summary()["Name"]) == len(pipeline.nodes)
    sentence = "The costliest stage is large, with 80% of the time; of that, 75% is in body.h.0..5 (x6) and 19% in out."
    assert pipeline.summary(True, tablefmt="github").startswith(f"**{sentence}**\n\n|")


def test_stages_in_stages_keep_modelkit_s_order(clock):
    report = record(documented_pipeline(clock), clock)
    assert names(report) == report.summary()["Name"]
    assert "The costliest stage is model_a, with 57% of the time." in report.summary(True)


def test_the_sentence_does_not_blame_a_stage_for_those_left_out(clock):
    model = Model(clock, 2)
    for index in range(60):
        model = Model(clock, 1, **{f"n{index}x": model})
    assert "The costliest stage is n0x, with 3% of the time." in record(model, clock).summary(True)


def test_many_like_stages_share_a_row(clock):
    forest = Model(clock, **{f"tree{index}": Model(clock, 1) for index in range(20)})
    assert names(record(Model(clock, forest=forest), clock)) == ["Model", "forest", "tree0..19 (x20)"]


def test_a_wide_table_keeps_each_number_with_its_unit():
    report = graphprof.summary(nn.Linear(100, 100), torch.ones(1, 100))
    assert "10.1\u00a0k" in report.summary(True, tablefmt="github") and report.summary(True).isascii()


def test_opened_further_each_stage_keeps_its_layers_below_it(pipeline):
    assert names(pipeline, depth=2) == [*("**Pipeline**", "**large**", "  body", "  out", "**small**", "  inner")]
    assert len(names(pipeline, max_rows=None)) == len(pipeline.nodes)


def test_one_model_is_its_main_blocks(clock):
    model = transformer(clock)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model()
    report = profiler.report()
    assert names(report) == ["Work", "  body.h.0..5 (x6)", "  out", "  body.embed"]
    assert sum(float(row[2]) for row in rows(report)[1:]) == pytest.approx(100, abs=0.2)
    assert "block is body.h.0..5 (x6), with 75% of the time; of that, 70% is in mlp and 30% in attn" in report.summary(
        True
    )
    assert len(names(report, fold=False)) == 9


def test_the_sentence_goes_by_what_was_measured_and_waited_for(clock):
    assert "the own code of Model, with 75%" in record(Model(clock, 3, part=Model(clock, 1)), clock).summary(True)
    model = Sleeper(0, {"long": Sleeper(4), "short": Sleeper(3)})
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, model.predict())
    assert "long, with 100% of the time that a run waits for." in profiler.summary(True)
    layers = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 6, bias=False))
    assert "block is 1, with 75% of the FLOPs." in graphprof.summary(layers, torch.ones(1, 2)).summary(True)


def test_in_plain_text_a_line_runs_beside_each_stage_s_layers(pipeline):
    labels = [line.split(" (")[0].rstrip() for line in str(pipeline.table(depth=2)).splitlines()[3:8]]
    assert labels == ["  small", "  | inner", "  large", "  | body", "  | out"]
    assert "|" not in str(pipeline.table(depth=1)) and "rows" not in str(pipeline.table(depth=1))


def test_a_folded_row_says_which_figures_are_of_one_call(pipeline):
    assert "x6 adds up 6 repeats, but its Median and p95 are of one call." in str(pipeline.table(fold=True))


def test_what_a_filter_keeps_of_each_block_folds(pipeline):
    table = pipeline.table(columns=["calls"], where=lambda row: row.name.endswith(("mlp", "attn")), fold=True)
    assert table.to_dict() == {
        "name": ["Pipeline", "large.body.h.0..5.attn", "large.body.h.0..5.mlp"],
        "calls": [2, 12, 12],
    }
