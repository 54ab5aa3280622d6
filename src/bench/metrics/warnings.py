"""The warnings that go with a result, each with its cure."""

import math
import statistics
from collections.abc import Sequence

from bench.cells.source import Source
from bench.metrics.record import Record, Timing
from bench.results.claims import has_small_sample, large_enough_sample
from bench.results.schema import Result

_MOST_SPREAD = 0.10
_MOST_OTHER_CPUS = 0.25
_MOST_OTHER_SHARE = 0.10
_LEAST_OUT_OF_CORE_MB = 250  # The share of a smaller store that may be cached is less than the kernel reads ahead.
_LEAST_BATCH_READS = 20  # If one batch reads more of the store, reading ahead for one of its rows brings in others.


def of_timing(timing: Timing) -> list[str]:
    if not timing.too_short:
        return []
    return [
        "The window holds too few refills of the loader's buffer to trust the rate. Raise max_seconds or n_samples."
    ]


def of_batches(records: Sequence[Record], source: Source) -> list[str]:
    found = []
    if source.labels is not None and not any(len(record.labels) for record in records):
        found.append(
            "The loader delivered no labels, so it did less work than others. Add them, or set dataset.label=null."
        )
    if source.extras.keys() - records[0].samples.keys():
        found.append(
            "The loader delivered only the first attribute, so it did less work than others. Use a single one."
        )
    return found


def of_batch_size(records: Sequence[Record], batch_size: int, n_rows: int) -> list[str]:
    largest = max(record.sizes.max() for record in records)
    half_a_shard = n_rows // len(records) // 2  # In a small dataset, no batch may be full.
    if min(batch_size, half_a_shard) <= largest <= batch_size:
        return []
    return [f"The largest batch had {largest} rows, not batch_size={batch_size}. Use request.batch_size in the loader."]


def of_streaming(result: Result, row_mb: float) -> list[str]:
    for trial in result.trials:
        if trial.metrics.get("host_network_mb", math.inf) < trial.samples * row_mb / 2:
            return ["Most rows came from the loader's own cache, and not over the network. Use more rows."]
    return []


def least_n_obs(result: Result, row_mb: float, rows_held: int) -> int:
    """The rows with which a store can stand for one far larger than memory. `rows_held` are in the loader's buffers."""
    read_mb_per_row = statistics.median(trial.metrics.get("disk_read_mb", 0) / trial.samples for trial in result.trials)
    batch_read_mb = max(row_mb, read_mb_per_row) * min(result.config["batch_size"], result.dataset.n_obs)
    least_mb = max(_LEAST_OUT_OF_CORE_MB, _LEAST_BATCH_READS * batch_read_mb)
    least_rows = max(rows_held, math.ceil(least_mb / row_mb))
    step: int = 10 ** max(0, len(str(least_rows)) - 2)
    return least_rows if result.dataset.n_obs >= least_rows else least_rows + -least_rows % step


def of_sample_size(result: Result) -> list[str]:
    if not has_small_sample(result):
        return []
    key, value = large_enough_sample(result)
    return [
        f"{result.dataset.n_obs:,} rows are too few to stand for a dataset larger than memory. "
        f"Use {key}={value} or more."
    ]


def of_case(result: Result, cache_asked: str, cache_attempted: str) -> list[str]:
    found = []
    if (spread := result.metrics.get("samples_per_sec_spread", 0)) > _MOST_SPREAD:
        found.append(f"The repeats vary by {spread:.0%}. Raise repeats or max_seconds, or use a quieter machine.")
    others = max(trial.metrics.get("other_cpus", 0) for trial in result.trials)
    if others > max(_MOST_OTHER_CPUS, _MOST_OTHER_SHARE * int(result.host["cpus"])):
        found.append(
            f"Something else kept {others:.1f} of the CPUs busy. Stop it, or set hardware.exclusive=true on SLURM."
        )
    if len(nodes := dict.fromkeys(trial.node for trial in result.trials if trial.node)) > 1:
        found.append(f"Its trials ran on {' and '.join(map(str, nodes))}. If those are unlike, measure the case again.")
    if warning := _of_page_cache(result.conditions.page_cache, cache_asked, cache_attempted):
        found.append(warning)
    return found


def _of_page_cache(reached: str | None, asked: str, attempted: str) -> str | None:
    wanted = attempted if asked == "auto" else asked
    if reached == wanted:
        return None
    if reached == f"{wanted} (client)":
        return (
            "Only this client's cache was cold: the file server may have had the data in memory. "
            "Use hardware.stage_dir for a local disk."
        )
    if reached == "unconfirmed":
        if asked == "auto" and wanted != "out_of_core":
            return None
        return (
            f"page_cache={wanted} could not be confirmed, since disk reads are not counted here. "
            "Use a local disk on Linux."
        )
    if reached == "remote":
        if asked in ("auto", "asis"):
            return None
        return f"page_cache={asked} does nothing for a store that is streamed. Leave it out."
    cure = {
        "warm": "The store does not stay in memory, or the loader reads past it: use fewer rows, or page_cache=cold.",
        "cold": "Neither tmpfs nor what a loader maps or caches can be evicted: use more rows, on a disk.",
        "out_of_core": "Neither tmpfs nor a loader's own cache can be evicted: use more rows, on a disk, on Linux.",
    }
    return f"page_cache={wanted} was not reached: it was {reached}. {cure[wanted]}"
