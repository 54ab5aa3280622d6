"""A collection in a LaminDB instance."""

import functools
from dataclasses import dataclass, fields, replace

from bench.cells.source import Source
from bench.datasets.base import Outline
from bench.datasets.files import Files, Reading
from bench.system.lamin import find_collection
from bench.writers.cache import Cache, Recipe


@dataclass(frozen=True)
class Lamin(Reading):
    """The files of the collection that `key` or `uid` names. The other settings are those of `Files`."""

    instance: str
    key: str | None = None
    uid: str | None = None
    stream: bool = False

    def outline(self) -> Outline:
        return replace(self.files().outline(), description=f"{self.instance}: {self.key or self.uid}")

    def recipe(self) -> Recipe | None:
        return self.files().recipe()

    def source(self, cache: Cache) -> Source:
        return self.files().source(cache)

    def files(self) -> Files:
        settings = {field.name: getattr(self, field.name) for field in fields(Reading)}
        return Files(_paths(self.instance, self.key, self.uid), stream=self.stream, **settings)


@functools.cache
def _paths(instance: str, key: str | None, uid: str | None) -> tuple[str, ...]:
    return tuple(str(artifact.path) for artifact in find_collection(instance, key, uid).ordered_artifacts.all())
