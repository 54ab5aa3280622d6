"""MappedCollection with row numbers. It has a module of its own because it imports lamindb, and workers unpickle it."""

from typing import Any

import numpy as np
from lamindb.core import MappedCollection
from torch.utils.data import default_collate

from bench.contracts import Stored
from bench.io.anndata.frames import label_text
from bench.io.anndata.matrix import Rows
from bench.loaders.rows import label_codes


class NumberedCollection(MappedCollection):  # type: ignore[misc]
    """Takes a batch's row numbers, and gives its matrix, those numbers and its label codes.

    It is a subclass and not a wrapper, since `torch_worker_init_fn` must find it as the DataLoader's dataset.
    """

    def __init__(self, stored: Stored, *, parallel: bool) -> None:
        super().__init__(
            list(map(str, stored.paths)),
            obs_keys=stored.label,
            join=None,  # A store's genes are aligned already.
            encode_labels=False,
            cache_categories=bool(stored.categories),  # lamindb 2.12 cannot cache an empty list of them.
            parallel=parallel,
        )
        self._label = stored.label
        self._codes = label_codes(stored)

    def __getitem__(self, rows: Rows) -> tuple[Any, Rows, Rows | None]:
        read_row = super().__getitem__
        items = [read_row(row) for row in rows]
        labels = np.array([self._codes[label_text(item[self._label])] for item in items]) if self._label else None
        return default_collate([item["X"] for item in items]), rows, labels
