import numpy as np
import pytest
import scipy.stats

from bench.results.comparison import changes
from support import QUICK
from support.results import TOO_SHORT, made_up, saved


def campaigns(slowdown, count=2000):
    """Ten cases of three repeats with 5% noise, twice. The first case is slowed."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        old, new = 10 ** rng.uniform(2, 6, (10, 1)) * rng.normal(1, 0.05, (2, 10, 3))
        new[0] *= 1 - slowdown
        yield changes(list(zip(old, new, strict=True)))


def test_identical_campaigns_seldom_raise_an_alarm():
    assert np.mean([any(change.verdict != "no clear difference" for change in found) for found in campaigns(0)]) <= 0.05


def test_a_slowdown_of_30_percent_is_found():
    assert np.mean([found[0].is_regression(0.05) for found in campaigns(0.3)]) >= 0.8


def test_one_case_gets_students_interval():
    old, new = [100, 104, 97], [80, 85, 79, 83]
    expected = np.exp(scipy.stats.ttest_ind(np.log(new), np.log(old)).confidence_interval())
    assert changes([(old, new)])[0].interval == pytest.approx(expected)


def test_sides_that_took_turns_get_the_interval_of_the_paired_test():
    old, new = [100, 204, 57], [80, 171, 44]
    expected = np.exp(scipy.stats.ttest_rel(np.log(new), np.log(old)).confidence_interval())
    assert changes([(old, new)], paired=True)[0].interval == pytest.approx(expected)


@pytest.mark.slow
def test_a_loader_that_was_slowed_on_purpose_is_flagged(mine, bench):
    common = ["loader=faulty", *QUICK, "repeats=3", "batch_size=500"]
    mine(*common, "loader.delay_ms=20", "hydra.sweep.dir=old").all_ok(1)
    mine(*common, "loader.delay_ms=60", "hydra.sweep.dir=new").all_ok(1)
    slower = bench("compare", "old", "new")
    assert (slower.status, "Regression: faulty is" in slower.out) == (1, True)
    assert "loader.delay_ms: 20 -> 60" in slower.out
    assert bench("compare", "old", "new", "--threshold", "90%").status == 0
    faster = bench("compare", "new", "old")
    assert (faster.status, "faster" in faster.out) == (0, True)


def test_cases_match_by_their_settings_and_one_that_broke_fails_the_gate(bench):
    def case(size, **fields):
        return made_up([size, size + 1], varied={"loader.chunk_size": size}, **fields)

    saved("old", [case(8), case(64, versions={"annbatch": "1"}), case(256)])
    saved("new", [case(256, status="invalid", reason="Wrong labels"), case(64, versions={"annbatch": "2"})])
    outcome = bench("compare", "old", "new")
    assert outcome.status == 1
    assert "no clear difference" in next(line for line in outcome.out.splitlines() if "chunk_size=64" in line)
    for line in (
        "Only in old: annbatch chunk_size=8",
        "version.annbatch: 1 -> 2",
        "chunk_size=256 is now invalid: Wrong labels",
    ):
        assert line in outcome.out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (made_up([1_001_825]), made_up([10_151]), "Use repeats=3"),
        (made_up([100]), made_up([100]), "Use repeats=3"),
        (made_up([1000, 3000]), made_up([400, 1100]), "seems 62% slower"),
        (made_up([100, 101]), made_up([900, 901], warnings=[TOO_SHORT]), "window was too short"),
        (made_up([100, 101], cache="cold"), made_up([900, 901]), "cache cold against warm"),
    ],
    ids=["a fall with one trial", "one trial", "a fall amid noise", "a short window", "unlike conditions"],
)
def test_a_gate_that_cannot_judge_does_not_pass(bench, old, new, words):
    saved("old", [old]), saved("new", [new])
    outcome = bench("compare", "old", "new")
    assert (outcome.status, words in outcome.out, "No significant" in outcome.out) == (1, True, False), outcome.out


def test_a_case_matches_whatever_its_automatic_setting_came_to(bench):
    for folder, came_to in ("old", 16), ("new", 32):
        cases = [made_up([100, 101], varied={"loader.preload_nchunks": asked}) for asked in (None, 8)]
        cases[0].conditions.loader_settings = {"preload_nchunks": came_to}
        saved(folder, cases)
    outcome = bench("compare", "old", "new")
    assert (outcome.status, "Only in" in outcome.out, "preload_nchunks: 16 -> 32" in outcome.out) == (0, False, True)


def test_wrong_input_is_refused(bench):
    saved("old", [made_up([1, 2])]), saved("other", [made_up([1, 2], loader="scdataset")])
    assert bench("compare", "old", "other").refused("No case is in both")
    assert bench("compare", "old", "old", "--threshold", "10").refused("10%")
