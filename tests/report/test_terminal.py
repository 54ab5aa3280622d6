from bench.metrics.warnings import of_case
from bench.report.terminal import print_results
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


def test_repeats_that_vary_by_over_a_tenth_earn_a_warning():
    quiet = {"other_cpus": 0}
    assert not of_case(made_up([100, 105, 95], metrics=quiet), "warm", "warm")
    assert "vary by 20%" in of_case(made_up([100, 120, 80], metrics=quiet), "warm", "warm")[0]
