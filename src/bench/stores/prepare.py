"""Get a dataset into a store: in place if it has the format already, or else converted into the cache."""

import os
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from bench.cache import Cache, Recipe
from bench.console import Advance
from bench.contracts import InputError, Stored
from bench.datasets import Dataset
from bench.datasets.source import Outline, Source
from bench.disk import digest, human_size, size_on_disk
from bench.stores import Store


@dataclass(frozen=True)
class Prepared:
    """`epoch_bytes` is what one epoch must read: less than the size, where a user's file holds other matrices too."""

    name: str
    source: Source
    stored: Stored
    size_bytes: int
    epoch_bytes: int
    conversion_seconds: float | None


@dataclass(frozen=True)
class Data:
    dataset: Dataset
    store: Store
    cache: Cache

    @cached_property
    def outline(self) -> Outline:
        return self.dataset.outline()

    @property
    def in_place(self) -> bool:
        return self.store.format in self.outline.formats and self.store == type(self.store)()

    def sketch(self) -> Stored:
        """The store as it will be, but for its paths and categories."""
        return Stored(
            (),
            self.outline.shape,
            format=self.store.format,
            sparse=self.outline.sparse,
            row_bytes=self.outline.row_bytes,
            label=self.outline.label,
            row_column=None if self.in_place else self.store.row_column,
        )

    def missing(self) -> list[Recipe]:
        recipes = [self.dataset.recipe(), None if self.in_place else self._conversion()]
        return [recipe for recipe in recipes if recipe and not self.cache.find(recipe.name)]

    def whereabouts(self) -> str:
        recipe = self.dataset.recipe() if self.in_place else self._conversion()
        if recipe is None:
            return f"{self.outline.description}: read where it lies, as {self.store.format}"
        entry = self.cache.find(recipe.name)
        facts = f"{human_size(entry.size_bytes)}, written in {entry.seconds:.1f} s" if entry else "not written yet"
        return f"{recipe.description}: {self.cache.root / recipe.name} ({facts})"

    def prepare(self) -> Prepared:
        source = self.dataset.source(self.cache)
        if self.in_place:
            name, paths = f"source-{self.outline.fingerprint}", tuple(part.path for part in source.parts)
            sizes, seconds = (size_on_disk(paths), sum(part.matrix_bytes for part in source.parts)), None
        else:
            entry = self.cache.ensure(self._conversion())
            name, paths, sizes, seconds = entry.name, entry.paths, (entry.size_bytes, entry.size_bytes), entry.seconds
        categories = () if source.labels is None else tuple(source.labels.categories)
        return Prepared(name, source, replace(self.sketch(), paths=paths, categories=categories), *sizes, seconds)

    def _conversion(self) -> Recipe:
        outline, store = self.outline, self.store
        settings = {name: value for name, value in vars(store).items() if value is not None}

        def write(folder: Path, advance: Advance) -> list[Path]:
            paths = store.write(self.dataset.source(self.cache), outline.columns, folder, advance)
            if self.dataset.outline() != outline:
                raise InputError(f"{outline.description} changed while it was converted. Run the command again.")
            return list(paths)

        return Recipe(
            name=f"{store.format}-{digest(outline.fingerprint, outline.columns, settings, store.version)}",
            description=" ".join(
                [f"{outline.description} as {store.format}", *(f"{k}={v}" for k, v in settings.items())]
            ),
            estimated_bytes=outline.shape[0] * (outline.row_bytes // (2 if store.compressed else 1) + 64),
            steps=outline.shape[0],
            write=write,
        )


def staged(prepared: Prepared, stage_dir: str) -> Prepared:
    """The same store, copied to this node's own disk. Later cases on the node find the copy."""
    folder = os.path.expandvars(stage_dir)
    if "$" in folder:
        raise InputError(f"hardware.stage_dir={stage_dir} uses a variable that is not set on this node.")
    originals = prepared.stored.paths

    def copy(destination: Path, advance: Advance) -> list[Path]:
        copies = [destination / f"{index}-{path.name}" for index, path in enumerate(originals)]
        for original, duplicate in zip(originals, copies, strict=True):
            if original.is_dir():
                shutil.copytree(original, duplicate, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(original, duplicate)
            advance(1)
        return copies

    recipe = Recipe(f"staged-{prepared.name}", f"a copy of {prepared.name}", prepared.size_bytes, len(originals), copy)
    return replace(prepared, stored=replace(prepared.stored, paths=Cache.at(folder).ensure(recipe).paths))
