"""Remote files as a compute node sees them, which may have no route to where they came from."""

from dataclasses import dataclass, replace

from bench.cells.errors import InputError
from bench.cells.source import Source
from bench.datasets.base import Dataset, Outline
from bench.datasets.files import Files
from bench.writers.cache import Cache


@dataclass(frozen=True)
class Downloaded(Dataset):
    """The copy of `files` in the data folder's `entry`. `planned` is their outline, as it was when planning."""

    files: Files
    entry: str
    planned: Outline

    @property
    def default_seconds(self) -> float:  # type: ignore[override]
        return self.files.default_seconds

    def outline(self) -> Outline:
        return self.planned

    def source(self, cache: Cache) -> Source:
        if (entry := cache.find(self.entry)) is None:
            raise InputError(
                f"The copy of {self.planned.description} is not in {cache.root}. "
                "Make it with `bench prepare` on a machine that can reach the files, and that shares that folder."
            )
        return replace(self.files, path=tuple(map(str, self.files.copied_to(entry.paths))), n_files=None).source(cache)
