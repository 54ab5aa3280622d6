"""Train scvi-tools' SCVI from files on disk. docs/training.md has an example."""

import copy
from functools import partial

import torch
from lightning.pytorch import LightningDataModule

from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.direct.loader import DirectLoader, Transform


class ScviDataModule(LightningDataModule):
    """What `SCVI().train(datamodule=...)` needs, from one loader or two.

    `batch_key` is the column of `obs` with scVI's batches, such as the donor. It must be among the loaders' extras.
    """

    def __init__(
        self, train: DirectLoader, validation: DirectLoader | None = None, batch_key: str | None = None
    ) -> None:
        super().__init__()
        path = None if batch_key is None else f"obs/{batch_key}"
        if path and path not in train.extra_categories:
            raise InputError(f'batch_key="{batch_key}" must be a column of categories, and in extras=["{path}"].')
        for loader in (train, validation):
            if path and loader is not None and (loader.host.selection.obs_at(loader.rows)[path] < 0).any():
                raise InputError(f"Some cells have no {batch_key}, which scVI needs. Leave them out with rows=.")
        if validation is not None and not (
            validation.var_names.equals(train.var_names)
            and validation.extra_categories.get(path or "") == train.extra_categories.get(path or "")
        ):
            raise InputError("The loaders differ in their genes or categories. Make both with one `split`.")
        self._train = _for_scvi(train, path)
        self._validation = None if validation is None else _for_scvi(validation, path)
        self.n_vars = train.shape[1]
        self.n_batch = len(train.extra_categories[path]) if path else 1
        self.n_train, self.n_val = train.shape[0], 0 if validation is None else validation.shape[0]
        self.n_obs = self.n_train + self.n_val

    def train_dataloader(self) -> DirectLoader:
        return self._train

    def val_dataloader(self) -> DirectLoader | list[DirectLoader]:
        return [] if self._validation is None else self._validation


def _for_scvi(loader: DirectLoader, path: str | None) -> DirectLoader:
    """A copy of the loader that yields what scVI's modules take."""
    own = copy.copy(loader)
    own.transform = partial(_as_scvi_batch, path=path, first=loader.transform)
    return own


def _as_scvi_batch(batch: Batch, path: str | None, first: Transform | None) -> dict[str, torch.Tensor]:
    if first is not None:
        batch = first(batch)
    x = batch.x.to_dense()
    zeros = torch.zeros((len(x), 1), dtype=torch.int64, device=x.device)
    codes = batch.extras[path].unsqueeze(1) if path and batch.extras else zeros
    return {"X": x, "batch": codes, "labels": zeros}
