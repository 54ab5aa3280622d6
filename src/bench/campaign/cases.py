"""Turn composed configs into planned cases: check each, choose its store, and give it its name and identity."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from bench.campaign import jobs
from bench.campaign.build import (
    Config,
    build,
    build_case,
    checked_section,
    is_cut,
    notes_in,
    refuse_hidden_credentials,
    resolve,
    settings_of,
)
from bench.campaign.composer import CaseConfig, Composer
from bench.campaign.overrides import as_the_user_would_type, key_of
from bench.campaign.training_job import check_job
from bench.cells.errors import InputError, suggest
from bench.cells.listing import digest
from bench.datasets.base import Outline
from bench.plan.campaign import PlannedCase
from bench.results.gate import BUILD
from bench.results.identity import OF_THE_CAMPAIGN, Identity, Settings, variant_key, varying, with_gene_lists
from bench.results.schema import Conditions, DatasetFacts, Result, describe_job, flatten
from bench.system.host import module_of
from bench.tracking.tracker import tracking_uri
from bench.trial.server import build_folders
from bench.writers.cache import Cache

_GROUPS = ("loader", "dataset", "store", "hardware", "workload")


def plan_cases(composer: Composer, configs: Sequence[CaseConfig]) -> list[PlannedCase]:
    """This reads the datasets' outlines, and writes nothing."""
    campaign = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"
    outlines: dict[str, Outline] = {}
    cases: dict[str, PlannedCase] = {}
    asked: dict[str, Settings] = {}
    for_any_store: set[str] = set()
    checked_jobs: set[tuple[str, str | None]] = set()
    for given in configs:
        config = resolve(given)
        config["mlflow"]["tracking_uri"] = tracking_uri(config["mlflow"]["tracking_uri"])
        config["data_dir"] = str(Cache.at(config["data_dir"]).root)
        dataset = digest(config["dataset"])
        if dataset not in outlines:
            outlines[dataset] = build("dataset", config["dataset"]).outline()

        names = {group: _name_of(group, composer, given, config) for group in _GROUPS}
        environment = _environment(given)
        settings = flatten(config | environment) | names
        if not config["loader"]:  # In tables, a workload with no loader takes the loader's column.
            names["loader"] = settings["loader"] = settings.pop("workload")
        if "_target_" not in config["store"]:
            for_any_store |= {key for key, value in config["store"].items() if value is not None}
            names["store"], config["store"] = _choose_store(composer, config, outlines[dataset])

        whole = digest(config, environment, names["loader"], given.hydra["launcher"])
        if whole not in cases:  # Two sweeps may share a case.
            asked[whole] = settings
            arguments = _arguments(composer, given)
            case = build_case(config, outlines[dataset])
            result = _queued(campaign, names, arguments, config | environment, outlines[dataset])
            result.conditions.job = describe_job(case.job)
            if (dataset, result.conditions.job) not in checked_jobs:
                check_job(case, outlines[dataset])
                checked_jobs.add((dataset, result.conditions.job))
            cases[whole] = PlannedCase(
                case=case,
                config=config,
                hydra=jobs.hydra_settings(given),
                result=result,
                runner="slurm" if jobs.uses_slurm(given.composed.hydra) else "local",
                launcher_settings=jobs.slurm_launcher_settings(given),
            )

    planned = list(cases.values())
    _check_store_settings(planned, for_any_store)
    _set_varied(planned, list(asked.values()))
    _set_keys(planned)
    for case_planned in planned:
        check_builds(case_planned)
    return planned


def _name_of(group: str, composer: Composer, given: CaseConfig, config: Config) -> str:
    """The chosen option. A saved config has no defaults list, so there it is the option that is most like it."""
    if chosen := given.choices.get(group):
        return str(chosen)
    section = config[group]
    equal_values = {}
    for option in composer.options(group):
        defaults: Any = OmegaConf.to_container(composer.group_config(group, option))
        if defaults.get("_target_") == section.get("_target_"):
            equal_values[option] = sum(section.get(key) == value for key, value in defaults.items())
    class_name = str(section.get("_target_", "")).rpartition(".")[2]
    return max(equal_values, key=equal_values.__getitem__, default=class_name)


def _environment(given: CaseConfig) -> Config:
    """`hydra.job.env_set`, nested as in a config, or nothing if it is empty. Variables bear on what is measured."""
    job = given.hydra["job"]
    variables = {name: value for name, value in job["env_set"].items() if name not in job["env_copy"]}
    environment = {"hydra": {"job": {"env_set": variables}}} if variables else {}
    refuse_hidden_credentials(environment)
    return environment


def _choose_store(composer: Composer, config: Config, outline: Outline) -> tuple[str, Config]:
    """For `store=auto`: the source's format if the loader reads it, and else the loader's first."""
    own = outline.whole.formats if outline.whole else outline.formats  # A sample gets what the whole would.
    loader = build("loader", config["loader"]) if config["loader"] else None
    if loader and loader.opens_atlas:
        own += outline.atlas_formats
    if is_cut(config):
        own = ()
    formats = loader.formats if loader else (*own, "h5ad")
    name = next((name for name in formats if name in own), formats[0])
    if name not in composer.options("store"):
        raise InputError(
            f"The loader's first format is {name}, and there is no store/{name}.yaml. "
            f"{suggest(name, composer.options('store'))}"
        )
    defaults: Any = OmegaConf.to_container(composer.group_config("store", name), resolve=True)
    known = settings_of("store", defaults)
    given = {key: value for key, value in config["store"].items() if value is not None and key in known}
    section = checked_section("store", defaults | given)
    written = build("store", section).format
    if written not in formats and config["loader"]:
        raise InputError(f"store/{name}.yaml names a class whose `format` is {written}. Give both the same name.")
    return name, section


def _check_store_settings(cases: Sequence[PlannedCase], given: set[str]) -> None:
    """A setting under `store=auto` goes to the stores that have it, and at least one must."""
    known = {key for planned in cases for key in planned.config["store"]} - {"_target_"}
    if unused := sorted(given - known):
        raise InputError(
            f"No store that these loaders use, such as {cases[0].result.conditions.store}, has store.{unused[0]}. "
            f"{suggest(unused[0], known)}"
        )


def _arguments(composer: Composer, given: CaseConfig) -> list[str]:
    """The command line that runs this case alone, in a folder of its own."""
    overrides = as_the_user_would_type(given.overrides)
    left_out = (*OF_THE_CAMPAIGN, "hydra.sweep.", "hydra.run.")
    return composer.flags + [override for override in overrides if not key_of(override).startswith(left_out)]


def _queued(campaign: str, names: dict[str, str], arguments: list[str], config: Config, outline: Outline) -> Result:
    return Result(
        id=uuid.uuid4().hex,
        key="",  # It depends on the other cases, so `_set_keys` fills it in.
        campaign=campaign,
        state="queued",
        status=None,
        until_sure=config["repeats"] is None,
        loader=names["loader"],
        workload=names["workload"],
        arguments=arguments,
        conditions=Conditions(store=names["store"]),
        dataset=DatasetFacts(
            name=names["dataset"],
            description=outline.description,
            fingerprint=outline.fingerprint,
            content=outline.content,
            n_obs=outline.shape[0],
            n_vars=outline.shape[1],
            n_files=outline.n_files,
            can_grow=outline.can_grow,
            whole_n_obs=outline.whole.n_obs if outline.whole else None,
        ),
        config=_as_saved(config),
    )


def _set_varied(cases: Sequence[PlannedCase], asked: Sequence[Settings]) -> None:
    named = with_gene_lists(asked, [planned.result for planned in cases])
    for planned, varied in zip(cases, varying(named), strict=True):
        for key in OF_THE_CAMPAIGN:
            if key in varied:
                raise InputError(f"{key} holds for the whole campaign, and cannot be swept.")
        if "store" in varied:
            varied["store"] = planned.result.conditions.store
        planned.result.varied = _as_saved(varied)


def _set_keys(cases: Sequence[PlannedCase]) -> None:
    """A resumed campaign knows its cases again by these. Cases with one identity, such as two notes, are numbered."""
    seen: Counter[str] = Counter()
    for planned in cases:
        key = Identity.of(planned.result).to_resume(notes=flatten(notes_in(planned.config)))
        seen[key] += 1
        planned.result.key = key if seen[key] == 1 else variant_key(key, str(seen[key]))


def _as_saved(settings: dict[str, Any]) -> dict[str, Any]:
    """A copy as it will read back from JSON, with lists for tuples."""
    return dict(json.loads(json.dumps(settings)))


def check_builds(planned: PlannedCase) -> None:
    for folder in map(Path, build_folders(planned.hydra["job"]["env_set"])):
        if "${" in str(folder):  # Only the job resolves it.
            continue
        modules = set(map(module_of, planned.case.code))
        if BUILD in planned.result.varied and planned.runner == "local" and not folder.exists():
            raise InputError(
                f"{BUILD} names {folder}, which does not exist. Give the folder that holds a build's package."
            )
        if any(_holds(folder, module) for module in modules):
            continue
        for meant in (folder / "src", folder.parent):
            inside = [module for module in modules if _holds(meant, module)]
            if inside and (meant != folder.parent or folder.name in inside):
                raise InputError(
                    f"{BUILD} names {folder}, and the package {inside[0]} lies in {meant}. Give that folder."
                )


def _holds(folder: Path, module: str) -> bool:
    return (folder / module / "__init__.py").exists() or (folder / f"{module}.py").exists()
