"""The folders in which Hydra looks for configs: the built-in conf/, and the user's own."""

import codecs
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from bench.cells.errors import InputError
from bench.system.disk import CONF

CONFIG_DIR = "--config-dir"  # Also the name of that folder's provider, as `--info searchpath` shows it.
_GROUPS_WITH_CODE = ("loader", "store", "dataset", "workload")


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
