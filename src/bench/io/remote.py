"""Paths that may be URLs. fsspec is imported only for one that is."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from bench.contracts import InputError

# The defaults would wait for minutes on a dead endpoint.
_S3 = {"config_kwargs": {"connect_timeout": 5, "read_timeout": 30, "retries": {"max_attempts": 1}}}
_CURES = {
    FileNotFoundError: "Check the bucket and the key.",
    PermissionError: "Check the credentials in the environment, such as AWS_ACCESS_KEY_ID.",
    ImportError: "Install its fsspec package. For s3:// that is the extra `s3`: pip install s3fs",
}


def is_remote(path: object) -> bool:
    return "://" in str(path)


def locate(text: str) -> Path:
    """A `UPath` for a URL, which has all of `Path` that this project uses."""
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
    """Name the URL and the cure for whatever a file system raises."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cure = next((cure for kind, cure in _CURES.items() if isinstance(error, kind)), None)
        cure = cure or "Check the endpoint (AWS_ENDPOINT_URL), the network and the credentials."
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        raise InputError(f"Cannot reach {url} ({cause}). {cure}") from None


def listing(path: Path) -> dict[str, dict[str, Any]]:
    """What a remote file, or every file below a remote folder, is now, by its path from there."""
    remote: Any = path
    with reaching(path):
        remote.fs.invalidate_cache()
        found = remote.fs.find(remote.path, detail=True) or {remote.path: remote.fs.info(remote.path)}
    return {name.removeprefix(remote.path.rstrip("/")).lstrip("/"): facts for name, facts in sorted(found.items())}


def copy_all(originals: Sequence[Path], folder: Path) -> Iterator[Path]:
    """Copy files and folders, from anywhere to anywhere, and yield each copy when it is whole."""
    for index, original in enumerate(originals):
        duplicate = folder / f"{index}-{original.name}"
        if is_remote(original):
            names = [name for name, facts in listing(original).items() if facts["type"] == "file"]
        else:
            names = [os.path.relpath(Path(at, name), original) for at, _, own in os.walk(original) for name in own]
        for name in names or [""]:
            source, target = (original / name, duplicate / name) if name else (original, duplicate)
            if not is_remote(target):
                target.parent.mkdir(parents=True, exist_ok=True)
            with source.open("rb") as reader, target.open("wb") as writer:
                shutil.copyfileobj(reader, writer, 2**24)
        yield duplicate
