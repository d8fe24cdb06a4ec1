"""The code in docs/frameworks.md and the LangChain example run."""

import shutil

import pytest
from mock_openai import serving
from test_docs import ROOT, code_of, run

# LlamaIndex would otherwise look for tiktoken's and NLTK's data.
PRELUDE = """
from llama_index.core import Settings
Settings.tokenizer, Settings.transformations = str.split, [lambda nodes: nodes]
"""


def test_the_code_on_the_page_runs(tmp_path, clock, monkeypatch):
    for package in ("langgraph", "haystack", "llama_index.core", "openai", "spacy"):
        pytest.importorskip(package)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(clock) as url:
        code = code_of(ROOT / "docs" / "frameworks.md").replace("http://127.0.0.1:8000/v1", url)
        (tmp_path / "page.py").write_text(PRELUDE + code, encoding="utf-8")
        printed = run("page.py", folder=tmp_path)
    for row in (
        "context (",
        "answer (",
        "prompt (PromptBuilder)",
        "embed_model (",
        "New tokens",
        "writer (",
        "ner (",
        "1,536 MACs",
    ):
        assert row in printed


@pytest.mark.download
def test_the_langchain_example(tmp_path):
    pytest.importorskip("langchain_huggingface")
    code = (ROOT / "examples" / "langchain_rag.py").read_text(encoding="utf-8")
    for whole, short in {'_tokens": 12': '_tokens": 2', "repeats=3": "warmup=0, repeats=1", "range(3)": "[1]"}.items():
        assert whole in code
        code = code.replace(whole, short)
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    shutil.copy(ROOT / "examples" / "rag.py", tmp_path)
    printed = run("example.py", folder=tmp_path)
    assert "Parameters: 179,941,825" in printed and "First item" in printed
