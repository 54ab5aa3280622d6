"""Train scvi-tools' SCVI and SCANVI from files on disk. docs/training.md has an example.

`ScviDataModule` has the loaders that scVI's training asks for, and checks that its model can be saved. The rest gives
the columns of `obs` as scVI has them: in the registry that a model saves, and in a batch.
"""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
import scvi
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from scvi.data import AnnDataManager
from scvi.model.base import RNASeqMixin

from bench.cells.atlas import Atlas
from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.cells.selection import check_column
from bench.cells.values import as_number, label_text, name_among, recoded
from bench.direct.arguments import listed
from bench.direct.loader import DirectLoader, Transform

_ROWS_LOOKED_AT, _MOST_LOG = 256, 20
LABELS = scvi.REGISTRY_KEYS.LABELS_KEY

Tensors: TypeAlias = dict[str, torch.Tensor]


class ScviDataModule(LightningDataModule):
    """What SCVI and SCANVI train from. The keys name columns of `obs`, as they do in scVI's `setup_anndata`.

    Attributes
    ----------
    registry
        Make the model with it: `SCVI(registry=module.registry)`. SCANVI also takes `datamodule=module`.
    labels
        The values of `labels_key`, which SCANVI reads. A cell whose label is missing counts as `unlabeled_category`.
    """

    def __init__(
        self,
        train: DirectLoader,
        validation: DirectLoader | None = None,
        batch_key: str | None = None,
        *,
        labels_key: str | None = None,
        unlabeled_category: str | int = "Unknown",
        categorical_covariate_keys: Sequence[str] | None = None,
        continuous_covariate_keys: Sequence[str] | None = None,
        model_name: str = "SCVI",
    ) -> None:
        super().__init__()
        if model_name not in ("SCVI", "SCANVI"):
            raise InputError(f'model_name={model_name!r} should be "SCVI" or "SCANVI".')
        if model_name == "SCANVI" and labels_key is None:
            raise InputError("SCANVI learns from labels. Pass labels_key, the column of obs that has them.")
        keys = Keys(
            batch_key, labels_key, listed(categorical_covariate_keys or ()), listed(continuous_covariate_keys or ())
        )
        self._train, self._validation, self._is_scanvi = train, validation, model_name == "SCANVI"
        loaders = [train] if validation is None else [train, validation]
        has_unlabeled = labels_key is not None and (self._is_scanvi or any(_lacks(own, labels_key) for own in loaders))
        self._fields = fields = Fields(loaders, keys, unlabeled_category if has_unlabeled else None)
        self._translations = [fields.translation(loader) for loader in loaders]

        self.n_train, self.n_val = train.shape[0], 0 if validation is None else validation.shape[0]
        self.n_obs, self.n_vars = self.n_train + self.n_val, train.shape[1]
        self.registry = fields.registry(model_name)
        self.registry["field_registries"]["X"]["state_registry"]["n_obs"] = self.n_obs
        self.registry["field_registries"]["X"]["summary_stats"]["n_cells"] = self.n_obs
        self.labels = self.registry["field_registries"][LABELS]["state_registry"]["categorical_mapping"]
        # An SCVI that was made without a registry takes its sizes from these.
        self.n_batch, self.n_labels = len(fields.categories[batch_key]) if batch_key else 1, len(self.labels)
        self.n_continuous_cov = len(keys.continuous_covariate_keys)
        self.n_cats_per_cov = [len(fields.categories[key]) for key in keys.categorical_covariate_keys] or None

    def train_dataloader(self) -> DirectLoader | list[DirectLoader]:
        """For SCANVI, each step also gets a batch of labelled cells, as it does in memory."""
        translate = self._translations[0].for_training
        if not self._is_scanvi:
            return _yielding(self._train, translate)
        rows = self._train.rows
        labelled = rows[self._translations[0].columns[LABELS][0][rows] < self.n_labels - 1]
        if len(labelled) == len(rows):
            return _yielding(self._train, partial(_with_its_labelled_cells, translate, self.n_labels - 1))
        if not len(labelled):
            raise InputError("None of the training cells has a label. Split them another way.")
        return [_yielding(self._train, translate), _yielding(self._train.each_once(labelled), translate)]

    def val_dataloader(self) -> DirectLoader | list[DirectLoader]:
        if self._validation is None:
            return []
        translate = self._translations[1]
        with_labelled = partial(_with_its_labelled_cells, translate, self.n_labels - 1)
        return _yielding(self._validation, with_labelled if self._is_scanvi else translate)

    def inference_dataloader(self, loader: DirectLoader | None = None) -> DirectLoader:
        """Each of the loader's cells once, in the order of its `atlas`, and all of them on every rank.

        By default they are the training cells, and the validation cells if both loaders have the same `obs`.
        """
        if loader is not None:
            return _yielding(loader.each_once(in_order=True), self._fields.translation(loader))
        rows = self._train.rows
        if self._validation is not None and _have_same_obs(self._train.host.source, self._validation.host.source):
            rows = np.union1d(rows, self._validation.rows)
        return _yielding(self._train.each_once(rows, in_order=True), self._translations[0])

    def to_anndata(self, atlas: Atlas) -> anndata.AnnData:
        """These cells in memory, as the model takes them for normalised and differential expression."""
        atlas = atlas[:, self._fields.genes]
        x, obs = atlas.take(np.arange(len(atlas))).astype(np.float32), atlas.obs.copy()
        if (key := self._fields.keys.labels_key) in obs and self._fields.unlabeled is not None:
            obs[key] = obs[key].astype(object).where(obs[key].notna(), self._fields.unlabeled).astype("category")
        layer = self._fields.layer
        return anndata.AnnData(x, obs, pd.DataFrame(index=self._fields.genes), layers={layer: x} if layer else {})

    def setup(self, stage: str) -> None:
        """Before the first step, see to it that the model fits these cells, and that it will save and load."""
        model = getattr(self.trainer, "_model", None)  # scVI's trainer has it.
        if model is None:
            return
        if not hasattr(model, "registry_"):
            model.registry_, model._adata, model._adata_manager = self.registry, None, None
            model.summary_stats = AnnDataManager._get_summary_stats_from_registry(self.registry)
        name = "SCANVI" if hasattr(model, "unlabeled_category_") else "SCVI"
        if self._is_scanvi != (name == "SCANVI"):
            raise InputError(f'This model is {name}. Make its ScviDataModule with model_name="{name}".')
        if _meanings(model.registry_) != _meanings(self.registry):
            raise InputError(
                "The model has other genes or categories than these cells. Pass it registry=module.registry."
            )
        if model.module.gene_likelihood != "normal" and _looks_like_logs(self._train):
            warnings.warn(
                "These values look like logarithms, and this model needs raw counts. Pass the loader their layer=.",
                stacklevel=2,
            )
        if self._is_scanvi and model.n_labels != self.n_labels - 1:
            raise InputError("This SCANVI would not load once it is saved. Make it with datamodule=module as well.")
        arguments = model.init_params_["non_kwargs"]
        if "datamodule" in arguments:  # It would be saved with the model, which would then need this package.
            arguments["datamodule"] = None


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
        self.keys, self.genes, self.unlabeled = keys, loaders[0].var_names, unlabeled
        layers = {part.key.partition("layers/")[2] or None for part in loaders[0].host.source.parts}
        self.layer = layers.pop() if len(layers) == 1 else None
        for loader in loaders:
            for key in (*keys.categorical, *keys.continuous_covariate_keys):
                check_column(loader.host.source, key, "ScviDataModule")
        self.categories = {key: self._values_in(loaders, key) for key in keys.categorical}

    def _values_in(self, loaders: Sequence[DirectLoader], key: str) -> list[Any]:
        takes_missing = key == self.keys.labels_key and self.unlabeled is not None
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
            unlabeled = name_among(pd.Index(names), self.unlabeled, are_numbers=are_numbers)
            if not (names := [name for name in names if name != unlabeled]):
                raise InputError(f"No cell has a label in {key}. Check labels_key and unlabeled_category.")
        # A saved model looks these up in the user's AnnData, where 1 is not "1".
        values = list(np.array(list(map(as_number, names)), np.result_type(*types))) if are_numbers else names
        return [*values, self.unlabeled] if takes_missing else values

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
            arguments["unlabeled_category"] = self.unlabeled
        with warnings.catch_warnings(action="ignore"):  # They are about how few cells it has.
            tiny = anndata.AnnData(x, obs, pd.DataFrame(index=self.genes), layers={self.layer: x} if self.layer else {})
            model.setup_anndata(tiny, layer=self.layer, **arguments)
        registry: dict[str, Any] = model._get_most_recent_anndata_manager(tiny).registry
        return registry

    def codes(self, loader: DirectLoader, key: str) -> NDArray[np.integer]:
        """For each row of the loader's files. A value that the model does not know is -1, or for a label unlabeled."""
        values, source = self.categories[key], loader.host.source
        codes = np.full(source.shape[0], -1, np.min_scalar_type(-len(values)))
        if key in source.obs_columns:
            codes[:] = recoded(loader.host.selection.column(key), [str(label_text(value)) for value in values]).codes
        if key == self.keys.labels_key and self.unlabeled is not None:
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


def _refuse_our_loaders(method: str, dropped: Sequence[str] = ()) -> None:
    """Make one of scVI's methods raise if it gets a `DirectLoader` with any of the `dropped` arguments, or at all.

    With `dataloader=`, scvi-tools 1.5 drops those in silence. Its differential expression also counts a label that the
    model has not seen as the last one, and reads an earlier AnnData in place of the loader.
    """
    original = getattr(RNASeqMixin, method)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def checked(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        lost = [name for name in dropped if given.get(name) is not None]
        if hasattr(given.get("dataloader"), "each_once") and (lost or not dropped):
            fault = f"would ignore {lost[0]}" if lost else "can take other cells or labels than those given"
            raise InputError(f"With dataloader=, scVI's {method} {fault}. Pass module.to_anndata(atlas) as adata.")
        return original(*arguments, **options)

    setattr(RNASeqMixin, method, checked)


_refuse_our_loaders("get_normalized_expression", dropped=("transform_batch", "gene_list", "indices"))
_refuse_our_loaders("differential_expression")


def _have_same_obs(atlas: Atlas, other: Atlas) -> bool:
    return atlas.paths == other.paths and np.array_equal(atlas.file_rows, other.file_rows)  # type: ignore[arg-type]


def _lacks(loader: DirectLoader, key: str) -> bool:
    """Whether any of the loader's cells has no value in this column."""
    return key in loader.host.source.obs_columns and bool(loader.host.selection.column(key)[loader.rows].isna().any())


def _looks_like_logs(loader: DirectLoader) -> bool:
    """Estimated counts have fractions too, but also large values."""
    block = loader.host.source.take(np.sort(loader.rows[:_ROWS_LOOKED_AT]))
    values = block.data if loader.host.source.sparse else block
    return bool((values % 1).any() and values.max() < _MOST_LOG)


def _meanings(registry: dict[str, Any]) -> list[Any]:
    """What a model's inputs and codes stand for."""
    states = [field["state_registry"] for field in registry["field_registries"].values()]
    lists = [
        state[key] for state in states for key in ("column_names", "categorical_mapping", "columns") if key in state
    ]
    lists += [values for state in states for values in state.get("mappings", {}).values()]
    return [list(map(str, values)) for values in lists]


def _yielding(loader: DirectLoader, transform: Transform) -> DirectLoader:
    own = copy.copy(loader)
    own.transform = transform
    return own


def _with_its_labelled_cells(
    translate: Callable[[Batch], Tensors], unlabeled: int, batch: Batch
) -> tuple[Tensors, Tensors | None]:
    tensors = translate(batch)
    is_labelled = tensors[LABELS][:, 0] != unlabeled
    return tensors, {field: own[is_labelled] for field, own in tensors.items()} if is_labelled.any() else None


def _numbers(source: Atlas, key: str, rows: Any) -> NDArray[Any]:
    numbers = source.numbers(key)
    if numbers is None:
        raise InputError(
            f"{key} holds text or categories. Put it in categorical_covariate_keys, or store it as numbers."
        )
    if not np.isfinite(numbers[rows]).all():
        raise InputError(f"Some cells have no {key}, which scVI needs. Leave them out with where= or rows=.")
    return numbers.astype(np.float32)
