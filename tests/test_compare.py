import pytest
import torch
from helpers import FakeClock, Model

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


def test_a_column_of_one_s_own_is_ranked_whatever_its_name():
    extra = {"compression_ratio": {"a": 1.5, "b": 4.5}}
    table = graphprof.compare({"a": timed(x=1), "b": timed(x=1)}, columns=list(extra), extra=extra)
    assert "*4.5" in str(table) and "*1.5" not in str(table)


def test_a_sweep_without_timing_compares_compute():
    reports = {size: graphprof.summary(torch.nn.Linear(4, 2), input_shape=(size, 4)) for size in (1, 8)}
    table = graphprof.compare(reports).to_dict()
    assert (table["name"], table["macs"], table["macs_ratio"]) == (["1", "8"], [8, 64], [1, 8])
    assert graphprof.compare(reports, by="node").to_dict()["change_pct"] == [700]


def test_node_by_node():
    before, after = (
        timed(same=1, jitter=1, slow=1, quick=4, old=1),
        timed(same=1, jitter=1.05, slow=9, quick=2, new=1),
    )
    table = graphprof.compare({"before": before, "after": after}, by="node").to_dict()
    statuses = {"same": "same", "jitter": "noise", "slow": "worse", "quick": "better", "old": "removed", "new": "added"}
    assert dict(zip(table["name"], table["status"], strict=True)) == {"Model": "worse", **statuses}
    assert (table["name"][0], table["change_pct"][0]) == ("slow", pytest.approx(800, rel=0.02))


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
