import io
import itertools
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from helpers import AWKWARD_NAMES, FakeClock, Model, Sleeper, awkward_report, record, run_in_fake_time

import graphprof

matplotlib = pytest.importorskip("matplotlib")


def taking(seconds, **stages):
    clock = FakeClock()
    model = Model(clock, seconds, **{name: Model(clock, own) for name, own in stages.items()})
    return record(model, clock, runs=2, name="app")


def texts(figure):
    return " ".join(text.get_text() for text in figure.findobj(matplotlib.text.Text)).replace("\n", " ")


def lines(figure):
    return {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}


def pieces(figure):
    """By row and part."""
    named = [bar for bar in figure.axes[0].containers if not bar.get_label().startswith("_")]
    return {(round(bar[0].get_center()[1]), bar.get_label()): pytest.approx(bar[0].get_width()) for bar in named}


def with_gap(report):
    gap = graphprof.Gap("unseen", "", "Some time is missing.", lower_bounds=("time",))
    return graphprof.Report(msgspec.structs.replace(report._recording, gaps=(gap,)))


@pytest.fixture(scope="module")
def swept():
    seen = set()

    def measure(model, batch):
        if (model, batch) == ("large", 8):
            raise MemoryError
        jitter = 1 if (model, batch) in seen else -1
        seen.add((model, batch))
        return taking((batch * (20 if model == "large" else 10) + jitter) / 1000)

    return graphprof.sweep(measure, model=["small", "large"], batch=[8, 1, 2], progress=False)


@pytest.fixture(scope="module")
def compared():
    reports = {name: taking(0.001, net=ms / 1000) for name, ms in {"a": 9, "b": 19, "c": 29, "d": 39}.items()}
    return graphprof.compare(reports, extra={"Accuracy": {"a": 70, "b": 80, "c": 75, "d": (85, 1)}})


def test_a_sweep_gives_a_curve_with_its_band_for_each_other_value(swept):
    figure = swept.plot(y="p50_s")
    assert lines(figure)["small"] == [[1, pytest.approx(10)], [2, pytest.approx(20)], [8, pytest.approx(80)]]
    assert str(lines(figure)["large"][2]) == "[8.0, nan]" and "out of memory" in texts(figure)
    band = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((10 - 2**0.5, 80 + 2**0.5))
    assert figure.axes[0].get_ylabel() == "Latency (ms)" and figure.axes[0].get_xscale() == "log"
    assert swept.plot(y="p50_s", log=False).axes[0].get_xscale() == "linear"
    assert len(swept.plot(x="batch", y=["p95_s", "throughput"]).axes) == 2


def test_with_one_round_the_band_lies_between_the_quartiles():
    def measure(batch):
        return graphprof.merge([taking(batch * ms / 1000) for ms in (10, 10, 10, 30, 30)])

    table = graphprof.sweep(measure, batch=[1, 2], rounds=1, progress=False)
    figure = table.plot(y="p50_s")
    band = figure.axes[0].collections[0].get_paths()[0].vertices
    assert (band[:, 1].min(), band[:, 1].max()) == pytest.approx((10, 60), rel=0.01)
    assert "the interquartile range" in texts(figure)
    bar = table.plot(x="p50_s", y="throughput").axes[0].collections[0].get_segments()[0][:, 0]
    assert list(bar) == pytest.approx([10, 30], rel=0.01)


def test_the_front_holds_the_points_that_none_beats(compared):
    figure = compared.plot(x="p50_s", y="Accuracy")
    assert [[round(x), y] for x, y in lines(figure)["Pareto front"]] == [[10, 70], [20, 80], [40, 85]]
    assert {text.get_text() for text in figure.axes[0].texts if text.get_weight() == "bold"} == set("abd")
    assert "Pareto front" not in lines(compared.plot("curves", x="p50_s", y="Accuracy"))


def test_a_sweep_s_points_are_labelled_by_what_the_legend_does_not_say(swept):
    figure = swept.plot(x="p50_s", y="throughput")
    assert {text.get_text() for text in figure.axes[0].texts} - {""} == {"1", "2", "8"}
    assert "Labels: Batch." in texts(figure) and "Out of memory: model=large batch=8." in texts(figure)


def test_a_lower_bound_is_hollow_and_has_no_claim_to_the_front():
    reports = {"part": with_gap(taking(1)), "whole": taking(2), "unscored": taking(3)}
    table = graphprof.compare(reports, extra={"Error": {"part": 1, "whole": 2}}, lower_is_better=["Error"])
    figure = table.plot(x="p50_s", y="Error")
    assert lines(figure)["Pareto front"] == [[2000, 2]]
    for words in ("hollow point is a lower bound of Latency", "Not fully measured: part", "not shown: unscored"):
        assert words in texts(figure)
    assert "hollow" in texts(table.plot(y="p50_s")) and "\u22651" in texts(table.plot("breakdown"))


def test_labels_of_crowded_points_do_not_overlap():
    quoted = {f"model {at}": {"macs": 1e9 + at * 1e7, "params": 5e6 + at % 3 * 1e4} for at in range(6)}
    quoted |= {"low": {"macs": 5e8, "params": 9e6}, "high": {"macs": 2e9, "params": 1e6}}
    figure = graphprof.compare(quoted).plot(x="macs", y="params")
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts if text.get_text()]
    assert len(boxes) == 8 and not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


def test_stages_stack_up_to_each_variant_s_latency():
    table = graphprof.compare({"a": taking(1, x=2, y=3), "b": [taking(1, y=4), taking(1, y=6)]})
    expected = {(0, "x"): 2, (0, "y"): 3, (0, "app itself"): 1, (1, "y"): 5, (1, "app itself"): 1}
    assert pieces(table.plot("breakdown")) == expected
    assert pieces(table.plot("breakdown", share=True))[0, "y"] == 50


def test_overlapping_calls_and_many_stages_still_add_up(clock):
    model = Sleeper(1, {"slow": Sleeper(3), "quick": Sleeper(1)})
    with graphprof.Profiler(model, clock=clock, name="app") as profiler:
        run_in_fake_time(clock, model.predict())
    assert pieces(profiler.report().plot("breakdown")) == {(0, "slow"): 75, (0, "app itself"): 25}
    figure = taking(0, **{name: 1 + at for at, name in enumerate("abcdefgh")}).plot(metric="time")
    assert len(pieces(figure)) == 7 and pieces(figure)[0, "other"] == 3 and "Other includes b, a." in texts(figure)


def test_kinds_agree_with_the_table():
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3), torch.nn.LayerNorm(6), torch.nn.Linear(6, 3))
    report = graphprof.summary(model, input_shape=(1, 2, 8))
    kinds = report.table("kinds", columns=["macs"]).to_dict()
    expected = {(0, kind): macs for kind, macs in zip(kinds["name"], kinds["macs"], strict=True) if macs}
    assert pieces(report.plot(by="kind", metric="macs")) == expected == {(0, "convolution"): 144, (0, "MLP"): 72}
    assert all(words in texts(report.plot(by="kind")) for words in ("MACs", "Params", "norm", "input is made up"))
    assert "made up" not in texts(report.plot(notes=False))


def test_pdfs_are_a_column_wide_with_embedded_type_whatever_the_user_s_settings(swept, compared, tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "pdf.fonttype": 3, "font.size": 30, "savefig.bbox": "tight"}):
        before = dict(dict.items(matplotlib.rcParams))
        for figure in (swept.plot(y="p50_s"), compared.plot(x="p50_s", y="Accuracy"), compared.plot("breakdown")):
            figure.savefig(tmp_path / "figure.pdf")
            data = (tmp_path / "figure.pdf").read_bytes()
            assert b"/MediaBox [ 0 0 234 " in data and b"/FontFile2" in data
            assert b"/Type3" not in data and b"/Image" not in data.replace(b"/ImageB /ImageC /ImageI", b"")
            assert {text.get_size() for text in figure.findobj(matplotlib.text.Text) if text.get_text()} <= {
                7,
                7.5,
                8,
                8.5,
            }
            assert figure.canvas.manager is None and figure._repr_png_().startswith(b"\x89PNG")
        assert dict(dict.items(matplotlib.rcParams)) == before


@pytest.mark.parametrize("kind", ["curves", "pareto", "breakdown"])
def test_names_stay_text(kind, program):
    names = ["$x^{$", "_private", r"\$5 and $6", "30% at $224^2$"]
    reports = {name: taking(0, **{name + "!": 1 + at}) for at, name in enumerate(names)}
    table = graphprof.compare(reports, extra={"$y_$": dict(zip(names, range(4), strict=True))})
    figure = table.plot(kind) if kind == "breakdown" else table.plot(kind, x="p50_s", y="$y_$", by="name", width=6)
    figure.savefig(output := io.BytesIO(), format="pdf")
    text = subprocess.run([program("pdftotext"), "-raw", "-", "-"], input=output.getvalue(), capture_output=True).stdout
    assert all(name.replace(" ", "") in "".join(text.decode().split()) for name in names)


def test_every_awkward_name_can_be_drawn():
    figure = awkward_report().table("flat").plot(y="net_pct", width=7)
    figure.savefig(io.BytesIO(), format="pdf")
    assert len(figure.axes[0].get_xticklabels()) == len(AWKWARD_NAMES) + 1


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("pie", {}, "unknown plot 'pie'"),
        (None, {}, "say which column"),
        (None, {"y": "accuracy"}, "unknown column 'accuracy'"),
        (None, {"y": "name"}, "column of numbers"),
        (None, {"y": "p50_s", "colour": "red"}, "unknown option"),
        (None, {"y": "p50_s", "width": "column"}, "number of inches"),
        (None, {"y": "p50_s", "log": "z"}, "log must be"),
        (None, {"y": "p50_s", "log": "x"}, "cannot be logarithmic"),
        ("pareto", {"y": "Accuracy"}, "best end"),
        ("breakdown", {"x": "p50_s"}, "unknown option"),
        ("breakdown", {"by": "layer"}, "choose from: stage, kind"),
        ("breakdown", {"metric": "macs"}, "macs was not measured"),
    ],
)
def test_bad_options(compared, kind, options, message):
    with pytest.raises(ValueError, match=message):
        compared.plot(kind, **options)


def test_a_missing_matplotlib_names_the_extra(compared, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="'plots' extra"):
        compared.plot(y="p50_s")


def test_the_code_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs" / "figures.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert len(list(tmp_path.glob("*.pdf"))) == 5


def test_a_quoted_time_has_no_claim_to_the_front():
    rows = {"ours": taking(2), "theirs": {"p50_s": 0.001}}
    figure = graphprof.compare(rows, extra={"Accuracy": {"ours": 70, "theirs": 80}}).plot(x="p50_s", y="Accuracy")
    assert [y for _, y in lines(figure)["Pareto front"]] == [70]


class Backbone(torch.nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.blocks = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in itertools.pairwise(widths)))
        self.head = torch.nn.Linear(widths[-1], 64)

    def forward(self, x):
        return self.head(self.blocks(x).mean(0))


@pytest.mark.parametrize(
    ("widths", "largest"), [([64] * 13, "blocks.*"), ([8] * 9, "blocks.*"), (range(8, 16), "blocks.6")]
)
def test_numbered_blocks_keep_their_name_and_share_a_part_only_if_they_repeat(widths, largest):
    report = graphprof.summary(Backbone(widths), torch.ones(99, widths[0]))
    parts = {part: width.expected for (_, part), width in pieces(report.plot(metric="macs")).items()}
    assert max(parts.keys() - {"other"}, key=parts.get) == largest
