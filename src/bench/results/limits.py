"""Which of the machine's limits apply to a case, and how near it came to the lowest."""

from bench.results.schema import Result

_LIMITS = ("copy", "disk", "bus")
_LEAST_READ_SHARE = 0.5


def applying(result: Result) -> dict[str, float]:
    """Samples a second by the limit's name. The disk does not limit a case that reads mostly from the page cache."""
    metrics = result.metrics
    limits = {name: metrics[key] for name in _LIMITS if (key := f"{name}_limit_samples_per_sec") in metrics}
    if "disk" in limits:
        row_mb = metrics["host_disk_mb_per_sec"] / limits["disk"]
        delivered_mb = row_mb * sum(trial.samples for trial in result.trials)
        if sum(trial.metrics.get("disk_read_mb", 0) for trial in result.trials) < _LEAST_READ_SHARE * delivered_mb:
            del limits["disk"]
    return limits


def nearest(result: Result) -> tuple[str, float] | None:
    """The lowest limit that applies, and the case's rate as a share of it."""
    limits = applying(result)
    if not limits:
        return None
    name = min(limits, key=limits.__getitem__)
    return name, result.metrics["samples_per_sec"] / limits[name]
