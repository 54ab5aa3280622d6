"""`cache=` keeps rows and what opening learned for later jobs, and never gives what the files do not hold."""

import gc
import os
import shutil
import socket
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

from bench.cells import part
from bench.direct import Atlas, DirectLoader, InputError
from bench.direct.fill import on_disk
from bench.direct.fill.shelves import Shelf
from support import QUICK, SEEDS, counts, write
from support.formats import in_order, write_as

X = counts(3000, 200)


@pytest.fixture
def path():
    return write(Path("a.h5ad"), sp.csr_matrix(X), compression="gzip", kind=["t", "b", "nk"] * 1000)


@pytest.fixture
def decoded(monkeypatch):
    rows, real = [], Shelf.pack
    monkeypatch.setattr(Shelf, "pack", lambda shelf, own, *rest: rows.extend(own) or real(shelf, own, *rest))
    return rows


def cached(paths="a.h5ad", **arguments):
    return DirectLoader(Atlas(paths, cache="cache"), 100, buffer_size=500, **arguments)


def files(pattern):
    return sorted(Path("cache").rglob(pattern))


@pytest.mark.parametrize("direct_io", [False, True])
def test_a_second_job_opens_no_file(path, direct_io, monkeypatch):
    write("b.h5ad", sp.csc_matrix(X), kind=["mono"] * len(X))
    first = cached("*.h5ad", label="kind", direct_io=direct_io)
    labels = [batch.labels.tolist() for batch in first]
    assert sum(file.stat().st_size for file in files("*.rows")) == pytest.approx(first.kept_bytes, rel=0.2)
    monkeypatch.setattr(part, "open_group", None)
    second = cached("*.h5ad", label="kind", direct_io=direct_io)
    assert ([batch.labels.tolist() for batch in second], second.in_memory) == (labels, False)
    assert np.array_equal(in_order(second), np.r_[X, X])


def test_jobs_with_other_cells_add_to_one_copy_and_other_genes_get_their_own(path, decoded):
    list(cached(rows=range(1000)))
    assert np.array_equal(in_order(cached()), X)
    assert sorted(decoded) == list(range(len(X)))
    for genes in [7, 3], [3, 7]:
        assert np.array_equal(in_order(cached(genes=[f"g{gene}" for gene in genes])), X[:, genes])


def test_in_memory_true_keeps_the_rows_there_instead(path):
    loader = cached(in_memory=True)
    assert np.array_equal(in_order(loader), X)
    assert (loader.in_memory, files("*.rows")) == (True, [])


@pytest.mark.parametrize("kind", ["contiguous", "v3 plain"])
def test_a_file_that_is_rewritten_with_its_old_size_and_time_is_read_anew(kind):
    path = write_as(".", "a", kind, X[:50], (25, 200))
    list(cached(path))
    times = {file: file.stat() for file in [path, *path.rglob("*")]}
    write_as(".", "a", kind, X[50:100], (25, 200))
    for file, earlier in times.items():
        os.utime(file, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))
    assert np.array_equal(in_order(cached(path)), X[50:100])
    assert len(files("*.rows")) == 1


def test_a_file_that_changes_after_the_atlas_was_made_is_an_error(path):
    list(cached())
    atlas = Atlas(path, cache="cache")
    write(path, sp.csr_matrix(X[::-1]))
    with pytest.raises(InputError, match="has changed"):
        DirectLoader(atlas)


@pytest.mark.parametrize("pattern", ["*.rows", "*.index", "*.note"])
def test_a_damaged_cache_gives_right_batches_and_mends_itself(path, pattern, decoded):
    rng = np.random.default_rng(0)
    for harm in ["flip", "zeros", "cut"] * SEEDS:
        shutil.rmtree("cache", ignore_errors=True)
        list(cached(extras=["total"]))
        for file in files(pattern):
            content = np.fromfile(file, np.uint8)
            if harm == "flip":
                content[rng.integers(len(content), size=300)] ^= (1 << rng.integers(8, size=300)).astype(np.uint8)
            half = len(content) // 2
            content[half:] *= harm != "zeros"
            content[: half if harm == "cut" else None].tofile(file)
        loader = cached(extras=["total"])
        for batch in loader:
            assert np.array_equal(batch.x.to_dense(), X[batch.rows])
            assert np.array_equal(batch.extras["total"], X[batch.rows].sum(axis=1))
        decoded.clear()
        assert (np.array_equal(in_order(cached(extras=["total"])), X), decoded) == (True, [])


@pytest.mark.filterwarnings("ignore:The cache .* was removed")
def test_a_cache_that_is_removed_under_a_job_stops_only_the_caching(path):
    early, late = cached(genes=["g1"]), cached()
    batches = iter(late)
    next(batches)
    shutil.rmtree("cache", ignore_errors=True)
    assert all(np.array_equal(batch.x.to_dense(), X[batch.rows]) for batch in [*batches, *late])
    with pytest.warns(UserWarning, match="or was removed"):
        assert np.array_equal(in_order(early), X[:, [1]])


def test_a_cache_that_is_removed_between_epochs_gives_its_room_back(path):
    loader = cached()
    list(loader)
    assert loader.in_cache
    shutil.rmtree("cache")
    with pytest.warns(UserWarning, match="or was removed"):
        assert np.array_equal(in_order(loader), X)
    gc.collect()
    still_open = [os.path.realpath(handle) for handle in Path("/proc/self/fd").iterdir()]
    assert ([name for name in still_open if name.startswith(str(Path.cwd() / "cache"))], loader.in_cache) == ([], False)


def test_rows_that_would_not_fit_on_the_disk_are_kept_in_memory_and_a_full_cache_needs_no_room(path, monkeypatch):
    list(cached())
    nearly_full = shutil.disk_usage(".")._replace(total=10**12, free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: nearly_full)
    assert on_disk.room_in(Path("cache")) < 0
    complete, other = cached(), cached(genes=["g1"])
    assert (np.array_equal(in_order(complete), X), complete.in_memory) == (True, False)
    with pytest.warns(UserWarning, match="has no room"):
        assert np.array_equal(in_order(other), X[:, [1]])
    assert (other.in_memory, len(files("*.rows"))) == (True, 1)


def test_no_row_is_cached_from_a_chunk_whose_checksum_was_not_tested(monkeypatch):
    path = write_as(".", "a", "gzip", sp.csr_matrix(X), (5000,))
    monkeypatch.setattr("bench.direct.formats.chunked_array.inflate_start", None)
    assert np.array_equal(in_order(cached(path, block_size=10)), X)


def test_it_is_private_and_one_that_is_not_is_refused(path):
    list(cached())
    [own] = Path("cache").iterdir()
    assert own.stat().st_mode & 0o777 == 0o700
    own.chmod(0o777)
    with pytest.raises(InputError, match="open to other users"):
        cached()


def test_what_cannot_be_cached_safely_is_refused(path):
    with pytest.raises(InputError, match="Cannot write to cache="):
        Atlas(path, cache=__file__)
    for no_folder in True, "~cache", "s3://bucket/cache":
        with pytest.raises(InputError, match="cache= should be a folder"):
            Atlas(path, cache=no_folder)
    with h5py.File(write("b.h5ad", X), "r+") as file:
        del file["X"]
        file["X"] = h5py.ExternalLink("a.h5ad", "X")
    with pytest.raises(InputError, match="has arrays in other files"):
        cached("b.h5ad")
    with pytest.raises(InputError, match="only ever read"):
        Atlas(write("c.zarr", X), cache="c.zarr/cache")


@pytest.mark.slow
def test_each_trial_of_a_benchmark_fills_a_cache_of_its_own(bench):
    write("a.h5ad", sp.csc_matrix(X), compression="gzip")
    Path("cache/trial-killed").mkdir(parents=True)
    Path(f"cache/trial-killed/held-on-{socket.gethostname()}").touch()
    settings = ["dataset=files", "dataset.path=a.h5ad", "loader=direct", "loader.cache=cache", "hardware.ranks=1,2"]
    for result in bench(*QUICK[1:], *settings, "batch_size=100", "-m").all_ok(2):
        assert (result["conditions"]["route"], result["conditions"]["in_place"]) == ("cache+csc", True)
        assert result["metrics"]["first_epoch_samples_per_sec"] > 0
    assert files("*") == []
