"""A dataset's rows in one on-disk format."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from bench.console import Advance
from bench.datasets.source import Source


class Store(Protocol):
    """A frozen dataclass whose fields are the format's settings. With all at their defaults, any file of it serves."""

    format: ClassVar[str]
    version: ClassVar[int]  # Raised when the same settings would give other files.
    row_column: ClassVar[str | None]

    @property
    def compressed(self) -> bool: ...

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> Sequence[Path]:
        """Write the rows and these columns of `obs` in bounded memory, and return the parts in order."""
