"""A column of one file's data frame, such as `obs`, in any encoding that anndata has used. Nothing else decodes one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.groups import Node, is_array, read_elem, text_attr
from bench.cells.values import as_labels, converted, label_text, recoded


class BadCodes(ValueError):
    """A categorical has a code that stands for no category."""


class StoredColumn(NamedTuple):
    """A column's arrays. With `categories`, `values` are codes. `mask` is True where one is missing."""

    values: Node
    mask: Node | None = None
    categories: Node | None = None
    ordered: bool = False

    def read_categories(self) -> NDArray[Any]:
        node: Node = self.categories
        return np.atleast_1d(np.asarray(read_elem(node) if hasattr(node, "keys") else node[...]))

    def read_coded(self, name: str | None) -> tuple[NDArray[np.integer], NDArray[Any]]:
        """Codes, and what they stand for: the categories, or else the distinct values in ascending order."""
        values = self.values[...]
        if self.categories is not None:
            categories = self.read_categories()
            check_codes(values, len(categories), name)
            return values, categories
        present = slice(None) if self.mask is None else ~self.mask[...].astype(bool)
        found, categories = pd.factorize(values[present], sort=True)
        codes = np.full(len(values), -1, np.min_scalar_type(-len(categories) - 1))
        codes[present] = found
        return codes, categories

    def read_numbers(self, name: str) -> NDArray[Any] | None:
        """The values as they are stored, or None for categories or text. Missing numbers make them float."""
        if self.categories is not None or self.values.dtype.kind not in "biuf":
            return None
        values: NDArray[Any] = self.values[...]
        if self.mask is not None and (missing := self.mask[...].astype(bool)).any():
            values[missing] = 0
            return np.where(missing, np.nan, converted(values, np.result_type(values, np.float32), name))
        return values


def find_column(root: Node, key: str, name: str | None) -> StoredColumn:
    """The column `name` of the data frame at `key`, or for None its index."""
    frame = root[key]
    if is_array(frame):  # Before anndata 0.7: one compound array, whose first field is the index.
        table = frame if isinstance(frame, h5py.Dataset) else frame[...]  # Only h5py can read a single field.
        if name is None:
            return StoredColumn(table[frame.dtype.names[0]])
        return StoredColumn(table[name], categories=root.get(f"uns/{name}_categories"))
    node = frame[index_name(frame) if name is None else name]
    if not is_array(node) and "codes" in node:
        return StoredColumn(node["codes"], None, node["categories"], bool(node.attrs.get("ordered")))
    if not is_array(node):
        return StoredColumn(node["values"], node["mask"])
    if "categories" in node.attrs:  # Before anndata 0.8.
        categories = frame[f"__categories/{index_name(frame) if name is None else name}"]
        return StoredColumn(node, None, categories, bool(categories.attrs.get("ordered")))
    return StoredColumn(node)


def stored_column(column: pd.Series, absent: Any = False) -> StoredColumn:
    """A column in memory, as if a file had it. Its values are also missing where `absent` is True."""
    missing = column.isna().to_numpy() | absent
    if column.dtype.kind in "biuf":
        values = column.to_numpy(getattr(column.dtype, "numpy_dtype", column.dtype), copy=True, na_value=0)
        return StoredColumn(values, missing if missing.any() else None)
    coded = pd.Categorical(column.mask(missing)).remove_unused_categories()
    categories = coded.categories if coded.categories.dtype.kind in "biuf" else coded.categories.astype(str)
    return StoredColumn(coded.codes, None, categories.to_numpy())


def value_type(column: StoredColumn) -> np.dtype[Any]:
    """That of its values or categories. Text is `object`."""
    dtype = np.dtype((column.values if column.categories is None else column.read_categories()).dtype)
    return dtype if dtype.kind in "biuf" else np.dtype(object)


def index_name(frame: Node) -> str:
    return text_attr(frame, "_index") or "_index"


def column_names(frame: Node) -> list[str]:
    """The names of the columns of `obs` or `var`, without the index."""
    if is_array(frame):
        return list(frame.dtype.names[1:])
    return [str(label_text(name)) for name in frame.attrs.get("column-order", [])]


def read_names(root: Node, key: str, name: str | None = None) -> list[str]:
    """A column of the data frame at `key` as text, by default its index. A missing value is empty."""
    column = find_column(root, key, name)
    values = column.values[...]
    if column.categories is not None:
        return as_texts(np.append(column.read_categories().astype(object), "")[values])
    return as_texts(values if column.mask is None else np.where(column.mask[...], "", values.astype(object)))


def as_texts(values: NDArray[Any]) -> list[str]:
    # Bytes are the usual case, and there is a name for each cell and gene.
    return [value.decode() if type(value) is bytes else label_text(value) or "" for value in values.tolist()]


def read_codes(root: Node, name: str, categories: Sequence[str]) -> NDArray[np.integer]:
    """A column of `obs` as positions in `categories`, in the narrowest type, with -1 where it is missing."""
    return np.asarray(recoded(as_labels(*find_column(root, "obs", name).read_coded(name)), categories).codes)


def check_codes(codes: NDArray[Any], n_categories: int, name: str | None) -> None:
    for code in (codes.min(initial=-1 if codes.dtype.kind == "i" else 0), codes.max(initial=0)):
        if not -1 <= code < n_categories and code in codes:
            raise BadCodes(f"its column {name} has the code {code}, and {n_categories:,} categories")


def count_categories(obs: Node, name: str) -> int | None:
    """How many categories a column has, or None unless it is a categorical as anndata writes them today."""
    if is_array(obs) or text_attr(obs[name], "encoding-type") != "categorical":
        return None
    categories = obs[name]["categories"]
    if not is_array(categories):  # Nullable strings are a group of values and a mask.
        categories = categories["values"]
    return int(categories.shape[0])
