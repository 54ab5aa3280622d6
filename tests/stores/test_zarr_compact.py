"""The store that people train from."""

import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from filelock import FileLock

from bench.cells.errors import InputError
from bench.datasets.files import Files
from bench.datasets.generated import Generated
from bench.stores import contents
from bench.stores.prepare import Data
from bench.stores.zarr_compact import ZarrCompact
from bench.writers import compact as compact_writer
from support import QUICK, counts, dense, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::anndata.OldFormatWarning")]


def cells(n_obs, seed):
    rng = np.random.default_rng(seed)
    numbers = rng.integers(4, size=n_obs)
    obs = {
        "donor": pd.Categorical([f"é{seed + number}" if number else None for number in numbers]),
        "stage": pd.Categorical.from_codes(numbers, ["d", "c", "b", "a"], ordered=True),
        "dose": pd.Categorical(numbers / 2),
        "age": np.where(numbers, rng.random(n_obs), np.nan),
        "reads": numbers + 2**60,
        "doublet": numbers == 1,
        "lane": pd.array([number or None for number in numbers], "Int32"),
        "barcode": np.array([f"A{seed}-{row}" for row in range(n_obs)], object),
    }
    x = sp.csr_matrix(counts(n_obs, 30, seed))
    names = [f"cell{seed}-{row}" for row in range(n_obs)]
    return anndata.AnnData(
        x,
        obs=pd.DataFrame(obs, index=names),
        var=pd.DataFrame({"length": np.arange(30)}, index=pd.Index([f"g{gene}" for gene in range(30)], name="id")),
        layers={"spliced": 300 * x, "scaled": x.toarray() / 3, "unasked": x},
        obsm={"X_pca": rng.random((n_obs, 5)), "table": pd.DataFrame({"a": numbers}, index=names)},
    )


def save(adata, path):
    (adata.write_zarr if path.endswith(".zarr") else adata.write_h5ad)(path, convert_strings_to_categoricals=False)
    return path


def in_source_order(dataset, cache, **settings):
    [path] = Data(dataset, ZarrCompact(**settings), cache).prepare().stored.paths
    stored = anndata.read_zarr(path)
    rows = stored.obs.pop("source_row").to_numpy()
    return stored[np.argsort(rows)], rows, zarr.open_group(path, mode="r")


def test_anndata_reads_back_all_of_obs_and_what_was_asked_for(cache, monkeypatch):
    for name, value in ("CHUNK_VALUES", 64), ("_SHARD_ROWS", 128):
        monkeypatch.setattr(compact_writer, name, value)
    monkeypatch.setattr(compact_writer, "_SHARD_VALUES", 1024)
    monkeypatch.setattr(contents, "_BUFFER_BYTES", 40_000)
    parts = [cells(300, 0), cells(211, 1)]
    dataset = Files((save(parts[0], "a.h5ad"), save(parts[1], "b.zarr")))
    stored, rows, root = in_source_order(dataset, cache, layers=("spliced", "scaled"), obsm=("X_pca", "table"))
    expected = anndata.concat(parts, merge="first")
    assert (np.diff(rows) == 1).mean() < 0.05
    assert np.array_equal(dense(stored.X), dense(expected.X))
    assert {name for name in stored.layers if name} == {"spliced", "scaled"}
    assert all(np.array_equal(dense(stored.layers[key]), dense(expected.layers[key])) for key in ("spliced", "scaled"))
    assert np.array_equal(stored.obsm["X_pca"], expected.obsm["X_pca"])
    pd.testing.assert_frame_equal(stored.obsm["table"], expected.obsm["table"])
    pd.testing.assert_frame_equal(stored.obs.drop(columns="file"), expected.obs, check_categorical=False)
    assert stored.obs["stage"].dtype == parts[0].obs["stage"].dtype
    pd.testing.assert_frame_equal(stored.var, expected.var)
    dtypes = [root[key].dtype for key in ("X/data", "X/indices", "layers/spliced/data", "layers/scaled")]
    assert dtypes == ["u1", "u1", "u2", "f4"]


@pytest.mark.parametrize("layout", [sp.csr_matrix, np.asarray])
@pytest.mark.parametrize(
    ("value", "dtype"), [(300, "u2"), (70_000, "u4"), (-1, "i1"), (0.5, "f4"), (np.nan, "f4"), (0.1, "f8")]
)
def test_one_late_value_widens_all_that_was_written_before_it(cache, monkeypatch, layout, value, dtype):
    monkeypatch.setattr(compact_writer, "CHUNK_VALUES", 64)
    monkeypatch.setattr(compact_writer, "_SHARD_VALUES", 1024)
    monkeypatch.setattr(contents, "_BUFFER_BYTES", 10_000)
    x = counts(300, 30).astype(np.float64)
    x[in_source_order(Files(write("narrow.h5ad", layout(x))), cache)[1][-1], 3] = value
    stored, rows, root = in_source_order(Files(write("wide.h5ad", layout(x), compression="gzip")), cache)
    np.testing.assert_array_equal(dense(stored.X), x)
    assert (stored.X.dtype, x[rows[:200]].max() < 10) == (dtype, True)
    assert not list(Path(root.store.root).rglob("*.narrow"))


def test_columns_that_differ_between_files_lose_no_value(cache):
    first = {"only": [1, 2], "kind": pd.Categorical([1, 2]), "mixed": pd.Categorical(["a", None]), "n": [1, 2]}
    second = {
        "kind": pd.Categorical(["2", "x"]),
        "mixed": np.array(["b", "c"], object),
        "n": [0.5, 3],
        "ok": [True] * 2,
    }
    dataset = Files((write("a.h5ad", counts(2), **first), write("b.h5ad", counts(2), **second)))
    obs = in_source_order(dataset, cache)[0].obs
    assert obs.astype(object).where(obs.notna(), None).to_dict("list") == {
        "only": [1, 2, None, None],
        "kind": ["1", "2", "2", "x"],
        "mixed": ["a", None, "b", "c"],
        "n": [1, 2, 0.5, 3],
        "ok": [None, None, True, True],
        "file": ["a.h5ad", "a.h5ad", "b.h5ad", "b.h5ad"],
    }


def test_a_blocks_chunks_follow_each_other_and_counts_take_under_two_bytes(cache):
    prepared = Data(Generated(2000, 62_710, n_files=2), ZarrCompact(), cache).prepare()
    matrix = prepared.stored.paths[0] / "X"
    n_values = zarr.open_array(matrix / "data").shape[0]
    assert sum(file.stat().st_size for file in matrix.rglob("c/*")) < 2 * n_values
    index = np.frombuffer((matrix / "indices/c/0").read_bytes()[-16 * 512 - 4 : -4], "<i8").reshape(-1, 2)
    offsets, sizes = index[: n_values // 2**16].T
    assert np.array_equal(offsets[1:], (offsets + sizes)[:-1])


def test_writing_holds_a_buffer_and_not_the_dataset(cache, monkeypatch):
    monkeypatch.setattr(contents, "_BUFFER_BYTES", 2**22)
    monkeypatch.setattr(contents, "_PIECE_BYTES", 2**22)
    monkeypatch.setattr(compact_writer, "_SHARD_VALUES", 2**19)
    dataset = Generated(8000, 8000)
    dataset.source(cache)
    tracemalloc.start()
    Data(dataset, ZarrCompact(), cache).prepare()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000 * dataset.outline().row_bytes / 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"layers": ("splced",)}, "Did you mean spliced"), ({"obsm": ("X_umap",)}, "has no X_umap in obsm")],
)
def test_what_the_files_lack_is_named(cache, settings, words):
    with pytest.raises(InputError, match=words):
        in_source_order(Files(save(cells(9, 0), "a.h5ad")), cache, **settings)


def test_it_is_written_where_the_user_says_and_is_then_the_users(bench):
    command = ["prepare", "dataset=tiny", "store=zarr_compact", "store.path=out/données 1.zarr", "data_dir=data"]
    path = Path("out/données 1.zarr").absolute()
    first, again = bench(*command), bench(*command)
    assert (f": {path} (" in first.out, "100%" in first.err, "Writing" in again.err) == (True, True, False)
    assert list(path.parent.iterdir()) == [path]
    assert bench(*command, "dataset.seed=1").refused("exists, and is never overwritten")

    listed = bench("cache", "--data-dir", "data").out
    assert "0.0 MB" in next(line for line in listed.splitlines() if "zarr_compact" in line)
    bench("cache", "remove", "--all", "--data-dir", "data")
    assert anndata.read_zarr(path).shape == (6000, 1000)

    [result] = bench(*QUICK[1:], "dataset=files", f"dataset.path={path}", "loader=direct").all_ok(1)
    assert result["conditions"]["in_place"]
    assert result["metrics"]["mixing"] > 0.95  # By the rows' order before they were shuffled.


def test_a_named_store_that_was_removed_is_written_again_and_a_failure_leaves_nothing(bench):
    command = ["prepare", "dataset=tiny", "store=zarr_compact", "store.path=out/a.zarr", "data_dir=data"]
    assert bench(*command, "store.layers=[absent]").refused("has no absent in layers")
    assert not list(Path("out").iterdir())
    with FileLock("out/.a.zarr.lock"):
        assert bench(*command).refused("Another command is writing")
    bench(*command)
    shutil.rmtree("out/a.zarr")
    assert "Writing" in bench(*command).err
    assert bench(*command[:3], "store.path=s3://bucket/a.zarr").refused("should be a path on a disk")


def test_the_loaders_that_read_zarr_pass_the_audit_on_it(bench):
    bench(*QUICK, "store=zarr_compact", "loader=direct,annbatch,scdataset", "-m").all_ok(3)


KILLED = """
import os, signal, sys
from bench.cli import main
from bench.stores import zarr_compact
zarr_compact._write_rows = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


def test_what_a_killed_conversion_leaves_is_listed_and_removed(bench):
    command = ["prepare", "dataset=tiny", "store=zarr_compact", "store.path=out/a.zarr", "data_dir=data"]
    assert subprocess.run([sys.executable, "-c", KILLED, *command]).returncode == -signal.SIGKILL
    assert Path("out/.a.zarr.partial").is_dir()
    [line] = [line for line in bench("cache", "--data-dir", "data").out.splitlines() if "out/.a.zarr.partial" in line]
    bench("cache", "remove", line.split()[0], "--data-dir", "data")
    assert not list(Path("out").iterdir())
