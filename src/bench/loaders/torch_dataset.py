"""A user's own map-style torch Dataset, under a DataLoader. docs/own-loader.md has its YAML."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.cells.matrix import Rows
from bench.config import Count
from bench.contracts import AFTER_READING, Chosen, Epochs, Footprint, Opened, Request, Stored
from bench.loaders.base import Loader
from bench.loaders.frameworks import data_loader, dense_footprint, with_default_workers
from bench.loaders.job import cut
from bench.loaders.rows import BY_SAMPLER, JobBatches, chosen_genes, numbering
from bench.system.user_code import Named, UserCall, UserCodeFailed


@dataclass(frozen=True)
class TorchDataset(Loader):
    """Item `i` of the Dataset must be row `i` of the files: an array, or a tuple or dict whose first entry is one."""

    dataset: Named
    num_workers: Count | None = None
    collate_fn: str | None = None
    changes_values: bool = False

    formats: ClassVar[tuple[str, ...]] = ("h5ad", "zarr")
    called_in_trial: ClassVar[tuple[str, ...]] = ("dataset",)

    def __post_init__(self) -> None:
        UserCall.of("loader.dataset", self.dataset).check_module_exists()

    def resolve(self, stored: Stored, request: Request) -> Self:
        return with_default_workers(self, stored, request)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        return dense_footprint(self.num_workers or 0, stored, request)

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        return {"genes": AFTER_READING} | BY_SAMPLER

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from torch.utils.data import default_collate

        call = UserCall.of("loader.dataset", self.dataset)
        collate = UserCall.of("loader.collate_fn", self.collate_fn).load() if self.collate_fn else default_collate
        reader = _BatchReader(_open_dataset(call, stored), collate, stored.shape[1], chosen_genes(request))
        sampler = JobBatches(stored.shape[0], request)
        loader = data_loader(reader, self.num_workers, sampler)
        rows_and_labels = numbering(stored)  # A Dataset has its own codes for labels, which the audit cannot know.
        cut_by_dataset = False

        def batches(epoch: int) -> Iterator[Batch]:
            nonlocal cut_by_dataset
            sampler.epoch = epoch
            for read in loader:
                if isinstance(read, InputError):
                    raise read
                x, positions, cut_by_dataset = read
                yield Batch(x, *rows_and_labels(positions))

        chosen = Chosen()
        yield Opened(batches, chosen)
        if cut_by_dataset:
            chosen.job_methods["genes"] = "the Dataset"


def _open_dataset(call: UserCall, stored: Stored) -> Any:
    """It is given the files if it has a parameter `paths`. With a parameter `path`, each file gets a Dataset."""
    from torch.utils.data import ConcatDataset, IterableDataset

    unset = inspect.signature(call.load()).parameters.keys() - call.keywords.keys()
    paths = list(map(str, stored.paths))
    if "path" in unset:
        datasets = [call.call(path=path) for path in paths]
    else:
        datasets = [call.call(paths=paths) if "paths" in unset else call.call()]
    if isinstance(datasets[0], IterableDataset) or not hasattr(datasets[0], "__len__"):
        raise InputError(
            f"{call.name} has no numbered items, so its rows cannot be audited. "
            "Write a loader that yields each batch with its row numbers: see docs/own-loader.md."
        )
    dataset = datasets[0] if len(datasets) == 1 else ConcatDataset(datasets)
    if len(dataset) != stored.shape[0]:
        raise InputError(
            f"{call.name} has {len(dataset):,} items, and the files have {stored.shape[0]:,} rows. "
            "Give it an item for each row, and choose cells with where.COLUMN=[...]."
        )
    return dataset


@dataclass
class _BatchReader:
    """Fetches and collates a batch as a DataLoader would, and keeps its row numbers with it."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    n_vars: int
    columns: Any

    def __getitem__(self, positions: Rows) -> tuple[Any, Rows, bool] | InputError:
        """The matrix, the positions, and whether the Dataset had cut the genes itself.

        An error is returned, since a worker would bury one that is raised in torch's own traceback.
        """
        indices = positions.tolist()
        try:
            read_many = getattr(self.dataset, "__getitems__", None)
            x = self.collate(read_many(indices) if read_many else [self.dataset[index] for index in indices])
        except Exception as error:
            return UserCodeFailed.of("The Dataset", error)
        if isinstance(x, Mapping):
            x = next((x[key] for key in ("x", "X") if key in x), next(iter(x.values())))
        elif isinstance(x, list | tuple):
            x = x[0]
        if getattr(x, "ndim", 0) < 2:
            return InputError('The Dataset must give a cell\'s counts first in each item, or in a dict under "x".')
        if x.ndim > 2:  # A row of a sparse matrix has the shape (1, genes).
            x = x.reshape(len(x), -1)
        if x.shape[1] == self.n_vars:
            return cut(x, columns=self.columns), positions, False
        return x, positions, True
