"""Whole columns of one file's `obs` and `var`, as labels or as numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.groups import Node, is_array, text_attr
from bench.cells.stored_column import find_column


def label_text(value: object) -> str | None:
    """One spelling for a label, so that 1, 1.0 and "1" in different files are the same. None if it is missing."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.item()
    if isinstance(value, float):
        if math.isnan(value):
            return None
        if value.is_integer():
            return str(int(value))
    return value.decode() if isinstance(value, bytes) else str(value)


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


def read_labels(root: Node, name: str) -> pd.Categorical:
    """A column of `obs` of any type, as a categorical of text."""
    column = find_column(root, "obs", name)
    values = column.values[...]
    if column.categories is not None:
        return as_labels(values, list(column.read_categories()))
    present = slice(None) if column.mask is None else ~column.mask[...].astype(bool)
    codes = np.full(len(values), -1)
    codes[present], categories = pd.factorize(values[present], sort=True)
    return as_labels(codes, categories)


def read_numbers(root: Node, name: str) -> NDArray[Any] | None:
    """A column of `obs` as it is stored, or None if it holds categories or text. Missing numbers make it float."""
    column = find_column(root, "obs", name)
    if column.categories is not None or column.values.dtype.kind not in "biuf":
        return None
    values: NDArray[Any] = column.values[...]
    if column.mask is not None and (missing := column.mask[...]).any():
        return np.where(missing, np.nan, values)
    return values


def as_labels(codes: NDArray[np.integer], categories: Sequence[object]) -> pd.Categorical:
    """A categorical of text from codes into categories of any type. Categories with the same text are merged."""
    texts = pd.Categorical([label_text(value) for value in categories], categories=_unique_texts(categories))
    new_codes = np.append(texts.codes, np.int8(-1))  # The code -1 picks this last item, so missing stays missing.
    return pd.Categorical.from_codes(new_codes[codes], dtype=texts.dtype)


def read_codes(root: Node, name: str, categories: Sequence[str]) -> NDArray[np.integer]:
    """A column of `obs` as positions in `categories`, in the narrowest type, with -1 where it is missing."""
    return np.asarray(read_labels(root, name).set_categories(pd.Index(categories, dtype=object)).codes)


def _unique_texts(values: Sequence[object]) -> pd.Index:
    return pd.Index([text for text in dict.fromkeys(map(label_text, values)) if text is not None], dtype=object)
