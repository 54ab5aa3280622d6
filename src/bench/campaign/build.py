"""Check a composed config against its schemas, and instantiate the objects that it names."""

import dataclasses
from typing import Any

from hydra.errors import HydraException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from bench.campaign.composer import Composer
from bench.case import Case
from bench.config import Hardware, LaminTracking, Settings, Tracking
from bench.console import one_line
from bench.contracts import InputError, Unsupported
from bench.datasets.source import Outline
from bench.io.cache import Cache
from bench.results.schema import flatten
from bench.schema import checked, suggest
from bench.stores.prepare import Data

type Config = dict[str, Any]

_TARGETED = ("dataset", "store", "loader", "workload")
_SECTIONS = {"hardware": Hardware, "mlflow": Tracking, "lamin": LaminTracking}


def settings_of(config: DictConfig, section: str) -> set[str]:
    """The keys that this choice of a group takes: its class's fields, whether or not its YAML lists them."""
    node = config.get(section) or {}
    target = _target(section, node) if "_target_" in node else None
    fields = dataclasses.fields(target) if dataclasses.is_dataclass(target) else ()
    return {*node, *(field.name for field in fields)} - {"_target_"}


def resolve(composed: DictConfig) -> Config:
    """Plain values, of the types that the schemas declare. The store may still be `auto`."""
    try:
        task = OmegaConf.masked_copy(composed, [str(key) for key in composed if key not in ("hydra", "sweep")])
        config: Config = OmegaConf.to_container(task, resolve=True, throw_on_missing=True)  # type: ignore[assignment]
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} has no default. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"Cannot resolve {error.full_key}: {cause}. Write a shell variable as $NAME, without braces."
        ) from None

    groups = (*_TARGETED, *_SECTIONS)
    top = {key: value for key, value in config.items() if key not in groups}
    known = {*groups, "sweep", *(field.name for field in dataclasses.fields(Settings))}
    for key in top.keys() - known:
        dotted = [name for name in flatten(config) if name.endswith(f".{key}")]
        raise InputError(
            f"There is no setting {key}. {f'Did you mean {dotted[0]}?' if dotted else suggest(key, known)}"
        )
    for section in groups:
        if not isinstance(config.get(section), dict):
            raise InputError(f"{section} should be a group of settings, such as {section}.key=value.")
    has_loader = not hasattr(_target("workload", config["workload"]), "as_loader")
    return {
        **{section: _checked_section(section, config[section]) for section in _TARGETED},
        **({} if has_loader else {"loader": {}}),
        **{section: checked(schema, config[section], section) for section, schema in _SECTIONS.items()},
        **checked(Settings, top),
    }


def choose_store(composer: Composer, config: Config, formats_in_place: tuple[str, ...]) -> tuple[str, Config]:
    """For `store=auto`: the source's format if the loader reads it, and else the loader's first."""
    formats = _instance("loader", config["loader"]).formats if config["loader"] else (*formats_in_place, "h5ad")
    name = next((name for name in formats if name in formats_in_place), formats[0])
    if name not in composer.options("store"):
        raise InputError(f"The loader's first format, {name}, is no store. {suggest(name, composer.options('store'))}")
    defaults: Config = OmegaConf.to_container(composer.group_config("store", name), resolve=True)  # type: ignore[assignment]
    given = {key: value for key, value in config["store"].items() if value is not None and key in defaults}
    return name, _checked_section("store", defaults | given)


def build_dataset(config: Config) -> Any:
    return _instance("dataset", config["dataset"])


def build_case(config: Config, outline: Outline | None = None) -> Case:
    settings = Settings(**checked(Settings, {field.name: config[field.name] for field in dataclasses.fields(Settings)}))
    workload, hardware = (
        _instance("workload", config["workload"]),
        Hardware(**checked(Hardware, config["hardware"], "hardware")),
    )
    data = Data(
        build_dataset(config),
        _instance("store", config["store"]),
        Cache.at(settings.data_dir),
        workload.reads_store,
        outline,
    )
    return Case(
        data=data,
        loader=_instance("loader", config["loader"]) if config["loader"] else workload.as_loader(data),
        workload=workload,
        hardware=hardware if config["loader"] else dataclasses.replace(hardware, device="cpu"),
        settings=settings,
    )


def _target(section: str, node: Any) -> Any:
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
    target = _target(section, node)
    given = {
        key: instantiate(value) if isinstance(value, dict) and "_target_" in value else value
        for key, value in node.items()
        if key != "_target_"
    }
    return checked(target, given, section) if isinstance(target, type) and dataclasses.is_dataclass(target) else given


def _checked_section(section: str, node: Config) -> Config:
    """With defaults filled in and numbers in their declared types. Richer values stay as the YAML has them."""
    if section == "store" and "_target_" not in node:
        return node
    plain = int | float | str | None
    return node | {key: value for key, value in _arguments(section, node).items() if isinstance(value, plain)}


def _instance(section: str, node: Config) -> Any:
    # A partial, because Hydra would turn the checked tuples into lists, and wrap a constructor's own message.
    try:
        instance = instantiate({"_target_": node.get("_target_"), "_partial_": True})(**_arguments(section, node))
    except (HydraException, TypeError, ValueError, Unsupported) as error:
        raise InputError(f"Cannot build the {section} {node.get('_target_')}: {one_line(error)}") from None
    for name in ("formats", "requires", "open") if section == "loader" else ():
        if not hasattr(instance, name) or isinstance(getattr(instance, name), str) or not instance.formats:
            raise InputError(
                f"{node['_target_']} needs an `open` method, and the tuples `formats` and `requires`. "
                "See docs/own-loader.md."
            )
    return instance
