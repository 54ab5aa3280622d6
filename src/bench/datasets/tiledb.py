"""A user's own TileDB arrays: x, and y with the same keys."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bench.cells.errors import InputError, one_line
from bench.cells.listing import content_digest, digest, size_on_disk, stamp
from bench.cells.matrix import Block, Rows, stack
from bench.cells.remote import is_remote, locate
from bench.cells.source import Source
from bench.cells.values import as_labels
from bench.config import Count, Duration
from bench.datasets.base import Dataset, Outline
from bench.writers.cache import Cache
from bench.writers.tiledb import KeyedArray, context

_SAMPLED_ROWS = 256  # The density is estimated from this many rows at the start.
_MOST_GAP_ROWS = 256  # Rows that lie no further apart are read in one query.


@dataclass(frozen=True)
class TileDBArrays(Dataset):
    """The rows in `x_uri` and their labels in `y_uri`. Each array's key dimension is the one that numbers its rows."""

    x_uri: str
    y_uri: str
    x_key_dim: Count = 0
    y_key_dim: Count = 0
    default_seconds: Duration = 30

    def outline(self) -> Outline:
        source = self._open()
        return Outline(
            description=f"{source.paths[0].name} and {source.paths[1].name}",
            fingerprint=digest(stamp(source.paths), self.x_key_dim, self.y_key_dim),
            content=content_digest(source.paths, self.x_key_dim, self.y_key_dim),
            shape=source.shape,
            n_files=2,
            sparse=source.sparse,
            row_bytes=source.row_bytes,
            formats=("tiledb",),
            label=source.label,
            columns=(source.label,) if source.label else (),
            item_shape=source.item_shape,
            extras=tuple(source.extras),
            remote=is_remote(source.paths[0]),
            details={"x_key_dim": self.x_key_dim, "y_key_dim": self.y_key_dim},
        )

    def source(self, cache: Cache) -> Source:
        return self._open()

    def _open(self) -> Source:
        paths = tuple(path if is_remote(path) else path.resolve() for path in map(locate, (self.x_uri, self.y_uri)))
        x = _open_array(paths[0], self.x_key_dim)
        y = _open_array(paths[1], self.y_key_dim)
        if (x.origin[0], x.shape[0]) != (y.origin[0], y.shape[0]):
            raise InputError(
                f"x has {x.shape[0]} keys from {x.origin[0]}, and y {y.shape[0]} from {y.origin[0]}. "
                "Check each one's key_dim."
            )
        if len(x.shape) < 2 or y.sparse:
            raise InputError("x needs two dimensions or more, and y must be dense, since it numbers the rows.")
        first_name, *other_names = x.dtypes
        source = _Attribute(x, first_name, y)
        source.extras = {name: _Attribute(x, name, y) for name in other_names}
        source.paths = paths
        source.disk_bytes = size_on_disk(paths)
        return source


def _open_array(path: Path, key_dim: int) -> KeyedArray:
    try:
        return KeyedArray(path, key_dim, context())
    except ImportError:
        raise InputError("dataset=tiledb needs the extra `tiledb`. `bench doctor` has the command.") from None
    except Exception as error:
        raise InputError(
            f"Cannot read {path} as a filled TileDB array with integer dimensions ({one_line(error)})."
        ) from None


class _Attribute(Source):
    """One attribute of x as a source. If y has one dimension, its first attribute is the label."""

    def __init__(self, x: KeyedArray, name: str, y: KeyedArray) -> None:
        self._x, self._name, self._y = x, name, y
        self._label_attribute = next(iter(y.dtypes), "")
        self.item_shape = x.shape[1:]
        self.shape = (x.shape[0], math.prod(self.item_shape))
        self.sparse = x.sparse
        self.dtype = x.dtypes[name]
        self.lengths = [x.shape[0]]
        self.genes = [str(index) for index in range(self.shape[1])]
        self.label = None
        if len(y.shape) == 1:
            self.label = self._label_attribute or "y"  # An attribute's name may be empty.
        sample = self.take(np.arange(min(_SAMPLED_ROWS, x.shape[0])))
        self.values_per_row = sample.size / sample.shape[0]

    def take(self, rows: Rows) -> Block:
        blocks = []
        for run in np.split(rows, np.flatnonzero(np.diff(rows) > _MOST_GAP_ROWS) + 1):
            [block] = self._x.read(int(run[0]), int(run[-1]) + 1, [self._name])
            blocks.append(block[run - run[0]])
        return stack(blocks)

    def column(self, name: str) -> pd.Categorical:
        [values] = self._y.read(0, self.shape[0], [self._label_attribute])
        codes, categories = pd.factorize(values.ravel(), sort=True)
        return as_labels(codes, categories)
