"""Hydra's config loader over conf/ and the user's own folder, with errors of one line."""

import codecs
import functools
import logging
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import yaml
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import setbase
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from bench.contracts import InputError
from bench.io.disk import CONF
from bench.schema import suggest


class Composer:
    def __init__(self, config_dir: Path | None = None, config_name: str = "config") -> None:
        self.config_dir, self.config_name = config_dir and config_dir.expanduser().absolute(), config_name
        search_path = create_config_search_path(str(CONF))
        if self.config_dir:
            self._mended = tempfile.TemporaryDirectory()
            _check_and_mend(self.config_dir, Path(self._mended.name))
            for folder in (self._mended.name, self.config_dir):
                search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
            make_importable(self.config_dir)
        logging.getLogger("hydra").setLevel(logging.CRITICAL)  # It logs the import errors that it also raises.
        setbase("1.3")
        GlobalHydra.instance().clear()
        self.hydra = Hydra.create_main_hydra2("bench", search_path)
        self.options = functools.cache(self.hydra.config_loader.get_group_options)
        self._compose = functools.cache(self._load)

    def choose(self, group: str, typed: str) -> str:
        """The option that was meant: `scDataset` and `MappedCollection` are how their authors spell them."""
        options = self.options(group)
        for option in sorted(options, key=typed.__ne__):
            if re.sub(r"[-_]", "", option.lower()) == re.sub(r"[-_]", "", typed.lower()):
                return option
        hint = suggest(typed, options)
        if group == "dataset" and re.search(r"[./]", typed):
            hint = f"For your own files, use dataset=files dataset.path={typed}"
        raise InputError(f"There is no {group}={typed}. {hint}")

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """Shared between callers: copy it before changing it."""
        return self._compose(self.config_name, tuple(overrides))

    def group_config(self, group: str, option: str) -> DictConfig:
        section: DictConfig = self._compose(f"{group}/{option}", ())[group]
        return section

    def _load(self, name: str, overrides: tuple[str, ...]) -> DictConfig:
        try:
            return self.hydra.config_loader.load_configuration(name, list(overrides), RunMode.RUN)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
            lines = (str(error) or str(error.__cause__)).split("\n\n")[0].splitlines()
            raise InputError(
                f"Cannot compose {' '.join(overrides) or name}: {' '.join(map(str.strip, lines[:4]))}"
            ) from None


def make_importable(config_dir: Path) -> None:
    """A user's module may lie at the top of their folder, or beside its YAML."""
    sys.path.extend(folder for folder in (str(config_dir), str(config_dir / "loader")) if folder not in sys.path)


def _check_and_mend(config_dir: Path, mended: Path) -> None:
    """Copy the files that Hydra would overlook or misread to `mended`, which is searched first."""
    if not config_dir.is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder.")
    for file in (file for pattern in ("*.y*ml", "*/*.y*ml") for file in config_dir.glob(pattern)):
        name = file.relative_to(config_dir).with_suffix(".yaml")
        if (CONF / name).exists() and not CONF.samefile(config_dir):
            hint = ", and give --config-name" * (len(name.parts) == 1)
            raise InputError(
                f"{file} has the name of a built-in config, which Hydra would use instead. Rename it{hint}."
            )
        raw = file.read_bytes()
        encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        # A byte-order mark hides a `# @package` line.
        if encoding == "utf-16" or raw.startswith(codecs.BOM_UTF8) or file.suffix == ".yml":
            (mended / name).parent.mkdir(exist_ok=True)
            (mended / name).write_text(raw.decode(encoding, errors="replace"), encoding="utf-8")
