"""Results of campaigns that never ran, with rates that a test chooses."""

import uuid
from pathlib import Path

from bench.results.findings import Findings
from bench.results.folder import CaseFolder
from bench.results.metrics import summarised
from bench.results.schema import Trial

_TEMPLATE = CaseFolder(Path(__file__).parents[1] / "released" / "v1" / "campaign" / "0").read()


def made_up(rates, loader="annbatch", varied=None, status="ok", metrics=None, cache="warm", too_short=False, **fields):
    """A recorded result, with these changes. It takes no time to open."""
    result = _TEMPLATE.model_copy(deep=True)
    usual = result.trials[0].metrics | {"open_seconds": 0, "first_batch_seconds": 0}
    trials = [
        Trial(
            samples=1,
            seconds=1,
            seed=0,
            basis="epochs",
            cycles=1,
            too_short=too_short,
            metrics=usual | {"samples_per_sec": rate} | (metrics or {}),
        )
        for rate in rates
    ]
    for key, value in (varied or {}).items():
        section, _, name = key.rpartition(".")
        (result.config[section] if section else result.config)[name] = value
    result.conditions.loader_settings, result.conditions.page_cache = {}, cache
    result.conditions.least_n_obs = None
    result.metrics = {name: result.metrics[name] for name in ("store_size_mb", "conversion_seconds")} | (metrics or {})
    changes = {"id": uuid.uuid4().hex, "key": uuid.uuid4().hex, "loader": loader, "varied": varied or {}}
    result.arguments = [f"loader={loader}"]
    result = result.model_copy(update=changes | {"status": status, "trials": trials, "warnings": []} | fields)
    return summarised(result) if status == "ok" else result.model_copy(update={"metrics": {}})


def in_place(result):
    """The same case, as if it needed no conversion."""
    result.conditions.in_place = True
    del result.metrics["conversion_seconds"]
    return summarised(result)


def by_turns(*cases):
    for case in cases:
        for number, trial in enumerate(case.trials):
            trial.round = str(number)
    return cases


def saved(root, results):
    folders = [CaseFolder(Path(root, str(number)).absolute()) for number in range(len(results))]
    for folder, result in zip(folders, results, strict=True):
        folder.path.mkdir(parents=True)
        folder.save(result)
    return folders


def findings_of(*results, **options):
    """Without any files."""
    return Findings({CaseFolder(Path(str(number))): result for number, result in enumerate(results)}, **options)
