"""How often a verdict is wrong, over seeded simulations, and that the figures which stand together agree."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.results.claims import keeps_model_busy
from bench.results.gate import Side, judge
from bench.results.ranking import Race, comparison_of
from support.results import by_turns, findings_of, made_up
from support.simulation import DRIFTS, STEEP_DRIFT, campaigns, gate_outcomes, share_found, share_split

SIZES = [2, 3, 5, 10, 20]
RATES = st.lists(st.floats(1e-3, 1e9), min_size=1, max_size=10)


@pytest.mark.slow
@pytest.mark.parametrize("drift", [DRIFTS["wandering"], STEEP_DRIFT], ids=["wandering", "steep"])
@pytest.mark.parametrize("repeats", [None, 3])
@pytest.mark.parametrize("n_cases", SIZES)
def test_equal_cases_of_unequal_noise_are_seldom_ranked_apart(n_cases, repeats, drift):
    assert share_split(n_cases, drift=drift, repeats=repeats, unequal=True, count=1500 if repeats else 300) <= 0.05


def test_two_equal_leaders_are_seldom_ranked_apart_among_slower_cases():
    groups = campaigns([1, 1, *np.linspace(0.95, 0.5, 10)], count=300)
    assert np.mean([len(group.tiers[0]) == 1 for group in groups]) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("drift", ["wandering", "slowing"])
@pytest.mark.parametrize("n_cases", SIZES)
def test_a_lead_of_15_percent_is_found_at_the_defaults(n_cases, drift):
    assert share_found(n_cases, drift=DRIFTS[drift], unequal=True) >= 0.9


def test_a_case_that_is_far_behind_gets_only_three_trials():
    counts = np.array([[len(case.trials) for case in group.cases] for group in campaigns([1, 1, 0.3], count=100)])
    assert set(counts[:, 2]) == {3}
    assert counts[:, :2].mean() > 5


@pytest.mark.parametrize(("waiting", "wrong", "least_right"), [(0.04, False, 0), (0.06, True, 0), (0.2, True, 0.95)])
def test_the_verdict_on_waiting_is_seldom_wrong(waiting, wrong, least_right):
    verdicts = [keeps_model_busy(group.cases[0]) for group in campaigns([1 - waiting], limit=1)]
    assert verdicts.count(wrong) <= 0.05 * len(verdicts)
    assert verdicts.count(not wrong) >= least_right * len(verdicts)


@pytest.mark.parametrize(("noise", "repeats"), [(0.02, 8), (0.05, 8), (0.1, 8), (0.16, 8), (0.1, 3), (0.16, None)])
def test_the_gate_seldom_passes_twice_its_threshold_or_fails_an_unchanged_build(noise, repeats):
    assert gate_outcomes(0.2, noise, repeats=repeats, count=500)["passed"] < 0.05
    assert gate_outcomes(0, noise, repeats=repeats, count=500)["failed"] < 0.01


def test_at_the_usual_noise_the_gate_mostly_decides():
    assert min(gate_outcomes(0, 0.05)["passed"], gate_outcomes(0.2, 0.05)["failed"]) > 0.95


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(old=RATES, new=RATES, took_turns=st.booleans(), until_sure=st.booleans())
def test_each_rate_lies_in_its_interval_and_each_ratio_is_that_of_the_rates(old, new, took_turns, until_sure):
    cases = [made_up(rates, until_sure=until_sure) for rates in (old, new)]
    cases = by_turns(*cases) if took_turns else cases
    for case in cases:
        low, rate, high = (case.metrics.get(f"samples_per_sec{end}") for end in ("_low", "", "_high"))
        assert rate == pytest.approx(scipy.stats.gmean(case.rates))
        assert low <= rate <= high if len(case.rates) > 1 else low is high is None
    [judged] = judge(Side("old", cases[:1]), Side("new", cases[1:]), 0.1).cases
    before, after = (case.metrics["samples_per_sec"] for case in cases)
    assert judged.change.value == Race(cases).ratio(cases[1], cases[0]).value == after / before
    assert judged.change.low <= judged.change.value <= judged.change.high
    assert judged.outcome != "passed" or after / before >= 0.9


def test_intervals_and_ties_are_those_of_scipy():
    rng = np.random.default_rng(0)
    for _ in range(50):
        old, new = rng.lognormal(5, 0.05, 3), rng.lognormal(5.1, 0.05, 3)
        cases = [made_up(old), made_up(new)]
        own = np.exp(scipy.stats.ttest_1samp(np.log(old), 0).confidence_interval())
        assert [cases[0].metrics[f"samples_per_sec_{end}"] for end in ("low", "high")] == pytest.approx(own)
        for test in scipy.stats.ttest_ind, scipy.stats.ttest_rel:
            expected, comparison = test(np.log(new), np.log(old)), comparison_of(cases)
            assert comparison.ratio(1, 0)[1:3] == pytest.approx(np.exp(expected.confidence_interval()))
            assert (len(comparison.tiers()) == 1) == (expected.pvalue > 0.04)
            by_turns(*cases)


def test_what_a_round_did_to_all_cases_hides_no_lead_if_they_took_turns():
    def cases():
        return made_up([115, 231, 57], loader="quick"), made_up([100, 200, 50], loader="slow")

    assert list(findings_of(*cases()).groups[0].ranks.values()) == ["1=", "1="]
    assert list(findings_of(*by_turns(*cases())).groups[0].ranks.values()) == ["1", "2"]


def test_a_case_gains_no_lead_from_rounds_that_another_missed():
    left, stayed = by_turns(made_up([80, 80.1, 80], "left"), made_up([100, 100, 100.1, *[50] * 7], "stayed"))
    assert left.metrics["samples_per_sec"] > stayed.metrics["samples_per_sec"]
    assert Race([left, stayed]).ties(left, stayed)


def test_one_wild_case_does_not_make_the_others_tie():
    steady = [made_up(np.array([100, 101, 99.5]) * scale, loader=f"times{scale}") for scale in (1, 1.1, 1.2)]
    [group] = findings_of(*by_turns(*steady, made_up([1, 4, 0.5], loader="wild"))).groups
    assert [group.ranks[case.id] for case in steady] == ["3", "2", "1"]


def test_no_case_wins_while_a_noisy_one_further_down_could_be_ahead():
    race = Race(by_turns(*(made_up(rates) for rates in ([100, 100.2, 99.9], [95, 95.1, 94.9], [130, 125, 50]))))
    assert (len(race.leaders), race.is_open) == (3, True)
