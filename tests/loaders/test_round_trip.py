"""Generated AnnData, through every store and every loader, comes back value for value."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from bench.datasets.files import Files
from bench.writers.cache import Cache
from support import SEEDS, write
from support.loading import LOADERS, built, loader_named, loaders_for, one_epoch

pytestmark = pytest.mark.slow

LABELS = {
    "text": lambda codes: (np.array([f"é{code}" for code in codes], object), [f"é{code}" for code in codes]),
    "integer": lambda codes: (codes, [str(code) for code in codes]),
    "nullable": lambda codes: (pd.array([c or None for c in codes], "Int64"), [str(c) if c else None for c in codes]),
    "float": lambda codes: (np.where(codes, codes, np.nan), [str(c) if c else None for c in codes]),
    "categorical": lambda codes: (pd.Categorical(names := [f"k{c}" if c else None for c in codes]), names),
}
DTYPES = ["float32", "float64", "uint8", "uint16", "int32", "int64", "uint64", "bool"]
LAYOUTS = [sp.csr_matrix, sp.csc_matrix, np.asarray]
# The genes, the density and the dtype. Every loader can hold the first three, so each has its turn with one of them.
MATRICES = [(1, 1, "uint8"), (300, 0.3, "int64"), (7, 1, "bool"), (300, 0.02, "float64")]


def generate(folder, seed):
    """Write one to three files. Returns their joined matrix, and their labels as text."""
    rng = np.random.default_rng(seed)
    drawn = rng.choice([1, 7, 300]), rng.choice([0.3, 0.02, 1, 0]), rng.choice(DTYPES)
    n_vars, density, dtype = MATRICES[seed] if seed < len(MATRICES) else drawn
    suffix, label = [".h5ad", ".zarr"][seed % 2], sorted(LABELS)[seed % len(LABELS)]
    blocks, names = [], []
    for index, length in enumerate(rng.integers(1, 51, rng.integers(1, 4))):
        x = (rng.integers(1, 200, (length, n_vars)) * (rng.random((length, n_vars)) < density)).astype(dtype)
        if x.dtype.kind == "f":
            x[x == 7] = np.nan
        column, texts = LABELS[label](rng.integers(0, 3, length) * (index + 1))
        write(folder / f"{index}{suffix}", LAYOUTS[rng.integers(len(LAYOUTS))](x), kind=column)
        blocks.append(x)
        names += texts
    return np.concatenate(blocks), names


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_round_trip(seed, tmp_path):
    expected, names = generate(tmp_path, seed)
    dataset, cache = Files(str(tmp_path), label="kind"), Cache(tmp_path / ".cache")
    for loader in loaders_for(expected, turn=seed):
        for store in loader.formats:
            x, labels = one_epoch(loader, dataset, built("store", store), cache)
            np.testing.assert_array_equal(x, expected.astype(np.float32), err_msg=f"{loader} {store}")
            assert labels == names, (loader, store)


def test_every_loader_has_a_turn(tmp_path):
    chosen = {type(loader) for seed in range(3) for loader in loaders_for(generate(tmp_path, seed)[0], turn=seed)}
    assert chosen == {type(loader_named(name)) for name in LOADERS}
