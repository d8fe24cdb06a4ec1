"""The examples and the code in the docs run, and the docs name what exists."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import graphprof
from graphprof.core import durations, recording
from graphprof.discovery.adapters import ENTRIES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("guide", "If items were twice as fast"),
        ("discovery", "  load (section)"),
        ("running", "Compute: 151,552 MACs"),
        ("services", "First item"),
        ("counting", "24 MACs"),
        ("explain", "Roof %"),
        ("roofline", "Moved"),
        ("api", "Latency"),
    ],
)
def test_the_code_on_a_page_runs(tmp_path, page, expected):
    for extra in ("pandas", "yaml", "opentelemetry.sdk", "matplotlib"):
        pytest.importorskip(extra)
    path = ROOT / "docs" / f"{page}.md"
    printed = run("-c", code_of(path), folder=tmp_path)
    assert expected in printed
    for line in re.findall(r"^(?:Parameters|Compute): .*", path.read_text(encoding="utf-8"), re.MULTILINE):
        assert line in printed  # Unlike times, these are the same on every machine.


@pytest.mark.download
def test_the_readmes_code_runs(tmp_path):
    pytest.importorskip("sentence_transformers")
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    printed = run("-c", prelude + code_of(ROOT / "README.md"), folder=tmp_path)

    def counts(text):
        """The name, parameters and MACs of each row."""
        rows = [[cell.strip() for cell in row.split("|")] for row in re.findall(r"^(?:> )?\| (.*) \|$", text, re.M)]
        return {(row[0], *row[7:9]) for row in rows if len(row) == 10}

    shown = counts((ROOT / "README.md").read_text(encoding="utf-8"))
    assert len(shown) == 6 and counts(printed) == shown
    assert (tmp_path / "cost.tex").exists() and (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("name", "needs", "expected"),
    [
        ("quickstart", "torch", "Compute: 502,274,816 MACs"),
        ("service", "fastapi", "(200 runs"),
        ("sweep", "torchvision", "Images per second"),
        pytest.param("rag", "sentence_transformers", "| reranker ", marks=pytest.mark.download),
        pytest.param("explain", "sentence_transformers", "Time per run: ", marks=pytest.mark.download),
    ],
)
def test_examples(tmp_path, name, needs, expected):
    pytest.importorskip(needs)
    assert expected in run(ROOT / "examples" / f"{name}.py", folder=tmp_path)


@pytest.mark.download
def test_the_quantization_example_makes_a_pdf(program, tmp_path):
    pytest.importorskip("transformers")
    program("pdflatex")
    run(ROOT / "examples" / "quantization.py", folder=tmp_path)
    text = subprocess.run(
        [program("pdftotext"), "-layout", tmp_path / "quantization.pdf", "-"], capture_output=True
    ).stdout
    assert re.search(rb"int8 +67\.0 +139 +5\.46", text)
    assert "Overfull" not in (tmp_path / "quantization.log").read_text(errors="replace")


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{file} has no heading for #{anchor}"


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_docs_name_every_public_name_metric_entry_and_stored_field():
    stored = [
        value
        for module in (recording, durations)
        for value in vars(module).values()
        if hasattr(value, "__struct_fields__")
    ]
    pages = {
        "api": graphprof.__all__,
        "metrics": graphprof.load(ROOT / "tests" / "fixtures" / "format-1.json").totals,
        "discovery": ENTRIES,
        "formats": [field for record in stored for field in record.__struct_fields__],
    }
    for page, names in pages.items():
        text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
        assert [name for name in names if not re.search(rf"`{name}\b", text)] == []
