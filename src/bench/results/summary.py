"""A case's figures from those of its trials, and from them the time of a whole job."""

import statistics
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from bench.config import MOST_EPOCHS
from bench.results.estimator import Estimate, centre, estimate
from bench.results.schema import Result, Trial

# These are rates, or follow from them. Any other metric may be 0, and a case has the median of its trials'.
_OF_SPEED = (
    "samples_per_sec",
    "us_per_sample",
    "mb_per_sec",
    "slowest_rank_samples_per_sec",
    "first_epoch_samples_per_sec",
    "first_epoch_seconds",
    "model_limit_samples_per_sec",
)
_ROUNDING = 1e-9


class Job(NamedTuple):
    """The seconds of each part of a job, on the whole dataset. The first epoch includes opening the loader."""

    converting: float
    first_epoch: float
    later_epochs: float


def summarised(result: Result) -> Result:
    """A copy with the figures of its trials. Those that no trial measures, such as the store's size, stay."""
    values_by_metric: dict[str, list[float]] = {}
    for trial in result.trials:
        for name, value in trial.metrics.items():
            values_by_metric.setdefault(name, []).append(value)
    metrics = result.metrics | {
        name: centre(values) if name in _OF_SPEED else statistics.median(values)
        for name, values in values_by_metric.items()
    }
    rate = estimate(result.rates)
    if rate.has_interval:
        metrics["samples_per_sec_low"], metrics["samples_per_sec_high"] = rate.low, rate.high
        metrics["samples_per_sec_spread"] = statistics.stdev(result.rates) / statistics.mean(result.rates)
    if computing := compute_share(result):
        metrics["compute_share"], metrics["wait_share"] = computing.value, 1 - computing.value
        if computing.has_interval:
            metrics["wait_share_low"], metrics["wait_share_high"] = max(0, 1 - computing.high), 1 - computing.low
    if result.conditions.holds_for_whole:
        metrics["epoch_hours"] = _whole_rows(result) / rate.value / 3600
    if result.config["epochs"] and has_job_time(result):
        metrics["job_seconds"] = job_seconds(result, result.config["epochs"])
    return result.model_copy(update={"metrics": metrics})


def pooled(results: Sequence[Result]) -> Result:
    """Several measurements of one case as one, with all their trials. It is ok only if they all are."""
    not_ok = [result for result in results if result.status != "ok"]
    if not_ok:
        return not_ok[0]
    together = {
        "trials": [trial for result in results for trial in result.trials],
        "warnings": list(dict.fromkeys(warning for result in results for warning in result.warnings)),
        "until_sure": any(result.until_sure for result in results),
    }
    return summarised(results[0].model_copy(update=together))


def compute_share(result: Result) -> Estimate | None:
    """The rate as a share of the model's limit, if there is one."""
    limits = [trial.metrics.get("model_limit_samples_per_sec") for trial in result.trials]
    shares = [rate / limit for rate, limit in zip(result.rates, limits, strict=True) if limit]
    return estimate(shares, until_sure=result.until_sure) if shares else None


def has_job_time(result: Result) -> bool:
    """A sample that was in memory says nothing of a whole dataset that would not be."""
    return bool(result.config["loader"]) and (not result.dataset.whole_n_obs or bool(result.conditions.holds_for_whole))


def jobs_of(result: Result, epochs: int) -> list[Job]:
    """A job of so many epochs, by each trial's figures."""
    converting = result.dataset.scale * result.metrics.get("conversion_seconds", 0)
    rows = _whole_rows(result)
    return [
        Job(converting, _first_epoch_seconds(result, trial), (epochs - 1) * rows / trial.metrics["samples_per_sec"])
        for trial in result.trials
    ]


def job_seconds(result: Result, epochs: int) -> float:
    return centre([sum(job) for job in jobs_of(result, epochs)])


def epochs_to_overtake(faster: Result, slower: Result) -> int:
    """The fewest epochs for which the case with the higher rate needs no more time than the other."""

    def is_ahead(epochs: int) -> bool:
        return job_seconds(faster, epochs) <= (1 + _ROUNDING) * job_seconds(slower, epochs)

    return bisect_left(range(MOST_EPOCHS), True, lo=1, key=is_ahead)


def _whole_rows(result: Result) -> float:
    return result.dataset.scale * result.dataset.epoch_rows


def _first_epoch_seconds(result: Result, trial: Trial) -> float:
    metrics, rows = trial.metrics, _whole_rows(result)
    rate = metrics["samples_per_sec"]
    if "first_epoch_samples_per_sec" in metrics:  # The loader keeps its rows, and pays for each of them in this epoch.
        return rows / metrics["first_epoch_samples_per_sec"]
    if "first_epoch_seconds" in metrics:
        return metrics["first_epoch_seconds"] + (rows - result.dataset.epoch_rows) / rate
    return metrics["open_seconds"] + metrics["first_batch_seconds"] + rows / rate
