"""The base class of every dataset, and what planning knows of one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.cells.source import Source
from bench.contracts import Form
from bench.writers.cache import Cache, Recipe

OBS_BYTES_PER_ROW = 64  # An allowance for a row's name and labels, when the size of a file is estimated.


@dataclass(frozen=True)
class Whole:
    """The dataset of which some rows are a sample.

    `formats` are those in which it could be read where it lies. With `store_settings`, a store of such a format is
    compressed as it is, so that a copy of the sample is as hard to read.
    """

    n_obs: int
    formats: tuple[str, ...]
    store_settings: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Outline(Form):
    """What planning needs to know of a dataset, before any of its rows is read.

    Attributes
    ----------
    fingerprint, content
        The first changes when its files are touched or moved. The second, if there is one, is the same for a copy.
    formats, atlas_formats
        Those in which any loader reads it where it lies, and those in which only one does that `opens_atlas`.
    columns
        Those of `obs` that its stores carry: the label, and all cheap categoricals, so that a change of label seldom
        means another conversion.
    cut
        Names the genes and cells that are left, if it was cut down before it was stored.
    can_grow
        Whether it is generated, with as many rows as `dataset.n_obs` asks for.
    drops_genes
        Whether its files have genes that it has not.
    """

    description: str
    fingerprint: str
    shape: tuple[int, int]
    n_files: int
    formats: tuple[str, ...]
    columns: tuple[str, ...]
    atlas_formats: tuple[str, ...] = ()
    whole: Whole | None = None
    cut: str | None = None
    can_grow: bool = False
    drops_genes: bool = False
    content: str | None = None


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

    @property
    def uncut(self) -> "Dataset":
        """The dataset that this one was cut from, or itself."""
        return self

    def would_find(self, path: Path) -> bool:
        """Whether a store at this path would lie among the dataset's own files. By default it would not."""
        return False
