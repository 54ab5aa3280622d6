"""Which limits of the machine and of the model apply to a case, and how near it came to the lowest."""

from bench.results.schema import Result

_LIMITS = ("copy", "disk", "bus", "model")
_LEAST_READ_SHARE = 0.5  # The disk limits a case that reads at least this share of what it delivers from there.


def applying(result: Result) -> dict[str, float]:
    """The limits that apply to a case, in samples a second by their names."""
    limits = {}
    for name in _LIMITS:
        metric = f"{name}_limit_samples_per_sec"
        if metric in result.metrics:
            limits[name] = result.metrics[metric]
    if "disk" in limits and _reads_from_page_cache(result):
        del limits["disk"]
    return limits


def _reads_from_page_cache(result: Result) -> bool:
    row_mb = result.metrics["host_disk_mb_per_sec"] / result.metrics["disk_limit_samples_per_sec"]
    delivered_mb = row_mb * sum(trial.samples for trial in result.trials)
    read_mb = sum(trial.metrics.get("disk_read_mb", 0) for trial in result.trials)
    return read_mb < _LEAST_READ_SHARE * delivered_mb


def nearest(result: Result) -> tuple[str, float] | None:
    """The lowest limit that applies, and the case's rate as a share of it."""
    limits = applying(result)
    if not limits:
        return None
    name = min(limits, key=lambda name: limits[name])
    return name, result.metrics["samples_per_sec"] / limits[name]
