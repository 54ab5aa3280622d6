"""A case's metrics: what each is called, how they follow from its trials', and from them the time of a whole job.

docs/methodology.md says how each is measured.
"""

import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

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


@dataclass(frozen=True)
class Metric:
    label: str
    unit: str = ""
    better: Literal["higher", "lower"] | None = None


METRICS = {
    "samples_per_sec": Metric("throughput", "samples/s", "higher"),
    "samples_per_sec_low": Metric("throughput, lower end of the 95% interval", "samples/s"),
    "samples_per_sec_high": Metric("throughput, upper end of the 95% interval", "samples/s"),
    "samples_per_sec_spread": Metric("spread of the trials"),
    "slowest_rank_samples_per_sec": Metric("throughput of the slowest rank", "samples/s", "higher"),
    "first_epoch_samples_per_sec": Metric("throughput of the first epoch, with opening", "samples/s", "higher"),
    "first_epoch_seconds": Metric("time for the first epoch, with opening", "s", "lower"),
    "job_seconds": Metric("time for the whole job", "s", "lower"),
    "mb_per_sec": Metric("throughput", "MB/s", "higher"),
    "us_per_sample": Metric("time for a sample", "µs", "lower"),
    "epoch_hours": Metric("time for one epoch of the whole dataset", "h", "lower"),
    "open_seconds": Metric("time to open", "s", "lower"),
    "first_batch_seconds": Metric("time to the first batch", "s", "lower"),
    "latency_p50_ms": Metric("batch latency, median", "ms", "lower"),
    "latency_p95_ms": Metric("batch latency, p95", "ms", "lower"),
    "latency_p99_ms": Metric("batch latency, p99", "ms", "lower"),
    "wait_p50_ms": Metric("wait for a batch, median", "ms", "lower"),
    "wait_p95_ms": Metric("wait for a batch, p95", "ms", "lower"),
    "wait_p99_ms": Metric("wait for a batch, p99", "ms", "lower"),
    "fetch_ms": Metric("fetch", "ms", "lower"),
    "transfer_ms": Metric("transfer", "ms", "lower"),
    "densify_ms": Metric("densify", "ms", "lower"),
    "model_limit_samples_per_sec": Metric("the model's limit", "samples/s"),
    "compute_ms": Metric("training step", "ms"),
    "compute_share": Metric("share of time computing", "", "higher"),
    "wait_share": Metric("share of time waiting for data", "", "lower"),
    "wait_share_low": Metric("share of time waiting for data, lower end of the 95% interval"),
    "wait_share_high": Metric("share of time waiting for data, upper end of the 95% interval"),
    "mixing": Metric("mixing", "", "higher"),
    "label_entropy_bits": Metric("label entropy", "bits", "higher"),
    "label_entropy_random_bits": Metric("label entropy of random batches", "bits"),
    "epoch_repeat": Metric("repetition between epochs", "", "lower"),
    "distinct_share": Metric("share of an epoch's rows that are not repeats"),
    "peak_memory_mb": Metric("peak memory", "MB", "lower"),
    "kept_mb": Metric("rows kept in memory", "MB", "lower"),
    "job_memory_mb": Metric("memory of the whole job", "MB", "lower"),
    "busy_cpus": Metric("CPUs kept busy", "", "lower"),
    "cpu_seconds": Metric("CPU time", "s"),
    "other_cpus": Metric("CPUs busy with other work", "", "lower"),
    "disk_read_mb": Metric("read from disk", "MB"),
    "bytes_read_per_byte": Metric("bytes read from disk for each byte delivered", "", "lower"),
    "host_network_mb": Metric("network, host-wide", "MB"),
    "gpu_utilization_percent": Metric("GPU utilisation", "%"),
    "peak_gpu_memory_mb": Metric("peak GPU memory", "MB", "lower"),
    "host_copy_mb_per_sec": Metric("the host's memory-copy limit", "MB/s"),
    "host_disk_mb_per_sec": Metric("the host's disk limit", "MB/s"),
    "host_bus_mb_per_sec": Metric("the limit of the bus to the GPU", "MB/s"),
    "bus_bytes_per_sample": Metric("a sample's size on the bus", "bytes", "lower"),
    "copy_limit_samples_per_sec": Metric("memory-copy limit", "samples/s"),
    "disk_limit_samples_per_sec": Metric("disk limit", "samples/s"),
    "bus_limit_samples_per_sec": Metric("bus limit", "samples/s"),
    "store_size_mb": Metric("store size", "MB", "lower"),
    "conversion_seconds": Metric("conversion time", "s", "lower"),
}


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
