"""A dataset's rows in one on-disk format."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar, Protocol

from bench.console import Advance
from bench.contracts import Batch, Stored
from bench.datasets.source import Outline, Source

type Read = Callable[[int, int], Batch]  # The rows from a start to a stop.


class Store(Protocol):
    """A frozen dataclass whose fields are the format's settings. With all at their defaults, any file of it serves.

    It may also have an `extra` that installs what it `requires`, and `details` for `Stored`.
    """

    format: ClassVar[str]
    version: ClassVar[int]  # Raised when the same settings would give other files.
    row_column: ClassVar[str | None]
    requires: ClassVar[tuple[str, ...]]

    def row_bytes(self, outline: Outline) -> int:
        """Roughly what a row will take on disk."""

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> Sequence[Path]:
        """Write the rows and these columns of `obs` in bounded memory, and return the parts in order."""

    def reader(self, stored: Stored) -> AbstractContextManager[Read]:
        """Open it for reading slices, with nothing but the format's own library."""
