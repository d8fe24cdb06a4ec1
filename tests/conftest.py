import os
import shutil
import subprocess
import sys

import pytest
from helpers import FakeClock
from hypothesis import settings

from graphprof.patching.compilers import guarded_classes

# Before any test imports the frameworks, here or in a subprocess.
os.environ.update(
    HAYSTACK_TELEMETRY_ENABLED="False",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture(autouse=True)
def no_compiled_code():
    """Modules of a class that compiled code has seen are patched another way, so no test may leave any behind."""
    yield
    if guarded_classes():
        sys.modules["torch"].compiler.reset()


@pytest.fixture(scope="session")
def program():
    """Finds a system program. CI installs them all, so there a missing one is a failure."""

    def find(*names):
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
        return path

    return find


@pytest.fixture
def compile_latex(program, tmp_path):
    """Compiles a table with only the packages that its comment names. Gives the PDF's text and the log."""

    def run(table, options=""):
        needs = table.splitlines()[0].partition("Needs ")[2].replace("no package", "")
        source = f"\\documentclass[{options}]{{article}}{needs}\n\\begin{{document}}\n{table}\n\\end{{document}}\n"
        (tmp_path / "table.tex").write_text(source, encoding="ascii")
        for _ in range(2):  # longtable settles its widths on the second pass.
            command = [program("pdflatex"), "-interaction=nonstopmode", "-no-shell-escape", "table.tex"]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
            assert done.returncode == 0, done.stdout[-2000:]
        command = [program("pdftotext"), "-layout", "table.pdf", "-"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout, done.stdout

    return run


@pytest.fixture(scope="session")
def browser(program):
    playwright = pytest.importorskip("playwright.sync_api")
    path = program("chromium", "chromium-browser", "google-chrome")
    # Playwright leaves an event loop running on its thread, so it gets a thread of its own.
    from concurrent.futures import ThreadPoolExecutor

    def visit(url, script, **context):
        def job():
            with playwright.sync_playwright() as driver:
                chromium = driver.chromium.launch(executable_path=path)
                page, problems = chromium.new_context(**context).new_page(), []
                page.on("pageerror", lambda error: problems.append(str(error)))
                page.on("request", lambda r: r.url.startswith("http") and problems.append(f"asked for {r.url}"))
                page.goto(url)
                result = script(page)
                assert not problems
                return result

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(job).result()

    return visit
