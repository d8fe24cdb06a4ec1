import pytest
import torch
from helpers import FakeClock, Model, record
from msgspec.structs import replace

import graphprof


def timed(**seconds):
    """Five runs, each node between 10% quicker and 10% slower than given."""
    clock = FakeClock()
    model = Model(clock, **{name: Model(clock) for name in seconds})
    with graphprof.Profiler(model, clock=clock) as profiler:
        for factor in (0.9, 0.95, 1, 1.05, 1.1):
            for name, child in model.model_dependencies.items():
                child.seconds = seconds[name] * factor
            model.predict()
    return profiler.report()


def test_variants_have_ratios_own_columns_and_the_best_in_bold(compile_latex):
    extra = {"Accuracy": {"big": 0.9, "small": 0.8}, "Loss": {"big": 2.5, "small": 1.5}}
    table = graphprof.compare(
        {"small": timed(a=1), "big": timed(a=4)}, baseline="big", extra=extra, lower_is_better=["Loss"]
    )
    assert table.to_dict()["speedup"] == pytest.approx([4, 1], rel=0.02)
    small, big = ([cell.strip() for cell in line.split("|")[2:-1]] for line in table.render("github").splitlines()[2:4])
    assert [cell.startswith("**") for cell in small] == [True, False, True, True, False, True]
    assert [cell for cell in big if cell.startswith("**")] == ["**0.9**"]
    for siunitx in (False, True):
        text, log = compile_latex(table.render("latex_booktabs", siunitx=siunitx))
        assert "against big" in " ".join(text.split()) and "Overfull" not in log


def test_times_that_add_up_are_compared_for_one_run(clock):
    reports = {"slow": record(Model(clock, 2), clock, runs=1), "quick": record(Model(clock, 1), clock, runs=5)}
    table = graphprof.compare(reports, columns=["total_s", "net_s_ratio"])
    assert (table.to_dict()["total_s"], table.to_dict()["net_s_ratio"]) == ([2, 1], [1, 0.5])
    assert "Total per run" in str(table)


def test_a_column_of_one_s_own_is_ranked_whatever_its_name():
    extra = {"compression_ratio": {"a": 1.5, "b": 4.5}}
    table = graphprof.compare({"a": timed(x=1), "b": timed(x=1)}, columns=list(extra), extra=extra)
    assert "*4.5" in str(table) and "*1.5" not in str(table)


def test_a_sweep_without_timing_compares_compute():
    reports = {size: graphprof.summary(torch.nn.Linear(4, 2), input_shape=(size, 4)) for size in (1, 8)}
    table = graphprof.compare(reports).to_dict()
    assert (table["name"], table["macs"], table["macs_ratio"]) == (["1", "8"], [8, 64], [1, 8])
    assert graphprof.compare(reports, by="node").to_dict()["change_pct"] == [700]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "c"}, "a, b"),
        ({"by": "layer"}, "variant, node"),
        ({"extra": {"Accuracy": {"c": 1}}}, "unknown variant"),
        ({"lower_is_better": ["Loss"]}, "lower_is_better"),
        ({"metric": "macs"}, "by='node'"),
        ({"by": "node", "metric": "type"}, "unknown metric"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        graphprof.compare({"a": timed(x=1), "b": timed(x=2)}, **options)


def counted(width, batch=1):
    return graphprof.summary(torch.nn.Linear(4, width, bias=False), torch.ones(batch, 4))


def bold(table):
    """The names of the rows that are best, by header."""
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table.render("github").splitlines()
    )
    rows = [row for row in rows if row]
    found = {title: [row[0] for row in rows if row[at].startswith("**")] for at, title in enumerate(header)}
    return {title: names for title, names in found.items() if names}


def test_groups_may_repeat_a_name_and_be_ranked_apart():
    groups = {"Small": {"Theirs": counted(2), "Ours": counted(1)}, "Large": {"Prior": counted(8), "Ours": counted(9)}}
    options = {"columns": ["macs", "macs_ratio"], "extra": {"Top-1": {("Large", "Ours"): 80.0, "Prior": 81.0}}}
    table = graphprof.compare(groups, baseline=("Small", "Ours"), **options)
    assert table.to_dict() == {
        "name": ["Theirs", "Ours", "Prior", "Ours"],
        "group": ["Small", "Small", "Large", "Large"],
        "macs": [8, 4, 32, 36],
        "macs_ratio": [2, 1, 8, 9],
        "Top-1": [None, None, 81, 80],
    }
    assert "against Ours (Small)" in str(table) and bold(table)["MACs"] == ["Ours"]
    assert bold(graphprof.compare(groups, best="group", **options))["MACs"] == ["Ours", "Prior"]
    assert bold(graphprof.compare(groups, best=None, **options)) == {}
    with pytest.raises(ValueError, match="name its group too"):
        graphprof.compare(groups, baseline="Ours")


def test_a_quoted_time_is_from_another_machine_so_it_has_no_ratio_and_no_rank():
    quoted = {"params": 86e6, "p50_s": 0.001, "flops": 35e9, "Top-1": (81.8, 0.1)}
    table = graphprof.compare({"paper": quoted, "a": timed(x=1), "b": timed(x=2)}, extra={"Top-1": {"a": 80}})
    values = table.to_dict()
    assert values["speedup"] == [None, 1, pytest.approx(0.5, rel=0.02)]
    assert (values["params"][0], values["flops"][0], values["Top-1_sd"][0]) == (86e6, 35e9, 0.1)
    assert values["quoted"] == [True, False, False] and "Quoted, not measured: paper" in str(table)
    assert (bold(table)["Latency"], bold(table)["Top-1"]) == (["a"], ["paper"])


def test_independent_runs_give_a_mean_and_the_sd_across_them():
    runs = [timed(x=seconds) for seconds in (1, 2, 3)]
    seeds = {"a": torch.tensor([70.0, 71.0, 72.0]), "b": (75.5, 0.25)}
    values = graphprof.compare({"a": runs, "b": timed(x=4)}, extra={"Top-1": seeds}).to_dict()
    assert (values["p50_s"], values["speedup"]) == (pytest.approx([2, 4], rel=0.02), pytest.approx([1, 0.5], rel=0.02))
    assert values["p50_s_sd"] == [pytest.approx(1, rel=0.03), None] and "iqr_s" not in values
    assert (values["Top-1"], values["Top-1_sd"]) == ([71, 75.5], [1, 0.25])
    assert list(graphprof.compare({"a": runs}, columns=["p95_s"]).to_dict()) == ["name", "p95_s", "p95_s_sd"]
    assert list(graphprof.compare({"a": runs}, columns=["p95_s", "-p95_s_sd"]).to_dict()) == ["name", "p95_s"]
    assert graphprof.compare({"a": [counted(2)] * 3}, columns=["macs"]).to_dict() == {"name": ["a"], "macs": [8]}


def test_what_one_run_missed_marks_the_mean():
    exact = counted(2)
    lost = graphprof.Report(replace(exact._recording, gaps=(graphprof.Gap("test", "", "Lost.", ("compute",)),)))
    table = graphprof.compare({"a": [exact, lost, lost]}, columns=["macs"])
    assert table.to_dict()["macs_bound"] == ["lower"] and str(table).count("a: Lost.") == 1


@pytest.mark.parametrize("choice", [{"columns": ["macs"]}, {"style": graphprof.Style(columns=["macs"])}])
def test_extra_columns_are_shown_beside_an_exact_list(choice):
    reports, extra = {"a": counted(1)}, {"Top-1": {"a": 70.1}, "+Aug": {"a": 1}}
    assert list(graphprof.compare(reports, extra=extra, **choice).to_dict()) == ["name", "macs", "Top-1", "+Aug"]
    assert list(graphprof.compare(reports, extra=extra, columns=["macs", "-Top-1", "-+Aug"]).to_dict())[1:] == ["macs"]


def test_own_columns_keep_their_decimals_and_only_results_are_ranked():
    given = {"Top-1": [76.0, 81.0], "Year": [2016, 2021], "Distilled": [True, False], "FID \u2193": [2.27, 19.5]}
    given["Loss"] = [1 / 3, float("nan")]
    extra = {header: dict(zip("ab", values, strict=True)) for header, values in given.items()}
    reports = {"a": counted(500), "b": counted(2000)}
    table = graphprof.compare(reports, columns=["macs"], extra=extra, unranked="Year", decimals={"Loss": 2, "macs": 1})
    assert str(table).splitlines()[2].split() == ["a", "*2.0", "k", "76.0", "2016", "True", "*2.27", "0.33"]
    assert bold(table) == {"MACs": ["a"], "Top-1": ["b"], "FID \u2193": ["a"]}


def test_batches_are_ranked_by_their_items_a_second(clock):
    class Layer(torch.nn.Module):
        def forward(self, x):
            clock.spend(1 + len(x) / 100)
            return x

    def measured(batch):
        layer = Layer()
        with graphprof.Profiler(layer, clock=clock) as profiler:
            layer(torch.ones(batch, 4))
            with profiler.metering():
                layer(torch.ones(batch, 4))
        return profiler.report()

    reports = {f"batch {size}": measured(size) for size in (1, 100)}
    assert graphprof.compare(reports).to_dict()["items_per_s_ratio"] == pytest.approx([1, 50.5])
    for table in (graphprof.compare(reports), graphprof.compare(reports, columns=["+throughput", "+speedup"])):
        assert list(bold(table).values()) == [["batch 100"]] * 2


@pytest.mark.parametrize(
    ("reports", "options", "message"),
    [
        ({"c": []}, {}, "runs of c is empty"),
        ({"c": "run.json"}, {}, "expected a Report"),
        ({"c": {"param": 1}}, {}, "unknown figure of c"),
        ({"c": {"params": "86M"}}, {}, "must be a number"),
        ({"c": {"d": {"e": {"params": 1}}}}, {}, "do not nest"),
        ({"c": {"Top-1": 1}}, {"extra": {"Top-1": {"c": 2}}}, "given twice"),
        ({}, {"extra": {"Top-1": {"a": (1, 2, 3)}}}, "a list of numbers"),
        ({}, {"extra": {"Top-1": {"a": object()}}}, "a number or a text"),
        ({}, {"extra": {"group": {"a": 1}}}, "header of its own"),
        ({}, {"unranked": ["Year"]}, "column in unranked"),
        ({}, {"best": "group"}, "needs groups"),
        ({}, {"decimals": 2}, "map column ids"),
        ({}, {"decimals": {"Top-1": 2}}, "column in decimals"),
        ({}, {"style": graphprof.Style(scales={"macs": "ms"})}, "scale for macs"),
        ({"c": {"params": 1}}, {"by": "node"}, "exactly two reports"),
    ],
)
def test_bad_variants(reports, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        graphprof.compare({"a": timed(x=1), **reports}, **options)


def test_a_gap_that_both_sides_have_is_said_once():
    gap = graphprof.Gap("unseen", "", "Some work is missing.", lower_bounds=("compute",))
    report = graphprof.Report(replace(timed(a=1)._recording, gaps=(gap,)))
    text = graphprof.compare({"main": report, "pr": report}, by="node").render("github")
    assert text.count(gap.text) == 1 and f"main, pr: {gap.text}" in text
