"""Several files as one matrix, whose rows any thread can read into a buffer."""

import resource
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.contracts import InputError
from bench.datasets.anndata_source import AnnDataSource
from bench.datasets.file_search import find
from bench.datasets.part import Part, inspect, reading
from bench.direct.buffers import Buffer
from bench.direct.gather import Spans
from bench.direct.readers import Reader, open_reader
from bench.io.anndata.groups import open_group
from bench.io.anndata.matrix import Rows
from bench.io.remote import is_remote


class Collection:
    """The files that `patterns` match, with a reader for each. Rows are numbered through the files, in order."""

    def __init__(self, patterns: Sequence[str], layer: str | None, label: str | None) -> None:
        parts = _inspect_files(patterns, layer, label)
        self._stamps = {part.path: _stamp(part.path) for part in parts if not is_remote(part.path)}
        self.source = AnnDataSource(parts, label)
        self.readers: list[Reader] = []
        self._first_rows = np.r_[0, np.cumsum(self.source.lengths)]
        # One indptr runs through all the files. A file's origin is where its values start in that count.
        self._indptr = np.zeros(self.source.shape[0] + 1, np.int64) if self.source.sparse else None
        self._origins = [0] * len(parts)
        for index, part in enumerate(parts):
            with reading(part.path):
                reader, indptr = open_reader(open_group(part.path)[part.key])
            self.readers.append(reader)
            if self._indptr is not None and indptr is not None:
                first_row = self._first_rows[index]
                self._origins[index] = int(self._indptr[first_row])
                self._indptr[first_row : first_row + len(indptr)] = indptr + self._origins[index]
        self._cold = True  # Whether the latest read went to the disk, so that the next probably will.

    def check_unchanged(self) -> None:
        """Raise if a file was changed or replaced, since the readers remember where its chunks lay."""
        for path, stamp in self._stamps.items():
            if not path.exists() or _stamp(path) != stamp:
                raise InputError(f"{path} has changed since the loader opened it. Make the loader anew.")

    def extents(self, rows: Rows) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where these rows start and stop among all the stored values."""
        if self._indptr is None:
            return rows * self.source.shape[1], (rows + 1) * self.source.shape[1]
        return self._indptr[rows], self._indptr[rows + 1]

    def read(self, rows: Rows, targets: NDArray[np.int64], buffer: Buffer) -> None:
        """Copy each row's values into the buffer, starting at its position in `targets`. The rows must ascend."""
        starts, stops = self.extents(rows)
        cuts = np.asarray(np.searchsorted(rows, self._first_rows))
        for index in np.flatnonzero(np.diff(cuts)).tolist():
            in_file = slice(cuts[index], cuts[index + 1])
            origin = self._origins[index]
            spans = Spans(starts[in_file] - origin, stops[in_file] - origin, targets[in_file])
            reads_before = _disk_reads()
            with reading(self.source.paths[index]):
                self.readers[index].read(rows[in_file] - self._first_rows[index], spans, buffer, self._cold)
            # Announcing reads costs more than copying cached rows does, so it is done only while the disk is in use.
            self._cold = _disk_reads() > reads_before


def _inspect_files(patterns: Sequence[str], layer: str | None, label: str | None) -> list[Part]:
    """The matching files that are not empty. Raises unless they have the same genes and are all sparse or all dense."""
    parts: list[Part] = []
    for path in chain.from_iterable(find(pattern, key="paths") for pattern in patterns):
        part = inspect(path, layer, label, section="")
        if not part.n_obs or not part.genes:
            continue
        first = parts[0] if parts else part
        if (part.genes, part.sparse) != (first.genes, first.sparse):
            what = "one is sparse and one dense" if part.genes == first.genes else "their genes differ"
            raise InputError(
                f"{first.path} and {path} cannot be read as one: {what}. "
                "Convert them first: bench prepare store=h5ad dataset=files dataset.path=... dataset.join=inner"
            )
        parts.append(replace(part, genes=first.genes))  # One copy of the names, which take megabytes for each file.
    if not parts:
        raise InputError(f"There are no rows to read in {', '.join(patterns) or 'an empty list of paths'}.")
    return parts


def _stamp(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _disk_reads() -> int:
    """A count that rises whenever this thread reads from the disk. Off Linux, it covers the whole process."""
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_inblock + usage.ru_majflt
