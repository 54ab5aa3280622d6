"""The order of copy, synchronise and clock, on a device whose work finishes only when it is waited for."""

import gc
import hashlib
import itertools
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from bench import Batch, Request, Unsupported
from bench.cells.batch import checked_epoch
from bench.cells.errors import InputError
from bench.delivery.device import Device
from bench.delivery.finish import Finish
from bench.delivery.tensors import parts_of
from bench.delivery.transfer import Delivery
from bench.loaders.job import WithJob
from bench.metrics.record import time_trial
from bench.trial.loop import Loop
from bench.trial.monitor import wait_until_idle
from bench.trial.notes import Sample
from bench.workloads.window import Hooks, Window
from support import counts


class Lagging(Device):
    """Finishing an array queues a second of work. It is also the clock."""

    def __init__(self, queued=0.0):
        super().__init__(torch.device("cpu"))
        self.mark, self.densifier = self.clock, ""
        self.now, self.queued, self.events = 0.0, queued, []

    def apply(self, x):
        self.events.append("copy")
        self.queued += 1
        return Finish(self.torch_device, "native").apply(x)

    def apply_to_extra(self, _, x):
        return self.apply(x)

    def synchronize(self):
        self.events.append("synchronise")
        self.now, self.queued = self.now + self.queued, 0.0

    def clock(self):
        return self.now


@pytest.fixture(autouse=True)
def _unfreeze():
    yield
    gc.unfreeze()


def epochs_of(sizes, **fields):
    return lambda epoch: (Batch(torch.ones(size, 3), np.arange(size), **fields) for size in sizes)


def run(epochs, device, window, **hooks):
    delivery = Delivery(device, finish=device, with_labels=False)
    return Loop(epochs, delivery, Hooks(**hooks), clock=device.clock).run(window, warmup_seconds=0)


def test_the_window_holds_its_own_device_work_and_no_other():
    device = Lagging(queued=100)
    marks = {name: lambda name=name: device.events.append(name) for name in ("window_starts", "window_ended")}
    record = run(epochs_of([4] * 99), device, Window(samples=12), **marks)
    assert record.ends[-1] == 3
    inside = device.events[device.events.index("window_starts") + 1 : device.events.index("window_ended")]
    assert inside == ["synchronise", "copy", "copy", "copy", "synchronise"]


def test_extras_are_delivered_too():
    record = run(epochs_of([4] * 99, extras={"depth": np.ones(4)}), Lagging(), Window(samples=12))
    assert record.ends[-1] == 6


def test_rows_are_counted_as_delivered_across_epochs():
    record = run(epochs_of([4, 4, 1]), Lagging(), Window(samples=15))
    assert record.sizes[record.window].tolist() == [4, 1, 4, 4, 1, 4]


def test_work_between_epochs_is_off_the_clock():
    device = Lagging()

    def evict():
        device.now += 1000

    assert run(epochs_of([4, 4]), device, Window(samples=20), before_epoch=evict).ends[-1] == 5


@pytest.mark.parametrize(("keeps_rows", "step_seconds"), [(False, 0), (False, 2), (True, 0), (True, 2), (True, 90)])
def test_the_first_epoch_is_timed_under_the_model_even_if_that_takes_only_part_in_it(keeps_rows, step_seconds):
    device, steps = Lagging(), []

    def epochs(epoch):
        for rows in np.split(np.arange(40), 10):
            device.now += 1 if epoch else 5
            yield Batch(torch.ones(4, 3), rows)

    def step(batch):
        device.now += step_seconds if steps else 1000  # The first step compiles the model.
        steps.append(batch)

    device.apply = lambda x: x
    loop = Loop(epochs, Delivery(device, device, with_labels=False), Hooks(), step_seconds and step, device.clock)
    record = loop.run(Window(seconds=100), warmup_seconds=0, keeps_rows=keeps_rows)
    assert (record.first_epoch_seconds, record.keeps_rows) == (10 * 5 + 9 * step_seconds, keeps_rows)


def test_a_whole_epoch_starts_only_once_the_work_of_the_abandoned_one_is_done():
    def work():
        hashlib.pbkdf2_hmac("sha256", b"", b"", 1_000_000)

    def epochs(epoch):
        assert not worker.is_alive()
        if epoch == 0:
            worker.start()
        return epochs_of([4, 4])(epoch)

    worker = threading.Thread(target=work)
    record = run(
        epochs, Lagging(), Window(one_epoch=True, fresh_epoch=True), epoch_abandoned=lambda: wait_until_idle(60)
    )
    assert record.epochs[record.window].tolist() == [1, 1]


def test_a_slow_start_is_reported_apart():
    device = Lagging()

    def epochs(epoch):
        device.now += 50
        return itertools.repeat(Batch(torch.ones(4, 3), np.arange(4)))

    record = run(epochs, device, Window(samples=8))
    assert (record.first_batch_seconds, record.ends[-1]) == (51, 2)


def test_row_numbers_survive_a_loader_that_reuses_its_buffer():
    def epochs(epoch):
        rows = np.zeros(2, np.int64)
        for start in itertools.count(0, 2):
            rows[:] = start, start + 1
            yield Batch(torch.ones(2, 3), rows)

    assert run(epochs, Lagging(), Window(samples=4)).rows[:6].tolist() == list(range(6))


def test_an_empty_epoch_does_not_spin():
    with pytest.raises(Unsupported, match="no batch"):
        run(epochs_of([]), Lagging(), Window(samples=1))


@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse])
@pytest.mark.parametrize("shape", [(1, 5), (64, 5), (700, 5), (700, 400)])
def test_a_sample_holds_rows_from_all_over_a_batch_as_they_were_when_it_was_taken(layout, shape):
    truth, sample = counts(*shape), Sample()
    x = layout(torch.from_numpy(truth))
    sample.add(x, 1000 + np.arange(len(truth)))
    parts_of(x)[-1].zero_()
    rows, where, values, widths = sample.read()
    assert (rows[0], rows[-1], widths.tolist()) == (1000, 999 + len(truth), [shape[1]])
    assert min(len(truth), 48) <= len(set(rows)) == len(rows) <= 64
    assert np.diff(rows).max(initial=0) <= max(1, len(truth) / 7)
    assert np.array_equal(sp.coo_matrix((values, where), (len(rows), shape[1])).toarray(), truth[rows - 1000])


def refilling(device, every, seconds):
    """An endless epoch in which one batch of so many takes `seconds` more."""

    def batches(epoch):
        for number in itertools.count():
            device.synchronize()
            device.now += seconds * (number % every == 0) + 1
            yield Batch(torch.ones(1, 3), np.array([number]))

    return batches


@pytest.mark.parametrize(
    ("refill_seconds", "grows_to", "least", "most", "too_short"),
    [(0, 9000, 20, 45, False), (200, 9000, 700, 1500, False), (200, 500, 500, 800, True), (200, 0, 20, 45, True)],
)
def test_a_window_grows_until_it_holds_enough_refills_or_reaches_its_bound(
    refill_seconds, grows_to, least, most, too_short
):
    device = Lagging()
    record = run(refilling(device, 30, refill_seconds), device, Window(seconds=20, grows_to_seconds=grows_to))
    assert least <= record.ends[-1] <= most
    assert time_trial([record]).too_short == too_short
    assert len(record.samples["x"].rows) == len(set(record.samples["x"].rows))


@pytest.mark.parametrize("with_job", [False, True])
@pytest.mark.parametrize(
    ("batch_of", "fault"),
    [
        (Batch, "Batch has no rows"),
        (lambda x: Batch(x, None), "Batch has no rows"),
        (lambda x: Batch(x, labels=np.arange(4)), "Batch has no rows"),
        (lambda x: x, "batch is of type Tensor"),
        (lambda x: x.numpy(), "batch is of type ndarray"),
        (lambda x: (x, np.arange(4)), "batch is of type tuple"),
        (lambda x: {"x": x, "rows": np.arange(4)}, "batch is of type dict"),
    ],
)
def test_a_batch_without_row_numbers_is_refused_with_what_to_add_and_why(batch_of, fault, with_job):
    def open_loader(stored, request):
        return nullcontext(lambda epoch: [batch_of(torch.ones(4, 3))])

    request = Request(batch_size=4, selection=SimpleNamespace(mask=np.ones(4, bool)))
    opened = (WithJob(open_loader, ("where",)) if with_job else open_loader)(None, request)
    with opened as epochs, pytest.raises(InputError, match=rf"{fault}\. Yield bench.Batch\(x, rows\).*audit needs"):
        run(epochs, Lagging(), Window(samples=4))


def test_checking_the_first_batch_does_not_restart_a_loader_that_is_its_own_iterator():
    class Restarting:
        def __iter__(self):
            self.batches = epochs_of([1, 2, 3])(0)
            return self

        def __next__(self):
            return next(self.batches)

    assert [len(batch.rows) for batch in checked_epoch(lambda epoch: Restarting(), 0)] == [1, 2, 3]
