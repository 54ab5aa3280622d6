"""What is known of a dataset before any of its rows is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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


@dataclass(frozen=True)
class Outline:
    """What planning needs to know of a dataset.

    `fingerprint` changes when its files are touched or moved. `content`, if there is one, is the same for a copy.
    `formats` are those in which it can be read where it lies. `columns` are those of `obs` that its stores carry:
    the label, and all cheap categoricals, so that a change of label seldom means another conversion.
    If its files' genes differ, a loader that can `join` them reads it where it lies in `joined_formats`.
    `can_grow` says that it is generated, with as many rows as `dataset.n_obs` asks for.
    `cut` names the genes and cells that are left, if it was cut down before it was stored.
    `raw` says that its matrix is AnnData's `raw`, and `label_types_differ` that its files store the label differently.
    """

    description: str
    fingerprint: str
    shape: tuple[int, int]
    n_files: int
    sparse: bool
    row_bytes: int
    formats: tuple[str, ...]
    label: str | None
    columns: tuple[str, ...]
    item_shape: tuple[int, ...] = ()
    extras: tuple[str, ...] = ()
    images: bool = False
    remote: bool = False
    details: Mapping[str, Any] = field(default_factory=dict)
    whole: Whole | None = None
    join: str | None = None
    joined_formats: tuple[str, ...] = ()
    cut: str | None = None
    raw: bool = False
    label_types_differ: bool = False
    content: str | None = None
    can_grow: bool = False
