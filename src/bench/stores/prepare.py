"""Get a dataset into a store: in place if it has the format already, or else converted into the cache."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from bench.console import Advance
from bench.contracts import InputError, Stored
from bench.datasets.base import Dataset
from bench.datasets.source import Outline, Source
from bench.io.cache import Cache, Recipe
from bench.io.disk import digest, human_size, size_on_disk
from bench.stores.base import Store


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
    """Without `converts`, the store is only named, and the source stays as it is."""

    dataset: Dataset
    store: Store
    cache: Cache
    converts: bool = True
    known_outline: Outline | None = None  # Inspecting the files again for each of many cases would take minutes.

    @cached_property
    def outline(self) -> Outline:
        return self.known_outline or self.dataset.outline()

    @property
    def in_place(self) -> bool:
        has_format = self.store.format in self.outline.formats and self.store == type(self.store)()
        return has_format or not self.converts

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
            item_shape=self.outline.item_shape,
            extras=self.outline.extras,
            images=self.outline.images,
            details=self.outline.details if self.in_place else getattr(self.store, "details", {}),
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
            name, paths = f"source-{self.outline.fingerprint}", source.paths
            sizes, seconds = (size_on_disk(paths), source.disk_bytes), None
        else:
            entry = self.cache.ensure(self._conversion())
            name, paths, sizes, seconds = entry.name, entry.paths, (entry.size_bytes, entry.size_bytes), entry.seconds
        categories = () if source.labels is None else tuple(source.labels.categories)
        return Prepared(name, source, replace(self.sketch(), paths=paths, categories=categories), *sizes, seconds)

    def _conversion(self) -> Recipe:
        outline, store = self.outline, self.store
        settings = {name: value for name, value in vars(store).items() if value != getattr(type(store), name, None)}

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
            estimated_bytes=outline.shape[0] * (store.row_bytes(outline) + 64),
            steps=outline.shape[0],
            write=write,
        )
