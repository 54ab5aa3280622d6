"""Paths that may be URLs. fsspec is imported only for one that is."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, cast

from bench.cells.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

CONNECTIONS = 64  # Requests at once, for any loader. botocore's and zarr's defaults of 10 would set the rate.
# Its other defaults would wait for minutes on a dead endpoint.
_TIMEOUTS = {"connect_timeout": 5, "read_timeout": 30, "retries": {"max_attempts": 1}}
_SIGNING = {"anon", "key", "username", "profile", "session", "aws_access_key_id"}  # Options that say who asks.
ZARR_MARKERS = ("zarr.json", ".zgroup")
_ZARR_METADATA = (*ZARR_MARKERS, ".zarray")
HDF5_SUFFIXES = (".h5ad", ".h5mu", ".h5", ".hdf5")
_FILE_SUFFIXES = (*HDF5_SUFFIXES, ".zip")
# In Azure's abfs://container@account, what stands before the @ is no user's name, unless it has a password with it.
_AZURE = "".join(rf"(?<!\b{scheme}://)" for scheme in ("abfs", "abfss", "az", "wasb", "wasbs"))
USERINFO = re.compile(rf"(?<=://)(?:{_AZURE}|[^/\s]*:)[^/\s]*@")
_WEB_CURE = "Check the address, and that it needs no login."
_CURES = {  # The first that matches is given.
    FileNotFoundError: "Check the bucket and the key.",
    PermissionError: "Check the credentials in the environment, such as AWS_ACCESS_KEY_ID.",
    ImportError: "Install its fsspec package. For s3:// that is the extra `s3`: pip install s3fs",
    Exception: "Check the endpoint (AWS_ENDPOINT_URL), the network and the credentials.",
}
_MOST_CAUSE_CHARACTERS = 200
FILES_AT_ONCE = 16

_file_systems: dict[str, Any] = {}


class _Ours(dict[str, Any]):
    """Marks an option as our default, and not the user's. Its contents cannot tell, since botocore changes them."""


def is_remote(path: object) -> bool:
    return "://" in str(path)


def is_s3(path: object) -> bool:
    return str(path).startswith(("s3://", "s3a://"))


def is_web(path: object) -> bool:
    return str(path).startswith(("http://", "https://"))


def locate(text: str, options: Mapping[str, Any] | None = None) -> Path:
    """A `Path` for a local path. For a URL it is a `UPath`, which has all of `Path` that this project uses.

    It carries the `options` for fsspec, and hands them on to the paths that are made from it.
    """
    if not is_remote(text) or text.startswith("file://"):
        return Path(text.removeprefix("file://")).expanduser()
    if USERINFO.search(text):
        raise InputError(f"{text} has credentials in it, which libraries would print. Put them in the environment.")
    try:
        from upath import UPath
    except ImportError:
        raise InputError(f"{text} is a URL. To read it, run: pip install universal-pathlib") from None

    with reaching(text):
        given = dict(options or {})
        return cast("Path", UPath(text, **s3_options(given) | given if is_s3(text) else given))


def relocated(path: Path) -> Path:
    """The path anew. The file system that a `UPath` keeps does not survive a fork.

    Our settings for S3's connections are left behind, so that they give way to what fsspec has been told since.
    """
    if not is_remote(path):
        return path
    options = cast("Any", path).storage_options
    return locate(str(path), {name: value for name, value in options.items() if not isinstance(value, _Ours)})


def file_system(url: Any) -> Any:
    """The URL's fsspec file system for this process. fsspec would make one for each thread, at some 50 ms each."""
    from fsspec.config import conf

    key = repr((os.getpid(), url.protocol, dict(url.storage_options), conf, os.environ.get("AWS_ENDPOINT_URL")))
    if key not in _file_systems:
        _file_systems[key] = cast("Any", relocated(url)).fs
    return _file_systems[key]


def for_each(
    function: Callable[[Item], Result], items: Sequence[Item], paths: Sequence[Path] | None = None
) -> list[Result]:
    """What the function makes of each item. They are paths, or go with these.

    Remote HDF5 files are waited for together. zarr's are not, since opening one changes zarr's settings for a moment.
    """
    files: Sequence[Any] = items if paths is None else paths
    if len(files) < 2 or not all(is_remote(path) and path.suffix in HDF5_SUFFIXES for path in files):
        return list(map(function, items))
    file_system(files[0])
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        return list(pool.map(function, items))


def s3_options(given: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Our defaults for s3fs. What the user has given fsspec is left there, since a path is pickled with its options."""
    from fsspec.config import conf

    users = {**conf.get("s3", {}), **given}
    options: dict[str, Any] = {}
    if "config_kwargs" not in users:
        options["config_kwargs"] = _Ours(_TIMEOUTS, max_pool_connections=CONNECTIONS)
    if not {*users, *users.get("client_kwargs", ())} & _SIGNING:
        options["anon"] = not _has_aws_credentials()
    return options


@functools.cache
def _has_aws_credentials() -> bool:
    """Without any, only an unsigned request can succeed, as it does for a public bucket. LaminDB decides the same."""
    import botocore.session

    return os.environ.get("LAMIN_S3_ANON") != "true" and botocore.session.get_session().get_credentials() is not None


@contextmanager
def reaching(url: object) -> Iterator[None]:
    """Turn whatever a remote file system raises into an `InputError` that names the URL and the cure."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cure = next(cure for kind, cure in _CURES.items() if isinstance(error, kind))
        if is_web(url) and not isinstance(error, ImportError):
            cure, error = _WEB_CURE, cast("Exception", error.__cause__ or error)  # fsspec calls everything not found.
        first_line = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line[:_MOST_CAUSE_CHARACTERS]}"
        raise InputError(f"Cannot reach {url} ({cause}). {cure}") from None


def is_folder(path: Path) -> bool:
    """As `is_dir`, but it needs no right to list a bucket, and no index pages on a web server."""
    remote: Any = path
    if is_web(path):
        return not path.name.endswith(_FILE_SUFFIXES) and bool(_zarr_metadata(remote) or children(remote))
    if not is_remote(path):
        return path.is_dir()
    if path.suffix in HDF5_SUFFIXES:  # It is asked often, and this takes no request.
        return False
    with suppress(FileNotFoundError):
        facts = file_system(remote).info(remote.path)
        # Some tools mark a folder with an empty object of its name.
        return bool(facts["type"] == "directory" or (not facts["size"] and file_system(remote).isdir(remote.path)))
    return False


def children(folder: Path) -> list[Path]:
    """What a folder holds. On a web server that is what its index page links to, and nothing if it has none."""
    remote: Any = folder
    if not is_remote(folder):
        return list(folder.iterdir())
    with suppress(FileNotFoundError):
        # fsspec would search any answer without a type for links, and hold it in memory for that.
        if is_web(folder) and file_system(remote).info(remote.path).get("mimetype") != "text/html":
            return []
        inside = remote.path.rstrip("/") + "/"
        names = {name.removeprefix(inside).strip("/") for name in file_system(remote).ls(remote.path, detail=False)}
        return [folder / name for name in names if name and not {"/", "?"} & set(name)]
    return []


def listing(path: Path) -> dict[str, dict[str, Any]]:
    """fsspec's current facts on each file below a remote folder, by relative path. A lone file's path is empty.

    Of a zarr on a web server this has only the metadata, since index pages may be absent, partial or without sizes.
    """
    remote: Any = path
    with reaching(path):
        file_system(remote).invalidate_cache()
        if not is_folder(path):
            facts = file_system(remote).info(remote.path)
            if facts["size"] is None:
                raise InputError(f"The server does not give the size of {path}. Download it, and give its path.")
            return {"": facts}
        if is_web(path):
            return _zarr_metadata(remote)
        found = file_system(remote).find(remote.path, detail=True)
    inside = remote.path.rstrip("/")
    named = {name.removeprefix(inside).lstrip("/"): facts for name, facts in sorted(found.items())}
    folders = {"", *(str(parent) for name in named for parent in PurePosixPath(name).parents)}
    return {name: facts for name, facts in named.items() if name not in folders and not name.endswith("/")}


def _zarr_metadata(url: Any) -> dict[str, dict[str, Any]]:
    """The facts on the file that makes this address a zarr group or array, by its name, if there is one."""
    for name in () if "?" in url.path else _ZARR_METADATA:
        with suppress(FileNotFoundError):
            return {name: file_system(url).info(f"{url.path.rstrip('/')}/{name}")}
    return {}
