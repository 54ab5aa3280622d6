"""Reading past the page cache, and what happens when a disk, a file or a connection misbehaves."""

import errno
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import scipy.sparse as sp
from fsspec.implementations.memory import MemoryFileSystem

from bench import allocation
from bench.cells.errors import InputError
from bench.direct import DirectLoader
from bench.direct.storage import uncached
from support import counts, need_disk, need_module, write
from support.formats import in_order, write_as

X = counts(2000, 1000)  # 9 MB as CSR.


@pytest.fixture
def path():
    return write(Path("a.h5ad"), sp.csr_matrix(X))


def megabytes_read_by(loader):
    before = psutil.Process().io_counters().read_bytes
    assert np.array_equal(in_order(loader), X)
    return (psutil.Process().io_counters().read_bytes - before) / 1e6


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_files_that_would_not_stay_in_memory_are_read_past_the_cache(compression, monkeypatch):
    need_disk()
    path = write(Path("a.h5ad"), sp.csr_matrix(X), compression=compression)
    cached = DirectLoader(path)
    monkeypatch.setattr(allocation, "limits", lambda: allocation.Limits(2, 10**6))
    past = DirectLoader(path)
    assert (cached.direct_io, past.direct_io) == (False, True)
    assert [batch.rows.tolist() for batch in cached] == [batch.rows.tolist() for batch in past]
    need_module("bench.trial.page_cache").evict([path])
    size_mb = path.stat().st_size / 1e6
    assert [megabytes_read_by(past) > 0.8 * size_mb for _ in range(2)] == [True, True]
    assert [megabytes_read_by(cached) > 0.5 * size_mb for _ in range(2)] == [True, False]


@pytest.mark.parametrize("refused_at", ["open", "read"])
def test_a_file_system_that_refuses_direct_io_is_read_plainly(path, refused_at, monkeypatch):
    need_disk()
    real_open = os.open

    def refusing_open(name, flags, *mode):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(name, flags, *mode)

    loader = DirectLoader(path, direct_io=True)
    if refused_at == "open":
        monkeypatch.setattr(os, "open", refusing_open)
    else:  # The kernel itself refuses a read that is not aligned as its device needs.
        monkeypatch.setattr(uncached, "_aligned_memory", lambda n_bytes: np.empty(n_bytes + 1, np.uint8)[1:])
    assert np.array_equal(in_order(loader), X)
    assert not loader.direct_io


def test_short_reads_are_completed(path, monkeypatch):
    real_preadv = os.preadv
    monkeypatch.setattr(uncached, "_read_until_short", lambda *_: 0)
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: real_preadv(file, [buffers[0][:8192]], at))
    assert np.array_equal(in_order(DirectLoader(path, direct_io=True)), X)


@pytest.mark.parametrize("kind", ["contiguous", "v3 plain", "v3 zstd"])
def test_chunks_that_are_larger_than_a_step_are_read_whole(kind):
    path = write_as(".", "a", kind, sp.csr_matrix(X), chunk=(uncached.Disk.step_bytes,))
    assert np.array_equal(in_order(DirectLoader(path, shuffle=False, direct_io=True)), X)


def test_chunks_that_cannot_be_listed_are_not_taken_for_unwritten(monkeypatch):
    path, real_scandir = write_as(".", "a", "v3 zstd", sp.csr_matrix(X), chunk=(500_000,)), os.scandir

    def scandir(folder):
        if str(folder).endswith("data/c"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_scandir(folder)

    monkeypatch.setattr(os, "scandir", scandir)
    assert np.array_equal(in_order(DirectLoader(path)), X)


def test_many_shards_keep_few_files_open():
    path = write_as(".", "a", "sharded plain", sp.csr_matrix(X[:100]), chunk=(200,))
    before = psutil.Process().num_fds()
    loader = DirectLoader(path, threads=1)
    assert np.array_equal(in_order(loader), X[:100])
    assert psutil.Process().num_fds() - before <= uncached._MOST_OPEN_FILES


@pytest.mark.parametrize("direct_io", [False, True])
@pytest.mark.parametrize("kind", ["chunked", "gzip", "sharded blosc"])
def test_a_file_that_is_cut_short_in_mid_epoch_gives_right_rows_and_then_its_name(kind, direct_io):
    path = write_as(".", "cut", kind, sp.csr_matrix(X), chunk=(50_000,))
    batches = iter(DirectLoader(path, 100, buffer_size=100, block_size=1, direct_io=direct_io, in_memory=False))
    delivered = [next(batches)]
    file = path / "X/data/c/0" if path.is_dir() else path
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(InputError, match=path.name):
        delivered.extend(batches)
    assert all(np.array_equal(batch.x.to_dense(), X[batch.rows]) for batch in delivered)


LIGHTNING_FIT = """
import lightning, torch
class Model(lightning.LightningModule):
    def training_step(self, batch): pass
    def configure_optimizers(self): pass
lightning.Trainer(max_steps=1, barebones=True, accelerator="cpu").fit(Model(), torch.utils.data.DataLoader([0]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interruption", "error"),
    [(LIGHTNING_FIT, "OSError: it was cut short"), ("import faulthandler; faulthandler.enable()", "EOFError: it ends")],
    ids=["the map is guarded again", "plain reads take over"],
)
def test_a_file_that_is_cut_short_is_an_error_though_another_library_has_set_the_signals(path, interruption, error):
    need_module("lightning")
    script = f"""
import os, pathlib, numpy as np
from bench.direct.storage.base import Extents
from bench.direct.storage.cached import Cached
storage = Cached()
storage.map(pathlib.Path("a.h5ad"))
def read():
    for step in storage.steps(Extents("a.h5ad", np.array([10**6]), np.array([1])), lambda _, raw, at: raw[at], None):
        step.run()
read()
{interruption}
os.truncate("a.h5ad", 0)
read()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, error in done.stderr) == (1, True)


@pytest.mark.slow
def test_a_bus_error_that_is_not_the_loaders_still_reaches_the_earlier_handler(path):
    script = """
import mmap, os
from bench.direct import DirectLoader
list(DirectLoader("a.h5ad"))
with open("a.h5ad", "rb") as file:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
os.truncate("a.h5ad", 0)
mapping[-1]
"""
    done = subprocess.run([sys.executable, "-X", "faulthandler", "-c", script], capture_output=True, text=True)
    assert (done.returncode, "Fatal Python error: Bus error" in done.stderr) == (-signal.SIGBUS, True)


@pytest.mark.parametrize("fault", ["dropped", "short"])
def test_a_request_is_tried_again_and_at_last_names_its_url(path, fault, monkeypatch):
    need_module("upath")
    MemoryFileSystem().put(str(path), url := f"memory://{fault}/a.h5ad")
    loader = DirectLoader(url, in_memory=False)
    real_cat_file, faults_left = MemoryFileSystem.cat_file, {}

    def unreliable(self, name, start, end):
        faults_left[start] = faults_left.get(start, n_faults) - 1
        if faults_left[start] >= 0 and fault == "dropped":
            raise ConnectionResetError
        return real_cat_file(self, name, start, end - (faults_left[start] >= 0))

    monkeypatch.setattr(MemoryFileSystem, "cat_file", unreliable)
    monkeypatch.setattr(uncached, "_RETRY_PAUSES_SECONDS", (0, 0))
    n_faults = 2
    assert np.array_equal(in_order(loader), X)
    n_faults = 3
    faults_left.clear()
    with pytest.raises(InputError, match=f"Cannot reach {url}"):
        list(loader)


def test_direct_io_reads_into_memory_that_a_forked_child_lacks_and_does_without(path):
    storage = uncached.Disk(direct_io=True)
    memory = storage._read_all(str(path), np.array([[0, 4096, 0]]), 4096)
    maps = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    [flags] = [flags for start, stop, flags in maps if int(start, 16) <= memory.ctypes.data < int(stop, 16)]
    assert "dc" in flags.split()  # "Do not copy on fork".
    storage._give_back(memory)
    child = multiprocessing.get_context("fork").Process(target=storage.read, args=(str(path), [8192], 4096))
    child.start()
    child.join()
    assert (child.exitcode, memory[:4096].tobytes()) == (0, path.read_bytes()[:4096])


def test_a_file_system_that_may_ignore_advice_is_read_with_threads(path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=Path.cwd(), fstype="lustre")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    readers, real_read = set(), uncached._OpenFile.read_all
    loader = DirectLoader(path)

    def read_all(*arguments):
        readers.add(threading.current_thread().name)
        real_read(*arguments)

    monkeypatch.setattr(uncached._OpenFile, "read_all", read_all)
    assert np.array_equal(in_order(loader), X)
    assert (loader.direct_io, {name.rpartition("_")[0] for name in readers}) == (False, {"direct-read"})
    assert len(readers) > 1
