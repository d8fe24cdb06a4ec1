"""Tables for papers, compiled by pdflatex."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import FakeClock, Model, record
from msgspec.structs import replace
from torch import nn

import graphprof
from graphprof import Latex

LAYOUTS = pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])


def measured(width, seconds):
    """Five runs in fake time of a layer with `1000 * width` weights, over 100 tokens."""
    clock = FakeClock()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.factor = nn.Linear(1000, width, bias=False), 1

        def forward(self, x):
            clock.spend(seconds * self.factor)
            return self.layer(x)

    model, x = Net(), torch.ones(1, 100, 1000)
    with graphprof.Profiler(model, clock=clock) as profiler:
        for model.factor in (0.9, 0.95, 1, 1.05, 1.1):
            model(x)
        with profiler.metering():
            model(x)
    return profiler.report()


@pytest.fixture(scope="module")
def six():
    names = ["ResNet-18", "ResNet-50", "MobileNetV3-S", "EfficientNet-B0", "ViT-B/32", "Swin-T"]
    return {name: measured(250 * at, 0.004 * at**2) for at, name in enumerate(names, 1)}


def words(text):
    return " ".join(text.split())


@LAYOUTS
def test_six_variants_fit_a_column_under_a_short_caption(compile_latex, six, layout):
    source = graphprof.compare(six).render("latex_booktabs")
    text, log = compile_latex(source, layout)
    assert "Overfull" not in log and r"\footnotesize" in source
    assert not re.search(r"table\*|resizebox|scriptsize|tiny", source)
    assert r"\caption{Cost of 6 variants.}" in source and "% Left out to fit: param_bytes" in source
    assert re.search(r"\(M\) \(G\) \(ms\)", words(text)) and "Swin-T 1.50 0.150 14" in words(text)
    assert text.index("Swin-T") < text.index("Measured") and words(text).count("Measured on") == 1
    assert "leaves weights out" not in words(text)  # Its column gave way.


@LAYOUTS
def test_named_columns_stay_and_the_table_spans_the_page(compile_latex, six, layout):
    columns = ["params", "param_bytes", "macs", "p50_s", "iqr_s", "speedup", "peak_bytes"]
    table = graphprof.compare(six, columns=columns)
    source = table.render("latex_booktabs")
    assert r"\begin{table*}" in source and "Left out" not in source and "resizebox" not in source
    narrow = table.render("latex_booktabs", wide=False)
    assert "table*" not in narrow
    text, log = compile_latex(f"{narrow}\n{source}", layout)
    assert "Overfull" not in log and words(text).count("Param size") == 2


def test_a_default_tree_fits_a_column_and_has_no_total_that_repeats_its_root(compile_latex):
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoder(block, 2, enable_nested_tensor=False))
    report = graphprof.summary(model, torch.ones(1, 4, 8))
    source = report.table(fold=False).render("latex_booktabs")
    text, log = compile_latex(source, "twocolumn")
    assert "Overfull" not in log and not re.search(r"table\*|resizebox", source)
    assert "Total" not in text and "Counted with PyTorch" in words(text) and "Measured" not in text
    assert "\nTotal &" in report.table().render("latex", total=True)
    assert "Total &" in report.table("ops").render("latex")


def test_conditions_are_said_once_however_many_variants_share_them():
    def report(layer, length=4):
        return graphprof.summary(layer, torch.ones(1, length, 8))

    attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    reports = {"a": report(nn.Linear(8, 8)), "b": report(attention), "c": report(attention, 6)}
    note = graphprof.compare(reports, columns=["flops"]).render("latex").partition(r"\caption")[2]
    assert note.count("1 MAC = 2 FLOPs") == note.count("Attention is") == note.count("Input") == 1
    assert "4, 8] (a, b); float32[1, 6, 8] (c)." in note
    lengths = {length: report(attention, length) for length in (16, 2, 4, 8)}
    assert "Input: float32[1, 2 to 16, 8]." in graphprof.compare(lengths).render("latex").partition(r"\caption")[2]


def test_a_note_takes_the_place_of_the_conditions_and_not_of_the_caveats():
    report = graphprof.summary(nn.Linear(4, 2), input_shape=(1, 4))
    below = report.table().render("latex", note="On 50% of a GPU").partition(r"\end{tabular")[2]
    assert r"On 50\% of a GPU. The input is made up." in below and "Input:" not in below


@pytest.mark.parametrize("siunitx", [False, True])
def test_groups_spreads_citations_and_quoted_rows(compile_latex, six, siunitx):
    a, b, c, *_ = six.values()
    ours, cited = Latex(r"Ours ($r{=}8$)"), Latex(r"ViT~\cite{x}")
    table = graphprof.compare(
        {"CNNs & co": {ours: [a, b], r"$a^2$\b": c}, Latex(r"\textsc{Published}"): {cited: {"params": 86e6}}},
        columns=["params", "p50_s", "-params_sd"],
        extra={Latex(r"FID$\downarrow$"): {ours: (2.3, 0.1), "ViT": (19.5, 12.5)}, "Loss": {ours: Latex(r"$\ell_2$")}},
    )
    source = table.render("latex_booktabs", siunitx=siunitx)
    text, log = compile_latex(source, "twocolumn")
    assert "Overfull" not in log and "Citation `x'" in log
    assert r"$\pm$\hspace{.25em}\hphantom{0}0.1" in source and re.search(r"(textbf\{|bfseries )2\.3", source)
    squeezed = "".join(text.split())
    for printed in (
        "CNNs&co",
        "Ours(r=8)",
        "FID\u2193",
        "ViT[?]\u2020",
        "86.0",
        "19.5\xb112.5",
        "\u2020Quoted",
        "$\\b",
    ):
        assert printed in squeezed
    assert table.to_dict()["name"] == ["Ours (r=8)", r"$a^2$\b", "ViT"] and "cite" not in table.render("github")


def test_latex_is_plain_text_elsewhere_and_survives_a_copy(tmp_path):
    first, second = Latex(r"ViT~\cite{a}"), Latex(r"ViT~\citep[p.~2]{b}")
    assert first == "ViT" == second and first != second and len({first: 1, second: 2}) == 2
    assert Latex(r"\ours", "Ours") == "Ours" and Latex(r"\ours") == r"\ours"
    assert [same.source for same in (copy.deepcopy(first), pickle.loads(pickle.dumps(first)))] == [first.source] * 2
    table = graphprof.compare({first: {"macs": 1}, second: {"macs": 2}}, extra={"Year": {second: 2021}})
    assert table.to_dict()["Year"] == [None, 2021]
    with pytest.raises(TypeError, match="string of LaTeX"):
        Latex(3)
    pytest.importorskip("yaml")
    with pytest.raises(ValueError, match="no trusted markup"):
        graphprof.Style(headers={"macs": first}).save(tmp_path / "style.yaml")


def test_captions_with_signs_beside_mathematics(compile_latex, six):
    captions = {
        "30% at $224^2$": "30% at 2242",
        r"R&D #1, \emph{50\%} of $x_1$, see \ref{a_b} <2": "R&D #1, 50% of x1 , see ?? <2",
        "From $5 to $10, or US$5 and US$6": "From $5 to $10, or US$5 and US$6",
        Latex(r"\textbf{Ours}~only"): "Ours only",
    }
    table = graphprof.compare(six, columns=["params"])
    text, _ = compile_latex("\n".join(table.render("latex", caption=caption) for caption in captions))
    assert [printed for printed in captions.values() if printed.replace(" ", "") not in "".join(text.split())] == []


@pytest.mark.parametrize("rows", [48, 70])
def test_long_tables_compile_in_two_columns(compile_latex, clock, rows):
    model = Model(clock, **{f"layer_{i}x": Model(clock, i) for i in range(70)})
    source = record(model, clock).table(max_rows=rows, fold=False).render("latex_booktabs")
    text, log = compile_latex(source + "\n\\typeout{after: \\the\\linewidth}", "twocolumn")
    assert "Overfull" not in log and "too large" not in log and "after: 229.5pt" in log
    assert ("longtable" in source) == (rows > 48) and "69x" in text


@pytest.mark.parametrize(
    ("figures", "options", "expected"),
    [
        ({"params": (3.5e6, 632e6), "macs": (57e6, 1.8e9)}, {}, "(M) (G) 3.5 0.06 632.0 1.80"),
        ({"params": (1.3e9, 70e9), "macs": (1e11, 9e12)}, {}, "(B) (G) 1.3 100 70.0 9,000"),
        ({"params": (1200, 50_000), "macs": (8, 400)}, {}, "(k) 1.2 8 50.0 400"),
        (
            {"params": (3.5e6, 632e6), "macs": (57e6, 1.8e9)},
            {"scales": {"params": "B", "macs": "M"}, "decimals": {"params": 3}},
            "(B) (M) 0.004 57 0.632 1,800",
        ),
    ],
)
def test_customary_and_pinned_units(figures, options, expected):
    rows = {name: {id: values[at] for id, values in figures.items()} for at, name in enumerate("ab")}
    table = graphprof.compare(rows, columns=list(figures), best=None, style=graphprof.Style(**options))
    body = table.render("latex").partition("MACs")[2].partition(r"\end{tabular")[0]
    assert " ".join(re.findall(r"\(\w\)|\d[\d.,]*", body)) == expected
    assert not options or "0.632 B  1,800 M" in str(table)


def test_macros_give_the_table_s_figures(compile_latex, six, tmp_path):
    a, b, *_ = six.values()
    lost = graphprof.Report(replace(b._recording, gaps=(graphprof.Gap("test", "", "Lost.", ("compute",)),)))
    reports = {"ResNet-18": a, "v1.5": lost, "a.b": a, "a_b": b, "\u4e2d": {"params": 86e6}}
    table = graphprof.compare(reports, extra={"Top-1": {"ResNet-18": (69.8, 0.1)}})
    table.save(tmp_path / "macros.tex", "latex_macros", prefix="My")
    source = (tmp_path / "macros.tex").read_text()
    names = "ResNetOneEightTopOne ResNetOneEightTopOneSD VOnePointFiveMACs ABParams ABParamsTwo RowParams ABSpeedUp"
    text, _ = compile_latex(source + "; ".join(rf"\My{name}" for name in names.split()))
    assert "69.8;0.1;\u226550.0M;0.25M;0.50M;86.00M;1.00\xd7" in "".join(text.split())
    assert "RowMACs" not in source
    with pytest.raises(ValueError, match="letters only"):
        table.render("latex_macros", prefix="t1")


def test_modelkit_s_headers_have_one_unit(six):
    source = six["Swin-T"].summary(True, tablefmt="latex_booktabs")
    assert "(ms)" in source and "(s)" not in source and "Times are from 5 runs." in source


def test_the_manual_s_code_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "papers.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    promised = re.search(r"```latex\n(.*?)```", page, re.DOTALL)[1].splitlines()
    assert set(promised) <= set((tmp_path / "macros.tex").read_text().splitlines())


def test_the_example_builds_a_paper(program, tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    program("pdflatex")
    script = Path(__file__).parents[1] / "examples" / "paper.py"
    command = [sys.executable, script, tmp_path, "--steps=2", "--seeds=2", "--repeats=2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    text = subprocess.run([program("pdftotext"), tmp_path / "paper.pdf", "-"], capture_output=True, text=True).stdout
    assert all(f"{kind} {number}:" in text for kind in ("Table", "Figure") for number in (1, 2, 3))
    assert "ViT-L" in text and "??" not in text
