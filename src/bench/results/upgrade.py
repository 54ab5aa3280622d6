"""The versions of `result.json` and `pending.json`. No other code knows of the earlier ones.

1  A case's rate is the median of its trials. A short window and a small sample are known only by their warnings.
   A first epoch is timed without the model. The earliest have neither `state` nor `collected`.
2  The rate is the geometric mean, and those two are fields. `epochs` is a setting, and `repeats` may be null.
"""

import math
import re

from bench.results.metrics import summarised
from bench.results.schema import SCHEMA_VERSION, Result

_SHORT_WINDOW = "The window holds too few refills"
_SMALL_SAMPLE = re.compile(r"too few to stand for a dataset larger than memory\. Use dataset\.n_obs=(\d+)")
_LEAST_STORE_MB = 250  # To stand for a dataset larger than memory. What the buffers held was not saved.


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
        if "model_limit_samples_per_sec" in figures and (alone := figures.get("first_epoch_samples_per_sec")):
            figures["first_epoch_without_model_samples_per_sec"] = alone
            figures["first_epoch_samples_per_sec"] = min(alone, figures["samples_per_sec"])
    if found := _SMALL_SAMPLE.search(warnings):
        result.conditions.least_n_obs = int(found[1])
    elif (store_mb := result.metrics.get("store_size_mb")) and result.conditions.page_cache != "out_of_core":
        result.conditions.least_n_obs = math.ceil(result.dataset.n_obs * _LEAST_STORE_MB / store_mb)
    result.conditions.holds_for_whole = "epoch_hours" in result.metrics
    result.config["epochs"] = None
    result.schema_version = SCHEMA_VERSION
    return summarised(result) if result.metrics else result
