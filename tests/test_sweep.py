import random
import weakref

import pytest
import torch
from helpers import FakeClock, Model, record

import graphprof


def taking(seconds):
    clock = FakeClock()
    return record(Model(clock, seconds), clock, runs=2)


def sweep(function, **options):
    return graphprof.sweep(function, progress=False, **options)


def test_each_combination_gets_a_row_in_the_order_given():
    table = sweep(lambda size, device: taking(size * len(device)), size=[3, 1], device=["cpu", "cuda"])
    columns = table.to_dict()
    assert columns["size"] == [3, 3, 1, 1] and columns["device"] == ["cpu", "cuda"] * 2
    assert columns["p50_s"] == [9, 12, 3, 4]
    assert isinstance(table, graphprof.Table) and str(table).split()[:2] == ["Size", "Device"]
    assert table.render("csv").startswith("name,size,device,")
    assert [len(rounds) for rounds in table.reports.values()] == [2] * 4


@pytest.mark.parametrize("rounds", [2, 4])
def test_a_steady_drift_favours_no_point(rounds):
    order, state = [], random.getstate()

    def measure(size):
        order.append(size)
        return taking(10 + len(order))

    columns = sweep(measure, size=range(7), rounds=rounds).to_dict()
    assert columns["p50_s"] == pytest.approx([10 + (7 * rounds + 1) / 2] * 7)
    assert all(columns["p50_s_sd"]) and order[:7] != sorted(order[:7]) and random.getstate() == state


def test_a_report_without_times_is_taken_once():
    widths = []

    def measure(width):
        widths.append(width)
        return graphprof.summary(torch.nn.Linear(width, 2), input_shape=(1, width))

    assert sweep(measure, width=[4, 8]).to_dict()["macs"] == [8, 16] and sorted(widths) == [4, 8]


def _wrapped():
    raise ValueError("the stage failed") from MemoryError()


def _on_a_gpu():
    raise torch.OutOfMemoryError("CUDA")


@pytest.mark.parametrize("fail", [lambda: torch.empty(1 << 62, dtype=torch.uint8), _wrapped, _on_a_gpu])
def test_a_point_that_runs_out_of_memory_says_so_and_frees_what_it_held(fail):
    held = []

    def measure(size):
        assert not any(tensor() is not None for tensor in held)
        if size == 2:
            tensor = torch.ones(1)
            held.append(weakref.ref(tensor))
            fail()
        return taking(size)

    table = sweep(measure, size=[2, 1, 3])
    assert table.to_dict()["status"] == ["out of memory", "", ""] and table.to_dict()["p50_s"] == [None, 1, 3]
    assert len(held) == 1
    assert all("out of memory" in table.render(form) for form in ("text", "github", "latex_booktabs", "csv"))


def test_a_lone_parameter_that_is_named_as_a_metric_keeps_the_default_columns():
    assert sweep(lambda device: taking(2), device=["cpu"]).to_dict()["p50_s"] == [2]


def test_an_error_is_raised_if_no_point_can_be_measured():
    with pytest.raises(ZeroDivisionError):
        sweep(lambda size: size / 0, size=[1, 2])


@pytest.mark.parametrize("bad", [1, 2, 3])
def test_a_point_that_fails_says_so_and_the_others_are_kept(bad, capsys):
    table = sweep(lambda size: {}["secret"] if size == bad else taking(size), size=[1, 2, 3])
    assert table.to_dict()["p50_s"] == [None if size == bad else size for size in (1, 2, 3)]
    assert table.to_dict()["status"][bad - 1] == "failed: KeyError" and "secret" not in str(table)
    assert capsys.readouterr().err.count("KeyError: 'secret'") == 1


def test_what_ends_a_sweep_holds_the_points_measured_so_far(capsys):
    seen = []

    def measure(size):
        if len(seen) == 2:
            raise KeyboardInterrupt
        seen.append(size)
        return taking(size)

    with pytest.raises(KeyboardInterrupt) as caught:
        sweep(measure, size=[1, 2, 3])
    assert set(caught.value.sweep.to_dict()["p50_s"]) == {*seen, None}
    assert str(caught.value.sweep) in capsys.readouterr().err


def test_the_footer_does_not_list_every_point():
    def measure(model, batch):
        clock = FakeClock()
        layer = torch.nn.Linear(4, 2)
        costs = iter([1, 9, 1, 9] if batch > 1 else [1] * 4)
        layer.register_forward_hook(lambda *_: clock.spend(next(costs, 1)))
        return graphprof.profile(layer, torch.ones(batch, 4), warmup=0, repeats=4, clock=clock)

    table = sweep(measure, model=list("abcd"), batch=[1, 8, 64], rounds=1)
    assert "Input: float32[1 to 64, 4].\n" in str(table) and "batch=8 (" not in table.render("latex")
    assert "Noisy timings: model=a batch=8, model=a batch=64, model=b batch=8 and 5 more." in str(table)


def test_columns_read_the_parameters_and_can_be_chosen_again():
    rate = graphprof.Column("Tokens/s", lambda row: row.length / row.p50_s)
    table = sweep(lambda length: taking(2), length=[4, 8], columns=["name", rate])
    assert table.to_dict() == {"name": ["length=4", "length=8"], "length": [4, 8], "Tokens/s": [2, 4]}
    again = table.table(["p95_s"], extra={"Score": {"length=4": 0.5}}).to_dict()
    assert again["p95_s"] == [2, 2] and again["Score"] == [0.5, None]


def test_values_reach_the_function_and_labels_the_table():
    seen = set()

    def measure(model, dtype, fused):
        seen.add((model, dtype, fused))
        return taking(1)

    columns = sweep(measure, model={"small": 7}, dtype=[torch.float16], fused=[True, None]).to_dict()
    assert seen == {(7, torch.float16, True), (7, torch.float16, None)}
    assert (columns["model"], columns["dtype"], columns["fused"]) == (["small"] * 2, ["float16"] * 2, ["True", "None"])


def test_progress_goes_to_standard_error(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    graphprof.sweep(lambda size: taking(1), size=["[red]"])
    assert capsys.readouterr() == ("", "sweep 1/2: size=[red]\nsweep 2/2: size=[red]\n")
    sweep(lambda size: taking(1), size=[1])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    graphprof.sweep(lambda size: taking(1), size=["[red]"])
    assert "size=[red]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a parameter"),
        ({"size": 8}, "takes a list"),
        ({"size": "big"}, "takes a list"),
        ({"size": []}, "has no values"),
        ({"size": [1, 1]}, "distinct names"),
        ({"size": [torch.nn.Sequential(torch.nn.ReLU())]}, "give a dict"),
        ({"name": [1]}, "another name"),
        ({"size": [1], "rounds": 0}, "rounds must be"),
        ({"size": [1], "columns": ["latency"]}, "unknown column"),
    ],
)
def test_bad_options_are_found_before_anything_is_measured(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(lambda **_: pytest.fail("it ran"), **options)


def test_the_function_must_give_a_report():
    with pytest.raises(TypeError, match="must give a Report"):
        sweep(lambda size: size, size=[1])


@pytest.mark.parametrize("siunitx", [False, True])
def test_latex_does_not_round_small_settings_away(siunitx, compile_latex):
    table = sweep(lambda model, eps: taking(1), model=["a"], eps=[1e-5, 3e-5, 0.1], rounds=1)
    source = table.render("latex_booktabs", siunitx=siunitx)
    assert "& 1e-05" in source and "& 3e-05" in source and "<" not in compile_latex(source)[0]
