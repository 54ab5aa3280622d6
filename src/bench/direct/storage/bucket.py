"""The storage for URLs."""

import time
from pathlib import Path

import numpy as np

from bench.cells.remote import CONNECTIONS, file_system, is_remote, reaching
from bench.direct.kernels.gather import Numbers
from bench.direct.storage.base import Raw, Staged
from bench.direct.storage.disk import Disk

_RETRY_PAUSES_SECONDS = (0.1, 0.5, 2.0)


class Bucket(Staged):
    """Reads with ranged requests, through fsspec. A request that fails or comes back short is tried again."""

    in_flight = CONNECTIONS
    most_gap = 2**19
    alignment = 1
    most_reads = 1
    step_bytes = 2**23

    def __init__(self, url: Path) -> None:
        self._url = url

    def _read_all(self, file: str, reads: Numbers, n_bytes: int) -> Raw:
        with reaching(file):
            contents = [self._request_with_retries(file, start, stop) for start, stop, _ in reads.tolist()]
        return np.frombuffer(b"".join(contents), np.uint8)

    def _request_with_retries(self, file: str, start: int, stop: int) -> bytes:
        for seconds in _RETRY_PAUSES_SECONDS:
            try:
                return self._request(file, start, stop)
            except (FileNotFoundError, PermissionError):
                raise
            except Exception:  # Each file system has types of its own for a dropped connection.
                time.sleep(seconds)
        return self._request(file, start, stop)

    def _request(self, file: str, start: int, stop: int) -> bytes:
        content: bytes = file_system(self._url).cat_file(file, start=start, end=stop)
        if len(content) != stop - start:
            raise OSError(f"{len(content)} bytes came in place of {stop - start}")
        return content


def plain_storage(path: Path) -> Staged:
    """A storage for the small reads that find where a file's chunks lie."""
    return Bucket(path) if is_remote(path) else Disk(direct_io=False)
