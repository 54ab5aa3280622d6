"""Who is ranked with whom, and what may be said of the winner."""

import itertools
import re
import shlex
import statistics
from contextlib import redirect_stdout
from html import unescape
from io import StringIO
from pathlib import Path

import numpy as np
import pytest

from bench.report import export
from bench.report.answers import answers, payback
from bench.report.export import write_report
from bench.report.terminal import print_answer, print_results
from bench.results.ranking import Race
from bench.system.console import command_line
from support import SEEDS
from support.results import findings_of, in_place, made_up


def said(*results):
    """The only answer's headline, and its other lines by their topics."""
    [answer] = answers(findings_of(*results))
    return answer.headline, {point.topic: f"{point.text} {point.command}".strip() for point in answer.points}


def ranks(*results):
    [group] = findings_of(*results).groups
    return [group.ranks.get(result.id) or group.note(result) for result in results]


def changed(result, change):
    change(result)
    return result


UNLIKE = {
    "data": lambda result: setattr(result.dataset, "fingerprint", "other"),
    "job": lambda result: setattr(result.conditions, "job", "2,000 genes"),
    "device": lambda result: result.host.update(gpu="A GPU"),
    "processor": lambda result: result.host.update(cpu="Another"),
    "cache": lambda result: setattr(result.conditions, "page_cache", "cold"),
    "batch": lambda result: result.config.update(batch_size=64),
    "step": lambda result: result.config.update(step_ms=8.0),
    "epochs": lambda result: result.config.update(epochs=3) or result.metrics.update(job_seconds=1),
    "output": lambda result: result.config.update(output="dense"),
    "ranks": lambda result: result.config["hardware"].update(ranks=2),
}


@pytest.mark.parametrize("condition", UNLIKE)
def test_cases_that_differ_in_a_condition_are_answered_apart_and_it_is_named(condition):
    found = findings_of(made_up([10, 11]), changed(made_up([100, 110], loader="other"), UNLIKE[condition]))
    assert [group.title.split()[0] for group in found.groups] == [condition] * 2
    own = answers(found)[len(found.across_batch_sizes) :]
    assert [condition in answer.conditions.lower() and "only case" in answer.headline for answer in own] == [True] * 2


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([8, 8], [8, 8], True),
        ([8, 8], [4, 4], False),
        ([8], [4], True),
        ([8], [4, 16], True),
        ([8, 8], [4, 16], True),
    ],
)
def test_a_lead_needs_a_repeat_and_more_than_the_noise(first, second, expected):
    cases = made_up(first), made_up(second)
    assert Race(cases).ties(*cases) == Race(cases[::-1]).ties(*cases) == expected


def test_a_noisy_leader_does_not_tie_cases_that_differ_from_each_other():
    noisy, steady, slow = made_up([200, 1000, 4000], "noisy"), made_up([500, 501], "steady"), made_up([99, 100], "slow")
    assert Race([noisy, slow]).ties(noisy, slow)
    assert ranks(noisy, steady, slow) == ["1=", "1=", "3"]


def test_a_tie_has_no_winner_and_one_that_could_hide_a_lead_comes_with_the_command_that_settles_it():
    def cases(*rates):
        given = ["loader.chunk_size=8"], ["store=zarr", "repeats=3"]
        return [
            made_up(own, varied={"loader.chunk_size": size}, arguments=["dataset=tiny", *more])
            for own, size, more in zip(rates, (8, 64), given, strict=True)
        ]

    both = "annbatch chunk_size=8 and annbatch chunk_size=64"
    headline, points = said(*cases([1000, 1010, 1020], [1000, 1005, 1020]))
    assert headline == f"For one epoch and for many, {both} tie for the fastest, at 1,008 to 1,010 samples/s."
    assert (points["Lead"], "Unsure" in points) == ("None of those that tie is over 2% ahead of the others.", False)
    headline, points = said(*cases([1000, 1100, 1200], [900, 1000, 1100]))
    assert f"too noisy to tell which of {both} is the fastest" in headline
    assert points["Unsure"].endswith("bench dataset=tiny loader.chunk_size=8,64 store=auto,zarr repeats=13 -m")
    headline, points = said(*cases([1000], [10]))
    assert ("single trials cannot tell" in headline, points["Unsure"].endswith("repeats=5 -m")) == (True, True)


def test_the_command_for_two_loaders_gives_neither_a_value_that_only_the_other_takes(bench):
    direct = made_up([10, 15], "direct", {"loader.block_size": None})
    direct.conditions.loader_settings = {"block_size": 8}
    other = made_up([11, 14], "scdataset", arguments=["loader=scdataset", "loader.block_size=64"])
    command = shlex.split(said(direct, other)[1]["Unsure"].partition(" bench ")[2])
    assert "block_size=64" in bench(*command, "dataset=tiny", "dry_run=true").out
    assert "loader.block_size=64,8" in command


def test_a_case_from_two_campaigns_is_pooled_unless_the_code_differs():
    first, other = made_up([100, 101], campaign="one"), made_up([10, 11], "other", campaign="one")
    again = made_up([104, 105, 106], varied={"repeats": 5}, campaign="two")
    found = findings_of(first, other, again)
    assert [result.rates for result in found.measured] == [[100, 101, 104, 105, 106], [10, 11]]
    assert "the next, other" in said(first, other, again)[1]["Lead"]
    assert len(found.unpooled) == 3  # The CSV keeps a row for each.

    upgraded = made_up([200, 201], campaign="two", versions={"annbatch": "9"})
    names = [result.name for result in findings_of(first, upgraded).groups[0].cases]
    assert names == ["annbatch version.annbatch=9", "annbatch version.annbatch=0.3.1"]


def test_a_faster_case_that_shuffles_badly_is_passed_over_and_marked():
    cases = [
        made_up([900, 910], "blocky", metrics={"mixing": 0.3}),
        made_up([800, 810], "stale", metrics={"epoch_repeat": 1}),
        made_up([500, 510], "best"),
    ]
    assert ranks(*cases) == ["mixes poorly", "repeats its batches", "1"]
    headline, points = said(*cases)
    assert headline == "best is the only case that can be ranked: 505 samples/s."
    assert points["Passed over"] == "blocky gave 905 samples/s, but it mixes poorly."
    assert "best is the fastest that shuffles well" in said(*cases, made_up([5, 5.1], "slow"))[0]
    assert said(*cases[:2])[0].startswith("No case shuffles well. ")


def test_a_window_that_was_too_short_supports_no_claim():
    brief, steady = made_up([9840, 9850], "brief", too_short=True), made_up([100, 101], "steady")
    for cases in [brief, steady], [made_up([1, 1.1], "brief", too_short=True), steady]:
        headline, points = said(*cases)
        assert ranks(*cases) == ["window too short", "1"]
        assert (headline.startswith("steady is the only case that can be ranked"), "Lead" in points) == (True, False)
        assert "too short for brief" in points["Not ranked"]
    assert said(brief)[0] == "No rate can be trusted yet."


def test_a_searchs_report_goes_by_its_finals_and_not_by_a_lucky_first_trial():
    lucky, steady, unproven = made_up([900], "lucky"), made_up([500], "steady"), made_up([450], "rest")
    finals = [made_up([rate], own.loader, repeat_of=own.key) for own, rate in [(lucky, 300), (steady, 400)] * 2]
    found = findings_of(lucky, steady, unproven, *finals)
    [answer] = answers(found)
    assert (len(found.cases), answer.first.loader, answer.first.rates) == (3, "steady", [400, 400])
    assert found.groups[0].note(unproven) == "not a finalist"


def test_the_answer_has_the_winners_cost_warnings_and_distance_from_the_limit():
    costs = {"conversion_seconds": 600, "store_size_mb": 2300, "peak_memory_mb": 512, "copy_limit_samples_per_sec": 400}
    points = said(made_up([100, 100], metrics=costs, warnings=["The repeats vary."]))[1]
    assert points["Cost"] == "Converting to zarr_shuffled took 10 min, and 2.3 GB of disk. It used 512 MB of memory."
    assert (points["Warning"], "25% of the rate" in points["Limit"]) == ("The repeats vary.", True)


@pytest.mark.parametrize(
    ("fields", "projected"),
    [
        ({"cache": "warm"}, False),
        ({"cache": "cold"}, False),
        ({"cache": "asis", "metrics": {"store_size_mb": 1e6}}, True),
        ({"cache": "out_of_core"}, True),
        ({"cache": "remote"}, True),
        ({"cache": "out_of_core", "least_n_obs": 9000}, False),
    ],
)
def test_an_epoch_is_projected_only_from_a_rate_that_holds_at_that_size(fields, projected):
    least_n_obs = fields.pop("least_n_obs", None)
    result = made_up([100_000], arguments=["loader=annbatch", "page_cache=auto"], **fields)
    result.conditions.least_n_obs = least_n_obs
    assert ("17 min" in export.render(findings_of(result)).partition("<script>")[0]) == projected
    if not projected and not least_n_obs:
        assert said(result)[1]["At scale"].endswith("bench loader=annbatch page_cache=out_of_core")


def test_a_winner_that_holds_the_dataset_is_not_sent_to_a_case_that_would_be_skipped():
    result = made_up([100_000])
    result.conditions.holds_dataset = True
    assert said(result)[1]["At scale"].endswith("cannot read one that is larger.")


def test_converting_pays_once_the_time_saved_covers_it():
    converted, slow = made_up([6000] * 2, metrics={"conversion_seconds": 10}), made_up([1000] * 2, "slow")
    [group] = findings_of(
        converted, in_place(made_up([2000] * 2, "plain")), slow
    ).groups  # An epoch of 6,000 rows takes 1 s instead of 3.
    expected = ["5 epochs, against plain", "no conversion", "never: plain is faster"]
    assert [payback(group, result) for result in group.cases] == expected


def test_names_leave_out_what_a_group_shares_and_say_what_an_automatic_setting_came_to():
    cases = [
        made_up([rate], varied={"loader.preload_nchunks": size, "batch_size": batch, "max_seconds": batch})
        for batch in (64, 1024)
        for size, rate in ((None, 2), (8, 1))
    ]
    for case in cases:
        case.conditions.loader_settings = {"preload_nchunks": 64}
    found = findings_of(*cases)
    labels = [found.label(case, with_group=False) for case in found.groups[0].cases]
    assert labels == ["annbatch preload_nchunks=64 (auto)", "annbatch preload_nchunks=8"]


@pytest.mark.parametrize("path", ["'atlas/*.h5ad'", "'it\\'s $HOME `id`!'", '"a b"', "['a b','c']"])
def test_a_path_in_a_command_reads_back_as_it_was(path):
    line = command_line(["bench", f"dataset.path={path}"])
    assert shlex.split(line) == ["bench", f"dataset.path={path}"]
    assert ("$HOME" in path) == ("'\"'\"'" in line)  # Only single quotes keep a shell from expanding that.


def random_cases(rng):
    """Each has a loader of its own, so that it can be found in any text. Returns their conditions by that too."""
    cases, conditions = [], {}
    for number in range(rng.integers(2, 14)):
        rates = rng.choice([1000, 1100, 5000]) * rng.lognormal(0, rng.choice([0.01, 0.1, 1]), rng.integers(1, 5))
        mixing = {"mixing": rng.choice([1, 1, 1, 0.3])}
        result = made_up(rates, f"case{number}x", metrics=mixing, too_short=rng.random() < 0.15)
        conditions[result.loader] = (
            rng.choice(sorted(UNLIKE.keys() - {"epochs"})) if rng.random() < 0.2 else rng.choice(["", "cache"])
        )
        cases.append(changed(result, UNLIKE.get(conditions[result.loader], lambda _: None)))
    return cases, conditions


def rankings_in(text, row, between_tables):
    """For each table that has ranks, its rows' ranks and loaders."""
    return [found for table in re.split(between_tables, text) if (found := re.findall(row, table, re.MULTILINE))]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_headline_the_page_the_terminal_and_markdown_agree_and_never_rank_unlike_cases(seed, monkeypatch):
    monkeypatch.setattr(export, "FIGURES", [])
    rng = np.random.default_rng(seed)
    for _ in range(25):
        cases, conditions = random_cases(rng)
        found, by_loader = findings_of(*cases), {case.loader: case for case in cases}
        html, markdown = (file.read_text() for file in write_report(found, Path("out"), ["html", "markdown"]))
        with redirect_stdout(StringIO()) as printed:
            print_results(found)
            for answer in answers(found):
                print_answer(answer)
        terminal = printed.getvalue()

        tables = rankings_in(terminal, r"^(\d+=?|-) +(case\d+x)", "─+")
        assert tables == rankings_in(markdown, r"^\| (\d+=?|-) \| (case\d+x)", r"\| --- ")
        assert tables == rankings_in(html, r">(\d+=?|-)</td><td>(case\d+x)<", "<table")
        headlines = [unescape(line) for line in re.findall(r'class="answer.*?<h2>(.*?)</h2>', html, re.DOTALL)]
        headlines = headlines[sum(len(group.eligible) > 1 for group in found.across_batch_sizes) :]
        assert len(headlines) == len(set(conditions.values()))
        assert all(f"**{line}**" in markdown and f"\n{line}\n" in terminal for line in headlines)

        for table, headline in zip(tables, headlines, strict=False):  # Cases that are alone come last, with no table.
            [condition] = {conditions[loader] for _, loader in table}
            assert len(table) == [*conditions.values()].count(condition)
            ranked = [(rank, by_loader[loader]) for rank, loader in table if rank != "-"]
            leaders = [case.loader for rank, case in ranked if rank in ("1", "1=")]
            on_rates = headline.rpartition("For many epochs")[2].rpartition(" epochs on")[2]
            assert list(dict.fromkeys(re.findall(r"case\d+x", on_rates))) == leaders[:3]
            assert ("tie for" in on_rates or "too noisy" in on_rates) == (len(leaders) > 1)
            assert not any(case.trials[0].too_short for _, case in ranked)
            assert len({case.metrics["mixing"] for _, case in ranked}) <= 1
            for (rank, case), (later_rank, later) in itertools.combinations(ranked, 2):
                if rank == later_rank:
                    assert case.metrics["samples_per_sec"] >= later.metrics["samples_per_sec"]
                else:
                    assert statistics.geometric_mean(case.rates) >= statistics.geometric_mean(later.rates)
