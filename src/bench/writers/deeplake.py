"""Open the `deeplake` store, and make batches of its columns. deeplake is imported only when it is used."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from bench.cells.batch import Batch
from bench.contracts import Stored

_CREDENTIALS = {
    "aws_access_key_id": "AWS_ACCESS_KEY_ID",
    "aws_secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "aws_session_token": "AWS_SESSION_TOKEN",
    "endpoint_url": "AWS_ENDPOINT_URL",
}


def open_dataset(path: Path) -> Any:
    """Open a dataset read-only. For S3, it gets the credentials and the endpoint from the environment."""
    import deeplake

    credentials = {key: os.environ[name] for key, name in _CREDENTIALS.items() if name in os.environ}
    use_credentials = credentials and str(path).startswith("s3://")
    return deeplake.open_read_only(str(path), creds=credentials if use_credentials else None)


def matrix_columns(stored: Stored) -> list[str]:
    """The names of the columns that hold `x` and the extras."""
    columns = []
    for name in ("x", *stored.extras):
        columns.append(name)
        if _is_ragged(stored):
            columns.append(f"{name}_indices")
    return columns


def assemble(columns: Mapping[str, Any], stored: Stored, label: str | None = None) -> Batch:
    """Make a batch of Deep Lake's columns, each of which has an item for each row."""

    def matrix(name: str) -> Any:
        if not _is_ragged(stored):
            return np.stack(columns[name]) if isinstance(columns[name], list) else columns[name]
        indptr = np.r_[0, np.cumsum([len(row) for row in columns[name]])]
        values = np.concatenate(list(columns[name]))
        indices = np.concatenate(list(columns[f"{name}_indices"]))
        return sp.csr_matrix((values, indices, indptr), shape=(len(indptr) - 1, stored.shape[1]))

    labels = np.asarray(columns[label], np.int64) if label else None
    return Batch(matrix("x"), np.asarray(columns["row"]), labels, {name: matrix(name) for name in stored.extras})


def _is_ragged(stored: Stored) -> bool:
    """Whether each row is stored as its non-zero values, with their indices in a second column."""
    return stored.sparse and stored.format == "deeplake"
