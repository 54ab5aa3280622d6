"""Check a composed config against its schemas, and instantiate the objects that it names."""

import copy
import dataclasses
import difflib
import functools
import inspect
import logging
import pickle
from collections.abc import Mapping
from typing import Any

from hydra.errors import HydraException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from bench.campaign.composer import CaseConfig, needs_resolving
from bench.campaign.training_job import job_of
from bench.cells.errors import InputError, one_line, suggest
from bench.cells.job import TrainingJob
from bench.config import Hardware, LaminTracking, Settings, Tracking, checked
from bench.contracts import Request, Unsupported
from bench.datasets.base import Dataset, Outline
from bench.datasets.cut import Cut
from bench.loaders.base import Loader
from bench.plan.case import Case
from bench.results.schema import flatten
from bench.stores.base import Store
from bench.stores.prepare import Data
from bench.system.redact import HIDDEN, redact
from bench.workloads.base import StoreWorkload, Workload
from bench.writers.cache import Cache

type Config = dict[str, Any]

# The sections that name a class in `_target_`, with the base class of each, and those with a fixed schema.
TARGETED: dict[str, type] = {"dataset": Dataset, "store": Store, "loader": Loader, "workload": Workload}
_FIXED = {"hardware": Hardware, "mlflow": Tracking, "lamin": LaminTracking}
_SETTINGS = [field.name for field in dataclasses.fields(Settings)]
_TOP_LEVEL = [*TARGETED, *_FIXED, "sweep", *_SETTINGS]

logging.getLogger("hydra.utils").setLevel(logging.CRITICAL)  # It logs the import errors that it also raises.


def settings_of(section: str, node: Mapping[Any, Any]) -> set[str]:
    """The keys that this choice of a group takes: its class's fields, whether or not its YAML lists them."""
    names = set(node) - {"_target_"}
    target = _target(section, node) if "_target_" in node else None
    if dataclasses.is_dataclass(target):
        names |= {field.name for field in dataclasses.fields(target)}
    return names


def unknown_setting(key: str, config: DictConfig) -> InputError:
    plain: Any = OmegaConf.to_container(config)
    hint = _likely_meant(key, plain) or f"{suggest(key, _TOP_LEVEL)} To keep a note with the results, write +{key}=..."
    return InputError(f"There is no setting {key}. {hint}")


def resolve(case: CaseConfig) -> Config:
    """Plain values, of the types that the schemas declare. The store may still be `auto`."""
    config = _interpolated(case)
    for section in (*TARGETED, *_FIXED):
        if not isinstance(config.get(section), dict):
            raise InputError(f"{section} should be a group of settings, such as {section}.key=value.")
    notes = notes_in(config)
    for key in notes:
        if key == "tune":
            raise InputError("The settings of `bench tune` are not read from a config. Give them as tune.KEY=VALUE.")
        if hint := _likely_meant(key, config):
            raise InputError(f"There is no setting {key}. {hint}")
    refuse_hidden_credentials({key: value for key, value in config.items() if key not in notes})

    workload = _target("workload", config["workload"])
    is_store_workload = isinstance(workload, type) and issubclass(workload, StoreWorkload)
    return {
        "dataset": checked_section("dataset", config["dataset"]),
        "store": checked_section("store", config["store"]) if "_target_" in config["store"] else config["store"],
        "loader": {} if is_store_workload else checked_section("loader", config["loader"]),
        "workload": checked_section("workload", config["workload"]),
        **{section: checked(schema, config[section], section) for section, schema in _FIXED.items()},
        **vars(_settings_in(config)),
        **redact(notes),
    }


def notes_in(config: Config) -> Config:
    """The user's own keys, such as +note=x. They are kept with the result, and have no other effect."""
    return {key: value for key, value in config.items() if key not in (*_TOP_LEVEL, "hydra")}


def refuse_hidden_credentials(config: Config) -> None:
    """A saved config has *** in their place."""
    for key, value in flatten(config).items():
        if isinstance(value, str) and (value == HIDDEN or f"{HIDDEN}@" in value or f"={HIDDEN}" in value):
            raise InputError(f"The credentials in {key} were not saved with this config. Add {key}=... again.")


def checked_section(section: str, node: Config) -> Config:
    """With defaults filled in and numbers in their declared types. Richer values stay as the YAML has them."""
    arguments = _arguments(section, node)
    return node | {key: value for key, value in arguments.items() if isinstance(value, int | float | str | None)}


def build(section: str, node: Config) -> Any:
    """The object that a section's `_target_` names."""
    return _built(section, pickle.dumps(node), _target(section, node))


@functools.lru_cache(maxsize=64)
def _built(section: str, pickled_node: bytes, target: object) -> Any:
    """The cases of a grid share most of their objects. With `target` in the key, none outlasts its module."""
    node = pickle.loads(pickled_node)
    arguments = _arguments(section, node)
    try:
        # A partial, because Hydra would turn the checked tuples into lists, and wrap a constructor's own message.
        instance = instantiate({"_target_": node["_target_"], "_partial_": True})(**arguments)
    except InputError:
        raise
    except (HydraException, TypeError, ValueError, Unsupported) as error:
        raise InputError(f"Cannot build the {section} {node['_target_']}: {one_line(error)}") from None
    base = TARGETED[section]
    base_path = f"bench.{base.__name__}" if section in ("loader", "store") else f"{base.__module__}.{base.__name__}"
    if not isinstance(instance, base):
        raise InputError(f"The {section} {node['_target_']} should be a subclass of {base_path}. Add that base class.")
    if missing := [name for name in inspect.get_annotations(base) if not hasattr(instance, name)]:
        raise InputError(f"The {section} {node['_target_']} lacks `{missing[0]}`. See the base class {base_path}.")
    _check_tuples(instance, section, node["_target_"])
    return instance


def build_case(config: Config, outline: Outline | None = None) -> Case:
    settings = _settings_in(config)
    hardware = Hardware(**checked(Hardware, config["hardware"], "hardware"))
    workload = build("workload", config["workload"])
    loader = build("loader", config["loader"]) if config["loader"] else None
    dataset = build("dataset", config["dataset"])
    job = job_of(settings)
    job_in_trial = job
    if is_cut(config):
        dataset = Cut(dataset, TrainingJob(genes=job.genes, where=job.where))
        outline = outline and dataset.outline_from(outline)
        job_in_trial = dataclasses.replace(job, genes=None, where={})
    data = Data(
        dataset=dataset,
        store=build("store", config["store"]),
        cache=Cache.at(settings.data_dir),
        converts=workload.reads_store,
        known_outline=outline,
        opens_atlas=loader is not None and loader.opens_atlas,
        job_columns=job_in_trial.columns,
    )
    request = Request(
        batch_size=settings.batch_size,
        shuffle=settings.shuffle,
        drop_last=settings.drop_last,
        world_size=hardware.ranks,
        job=job_in_trial,
    )
    if isinstance(workload, StoreWorkload):
        return Case(data, None, workload, dataclasses.replace(hardware, device="cpu"), settings, request, job)
    return Case(data, loader, workload, hardware, settings, request, job)


def is_cut(config: Config) -> bool:
    """Whether the store is written with only the job's genes and cells."""
    return bool(config.get("cut_store") and (config.get("genes") is not None or config.get("where")))


def _settings_in(config: Config) -> Settings:
    return Settings(**checked(Settings, {name: config[name] for name in _SETTINGS if name in config}))


def _interpolated(case: CaseConfig) -> Config:
    task = {key: value for key, value in case.settings.items() if key != "sweep"}
    if not needs_resolving(task):
        return copy.deepcopy(task)
    try:
        config: Any = OmegaConf.to_container(OmegaConf.create(task), resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} has no default. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"Cannot resolve {error.full_key}: {cause}. Write a shell variable as $NAME, without braces."
        ) from None
    return dict(config)


def _likely_meant(key: str, config: Config) -> str | None:
    """A hint, if an unknown top-level key looks like a mistyped setting, or like one that has lost its section."""
    likeliest_first = ("loader", "dataset", "store", "workload", *_FIXED)
    sections = {name: config[name] for name in likeliest_first if name in config}
    candidates = [name for name in flatten(sections) if name.endswith(f".{key}")]
    candidates += difflib.get_close_matches(key, _TOP_LEVEL, n=1, cutoff=0.8)
    return f"Did you mean {candidates[0]}?" if candidates else None


def _target(section: str, node: Mapping[Any, Any]) -> Any:
    if "_target_" not in node:
        raise InputError(f"The {section}'s YAML has no _target_. Add a line such as `_target_: my_module.MyClass`.")
    try:
        return get_object(node["_target_"])
    except Exception as error:
        cause = one_line(error.__cause__ or error)
        raise InputError(
            f"Cannot import {section}._target_ {node['_target_']} ({cause}). Is its module in --config-dir?"
        ) from None


def _arguments(section: str, node: Config) -> Config:
    """The constructor's arguments. If the target is a dataclass, they are checked against its fields."""
    target = _target(section, node)
    given = {key: value for key, value in node.items() if key != "_target_"}
    for key, value in given.items():
        if isinstance(value, dict) and "_target_" in value and key not in getattr(target, "called_in_trial", ()):
            given[key] = instantiate(value)
    if isinstance(target, type) and dataclasses.is_dataclass(target):
        return checked(target, given, section)
    return given


def _check_tuples(instance: Any, section: str, target: str) -> None:
    """`("h5ad")` is an easy slip for `("h5ad",)`, and would be read letter by letter."""
    members = {}
    if section == "loader":
        members = {"formats": instance.formats, "requires": instance.requires, "preload": instance.preload}
        if not instance.formats:
            raise InputError(f"`formats` of {target} is empty. Name the stores that it reads, as in ('h5ad',).")
    elif section == "store":
        members = {"requires": instance.requires}
    for name, value in members.items():
        if isinstance(value, str):
            raise InputError(f"`{name}` of {target} should be a tuple. Write ({value!r},) with the comma.")
