"""Rows that are kept for later epochs give the batches that the files would."""

import gc
import pickle
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import scipy.sparse as sp

from bench import allocation
from bench.direct import DirectLoader, InputError
from bench.direct.fill.collection import Collection
from support import QUICK, SEEDS, counts, write
from support.formats import KINDS, in_order
from support.jobs import contents, random_job

X = counts(3000, 200)


@pytest.fixture
def path():
    gc.collect()  # The loaders of earlier tests still count on their memory.
    return write(Path("a.h5ad"), sp.csr_matrix(X), compression="gzip")


@pytest.fixture
def rows_read(monkeypatch):
    read, real = [], Collection.steps
    monkeypatch.setattr(Collection, "steps", lambda self, rows, *rest: read.extend(rows) or real(self, rows, *rest))
    return read


@pytest.fixture(autouse=True)
def memory_is_looked_at_for_each_buffer(monkeypatch):
    monkeypatch.setattr("bench.direct.fill.kept._SECONDS_BETWEEN_LOOKS", 0)


def set_memory(monkeypatch, n_bytes, used_bytes=0):
    monkeypatch.setattr(allocation, "limits", lambda: allocation.Limits(2, int(n_bytes)))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=used_bytes, shared=0))


def fill_the_machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**11, available=10**6))


@pytest.mark.parametrize("kind", KINDS)
def test_any_job_gives_the_same_batches_for_each_value_and_when_memory_runs_short(kind, tmp_path, monkeypatch):
    for seed in range(SEEDS, 2 * SEEDS):
        (tmp_path / str(seed)).mkdir()
        paths, arguments, _ = random_job(tmp_path / str(seed), kind, seed)
        arguments |= {"rank": 0, "world_size": 1 + seed % 2}
        streaming, kept, by_default, short = (
            DirectLoader(paths, **arguments | {"in_memory": value}) for value in (False, True, None, None)
        )
        expected = contents([*streaming, *streaming])
        assert contents([*kept, *kept]) == contents([*by_default, *by_default]) == expected
        assert (streaming.in_memory, kept.in_memory) == (False, True)
        assert by_default.in_memory or set(by_default.routes) == {"mmap"}
        begun = iter(short)
        first = next(begun)
        with monkeypatch.context() as patch:
            fill_the_machine(patch)
            assert contents([first, *begun, *short]) == expected


@pytest.mark.parametrize("layout", [sp.csr_matrix, np.asarray])
@pytest.mark.parametrize("value", [255, 256, 65_535, 65_536, 2**24, 0.5, 1e-40, -1, -0.0, 1e30, np.inf, np.nan])
def test_a_value_that_does_not_narrow_is_kept_to_the_bit(layout, value):
    x = layout(1 + counts(60, 40))
    (x.data if sp.issparse(x) else x.reshape(-1))[[0, 77, 78, 2399, *range(400, 440)]] = value
    loader = DirectLoader(write("a.h5ad", x), 60, shuffle=False, in_memory=True)
    for [batch] in loader, loader:
        got, expected = (batch.x.values(), x.data) if sp.issparse(x) else (batch.x, x)
        assert np.array_equal(got.numpy().view(np.uint32), expected.view(np.uint32))


def test_later_epochs_and_the_parts_of_a_split_read_no_file(path, rows_read):
    loader = DirectLoader(path, 100, genes=["g7", "g3"], extras=["total"], buffer_size=500)
    list(loader)
    assert sorted(rows_read) == list(range(len(X)))
    path.unlink()
    for own in loader, *loader.split(0.5, 0.5):
        for batch in own:
            assert np.array_equal(batch.x.to_dense(), X[batch.rows][:, [7, 3]])
            assert np.array_equal(batch.extras["total"], X[batch.rows].sum(axis=1))


def test_the_first_batch_does_not_wait_for_all_the_rows(rows_read):
    batches = iter(DirectLoader(write("a.h5ad", sp.csr_matrix(X)), 100, buffer_size=100, in_memory=True))
    next(batches)
    assert 100 <= len(rows_read) <= 200


def test_passes_that_are_left_early_or_run_side_by_side_keep_right_rows(path):
    loader = DirectLoader(path, 50, buffer_size=50)
    next(iter(loader))
    for batches in zip(loader, loader.each_once(), strict=True):
        assert all(np.array_equal(batch.x.to_dense(), X[batch.rows]) for batch in batches)


@pytest.mark.parametrize(
    ("arguments", "keeps"), [({}, False), ({"genes": ["g1", "g5"]}, True), ({"direct_io": True}, True)], ids=repr
)
def test_whole_uncompressed_rows_in_the_page_cache_are_not_kept_again(arguments, keeps):
    assert DirectLoader(write("a.h5ad", sp.csr_matrix(X)), **arguments).in_memory == keeps


@pytest.mark.parametrize(
    ("share", "on_host", "ranks", "keeps"),
    [(2.2, 1, 1, True), (1.8, 1, 1, False), (2.2, 2, 2, True), (2.2, 2, 1, False)],
)
def test_the_default_keeps_what_fits_in_half_of_what_its_ranks_have(path, share, on_host, ranks, keeps, monkeypatch):
    set_memory(monkeypatch, share * DirectLoader(path).kept_bytes)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(on_host))
    loader = DirectLoader(path, rank=0, world_size=ranks)
    list(loader)
    assert (loader.in_memory, loader.kept_bytes > 0) == (keeps, keeps)


def test_what_it_says_it_will_keep_is_what_it_keeps_and_counts_take_under_half_their_size(path):
    loader = DirectLoader(path)
    said = loader.kept_bytes
    list(loader)
    assert said == pytest.approx(loader.host._kept.held.arena.used + 20 * len(X), rel=0.05)
    assert said < 0.5 * 8 * np.count_nonzero(X)


def test_two_loaders_do_not_count_on_the_same_memory(path, monkeypatch):
    set_memory(monkeypatch, 3 * DirectLoader(path).kept_bytes)
    first, second = DirectLoader(path), DirectLoader(path)
    list(zip(first, second, strict=True))
    assert (first.in_memory, second.in_memory) == (True, False)


def test_a_job_that_cannot_fit_is_refused_at_the_start_with_the_sizes(path, monkeypatch):
    set_memory(monkeypatch, 500_000)
    with pytest.raises(InputError, match=r"in_memory=True needs 0\.001\d* GB, and the job has 0\.000\d+ GB"):
        DirectLoader(path, in_memory=True)
    assert DirectLoader(path, genes=["g0", "g1"], in_memory=True).in_memory


def test_it_lets_go_and_streams_if_its_estimate_proves_low(monkeypatch):
    gc.collect()
    x = counts(3200, 200)
    x[np.arange(len(x)) % 100 >= 16] /= 3  # Only the rows that it samples are counts.
    path = write("a.h5ad", sp.csr_matrix(x), compression="gzip")
    set_memory(monkeypatch, 2.2 * DirectLoader(path).kept_bytes)
    loader = DirectLoader(path, 100, buffer_size=200)
    assert loader.in_memory
    assert np.array_equal(in_order(loader), x)
    assert not loader.in_memory
    assert np.array_equal(in_order(loader), x)


def test_it_lets_go_if_the_machine_runs_short_and_a_state_resumes_on_any_memory(path, monkeypatch):
    loader = DirectLoader(path, 100, buffer_size=200)
    batches = iter(loader)
    list(islice(batches, 3))
    assert loader.in_memory
    resumed = DirectLoader(path, 100, in_memory=False)
    resumed.load_state_dict(loader.state_dict())
    fill_the_machine(monkeypatch)
    assert contents(batches) == contents(resumed)
    assert not loader.in_memory


def test_it_lets_go_in_a_later_epoch_if_the_script_fills_the_jobs_memory(path, monkeypatch):
    set_memory(monkeypatch, 10**9)
    loader = DirectLoader(path, 100, buffer_size=200)
    list(loader)
    set_memory(monkeypatch, 10**9, used_bytes=0.97e9)
    assert loader.in_memory
    assert np.array_equal(in_order(loader), X)
    assert not loader.in_memory


def test_a_second_loader_that_must_keep_its_rows_is_refused_before_the_first_trains(path, monkeypatch):
    set_memory(monkeypatch, 1.5 * DirectLoader(path).kept_bytes)
    first = DirectLoader(path, in_memory=True)
    with pytest.raises(InputError, match="in_memory=True needs"):
        DirectLoader(path, in_memory=True)
    list(first)
    assert (first.in_memory, DirectLoader(path, rows=[0], in_memory=np.False_).in_memory) == (True, False)


def test_predicting_for_other_rows_leaves_the_kept_ones_alone(path):
    loader = DirectLoader(path, rows=range(100))
    list(loader)
    assert np.array_equal(in_order(loader.each_once(range(len(X)), in_order=True)), X)
    assert loader.in_memory


def test_rows_that_another_pass_has_just_kept_are_not_read_again(path, monkeypatch):
    loader, real = DirectLoader(path), Collection.begin_reading

    def overtaken(collection):
        monkeypatch.setattr(Collection, "begin_reading", real)
        list(loader.each_once())

    assert loader.kept_bytes
    monkeypatch.setattr(Collection, "begin_reading", overtaken)
    assert np.array_equal(in_order(loader), X)


def test_a_pickled_loader_leaves_the_rows_behind(path):
    loader = DirectLoader(path)
    list(loader)
    pickled = pickle.dumps(loader)
    assert len(pickled) < loader.kept_bytes / 4
    assert np.array_equal(in_order(pickle.loads(pickled)), X)


@pytest.mark.slow
def test_a_benchmark_shows_the_first_epoch_apart_for_the_loaders_that_keep_rows(bench):
    in_gzip = ["store=h5ad", "store.compressor=gzip"]
    outcome = bench(*QUICK, "loader=direct,memory,anndata_backed", "dataset.n_obs=2100", *in_gzip, "-m")
    direct, memory, backed = (result["metrics"] for result in outcome.all_ok(3))
    for metrics in direct, memory:
        assert 0 < metrics["first_epoch_samples_per_sec"] < 2100 / metrics["open_seconds"]
    assert direct["kept_mb"] == pytest.approx(2100 * 100 * 3 / 1e6, rel=0.2)
    assert ("first epoch" in outcome.out, "first_epoch_samples_per_sec" in backed) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "keeps"),
    [
        (["dataset.path=a.h5ad"], True),
        (["dataset.path=a.h5ad", "page_cache=cold"], False),
        (["dataset.path=*.h5ad"], False),
    ],
)
def test_a_benchmark_decides_as_it_would_for_the_whole_atlas(bench, path, settings, keeps):
    with Path("b.h5ad").open("wb") as never_opened:
        never_opened.truncate(10 * psutil.virtual_memory().total)  # A hole, which takes no room.
    [result] = bench(*QUICK[1:], "loader=direct", "dataset=files", "dataset.n_files=1", *settings).all_ok(1)
    assert (result["conditions"]["loader_settings"]["in_memory"], "kept_mb" in result["metrics"]) == (keeps, keeps)
