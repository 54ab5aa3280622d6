"""Each cell is read once."""

import os
from pathlib import Path

import pytest
import scipy.sparse as sp

from bench.datasets.files import Files
from bench.direct import DirectLoader, InputError
from bench.stores.prepare import Data
from bench.stores.zarr_compact import ZarrCompact
from released import V2, unpack
from support import counts, write


@pytest.fixture
def folder():
    Path("f").mkdir()
    write("f/a.h5ad", sp.csr_matrix(counts(600, 30)), layers={"counts": sp.csr_matrix(counts(600, 30, seed=1))})
    return Path("f")


def assert_refused(paths, words):
    with pytest.raises(InputError, match=words):
        DirectLoader(paths, join="inner")
    with pytest.raises(InputError, match=words):
        Files(tuple(map(str, paths)), join="inner").outline()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_file_that_is_matched_twice_is_refused(folder, link):
    if link:
        link(folder.absolute() / "a.h5ad", "b.h5ad")
    assert_refused([folder, "b.h5ad" if link else "f/a.h5ad"], "a.h5ad twice")


@pytest.mark.parametrize("layer", [None, "counts"])
def test_a_store_is_refused_beside_its_files_and_not_beside_others(folder, cache, layer):
    Data(Files("f", layer=layer), ZarrCompact("a.zarr"), cache).prepare()
    other = write("b.h5ad", sp.csr_matrix(counts(600, 30, seed=2)))  # Its cells have the same names.
    assert DirectLoader(["a.zarr", other]).shape[0] == 1200
    Path("a.zarr").rename("f/moved.zarr")
    assert_refused([folder], "moved.zarr and .*a.h5ad, from which it was made")


def test_a_store_that_a_release_made_is_refused_beside_one_of_its_files():
    unpack(V2 / "atlas.tar.gz")
    assert_refused(["data/atlas.zarr", "data/atlas/2.h5ad"], "from which it was made")


@pytest.mark.parametrize("pattern", ["f", "f/*", "{f,f2}"])
def test_a_store_is_not_written_among_the_files(folder, cache, pattern):
    Path("f2").mkdir()
    write("f2/b.h5ad", sp.csr_matrix(counts(9, 30)))
    with pytest.raises(InputError, match=r"store\.path=f/a\.zarr is among the dataset's files"):
        Data(Files(pattern), ZarrCompact("f/a.zarr"), cache).prepare()
    assert [path.name for path in folder.iterdir()] == ["a.h5ad"]
