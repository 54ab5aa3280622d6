"""Whole columns of one file's `obs` and `var`, as labels or as numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.groups import Node, is_array, text_attr
from bench.cells.stored_column import check_codes, find_column
from bench.cells.values import Labels, as_labels, converted, label_text, recoded


def column_names(frame: Node) -> list[str]:
    """The names of the columns of `obs` or `var`, without the index."""
    if is_array(frame):  # Before anndata 0.7: one compound array, whose first field is the index.
        return list(frame.dtype.names[1:])
    return [str(label_text(name)) for name in frame.attrs.get("column-order", [])]


def read_index(root: Node, key: str) -> list[str]:
    """The index of the data frame at `key`, as text."""
    column = find_column(root, key, None)
    values = column.values[...] if column.categories is None else column.read_categories()[column.values[...]]
    # Bytes are the usual case, and a file has tens of thousands of genes.
    return [value.decode() if type(value) is bytes else str(label_text(value)) for value in values]


def count_categories(obs: Node, name: str) -> int | None:
    """How many categories a column has, or None unless it is a categorical as anndata writes them today."""
    if is_array(obs) or text_attr(obs[name], "encoding-type") != "categorical":
        return None
    categories = obs[name]["categories"]
    if not is_array(categories):  # Nullable strings are a group of values and a mask.
        categories = categories["values"]
    return int(categories.shape[0])


def is_plain_column(obs: Node, name: str) -> bool:
    """Whether libraries that read `obs` by hand get this column right. lamindb 2.12 misreads the other kinds."""
    if is_array(obs) or "categories" in obs[name].attrs:
        return False
    count = count_categories(obs, name)
    return count is None or (count > 0 and is_array(obs[name]["categories"]))


def value_type(root: Node, name: str) -> np.dtype[Any]:
    """The type of the values of a column of `obs`, or of its categories. Text is `object`."""
    column = find_column(root, "obs", name)
    node = column.values if column.categories is None else column.categories
    dtype = np.dtype((node["values"] if hasattr(node, "keys") else node).dtype)
    return dtype if dtype.kind in "biuf" else np.dtype(object)


def read_labels(root: Node, name: str, key: str = "obs") -> Labels:
    """A column of any type, as a categorical of text."""
    column = find_column(root, key, name)
    values = column.values[...]
    if column.categories is not None:
        codes, categories = values, column.read_categories()
        check_codes(codes, len(categories), name)
    else:
        present = slice(None) if column.mask is None else ~column.mask[...].astype(bool)
        codes = np.full(len(values), -1)
        codes[present], categories = pd.factorize(values[present], sort=True)
    return Labels(as_labels(codes, categories), categories.dtype.kind in "biuf")


def read_numbers(root: Node, name: str, key: str = "obs") -> NDArray[Any] | None:
    """A column as it is stored, or None if it holds categories or text. Missing numbers make it float."""
    column = find_column(root, key, name)
    if column.categories is not None or column.values.dtype.kind not in "biuf":
        return None
    values: NDArray[Any] = column.values[...]
    if column.mask is not None and (missing := column.mask[...].astype(bool)).any():
        values[missing] = 0
        return np.where(missing, np.nan, converted(values, np.result_type(values, np.float32), name))
    return values


def read_codes(root: Node, name: str, categories: Sequence[str]) -> NDArray[np.integer]:
    """A column of `obs` as positions in `categories`, in the narrowest type, with -1 where it is missing."""
    return np.asarray(recoded(read_labels(root, name).values, categories).codes)
