"""Hydra's config loader, with a cache and with errors of one line."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from bench.campaign.overrides import key_of
from bench.campaign.search_path import CONFIG_DIR
from bench.cells.errors import InputError, suggest
from bench.system.disk import CONF

# Composing takes a tenth of a second, and the step before Hydra and the sweeper both ask for the same config.
_composed: dict[tuple[str, ...], DictConfig] = {}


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


def _bare(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())
