"""Compose configs: where Hydra looks for them, its loader with a cache and short errors, and one case's config.

A case's config is plain data, since copying one of Hydra's for each case would take minutes for a large grid.
"""

import codecs
import copy
import functools
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml
from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from bench.campaign.overrides import key_of, value_of
from bench.cells.errors import InputError, suggest
from bench.system.disk import CONF

# Composing takes a tenth of a second, and the step before Hydra and the sweeper both ask for the same config.
_composed: dict[tuple[str, ...], DictConfig] = {}
_PLAIN = (bool, int, float, str, type(None))
CONFIG_DIR = "--config-dir"  # Also the name of that folder's provider, as `--info searchpath` shows it.
_GROUPS_WITH_CODE = ("loader", "store", "dataset", "workload")


class Composer:
    def __init__(self, loader: ConfigLoader, config_name: str) -> None:
        self._loader = loader
        self._config_name = config_name
        self.options = functools.cache(self._options)
        self.group_config = functools.cache(self._group_config)

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """The result is shared between callers, so copy it before changing it."""
        hydras_last = sorted(overrides, key=lambda override: key_of(override).startswith("hydra"))
        return self._load(self._config_name, hydras_last)

    def choose(self, group: str, typed: str) -> str:
        """The option that was meant: `scDataset` and `MappedCollection` are how their authors spell them."""
        options = self.options(group)
        if typed in options:
            return typed
        for option in options:
            if _bare(option) == _bare(typed):
                return option
        hint = suggest(typed, options)
        if group == "dataset" and re.search(r"[./]", typed):
            hint = f"For your own files, use dataset=files dataset.path={typed}"
        raise InputError(f"There is no {group}={typed}. {hint}")

    @property
    def user_folders(self) -> dict[str, Path]:
        """The folders that the user gave, by their flags."""
        flags = {"main": "--config-path", CONFIG_DIR: CONFIG_DIR}
        folders = {
            flags[entry.provider]: Path(entry.path.removeprefix("file://"))
            for entry in self._loader.get_search_path().get_path()
            if entry.provider in flags
        }
        return {flag: folder for flag, folder in folders.items() if folder != CONF}

    @property
    def flags(self) -> list[str]:
        """The part of a command line that leads to the same config files."""
        flags = []
        for flag, folder in self.user_folders.items():
            flags += [flag, str(folder)]
        if self._config_name != "config":
            flags += ["--config-name", self._config_name]
        return flags

    def _options(self, group: str) -> list[str]:
        """The names of a group's files, or none if it is no group. Hydra's own method copies all its sources first."""
        sources = [source for source in self._loader.get_sources() if source.is_group(group)]
        return sorted({name for source in sources for name in source.list(group, ObjectType.CONFIG)})

    def _group_config(self, group: str, option: str) -> DictConfig:
        """One file of a group, such as store/zarr.yaml. It is empty if the file puts its settings elsewhere."""
        section: DictConfig = self._load(f"{group}/{option}", []).get(group, DictConfig({}))
        return section

    def _load(self, name: str, overrides: list[str]) -> DictConfig:
        key = (name, *overrides)
        if key not in _composed:
            try:
                _composed[key] = self._loader.load_configuration(name, overrides, RunMode.RUN)
            except UnicodeDecodeError:
                raise InputError(
                    f"Cannot compose {name}: one of its YAML files is not in UTF-8. Save your own files as UTF-8."
                ) from None
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
                raise InputError(f"Cannot compose {name}: {first_paragraph(error)}") from None
            except KeyError as error:
                raise InputError(
                    f"hydra.job.env_copy names {error}, which is not set. Set it, or leave it out."
                ) from None
        return _composed[key]


@contextmanager
def open_composer(config_path: Path = CONF, config_name: str = "config") -> Iterator[Composer]:
    """For code that runs outside `@hydra.main`. Each command starts with this, and reads the files afresh."""
    _composed.clear()
    with initialize_config_dir(str(config_path), job_name="bench", version_base="1.3"):
        yield Composer(GlobalHydra.instance().config_loader(), config_name)


def first_paragraph(error: Exception) -> str:
    """The start of one of Hydra's long messages, on one line."""
    message = str(error) or str(error.__cause__)
    lines = message.partition("\n\n")[0].splitlines()
    return " ".join(line.strip() for line in lines[:4])


@dataclass(frozen=True)
class CaseConfig:
    """What Hydra composed, which many cases share, and the values that were then set for this one.

    `settings` is the outcome, and `hydra` is Hydra's own section. In neither are interpolations resolved.
    """

    composed: DictConfig
    settings: dict[str, Any]
    hydra: dict[str, Any]
    values: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, composed: DictConfig) -> Self:
        settings: Any = OmegaConf.to_container(composed)
        hydra = settings.pop("hydra")
        return cls(composed, settings, hydra)

    @property
    def overrides(self) -> list[str]:
        """Those that give this case alone."""
        return [*self.hydra["overrides"]["task"], *self.hydra["overrides"]["hydra"]]

    @property
    def choices(self) -> dict[str, str | None]:
        """The option of each group."""
        return dict(self.hydra["runtime"]["choices"])

    def with_value(self, key: str, text: str) -> Self:
        try:
            settings = _updated(self.settings, key, value_of(text))
        except (OmegaConfBaseException, ValueError) as error:
            raise InputError(f"Cannot set {key}={text}: {str(error).splitlines()[0]}") from None
        override = f"{key}={text}" if key.partition(".")[0] in self.settings else f"+{key}={text}"
        overrides = self.hydra["overrides"] | {"task": [*self.hydra["overrides"]["task"], override]}
        hydra = self.hydra | {"overrides": overrides}
        return replace(self, settings=settings, hydra=hydra, values=(*self.values, (key, text)))

    def in_full(self) -> DictConfig:
        """A config of its own, in which Hydra's section can be resolved against this case's values."""
        config = copy.deepcopy(self.composed)
        with open_dict(config):
            for key, text in self.values:
                OmegaConf.update(config, key, value_of(text), force_add=True)
        config.hydra.overrides.task = self.hydra["overrides"]["task"]
        return config


def needs_resolving(settings: Any) -> bool:
    """Whether there may be an interpolation or a missing value in it."""
    text = repr(settings)
    return "${" in text or "???" in text


def escaped(value: Any) -> Any:
    """A copy in which OmegaConf reads no `${` as an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


class _ExtraFolders(SearchPathPlugin):
    """Hydra makes the instances itself, so `searching` hands it the folders through the class."""

    first: ClassVar[dict[str, Path]] = {}
    last: ClassVar[dict[str, Path]] = {}

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for provider, folder in self.first.items():
            search_path.prepend(provider, f"file://{folder}", SearchPathQuery(provider="main"))
        for provider, folder in self.last.items():
            search_path.append(provider, f"file://{folder}")


@contextmanager
def searching(config_path: Path = CONF, config_dir: Path | None = None) -> Iterator[None]:
    """Within this, Hydra finds configs in `config_path`, then in the built-in conf/, and then in `config_dir`."""
    users = [folder for folder in (config_dir, config_path) if folder and folder != CONF]
    if config_dir and not config_dir.samefile(CONF):
        _refuse_built_in_names(config_dir)
    with tempfile.TemporaryDirectory() as copies:
        for folder in users:
            _copy_as_plain_yaml(folder, Path(copies))
        make_importable(users)
        Plugins.instance().register(_ExtraFolders)
        if any(Path(copies).iterdir()):
            _ExtraFolders.first["plain copies"] = Path(copies)
        if config_path != CONF:
            _ExtraFolders.last["built-in"] = CONF
        if config_dir:
            _ExtraFolders.last[CONFIG_DIR] = config_dir
        try:
            yield
        finally:
            _ExtraFolders.first.clear()
            _ExtraFolders.last.clear()


def make_importable(folders: Iterable[Path]) -> None:
    """A user's module may lie at the top of their folder, or beside its YAML."""
    for folder in folders:
        for path in (folder, *(folder / group for group in _GROUPS_WITH_CODE)):
            if str(path) not in sys.path:
                sys.path.append(str(path))


def _bare(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())


def _updated(settings: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy with the value set. OmegaConf is left all but the usual case, a plain value in place of another."""
    name, dot, rest = key.partition(".")
    if name in settings and isinstance(value, _PLAIN) and not needs_resolving(value):
        if dot and isinstance(settings[name], dict):
            return settings | {name: _updated(settings[name], rest, value)}
        if not dot and isinstance(settings[name], _PLAIN):
            return settings | {name: value}
    config = OmegaConf.create(settings)
    OmegaConf.update(config, key, value, force_add=True)
    updated: Any = OmegaConf.to_container(config)
    return dict(updated)


def _yaml_files(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each config file, and the name by which Hydra would look for it."""
    for file in [*folder.glob("*.y*ml"), *folder.glob("*/*.y*ml")]:
        yield file, file.relative_to(folder).with_suffix(".yaml")


def _refuse_built_in_names(config_dir: Path) -> None:
    for file, name in _yaml_files(config_dir):
        if (CONF / name).exists():
            cure = "Rename it." if len(name.parts) > 1 else "Rename it and give --config-name, or use --config-path."
            raise InputError(f"{file} has the name of a built-in config, which Hydra would use instead. {cure}")


def _copy_as_plain_yaml(folder: Path, copies: Path) -> None:
    """Hydra overlooks `.yml`, and misses a `# @package` line that follows a byte-order mark."""
    for file, name in _yaml_files(folder):
        content = file.read_bytes()
        if content.startswith(codecs.BOM_UTF8) or file.suffix != ".yaml":
            (copies / name).parent.mkdir(exist_ok=True)
            (copies / name).write_bytes(content.removeprefix(codecs.BOM_UTF8))
