"""A figure that is not exact says so in its own cell, in every format."""

import csv
import io
import json

import pytest
import torch
from helpers import FakeClock, Model, record
from msgspec.structs import replace
from rich.console import Console
from tabulate import tabulate_formats
from torch import nn

import graphprof
from graphprof.core.recording import Gap


def with_gaps(report, *gaps):
    return graphprof.Report(replace(report._recording, gaps=gaps))


def counted(width=10, **bounds):
    """Layer 0 has 10 MACs for each of `width`, and layer 2 has 30. A gap is in layer 0."""
    report = graphprof.summary(nn.Sequential(nn.Linear(10, width), nn.ReLU(), nn.Linear(width, 30)), torch.ones(1, 10))
    return with_gaps(report, Gap("test", "0", "Part of 0 is missing.", **bounds)) if bounds else report


@pytest.fixture(scope="module")
def bounded():
    return counted(lower_bounds=("compute",))


def test_the_node_its_callers_and_the_totals_are_marked(bounded):
    per_param = graphprof.Column("each", lambda row: row.macs / 2)
    table = bounded.table("flat", ["macs", "net_macs", "flops_pct", "params", per_param], sort="name").to_dict()
    assert table["name"] == ["0", "1", "2", "Sequential"]
    assert (table["macs"], table["macs_bound"]) == ([100, 0, 300, 400], ["lower", None, None, "lower"])
    assert table["net_macs_bound"] == ["lower", None, None, None]
    assert table["flops_pct_bound"] == ["estimate", "upper", "upper", None]
    assert table["each_bound"] == ["estimate", None, None, "estimate"]
    assert "params_bound" not in table
    assert bounded.totals.bounds == dict.fromkeys(["macs", "net_macs", "flops", "net_flops", "moved_bytes"], "lower")
    assert "Compute: at least 400 MACs" in bounded.overview()
    assert ">=400" in next(line for line in str(bounded.table("ops")).splitlines() if line.startswith("Total"))


def test_at_least_nothing_is_unknown():
    report = with_gaps(graphprof.summary(nn.ReLU(), torch.ones(4)), Gap("test", "ReLU", "Lost.", ("compute",)))
    assert (report.totals.macs, report.totals.flops) == (None, 4)
    assert "Compute: unknown MACs, at least 4 FLOPs" in report.overview()


@pytest.mark.parametrize("form", ["text", *(name for name in tabulate_formats if "latex" not in name)])
def test_every_text_format_has_the_sign(bounded, form):
    text = bounded.table(columns=["macs"]).render(form)
    for sign in ("\u2265", "\\>=", "&#62;=", "&#62;&#61;", "<nowiki>&gt;="):
        text = text.replace(sign, ">=")
    assert (">=100" in text, ">=400" in text, ">=300" in text) == (True, True, False)


def test_the_terminal_modelkit_s_table_and_diagrams_have_it(bounded):
    console = Console(file=io.StringIO(), width=100, force_terminal=True)
    console.print(bounded)
    assert "\u2265400" in console.file.getvalue()
    assert ">=400" in bounded.summary(True) and "Part of 0 is missing." in bounded.summary(True)
    assert bounded.summary()["MACs_bound"] == ["lower", None, "lower", None]
    assert ">=400 MACs" in bounded.diagram().render("dot") and "#62;=400 MACs" in bounded.diagram().render()
    assert all("Part of 0 is missing." in bounded.diagram().render(form) for form in ("dot", "mermaid"))


def test_data_formats_keep_their_numbers(bounded, tmp_path):
    rows = list(csv.reader(io.StringIO(bounded.table(columns=["macs", "params"]).render("csv"))))
    assert rows[:3] == [["name", "macs", "macs_bound", "params"], ["Sequential", "400", "lower", "440"], rows[2]]
    assert rows[-1] == ["2", "300", "", "330"]
    pytest.importorskip("xlsxwriter")
    bounded.table(columns=["macs", "params"]).save(tmp_path / "table.xlsx")
    sheet = pytest.importorskip("openpyxl").load_workbook(tmp_path / "table.xlsx").active
    assert [cell.value for cell in sheet[2]] == ["Sequential", 400, "lower", 440]


@pytest.mark.parametrize("options", [{}, {"caption": "Mine", "siunitx": True}])
def test_latex_has_it_whatever_the_caption(compile_latex, options):
    report = graphprof.summary(nn.Linear(10, 40), input_shape=(1, 10))
    report = with_gaps(report, Gap("test", "Linear", "Lost.", ("compute",), ("memory",)))
    text, log = compile_latex(report.table(columns=["macs", "peak_bytes"]).render("latex_booktabs", **options))
    text = " ".join(text.split())
    assert "\u2265400" in text.replace(" ", "") and "\u2248160" in text.replace(" ", "") and "Overfull" not in log
    for sentence in ("input is made up", "leaves weights out", "Not fully measured: Linear", "marks a lower bound"):
        assert sentence in text


def test_the_page_has_it(bounded, browser, tmp_path):
    def script(page):
        return [page.inner_text(part) for part in ("#gaps", "#cards", "tbody", "#graph")]

    bounded.save(tmp_path / "report.html")
    gaps, cards, table, graph = browser((tmp_path / "report.html").as_uri(), script)
    assert gaps == "Part of 0 is missing."
    assert "\u2265400" in cards and "\u2265100" in table and "\u2265850" in graph and "without weights" in cards


def test_traces_and_tvm_s_report_say_what_was_missed():
    report = graphprof.profile(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), input_shape=(1, 4), repeats=1)
    report = with_gaps(report, Gap("test", "1", "Lost.", ("compute",)))
    trace = json.loads(report.render("trace"))
    spans = {event["name"]: event["args"] for event in trace["traceEvents"] if event["ph"] == "X"}
    figures = {name: (span.get("macs"), span.get("macs_bound"), span["made_up_input"]) for name, span in spans.items()}
    assert figures == {"Sequential": (8, "lower", True), "0": (8, None, True), "1": (None, None, True)}
    settings = json.loads(report.render("tvm-json"))["configuration"]
    assert (trace["otherData"]["gaps"], settings["gaps"]["string"]) == ("Lost.", "Lost.")
    assert settings["input"] == {"string": "made up"}


def cells(table):
    return [line.split()[1:] for line in str(table).split("\n\n")[0].splitlines()[2:]]


def test_compare_takes_no_bound_for_exact(bounded):
    columns = ["macs", "macs_ratio"]
    small, big = counted(5), counted(20)
    table = graphprof.compare({"big": big, "bounded": bounded}, columns=columns)
    assert cells(table) == [["800", "1.00x"], [">=400", ">=0.50x"]]
    assert "bounded: Part of 0 is missing." in str(table)
    assert cells(graphprof.compare({"bounded": bounded, "small": small}, columns=columns)) == [
        [">=400", "1.00x"],
        ["*200", "*<=0.50x"],
    ]
    assert cells(graphprof.compare({"a": bounded, "b": bounded}, columns=columns))[1] == [">=400", "~1.00x"]


def test_a_change_that_a_gap_could_turn_round_is_unsure(bounded):
    def statuses(before):
        table = graphprof.compare({"before": before, "after": bounded}, by="node", max_rows=None).to_dict()
        return dict(zip(table["name"], zip(table["status"], table["change_pct_bound"], strict=True), strict=True))

    assert (statuses(counted(20))["0"], statuses(counted(20))["2"]) == (("unsure", "lower"), ("better", None))
    assert statuses(counted(5))["0"] == ("worse", "lower")


def test_a_time_that_is_too_low_gives_rates_that_are_too_high():
    clock = FakeClock()
    exact = record(Model(clock, 2), clock, runs=5)
    short = with_gaps(record(Model(clock, 1), clock, runs=5), Gap("test", "", "Lost.", ("time",)))
    table = graphprof.compare({"exact": exact, "short": short}, columns=["p50_s", "speedup", "throughput"])
    assert cells(table)[1] == [">=1.00", "s", "<=2.00x", "<=1.00", "/s"] and "* best" not in str(table)


def test_made_up_survives_into_every_output():
    report, real = (
        graphprof.summary(nn.Linear(4, 2), input_shape=(1, 4)),
        graphprof.summary(nn.Linear(4, 2), torch.ones(4)),
    )
    both = {"guessed": report, "real": real}
    tables = [
        report.table(),
        report.focus("Linear").table("ops"),
        graphprof.compare(both),
        graphprof.compare(both, by="node"),
    ]
    texts = [table.render(form) for table in tables for form in ("text", "github", "html")]
    texts += [table.render("latex", caption="Mine").partition("\\caption")[2] for table in tables]
    texts += [report.summary(True), report.render("page"), report.diagram().render(), report.diagram().render("dot")]
    assert all("made up" in text for text in texts) and "made up" not in str(real)
    rows = csv.DictReader(io.StringIO(graphprof.compare(both).render("csv")))
    assert [row["made_up_input"] for row in rows] == ["True", "False"]
    assert report.totals.made_up_input and report.graph.graph["made_up_input"]


def test_the_footprint_has_the_weights_that_the_peak_leaves_out():
    report = graphprof.summary(nn.Sequential(nn.Linear(100, 10), nn.BatchNorm1d(10)), torch.ones(2, 100))
    assert report.totals.footprint_bytes == 4 * (1010 + 20) + (4 * 20 + 8) + report.totals.peak_bytes
    assert report.graph.nodes["0"]["footprint_bytes"] == 4 * 1010 + 80
    for text in (str(report), report.summary(True), str(graphprof.compare({"a": report, "b": report}))):
        assert "without weights" in text or "leaves weights out" in text


def test_active_parameters_leave_out_idle_experts_or_are_unknown():
    recording = counted()._recording
    weights = (replace(recording.weights[0], idle=75), *recording.weights[1:])
    report = graphprof.Report(replace(recording, weights=weights))
    assert report.table(columns=["active_params"]).to_dict()["active_params"] == [365, 35, 0, 330]
    assert "365 active for a token" in report.overview()
    table = with_gaps(report, Gap("mixture", "0", "Unknown.")).table(columns=["active_params", "params"]).to_dict()
    assert (table["active_params"], table["params"]) == ([None, None, 0, 330], [440, 110, 0, 330])


def test_the_method_is_named():
    recording = counted()._recording
    report = graphprof.Report(
        replace(recording, nodes=(replace(recording.nodes[0], method="encode"), *recording.nodes[1:]))
    )
    assert report.totals.method == "encode" and "Method: encode" in report.overview()
    assert "Method: encode." in report.table().render("latex").partition("\\caption")[2]
