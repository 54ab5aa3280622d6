"""Simulated campaigns that take turns, ranked as the report ranks them."""

import numpy as np

from bench.results.tiers import levels_of
from bench.results.turns import in_order

# The mean and the deviation of the machine's change of speed from one trial to the next.
DRIFTS = {"none": (0, 0), "wandering": (0, 0.02), "slowing": (-0.06, 0.005)}
SLIGHT_DRIFT = (0, 0.003)


def tiers_of_campaigns(true_rates, noise, drift, repeats=3, count=1000):
    rng, n_cases = np.random.default_rng(0), len(true_rates)
    turns = np.array([np.argsort(in_order(range(n_cases), number)) + number * n_cases for number in range(repeats)]).T
    for _ in range(count):
        machine = rng.normal(*drift, turns.size).cumsum()[turns]
        rates = np.array(true_rates)[:, None] * np.exp(machine + rng.normal(0, noise, turns.shape))
        yield levels_of(rates, paired=True).tiers()


def share_split(n_cases, noise, drift):
    """Of campaigns of equal cases, the share in which any two get different ranks."""
    return np.mean([len(tiers) > 1 for tiers in tiers_of_campaigns([1] * n_cases, noise, drift)])


def share_found(n_cases, noise, repeats):
    """Of campaigns in which one case is 15% faster than the rest, the share in which it alone ranks first."""
    campaigns = tiers_of_campaigns([1.15] + [1] * (n_cases - 1), noise, SLIGHT_DRIFT, repeats, count=400)
    return np.mean([tiers[0] == [0] for tiers in campaigns])
