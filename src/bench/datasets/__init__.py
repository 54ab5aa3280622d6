"""Where the rows come from."""

from typing import Protocol

from bench.cache import Cache, Recipe
from bench.datasets.source import Outline, Source


class Dataset(Protocol):
    @property
    def default_seconds(self) -> float:
        """The timed window, if the user sets none."""

    def outline(self) -> Outline:
        """Check the dataset and describe it, without generating anything."""

    def recipe(self) -> Recipe | None:
        """What must be in the cache before `source` can be read."""

    def source(self, cache: Cache) -> Source: ...
