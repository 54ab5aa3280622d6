"""Get a dataset into a store: in place if it has the format already, or else converted into the cache.

`staged` and `uploaded` then put a copy where it is to be measured: on the node's own disk, or in a bucket.
"""

import inspect
import json
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.cells.errors import InputError
from bench.cells.listing import digest, size_on_disk
from bench.cells.remote import locate, reaching
from bench.cells.source import Source
from bench.contracts import Form, Stored
from bench.datasets.base import Dataset, Outline
from bench.stores.base import Store
from bench.system.console import Advance, progress
from bench.system.disk import human_size
from bench.writers.cache import Cache, Recipe, copy_all, copying

_OBS_BYTES_PER_ROW = 64
_NOT_USERS = {"bench", *sys.stdlib_module_names}
_MANIFEST = "entry.json"


@dataclass(frozen=True)
class Prepared:
    """A store that is ready to be read, and the source to check it against.

    `epoch_bytes` is what one epoch must read. It is less than `size_bytes` if a user's file holds other matrices too.
    """

    name: str
    source: Source
    stored: Stored
    size_bytes: int
    epoch_bytes: int
    conversion_seconds: float | None


@dataclass(frozen=True)
class Data:
    """A dataset in a store, which may not have been written yet.

    Attributes
    ----------
    converts
        False for a workload that writes the store itself. Then the source stays as it is.
    known_outline
        The dataset's outline, if the caller has it. Inspecting the files again for each case would take minutes.
    working_dir
        The folder that the dataset's relative paths start from.
    opens_atlas
        Whether the loader reads unlike files as one, so that they need no conversion.
    job_columns
        Columns of `obs` that the store must have, besides those that every store of the dataset has.
    """

    dataset: Dataset
    store: Store
    cache: Cache
    converts: bool = True
    known_outline: Outline | None = None
    working_dir: Path = field(default_factory=Path.cwd)
    opens_atlas: bool = False
    job_columns: tuple[str, ...] = ()

    @cached_property
    def outline(self) -> Outline:
        return self.known_outline or self.dataset.outline()

    @property
    def in_place(self) -> bool:
        """Whether the dataset's own files are read, with no conversion."""
        if not self.converts:
            return True
        return self._reads_as_is(self.outline.formats + (self.outline.atlas_formats if self.opens_atlas else ()))

    @property
    def only_copies_sample(self) -> bool:
        """Whether the store is written only because a sample ends inside a file. The whole would be read in place."""
        whole = self.outline.whole
        return whole is not None and not self.outline.cut and self._reads_as_is(whole.formats)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of `obs` that a converted store gets."""
        return tuple(dict.fromkeys(self.outline.columns + self.job_columns))

    def _reads_as_is(self, formats: tuple[str, ...]) -> bool:
        """Whether files of these formats serve as the store."""
        return self.store.format in formats and not (_changed_settings(self.store) or _users_code(self.store))

    def sketch(self) -> Stored:
        """The store as it will be, but for its paths and categories."""
        form = {field.name: getattr(self.outline, field.name) for field in fields(Form) if field.name != "remote"}
        if not self.in_place:
            form |= {"details": self.store.details, "atlas": {}}
        return Stored(
            (),
            self.outline.shape,
            format=self.store.format,
            row_column=None if self.in_place else self.store.row_column,
            whole_rows=self.outline.whole.n_obs if self.outline.whole else None,
            in_place=self.in_place,
            **form,
        )

    def missing(self) -> list[Recipe]:
        """What must still be written to the data folder: the dataset if it is generated, and then its store."""
        recipes = [self.dataset.recipe(), None if self.in_place else self._conversion()]
        return [recipe for recipe in recipes if recipe and not self.cache.find(recipe.name)]

    def describe_location(self) -> str:
        recipe = self.dataset.recipe() if self.in_place else self._conversion()
        if recipe is None:
            return f"{self.outline.description}: read where it lies, as {self.store.format}"
        entry = self.cache.find(recipe.name)
        facts = f"{human_size(entry.size_bytes)}, written in {entry.seconds:.1f} s" if entry else "not written yet"
        return f"{recipe.description}: {recipe.destination or self.cache.root / recipe.name} ({facts})"

    def prepare(self) -> Prepared:
        """Write whatever is missing."""
        source = self.dataset.source(self.cache)
        categories = () if source.labels is None else tuple(source.labels.categories)
        stored = replace(self.sketch(), categories=categories)
        if self.outline.cut:  # Its outline has only upper bounds.
            stored = replace(stored, shape=source.shape, row_bytes=source.row_bytes)
        if self.in_place:
            return Prepared(
                name=f"source-{self.outline.fingerprint}",
                source=source,
                stored=replace(stored, paths=source.paths),
                size_bytes=size_on_disk(source.paths),
                epoch_bytes=source.disk_bytes,
                conversion_seconds=None,
            )
        conversion = self._conversion()
        if not (entry := self.cache.find(conversion.name)):
            self.store.warm_up(source)
            entry = self.cache.ensure(conversion)
        return Prepared(
            name=entry.name,
            source=source,
            stored=replace(stored, paths=entry.paths),
            size_bytes=entry.size_bytes,
            epoch_bytes=entry.size_bytes,
            conversion_seconds=entry.seconds,
        )

    def _destination(self) -> Path | None:
        named = self.store.destination()
        if named is None:
            return None
        path = (self.working_dir / Path(named).expanduser()).resolve()
        if self.dataset.would_find(path):
            raise InputError(
                f"store.path={named} is among the dataset's files, so each cell would be found twice. "
                "Choose a path outside their folder."
            )
        return path

    def _conversion(self) -> Recipe:
        outline, store = self.outline, self.store
        if outline.whole and self._reads_as_is(outline.whole.formats):
            store = replace(store, **outline.whole.store_settings)  # type: ignore[type-var]
        settings = _changed_settings(store)
        code = _users_code(store)
        destination = self._destination()

        def write(folder: Path, advance: Advance) -> list[Path]:
            paths = store.write(self.dataset.source(self.cache), self.columns, folder, advance)
            if not isinstance(paths, Iterable) or isinstance(paths, str):
                raise InputError(f"The `write` method of the store {store.format} should return a list of its paths.")
            paths = list(map(Path, paths))
            if self.dataset.outline() != outline:
                raise InputError(f"{outline.description} changed while it was converted. Run the command again.")
            return paths

        # The same relative path is another store in another working folder.
        facts = [outline.fingerprint, self.columns, settings, store.version, *code]
        facts += filter(None, [destination, outline.cut])
        spelled = [f"{name}={_as_typed(value)}" for name, value in settings.items()]
        return Recipe(
            name=f"{store.format}-{digest(*facts)}",
            description=" ".join([outline.description, "as", store.format, *spelled]),
            estimated_bytes=outline.shape[0] * (store.row_bytes(outline) + _OBS_BYTES_PER_ROW),
            steps=outline.shape[0],
            write=write,
            destination=destination,
        )


def staged(prepared: Prepared, stage_dir: str) -> Prepared:
    """Copy the store to `stage_dir` on this node, unless an earlier case has done so."""
    folder = os.path.expandvars(stage_dir)
    if "$" in folder:
        raise InputError(f"hardware.stage_dir={stage_dir} uses a variable that is not set on this node.")
    recipe = copying(f"staged-{prepared.name}", f"a copy of {prepared.name}", prepared.stored.paths)
    return _with_paths(prepared, Cache.at(folder).ensure(recipe).paths)


def uploaded(prepared: Prepared, url: str) -> Prepared:
    """Upload the store to a folder of its own below `url`, unless it is there already.

    The manifest is written last, and marks the copy as whole.
    """
    folder, originals = locate(url) / prepared.name, prepared.stored.paths
    with reaching(url):
        try:
            names = json.loads((folder / _MANIFEST).read_text())["paths"]
        except FileNotFoundError:
            names = []
            with progress(f"Uploading to {folder}", len(originals)) as advance:
                for copy in copy_all(originals, folder):
                    names.append(copy.name)
                    advance(1)
            (folder / _MANIFEST).write_text(json.dumps({"version": 1, "paths": names}))
    return _with_paths(prepared, tuple(folder / name for name in names))


def _as_typed(value: object) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, tuple) else str(value)


def _changed_settings(store: Store) -> dict[str, Any]:
    """The store's fields that differ from their defaults."""
    return {name: value for name, value in vars(store).items() if value != getattr(type(store), name, None)}


def _users_code(store: Store) -> list[str]:
    """The source of the modules outside this package that define the store. A built-in store has none.

    It goes into the store's name, so that what an earlier writer left is never taken for the present one's work.
    """
    modules = [inspect.getmodule(cls) for cls in type(store).__mro__]
    return [_source_of(module) for module in modules if module and module.__name__.partition(".")[0] not in _NOT_USERS]


@cache
def _source_of(module: ModuleType) -> str:
    """Read once, so that an edit in the middle of a campaign does not rename the store."""
    return inspect.getsource(module)


def _with_paths(prepared: Prepared, paths: tuple[Path, ...]) -> Prepared:
    return replace(prepared, stored=replace(prepared.stored, paths=paths))
