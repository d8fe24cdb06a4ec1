from helpers import AWKWARD_NAMES, Model, awkward_report, documented_pipeline, record


def visit(browser, report, tmp_path, script, **context):
    report.save(tmp_path / "report.html")
    return browser((tmp_path / "report.html").as_uri(), script, **context)


def names(page):
    return [label.removesuffix(" (Model)") for label in page.locator("tr.row span").all_text_contents()]


def test_names_stay_text_and_the_page_follows_the_colour_scheme(browser, tmp_path):
    def script(page):
        background = "getComputedStyle(document.body).backgroundColor"
        dark = page.evaluate(background)
        page.click("#theme")
        return names(page), page.locator("script").count(), dark, page.evaluate(background)

    shown, scripts, dark, light = visit(browser, awkward_report(), tmp_path, script, color_scheme="dark")
    assert (shown[1:], scripts) == (AWKWARD_NAMES, 2)
    assert (dark, light) == ("rgb(20, 23, 28)", "rgb(255, 255, 255)")


def test_sorting_folding_searching_and_zooming(browser, tmp_path, clock):
    def script(page):
        assert "3.50 s" in page.inner_text("#cards")
        assert page.locator("#graph rect").count() == 5
        page.click("#collapse")
        assert names(page) == ["Model", "model_b", "model_c", "model_d"]
        page.click("th >> text=Total %")
        assert names(page) == ["Model", "model_b", "model_d", "model_c"]
        page.locator("tr.row button").nth(2).click()
        assert names(page) == ["Model", "model_b", "model_d", "model_a", "model_c"]
        page.fill("#search", "MODEL_C")
        assert names(page) == ["Model", "model_c"]
        assert page.locator("#flame div").count() == 6
        page.click("#flame >> text=model_d")
        return [bar.evaluate("bar => parseFloat(bar.style.width)") for bar in page.locator("#flame div").all()]

    widths = visit(browser, record(documented_pipeline(clock), clock), tmp_path, script)
    assert [round(width) for width in widths] == [100, 100, 91]


def test_5000_nodes_put_few_elements_on_the_page(browser, tmp_path, clock):
    groups = {f"g{g}": Model(clock, **{f"g{g}m{m}": Model(clock, 0.001) for m in range(99)}) for g in range(50)}

    def script(page):
        page.click("#expand")
        page.evaluate("document.querySelector('#scroller').scrollTop = 1e9")
        page.wait_for_selector("tr.row >> text=g49m98")
        return page.inner_text("#count"), page.locator("*").count()

    count, elements = visit(browser, record(Model(clock, **groups), clock), tmp_path, script)
    assert count == "5,001 of 5,001 rows"
    assert elements < 2500
