import numpy as np
import pytest
import scipy.stats

from bench.metrics.warnings import of_case
from bench.report.terminal import print_results
from bench.results.tiers import levels_of
from support.results import findings_of, made_up


def table(capfd, *results):
    print_results(findings_of(*results))
    return capfd.readouterr().out


def test_cases_are_ranked_and_ties_are_marked(capfd):
    rates = {"slow": [10, 11, 12], "close": [990, 1030, 980], "best": [1000, 1050, 960]}
    out = table(capfd, *(made_up(own, loader=name) for name, own in rates.items()))
    assert [line.split()[:2] for line in out.splitlines() if line[:1].isdigit()] == [
        ["1=", "best"],
        ["1=", "close"],
        ["3", "slow"],
    ]


def test_cases_that_each_have_their_own_conditions_get_a_column_and_no_rank(capfd):
    heading, _, title, _, columns, *_ = (
        table(capfd, made_up([1, 2]), made_up([1, 2], cache="cold")).strip().splitlines()
    )
    assert ("cache" in heading, "cache" in columns, "batch" in heading) == (False, True, True)
    assert (title.startswith("Not ranked"), "#" in columns) == (True, False)


def test_names_are_not_read_as_markup(capfd):
    assert "[bold]x[/red]" in table(capfd, made_up([1], loader="[bold]x[/red]"))


def test_the_interval_and_the_ties_agree_with_scipy():
    rng = np.random.default_rng(0)
    for _ in range(50):
        first, second = rng.lognormal(5, 0.05, 3), rng.lognormal(5.1, 0.05, 3)
        chance = scipy.stats.ttest_rel(np.log(first), np.log(second)).pvalue
        assert (len(levels_of([first, second], paired=True).tiers()) == 1) == (chance > 0.035)
    metrics = made_up(first).metrics
    interval = np.exp(scipy.stats.ttest_1samp(np.log(first), 0).confidence_interval())
    assert [metrics["samples_per_sec_low"], metrics["samples_per_sec_high"]] == pytest.approx(interval)


def test_repeats_that_vary_by_over_a_tenth_earn_a_warning():
    quiet = {"other_cpus": 0}
    assert not of_case(made_up([100, 105, 95], metrics=quiet), "warm", "warm")
    assert "vary by 20%" in of_case(made_up([100, 120, 80], metrics=quiet), "warm", "warm")[0]
