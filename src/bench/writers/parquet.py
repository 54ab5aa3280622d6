"""Cells in Parquet, laid out as Tahoe-100M is on Hugging Face: a list of genes and a list of values in each row.

Genes are given as tokens, which a table of their own names. Each row starts with a marker that is no gene.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.file_search import GENE_TABLE

GENES, VALUES = "genes", "expressions"
TOKEN, GENE_NAMES = "token_id", ("gene_symbol", "ensembl_id")
FIRST_TOKEN = 3  # Tahoe-100M keeps those below it for a model's own use.
_MARKER_TOKEN, _MARKER_VALUE = 1, -2


def as_lists(block: sp.csr_matrix) -> dict[str, pa.Array]:
    """The two columns that hold these rows. A gene's token is its column plus `FIRST_TOKEN`."""
    starts = block.indptr[:-1]
    offsets = pa.array(block.indptr + np.arange(len(block.indptr)), pa.int32())
    tokens = np.insert(block.indices.astype(np.int64) + FIRST_TOKEN, starts, _MARKER_TOKEN)
    values = np.insert(block.data.astype(np.float32), starts, _MARKER_VALUE)
    return {GENES: pa.ListArray.from_arrays(offsets, tokens), VALUES: pa.ListArray.from_arrays(offsets, values)}


class Vocabulary:
    """The tokens of the genes, in the order of the matrix's columns."""

    def __init__(self, tokens: Sequence[int] | NDArray[np.integer]) -> None:
        self._n_vars = len(tokens)
        self._column_of = np.full(np.max(tokens) + 2, -1, np.int32)  # The last stands for all higher tokens.
        self._column_of[tokens] = np.arange(len(tokens))

    def matrix(self, table: pa.Table) -> sp.csr_matrix:
        """A table's rows as CSR, without their markers. Raises `ValueError` for any other token that is no gene."""
        lengths, tokens = _flattened(table[GENES])
        value_lengths, values = _flattened(table[VALUES])
        if not np.array_equal(lengths, value_lengths):
            raise ValueError(f"a row's {GENES} and {VALUES} differ in length")
        offsets = np.r_[0, np.cumsum(lengths)]
        columns = self._column_of.take(tokens, mode="clip")
        is_gene = columns >= 0
        markers = np.flatnonzero(~is_gene)
        if len(strays := markers[~np.isin(markers, offsets)]):
            raise ValueError(f"the token {tokens[strays[0]]} is not in {GENE_TABLE}")
        indptr = (offsets - np.searchsorted(markers, offsets)).astype(np.int32)
        return sp.csr_matrix((values[is_gene], columns[is_gene], indptr), shape=(len(lengths), self._n_vars))


def _flattened(column: pa.ChunkedArray) -> tuple[NDArray[np.integer], NDArray[Any]]:
    """The length of each list, and all their items. A missing list counts as an empty one."""
    lists = column.combine_chunks()
    return lists.value_lengths().fill_null(0).to_numpy(), lists.flatten().to_numpy()
