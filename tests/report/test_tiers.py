"""How often the ranking is wrong, over seeded simulations of campaigns that take turns."""

import numpy as np
import pytest

from bench.report.ranking import remarks
from support.results import findings_of, made_up
from support.simulation import DRIFTS, share_found, share_split, tiers_of_campaigns


@pytest.mark.parametrize("drift", DRIFTS)
@pytest.mark.parametrize("n_cases", [2, 3, 5, 10, 20])
def test_equal_cases_are_seldom_ranked_apart(n_cases, drift):
    assert share_split(n_cases, 0.03, DRIFTS[drift]) <= 0.05


def test_two_equal_leaders_are_seldom_ranked_apart_among_slower_cases():
    campaigns = tiers_of_campaigns([1, 1, *np.linspace(0.95, 0.5, 10)], 0.03, DRIFTS["none"])
    assert np.mean([len(tiers[0]) == 1 for tiers in campaigns]) <= 0.05


@pytest.mark.parametrize(("noise", "repeats"), [(0.02, 3), (0.03, 5), (0.05, 8)])
@pytest.mark.parametrize("n_cases", [2, 5, 20])
def test_a_lead_of_15_percent_is_found(n_cases, noise, repeats):
    assert share_found(n_cases, noise, repeats) >= 0.9


def by_turns(*cases):
    for case in cases:
        for number, trial in enumerate(case.trials):
            trial.round = str(number)
    return findings_of(*cases)


def test_what_a_round_did_to_all_cases_hides_no_lead_if_they_took_turns():
    def cases():
        return made_up([115, 231, 57], loader="quick"), made_up([100, 200, 50], loader="slow")

    assert list(findings_of(*cases()).groups[0].ranks.values()) == ["1=", "1="]
    assert list(by_turns(*cases()).groups[0].ranks.values()) == ["1", "2"]


def test_one_wild_case_does_not_make_the_others_tie():
    steady = [made_up(np.array([100, 101, 99.5]) * scale, loader=f"times{scale}") for scale in (1, 1.1, 1.2)]
    [group] = by_turns(*steady, made_up([1, 4, 0.5], loader="wild")).groups
    assert [group.ranks[case.id] for case in steady] == ["3", "2", "1"]


def test_the_table_says_if_its_cases_ran_on_different_nodes_or_not_by_turns():
    def cases(*nodes, **fields):
        host = made_up([1]).host
        return [made_up([9, 10], loader=f"on_{node}", host=host | {"name": node}, **fields) for node in nodes]

    on_slurm = " ".join(remarks(findings_of(*cases("node1", "node2", job_id="7"))))
    assert all(words in on_slurm for words in ("node1; node2", "hardware.by_turns=true"))
    assert "did not take turns" in " ".join(remarks(findings_of(made_up([9, 10]), made_up([5, 6], "slow"))))
    assert "turns" not in " ".join(remarks(by_turns(made_up([9, 10]), made_up([5, 6], "slow"))))
