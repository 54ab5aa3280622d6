"""CSC files give what CSR files do, and each of their values is decoded once."""

import gc
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

from bench import allocation
from bench.direct import Atlas, DirectLoader, InputError
from bench.direct.fill import transposing
from bench.direct.formats.csc import OpenColumns
from support import SEEDS, counts, write
from support.formats import KINDS, in_order, write_as
from support.jobs import contents, random_job

X = counts(3000, 200)


@pytest.fixture
def path():
    gc.collect()  # The loaders of earlier tests still count on their memory.
    return write(Path("a.h5ad"), sp.csc_matrix(X), compression="gzip")


@pytest.fixture
def passes(monkeypatch):
    """A function for how many times the values of `X` were decoded."""
    lengths, real = [], OpenColumns.steps
    monkeypatch.setattr(OpenColumns, "steps", lambda *given: lengths.append(given[2] - given[1]) or real(*given))
    return lambda: sum(lengths) / np.count_nonzero(X)


@pytest.fixture
def small_steps(monkeypatch):
    """Tiny files then have many stretches and bins, as large ones do."""
    monkeypatch.setattr(transposing, "_LEAST_IN_STRETCH", 300)
    monkeypatch.setattr(transposing, "_VALUES_IN_BIN", 200)


def leave_room_to_sort(monkeypatch, n_bytes):
    monkeypatch.setattr(transposing, "_LEAST_BYTES", n_bytes)
    monkeypatch.setattr(transposing, "_SHARE_OF_FREE", 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("small_steps")
def test_any_job_gives_what_anndata_does_with_rows_kept_or_not(kind, tmp_path):
    for seed in range(SEEDS):
        (tmp_path / str(seed)).mkdir()
        paths, arguments, job = random_job(tmp_path / str(seed), kind, seed, n_csc=1 + seed % 2)
        streaming, kept = (DirectLoader(paths, **arguments | {"in_memory": value}) for value in (False, True))
        batches = list(streaming)
        for batch in batches:
            job.check(batch.rows, batch.x, batch.extras or {}, streaming.var_names, streaming.extra_categories)
        assert (contents(kept), kept.routes[0]) == (contents(batches), "csc")


def test_opening_decodes_nothing_and_all_epochs_decode_each_value_once(path, passes):
    loader = DirectLoader(path, 100, buffer_size=200)
    assert (loader.kept_bytes, passes()) == (pytest.approx(3 * np.count_nonzero(X), rel=0.3), 0)
    assert all(np.array_equal(in_order(loader), X) for _ in range(2))
    assert passes() == 1


def test_a_file_too_large_to_sort_in_memory_goes_through_the_cache_in_one_pass(path, passes, monkeypatch):
    leave_room_to_sort(monkeypatch, 400_000)
    assert np.array_equal(in_order(DirectLoader(Atlas(path, cache="cache"))), X)
    assert passes() == 1
    assert {file.suffix for file in Path("cache").rglob("*") if file.is_file()} == {".note", ".rows", ".index"}


@pytest.mark.parametrize("in_memory", [True, False])
def test_without_a_cache_it_is_sorted_in_parts_however_uneven_its_rows(in_memory, monkeypatch):
    x = X * (np.arange(len(X)) < 100)[:, None] * 1e6
    leave_room_to_sort(monkeypatch, 20_000)
    loader = DirectLoader(write("a.h5ad", sp.csc_matrix(x)), 100, shuffle=False, buffer_size=100, in_memory=in_memory)
    assert np.array_equal(in_order(loader), x.astype(np.float32))


def test_with_no_room_for_the_rows_the_shuffle_stays_good_and_a_warning_names_the_cache(path, monkeypatch):
    monkeypatch.setattr(allocation, "limits", lambda: allocation.Limits(2, 10**5))
    with pytest.warns(UserWarning, match=r"CSC file must be read whole.* cache="):
        loader = DirectLoader(path, 100, buffer_size=300)
    assert not loader.in_memory
    assert (loader.block_size, np.array_equal(in_order(loader), X)) == (1, True)


def test_a_warning_names_the_cache_if_memory_runs_short_later(path, monkeypatch):
    loader = DirectLoader(path)
    list(loader)
    monkeypatch.setattr(allocation, "free_bytes", lambda: 0)
    with pytest.warns(UserWarning, match="Memory ran short.* cache="):
        assert np.array_equal(in_order(loader), X)


@pytest.mark.usefixtures("small_steps")
def test_rows_out_of_order_or_twice_in_a_column_are_read_as_scipy_reads_them():
    rng = np.random.default_rng(0)
    x = sp.csc_matrix((rng.integers(1, 9, 2000) * 1.0, rng.integers(90, size=2000), np.arange(0, 2001, 100)), (90, 20))
    [batch] = DirectLoader(write_as(".", "a", "gzip", x), shuffle=False)
    assert np.array_equal(batch.x.to_dense(), x.toarray())
    assert batch.x.values().numel() == np.count_nonzero(x.toarray())


@pytest.mark.parametrize("kind", ["gzip", "lzf"])
@pytest.mark.parametrize(("array", "value"), [("indices", 3000), ("indices", -1), ("indptr", 10**6)])
def test_a_row_or_an_offset_out_of_range_is_an_error_that_names_the_file(kind, array, value):
    path = write_as(".", "a", kind, sp.csc_matrix(X), (5000,))
    with h5py.File(path, "r+") as file:
        file["X"][array][7] = value
    with pytest.raises(InputError, match=r"Cannot read .*a\.h5ad"):
        list(DirectLoader(path))


def test_a_file_without_values_gives_empty_rows(path):
    write("b.h5ad", sp.csc_matrix((5, X.shape[1]), dtype=np.float32))
    assert np.array_equal(in_order(DirectLoader("*.h5ad")), np.r_[X, np.zeros((5, X.shape[1]))])
