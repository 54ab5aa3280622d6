"""The base class of every dataset."""

from abc import ABC, abstractmethod
from pathlib import Path

from bench.cells.source import Source
from bench.datasets.outline import Outline
from bench.writers.cache import Cache, Recipe


class Dataset(ABC):
    """Where the rows come from. Write a frozen dataclass whose fields are the settings, with `outline` and `source`.

    Attributes
    ----------
    default_seconds
        The length of the timed window, if the user sets neither `max_seconds` nor `n_samples`.
    """

    default_seconds: float = 30

    @abstractmethod
    def outline(self) -> Outline:
        """Check the dataset and describe it, without generating or downloading anything."""

    @abstractmethod
    def source(self, cache: Cache) -> Source:
        """Open the rows. If the dataset has a `recipe`, this first makes it with `cache.ensure`."""

    def recipe(self) -> Recipe | None:
        """What must be generated or downloaded into the data folder before the rows can be read. By default nothing."""
        return None

    def would_find(self, path: Path) -> bool:
        """Whether a store at this path would lie among the dataset's own files. By default it would not."""
        return False
