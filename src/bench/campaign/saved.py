"""A saved campaign's cases as configs for this machine, for `bench rerun DIR` and `bench prepare DIR`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.campaign.case_config import CaseConfig, escaped
from bench.campaign.composer import Composer
from bench.campaign.expand import Grid, applies, check_all_applied, is_composed, read_grid, unswept_overrides
from bench.campaign.overrides import VARIABLES, key_of, quote
from bench.campaign.search_path import make_importable
from bench.cells.errors import InputError
from bench.results.folder import GENES, CaseFolder, load_cases
from bench.results.schema import Result
from bench.results.settings import INCIDENTAL
from bench.trial.python_path import build_folders

type Saved = Mapping[CaseFolder, Result]

# The rest of `hardware` describes a site: its partitions, its accounts and its folders.
_HARDWARE_OF_A_CASE = ("device", "transfer", "cpus", "ranks")
_OF_THE_MACHINE = ("data_dir", "mlflow", "lamin", "hardware", "resume", "dry_run", "detach", "hydra")
_CHOSEN_BY_THE_CAMPAIGN = ("dataset", "store", "workload", "sweep")


def saved_cases(folder: Path) -> Saved:
    """Without a search's repeats of its finalists."""
    return {own: result for own, result in load_cases([folder]).items() if not result.repeat_of}


def configs_of(composer: Composer, saved: Saved, arguments: Sequence[str]) -> list[CaseConfig]:
    """What was measured comes from the results, and where it runs and logs from this machine. `arguments` go on top."""
    typed = read_grid(composer, arguments)
    if loaders := typed.pop("loader", None):
        saved = {folder: result for folder, result in saved.items() if result.loader in loaders.values}
        if not saved:
            raise InputError(f"The campaign has no case of {loaders}. Leave that out.")
    if "dataset" in typed and {*typed["dataset"].values} == {result.dataset.name for result in saved.values()}:
        del typed["dataset"]
    for axis in typed.values():
        if len(axis.values) > 1 or axis.key in _CHOSEN_BY_THE_CAMPAIGN:
            raise InputError(f"The cases come from the saved campaign, and {axis} would make others. Leave it out.")
    here = CaseConfig.of(composer.compose(unswept_overrides(composer, typed)))
    configs = []
    for folder, result in saved.items():
        config = _as_saved(here, result, typed)
        if (folder.path / GENES).exists() and "genes" not in typed:
            config = config.with_value("genes", quote(str(folder.path / GENES)))
        for axis in typed.values():
            if not is_composed(composer, axis) and applies(axis, config):
                config = config.with_value(axis.key, axis.values[0])
        configs.append(config)
    check_all_applied([typed], configs)
    return configs


def _as_saved(here: CaseConfig, result: Result, typed: Grid) -> CaseConfig:
    settings = here.settings | escaped({key: own for key, own in result.config.items() if key not in _OF_THE_MACHINE})
    if settings["store"].get("path"):
        settings["store"]["path"] = None
    if (url := result.config["store_url"]) and "store_url" not in typed:
        raise InputError(
            f"The campaign uploaded its stores to {url}. Add store_url=... for a bucket that you may fill."
        )
    taken = [key for key in _HARDWARE_OF_A_CASE if key != "device" or "hardware" not in typed]
    settings["hardware"] = here.settings["hardware"] | {key: result.config["hardware"][key] for key in taken}

    variables = result.config.get("hydra", {}).get("job", {}).get("env_set", {}) | here.hydra["job"]["env_set"]
    make_importable(map(Path, build_folders(variables)))
    names = {"loader": result.loader, "dataset": result.dataset.name, "workload": result.workload}
    choices = here.choices | names | {"store": result.conditions.store}
    replaced = {*typed, "genes"} if isinstance(result.config.get("genes"), str) else set(typed)
    overrides = [given for given in result.arguments if _goes_along(given) and key_of(given) not in replaced]
    hydra: dict[str, Any] = {
        "runtime": here.hydra["runtime"] | {"choices": choices},
        "job": here.hydra["job"] | {"env_set": variables},
        "overrides": here.hydra["overrides"] | {"task": [*overrides, *here.hydra["overrides"]["task"]]},
    }
    return replace(here, settings=settings, hydra=here.hydra | hydra)


def _goes_along(argument: str) -> bool:
    """Whether one of a case's arguments belongs in the command that repeats it here. A flag or its value does not."""
    key = key_of(argument)
    if key.startswith(VARIABLES) or key in (f"hardware.{name}" for name in _HARDWARE_OF_A_CASE):
        return True
    is_setting = "=" in argument and "/" not in key
    return is_setting and key not in (*INCIDENTAL, "store.path") and key.partition(".")[0] not in _OF_THE_MACHINE
