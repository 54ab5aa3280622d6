"""What one case's figures may be taken to show."""

from bench.results.schema import Result
from bench.waiting import BUSY_WAIT_SHARE

MIN_MIXING = 0.8  # From benchmarks/enough_mixing.py.
_MOST_EPOCH_REPEAT = 0.5


def has_short_window(result: Result) -> bool:
    """Such a rate may be wrong by any factor, so it supports no claim."""
    return any(trial.too_short for trial in result.trials)


def has_small_sample(result: Result) -> bool:
    """Whether its rows are too few to stand for a dataset larger than memory."""
    return result.dataset.n_obs < (result.conditions.least_n_obs or 0)


def has_model_limit(result: Result) -> bool:
    return "model_limit_samples_per_sec" in result.metrics


def keeps_model_busy(result: Result) -> bool | None:
    """Yes or no if the whole interval of the waiting says so, and otherwise None."""
    if "wait_share_low" not in result.metrics or has_short_window(result):
        return None
    if result.metrics["wait_share_high"] <= BUSY_WAIT_SHARE:
        return True
    return False if result.metrics["wait_share_low"] > BUSY_WAIT_SHARE else None


def has_unsure_waiting(result: Result) -> bool:
    """Whether it takes more trials to tell if the model is kept busy."""
    return has_model_limit(result) and not has_short_window(result) and keeps_model_busy(result) is None


def holds_beyond_memory(result: Result) -> bool:
    """Whether the rate is that of a dataset which is too large for the page cache."""
    cache = str(result.conditions.page_cache)
    if has_short_window(result) or (cache.startswith("out_of_core") and has_small_sample(result)):
        return False
    exceeds_memory = result.metrics.get("store_size_mb", 0) > float(result.host.get("memory_mb", "inf"))
    return cache.startswith(("out_of_core", "remote")) or (exceeds_memory and cache in ("cold", "asis"))


def shuffle_fault(result: Result, min_mixing: float) -> str:
    """Why a case does not shuffle well, or nothing if it does. A `min_mixing` of 0 accepts any order.

    Mixing alone is not enough: a pre-shuffled store that is read in order mixes well, but repeats its batches.
    """
    if not min_mixing:
        return ""
    if not result.config["shuffle"]:
        return "does not shuffle"
    if result.metrics.get("mixing", 1) < min_mixing:
        return "mixes poorly"
    return "repeats its batches" if result.metrics.get("epoch_repeat", 0) > _MOST_EPOCH_REPEAT else ""
