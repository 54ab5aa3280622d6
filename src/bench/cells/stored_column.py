"""Find a column of a data frame such as `obs`, in any encoding that anndata has used. Nothing else decodes one."""

from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from bench.cells.groups import Node, is_array, read_elem, text_attr


class BadCodes(ValueError):
    """A categorical has a code that stands for no category."""


class StoredColumn(NamedTuple):
    """A column's arrays in one file. With `categories`, `values` are codes. `mask` is True where one is missing."""

    values: Node
    mask: Node | None = None
    categories: Node | None = None
    ordered: bool = False

    def read_categories(self) -> NDArray[Any]:
        node: Node = self.categories
        return np.atleast_1d(np.asarray(node[...] if is_array(node) else read_elem(node)))


def check_codes(codes: NDArray[Any], n_categories: int, name: str | None) -> None:
    for code in (codes.min(initial=-1 if codes.dtype.kind == "i" else 0), codes.max(initial=0)):
        if not -1 <= code < n_categories and code in codes:
            raise BadCodes(f"its column {name} has the code {code}, and {n_categories:,} categories")


def index_name(frame: Node) -> str:
    return text_attr(frame, "_index") or "_index"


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
