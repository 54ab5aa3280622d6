"""Is the ranking true? Measure ten equal cases, and simulate campaigns with the noise that they had."""

import sys
from pathlib import Path

import numpy as np
from harness import measure

from bench.results.tiers import levels_of

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.simulation import DRIFTS, share_found, share_split

SIZES = (2, 3, 5, 10, 20)


def main(*settings):
    results = measure("+copy=range(10)", "-m", *settings)
    rates = np.array([[trial["metrics"]["samples_per_sec"] for trial in result["trials"]] for result in results])
    logs = np.log(rates) - np.log(rates).mean(axis=1, keepdims=True)
    noise = np.sqrt(((logs - logs.mean(axis=0)) ** 2).sum() / (len(rates) - 1) / (rates.shape[1] - 1))
    medians, n_tiers = np.median(rates, axis=1), len(levels_of(rates, paired=True).tiers())
    print(f"Ten equal cases: {medians.max() / medians.min():.2f} times apart, in {n_tiers} tiers. Noise: {noise:.1%}")
    for name, drift in DRIFTS.items():
        shares = [share_split(n_cases, noise, drift) for n_cases in range(2, 21)]
        print(
            f"2 to 20 equal cases are ranked apart, with drift {name}: {np.mean(shares):.1%}, at most {max(shares):.1%}"
        )
    for repeats in (3, 5, 8, 12):
        shares = ", ".join(f"{share_found(n_cases, noise, repeats):.0%} among {n_cases}" for n_cases in SIZES)
        print(f"A lead of 15% is found with {repeats} repeats: {shares}")


if __name__ == "__main__":
    main(*sys.argv[1:])
