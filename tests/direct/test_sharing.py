"""The ranks of a host, as real processes, decode each row once and keep one copy. No mishap changes their batches."""

import multiprocessing
import os
import resource
import signal
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

from bench import allocation
from bench.cells.groups import has_zarr, zarr_files
from bench.direct import Atlas, DirectLoader
from bench.direct.fill.shelves import InMemory, Shelf
from support import SEEDS, counts, write
from support.formats import write_as
from support.jobs import contents, random_job

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
FORKS = multiprocessing.get_context("fork")
X = counts(6000, 200)


@pytest.fixture(autouse=True)
def _without_zarrs():
    """As in a user's script. The harness chooses zarrs, which hangs in a fork once its threads have started."""
    with zarr_files().zarr.config.set(zarr_files().PYTHON_PIPELINE) if has_zarr() else nullcontext():
        yield


def on_ranks(count, function):
    """What the function returns on each rank, or None for one that is killed. None ends before all have returned."""

    def run(rank, pipe):
        warnings.simplefilter("ignore")
        pipe.send(function(rank))
        pipe.recv()

    ranks, results = [], []
    for rank in range(count):
        ours, theirs = FORKS.Pipe()
        ranks.append((FORKS.Process(target=run, args=(rank, theirs), daemon=True), ours))
        ranks[-1][0].start()
        theirs.close()
    try:
        for process, pipe in ranks:
            assert pipe.poll(200), "a rank hangs"
            try:
                results.append(pipe.recv())
            except EOFError:
                process.join()
                assert process.exitcode == -signal.SIGKILL
                results.append(None)
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()
    return results


def shared_files():
    links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
    return {link.stat().st_ino for link in links if "memfd:loaderbench-" in str(link.readlink())}


@pytest.mark.parametrize("cache", [None, "cache"])
@pytest.mark.parametrize("layout", [sp.csr_matrix, sp.csc_matrix])
def test_four_ranks_decode_each_row_once_into_one_copy_that_lies_in_no_folder(layout, cache):
    for number, x in enumerate(np.split(X, 4)):
        write_as(".", f"{number}", "gzip", layout(x), (2000,))
    list(DirectLoader(Atlas("0.h5ad", cache=cache and "compiled")))
    before, loaders = {*Path().rglob("*"), *Path("/dev/shm").glob("*loaderbench*")}, []

    def five_epochs(rank):
        counted, real, inherited = [], Shelf.pack, shared_files()
        Shelf.pack = lambda shelf, rows, *rest: counted.append(len(rows)) or real(shelf, rows, *rest)
        loaders.append(
            loader := DirectLoader(Atlas("*.h5ad", cache=cache), 100, buffer_size=500, rank=rank, world_size=4)
        )
        is_right = all(np.array_equal(batch.x.to_dense(), X[batch.rows]) for _ in range(5) for batch in loader)
        return is_right, sum(counted), shared_files() - inherited

    are_right, decoded, files = zip(*on_ranks(4, five_epochs), strict=True)
    assert (are_right, len(set.union(*files))) == ((True,) * 4, 1)
    assert len(X) <= sum(decoded) <= 1.2 * len(X)
    assert cache or {*Path().rglob("*"), *Path("/dev/shm").glob("*loaderbench*")} == before


def test_the_ranks_of_another_job_keep_their_own_rows(monkeypatch):
    path, before, loaders = write("a.h5ad", sp.csr_matrix(X), compression="gzip"), shared_files(), []
    for job in "1", "1", "2":
        monkeypatch.setenv("SLURM_JOB_ID", job)
        loaders.append(DirectLoader(path, rank=0, world_size=2))
        list(loaders[-1])
    assert len(shared_files() - before) == 2


def test_once_one_rank_is_short_of_memory_all_let_go(monkeypatch):
    path = write("a.h5ad", sp.csr_matrix(X), compression="gzip")
    first, second = (DirectLoader(path, rank=rank, world_size=2) for rank in (0, 1))
    list(zip(first, second, strict=True))
    with monkeypatch.context() as patch:
        patch.setattr(allocation, "free_bytes", lambda: 0)
        patch.setattr("bench.direct.fill.kept._SECONDS_BETWEEN_LOOKS", 0)
        list(first)
    assert second.in_memory
    assert all(np.array_equal(batch.x.to_dense(), X[batch.rows]) for batch in second)
    assert not second.in_memory


def test_a_fork_of_a_lone_process_does_not_wait_for_the_rows_that_its_parent_is_reading():
    loader = DirectLoader(write("a.h5ad", sp.csr_matrix(X), compression="gzip"), 100, buffer_size=100)
    kept = loader.host._kept
    kept.begin_pass(1)
    kept.held.shelves["X"].claim(np.arange(len(X)))
    assert on_ranks(1, lambda _: sum(len(batch.rows) for batch in loader)) == [len(X)]


def be_killed_while_writing():
    real = Shelf.pack

    def pack(shelf, *given):
        if hasattr(shelf, "lacking"):
            shelf.table = shelf.table._replace(offsets=shelf.table.offsets.copy())  # No other rank hears of the rows.
        real(shelf, *given)
        if hasattr(shelf, "lacking"):
            for file in Path("cache").rglob("*.rows"):  # As if the host had crashed before it wrote them out.
                os.truncate(file, file.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    Shelf.pack = pack


def run_out_of_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, resource.RLIM_INFINITY))


def run_out_of_memory():
    real = InMemory.reserve
    InMemory.reserve = lambda shelf, n_bytes: real(shelf, n_bytes + len(shelf.arena.memory) * (shelf.arena.used > 0))


@pytest.mark.parametrize(
    ("cache", "mishap"),
    [
        (None, None),
        (None, be_killed_while_writing),
        (None, run_out_of_memory),
        ("cache", None),
        ("cache", be_killed_while_writing),
        ("cache", run_out_of_disk),
    ],
)
@pytest.mark.parametrize("kind", ["gzip", "chunked", "sharded zstd"])
def test_any_job_gives_the_same_batches_whatever_befalls_the_kept_rows(kind, cache, mishap, tmp_path):
    loaders = []  # A rank holds on to its rows until all have ended.
    for seed in range(SEEDS):  # Each seed's files take the place of those before.
        paths, arguments, _ = random_job(tmp_path, kind, seed, n_csc=seed % 3)
        of_atlas = {name: arguments.pop(name) for name in ("join", "genes")}

        def epochs(rank, cache=cache, in_memory=None if cache else True, job=(paths, of_atlas, arguments)):
            options = job[2] | {"rank": rank, "world_size": 2, "in_memory": in_memory}
            loader = DirectLoader(Atlas(job[0], **job[1], cache=cache), **options)
            loaders.append(loader)
            return contents([*loader, *loader])

        def with_mishap(rank):
            if mishap and rank == 0:
                mishap()
            elif mishap:
                time.sleep(0.1)  # It is more of a test if the first rank has claimed some rows, but holds either way.
            return epochs(rank)

        expected = [epochs(rank, None, False) for rank in (0, 1)]
        first, second = on_ranks(2, with_mishap)
        assert second == expected[1]
        assert first == expected[0] or (first is None and mishap is be_killed_while_writing)
        assert [epochs(rank) for rank in (0, 1)] == expected
