"""The columns of `obs` as scVI has them: in the registry that a model saves, and in a batch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
import scvi
import torch
from numpy.typing import NDArray

from bench.cells.anndata_source import AnnDataSource
from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.cells.selection import check_column
from bench.cells.values import as_number, label_text, name_among, recoded
from bench.direct.loader import DirectLoader, Transform

LABELS = scvi.REGISTRY_KEYS.LABELS_KEY

Tensors: TypeAlias = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Keys:
    """The arguments of scVI's `setup_anndata`."""

    batch_key: str | None
    labels_key: str | None
    categorical_covariate_keys: tuple[str, ...]
    continuous_covariate_keys: tuple[str, ...]

    @property
    def categorical(self) -> list[str]:
        return list(filter(None, [self.batch_key, self.labels_key, *self.categorical_covariate_keys]))


class Fields:
    """What a model learns of the cells of these loaders. With `unlabeled`, that is the last category of the labels.

    `categories` has, for each categorical column, the values that any of the cells has, in the files' own types.
    """

    def __init__(self, loaders: Sequence[DirectLoader], keys: Keys, unlabeled: object | None) -> None:
        self.keys, self.genes, self._unlabeled = keys, loaders[0].var_names, unlabeled
        self._layer = loaders[0].host.source.parts[0].key.partition("layers/")[2] or None
        for loader in loaders:
            for key in (*keys.categorical, *keys.continuous_covariate_keys):
                check_column(loader.host.source, key, "ScviDataModule")
        self.categories = {key: self._values_in(loaders, key) for key in keys.categorical}

    def _values_in(self, loaders: Sequence[DirectLoader], key: str) -> list[Any]:
        takes_missing = key == self.keys.labels_key and self._unlabeled is not None
        names: list[str] = []
        for loader in loaders:
            column = loader.host.selection.column(key)[loader.rows].remove_unused_categories()
            if column.isna().any() and not takes_missing:
                raise InputError(f"Some cells have no {key}, which scVI needs. Leave them out with where= or rows=.")
            names += list(column[recoded(column, names).isna()].remove_unused_categories().categories)
        order = {name: code for code, name in enumerate(loaders[0].host.selection.column(key).categories)}
        names.sort(key=lambda name: order.get(name, len(order)))
        types = set().union(*(loader.host.source.value_types(key) for loader in loaders))
        are_numbers = all(dtype.kind != "O" for dtype in types)
        if takes_missing:
            unlabeled = name_among(pd.Index(names), self._unlabeled, are_numbers=are_numbers)
            if not (names := [name for name in names if name != unlabeled]):
                raise InputError(f"No cell has a label in {key}. Check labels_key and unlabeled_category.")
        # A saved model looks these up in the user's AnnData, where 1 is not "1".
        values = list(np.array(list(map(as_number, names)), np.result_type(*types))) if are_numbers else names
        return [*values, self._unlabeled] if takes_missing else values

    def registry(self, model_name: str) -> dict[str, Any]:
        """scVI makes it, from a tiny AnnData. With one that is written by hand, a saved model takes no AnnData."""
        n_obs = max(map(len, self.categories.values()), default=1)
        obs = pd.DataFrame(0.0, pd.RangeIndex(n_obs).astype(str), list(self.keys.continuous_covariate_keys))
        for key, values in self.categories.items():
            obs[key] = pd.Categorical.from_codes(np.arange(n_obs) % len(values), values)
        x = sp.eye(n_obs, len(self.genes), dtype=np.float32, format="csr")
        model = getattr(scvi.model, model_name)
        arguments = {
            name: list(own) or None if isinstance(own, tuple) else own for name, own in vars(self.keys).items()
        }
        if model_name == "SCANVI":
            arguments["unlabeled_category"] = self._unlabeled
        with warnings.catch_warnings(action="ignore"):  # They are about how few cells it has.
            tiny = anndata.AnnData(
                x, obs, pd.DataFrame(index=self.genes), layers={self._layer: x} if self._layer else {}
            )
            model.setup_anndata(tiny, layer=self._layer, **arguments)
        registry: dict[str, Any] = model._get_most_recent_anndata_manager(tiny).registry
        return registry

    def codes(self, loader: DirectLoader, key: str) -> NDArray[np.integer]:
        """For each row of the loader's files. A value that the model does not know is -1, or for a label unlabeled."""
        values, source = self.categories[key], loader.host.source
        codes = np.full(source.shape[0], -1, np.min_scalar_type(-len(values)))
        if key in source.obs_columns:
            codes[:] = recoded(loader.host.selection.column(key), [str(label_text(value)) for value in values]).codes
        if key == self.keys.labels_key and self._unlabeled is not None:
            codes[codes < 0] = len(values) - 1
        return codes

    def translation(self, loader: DirectLoader) -> "Translation":
        if not loader.var_names.equals(self.genes):
            raise InputError(
                "This loader has other genes than the training loader. Make it with genes=train.var_names."
            )
        keys, names = self.keys, scvi.REGISTRY_KEYS
        categorical = {
            names.BATCH_KEY: [keys.batch_key],
            names.LABELS_KEY: [keys.labels_key],
            names.CAT_COVS_KEY: keys.categorical_covariate_keys,
        }
        zeros = np.broadcast_to(np.int8(0), loader.host.source.shape[0])
        columns = {
            field: [zeros if key is None else self.codes(loader, key) for key in own]
            for field, own in categorical.items()
        }
        rows = loader.rows if keys.continuous_covariate_keys else None
        columns[names.CONT_COVS_KEY] = [
            _numbers(loader.host.source, key, rows) for key in keys.continuous_covariate_keys
        ]
        return Translation({field: own for field, own in columns.items() if own}, loader.transform)


def _numbers(source: AnnDataSource, key: str, rows: Any) -> NDArray[Any]:
    numbers = source.numbers(key)
    if numbers is None:
        raise InputError(
            f"{key} holds text or categories. Put it in categorical_covariate_keys, or store it as numbers."
        )
    if not np.isfinite(numbers[rows]).all():
        raise InputError(f"Some cells have no {key}, which scVI needs. Leave them out with where= or rows=.")
    return numbers.astype(np.float32)


@dataclass(frozen=True)
class Translation:
    """Turns a batch into what scVI's modules take, after the loader's own `transform`."""

    columns: dict[str, list[NDArray[Any]]]
    transform: Transform | None

    def __call__(self, batch: Batch) -> Tensors:
        if self.transform is not None:
            batch = self.transform(batch)
        tensors = {scvi.REGISTRY_KEYS.X_KEY: batch.x.to_dense()}
        for field, columns in self.columns.items():
            values = torch.from_numpy(np.stack([column[batch.rows] for column in columns], axis=1))
            tensors[field] = (values if values.is_floating_point() else values.long()).to(batch.x.device)
        return tensors

    def for_training(self, batch: Batch) -> Tensors:
        """Batch normalisation refuses a lone row. It comes twice, since leaving it out would put ranks out of step."""
        tensors = self(batch)
        return tensors if len(batch.rows) > 1 else {field: torch.cat([own, own]) for field, own in tensors.items()}
