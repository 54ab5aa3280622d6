"""Paths that may be URLs. fsspec is imported only for one that is."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from bench.contracts import InputError

CONNECTIONS = 64  # To one bucket, for any loader. botocore's default of 10 would set the rate.
# Its other defaults would wait for minutes on a dead endpoint.
_TIMEOUTS = {"connect_timeout": 5, "read_timeout": 30, "retries": {"max_attempts": 1}}
_S3 = {"config_kwargs": _TIMEOUTS | {"max_pool_connections": CONNECTIONS}}
_CURES = {  # The first that matches is given.
    FileNotFoundError: "Check the bucket and the key.",
    PermissionError: "Check the credentials in the environment, such as AWS_ACCESS_KEY_ID.",
    ImportError: "Install its fsspec package. For s3:// that is the extra `s3`: pip install s3fs",
    Exception: "Check the endpoint (AWS_ENDPOINT_URL), the network and the credentials.",
}
_MOST_CAUSE_CHARACTERS = 200
_COPY_BUFFER_BYTES = 2**24


def is_remote(path: object) -> bool:
    return "://" in str(path)


def locate(text: str) -> Path:
    """A `Path` for a local path. For a URL it is a `UPath`, which has all of `Path` that this project uses."""
    if not is_remote(text) or text.startswith("file://"):
        return Path(text.removeprefix("file://")).expanduser()
    if re.match(r"\w+://[^/]*@", text):
        raise InputError(f"{text} has credentials in it, which libraries would print. Put them in the environment.")
    from fsspec.config import conf
    from upath import UPath

    conf["s3"] = _S3 | conf.get("s3", {})  # There, so that it also holds for the libraries that open URLs themselves.
    with reaching(text):
        return cast("Path", UPath(text))


@contextmanager
def reaching(url: object) -> Iterator[None]:
    """Turn whatever a remote file system raises into an `InputError` that names the URL and the cure."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cure = next(cure for kind, cure in _CURES.items() if isinstance(error, kind))
        first_line = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line[:_MOST_CAUSE_CHARACTERS]}"
        raise InputError(f"Cannot reach {url} ({cause}). {cure}") from None


def listing(path: Path) -> dict[str, dict[str, Any]]:
    """fsspec's current facts on each file below a remote folder, by relative path. A lone file's path is empty."""
    remote: Any = path
    with reaching(path):
        remote.fs.invalidate_cache()
        found = remote.fs.find(remote.path, detail=True) or {remote.path: remote.fs.info(remote.path)}
    return {name.removeprefix(remote.path.rstrip("/")).lstrip("/"): facts for name, facts in sorted(found.items())}


def copy_all(originals: Sequence[Path], folder: Path) -> Iterator[Path]:
    """Copy files and folders, from anywhere to anywhere, and yield each copy when it is whole."""
    for index, original in enumerate(originals):
        duplicate = folder / f"{index}-{original.name}"
        for name in _file_names(original) or [""]:
            source = original / name if name else original
            target = duplicate / name if name else duplicate
            if not is_remote(target):
                target.parent.mkdir(parents=True, exist_ok=True)
            with source.open("rb") as reader, target.open("wb") as writer:
                shutil.copyfileobj(reader, writer, _COPY_BUFFER_BYTES)
        yield duplicate


def _file_names(folder: Path) -> list[str]:
    """The relative paths of the files below a local or remote folder."""
    if is_remote(folder):
        return [name for name, facts in listing(folder).items() if facts["type"] == "file"]
    return [os.path.relpath(Path(parent, name), folder) for parent, _, names in os.walk(folder) for name in names]
