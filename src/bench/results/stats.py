"""Statistics across trials. Rates are compared on a log scale, since their noise is proportional."""

import statistics
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtr, stdtrit

from bench.results.schema import Result, Trial


def summarise(trials: Sequence[Trial]) -> dict[str, float]:
    """The median of each metric, and the spread and 95% interval of the rate if there are several trials."""
    names = dict.fromkeys(name for trial in trials for name in trial.metrics)
    summary = {name: statistics.median(t.metrics[name] for t in trials if name in t.metrics) for name in names}
    rates = [trial.metrics["samples_per_sec"] for trial in trials]
    if len(rates) > 1:
        logs = np.log(rates)
        margin = stdtrit(len(logs) - 1, 0.975) * logs.std(ddof=1) / np.sqrt(len(logs))
        summary["samples_per_sec_low"] = float(np.exp(logs.mean() - margin))
        summary["samples_per_sec_high"] = float(np.exp(logs.mean() + margin))
        summary["samples_per_sec_spread"] = statistics.stdev(rates) / statistics.mean(rates)
    return summary


def pooled(results: Sequence[Result]) -> Result:
    """Several measurements of one case as one, with all their trials. It is ok only if they all are."""
    if failed := next((result for result in results if result.status != "ok"), None):
        return failed
    trials = [trial for result in results for trial in result.trials]
    warnings = list(dict.fromkeys(warning for result in results for warning in result.warnings))
    return results[0].model_copy(
        update={"trials": trials, "metrics": results[0].metrics | summarise(trials), "warnings": warnings}
    )


def tied(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether Welch's test finds no difference at 5%. A single trial shows no noise, and so no tie."""
    if min(len(first), len(second)) < 2:
        return False
    logs = np.log(first), np.log(second)
    gap = abs(logs[0].mean() - logs[1].mean())
    variances = [sample.var(ddof=1) / len(sample) for sample in logs]
    if not sum(variances):
        return not gap
    freedom = sum(variances) ** 2 / sum(v**2 / (len(sample) - 1) for v, sample in zip(variances, logs, strict=True))
    return bool(2 * stdtr(freedom, -gap / np.sqrt(sum(variances))) > 0.05)
