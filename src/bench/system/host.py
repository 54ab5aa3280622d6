"""What a result records of the machine and of the code.

A package's version comes with a digest of its files, since two builds may have one number.
"""

import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path

from bench.allocation import Limits

# Reading these would take a second in each trial. So where pip has installed them, their numbers must do.
_LARGE = ("torch", "triton", "numpy", "scipy", "cupy-cuda12x", "cupy-cuda13x")
ALWAYS_RECORDED = ("loaderbench", "anndata", *_LARGE)
_MARK = "files."  # Before the digest, as in 0.3.1+files.1a2b3c4d.
_DIGEST_LENGTH = 8
_MOST_READ_BYTES = 2**26  # A larger binary counts by its size.


def describe(usable: Limits) -> dict[str, str | int]:
    """What a result records of this machine."""
    return {
        "name": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": _cpu_model(),
        "cpus": usable.cpus,
        "memory_mb": usable.memory_bytes // 10**6,
    }


@functools.cache
def version_of(distribution: str) -> str | None:
    """The version of a package, or None if it is not installed."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def commit() -> str | None:
    """loaderbench's own git commit: from its checkout, or from pip's note of the URL that it was installed from."""
    checkout = Path(__file__).parents[3]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    with suppress(importlib.metadata.PackageNotFoundError, KeyError):
        origin = importlib.metadata.distribution("loaderbench").read_text("direct_url.json") or "{}"
        return str(json.loads(origin)["vcs_info"]["commit_id"])
    return None


class Versions:
    """It reads each package's files once, and so keeps to what was imported even if they are edited later.

    It describes this process, or with a `search_path`, one that would import from those folders.
    """

    def __init__(self, search_path: Sequence[str] | None = None) -> None:
        self._search_path = search_path
        self._digests: dict[tuple[str, ...], str] = {}

    def of(self, names: Iterable[str]) -> dict[str, str]:
        """The versions of Python, and of these distributions and modules. Those that are not found are left out."""
        found = {"python": platform.python_version()}
        name_of: dict[str, str] = {}
        for name in (name for name in names if name not in found):
            name_of.setdefault(module_of(name), name)
        for module, name in name_of.items():
            if (spec := self._find(module)) and (version := self._version(name, spec)):
                found[name] = version
        return found

    def _find(self, module: str) -> ModuleSpec | None:
        if self._search_path and (spec := importlib.machinery.PathFinder.find_spec(module, self._search_path)):
            return spec
        return importlib.util.find_spec(module)

    def _version(self, name: str, spec: ModuleSpec) -> str | None:
        if not (places := _places(spec)):
            return None
        folder = Path(places[0]).parent
        # The installed distribution's number may belong to another copy than the one that is imported.
        beside = next(iter(importlib.metadata.distributions(name=name, path=[str(folder)])), None)
        number = beside.version if beside else _own_number(name, spec)
        if name in _LARGE and _holds_installed(folder):
            return number
        if places not in self._digests:
            self._digests[places] = _digest(places)
        build = _MARK + self._digests[places]
        return f"{number}{'.' if '+' in number else '+'}{build}" if number else build


# The fork server fills this as it imports the libraries, and each trial inherits it.
IMPORTED = Versions()


def changed(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """The names that both have, with other code behind them. Where there are digests, those decide."""
    return [name for name in before if name in after and _build(before[name]) != _build(after[name])]


def has_digest(version: str) -> bool:
    return _MARK in version


def users_modules(search_path: Iterable[str]) -> list[str]:
    """What this process has imported from those of the folders that hold neither Python nor installed packages."""
    folders = {folder for entry in search_path if not _holds_installed(folder := Path(entry).absolute())}
    found = []
    for name, module in list(sys.modules.items()):
        spec = None if "." in name or name.startswith("__") else getattr(module, "__spec__", None)
        if spec and any(Path(place).absolute().parent in folders for place in _places(spec)):
            found.append(name)
    return sorted(found)


@functools.cache
def module_of(name: str) -> str:
    """The module that a distribution installs, such as scvi for scvi-tools. A module's own name stays as it is."""
    if name == "loaderbench":  # An editable install lists none of its files.
        return "bench"
    module = name.replace("-", "_").partition(".")[0]
    if module in sys.modules or not version_of(name):
        return module
    listed = importlib.metadata.files(name) or ()
    n_files = Counter(file.parts[0] for file in listed if file.suffix == ".py" and len(file.parts) > 1)
    return module if module in n_files or not n_files else n_files.most_common(1)[0][0]


def _cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _build(version: str) -> str:
    return version.rpartition(_MARK)[2]


def _own_number(name: str, spec: ModuleSpec) -> str | None:
    if name == "loaderbench":
        return version_of(name)
    number = getattr(sys.modules.get(spec.name), "__dict__", {}).get("__version__")
    return number if isinstance(number, str) else None


def _places(spec: ModuleSpec) -> tuple[str, ...]:
    """A package's folders, or a module's file."""
    return tuple(spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else []))


def _holds_installed(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or folder.is_relative_to(sysconfig.get_path("stdlib"))


def _digest(places: Sequence[str]) -> str:
    """Of the source and the binaries there. It is the same for a copy in another folder."""
    digest = hashlib.sha256()
    for place in map(Path, places):
        files = [place] if place.is_file() else []
        for folder, below, names in os.walk(place):
            below[:] = filter(str.isidentifier, below)
            files += [Path(folder, name) for name in names if name.endswith((".py", ".so"))]
        for file in sorted(filter(Path.is_file, files)):
            size = file.stat().st_size
            digest.update(repr((str(file.relative_to(place)), size)).encode())
            if size <= _MOST_READ_BYTES:
                digest.update(file.read_bytes())
    return digest.hexdigest()[:_DIGEST_LENGTH]
