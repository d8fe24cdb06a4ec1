import re
import subprocess

import pytest
from helpers import Model, record


def printed(program, diagram, path, **options):
    """The page's width in inches, and its words."""
    diagram.save(path, **options)
    page = subprocess.run([program("pdftotext"), "-bbox", path, "-"], capture_output=True, text=True).stdout
    return float(re.search(r'<page width="([\d.]+)"', page)[1]) / 72, re.findall(r">([^<]+)</word>", page)


def test_a_pdf_fits_a_column_by_having_fewer_boxes(program, clock, tmp_path):
    program("dot")
    model = Model(clock, 1)
    for level in range(8):
        model = Model(
            clock, 1, **{f"inner{level}": model, **{f"side{level}{at}": Model(clock, 1 + at) for at in range(3)}}
        )
    diagram = record(model, clock).diagram(fold=False)
    width, words = printed(program, diagram, tmp_path / "column.pdf")
    assert width <= 3.26 and "inner7" in words and "drawn" in words
    full_width, all_words = printed(program, diagram, tmp_path / "whole.pdf", width=None)
    assert full_width > 7 and all_words.count("net") == 33 > words.count("net")
    with pytest.raises(ValueError, match="number of inches"):
        diagram.save(tmp_path / "none.pdf", width=0)
