"""The homeobox store, where zarr would leave out a chunk that holds only zeros."""

import numpy as np
import pytest
import scipy.sparse as sp

from bench.datasets.files import Files
from bench.stores.homeobox import Homeobox
from bench.stores.prepare import Data
from bench.writers.cache import Cache
from support import dense, write
from support.loading import LOADERS

pytestmark = [pytest.mark.slow, pytest.mark.skipif("homeobox" not in LOADERS, reason="homeobox is not installed")]

STORED_ZEROS = sp.csr_matrix((np.zeros(2), [1, 2], [0, 1, 2]))


@pytest.mark.parametrize("x", [sp.csr_matrix([[3]]), STORED_ZEROS], ids=["indices", "counts"])
def test_a_chunk_of_zeros_is_read_back(x, tmp_path):
    write(tmp_path / "a.h5ad", x)
    stored = Data(Files(str(tmp_path / "a.h5ad")), Homeobox(), Cache(tmp_path / "cache")).prepare().stored
    with Homeobox().reader(stored) as read:
        np.testing.assert_array_equal(dense(read(0, x.shape[0]).x), dense(x))
