"""The page in Chromium. Recordings are made on a fake clock, and a test waits for what it expects, never for a time."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    AWKWARD_NAMES,
    FakeClock,
    Model,
    Sleeper,
    awkward_report,
    documented_pipeline,
    record,
    run_in_fake_time,
)
from torch import nn

import graphprof


@pytest.fixture(scope="module")
def chromium(program):
    """Playwright leaves an event loop running on its thread, so all that uses it runs on a thread of its own."""
    playwright = pytest.importorskip("playwright.sync_api")
    path = program("chromium", "chromium-browser", "google-chrome")
    with ThreadPoolExecutor(1) as thread:
        driver = thread.submit(lambda: playwright.sync_playwright().start()).result()
        browser = thread.submit(driver.chromium.launch, executable_path=path, timeout=0).result()
        yield lambda job: thread.submit(job, browser).result()
        thread.submit(driver.stop).result()


@pytest.fixture
def visit(chromium, tmp_path):
    """`@visit(report)` runs the function below it on the report's page, which must raise and request nothing."""

    def on_page(report, width=1400, **options):
        report.save(tmp_path / "report.html")

        def job(browser, script):
            with browser.new_context(viewport={"width": width, "height": 900}, **options) as context:
                context.set_default_timeout(180_000)
                page, problems = context.new_page(), []
                page.on("pageerror", lambda error: problems.append(error.stack))
                page.on("request", lambda request: request.url.startswith("file") or problems.append(request.url))
                page.goto((tmp_path / "report.html").as_uri())
                script(page)
                assert not problems

        return lambda script: chromium(lambda browser: job(browser, script))

    return on_page


@pytest.fixture(scope="module")
def pipeline():
    clock = FakeClock()
    return record(documented_pipeline(clock), clock)


def wide(groups, members):
    clock = FakeClock()
    models = {
        f"g{g}": Model(clock, **{f"g{g}m{m}": Model(clock, 0.001) for m in range(members)}) for g in range(groups)
    }
    return record(Model(clock, **models), clock)


def names(page, rows="tr.row"):
    return [label.removesuffix(" (Model)") for label in page.locator(f"{rows} td:first-child").all_text_contents()]


def bars(page, id):
    return [" ".join(text.split()) for text in page.locator(f"#{id} button").all_inner_texts()]


def chart(page, id):
    """The name, lane, left edge and width of each bar, in percent."""
    script = (
        "b => [b.ariaLabel, b.offsetTop / 22, ...[b.style.left, b.style.width].map(x => Math.round(parseFloat(x)))]"
    )
    return [tuple(bar) for bar in page.locator(f"#{id} .bar").evaluate_all(f"bars => bars.map({script})")]


def sections(page):
    return page.locator("h2:visible").all_inner_texts()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_it_opens_on_the_costliest_stage(visit, pipeline):
    @visit(pipeline)
    def _(page):
        assert page.inner_text("#answer") == "The costliest stage is model_a, with 57% of the time."
        assert "3.50 s" in page.inner_text("#cards")
        assert bars(page, "stages") == [
            *("model_b 1.50 s 42.9%", "model_d 1.10 s 31.4%", "model_c 700 ms 20.0%"),
            *("the rest of Model 200 ms 5.7%", "model_a (shared) 2.00 s 57.1%"),
        ]
        assert bars(page, "ranking")[:2] == ["model_a 2.00 s 57.1%", "model_c 700 ms 20.0%"]
        assert "model_b 42.9% \xb7 1.50 s" in bars(page, "graph")
        assert "Net is the node's own work" in page.inner_text("#shares-section")
        assert page.locator("#ranking").bounding_box()["y"] < 400


def test_a_call_outside_the_runs_changes_no_share(visit, clock):
    model = Model(clock, 1, index=Model(clock, 1), rank=Model(clock, 2))
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.model_dependencies["index"].predict()
        model.predict()

    @visit(profiler.report())
    def _(page):
        assert bars(page, "stages") == ["rank 2.00 s 50.0%", "index 1.00 s 25.0%", "the rest of Model 1.00 s 25.0%"]
        assert [width for *_, width in chart(page, "flame")] == [100, 50, 25]
        assert names(page)[-1] == "index (Model), in no run"


def test_each_measure_has_its_own_shares_and_types_add_up(visit):
    model = nn.Sequential(nn.Embedding(1000, 10), nn.Linear(10, 30), nn.ReLU(), nn.Linear(30, 20))
    report = graphprof.summary(model, torch.tensor([[1, 2]]))

    @visit(report)
    def _(page):
        assert bars(page, "measures") == ["FLOPs", "Parameters"] and "Timeline" not in sections(page)
        share = report.table("types").to_dict()["flops_pct"][0]
        assert bars(page, "types")[0].startswith("Linear") and f" {share:.1f}%" in bars(page, "types")[0]
        page.click("#measures >> text=Parameters")
        assert bars(page, "stages")[0] == "0 10.0 k 91.3%"
        assert bars(page, "types") == ["Embedding 10.0 k 91.3%", "Linear 950 8.7%"]
        assert chart(page, "flame")[1] == ("0", 1, 0, 91)


def test_overlapping_calls_lie_side_by_side_and_weigh_what_was_waited_for(visit, clock):
    model = Sleeper(0, {**{name: Sleeper(0.4) for name in "abc"}, "slow": Sleeper(0.6)}, {"last": Sleeper(0.4)})
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, model.predict())

    @visit(profiler.report())
    def _(page):
        assert chart(page, "timeline") == [
            *(("Sleeper", 0, 0, 100), ("slow", 1, 0, 60), ("last", 1, 60, 40)),
            *(("a", 2, 0, 40), ("b", 3, 0, 40), ("c", 4, 0, 40)),
        ]
        assert page.locator(".unwaited").all_inner_texts() == [f"{name} (Sleeper)" for name in "abc"]
        assert chart(page, "flame") == [("Sleeper", 0, 0, 100), ("slow", 1, 0, 60), ("last", 1, 60, 40)]
        assert bars(page, "ranking") == ["slow 600 ms 60.0%", "last 400 ms 40.0%"]
        assert "a 0.0% \xb7 0" in bars(page, "graph") and "critical time" in page.inner_text("#shares-section")
        page.click("tr.row >> text=a (Sleeper)")
        assert "Median 400 ms" in page.inner_text("#selection") and "Critical total % 0.0" in page.inner_text(
            "#selection"
        )


def test_the_timeline_offers_the_median_and_the_slowest_run(visit, clock):
    model = Model(clock, 1, inner=Model(clock, 1))
    with graphprof.Profiler(model, clock=clock) as profiler:
        for model.seconds in (9, 1, 3):
            model.predict()

    @visit(profiler.report())
    def _(page):
        assert page.locator("option").all_inner_texts() == [
            "Median of 3 kept runs: 4.00 s",
            "Slowest of 3 kept runs: 10.0 s",
        ]
        assert chart(page, "timeline")[1] == ("inner", 1, 75, 25)
        page.focus("#run")
        press(page, "ArrowDown")
        assert chart(page, "timeline")[1] == ("inner", 1, 90, 10)
        assert page.locator("#axis span").all_inner_texts() == ["0 s", "2 s", "4 s", "6 s", "8 s"]


def test_a_focused_report_s_timeline_begins_with_its_root(visit, pipeline):
    @visit(pipeline.focus("model_d"))
    def _(page):
        assert chart(page, "timeline") == [("model_d", 0, 0, 100), ("model_a", 1, 9, 91)]


# For each edge, the boxes at its two ends and those that it passes through, found by walking along it on the screen.
EDGES = """paths => paths.map(path => {
    const boxes = [...document.querySelectorAll("#graph button")];
    const touched = (part, margin) => {
        const {x, y} = path.getPointAtLength(part * path.getTotalLength()).matrixTransform(path.getScreenCTM());
        const near = r => x > r.left - margin && x < r.right + margin && y > r.top - margin && y < r.bottom + margin;
        return boxes.filter(box => near(box.getBoundingClientRect())).map(box => box.firstChild.textContent);
    };
    const crossed = Array.from({length: 200}, (_, step) => touched(step / 200, -2)).flat();
    return [...touched(0, 2), ...touched(1, 2), ...crossed].join(" ");
})"""


@pytest.mark.parametrize("width", [900, 1400])
def test_edges_to_a_shared_model_pass_round_the_boxes_and_the_costly_root_is_bold(visit, clock, width):
    shared = Model(clock, 4)
    cheap = Model(clock, 1, x=Model(clock, 1))
    costly = Model(clock, 1, shared=shared, a=Model(clock, 2, shared=shared), b=Model(clock, 3, shared=shared))
    with graphprof.Profiler({"cheap": cheap, "costly": costly}, clock=clock) as profiler:
        cheap.predict()
        costly.predict()

    @visit(profiler.report(), width)
    def _(page):
        edges = page.locator("#graph path").evaluate_all(EDGES)
        assert sorted(edges) == ["a shared", "b shared", "cheap x", "costly a", "costly b", "costly shared"]
        assert sorted(page.locator("#graph path.marked").evaluate_all(EDGES)) == ["b shared", "costly b"]
        assert page.locator("#cards div").all_inner_texts() == ["18.0 s\nMedian of costly", "2.00 s\nMedian of cheap"]


def test_a_click_on_a_box_selects_that_node_and_no_other(visit, clock):
    model = Model(clock, 1, enc=Model(clock, 1), outer=Model(clock, 1, enc2=Model(clock, 3)))

    @visit(record(model, clock))
    def _(page):
        page.click("#collapse")
        page.click("#graph >> text='enc'")
        assert names(page, "tr[aria-selected=true]") == ["enc"] and page.input_value("#search") == ""
        assert page.locator(".bar[aria-selected=true]").all_inner_texts() == ["enc (Model)"] * 2
        assert page.locator("main [aria-pressed=true] .name").all_inner_texts() == ["enc"] * 3
        page.click("#graph >> text='enc2'")
        assert page.inner_text("#selection p") == "enc2 total time 3.00 s \xb7 50.0%"
        page.click("#reveal")
        assert names(page, "tr[aria-selected=true]") == names(page, "#current-row") == ["enc2"]
        page.click("#clear")
        assert page.locator("#selection").is_hidden() and not page.locator("[aria-selected=true]").count()


def test_no_panel_is_empty(visit, clock):
    lone = Model(clock, 1)
    with graphprof.Profiler(lone, clock=clock) as profiler:
        nothing = profiler.report()
        lone.predict()
    for report, expected in [
        (graphprof.summary(nn.Embedding(1000, 64), torch.tensor([[1, 2]])), ["Calls", "Notes"]),
        (graphprof.summary(nn.Sequential(nn.Flatten(), nn.Identity()), torch.ones(1, 2)), ["Calls", "Notes"]),
        (profiler.report(), ["Calls", "Notes"]),
        (nothing, ["Notes"]),
    ]:

        @visit(report)
        def _(page, expected=expected):
            assert sections(page) == expected
            assert not page.locator("select:visible, #measures:visible, #shares-section:visible").count()


def test_search_keeps_the_folds_and_its_rows_open(visit, pipeline):
    @visit(pipeline)
    def _(page):
        page.click("#collapse")
        page.click("th >> text=Total %")
        page.click("tr.row:has-text('model_d') i")
        before = ["Model", "model_b", "model_d", "model_a", "model_c"]
        assert names(page) == before
        page.fill("#search", "MODEL_B")
        assert names(page) == ["Model", "model_b"]
        page.click("tr.row:has-text('model_b') i")
        assert names(page) == ["Model", "model_b", "model_a"]
        page.fill("#search", "model_a")
        assert names(page) == ["Model", "model_b", "model_a", "model_d", "model_a"]
        page.fill("#search", "absent")
        page.focus("#scroller")
        press(page, "ArrowDown", "ArrowLeft", "ArrowRight", "Enter")
        assert page.inner_text("#count") == "0 found; 0 of 6 rows"
        page.fill("#search", "")
        assert names(page) == before


@pytest.mark.parametrize("id", ["flame", "timeline"])
def test_zoom_has_a_way_back(visit, pipeline, id):
    @visit(pipeline)
    def _(page):
        whole, section = chart(page, id), page.locator(f"#{id}-section")
        assert len(whole) == 6 and section.locator(".back").is_disabled()
        page.click(f"#{id} >> text=model_d")
        zoomed = chart(page, id)
        assert [(name, width) for name, _, _, width in zoomed] == [("Model", 100), ("model_d", 100), ("model_a", 91)]
        page.click(f"#{id} >> text=model_a")
        assert {width for *_, width in chart(page, id)} == {100}
        section.locator(".back").click()
        assert chart(page, id) == zoomed
        section.locator(".reset").click()
        assert chart(page, id) == whole

        box = page.locator(f"#{id}").bounding_box()
        page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 5)
        page.mouse.down()
        page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 5)
        page.mouse.up()
        assert chart(page, id)[1] == ("model_b", 1, 0, 100)
        press(page, "Backspace")
        assert chart(page, id) == whole


def test_every_control_works_by_keyboard(visit, pipeline):
    def tab_to(page, selector):
        for _ in range(60):
            press(page, "Tab")
            if page.locator(selector).first.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {selector}")

    @visit(pipeline)
    def _(page):
        for selector, keys, selected in [
            ("#stages button", ["Enter"], "model_b"),
            ("#ranking button", ["Space"], "model_a"),
            ("#timeline", ["ArrowDown", "ArrowRight", "Enter"], "model_c"),
            ("#graph button", ["Enter"], "Model"),
            ("#flame", ["ArrowDown", "ArrowRight", "ArrowDown", "ArrowUp", "Enter"], "model_d"),
        ]:
            tab_to(page, selector)
            press(page, *keys)
            assert page.inner_text("#selection b") == selected
        assert len(chart(page, "flame")) == 3
        press(page, "Shift+Tab", "Enter")  # Reset zoom, which gives the focus back to the chart.
        assert len(chart(page, "flame")) == 6 and page.evaluate("document.activeElement.id") == "flame"
        tab_to(page, "#collapse")
        press(page, "Enter")
        tab_to(page, "th button:text('Net %')")
        press(page, "Enter", "Escape")
        assert names(page) == ["Model", "model_c", "model_b", "model_d"] and page.locator("#selection").is_hidden()
        page.focus("#collapse")
        press(page, "Tab", "End", "ArrowRight", "ArrowRight", "Enter")
        assert page.inner_text("#selection b") == "model_a"
        press(page, "ArrowLeft", "ArrowLeft")
        assert names(page, "#current-row") == ["model_d"] and len(names(page)) == 4


def test_a_large_report_puts_few_elements_on_the_page_and_the_table_keeps_the_focus(visit):
    @visit(wide(50, 99))
    def _(page):
        page.click("#expand")
        press(page, "Tab", "Tab", "PageDown", "ArrowDown")
        assert names(page, "#current-row") == ["g0m19"]
        page.evaluate("document.querySelector('#scroller').scrollTop = 1e9")
        page.wait_for_selector("tr.row >> text=g49m98")
        assert page.evaluate("document.activeElement.id") == "scroller"
        for key, name in [("ArrowDown", "g0m20"), ("End", "g49m98")]:
            press(page, key)
            row, frame = page.locator("#current-row").bounding_box(), page.locator("#scroller").bounding_box()
            assert names(page, "#current-row") == [name]
            assert frame["y"] + 26 <= row["y"] <= frame["y"] + frame["height"] - row["height"]
        assert page.inner_text("#count") == "5,001 of 5,001 rows"
        assert page.locator("*").count() < 2500


def test_names_stay_in_view_in_a_narrow_window(visit):
    model = nn.Sequential(*(nn.Sequential(nn.Conv3d(2, 2, 1), nn.Identity()) for _ in range(2)))
    report = graphprof.summary(model, input_shape=(1, 2, 3, 3, 3), name="long_" * 40)
    for width in (900, 480):

        @visit(report, width)
        def _(page, width=width):
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            page.evaluate("document.querySelector('#scroller').scrollLeft = 1e9")
            name, last = (page.locator(f"tr.row td:{end}-child").nth(2).bounding_box() for end in ("first", "last"))
            assert 0 < name["x"] < 30 and name["width"] >= 200
            assert name["x"] + name["width"] <= last["x"] < last["x"] + last["width"] <= width


def test_printing_gives_all_rows(visit, program, tmp_path):
    @visit(wide(3, 60))
    def _(page):
        page.click("#collapse")
        page.pdf(path=tmp_path / "page.pdf")
        page.wait_for_selector("#count >> text='4 of 184 rows'")

    printed = subprocess.run([program("pdftotext"), tmp_path / "page.pdf", "-"], capture_output=True, text=True).stdout
    assert all(f"g{g}m{m} (Model)" in printed for g in range(3) for m in range(60))
    assert printed.count("Total %") >= printed.count("\f") - 1 > 1  # The header is on each sheet of the table.


def test_names_stay_text_and_the_page_follows_the_colour_scheme(visit):
    @visit(awkward_report(), color_scheme="dark")
    def _(page):
        assert names(page)[1:] == [name.replace("\n", "\\n") for name in AWKWARD_NAMES]
        for id in ("ranking", "graph"):
            assert "<script>alert(1)</script>" in page.locator(f"#{id} .name").all_text_contents()
        assert page.locator("script").count() == 2
        background = "getComputedStyle(document.body).backgroundColor"
        assert page.evaluate(background) == "rgb(20, 23, 28)"
        page.click("#theme")
        assert page.evaluate(background) == "rgb(255, 255, 255)"


def test_a_shared_stage_is_below_none_of_its_callers(visit, clock):
    shared = Model(clock, 4)
    model = Model(clock, a=Model(clock, 1, shared=shared), b=Model(clock, 2, shared=shared))

    @visit(record(model, clock))
    def _(page):
        assert bars(page, "stages") == ["b 6.00 s 54.5%", "a 5.00 s 45.5%", "shared (shared) 8.00 s 72.7%"]
        assert page.locator("#stages button").last.get_attribute("style").endswith("--depth:0")


def test_a_narrow_box_shows_a_figure_whole_or_not_at_all(visit, clock):
    model = Model(clock, 0.1)
    for index in range(5):
        model = Model(clock, 0.1, **{f"n{index}": model})

    @visit(record(model, clock), 900)
    def _(page):
        is_cut = "spans => spans.some(span => span.scrollWidth > span.clientWidth)"
        assert not page.locator("#graph .name + span").evaluate_all(is_cut)
