"""Reports with several groups, heat maps and warnings, in one Chromium."""

import itertools
import re
from pathlib import Path

import pytest

from bench.cli import main
from bench.report.export import write_report
from bench.report.terminal import print_results
from support import QUICK, counts, write
from support.browser import chromium_page, open_report
from support.results import by_turns, findings_of, in_place, made_up, saved

pytestmark = pytest.mark.slow

BUSY = "Something else kept 1.0 of the CPUs busy."
CACHES = ["warm", "cold", "out_of_core", "asis", "remote"]
# Each text that is under 10 px, or reaches beyond its figure or the screen.
UNREADABLE = """() => [...document.querySelectorAll("body *:not(script, style)")].flatMap(one => {
    const words = [...one.childNodes].filter(node => node.nodeType === 3).map(node => node.data).join("").trim();
    const box = one.getBoundingClientRect(), svg = one.closest("svg");
    if (!words || !box.width || one.closest("#js-plotly-tester")) return [];
    const scale = svg ? Math.hypot(one.getScreenCTM().a, one.getScreenCTM().b) : 1;
    const frame = (svg ?? document.documentElement).getBoundingClientRect();
    const isCut = box.left < frame.left - 1 || box.right > frame.right + 1 || words.includes("[...]")
        || (svg && (box.top < frame.top - 1 || box.bottom > frame.bottom + 1));
    const size = scale * parseFloat(getComputedStyle(one).fontSize);
    return size < 9.9 || isCut ? [`${one.closest(".figure")?.id}: ${words} (${size} px)`] : [];
})"""


@pytest.fixture(scope="module")
def browser_page():
    with chromium_page(offline=True) as page:
        yield page


@pytest.fixture
def show(browser_page, tmp_path):
    """Opens the report of some cases."""
    trouble = []

    def opened(cases, width=1400, theme="light"):
        folder = tmp_path / str(len(trouble))
        saved(folder, cases)
        assert main(["report", str(folder)]) == 0
        browser_page.set_viewport_size({"width": width, "height": 900})
        browser_page.emulate_media(color_scheme=theme)
        trouble.append(open_report(browser_page, folder / "report.html"))
        return browser_page

    yield opened
    assert not any(trouble)


def case(rate, loader="annbatch", cache="warm", **varied):
    """A double underscore stands for the dot in a setting's name."""
    varied = {key.replace("__", "."): value for key, value in varied.items()}
    return made_up([rate, rate * 1.01, rate / 1.01], loader, varied, cache=cache)


def five_groups():
    return [
        case(rate * (9 - place), loader, cache, page_cache=cache)
        for place, cache in enumerate(CACHES)
        for loader, rate in (("annbatch", 1000), ("scdataset", 300))
    ]


def crowded():
    """A heat map, lines, long names, several groups and warnings."""
    grid = itertools.product([4, 16, 64, 256, 1024, 4096, 16384, 65536], [2, 8, 32, None])
    cases = [
        case(12_345 + 37 * size**0.5 * (n or 27), loader__chunk_size=size, loader__preload_nchunks=n)
        for size, n in grid
    ]
    for result in cases:
        result.conditions.loader_settings = {"preload_nchunks": result.varied["loader.preload_nchunks"] or 27}
    paths = [f"/scratch/a/long/way/down/to/the/folder/number/{number}" for number in range(3)]
    cases += [case(900, "other", loader__path=path, loader__mode=mode) for path in paths for mode in paths[:2]]
    for result in cases[:5]:
        result.warnings = [BUSY]
    for place, cache in enumerate(CACHES[:3]):
        for loader, rate in (("a_loader_of_our_own_with_a_long_name", 9000), ("scdataset", 400)):
            cases += [case(rate * size / (1 + place), loader, cache, loader__num_workers=size) for size in (1, 2, 8)]
    return [*cases, made_up([], "broken", status="failed", reason="It broke.")]


def joined(page):
    """The rates that each line and each heat map of a sweep joins."""
    traces = page.locator('.figure[id^="by-"], .figure[id^="map-"]').evaluate_all("all => all.flatMap(one => one.data)")
    lines = [trace["y"] for trace in traces if "lines" in trace.get("mode", "")]
    maps = [[rate for row in trace["z"] for rate in row if rate] for trace in traces if "z" in trace]
    return sorted(sorted(map(round, rates)) for rates in lines + maps)


def column(page, title, within="#cases"):
    return page.locator(f'{within} tr:visible td[data-title="{title}"]').all_inner_texts()


SWEEPS = {
    "each reached another cache": (
        [case(100, loader__chunk_size=8), case(200, cache="out_of_core", loader__chunk_size=64)],
        [],
    ),
    "one batch size reached another cache": (
        [case(100, batch_size=8), case(200, batch_size=64), case(300, cache="out_of_core", batch_size=512)],
        [[100, 200]],
    ),
    "the cache and the batch size": (
        [
            case(rate + size, cache=cache, page_cache=cache, batch_size=size)
            for cache, rate in (("warm", 100), ("cold", 200))
            for size in (8, 64)
        ],
        [[108, 164], [208, 264]],
    ),
    "the ranks and the batch size": (
        [case(100 * ranks + size, hardware__ranks=ranks, batch_size=size) for ranks in (1, 2) for size in (8, 64)],
        [[108, 164, 208, 264]],
    ),
}


@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_line_or_a_map_joins_only_cases_whose_conditions_are_alike_or_on_its_axes(show, sweep):
    cases, expected = SWEEPS[sweep]
    assert joined(show(cases)) == expected


def test_neither_the_costs_nor_a_figure_names_a_winner_of_a_tie(show):
    rates = {1: [950, 1020, 1100], 2: [900, 990, 1090], 4: [100, 101, 102]}
    cases = [made_up(own, varied={"loader.chunk_size": size}) for size, own in rates.items()]
    unranked, plain = made_up([890, 980, 1080], "blocky", metrics={"mixing": 0.1}), made_up([920, 1000, 1080], "plain")
    page = show([*cases, unranked, in_place(plain)])
    assert column(page, "#") == ["1=", "1=", "1=", "-", "4"]
    tie = "no clear gain: it ties with plain"
    assert column(page, "converting pays after", "#costs") == [tie, "no conversion", tie, tie, "never: plain is faster"]
    assert page.locator("#by-loader-chunk_size .textpoint").all_text_contents() == ["tied", "tied"]


def test_all_text_can_be_read_on_a_small_phone(show):
    page = show(crowded(), width=360)
    assert page.evaluate(UNREADABLE) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#batch-time .bartext:visible").count() >= 12
    assert page.evaluate("[...document.querySelectorAll('.legend .scrollbar')].every(bar => !bar.getBBox().height)")


def test_a_heat_map_and_its_note_hold_in_a_dark_theme(show):
    grid = [case(size * n, loader__chunk_size=size, loader__preload_nchunks=n) for size in (8, 64) for n in (2, 4)]
    page = show(grid, theme="dark")
    assert "Darker" not in page.locator("body").inner_text()
    [heat_map] = page.locator("#map-annbatch").evaluate("figure => figure.data")
    slowest, fastest = (sum(bytes.fromhex(colour[1:])) / 3 for _, colour in heat_map["colorscale"])
    assert slowest < fastest < 110 < 200 < sum(bytes.fromhex(heat_map["textfont"]["color"][1:])) / 3


def test_the_filter_finds_conditions_that_stand_above_a_table(show):
    page = show([*five_groups()[:4], case(5, "alone", "remote")])
    found = {}
    for words in (
        "cold",
        "cache cold scdataset",
        "page_cache=cold",
        "page_cache=cold batch_size=8",
        "cache remote",
        "device CPU",
        "GPU",
    ):
        page.get_by_role("searchbox").fill(words)
        found[words] = column(page, "samples/s"), len(column(page, "case", "#costs"))
    assert found == {
        "cold": (["8,000", "2,400"], 2),
        "cache cold scdataset": (["2,400"], 1),
        "page_cache=cold": (["8,000", "2,400"], 2),
        "page_cache=cold batch_size=8": ([], 0),
        "cache remote": (["5"], 1),
        "device CPU": (["9,000", "2,700", "8,000", "2,400", "5"], 5),
        "GPU": ([], 0),
    }
    assert (page.locator("#cases h3:visible").count(), page.get_by_text("No case has all").is_visible()) == (0, True)


def test_every_group_has_figures_and_a_saved_one_names_its_group_and_its_place(show):
    page = show(five_groups())
    names = []
    for cache, button in zip(CACHES, page.get_by_role("button", name="SVG").all(), strict=False):
        with page.expect_download() as pending:
            button.click()
        names.append(pending.value.suggested_filename)
        assert f"Cache {cache}, data tiny" in Path(pending.value.path()).read_text()
    assert names == [f"0{place}-ranking-cache-{cache}.svg" for place, cache in enumerate(CACHES, 1)]


def test_a_warning_names_every_case_that_has_it_and_the_campaign_of_a_pooled_one(show, capfd):
    cases = [made_up([10, 11], f"loader{number}", warnings=[BUSY], campaign="one") for number in range(5)]
    cases += [made_up([20, 21], "twice", campaign="one"), made_up([20, 21], "twice", campaign="two", warnings=[BUSY])]
    names = [*(f"loader{number}" for number in range(5)), "twice, in campaign two"]
    assert show(cases).locator("#problems dd", has_text=BUSY).locator("li").all_inner_texts() == names
    capfd.readouterr()
    print_results(findings_of(*cases))
    [markdown] = write_report(findings_of(*cases), Path("out"), ["markdown"])
    for text in capfd.readouterr().out, markdown.read_text():
        assert re.findall(r"^  - (.+)", text.rpartition(BUSY)[2], re.MULTILINE) == names


def test_an_automatic_setting_shows_the_value_that_was_chosen(show):
    cases = [
        case(300, page_cache="auto", hardware__device="auto", loader__chunk_size=None),
        case(100, page_cache="warm", hardware__device="cpu", loader__chunk_size=8),
    ]
    cases[0].conditions.loader_settings = {"chunk_size": 27}
    page = show(cases)
    assert column(page, "varied")[0] == "chunk_size=27 (auto) hardware.device=cpu (auto) page_cache=warm (auto)"
    assert not re.search(r"(?<!\()auto", page.locator("body").inner_text().replace("automatic", ""))


def test_one_wide_interval_does_not_push_the_other_rates_together(show):
    limit = {"copy_limit_samples_per_sec": 130_000}
    rates = {"steady": [127_000, 127_100], "noisy": [80_000, 160_000], "slow": [52_000, 53_000]}
    page = show([made_up(own, loader, metrics=limit) for loader, own in rates.items()])
    places = [point.bounding_box()["x"] for point in page.locator('.figure[id^="ranking"] .point').all()[:3]]
    assert max(places) - min(places) > 40


def test_after_back_the_filter_does_what_its_text_says(show):
    page = show(five_groups()[:4])
    page.get_by_role("searchbox").fill("page_cache=cold")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("document.querySelector('#cases input').value && document.querySelector('tr[hidden]')")
    assert column(page, "samples/s") == ["8,000", "2,400"]


def test_the_wait_for_a_batch_leaves_out_the_step(browser_page, mine):
    settings = ["loader=faulty", "step_ms=50", "batch_size=20", "n_samples=400", "hydra.sweep.dir=out"]
    [result] = mine(*QUICK, *settings).all_ok(1)
    assert not open_report(browser_page, "out/report.html")
    [trace] = browser_page.locator("#latency").evaluate("figure => figure.data")
    assert trace["x"][0] <= result["metrics"]["latency_p50_ms"] - 50
    assert "1 case from out." in " ".join(browser_page.locator("p.note").first.inner_text().split())


def test_a_sweep_of_the_batch_size_names_its_best_value(show):
    page = show(by_turns(*(case(rate, batch_size=size) for size, rate in {8: 100, 64: 300, 512: 200}.items())))
    assert "annbatch batch_size=64 is the fastest" in page.locator(".answer h2").first.inner_text()
    figure = page.locator("#by-batch_size")
    assert figure.locator(".textpoint").all_text_contents() == ["best"]
    assert figure.evaluate("figure => figure.data.at(-1).x") == [64]


def test_the_figure_by_page_cache_has_every_case_under_the_state_that_it_reached(show):
    states = {"auto": "warm", "warm": "warm", "cold": "cold"}
    cases = [case(100, "scdataset", reached, page_cache=asked) for asked, reached in states.items()]
    cases += [
        case(size, cache=states[asked], page_cache=asked, loader__chunk_size=size)
        for asked in states
        for size in (8, 64)
    ]
    figure = show(cases).locator('.figure[id^="by-page_cache"]')
    assert figure.locator(".scatterlayer .point").count() == len(cases)
    assert sorted(figure.locator(".xtick").all_text_contents()) == ["cold", "warm"]


def test_only_cases_that_did_not_take_turns_are_said_not_to_and_on_their_card_too(show):
    warm, cold = by_turns(case(9, "a"), case(5, "b")), [case(9, "a", "cold"), case(5, "b", "cold")]
    page = show([*warm, *cold])
    for part in ".answer", "#cases .table":
        assert ["did not take turns" in text for text in page.locator(part).all_inner_texts()] == [False, True]
    assert page.locator("body").inner_text().count("did not take turns") == 2


def test_cases_on_different_nodes_are_told_how_to_take_turns(show):
    host = made_up([1]).host
    cases = [made_up([9, 10], f"on_{node}", host=host | {"name": node}, job_id="7") for node in ("node1", "node2")]
    card = show(cases).locator(".answer")
    assert "node1; node2" in card.inner_text()
    assert "hardware.by_turns=true -m" in card.locator("pre").first.inner_text()


def test_the_command_at_scale_takes_enough_rows_if_there_are_so_many(browser_page, bench):
    [result] = bench(*QUICK, "hydra.sweep.dir=out").all_ok(1)
    assert not open_report(browser_page, "out/report.html")
    command = browser_page.locator('dt:text("At scale") + dd pre').inner_text().split()
    [larger] = bench(*command[1:]).all_ok(1)
    assert larger["dataset"]["n_obs"] > 10 * result["dataset"]["n_obs"]
    assert "too few to stand for" not in str(larger["warnings"])

    write("a.h5ad", counts())
    bench(*QUICK[1:], "dataset=files", "dataset.path=a.h5ad", "hydra.sweep.dir=own").all_ok(1)
    assert not open_report(browser_page, "own/report.html")
    assert "too small to tell" in browser_page.locator('dt:text("At scale") + dd').inner_text()


def test_the_ends_of_an_interval_cannot_be_read_in_one_unit_unless_they_are(show):
    rates = {"wide": [350, 1270], "usual": [10_000, 11_000, 12_000], "narrow": [50_000, 50_001, 50_002]}
    intervals = column(show([made_up(own, loader) for loader, own in rates.items()]), "95% interval")
    assert intervals == ["49,999-50,003", "8.75k-13.8k", "0.185-2,398,799"]


def test_with_epochs_the_table_and_the_first_figure_go_by_the_whole_job(show):
    converted = made_up([6000] * 3, "converted", {"epochs": 2}, metrics={"conversion_seconds": 20})
    page = show([converted, in_place(made_up([1000] * 3, "plain", {"epochs": 2}))])
    assert (column(page, "loader"), column(page, "whole job")) == (["plain", "converted"], ["12 s", "22 s"])
    bars = page.locator(".figure").first.evaluate("figure => figure.data.map(trace => trace.x)")
    assert bars == [pytest.approx(seconds) for seconds in ([0, 20], [6, 1], [6, 1])]


def test_files_with_the_same_genes_are_no_varied_setting(show):
    cases = [case(rate, loader, genes=f"/sent/{rate}/saved-genes.csv") for loader, rate in (("a", 9), ("b", 5))]
    for result in cases:
        result.conditions.job = "2,000 genes #abcdef"
    assert "saved-genes" not in show(cases).locator("#cases").inner_text()
