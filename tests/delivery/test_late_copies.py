"""Delivery, the loop and the audit against streams whose work completes late."""

import functools
import gc
import re
import threading
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from bench import Batch, delivery
from bench.cells.job import TrainingJob
from bench.cells.selection import Selection
from bench.contracts import Invalid
from bench.datasets.files import Files
from bench.delivery import transfer
from bench.delivery.choose import open_delivery
from bench.delivery.device import time_copies
from bench.delivery.pool import BATCHES_HELD, BATCHES_IN_FLIGHT, Pool
from bench.direct import DirectLoader
from bench.metrics.audit import audit
from bench.trial.loop import Loop
from bench.workloads.window import Hooks, Window
from late_cuda import late_cuda
from support import counts, write

pytestmark = pytest.mark.slow

SIZE = 8
X = counts(30 * SIZE, 12) + 1  # No row is all zeros, as memory that was never filled is.
ROWS = np.split(np.arange(len(X)), 30)


@pytest.fixture
def cuda():
    with late_cuda() as double:
        yield double
    gc.unfreeze()


class LazyThread:
    """Stands in for delivery's thread. It does its work only once something waits for it, as a slow one would."""

    def __init__(self, **options):
        self.waiting = []

    def submit(self, work, *arguments):
        self.waiting.append(once := functools.cache(lambda: work(*arguments)))
        return SimpleNamespace(result=once)

    def shutdown(self):
        for work in self.waiting:
            work()


class EagerThread(LazyThread):
    """Does its work at once, as the quickest thread would."""

    def submit(self, work, *arguments):
        future = super().submit(work, *arguments)
        future.result()
        return future


@pytest.fixture
def lazy_thread(monkeypatch):
    monkeypatch.setattr(transfer, "ThreadPoolExecutor", LazyThread)


def pinned_copy(x):
    return torch.empty(x.shape, pin_memory=True).copy_(torch.from_numpy(x))


def fresh(epoch=0):
    return (Batch(X[rows], rows, rows % 3) for rows in ROWS)


def sparse(epoch=0):
    return (Batch(sp.csr_matrix(X[rows].astype(np.uint8)), rows, rows % 3) for rows in ROWS)


def fresh_pinned(epoch=0):
    return (Batch(pinned_copy(X[rows]), rows, rows % 3) for rows in ROWS)


def one_buffer(epoch=0, pinned=False):
    x, numbers, labels = torch.empty(SIZE, X.shape[1], pin_memory=pinned), np.empty(SIZE, int), np.empty(SIZE, int)
    for rows in ROWS:
        x.numpy()[:], numbers[:], labels[:] = X[rows], rows, rows % 3
        yield Batch(x, numbers, labels)


def one_pinned_buffer(epoch=0):
    return one_buffer(pinned=True)


def one_buffer_on_the_device(epoch=0):
    x = torch.zeros(SIZE, X.shape[1]).to("cuda")
    for rows in ROWS:
        yield Batch(x.copy_(pinned_copy(X[rows]), non_blocking=True), rows, rows % 3)


SOUND = [fresh, sparse, fresh_pinned, one_buffer, one_buffer_on_the_device]


def check_that_the_model_sees_its_rows(loader, pinned=True, output="dense"):
    """The model copies each batch on its stream, and nothing is read until the end."""
    batches = open_delivery("cuda", output, pinned=pinned, with_labels=True).deliver(loader())
    seen = [(b.x.to_dense().clone(), b.labels.clone(), b.rows.copy(), b.given_labels.copy()) for b in batches]
    for (x, labels, numbers, given_labels), rows in zip(seen, ROWS, strict=True):
        assert (x.device.type, x.dtype, labels.device.type) == ("cuda", torch.float32, "cuda")
        assert np.array_equal(x.numpy(force=True), X[rows])
        assert labels.numpy(force=True).tolist() == given_labels.tolist() == (rows % 3).tolist()
        assert numbers.tolist() == rows.tolist()


def check_that_a_batch_outlives_its_loader(cuda):
    [batch] = open_delivery("cuda", "dense").deliver(islice(fresh(), 1))
    for memory in cuda.pinned:  # torch gives it to whoever asks next.
        memory.zero_()
    assert np.array_equal(batch.x.numpy(force=True), X[ROWS[0]])


def run(loader, window=None, pinned=True, step_ms=0, warmup_seconds=0, output="dense", **hooks):
    chosen = open_delivery("cuda", output, pinned=pinned)
    idle = chosen.device.idle_step(step_ms / 1000) if step_ms else None
    loop = Loop(loader, chosen, Hooks(**hooks), idle and (lambda batch: idle()))
    return loop.run(window or Window(samples=20 * SIZE), warmup_seconds)


@pytest.mark.parametrize("output", ["dense", "native"])
@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("loader", SOUND)
def test_the_model_sees_its_rows(cuda, loader, pinned, output):
    check_that_the_model_sees_its_rows(loader, pinned, output)


def test_a_batch_outlives_its_loader(cuda):
    check_that_a_batch_outlives_its_loader(cuda)


WAITS = [
    (str(file), number)
    for file in sorted(Path(delivery.__file__).parent.glob("*.py"))
    for number, line in enumerate(file.read_text().splitlines(), 1)
    if re.search(r"\.(synchronize|wait_\w+|record_stream)\(", line)
]


def check_everything(cuda):
    check_that_the_model_sees_its_rows(fresh)
    check_that_a_batch_outlives_its_loader(cuda)
    run(fresh, step_ms=1)
    time_copies("cuda")


def test_the_checks_pass_with_every_wait_in_place(cuda):
    check_everything(cuda)
    assert len(WAITS) >= 8


@pytest.mark.parametrize("wait", WAITS, ids=lambda wait: f"{Path(wait[0]).name}:{wait[1]}")
def test_removing_any_wait_fails_a_check(wait):
    with late_cuda(ignored_wait=wait) as cuda, pytest.raises(AssertionError):
        check_everything(cuda)
    gc.unfreeze()


@pytest.mark.parametrize("loader", [fresh, one_buffer_on_the_device])
@pytest.mark.parametrize("pinned", [True, False])
def test_the_host_keeps_within_two_batches_of_the_device(cuda, loader, pinned):
    finished = []
    for batch in open_delivery("cuda", "dense", pinned=pinned).deliver(loader()):
        finished.append(batch.times[-1])
        assert 1 <= sum(event.seconds is None for event in finished) <= BATCHES_IN_FLIGHT


def test_one_stream_and_a_few_buffers_serve_all_epochs_from_another_thread(cuda):
    threads = []

    def watched():
        for batch in fresh():
            threads.append(threading.current_thread())
            yield batch

    chosen = open_delivery("cuda", "dense")
    for _ in range(3):
        assert sum(1 for _ in chosen.deliver(watched())) == len(ROWS)
    assert len(cuda.streams) == 2  # The consumer's, and the side stream.
    assert len(cuda.pinned) <= BATCHES_HELD + 1
    assert threads.count(threading.current_thread()) == 3  # The first batch of each epoch.
    assert chosen.copied_bytes == 3 * X.nbytes


def test_what_a_loader_has_pinned_is_not_copied_on_the_host_again(cuda):
    list(open_delivery("cuda", "dense").deliver(fresh_pinned()))
    assert len(cuda.pinned) == len(ROWS)


def fresh_on_the_device(epoch=0):
    return [Batch(torch.from_numpy(X[rows]).to("cuda"), rows, rows % 3) for rows in ROWS]


@pytest.mark.parametrize(
    ("loader", "fresh_batches", "ahead"),
    [(fresh, False, 1), (one_buffer_on_the_device, False, 0), (fresh_on_the_device, True, 1)],
)
def test_it_fetches_one_batch_ahead_and_closing_waits_for_that(cuda, lazy_thread, loader, fresh_batches, ahead):
    fetched = []

    def noted(batches):
        for batch in batches:
            fetched.append(batch)
            yield batch

    batches = open_delivery("cuda", "dense", fresh_batches=fresh_batches).deliver(noted(loader()))
    taken = [batch.x.clone() for batch in islice(batches, 3)]
    batches.close()
    assert len(fetched) == 3 + ahead
    assert np.array_equal(np.concatenate([x.numpy(force=True) for x in taken]), X[: 3 * SIZE])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.uint16])
def test_pinning_leaves_torchs_threads_alone_whatever_the_dtype_and_strides(cuda, monkeypatch, dtype):
    x, copy = torch.from_numpy(X).to(dtype).T, cuda.copy_

    def only_to_the_device(target, *arguments):
        assert cuda.holds(target), "torch copies on the host with all its threads"
        return copy(target, *arguments)

    monkeypatch.setattr(cuda, "copy_", only_to_the_device)
    [batch] = open_delivery("cuda", "dense").deliver([Batch(x, np.arange(len(x)))])
    assert np.array_equal(batch.x.numpy(force=True), x.float().numpy())


def test_an_error_in_the_thread_reaches_the_consumer_after_the_batches_before_it(cuda):
    def failing():
        yield from islice(fresh(), 2)
        raise RuntimeError("the library broke")

    batches = open_delivery("cuda", "dense").deliver(failing())
    assert len(list(islice(batches, 2))) == 2
    with pytest.raises(RuntimeError, match="library broke"):
        next(batches)


def audited(record, cache):
    return audit([record], Selection(Files(str(write("a.h5ad", X))).source(cache), TrainingJob()), may_drop=0)


@pytest.mark.parametrize("output", ["dense", "native"])
@pytest.mark.parametrize("loader", SOUND)
def test_a_sound_loader_passes_the_audit(cuda, cache, loader, output):
    assert audited(run(loader, output=output), cache)["rows_checked_for_values"] == 5 * SIZE


def test_a_loader_that_reuses_its_pinned_buffer_is_invalid(cuda, cache):
    with pytest.raises(Invalid, match="Wrong"):
        audited(run(one_pinned_buffer), cache)
    assert audited(run(one_pinned_buffer, pinned=False), cache)  # A blocking copy is done before the next batch.


def test_nothing_synchronises_the_device_inside_the_window(cuda):
    """Neither the step nor the audit's sample does. The two that are left start and stop the clock."""
    counted = []
    note = lambda: counted.append(cuda.stalls)  # noqa: E731
    record = run(sparse, step_ms=50, window_starts=note, window_ended=note)
    assert counted[1] - counted[0] == 2
    assert (record.step > 0.049).all()
    assert (np.diff(record.ends, prepend=0) > 0.049).all()  # Times are the device's, and not those of the host.


def test_a_step_waits_for_no_copy_on_another_stream(cuda):
    idle = open_delivery("cuda", "dense").device.idle_step(0.01)
    with torch.cuda.stream(prefetching := torch.cuda.Stream("cuda")):
        pinned_copy(X).to("cuda", non_blocking=True)
    before = cuda.spun_seconds
    idle()
    cuda.default.synchronize()
    assert cuda.spun_seconds - before == pytest.approx(0.01, rel=0.2)
    assert prefetching.done == 0


@pytest.mark.parametrize("warmup_seconds", [0, 1e-9, 0.02])
def test_no_batch_of_the_window_was_fetched_before_the_clock_started(cuda, monkeypatch, warmup_seconds):
    monkeypatch.setattr(transfer, "ThreadPoolExecutor", EagerThread)
    log = []

    def logged(epoch):
        for batch in fresh():
            log.append("fetch")
            yield batch

    record = run(
        logged, Window(samples=3 * SIZE), warmup_seconds=warmup_seconds, window_starts=lambda: log.append("start")
    )
    assert log.index("start") == record.window_start
    assert log.count("fetch") == len(record.sizes)


def test_events_do_not_pile_up(cuda):
    live = []
    run(fresh, Window(samples=200 * SIZE), progress=lambda kept: live.append(cuda.live_events))
    assert max(live) < 40


@pytest.mark.parametrize("buffer_size", [SIZE, 4 * SIZE])
@pytest.mark.parametrize("layout", [sp.csr_matrix, np.asarray])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float64", "bool"])
def test_direct_sends_narrow_values_from_buffers_that_it_reuses_only_after_their_copy(cuda, dtype, layout, buffer_size):
    stored = (X - 1).astype(dtype)
    path = write("a.h5ad", layout(stored), kind=np.arange(len(X)) % 2)
    loader = DirectLoader(path, SIZE, buffer_size=buffer_size, device="cuda", dense=True, label="kind")
    batches = [*loader, *loader]
    for batch in batches:
        assert (batch.x.device.type, batch.labels.device.type, batch.x.dtype) == ("cuda", "cuda", torch.float32)
        assert np.array_equal(batch.x.numpy(force=True), stored[batch.rows])
        assert np.array_equal(batch.labels.numpy(force=True), batch.rows % 2)
    assert len(cuda.streams) == 2
    assert len(cuda.pinned) < len(batches) / 4
    width = min(4, stored.itemsize)
    if layout is np.asarray:
        assert loader._delivery.copied_bytes == 2 * (stored.size * width + 8 * len(X))
    else:
        indptr = 4 * (len(X) + len(ROWS))
        assert loader._delivery.copied_bytes == 2 * (np.count_nonzero(stored) * (width + 2) + indptr + 8 * len(X))


def test_direct_leaves_the_gpu_alone_until_its_first_pass(cuda):
    loader = DirectLoader(write("a.h5ad", X), SIZE, device="cuda")
    assert (cuda.streams, cuda.pinned) == ([cuda.default], [])
    assert next(iter(loader)).x.device.type == "cuda"


def test_a_loader_for_another_gpu_opens_no_context_on_the_first():
    path = write("a.h5ad", sp.csr_matrix(X))
    with late_cuda(gpu=1) as cuda:
        batches = [*DirectLoader(path, SIZE, device="cuda:1"), *open_delivery("cuda:1", "dense").deliver(fresh())]
        assert {str(batch.x.device) for batch in batches} == {"cuda:1"}
        assert (cuda.contexts, cuda.current_device()) == ({1}, 0)


def test_pinned_buffers_stay_on_the_host_whatever_the_default_device(cuda):
    cuda.default_device = "meta"  # Any but the CPU, as after `torch.set_default_device("cuda")`.
    memory = Pool(pinned_for="cuda:0").take(64)
    assert torch.from_numpy(memory).is_pinned()


def test_direct_saves_its_place_by_what_it_has_delivered_and_not_by_what_it_has_fetched(cuda):
    loader = DirectLoader(write("a.h5ad", X), SIZE, device="cuda")
    before = set(threading.enumerate())
    taken = [batch.rows for batch in islice(loader, 3)]
    assert not any(thread.is_alive() for thread in set(threading.enumerate()) - before)
    resumed = DirectLoader("a.h5ad", SIZE, device="cuda")
    resumed.load_state_dict(loader.state_dict())
    assert sorted(np.concatenate([*taken, *(batch.rows for batch in resumed)])) == list(range(len(X)))
