import os
import shutil
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from bench.datasets.files import Files
from support import counts, dense, need_module, write
from support.formats import BLOSC, ZSTD
from support.loading import auto_store, loaders_for, one_epoch

pytestmark = pytest.mark.slow

BRIEF = ["dataset=files", "repeats=1", "workload.warmup_seconds=0", "n_samples=64", "batch_size=32"]


def assert_all_loaders_give(dataset, cache, expected, labels=None):
    for loader in loaders_for(np.asarray(expected)):
        x, found = one_epoch(loader, dataset, auto_store(loader, dataset), cache)
        np.testing.assert_array_equal(x, expected)
        assert found == labels


def rewrite(path, name, change=lambda values: values, **options):
    with h5py.File(path, "a") as file:
        values, attributes = change(file[name][...]), dict(file[name].attrs)
        del file[name]
        file.create_dataset(name, data=values, **options).attrs.update(attributes)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("X/data", {"compression": "gzip"}),
        ("X/data", {"compression": "lzf"}),
        ("X/data", ZSTD),
        ("X/data", BLOSC),
        ("X/data", {"dtype": "float16"}),
        ("X/data", {"dtype": ">f4"}),
        ("X/indices", {"dtype": "int64"}),
        ("X/indices", {"dtype": "uint16"}),
        ("X/indptr", {"dtype": "uint64"}),
    ],
)
def test_filters_and_types_on_disk(name, options, cache):
    need_module("hdf5plugin")
    rewrite(write("a.h5ad", sp.csr_matrix(counts())), name, **options)
    assert_all_loaders_give(Files("a.h5ad"), cache, counts())


def test_unsorted_indices(cache):
    flipped = sp.csr_matrix(counts()[:, ::-1])
    rewrite(write("a.h5ad", flipped), "X/indices", lambda indices: 5 - indices)
    assert_all_loaders_give(Files("a.h5ad"), cache, counts())


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_as_a_folder_and_zipped_with_its_folder(version, cache):
    with anndata.settings.override(zarr_write_format=version):
        write("a.zarr", sp.csr_matrix(counts()))
    assert Files("a.zarr").outline().formats == ("zarr",)
    for path in ("a.zarr", shutil.make_archive("a.zarr", "zip", base_dir="a.zarr")):
        assert_all_loaders_give(Files(path), cache, counts())


def test_a_collection_that_annbatch_wrote_is_read_where_it_lies(bench):
    from annbatch import DatasetCollection

    write("a.h5ad", sp.csr_matrix(counts(300)), kind=pd.Categorical(["a", "b", "c"] * 100))
    DatasetCollection("made.zarr").add_adatas(["a.h5ad"], dataset_size=100, shuffle_chunk_size=10)
    command = [*BRIEF, "dataset.path=made.zarr", "dataset.label=kind", "dataset.n_files=1,3", "-m"]
    results = bench(*command).all_ok(2)
    assert [(r["dataset"]["n_obs"], r["conditions"]["in_place"]) for r in results] == [(100, True), (300, True)]


def test_files_come_in_natural_order_and_a_part_can_be_taken(cache):
    blocks = {name: counts(10, seed=seed) for seed, name in enumerate(["p2", "p10", "p11"])}
    for name, x in blocks.items():
        write(f"{name}.h5ad", x)
    whole = np.concatenate(list(blocks.values()))
    assert_all_loaders_give(Files("."), cache, whole)
    assert_all_loaders_give(Files("p*.h5ad", n_files=2), cache, whole[:20])
    assert_all_loaders_give(Files("p*.h5ad", n_obs=13), cache, whole[:13])


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("join", ["inner", "outer"])
def test_genes_are_joined_by_name_as_anndata_joins_them(join, layout, cache):
    write("a.h5ad", layout(counts(n_vars=3)), genes=["A", "B", "C"])
    write("b.h5ad", layout(counts(n_vars=3, seed=1)), genes=["C", "D", "A"])
    joined = anndata.concat([anndata.read_h5ad(name) for name in ("a.h5ad", "b.h5ad")], join=join, fill_value=0)
    genes = ["A", "C"] if join == "inner" else ["A", "B", "C", "D"]
    assert_all_loaders_give(Files("*.h5ad", join=join), cache, dense(joined[:, genes].X))


def test_bad_files_are_refused_by_name(bench):
    good = write("good.h5ad", sp.csr_matrix(counts()), layers={"spliced": counts()}, tissue=np.arange(40))
    write("reordered.h5ad", counts(), genes=[f"g{i}" for i in reversed(range(6))])
    write("narrow.h5ad", counts(n_vars=4))
    write("hollow.h5ad", counts(0))
    Path("cut.h5ad").write_bytes(Path(good).read_bytes()[:3000])
    Path("empty.h5ad").touch()
    Path("text.h5ad").write_text("not found")
    Path("folder").mkdir()
    with h5py.File("tenx.h5", "w") as file:
        file.create_group("matrix")
    rewrite(shutil.copy(good, "short.h5ad"), "X/data", lambda data: data[:5])
    rewrite(shutil.copy(good, "wild.h5ad"), "X/indices", lambda indices: indices + 1000)
    refusals = {
        "[good.h5ad,reordered.h5ad]": ["reordered.h5ad", "another order", "dataset.join=inner"],
        "[good.h5ad,narrow.h5ad]": ["narrow.h5ad", "other genes"],
        "[good.h5ad,good.h5ad]": ["twice"],
        "hollow.h5ad": ["no rows"],
        "cut.h5ad": ["cut.h5ad", "truncated"],
        "empty.h5ad": ["is empty"],
        "text.h5ad": ["text.h5ad", "AnnData"],
        "tenx.h5": ["not AnnData", "matrix"],
        "short.h5ad": ["short.h5ad", "indptr"],
        "wild.h5ad": ["wild.h5ad"],
        "folder": ["holds no .h5ad"],
        "nothing/*.h5ad": ["matches nothing"],
        "good.h5ad dataset.label=tisue": ["It has: tissue"],
        "good.h5ad dataset.layer=counts": ["X, spliced"],
        "good.h5ad dataset.n_obs=41": ["only 40"],
    }
    for typed, words in refusals.items():
        assert bench("dataset=files", *f"dataset.path={typed}".split()).refused(*words)


def test_a_source_that_changed_is_converted_again(cache):
    assert_all_loaders_give(Files(write("a.h5ad", counts())), cache, counts())
    write("a.h5ad", counts(seed=1))
    os.utime("a.h5ad", (1, 1))
    assert_all_loaders_give(Files("a.h5ad"), cache, counts(seed=1))


def huge(path, indptr, n_vars):
    """Its chunks are never written, so that they take no space and read as their fill value."""
    write(path, sp.csr_matrix((1, n_vars), dtype=np.float32))
    n_obs, n_values = len(indptr) - 1, int(indptr[-1])
    with h5py.File(path, "a") as file:
        for name in ("X/data", "X/indices", "X/indptr", "obs/_index"):
            del file[name]
        file["X"].attrs["shape"] = n_obs, n_vars
        file["X/indptr"] = indptr
        file.create_dataset("X/data", (n_values,), "float32", chunks=(4096,))
        file.create_dataset("X/indices", (n_values,), "int32", chunks=(4096,))
        names = file.create_dataset("obs/_index", (n_obs,), "S1", chunks=(min(n_obs, 2**16),), fillvalue=b"c")
        names.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    return path


def test_values_beyond_two_to_the_31_are_found(bench, cache):
    n_obs, width = 2**19 + 8, 4096
    with h5py.File(huge("a.h5ad", np.arange(n_obs + 1) * width, width), "a") as file:
        file["X/data"][-width:], file["X/indices"][-width:] = np.arange(width), np.arange(width)
    last = Files("a.h5ad").source(cache).take(np.array([0, n_obs - 1]))
    assert dense(last)[1].tolist() == list(range(width))
    readers = "loader=scdataset,mapped_collection,anndata_backed"
    bench(*BRIEF, "dataset.path=a.h5ad", readers, "loader.num_workers=0", "page_cache=asis", "-m").all_ok(3)


def test_row_numbers_beyond_two_to_the_24_are_exact(bench):
    n_obs = 2**24 + 2**22
    with h5py.File(huge("a.h5ad", np.arange(n_obs + 1, dtype=np.int32), 2), "a") as file:
        file["X/data"][2**24 :] = np.arange(2**22) + 1  # A row number rounded to float32 would name another value.
    readers = "loader=scdataset,mapped_collection"
    bench(*BRIEF, "dataset.path=a.h5ad", readers, "loader.num_workers=0", "-m").all_ok(2)


def test_fewer_rows_than_a_batch(bench):
    command = [
        *BRIEF,
        f"dataset.path={write('a.h5ad', counts(3))}",
        "n_samples=-1",
        "loader=annbatch,scdataset,direct",
        "-m",
    ]
    assert [result["trials"][0]["samples"] for result in bench(*command).all_ok(3)] == [3] * 3
