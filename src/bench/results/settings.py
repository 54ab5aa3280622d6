"""Which settings set cases apart."""

from collections.abc import Sequence
from typing import Any

from bench.results.schema import Result, flatten

type Settings = dict[str, Any]

# These say how a campaign is run, not what is measured. A resumed campaign may change them.
OF_THE_CAMPAIGN = (
    "resume",
    "dry_run",
    "detach",
    "mlflow.tracking_uri",
    "mlflow.experiment",
    "lamin.instance",
    "lamin.project",
    "lamin.key",
)
_OF_THE_JOB = ("timeout_min", "mem_gb", "max_jobs", "setup", "account", "qos", "prepare_partition")
INCIDENTAL = frozenset([*OF_THE_CAMPAIGN, "data_dir", "timeout_seconds", *(f"hardware.{key}" for key in _OF_THE_JOB)])


def measured(result: Result) -> Settings:
    """What was asked for that bears on the figures, with the names of the loader, dataset and store."""
    asked = {
        key: value
        for key, value in flatten(result.config).items()
        if key not in INCIDENTAL and not key.endswith("_target_")
    }
    return {"loader": result.loader, "dataset": result.dataset.name, "store": result.conditions.store} | asked


def varying(cases: Sequence[Settings]) -> list[Settings]:
    """For each case, its settings that differ in others. A group's own count among cases with that choice of it."""

    def scope(case: Settings, key: str) -> tuple[str, object]:
        return key, case.get(key.partition(".")[0]) if "." in key else None

    values: dict[tuple[str, object], set[str]] = {}
    for case in cases:
        for key, value in case.items():
            values.setdefault(scope(case, key), set()).add(repr(value))
    return [
        {key: value for key, value in case.items() if key != "loader" and len(values[scope(case, key)]) > 1}
        for case in cases
    ]


def renamed(results: Sequence[Result]) -> list[Result]:
    """Named by what varies among these, which may come from several campaigns. The store is shown apart."""
    varied = varying([measured(result) for result in results])
    stores: dict[str, set[str]] = {}
    for result in results:
        stores.setdefault(result.loader, set()).add(result.conditions.store)
    return [
        result.model_copy(
            update={"varied": {k: v for k, v in own.items() if k != "store" or len(stores[result.loader]) > 1}}
        )
        for result, own in zip(results, varied, strict=True)
    ]
