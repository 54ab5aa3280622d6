"""The page as a reader meets it, in Chromium."""

import pytest

from bench.cli import main
from support import until
from support.browser import chromium_page, open_report
from support.results import made_up, saved

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of two campaigns: a sweep with a noisy point and a fast one that mixes poorly, and two loaders when cold."""
    rates = {None: [9000, 9100, 9200], 8: [150, 9000, 1200], 256: [20_000, 21_000, 22_000], 1024: [90_000, 91_000]}
    cases = [
        made_up(own, varied={"loader.chunk_size": size}, metrics={"mixing": 0.3 if size == 1024 else 1}, campaign="one")
        for size, own in rates.items()
    ]
    cases[0].conditions.loader_settings = {"chunk_size": 64}
    cases[2].warnings = ["Something else kept 1.0 of the CPUs busy."]
    cases[2].arguments = ["dataset=files", f"dataset.path='{'/a long path' * 12}/*.h5ad'"]
    cases.append(made_up([10**6], "brief", too_short=True, warnings=["It was brief."], campaign="one"))
    cases.append(made_up([], "broken", status="failed", reason="x" * 200, campaign="one"))
    cases += [made_up([70, 71], "direct", cache="cold", campaign=campaign) for campaign in ("two", "three")]
    cases.append(made_up([30, 31], "scdataset", cache="cold", campaign="two"))
    folder = tmp_path_factory.mktemp("report")
    saved(folder, cases)
    assert main(["report", str(folder)]) == 0
    with chromium_page(offline=True) as page:
        trouble = open_report(page, folder / "report.html")
        yield page
    assert not trouble


def column(table, title):
    return table.locator(f'tr:visible td[data-title="{title}"]').all_inner_texts()


def test_each_set_of_conditions_has_its_own_ranking_and_its_answer_is_first_in_it(report):
    warm, cold, _ = report.locator("#cases table").all()
    assert report.locator("#cases h3").all_inner_texts() == ["Cache warm", "Cache cold", "Without a rate"]
    assert column(warm, "#") == ["-", "-", "1", "2=", "2="]
    assert column(warm, "note") == ["window too short", "mixes poorly", "", "", ""]
    assert column(warm, "varied")[2:4] == ["chunk_size=256", "chunk_size=64 (auto)"]
    assert column(cold, "loader") == ["direct", "scdataset"]
    first, second = report.locator(".answer").all_inner_texts()
    assert "annbatch chunk_size=256 is the fastest that shuffles well" in first
    assert ("4 trials" in second, "the next, scdataset" in second) == (True, True)
    text = report.locator("body").inner_text()
    assert not [word for word in ("null", "_target_", "'\"'\"'", "projected)") if word in text]


def test_the_first_screen_has_the_cost_and_the_warnings_and_leads_to_the_others(report):
    answer = report.locator(".answer").first
    assert answer.bounding_box()["y"] + answer.bounding_box()["height"] < 700
    for words in ("of disk", "of memory", "Something else kept", "Limit", "page_cache=out_of_core"):
        assert words in answer.inner_text()
    report.get_by_role("link", name="2 have warnings").click()
    assert report.locator("#problems").bounding_box()["y"] == pytest.approx(0, abs=1)


def test_tables_sort_by_value_and_filter(report):
    table = report.locator("#cases table").first
    table.get_by_role("button", name="#").click()
    assert column(table, "#") == ["1", "2=", "2=", "-", "-"]
    table.get_by_role("button", name="samples/s").dblclick()
    assert column(table, "samples/s") == ["1,174", "9,100", "20,984", "90,499", "1,000,000"]
    report.get_by_role("searchbox").fill("ANNBATCH poorly")
    assert column(report.locator("#cases"), "samples/s") == ["90,499"]
    report.get_by_role("searchbox").fill("")
    table.get_by_role("button", name="samples/s").click()
    assert column(table, "samples/s")[0] == "1,000,000"


def test_a_sweeps_figure_shows_the_trials_and_marks_the_best_that_shuffles_well(report):
    figure = report.locator("#by-loader-chunk_size-cache-warm")
    trials, _, best = figure.evaluate("figure => figure.data")
    assert (len(trials["y"]), best["x"], best["y"]) == (11, ["256"], [pytest.approx(20_984, abs=1)])
    assert figure.locator(".xtick").all_text_contents() == ["8", "64 (auto)", "256", "1024"]
    assert (figure.locator(".errorbar").count(), figure.get_by_text("best", exact=True).count()) == (0, 1)


def test_nothing_is_cut_off_on_a_phone(report):
    report.set_viewport_size({"width": 390, "height": 800})
    report.wait_for_function("[...document.querySelectorAll('.main-svg')].every(svg => svg.clientWidth <= 390)")
    beyond = """[...document.querySelectorAll("td, th, dd, pre, h2, input, .annotation, .legend")]
        .filter(one => one.getBoundingClientRect().right > 390).map(one => one.textContent)"""
    assert (report.evaluate("document.documentElement.scrollWidth"), report.evaluate(beyond)) == (390, [])
    report.set_viewport_size({"width": 1400, "height": 1000})


def test_the_page_and_its_figures_follow_a_dark_theme(report):
    def brightness(selector, style):
        # In one call, since a redraw replaces the element.
        colour = report.wait_for_function(
            "([selector, style]) => (one => one && getComputedStyle(one)[style])(document.querySelector(selector))",
            arg=[selector, style],
        ).json_value()
        return sum(map(int, colour.strip("rgb()").split(","))) / 3

    assert brightness("body", "backgroundColor") > 200 > 60 > brightness(".xtick text", "fill")
    report.emulate_media(color_scheme="dark")
    report.wait_for_function("document.querySelector('.figure').layout.paper_bgcolor !== '#ffffff'")
    until(
        lambda: brightness(".xtick text", "fill") > 200 < brightness("#ranking-cache-cold .point", "fill"), seconds=30
    )
    assert brightness("body", "backgroundColor") < 60 < 200 < brightness(".xtick text", "fill")
    assert brightness(".main-svg", "backgroundColor") < 60 < 200 < brightness("#ranking-cache-cold .point", "fill")
