"""What is said of cases with a training step, for figures that a test chooses."""

import pytest

from bench.report.answers import answers
from bench.report.tables import tables
from bench.report.verdicts import job_line
from bench.results.metrics import summarised
from support.results import findings_of, in_place, made_up


def with_step(loader, rate, limit=1000, busy_cpus=1.0, memory_mb=500, mixing=1.0, cpus=None, **fields):
    metrics = {"model_limit_samples_per_sec": limit, "busy_cpus": busy_cpus, "job_memory_mb": memory_mb}
    metrics |= {"mixing": mixing, "epoch_repeat": 0, "store_size_mb": 100}
    result = made_up(
        rate if isinstance(rate, list) else [rate] * 3,
        loader,
        {"step_ms": 5, "hardware.cpus": cpus},
        metrics=metrics,
        **fields,
    )
    result.host = result.host | {"cpus": 16}
    return result


def said(*results):
    [answer] = answers(findings_of(*results))
    return answer.headline, {point.topic: point.text for point in answer.verdicts}


def test_among_cases_at_the_limit_the_cheapest_wins():
    results = [
        with_step("fastest", 999, busy_cpus=6),
        with_step("large", 990, busy_cpus=2, memory_mb=9000),
        with_step("twin", 980, busy_cpus=1.9),
        with_step("lean", 960, busy_cpus=1.5),
        with_step("slow", 600, busy_cpus=0.1),
        with_step("unshuffled", 995, busy_cpus=0.1, mixing=0.1),
        with_step("unsure", 995, busy_cpus=0.1, too_short=True),
    ]
    headline, points = said(*results)
    assert headline == "lean and twin keep the model busy at the same cost, at 960 to 980 samples/s."
    assert "unshuffled (mixes poorly)" in points["Busy"]
    assert points["Waiting"] == "It waits 40% with slow."
    [table] = tables(findings_of(*results))
    ranks = [tuple(row[:2]) for row in table.texts if row[0] != "-"]
    assert ranks == [("1=", "lean"), ("1=", "twin"), ("3", "large"), ("4", "fastest"), ("5", "slow")]
    assert ({"job memory", "busy CPUs"} <= set(table.columns), "memory" in table.columns) == (True, False)


def test_if_none_reaches_it_the_fastest_wins_and_the_gain_is_named():
    best = with_step("a", 800, busy_cpus=8)
    best.metrics["epoch_hours"] = 10
    headline, points = said(best, with_step("b", 500))
    assert headline == "No case keeps the model busy. With a it waits 20% of the time, at 800 samples/s."
    assert "up to 1.25 times as fast" in points["Model"]
    assert all(hours in points["Epoch"] for hours in ("10.0 h for the whole", "would take 8.0 h"))


def test_fewer_cpus_do_not_win_by_slowing_the_model():
    headline, points = said(with_step("a", 990, cpus=2), with_step("a", 499, limit=500, cpus=1))
    assert headline.startswith("a hardware.cpus=2 keeps the model busy,")
    assert "at only 50% of the highest rate" in points["Busy"]


@pytest.mark.parametrize(
    ("cache", "whole", "busy_cpus", "expected"),
    [
        ("out_of_core", 1000, 3, "3 CPUs and 5 GB"),
        ("warm", 1000, 2, "3 CPUs and 98 GB"),  # The rate holds only while the whole dataset stays in the page cache.
        ("warm", 1, 4.5, "5 CPUs and 5 GB"),  # Nothing held it to its CPUs.
    ],
)
def test_the_job_asks_for_all_that_the_rate_depends_on(cache, whole, busy_cpus, expected):
    result = with_step("a", 990, busy_cpus=busy_cpus, memory_mb=4000, cpus=3, cache=cache)
    result.dataset.whole_n_obs, result.conditions.device = whole * result.dataset.n_obs, "cuda"
    cpus, _, _, gigabytes, _ = expected.split()
    assert job_line(result).startswith(f"Ask for {expected} for each GPU")
    assert job_line(result).endswith(f"--cpus-per-gpu={cpus} --mem-per-gpu={gigabytes}G")


def test_trials_on_both_sides_of_busy_give_no_verdict_but_a_command():
    [answer] = answers(findings_of(with_step("direct", [1000, 140], arguments=["loader=direct"])))
    assert (
        answer.headline
        == "It is too noisy to tell whether direct keeps the model busy. It waits 0% to 100% of the time."
    )
    assert [point.command for point in answer.verdicts if point.topic == "Unsure"] == ["bench loader=direct repeats=37"]
    assert said(with_step("direct", [990]))[0].startswith("A single trial cannot tell")


def test_a_case_is_the_cheapest_only_if_no_other_could_be():
    lean, large = with_step("lean", 990, busy_cpus=2), with_step("large", 990, busy_cpus=6)
    assert said(lean, large)[0] == "lean keeps the model busy at the lowest cost, at 990 samples/s."
    assert said(lean, large, with_step("open", [999, 900, 950]))[0] == "lean keeps the model busy, at 990 samples/s."


def test_a_loader_that_keeps_its_rows_is_not_praised_for_its_later_epochs_alone():
    keeping = with_step("keeping", 990)
    for trial in keeping.trials:
        trial.metrics["first_epoch_samples_per_sec"] = keeping.metrics["first_epoch_samples_per_sec"] = 100
    keeping.metrics["epoch_hours"] = 6 / 3600
    headline, points = said(keeping, with_step("streaming", 500))
    assert headline.startswith("keeping keeps the model busy after the first epoch")
    assert points["Epoch"].endswith("The first epoch, with opening, takes 60 s.")
    assert points["Time"].startswith("For one epoch, streaming is the quickest")


def test_a_case_that_wins_the_job_by_needing_no_conversion_is_said_to_wait():
    slow, fast = with_step("slow", 600), with_step("fast", 990)
    slow.config["epochs"] = fast.config["epochs"] = 1
    fast.metrics["conversion_seconds"] = 50
    headline, points = said(in_place(slow), summarised(fast))
    assert headline == "For 1 epoch, slow is the quickest, at 10 s."
    assert points["Once running"] == "With slow the model waits 40% of the time, at 600 samples/s."
    assert points["Busy"] == "It is kept busy by fast."
