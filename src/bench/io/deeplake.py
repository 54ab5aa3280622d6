"""Open the `deeplake` store, and make batches of its columns. deeplake is imported only when it is used."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from bench.contracts import Batch, Stored

_CREDENTIALS = {
    "aws_access_key_id": "AWS_ACCESS_KEY_ID",
    "aws_secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "aws_session_token": "AWS_SESSION_TOKEN",
    "endpoint_url": "AWS_ENDPOINT_URL",
}


def open_dataset(path: Path) -> Any:
    import deeplake

    given = {key: os.environ[name] for key, name in _CREDENTIALS.items() if name in os.environ}
    return deeplake.open_read_only(str(path), creds=given if given and str(path).startswith("s3://") else None)


def matrix_columns(stored: Stored) -> list[str]:
    return [
        name + suffix
        for name in ("x", *stored.extras)
        for suffix in (("", "_indices") if _is_ragged(stored) else ("",))
    ]


def assemble(columns: Mapping[str, Any], stored: Stored, label: str | None = None) -> Batch:
    """Each column has an item for each row."""

    def matrix(name: str) -> Any:
        if not _is_ragged(stored):
            return np.stack(columns[name]) if isinstance(columns[name], list) else columns[name]
        indptr = np.r_[0, np.cumsum([len(row) for row in columns[name]])]
        parts = (np.concatenate(list(columns[own])) for own in (name, f"{name}_indices"))
        return sp.csr_matrix((*parts, indptr), (len(indptr) - 1, stored.shape[1]))

    labels = np.asarray(columns[label], np.int64) if label else None
    return Batch(matrix("x"), np.asarray(columns["row"]), labels, {name: matrix(name) for name in stored.extras})


def _is_ragged(stored: Stored) -> bool:
    return stored.sparse and stored.format == "deeplake"
