"""The versions of `result.json` and `pending.json`. No other code knows of the earlier ones.

1  A case's rate is the median of its trials. A short window and a small sample are known only by their warnings.
   A first epoch is timed without the model. The earliest have neither `state` nor `collected`.
   They also lack the training job, `busy_cpus`, the data's `content`, and the digests in `versions`.
   A search's case with fewer CPUs is known only by its key, and generated data only by its seed.
   At first, a model on a CPU got the loader's own layout by default.
2  The rate is the geometric mean, and all of those are fields. `epochs` is a setting, and `repeats` may be null.
"""

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

from bench.results.metrics import summarised
from bench.results.schema import NO_JOB, SCHEMA_VERSION, Result
from bench.system.host import has_digest

_SHORT_WINDOW = "The window holds too few refills"
_SMALL_SAMPLE = re.compile(r"too few to stand for a dataset larger than memory\. Use dataset\.n_obs=(\d+)")
_FIRST_REPEATS = 3  # The default of version 1.
_LEAST_STORE_MB = 250  # To stand for a dataset larger than memory. What the buffers held was not saved.
# The settings that came after the first keys were made, each with the value at which a case is what it was then.
_ADDED_SETTINGS = (
    NO_JOB
    | dict.fromkeys(["epochs", "dataset.genes", "dataset.gene_key", "dataset.metadata", "loader.cache"])
    | dict.fromkeys(["loader.direct_io", "loader.in_memory", "loader.zarr_threads", "loader.zarr_concurrency"])
)


def upgrade(result: Result, *, is_pending: bool, has_job: bool) -> Result:
    """`has_job` says whether the case was submitted to SLURM."""
    if result.schema_version == SCHEMA_VERSION:
        return result
    if "state" not in result.model_fields_set:
        if is_pending:  # It was called "failed" until it had ended.
            result.state = "running" if result.started else "queued"
            result.status = result.reason = None
        result.collected = not has_job or result.overlapping_jobs is not None

    warnings = " ".join(result.warnings)
    for trial in result.trials:
        trial.too_short = _SHORT_WINDOW in warnings
        figures = trial.metrics
        if "cpu_seconds" in figures:
            figures.setdefault("busy_cpus", figures["cpu_seconds"] / trial.seconds)
        if "model_limit_samples_per_sec" in figures and (alone := figures.get("first_epoch_samples_per_sec")):
            figures["first_epoch_without_model_samples_per_sec"] = alone
            figures["first_epoch_samples_per_sec"] = min(alone, figures["samples_per_sec"])
    if found := _SMALL_SAMPLE.search(warnings):
        result.conditions.least_n_obs = int(found[1])
    elif (store_mb := result.metrics.get("store_size_mb")) and result.conditions.page_cache != "out_of_core":
        result.conditions.least_n_obs = math.ceil(result.dataset.n_obs * _LEAST_STORE_MB / store_mb)
    result.conditions.holds_for_whole = "epoch_hours" in result.metrics
    point, has_fewer_cpus, _ = result.key.partition("-cpus")
    result.fewer_cpus_than = point if has_fewer_cpus else None
    result.dataset.can_grow = {"seed", "n_obs"} <= result.config["dataset"].keys() and not result.config["dataset"].get(
        "path"
    )
    result.versions_are_exact = any(map(has_digest, result.versions.values()))
    result.config |= copy.deepcopy({key: value for key, value in NO_JOB.items() if key not in result.config})
    result.config["epochs"] = None
    if result.config["workload"].get("model") and result.conditions.layout == "sparse":
        result.conditions.default_output = "native"
    result.schema_version = SCHEMA_VERSION
    return summarised(result) if result.metrics else result


def upgrade_together(results: Sequence[Result]) -> None:
    """A result that lacks its data's `content` takes it from another of the same files."""
    contents = {result.dataset.fingerprint: result.dataset.content for result in results if result.dataset.content}
    for result in results:
        result.dataset.content = result.dataset.content or contents.get(result.dataset.fingerprint)


def as_first_keyed(settings: dict[str, Any]) -> dict[str, Any]:
    """A case's settings as the first release had them, so that it has the key by which any saved campaign knows it."""
    kept = {key: value for key, value in settings.items() if (key, value) not in _ADDED_SETTINGS.items()}
    return kept | {"repeats": settings["repeats"] or _FIRST_REPEATS}
