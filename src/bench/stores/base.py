"""The base class of every store, and that of the stores that are AnnData."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from bench.cells.batch import Batch
from bench.cells.groups import open_group
from bench.cells.matrix import Matrix, by_part, stack
from bench.cells.source import Source
from bench.contracts import Stored, Unsupported
from bench.datasets.base import Outline
from bench.system.console import Advance
from bench.writers import zarr_pipeline  # noqa: F401 (importing it is what counts)

type Read = Callable[[int, int], Batch]  # Given a start and a stop, it returns the rows between them.


class Store(ABC):
    """An on-disk format, into which a dataset is converted once.

    Write a frozen dataclass whose fields are the format's settings, set `format`, and write `write`. A dataset that
    has the format already is read where it lies, unless a setting differs from its default.

    Attributes
    ----------
    format
        The name that loaders list in their `formats`. It is also the name of the store's YAML file.
    version
        Raise it when the same settings would give other files, so that the data is converted again. A store from
        outside this package needs no version: any edit to its Python file has the same effect.
    row_column
        If the store changes the order of the rows, the column of `obs` that keeps each row's number in the source.
    requires, extra
        The distributions that it needs, and the extra of loaderbench that installs them.
    details
        Facts about the layout that its loaders need. They receive them as `Stored.details`.
    stands_in_for
        The library whose own converter `write` replaces, if any. The conversion's time is then not that library's.
    """

    format: ClassVar[str]
    version: ClassVar[int] = 1
    row_column: ClassVar[str | None] = None
    requires: ClassVar[tuple[str, ...]] = ()
    extra: ClassVar[str | None] = None
    details: ClassVar[Mapping[str, Any]] = {}
    stands_in_for: ClassVar[str | None] = None

    @abstractmethod
    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> Sequence[Path]:
        """Write all rows and these columns of `obs` into `folder`, and return the paths that become `Stored.paths`.

        The source may be far larger than memory, so take it in pieces. Call `advance` with each piece's length.
        """

    def warm_up(self, source: Source) -> None:  # noqa: B027
        """Called before `write`, off the clock, for work such as compiling. By default it does nothing."""

    def destination(self) -> str | None:
        """A path of the user's choice, to which the one path that `write` returns is moved. By default none."""
        return None

    def matrices(self) -> tuple[str, ...]:
        """The layers and entries of `obsm` that it keeps, such as "obsm/X_pca". By default none."""
        return ()

    def row_bytes(self, outline: Outline) -> int:
        """Estimate a row's size on disk, to check that there is room. By default it is the row's size in memory."""
        return outline.row_bytes

    def reader(self, stored: Stored) -> AbstractContextManager[Read]:
        """Open the store for reading slices without a loader. Only `workload=read` and `workload=write` need this."""
        raise Unsupported(f"The store {self.format} has no `reader` method, which this workload needs.")


class AnnDataStore(Store):
    """A store of .h5ad or zarr files. A slice that is read may span several of them."""

    def reader(self, stored: Stored) -> AbstractContextManager[Read]:
        groups = [open_group(path) for path in stored.paths]
        matrices = [Matrix(group["X"], cache_indptr=True) for group in groups]
        lengths = [matrix.shape[0] for matrix in matrices]
        source_rows = None
        if stored.row_column:
            source_rows = np.concatenate([group["obs"][stored.row_column][...] for group in groups])

        def read(start: int, stop: int) -> Batch:
            positions = np.arange(start, stop)
            x = stack([matrices[part].take(rows) for part, rows in by_part(positions, lengths)])
            return Batch(x, positions if source_rows is None else source_rows[positions])

        return nullcontext(read)
