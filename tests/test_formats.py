import csv
import io
import json
import xml.etree.ElementTree as ElementTree
from html.parser import HTMLParser

import pytest
from helpers import AWKWARD_NAMES, Model, Sleeper, awkward_report, documented_pipeline, record, run_in_fake_time
from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console

import graphprof
from graphprof.render.formats import every_format

ON_ONE_LINE = [name.replace("\n", "\\n") for name in AWKWARD_NAMES]


@pytest.fixture(scope="module")
def table():
    return awkward_report().table(columns=["type", "net_s"])


class Cells(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.rows, self.tags, self.inside = [], set(), False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self.inside = True

    def handle_endtag(self, tag):
        self.inside &= tag not in ("td", "th")

    def handle_data(self, data):
        if self.inside:
            self.rows[-1][-1] += data


def from_markdown(text):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)


def test_markdown_keeps_names_indentation_and_alignment(table):
    html = from_markdown(table.render("github"))
    assert [row[0] for row in Cells(html).rows[2:]] == ["\xa0\xa0" + name for name in AWKWARD_NAMES]
    assert Cells(html).tags == {"table", "thead", "tbody", "tr", "th", "td", "ul", "li"}
    assert html.count("text-align:right") == len(table) + 1
    summary = Cells(from_markdown(awkward_report().summary(True, tablefmt="github")))
    assert [row[0] for row in summary.rows[2:]] == AWKWARD_NAMES


def test_html_keeps_names_and_has_no_script_or_fixed_colour(table):
    cells = Cells(table._repr_html_())
    assert [row[0] for row in cells.rows[2:]] == AWKWARD_NAMES
    assert "script" not in cells.tags
    assert "color:" not in table._repr_html_()


def test_rst_keeps_names(table):
    core = pytest.importorskip("docutils.core")
    html = core.publish_parts(table.render("rst"), writer="html5", settings_overrides={"halt_level": 2})["body"]
    assert [row[0].strip() for row in Cells(html).rows[2:]] == ON_ONE_LINE


@pytest.mark.parametrize("tablefmt", ["text", "simple", "plain", "grid", "fancy_outline"])
def test_text_formats_keep_names(table, tablefmt):
    text = table.render(tablefmt)
    assert all(f"  {name} " in text for name in ON_ONE_LINE)


def test_a_name_cannot_steer_the_terminal(clock):
    report = record(Model(clock, 1), clock, name="\x1b[2Jroot\r")
    assert "\x1b" not in str(report) + report.summary(True) + on_terminal(report, color_system=None)


def on_terminal(thing, width=80, **options):
    console = Console(file=io.StringIO(), force_terminal=True, width=width, **options)
    console.print(thing)
    return console.file.getvalue()


def test_the_terminal_gets_colour_guides_and_bars_within_its_width(table, clock, monkeypatch):
    plain = on_terminal(table, color_system=None)
    assert all(f"\u2500{name} " in plain for name in ON_ONE_LINE)
    assert "\u2588" in plain
    wide = record(documented_pipeline(clock), clock, name="long" * 30).table(columns=["time", "type"])
    for box in ("simple", "rounded", "ascii", "none"):
        styled = record(documented_pipeline(clock), clock, name="long" * 30).table(style=graphprof.Style(box=box))
        assert max(map(cell_len, on_terminal(styled, color_system=None).splitlines())) <= 80
    assert "Too narrow for" in on_terminal(wide, color_system=None)
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "36m" in on_terminal(table, color_system="standard")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "36m" not in on_terminal(table, color_system="standard")


def test_csv_has_numbers_and_no_formula(table, tmp_path):
    table.save(tmp_path / "t.CSV")
    with open(tmp_path / "t.CSV", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows[1:]] == [name.replace("=1", "'=1") for name in AWKWARD_NAMES]
    assert [float(row["net_s"]) for row in rows] == table.to_dict()["net_s"]


def test_xlsx_and_pandas(table, tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    table.save(tmp_path / "t.xlsx")
    rows = list(openpyxl.load_workbook(tmp_path / "t.xlsx").active.rows)[2:]
    assert [(row[0].value, row[0].data_type, row[2].value) for row in rows] == [(n, "s", 0.01) for n in AWKWARD_NAMES]
    assert table.to_pandas()["net_s"].sum() == pytest.approx(0.1 + 0.01 * len(AWKWARD_NAMES))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table, folder: table.save(folder / "t.doc"), r"\.csv, \.xlsx"),
        (lambda table, folder: table.save(folder / "t.csv", caption="x"), "would be ignored"),
        (lambda table, folder: table.render("github", caption="x"), "unknown option for github"),
        (lambda table, folder: table.render("latex_booktabs", label="a}b"), "label may hold"),
    ],
)
def test_bad_formats_and_options(table, tmp_path, call, message):
    with pytest.raises(ValueError, match=message):
        call(table, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", every_format(), ids=lambda form: form.name)
def test_every_format_is_reached_by_its_name_and_its_suffixes(form, program, tmp_path):
    if form.kind == "diagram":
        program("dot")
    if form.name == "xlsx":
        pytest.importorskip("xlsxwriter")
    report = awkward_report()
    subject = {"report": report, "table": report.table(), "diagram": report.diagram()}[form.kind]
    if form.file_only:
        subject.save(tmp_path / f"file{form.suffixes[0]}")
        assert (tmp_path / f"file{form.suffixes[0]}").stat().st_size > 1000
        return
    text = subject.render(form.name)
    assert "root" in text
    for suffix in form.suffixes:
        report.save(tmp_path / f"file{suffix}")
        assert (tmp_path / f"file{suffix}").read_bytes().decode().rstrip() == text.rstrip()


@pytest.mark.parametrize("tablefmt", ["latex", "latex_raw", "latex_booktabs", "latex_longtable"])
def test_latex_keeps_names(compile_latex, tablefmt):
    text, log = compile_latex(awkward_report().table("flat", ["net_s", "type"]).render(tablefmt))
    squeezed = text.replace(" ", "").replace("\xb5", "\u03bc").replace("\u02dc", "~").replace("\u0300", "`")
    for name in ON_ONE_LINE:
        # This font encoding draws an underscore as a rule, which is no text.
        assert name.replace("_", "").replace(" ", "") in squeezed.replace("_", "")
    assert "Overfull" not in log


def test_latex_compiles_any_character_with_no_package(compile_latex, clock):
    characters = "".join(filter(str.isprintable, map(chr, range(0x21, 0x2400))))
    names = ["\u0141\xf3d\u017a", "m\u01ce", "\u0171", "\u03b5\u2264\u0394", "\u4e2d", "\u0416"]
    names += [characters[at : at + 12] for at in range(0, len(characters), 12)]
    report = record(Model(clock, **{name: Model(clock) for name in names}), clock)
    source = report.table(columns=["calls"], max_rows=None).render("latex")
    text, log = compile_latex(source)
    assert source.startswith("% Needs \\usepackage{longtable}\n") and "Missing character" not in log
    assert all(written in source for written in (r"\L{}\'{o}d\'{z}", r"m\v{a}", r"\H{u}"))
    assert all(printed in text for printed in ("\u03b5\u2264", "[U+4E2D]", "[U+0416]"))


@pytest.mark.parametrize("siunitx", [False, True])
def test_latex_is_ready_for_a_paper(compile_latex, clock, siunitx):
    model = documented_pipeline(clock)
    with graphprof.Profiler(model, clock=clock) as profiler:
        for model.seconds in (0.1, 0.2, 0.3):
            model.predict()
    table = profiler.report().table(columns=["p50_s", "iqr_s", "mean_s", "std_s", "net_s", "macs"])
    source = table.render("latex_booktabs", label="tab:cost", siunitx=siunitx, total=True)
    text, log = compile_latex(source)
    assert r"\label{tab:cost}" in source and ("S[table-format" in source) == siunitx
    assert "Measured on" in text and "(s)" in text and "Overfull" not in log
    total = next(line for line in text.splitlines() if line.strip().startswith("Total"))
    assert total.replace(" ", "") == "Total3.50(0.10)3.50\xb10.1010.50\u2013"
    assert "Table 1: A bold claim" in compile_latex(table.render("latex_booktabs", caption=r"A \textbf{bold} claim"))[0]


@pytest.mark.parametrize("rows", [0, 48, 150])
def test_latex_tables_of_any_length_fit_the_page(compile_latex, clock, rows):
    model = Model(clock, **{f"a.rather.long.name.of.a.layer.in.the.model.{i}x": Model(clock, i) for i in range(150)})
    table = record(model, clock, runs=int(rows > 0)).table(max_rows=rows or None)
    text, log = compile_latex(table.render("latex_booktabs"))
    assert "Overfull" not in log and "too large" not in log
    assert text.count("Name") == text.count("\f") >= 1 + rows // 100


def test_latex_can_leave_an_unknown_cell_empty():
    mixed = awkward_report().table(columns=["p50_s"], max_rows=3)
    assert mixed.to_dict()["p50_s"][2] is None
    assert r"more &  \\" in mixed.render("latex_booktabs", missingval="")


def svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_graphviz_keeps_names_and_draws_every_format(program, tmp_path):
    program("dot")
    report = awkward_report()
    assert set(ON_ONE_LINE) <= set(svg_texts(report.diagram().render("svg")))
    for suffix, magic in {"png": b"\x89PNG", "pdf": b"%PDF", "dot": b"digr", "mmd": b"flow"}.items():
        report.save(tmp_path / f"graph.{suffix}")
        assert (tmp_path / f"graph.{suffix}").read_bytes()[:4] == magic


def test_graphviz_takes_no_name_for_markup(program, clock):
    program("dot")
    names = ["<b>x</b>", "end\\", 'a\\"b', "\\N\\l", "&lt;", "node"]
    report = record(Model(clock, **{name: Model(clock) for name in names}), clock)
    assert set(names) <= set(svg_texts(report.diagram().render("svg")))


def test_mermaid_labels_decode_to_the_names():
    import re

    labels = re.findall(r'n\d+\["([^"<]*)<br>', str(awkward_report().diagram()))
    assert [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) for label in labels[1:]] == ON_ONE_LINE


@pytest.fixture
def parallel(clock):
    model = Sleeper(0.1, {"slow": Sleeper(0.5), "quick": Sleeper(0.1, {"inner": Sleeper(0.2)})})
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, model.predict())
    return profiler.report()


def test_the_diagram_marks_the_critical_path_and_keeps_to_the_budget(parallel):
    lines = str(parallel.diagram()).splitlines()
    assert [line.strip() for line in lines if "|" in line] == ["n0 ==>|1| n1", "n0 -->|1| n2", "n2 -->|1| n3"]
    assert str(parallel.diagram(max_rows=3)).count("<br>net") == 3


def test_chromium_reads_the_trace(browser, parallel, tmp_path):
    parallel.save(tmp_path / "run.trace.json")
    # The engine of the Performance panel in Chromium's developer tools.
    script = """async text => {
        const model = (await import("./models/trace/trace.js")).TraceModel.Model.createWithAllHandlers();
        await model.parse(JSON.parse(text).traceEvents);
        const parsed = model.parsedTrace();
        const [process] = (parsed.data ?? parsed).Renderer.processes.values();
        return [...process.threads.values()].map(thread => thread.entries.map(e => [e.name, e.ts, e.dur]));
    }"""
    text = (tmp_path / "run.trace.json").read_text()
    tracks = browser("devtools://devtools/bundled/devtools_app.html", lambda page: page.evaluate(script, text))
    spans = [["Sleeper", 0, 6e5], ["inner", 2e5, 2e5], ["quick", 1e5, 3e5], ["slow", 1e5, 5e5]]
    assert sorted(tracks) == [[span] for span in spans]


def test_opentelemetry_spans_have_parents_and_meters():
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    import torch
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = sdk.TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    report = graphprof.profile(torch.nn.Sequential(torch.nn.Linear(4, 2)), repeats=2)
    assert report.export_spans(provider) == 4
    root, child, second_root, _ = exporter.get_finished_spans()
    assert (root.name, root.parent, child.name, child.parent.span_id) == ("Sequential", None, "0", root.context.span_id)
    assert root.start_time <= child.start_time <= child.end_time <= root.end_time
    assert (child.attributes["graphprof.macs"], child.attributes["graphprof.params"]) == (8, 10)
    assert root.context.trace_id != second_root.context.trace_id


def test_tvms_json_and_csv_are_written_with_net_times(clock, tmp_path):
    report = record(documented_pipeline(clock), clock)
    report.save(tmp_path / "tvm.json", format="tvm-json")
    document = json.loads((tmp_path / "tvm.json").read_text())
    assert list(document) == ["calls", "device_metrics", "configuration"]
    assert document["calls"][2] == {
        "Name": {"string": "model_a"},
        "Duration (us)": {"microseconds": 2e6},
        "Count": {"count": 2},
        "Percent": {"percent": 200 / 3.5},
        "Device": {"string": "cpu0"},
        "Argument Shapes": {"string": ""},
    }
    assert graphprof.load(tmp_path / "tvm.json").graph.nodes["model_a"]["net_s"] == 2.0
    assert report.render("tvm-csv").splitlines()[0] == "Argument Shapes,Count,Device,Duration (us),Name,Percent"


def test_tvms_documented_form_is_read(tmp_path):
    call = {"Name": "fused_dense", "Duration (us)": {"microseconds": 10.5}, "Percent": {"percent": 10.5}}
    path = tmp_path / "tvm.json"
    path.write_text(
        json.dumps({"calls": [call, call], "device_metrics": {"cpu0": {"Duration (us)": {"microseconds": 100}}}})
    )
    node = graphprof.load(path).graph.nodes["fused_dense"]
    assert (node["calls"], node["net_pct"], node["p50_s"]) == (2, 21.0, None)
    path.write_text(json.dumps({"calls": [{"Name": "x"}], "device_metrics": {}}))
    with pytest.raises(ValueError, match="Duration"):
        graphprof.load(path)
