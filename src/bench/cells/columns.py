"""Single columns of `obs` and `var`, in every encoding that anndata has used."""

import math
from collections.abc import Sequence
from typing import Any

import anndata
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.groups import Node, is_array, text_attr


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


def read_index(frame: Node) -> list[str]:
    """The index of `obs` or `var`, as text."""
    if is_array(frame):
        values = frame[...][frame.dtype.names[0]]
    else:
        values = _values(frame[text_attr(frame, "_index") or "_index"])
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
    obs = root["obs"]
    # Old versions of anndata keep a categorical's codes in the column, and its categories under another key.
    if is_array(obs):
        values = obs[...][name]
        categories_key = f"uns/{name}_categories"
    else:
        values = _values(obs[name])
        categories_key = f"obs/__categories/{name}"
    if categories_key in root:
        codes, categories = values, np.atleast_1d(root[categories_key][...])
    elif isinstance(values, pd.Categorical):
        codes, categories = values.codes, values.categories
    else:
        codes, categories = pd.factorize(values, sort=True)
    return as_labels(codes, categories)


def read_numbers(root: Node, name: str) -> NDArray[Any] | None:
    """A column of `obs` as it is stored, or None if it holds categories or text. Missing numbers make it float."""
    obs = root["obs"]
    if f"uns/{name}_categories" in root if is_array(obs) else f"obs/__categories/{name}" in root:
        return None
    if is_array(obs):
        values = obs[...][name]
    elif is_array(obs[name]):
        values = obs[name][...] if obs[name].dtype.kind in "biuf" else None
    elif text_attr(obs[name], "encoding-type") in ("nullable-integer", "nullable-boolean"):
        values, missing = obs[name]["values"][...], obs[name]["mask"][...]
        values = np.where(missing, np.nan, values) if missing.any() else values
    else:
        values = None
    return values if values is not None and values.dtype.kind in "biuf" else None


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


def _values(node: Node) -> Node:
    return node[...] if is_array(node) else anndata.io.read_elem(node)
