"""The time of a whole job, and what is said of one epoch and of many. An epoch here has 6,000 rows."""

from pathlib import Path

import pytest

from bench.report.answers import answers, payback
from bench.results.metrics import summarised
from support import QUICK, counts, write
from support.results import findings_of, in_place, made_up


def three_ways(epochs=None):
    """One keeps its rows after a first epoch of 10 s, one streams in 4 s, and one takes 2 s after converting for 5."""

    def case(loader, rate, **metrics):
        return made_up([rate] * 3, loader, {"epochs": epochs}, metrics=metrics)

    keeping = in_place(case("keeping", 6000, first_epoch_samples_per_sec=600))
    return keeping, in_place(case("streaming", 1500)), case("converted", 3000, conversion_seconds=5)


@pytest.mark.parametrize(
    ("epochs", "seconds", "headline"),
    [
        (1, [10, 4, 7], "For 1 epoch, streaming is the quickest, at 4 s."),
        (3, [12, 12, 11], "For 3 epochs, converted is the quickest, at 11 s."),
        (100, [109, 400, 205], "For 100 epochs, keeping is the quickest, at 1.82 min."),
    ],
)
def test_with_epochs_cases_rank_by_the_time_of_the_job(epochs, seconds, headline):
    cases = three_ways(epochs)
    assert [case.metrics["job_seconds"] for case in cases] == pytest.approx(seconds)
    assert answers(findings_of(*cases))[0].headline == headline


def test_without_epochs_the_verdict_gives_both_ends_and_the_costs_follow_the_same_sum():
    found = findings_of(*three_ways())
    assert answers(found)[0].headline == (
        "For one epoch, streaming is the quickest, at 4 s. "
        "From about 4 epochs on, keeping is the fastest, at 6,000 samples/s."
    )
    assert payback(found.groups[0], found.measured[1]) == "only below 4 epochs, against keeping"


def test_a_leader_for_any_number_of_epochs_has_its_first_epoch_in_the_headline():
    keeping = in_place(made_up([5999, 6000, 6001], "keeping", metrics={"first_epoch_samples_per_sec": 600}))
    slow = in_place(made_up([99, 100, 101], "slow"))
    assert answers(findings_of(keeping, slow))[0].headline.endswith("at 6,000 samples/s after a first epoch at 600.")


def test_a_loader_that_is_measured_alone_has_its_first_epoch_in_the_headline():
    assert answers(findings_of(three_ways()[0]))[0].headline.endswith("runs at 600 samples/s.")


def test_a_sample_is_scaled_to_the_whole_but_for_its_start_and_only_if_its_rate_holds_there():
    cases = three_ways(epochs=2)
    for case in cases:
        case.dataset.whole_n_obs, case.conditions.holds_for_whole = 60_000, True
    for trial in cases[1].trials:
        trial.metrics["first_epoch_seconds"] = 4 + 3
    assert [summarised(case).metrics["job_seconds"] for case in cases] == pytest.approx([110, 83, 90])

    for case in cases:
        case.conditions.holds_for_whole = False
        del case.metrics["job_seconds"]
    [answer] = answers(findings_of(*map(summarised, cases)))
    assert (
        answer.headline
        == "keeping is the fastest, at 6,000 samples/s. The first epoch of keeping runs at 600 samples/s."
    )
    assert "page_cache=out_of_core" in answer.verdicts[0].text


def test_a_conversion_that_was_timed_once_decides_no_close_race():
    def ranks(*conversions):
        rates = [6000] * 3, [5000] * 3
        cases = [
            made_up(own, f"loader{own[0]}", {"epochs": 1}, metrics={"conversion_seconds": seconds})
            for own, seconds in zip(rates, conversions, strict=True)
        ]
        return list(findings_of(*cases).groups[0].ranks.values())

    assert (ranks(100, 105), ranks(100, 100), ranks(100, 150)) == (["1=", "1="], ["1", "2"], ["1", "2"])


@pytest.mark.slow
def test_a_loader_of_known_speed_gets_the_time_of_its_job(mine):
    settings = ["loader=clocked", "hardware=cpu", "n_samples=9000", "epochs=1,10", "-m"]
    results = mine(*QUICK, *settings).all_ok(2)
    assert [result["metrics"]["job_seconds"] for result in results] == pytest.approx([0.6, 6], abs=0.1)


@pytest.mark.slow
def test_the_copy_of_a_sample_is_no_conversion_if_the_whole_is_read_in_place(bench):
    write("a.h5ad", counts(400), compression="gzip")
    sample = ["dataset=files", "dataset.path=a.h5ad", "dataset.n_obs=100", "batch_size=10", "epochs=1"]
    in_h5ad, in_zarr = bench(*QUICK[1:], *sample, "loader=direct", "store=h5ad,zarr", "-m").all_ok(2)
    assert ("conversion_seconds" in in_h5ad["metrics"], in_h5ad["conditions"]["in_place"]) == (False, True)
    assert in_zarr["metrics"]["job_seconds"] > 4 * in_zarr["metrics"]["conversion_seconds"]


@pytest.mark.slow
def test_a_trial_in_which_numba_compiled_is_run_again_once(mine):
    [result] = mine(*QUICK, "repeats=2", "loader=compiling").all_ok(1)
    assert (Path("opened").read_text(), len(result["trials"])) == ("...", 2)
