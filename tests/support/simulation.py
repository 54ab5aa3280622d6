"""Simulated campaigns that take turns, measured and judged by the product's own rules."""

import numpy as np

from bench.plan.campaign import in_order
from bench.results.estimator import LEAST_ROUNDS, MOST_ROUNDS
from bench.results.gate import outcome_of
from bench.results.metrics import summarised
from bench.results.ranking import Group, comparison_of
from bench.results.schema import Result, Trial
from support.results import made_up

NOISE = 0.052  # Of a trial on the manual's machine, after taking out the rounds.
# The mean and the deviation of the machine's change of speed from one trial to the next.
DRIFTS = {"none": (0, 0), "wandering": (0, 0.01), "slowing": (-0.003, 0.003)}
STEEP_DRIFT = (-0.06, 0.005)
_UNDER_A_MODEL = {"model_limit_samples_per_sec": 1, "busy_cpus": 1}


def campaigns(true_rates, noise=NOISE, drift=(0, 0), repeats=None, count=400, unequal=False, limit=None):
    """Each as its group of cases, whose ids are their positions.

    With `unequal`, one case can be four times as noisy as another. `limit` is that of a model.
    """
    rng, template = np.random.default_rng(0), made_up([1], metrics=_UNDER_A_MODEL if limit else {})
    fields = dict(template) | {"until_sure": repeats is None}
    for _ in range(count):
        factors = 2 ** rng.uniform(-1, 1, len(true_rates)) if unequal else np.ones(len(true_rates))
        noises = noise * factors / np.sqrt(np.mean(factors**2))
        cases = [Result.model_construct(**fields | {"id": place, "trials": []}) for place in range(len(true_rates))]
        going_on, machine = range(len(cases)), 0
        for number in range(repeats or MOST_ROUNDS):
            for place in in_order(going_on, number):
                machine += rng.normal(*drift)
                metrics = {"samples_per_sec": true_rates[place] * np.exp(machine + rng.normal(0, noises[place]))}
                if limit:
                    metrics["model_limit_samples_per_sec"] = max(limit * np.exp(machine), metrics["samples_per_sec"])
                cases[place].trials.append(Trial.model_construct(metrics=metrics, round=str(number), warnings=[]))
            if number + 1 >= (repeats or LEAST_ROUNDS):
                group = Group("", list(map(summarised, cases)) if limit else cases, {}, {})
                unsure = {case.id for case in group.unsure}
                if not (going_on := [place for place in going_on if place in unsure]):
                    break
        yield group


def share_split(n_cases, **options):
    """Of campaigns of equal cases, the share in which any two get different ranks."""
    return np.mean([len(group.tiers) > 1 for group in campaigns([1] * n_cases, **options)])


def share_found(n_cases, **options):
    """Of campaigns in which one case is 15% faster than the rest, the share in which it alone ranks first."""
    return np.mean([group.ranks[0] == "1" for group in campaigns([1.15] + [1] * (n_cases - 1), **options)])


def gate_outcomes(slowdown, noise, threshold=0.1, repeats=8, count=1000):
    """The share of each outcome, for two builds that take turns. The defaults are those of the manual's recipe."""
    groups = campaigns([1, 1 - slowdown], noise, DRIFTS["wandering"], repeats, count, unequal=True)
    outcomes = [outcome_of(comparison_of(group.cases).ratio(1, 0), threshold) for group in groups]
    return {outcome: outcomes.count(outcome) / count for outcome in ("passed", "failed", "unknown")}
