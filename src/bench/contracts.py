"""What the harness and a loader promise each other."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from bench.cells.batch import Batch
from bench.cells.job import TrainingJob


class Unsupported(Exception):
    """A loader cannot honour this request. The case is skipped, with the message as its reason."""


class Invalid(Exception):
    """What was delivered is not the source's rows."""


@dataclass(frozen=True, kw_only=True)
class Form:
    """What a dataset's rows are like, in its own files or in a store.

    Attributes
    ----------
    row_bytes
        The mean size of a row in memory.
    label
        The column of `obs` to deliver as labels, if any.
    item_shape, extras, images
        An item's own shape if it has several dimensions, the names of further attributes, and whether items are RGB.
    remote
        Whether the paths are URLs.
    details
        Facts that only this format has.
    atlas
        For a loader that `opens_atlas`: the arguments with which an `Atlas` makes these rows of the files.
    """

    sparse: bool = True
    row_bytes: int = 0
    label: str | None = None
    item_shape: tuple[int, ...] = ()
    extras: tuple[str, ...] = ()
    images: bool = False
    remote: bool = False
    details: Mapping[str, Any] = field(default_factory=dict)
    atlas: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Stored(Form):
    """The dataset's rows on disk, in one of the loader's formats. It also has the attributes of `Form`.

    Attributes
    ----------
    paths
        One AnnData file or zarr group for each part, in order. The matrix is `X`, CSR or dense, with the same genes.
        For a loader that `streams`, they may be `UPath`s, whose `str` is a URL.
    shape
        Rows, and values in each. Items of several dimensions are flattened here and in AnnData.
    categories
        The values of the `label` over all parts, as text.
    row_column
        The column of `obs` with each row's number in the source, if the store has changed their order.
    whole_rows
        If these rows are a sample, the number in the whole dataset. Choose automatic settings as for that many.
    in_place
        Whether `paths` are the dataset's own files, with all their columns, layers and `obsm`.
    """

    paths: tuple[Path, ...]
    shape: tuple[int, int]
    _: KW_ONLY
    format: str = "h5ad"
    categories: tuple[str, ...] = ()
    row_column: str | None = None
    whole_rows: int | None = None
    in_place: bool = False


# Two of the ways in which a job's genes and cells are cut. Any other is a library's own.
AFTER_READING, IN_THE_STORE = "after reading", "in the store"


@dataclass(frozen=True, kw_only=True)
class Request:
    """What every loader is asked for.

    Attributes
    ----------
    seed
        Differs between trials, and is the same on all ranks of one.
    device
        A torch device: `cpu` or `cuda:N`.
    pin_memory
        Whether batches will be copied to the device from pinned memory. The harness pins those that are not.
    cpus, memory_bytes
        This rank's share of what the process may really use.
    rank, world_size
        The ranks must split each epoch between them.
    out_of_core
        Whether the store stands for one that is far larger than memory, and is kept out of the page cache.
    from_disk
        Whether the user asked for every epoch to come from the disk or a bucket. A loader then keeps no rows.
    dense
        Whether the script that `bench tune` prints must make its batches dense, as they were for the model.
    artifacts
        A folder whose files are kept with the result. The numbers in a `metrics.json` there join the trial's.
    job, selection
        The training job, and in `open`, what it comes to in the source: a `bench.cells.selection.Selection`.
        That is None if the job is empty. A loader does only the parts that it names in `job_methods`.
    """

    batch_size: int
    shuffle: bool = True
    seed: int = 0
    device: str = "cpu"
    drop_last: bool = False
    pin_memory: bool = False
    cpus: int = 1
    memory_bytes: int = 2**32
    rank: int = 0
    world_size: int = 1
    out_of_core: bool = False
    from_disk: bool = False
    dense: bool = False
    artifacts: Path = Path()
    job: TrainingJob = field(default_factory=TrainingJob)
    selection: Any = None


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Roughly what one rank of a loader holds at once. `shared_bytes` is the part of it in /dev/shm.

    `row_bytes` is what the harness must copy to pinned memory for a row, if that is not `Stored.row_bytes`: more for
    a loader that makes sparse rows dense, and 0 for one that pins its batches or puts them on the GPU itself.
    """

    workers: int = 0
    memory_bytes: int = 0
    shared_bytes: int = 0
    row_bytes: int | None = None


@dataclass(kw_only=True)
class Chosen:
    """What a loader chose once it saw the files. It may fill this in until `open` ends.

    Attributes
    ----------
    settings
        What its automatic settings came to, as numbers or text.
    job_methods
        How it did those parts of the job for which `Loader.job_methods` could not yet tell.
    route
        If it has several ways to read a file, the one that it took.
    block_rows
        How many neighbouring rows it draws at once under `balance`.
    in_memory, in_cache
        Whether it keeps its rows in memory, or on a disk. If it says so by the time `open` yields, the first epoch is
        timed apart.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    job_methods: dict[str, str] = field(default_factory=dict)
    route: str | None = None
    block_rows: int = 1
    in_memory: bool | None = None
    in_cache: bool = False


type Epochs = Callable[[int], Iterable[Batch]]
type Step = Callable[[Batch], object]  # Trains on a batch that is on the device.


@dataclass(frozen=True)
class Opened:
    """What `Loader.open` yields in place of its bare `epochs`, to say what it chose."""

    epochs: Epochs
    chosen: Chosen

    def __call__(self, epoch: int) -> Iterable[Batch]:
        return self.epochs(epoch)


def chosen_by(epochs: Epochs) -> Chosen:
    return epochs.chosen if isinstance(epochs, Opened) else Chosen()
