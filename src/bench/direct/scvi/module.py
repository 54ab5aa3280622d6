"""`ScviDataModule`: the loaders that scVI's training asks for, and the checks that its model can be saved."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule
from scvi.data import AnnDataManager

from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.direct.arguments import listed
from bench.direct.loader import DirectLoader, Transform
from bench.direct.scvi.fields import LABELS, Fields, Keys, Tensors

_ROWS_LOOKED_AT, _MOST_LOG = 256, 20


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
        """Each of the loader's cells once, in the files' order, and all of them on every rank.

        By default they are the training cells, and the validation cells if those are from the same files.
        """
        if loader is not None:
            return _yielding(loader.each_once(in_order=True), self._fields.translation(loader))
        rows = self._train.rows
        if self._validation is not None and self._validation.host.source.paths == self._train.host.source.paths:
            rows = np.union1d(rows, self._validation.rows)
        return _yielding(self._train.each_once(rows, in_order=True), self._translations[0])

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
