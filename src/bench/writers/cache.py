"""The data folder: each entry is built once, under a lock, and renamed into place when it is whole."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from bench.cells.errors import FILE_SIZE_CURE, InputError, cure_for, one_line
from bench.cells.listing import DIGEST_LENGTH, file_sizes, size_on_disk
from bench.cells.remote import is_folder, is_remote, is_web, reaching
from bench.system.console import Advance, progress, say
from bench.system.disk import flush, free_bytes, human_size

_MANIFEST = "entry.json"
_DRAFT = ".partial"
_LINK_TO_UNFINISHED = "unfinished"  # In a draft whose store is being written beside its destination.
_DRAFT_GLOB = "*-" + "[0-9a-f]" * DIGEST_LENGTH + _DRAFT  # Strict, so that no file of the user's passes for a draft.
_COPY_BUFFER_BYTES = 2**24


@dataclass(frozen=True)
class Recipe:
    """How to make an entry. `write` fills a folder, reports progress out of `steps`, and returns the parts in order.

    With a `destination`, there is one part. It lies there and is the user's, and the entry holds only a link to it.
    """

    name: str
    description: str
    estimated_bytes: int
    steps: int
    write: Callable[[Path, Advance], Sequence[Path]]
    destination: Path | None = None


@dataclass(frozen=True)
class Entry:
    """A dataset or a store in the data folder. `seconds` is how long it took to write."""

    name: str
    description: str
    paths: tuple[Path, ...]
    size_bytes: int
    seconds: float


@dataclass(frozen=True)
class Cache:
    """The data folder, which holds a subfolder for each entry."""

    root: Path

    @classmethod
    def at(cls, data_dir: str | None) -> "Cache":
        """The cache in `data_dir`, or else in `BENCH_DATA_DIR`, or else in the user's cache folder."""
        chosen = data_dir or os.environ.get("BENCH_DATA_DIR") or platformdirs.user_cache_dir("loaderbench")
        return cls(Path(chosen).expanduser().absolute())

    def find(self, name: str) -> Entry | None:
        """The entry, unless it is absent or has lost files, as happens on scratch space that is purged by age."""
        entry = self._read(name)
        return entry if entry and size_on_disk(entry.paths) == entry.size_bytes else None

    def entries(self) -> list[Entry]:
        """Everything that takes up space here: the whole entries, then the drafts that killed builds left."""
        entries = []
        for manifest in sorted(self.root.glob(f"*/{_MANIFEST}")):
            entry = self._read(manifest.parent.name)
            if entry and not entry.name.endswith(_DRAFT):
                entries.append(entry)
        for draft in sorted(self.root.glob(_DRAFT_GLOB)):
            elsewhere = _unfinished_store_of(draft)
            description = f"unfinished, in {elsewhere}" if elsewhere else "unfinished"
            entries.append(Entry(draft.name, description, (draft,), size_on_disk([draft]), seconds=0))
        return entries

    def draft(self, name: str) -> Path:
        """The path at which to write something until it is whole. If it is left behind, `bench cache` lists it."""
        return self.root / (name + _DRAFT)

    def ensure(self, recipe: Recipe) -> Entry:
        """The recipe's entry, which is built first if it is not there."""
        if entry := self.find(recipe.name):
            return entry
        with self._locked(recipe.name), _claimed(recipe.destination):
            return self.find(recipe.name) or self._build(recipe)

    def remove(self, entry: Entry) -> None:
        with self._locked(entry.name.removesuffix(_DRAFT)):
            if elsewhere := _unfinished_store_of(self.root / entry.name):
                with _claimed(elsewhere.with_name(elsewhere.name[1:].removesuffix(_DRAFT))):
                    shutil.rmtree(elsewhere)
            if (self.root / entry.name).exists():
                shutil.rmtree(self.root / entry.name)

    @property
    def free_bytes(self) -> int:
        """The free space on the data folder's disk. The folder need not exist yet."""
        return free_bytes(self.root)

    def check(self, recipes: Sequence[Recipe]) -> None:
        """Raise unless all these can be written."""
        self._check_room(sum(recipe.estimated_bytes for recipe in recipes if not recipe.destination))
        destinations = [recipe.destination for recipe in recipes]
        for recipe in recipes:
            if not (path := recipe.destination):
                continue
            if destinations.count(path) > 1:
                raise InputError(f"Several stores would be written to {path}. Give each its own store.path.")
            if path.exists():
                raise InputError(
                    f"{path} exists, and is never overwritten. Give store.path a name that is not taken.\n"
                    f"To measure what is there, use dataset=files dataset.path={path}"
                )
            if recipe.estimated_bytes > (free := free_bytes(path)):
                raise InputError(
                    f"{path} may need {human_size(recipe.estimated_bytes)}, and its disk has {human_size(free)} free. "
                    "Choose another store.path."
                )

    def _check_room(self, n_bytes: int) -> None:
        """Raise unless the disk has `n_bytes` free."""
        if n_bytes > (free := self.free_bytes):
            raise InputError(
                f"{self.root} has {human_size(free)} free, and this needs about {human_size(n_bytes)}. "
                "Set data_dir=... to a larger disk, or make room with `bench cache`."
            )

    def _read(self, name: str) -> Entry | None:
        try:
            saved = json.loads((self.root / name / _MANIFEST).read_text(encoding="utf-8"))
            paths = tuple(self.root / name / path for path in saved["paths"])
            paths = tuple(path.readlink() if path.is_symlink() and saved.get("linked") else path for path in paths)
            return Entry(name, saved["description"], paths, saved["size_bytes"], saved["seconds"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        lock = FileLock(self.root / ".locks" / name)
        try:
            (self.root / ".locks").mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            say(f"Waiting for another process that is preparing {name}")
            lock.acquire()
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.root}: {error.strerror}. Set data_dir=... to another folder."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def _build(self, recipe: Recipe) -> Entry:
        final, draft = self.root / recipe.name, self.draft(recipe.name)
        writing_in, cure = draft, "set data_dir=... or make room with `bench cache`"
        if recipe.destination:  # On its own disk, so that it can be renamed into place.
            writing_in = recipe.destination.with_name(f".{recipe.destination.name}{_DRAFT}")
            cure = "choose another store.path"
        if writing_in.exists():
            say(f"Removing {writing_in}, which an interrupted conversion left")
        for stale in (final, draft, writing_in):
            shutil.rmtree(stale, ignore_errors=True)
        self.check([recipe])
        try:
            draft.mkdir()
            if recipe.destination:
                (draft / _LINK_TO_UNFINISHED).symlink_to(writing_in)
            writing_in.mkdir(parents=True, exist_ok=True)
            started = time.perf_counter()
            with progress(f"Writing {recipe.description}", recipe.steps) as advance:
                paths = recipe.write(writing_in, advance)
            flush(writing_in)
            if recipe.destination:
                [written] = paths
                paths = [draft / written.name]
                paths[0].symlink_to(written.rename(recipe.destination))
                (draft / _LINK_TO_UNFINISHED).unlink()
            manifest = {
                "version": 1,
                "description": recipe.description,
                "paths": [str(path.relative_to(draft)) for path in paths],
                "size_bytes": size_on_disk(paths),
                "linked": bool(recipe.destination),
                "seconds": time.perf_counter() - started,
            }
            (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
            draft.rename(final)
        except InputError:
            raise
        except Exception as error:  # Each library has a type of its own for a full disk.
            raise InputError(
                f"Could not write {recipe.description} to {writing_in.parent} ({one_line(error)}). "
                + (
                    FILE_SIZE_CURE
                    if cure_for(error) == FILE_SIZE_CURE
                    else f"If the disk or your quota is full, {cure}."
                )
            ) from error
        finally:
            for unfinished in (draft, writing_in):
                shutil.rmtree(unfinished, ignore_errors=True)
        entry = self._read(recipe.name)
        assert entry is not None
        return entry


def copying(name: str, description: str, originals: Sequence[Path]) -> Recipe:
    """A recipe for an entry that holds copies of these files or folders, which may be remote."""

    def write(folder: Path, advance: Advance) -> list[Path]:
        copies = []
        with reaching(originals[0]) if is_remote(originals[0]) else nullcontext():
            for copy in copy_all(originals, folder):
                copies.append(copy)
                advance(1)
        return copies

    return Recipe(name, description, size_on_disk(originals), len(originals), write)


def check_copyable(originals: Sequence[Path]) -> None:
    if folder := next((path for path in originals if is_web(path) and is_folder(path)), None):
        raise InputError(
            f"{folder} cannot be copied, since a web server need not list its chunks. "
            "Use dataset.stream=true, without hardware.stage_dir or store_url."
        )


def copy_all(originals: Sequence[Path], folder: Path) -> Iterator[Path]:
    """Copy files and folders, from anywhere to anywhere, and yield each copy when it is whole.

    `UPath.copy` of universal-pathlib 0.3.10 would need the right to list a bucket, fail on objects that mark folders,
    and refuse to finish an interrupted upload.
    """
    check_copyable(originals)
    for index, original in enumerate(originals):
        duplicate = folder / f"{index}-{original.name}"
        for name in file_sizes(original) or [""]:
            source = original / name if name else original
            target = duplicate / name if name else duplicate
            if not is_remote(target):
                target.parent.mkdir(parents=True, exist_ok=True)
            with source.open("rb") as reader, target.open("wb") as writer:
                shutil.copyfileobj(reader, writer, _COPY_BUFFER_BYTES)
        yield duplicate


def _unfinished_store_of(draft: Path) -> Path | None:
    """The hidden folder that a killed conversion left beside its `store.path`."""
    link = draft / _LINK_TO_UNFINISHED
    return link.readlink() if link.is_symlink() and link.is_dir() and link.readlink().suffix == _DRAFT else None


@contextmanager
def _claimed(destination: Path | None) -> Iterator[None]:
    """Be the only writer of a destination. Other recipes, and other data folders, may name the same one."""
    if destination is None:
        yield
        return
    lock_file = destination.with_name(f".{destination.name}.lock")
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another command is writing {destination}. Wait, or choose another store.path.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {destination.parent}: {error.strerror}. Change store.path.") from None
    try:
        yield
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()
