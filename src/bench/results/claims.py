"""What a case's rate may be taken to show."""

from collections.abc import Sequence

from bench.results.needs import needs_of
from bench.results.schema import Result
from bench.waiting import BUSY_WAIT_SHARE

# Results are known by these words in their warnings, so saved ones depend on them.
SHORT_WINDOW = "The window holds too few refills"
SMALL_SAMPLE = "too few to stand for a dataset larger than memory"

MIN_MIXING = 0.8  # From benchmarks/enough_mixing.py.
_MOST_EPOCH_REPEAT = 0.5
_LEAST_SHARE_OF_FASTEST = 0.9


def has_short_window(result: Result) -> bool:
    """Such a rate may be wrong by any factor, so it supports no claim."""
    return _warns_of(result, SHORT_WINDOW)


def has_model_limit(result: Result) -> bool:
    return "model_limit_samples_per_sec" in result.metrics


def keeps_model_busy(result: Result) -> bool:
    return has_model_limit(result) and result.metrics["wait_share"] <= BUSY_WAIT_SHARE and not has_short_window(result)


def at_the_limit(results: Sequence[Result]) -> list[Result]:
    """Those of some comparable cases that keep the model busy, the cheapest first.

    A case that slows the model itself does not count, such as one with fewer CPUs for a model that runs on them.
    """
    fastest = max((result.metrics["samples_per_sec"] for result in results), default=0)
    as_fast = [result for result in results if result.metrics["samples_per_sec"] >= _LEAST_SHARE_OF_FASTEST * fastest]
    return sorted(filter(keeps_model_busy, as_fast), key=lambda result: (needs_of(result), result.metrics["busy_cpus"]))


def holds_beyond_memory(result: Result) -> bool:
    """Whether the rate is that of a dataset which is too large for the page cache."""
    cache = str(result.conditions.page_cache)
    exceeds_memory = result.metrics.get("store_size_mb", 0) > float(result.host.get("memory_mb", "inf"))
    is_from_storage = cache.startswith(("out_of_core", "remote")) or (exceeds_memory and cache in ("cold", "asis"))
    return is_from_storage and not has_short_window(result) and not _warns_of(result, SMALL_SAMPLE)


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


def _warns_of(result: Result, words: str) -> bool:
    return any(words in warning for warning in result.warnings)
