import re
import runpy
from pathlib import Path

import pytest

from bench.campaign.tune.goal import Goal
from support import QUICK, need_module, results_in, runs_of
from support.browser import looked_at
from support.results import made_up

pytestmark = pytest.mark.slow

Search = need_module("bench.campaign.tune.study").Search

TUNE = ["tune", *QUICK, "repeats=2", "hydra.sweep.dir=out"]


def test_the_search_finds_a_smooth_peak_in_a_third_of_the_grid():
    points = [("a", {"x": 2**x, "y": 2**y}) for x in range(8) for y in range(8)]
    search, best = Search(points, seed=0), -99
    for _ in range(len(points) // 3):
        index = search.ask()
        best = max(best, score := -((index // 8 - 5) ** 2) - (index % 8 - 2) ** 2)
        search.tell(index, score)
    assert best >= -1


def test_every_loader_gets_a_turn_and_no_point_comes_twice():
    points = [("a", {"x": x, "store": store}) for x in range(5) for store in ("h5ad", None)] + [("b", {})]
    search = Search(points, seed=0)
    order = [search.ask() for _ in points]
    assert sorted(order) == list(range(11))
    assert 10 in order[:2]


def test_the_winner_keeps_to_the_limits_and_its_snippet_and_overrides_run(bench):
    grid = [
        "loader=scdataset",
        "store=h5ad",
        "loader.block_size=1,1024",
        "loader.fetch_factor=1",
        "loader.num_workers=0",
    ]
    outcome = bench(*TUNE, *grid, "tune.min_mixing=0.9")
    results = outcome.all_ok(5)
    measured = [(result["config"]["loader"]["block_size"], result["config"]["seed"]) for result in results]
    assert (measured[0], measured[3:]) == ((16, 0), [(1, 1), (1, 2)])  # The default first, and the finals last.
    assert len(runs_of(results[0]["campaign"])) == 5
    assert re.search(r"Its defaults gave [\d,]+ samples/s \(mixes poorly\), and its best [\d.]+ times", outcome.out)
    assert "page_cache=out_of_core" in outcome.out  # It was measured from memory.
    assert "block_size=1 is the only case that can be ranked" in Path("out/report.html").read_text()

    overrides, snippet = outcome.out.partition("Overrides:\n")[2].split("\nIn a training script:\n")
    Path("train.py").write_text(snippet)
    assert runpy.run_path("train.py", run_name="__main__")["x"].shape[1] == 1000
    assert bench(*overrides.split()).all_ok(1)[0]["config"]["loader"]["block_size"] == 1


def test_a_study_outlives_failures_takes_turns_and_resumes(mine):
    grid = ["loader=faulty", "loader.fault=null,segfault", "loader.delay_ms=0,40"]
    first = mine(*TUNE, *grid, "tune.budget_seconds=0.1")
    assert len(first.results) == 1
    done = [result for result in first.results if result["status"] == "ok"]

    outcome = mine(*TUNE, *grid, "resume=true")
    results = results_in("out")
    assert outcome.status == 1
    assert all(result in results for result in done)
    assert sorted(result["status"] for result in results[:4]) == ["failed", "failed", "ok", "ok"]
    assert [result["config"]["loader"]["delay_ms"] for result in results[4:]] == [0, 40, 40, 0]
    overrides, snippet = outcome.out.partition("Overrides:\n")[2].split("\nIn a training script:\n")
    assert "delay_ms" not in overrides
    assert "the search found nothing better" in outcome.out
    Path("train.py").write_text(snippet)
    assert runpy.run_path("train.py", run_name="__main__")["x"].shape[1] == 1000


def test_what_was_never_tried_is_named_and_nothing_is_called_the_fastest(bench):
    outcome = bench(*TUNE, "loader=annbatch,direct", "loader.preload_nchunks=16", "tune.budget_seconds=0.1")
    assert [(result["loader"], result["status"]) for result in outcome.results] == [
        ("annbatch", "ok"),
        ("direct", "skipped"),
    ]
    assert "direct: never tried" in outcome.out
    assert "tried 1 of 5 points" in outcome.out
    assert "Never tried: chunk_size=64,128,512,1024" in outcome.out
    assert "no time to confirm" in outcome.err
    assert "before this loader had a turn" in Path("out/report.html").read_text()


def test_every_loaders_defaults_come_first_and_one_round_of_finals_is_no_lack_of_time(mine):
    grid = ["loader=faulty,direct", "loader.delay_ms=20,40", "store=h5ad", "loader.block_size=4"]
    outcome = mine(*TUNE, *grid, "loader.buffer_size=4096", "repeats=1", "tune.finalists=1")
    results = outcome.all_ok(5)
    assert [(result["loader"], result["config"]["loader"].get("delay_ms")) for result in results[:2]] == [
        ("faulty", 0),
        ("direct", None),
    ]
    assert ("repeat_of" in results[-1], "no time" in outcome.err) == (True, False)


def test_a_point_that_comes_to_the_defaults_is_no_finalist_of_its_own(bench):
    outcome = bench(*TUNE, "loader=annbatch", "loader.chunk_size=256", "loader.preload_nchunks=32,64", "repeats=1")
    results = outcome.all_ok(5)
    came_to = [result["conditions"]["loader_settings"]["preload_nchunks"] for result in results]
    assert (came_to[0], sorted(came_to[:3]), sorted(came_to[3:])) == (64, [32, 64, 64], [32, 64])
    assert results[0]["key"] in {final["repeat_of"] for final in results[3:]}


@pytest.mark.parametrize(("wobble", "rounds"), [(0.001, 3), (0.5, 10)])
def test_finalists_are_measured_until_sure_and_a_tie_has_no_winner(mine, wobble, rounds):
    outcome = mine(
        *TUNE, "repeats=null", "loader=clocked", "hardware=cpu", "loader.name=a,b", f"loader.wobble={wobble}"
    )
    assert sum("repeat_of" in result for result in outcome.results) == 2 * rounds
    assert ("No point won" in outcome.out, "too noisy to tell" in outcome.out) == (True, rounds == 10)


def test_with_epochs_it_aims_at_the_whole_job_and_the_script_leaves_directs_choices_to_it(bench):
    sizes = ["loader.block_size=null", "loader.buffer_size=4096"]
    outcome = bench(*TUNE, "loader=direct", "store=h5ad", *sizes, "epochs=3")
    assert re.search(r"Its defaults gave [\d.]+ s for 3 epochs", outcome.out), outcome.out
    script = outcome.out.partition("In a training script:")[2]
    assert re.findall("block_size|buffer_size|threads|direct_io|in_memory", script) == ["buffer_size"]


def test_with_epochs_a_quicker_job_scores_higher_than_a_higher_rate():
    fast, quick = (
        made_up([rate], varied={"epochs": 1}, metrics={"conversion_seconds": seconds, "mixing": 1})
        for rate, seconds in ((6000, 100), (600, 1))
    )
    goal = Goal(budget_seconds=1, min_mixing=0, max_memory_mb=None, finalists=1)
    assert goal.score(quick) > goal.score(fast)


def test_a_resumed_search_with_another_grid_says_why_the_earlier_points_have_no_rank(mine):
    command = [*TUNE, "repeats=1", "loader=faulty"]
    mine(*command, "loader.delay_ms=1")
    mine(*command, "loader.delay_ms=2", "resume=true")
    text, _ = looked_at("out/report.html")
    assert ("of an earlier search" in text, "outside the limits" in text) == (True, False)


def test_a_memory_cap_that_no_point_keeps_gives_no_winner(mine):
    outcome = mine(*TUNE, "loader=faulty", "tune.max_memory_mb=1")
    assert outcome.status == 1
    assert "No point kept to the limits" in outcome.out
    assert "Overrides" not in outcome.out


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("tune.budget=5", "Did you mean budget_seconds?"),
        ("tune.min_mixing=2", "less than or equal to 1"),
        ("batch_size=8,16", "single"),
        ("page_cache=warm,cold", "differ in their cache"),
        ("step_ms=0,2", "differ in their step"),
    ],
)
def test_a_wrong_goal_is_refused(bench, setting, words):
    assert bench(*TUNE, setting).refused(words)
