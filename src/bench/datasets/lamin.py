"""A collection in a LaminDB instance."""

import functools
from dataclasses import dataclass, replace

from bench.cells.anndata_source import Join
from bench.cells.source import Source
from bench.config import Duration, Positive
from bench.datasets.base import Dataset
from bench.datasets.files import Files
from bench.datasets.outline import Outline
from bench.system.lamin import find_collection
from bench.writers.cache import Cache, Recipe


@dataclass(frozen=True)
class Lamin(Dataset):
    """The files of the collection that `key` or `uid` names. The other settings are those of `Files`."""

    instance: str
    key: str | None = None
    uid: str | None = None
    stream: bool = False
    layer: str | None = None
    label: str | None = None
    join: Join = None
    n_files: Positive | None = None
    n_obs: Positive | None = None
    default_seconds: Duration = 30

    def outline(self) -> Outline:
        return replace(self.files().outline(), description=f"{self.instance}: {self.key or self.uid}")

    def recipe(self) -> Recipe | None:
        return self.files().recipe()

    def source(self, cache: Cache) -> Source:
        return self.files().source(cache)

    def files(self) -> Files:
        paths = _paths(self.instance, self.key, self.uid)
        return Files(
            paths, self.layer, self.label, self.join, self.n_files, self.n_obs, self.stream, self.default_seconds
        )


@functools.cache
def _paths(instance: str, key: str | None, uid: str | None) -> tuple[str, ...]:
    return tuple(str(artifact.path) for artifact in find_collection(instance, key, uid).ordered_artifacts.all())
