"""Make the README's picture, docs/page.png, from the HTML page of the pipeline in examples/rag.py.

Run `python -m docs.screenshot` in a clone, on an idle machine. It needs the `test` extra and Chromium.
"""

import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import graphprof
from examples.rag import QUESTION, Rag

WIDTH = 1200


def photograph(report):
    """The timeline and the graph."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 900}, color_scheme="light")
        page.set_content(report.render("page"))
        top, bottom = (page.locator(name).bounding_box() for name in ("#timeline-section", "#graph"))
        clip = {"x": 0, "y": top["y"] - 12, "width": WIDTH, "height": bottom["y"] + bottom["height"] - top["y"] + 24}
        image = Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True)))
    image.convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(
        Path(__file__).with_name("page.png"), optimize=True
    )


if __name__ == "__main__":
    photograph(graphprof.explain(Rag(), QUESTION))
