"""The warnings that go with a result, each with its cure."""

import math
from collections.abc import Sequence

from bench.datasets.source import Source
from bench.metrics.record import Record
from bench.metrics.timing import Timing
from bench.results.schema import Result

_MOST_SPREAD = 0.10
_MOST_OTHER_CPUS = 0.25
_MOST_OTHER_SHARE = 0.10


def of_timing(timing: Timing) -> list[str]:
    cure = "Raise max_seconds or n_samples."
    return [f"The window holds too few refills of the loader's buffer to trust the rate. {cure}"] * timing.too_short


def of_batches(records: Sequence[Record], batch_size: int, source: Source) -> list[str]:
    found, n_obs = [], source.shape[0]
    if source.labels is not None and not any(len(record.labels) for record in records):
        found.append(
            "The loader delivered no labels, so it did less work than others. Add them, or set dataset.label=null."
        )
    if source.extras.keys() - records[0].samples.keys():
        found.append(
            "The loader delivered only the first attribute, so it did less work than others. Use a single one."
        )
    largest = max(record.sizes.max() for record in records)
    if largest > batch_size or largest < min(batch_size, n_obs // len(records) // 2):
        found.append(
            f"The largest batch had {largest} rows, not batch_size={batch_size}. Use request.batch_size in the loader."
        )
    return found


def of_streaming(result: Result, row_mb: float) -> list[str]:
    cached = any(trial.metrics.get("host_network_mb", math.inf) < trial.samples * row_mb / 2 for trial in result.trials)
    return ["Most rows came from the loader's own cache, and not over the network. Use more rows."] * cached


def of_case(result: Result, cache_asked: str, cache_attempted: str) -> list[str]:
    found = []
    if (spread := result.metrics.get("samples_per_sec_spread", 0)) > _MOST_SPREAD:
        found.append(f"The repeats vary by {spread:.0%}. Raise repeats or max_seconds, or use a quieter machine.")
    others = max(trial.metrics.get("other_cpus", 0) for trial in result.trials)
    if others > max(_MOST_OTHER_CPUS, _MOST_OTHER_SHARE * int(result.host["cpus"])):
        found.append(
            f"Something else kept {others:.1f} of the CPUs busy. Stop it, or set hardware.exclusive=true on SLURM."
        )

    state, wanted = result.conditions.page_cache, cache_attempted if cache_asked == "auto" else cache_asked
    if state == "cold (client)" and wanted == "cold":
        found.append(
            "Only this client's cache was cold: the file server may have had the data in memory. "
            "Use hardware.stage_dir for a local disk."
        )
    elif state == "unconfirmed":
        if cache_asked != "auto":
            found.append(
                f"page_cache={wanted} could not be confirmed, since disk reads are not counted here. "
                "Use a local disk on Linux."
            )
    elif state == "remote":
        if cache_asked in ("warm", "cold"):
            found.append(f"page_cache={cache_asked} does nothing for a store that is streamed. Leave it out.")
    elif state != wanted:
        cure = {
            "warm": "The store does not stay in memory: use a smaller dataset, or page_cache=cold.",
            "cold": "Neither tmpfs nor what a loader maps or caches can be evicted: use more rows, on a disk.",
        }
        found.append(f"page_cache={wanted} was not reached: it was {state}. {cure[wanted]}")
    return found
