"""Let every loader make as many requests to a bucket at once as `direct` does."""

import os

import fsspec.config
import zarr

from bench.cells.errors import InputError
from bench.cells.remote import CONNECTIONS, is_s3, s3_options
from bench.contracts import Stored

_VARIABLE = "ZARR_ASYNC__CONCURRENCY"


def default_concurrency(stored: Stored) -> int | None:
    """zarr's `async.concurrency` for this store: the user's variable, or `CONNECTIONS`. None for a local store."""
    if not stored.remote:
        return None
    text = os.environ.get(_VARIABLE, str(CONNECTIONS))
    if not text.isdecimal() or not int(text):
        raise InputError(f"{_VARIABLE} is {text!r}. Set it to a whole number above 0, or unset it for {CONNECTIONS}.")
    return int(text)


def allow_requests(stored: Stored, concurrency: int | None) -> None:
    """Set up zarr and s3fs for that many requests at once, in this process and its workers. None changes nothing."""
    if concurrency is None:
        return
    zarr.config.set({"async.concurrency": concurrency})
    os.environ[_VARIABLE] = str(concurrency)  # A spawned worker reads its config anew.
    if any(map(is_s3, stored.paths)):
        s3 = fsspec.config.conf.setdefault("s3", {})  # It also reaches the libraries that open URLs themselves.
        s3.update(s3_options())
        s3["config_kwargs"] = s3["config_kwargs"] | {"max_pool_connections": pool_size(concurrency)}


def pool_size(concurrency: int) -> int:
    """The connections that s3fs may have. A number that the user gave fsspec holds, unless zarr is to exceed ours."""
    given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return concurrency if concurrency > CONNECTIONS else int(given.get("max_pool_connections", CONNECTIONS))
