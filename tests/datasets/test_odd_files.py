"""Files as they turn up in bug reports."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from bench.cells.errors import InputError
from bench.datasets.files import Files
from bench.direct import DirectLoader
from support import counts, write
from support.formats import in_order
from support.loading import built, loader_named, one_epoch
from support.planning import planned

X = sp.csr_matrix(counts() + 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda indptr: np.minimum(indptr, indptr[30]), "ends at 180, and it has 240 values"),
        (lambda indptr: np.where(indptr > 99, indptr - 2**31, indptr), "wrapped around"),
        (lambda indptr: np.where(indptr == 60, -5, indptr), "does not ascend"),
    ],
    ids=["early", "wrapped", "midway"],
)
def test_a_wrong_indptr_is_the_files_fault_for_any_loader(bench, change, words):
    with h5py.File(write("a.h5ad", X), "a") as file:
        file["X/indptr"][:] = change(X.indptr.astype(np.int64))
    assert bench("dataset=files", "dataset.path=a.h5ad", "loader=scdataset").refused("a.h5ad", words)
    with pytest.raises(InputError, match=words):
        DirectLoader("a.h5ad")


def test_spare_values_after_a_last_row_that_has_some_are_ignored_as_in_anndata():
    with h5py.File(write("a.h5ad", X), "a") as file:
        for name in ("data", "indices"):
            file["X"][name].resize((X.nnz + 5,))
    assert np.array_equal(in_order(DirectLoader("a.h5ad")), X.toarray())


def test_a_file_that_is_matched_twice_is_named(bench):
    Path("latest.h5ad").symlink_to(write("a.h5ad", X))
    assert bench("dataset=files", "dataset.path=*.h5ad").refused("a.h5ad twice")


@pytest.mark.parametrize("store", ["h5ad_compact", "zarr_shuffled", "zarr_compact"])
@pytest.mark.parametrize("label", ["kind", "CD4/CD8"])
def test_a_column_with_a_slash_in_its_name_is_stored_like_any_other(cache, store, label):
    columns = {"kind": ["a", "b"] * 20, "CD4/CD8": ["high"] * 10 + ["low"] * 30}
    with h5py.File(
        write("a.h5ad", X, kind=pd.Categorical(columns["kind"]), odd=pd.Categorical(columns["CD4/CD8"])), "a"
    ) as file:
        file.move("obs/odd", "obs/CD4/CD8")
        file["obs"].attrs["column-order"] = list(columns)
    loader = loader_named("scdataset", num_workers=0)
    x, labels = one_epoch(loader, Files("a.h5ad", label=label), built("store", store), cache)
    assert (x.tolist(), labels) == (X.toarray().tolist(), columns[label])
    [path] = [*cache.root.glob("*/*.h5ad"), *(group.parent for group in cache.root.rglob("obs"))]
    assert "CD4/CD8" in (anndata.read_zarr if path.is_dir() else anndata.read_h5ad)(path).obs


def test_a_file_that_another_process_is_writing_is_called_locked(bench):
    code = "import h5py; file = h5py.File('a.h5ad', 'a'); print(flush=True); input()"
    write("a.h5ad", X)
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        outcome = bench("dataset=files", "dataset.path=a.h5ad")
        writer.communicate(b"\n")
    assert outcome.refused("a.h5ad", "locked", "Close it there")


@pytest.mark.parametrize("path", ["h5", "h5/{a,b}.h5", "h5/{a*,b}.h5", "[h5/{a,b}.h5]"])
def test_files_named_h5_are_found_in_a_folder_and_by_braces(path):
    Path("h5").mkdir()
    for name in "ab":
        write(f"h5/{name}.h5", X)
    [case] = planned("dataset=files", f"dataset.path={path}")
    assert case.result.dataset.n_obs == DirectLoader(path.strip("[]")).shape[0] == 80


def test_the_h5_files_beside_an_h5ad_are_left_alone():
    write("a.h5ad", X)
    h5py.File("filtered_feature_bc_matrix.h5", "w").close()
    assert DirectLoader(".").shape == X.shape


@pytest.mark.parametrize("name", ["cells.parquet", "cells.csv.gz", "cells.csv.zip"])
def test_a_foreign_format_is_not_called_damaged(bench, name):
    frame = pd.DataFrame({"a": range(9)})
    (frame.to_parquet if name.endswith("parquet") else frame.to_csv)(name)
    outcome = bench("dataset=files", f"dataset.path={name}")
    assert outcome.refused(name, "lacks the lists" if name.endswith("parquet") else "neither HDF5 nor zarr")
    assert "damaged" not in outcome.err


def test_no_escape_sequence_in_a_name_reaches_the_terminal(bench):
    name = "a\x1b[2J\x9b\u202e.h5ad"
    write(name, X)
    data = ["dataset=files", "dataset.path=.", "data_dir=../escapes"]
    outcomes = [bench(*data, "dry_run=true"), bench(*data, "dataset.label=absent"), bench("prepare", *data)]
    outcomes.append(bench("cache", "--data-dir", "../escapes"))
    for outcome in outcomes:
        assert r"a\x1b[2J\x9b\u202e.h5ad" in outcome.out + outcome.err
        assert not {"\x1b", "\x9b", "\u202e"} & set(outcome.out + outcome.err)


def test_a_state_does_not_resume_on_the_same_files_in_another_order():
    paths = [write(Path(name), counts(seed=seed)) for seed, name in enumerate(["a.h5ad", "b.h5ad"])]
    state = DirectLoader(paths).state_dict()
    Path("moved").mkdir()
    moved = [path.rename("moved" / path) for path in paths]
    DirectLoader(moved).load_state_dict(state)
    with pytest.raises(ValueError, match="another order"):
        DirectLoader(moved[::-1]).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pass_that_began_before_a_fork_raises_in_the_child_where_a_new_one_works():
    loader = DirectLoader(write("a.h5ad", X), 4, buffer_size=4)
    batches = iter(loader)
    next(batches)
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            list(batches)
        except InputError as error:
            os._exit("before a fork" not in str(error) or len(list(loader)) != 10)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert len(list(batches)) == 9
