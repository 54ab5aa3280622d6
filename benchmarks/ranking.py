"""Are the verdicts true? Measure the noise of ten equal cases, and simulate campaigns and gates that have it.

python benchmarks/ranking.py [NOISE]    with a noise such as 0.05, it only simulates
"""

import sys
from pathlib import Path

import numpy as np
from harness import measure

from bench.results.claims import keeps_model_busy

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.simulation import DRIFTS, campaigns, gate_outcomes, share_found, share_split

SIZES = (2, 3, 5, 10, 20)


def measured_noise():
    results = measure("+copy=range(10)", "repeats=3", "-m")
    logs = np.log([[trial["metrics"]["samples_per_sec"] for trial in result["trials"]] for result in results])
    residuals = logs - logs.mean(axis=1, keepdims=True) - logs.mean(axis=0) + logs.mean()
    return np.sqrt((residuals**2).sum() / (len(logs) - 1) / (logs.shape[1] - 1))


def main(noise=None):
    noise = float(noise) if noise else measured_noise()
    print(
        f"A trial's noise: {noise:.1%}. Each figure is the worst of {len(DRIFTS)} drifts, with equal or unequal noise."
    )
    ways = [{"drift": drift, "unequal": unequal} for drift in DRIFTS.values() for unequal in (False, True)]
    for n_cases in SIZES:
        split = max(share_split(n_cases, noise=noise, count=1000, **way) for way in ways)
        found = min(share_found(n_cases, noise=noise, count=1000, **way) for way in ways)
        trials = [len(case.trials) for group in campaigns([1] * n_cases, noise) for case in group.cases]
        print(
            f"{n_cases} cases: {split:.1%} false leads, 15% found in {found:.0%}, {np.mean(trials):.1f} trials if equal"
        )
    for waiting in (0, 0.04, 0.06, 0.1, 0.2):
        verdicts = [keeps_model_busy(group.cases[0]) for group in campaigns([1 - waiting], noise, count=1000, limit=1)]
        shares = ", ".join(f"{verdict} {verdicts.count(verdict) / 1000:.1%}" for verdict in (True, False, None))
        print(f"A model that waits {waiting:.0%} is kept busy: {shares}")
    for gate_noise in (0.02, 0.05, 0.1, 0.16):
        for slowdown in (0, 0.2):
            outcomes = gate_outcomes(slowdown, gate_noise, count=4000)
            shares = ", ".join(f"{outcome} {share:.1%}" for outcome, share in outcomes.items())
            print(f"The gate at {gate_noise:.0%} noise, for a slowdown of {slowdown:.0%}: {shares}")


if __name__ == "__main__":
    main(*sys.argv[1:])
