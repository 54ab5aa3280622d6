"""Generated AnnData, through every store and every loader, comes back value for value."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from bench.datasets.files import Files
from bench.io.cache import Cache
from support import SEEDS, write
from support.loading import built, loaders_for, one_epoch

pytestmark = pytest.mark.slow

TURNS = itertools.count()
LABELS = {
    "text": lambda codes: (np.array([f"é{code}" for code in codes], object), [f"é{code}" for code in codes]),
    "integer": lambda codes: (codes, [str(code) for code in codes]),
    "nullable": lambda codes: (pd.array([c or None for c in codes], "Int64"), [str(c) if c else None for c in codes]),
    "float": lambda codes: (np.where(codes, codes, np.nan), [str(c) if c else None for c in codes]),
    "categorical": lambda codes: (pd.Categorical(names := [f"k{c}" if c else None for c in codes]), names),
}


@settings(
    max_examples=2 * SEEDS,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Shrinking would take many minutes.
    suppress_health_check=list(HealthCheck),
)
@given(
    lengths=st.lists(st.integers(1, 50), min_size=1, max_size=3),
    n_vars=st.sampled_from([1, 7, 300]),
    density=st.sampled_from([0.3, 0.02, 1, 0]),
    dtype=st.sampled_from(["float32", "float64", "uint8", "uint16", "int32", "int64", "uint64", "bool"]),
    layouts=st.lists(st.sampled_from([sp.csr_matrix, sp.csc_matrix, np.asarray]), min_size=1, max_size=2),
    suffix=st.sampled_from([".h5ad", ".zarr"]),
    label=st.sampled_from(sorted(LABELS)),
    seed=st.integers(0, 99),
)
def test_round_trip(lengths, n_vars, density, dtype, layouts, suffix, label, seed):
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as folder:
        blocks, names = [], []
        for index, length in enumerate(lengths):
            x = (rng.integers(1, 200, (length, n_vars)) * (rng.random((length, n_vars)) < density)).astype(dtype)
            if x.dtype.kind == "f":
                x[x == 7] = np.nan
            column, texts = LABELS[label](rng.integers(0, 3, length) * (index + 1))
            write(Path(folder, f"{index}{suffix}"), layouts[index % len(layouts)](x), kind=column)
            blocks.append(x)
            names += texts
        dataset, cache = Files(folder, label="kind"), Cache(Path(folder, ".cache"))
        for loader in loaders_for(np.concatenate(blocks), turn=next(TURNS)):
            for store in loader.formats:
                x, labels = one_epoch(loader, dataset, built("store", store), cache)
                np.testing.assert_array_equal(x, np.concatenate(blocks).astype(np.float32), err_msg=f"{loader} {store}")
                assert labels == names, (loader, store)
