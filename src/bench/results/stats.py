"""Statistics across trials. Rates are compared on a log scale, since their noise is proportional."""

import statistics
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit  # The quantiles of Student's t, without the slow import of scipy.stats.

from bench.results.schema import Result, Trial

_SIGNIFICANCE = 0.05


def summarise(trials: Sequence[Trial]) -> dict[str, float]:
    """The median of each metric, and the spread and 95% interval of the rate if there are several trials."""
    values_by_metric: dict[str, list[float]] = {}
    for trial in trials:
        for name, value in trial.metrics.items():
            values_by_metric.setdefault(name, []).append(value)
    summary = {name: statistics.median(values) for name, values in values_by_metric.items()}
    if limit := summary.get("model_limit_samples_per_sec"):  # So that the figures that are shown together agree.
        summary["compute_share"] = summary["samples_per_sec"] / limit
        summary["wait_share"] = 1 - summary["compute_share"]
    rates = [trial.metrics["samples_per_sec"] for trial in trials]
    if len(rates) > 1:
        logs = np.log(rates)
        margin = stdtrit(len(logs) - 1, 1 - _SIGNIFICANCE / 2) * logs.std(ddof=1) / np.sqrt(len(logs))
        summary["samples_per_sec_low"] = float(np.exp(logs.mean() - margin))
        summary["samples_per_sec_high"] = float(np.exp(logs.mean() + margin))
        summary["samples_per_sec_spread"] = statistics.stdev(rates) / statistics.mean(rates)
    return summary


def pooled(results: Sequence[Result]) -> Result:
    """Several measurements of one case as one, with all their trials. It is ok only if they all are."""
    not_ok = [result for result in results if result.status != "ok"]
    if not_ok:
        return not_ok[0]
    trials = [trial for result in results for trial in result.trials]
    warnings = list(dict.fromkeys(warning for result in results for warning in result.warnings))
    metrics = results[0].metrics | summarise(trials)
    if "epoch_hours" in metrics:
        metrics["epoch_hours"] *= results[0].metrics["samples_per_sec"] / metrics["samples_per_sec"]
    return results[0].model_copy(update={"trials": trials, "metrics": metrics, "warnings": warnings})
