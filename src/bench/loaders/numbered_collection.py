"""MappedCollection with row numbers. It has a module of its own because it imports lamindb, and workers unpickle it."""

from typing import Any

import numpy as np
from lamindb.core import MappedCollection
from torch.utils.data import default_collate

from bench.cells.job import names_of
from bench.cells.matrix import Rows
from bench.contracts import Request, Stored
from bench.loaders.rows import LabelCodes, chosen_genes, stored_matrices


class NumberedCollection(MappedCollection):  # type: ignore[misc]
    """Takes a batch's row numbers, and gives its matrix, those numbers, its label codes and the job's matrices.

    It is a subclass and not a wrapper, since `torch_worker_init_fn` must find it as the DataLoader's dataset.
    """

    def __init__(self, stored: Stored, request: Request, *, parallel: bool) -> None:
        job = request.job
        layers, obsm = (
            [path.removeprefix(group) for path in stored_matrices(request) if path.startswith(group)]
            for group in ("layers/", "obsm/")
        )
        columns = list(dict.fromkeys(filter(None, [stored.label, *names_of(job.balance)])))
        super().__init__(
            list(map(str, stored.paths)),
            layers_keys=["X", *layers],
            obsm_keys=obsm or None,
            obs_keys=columns or None,
            join=None,  # A store's genes are aligned already.
            encode_labels=False,
            cache_categories=bool(stored.categories),  # lamindb 2.12 cannot cache an empty list of them.
            parallel=parallel,
        )
        self._label = stored.label
        self._codes = LabelCodes(stored)
        self._genes = chosen_genes(request)
        self._keys = {f"layers/{name}": name for name in layers} | {f"obsm/{name}": f"obsm_{name}" for name in obsm}

    def __getitem__(self, rows: Rows) -> tuple[Any, Rows, Rows | None, dict[str, Any]]:
        items = list(map(self._read_row, rows))
        labels = np.array([self._codes.of(item[self._label]) for item in items]) if self._label else None
        matrices = {path: default_collate([item[key] for item in items]) for path, key in self._keys.items()}
        return default_collate([item["X"] for item in items]), rows, labels, matrices

    def _read_row(self, row: int) -> Any:
        item = super().__getitem__(row)
        if self._genes is not None:
            item |= {key: item[key][self._genes] for key in self.layers_keys}
        return item
