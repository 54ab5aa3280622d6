"""The model's limit and the share of waiting, for steps and loaders whose costs are known."""

import gc
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from bench import Batch
from bench.delivery.choose import open_delivery
from bench.metrics.record import time_trial
from bench.trial.loop import Loop
from bench.trial.steps import measure_limit
from bench.workloads.window import Hooks, Window
from late_cuda import late_cuda
from support import counts

LAYOUTS = [torch.Tensor.clone, torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse]


@pytest.fixture(autouse=True)
def _unfreeze():
    yield
    gc.unfreeze()


def figures(delivery, step, load_seconds, sizes=(8,) * 500, layout=torch.Tensor.clone):
    def epochs(epoch):
        for size in sizes:
            time.sleep(load_seconds)
            yield Batch(layout(torch.from_numpy(counts(size, 3) + 1)), np.arange(size))

    loop = Loop(epochs, delivery, Hooks(), step, clock=time.perf_counter)
    record = loop.run(Window(seconds=400), warmup_seconds=10)
    limit = measure_limit(step, loop.resident, delivery.device, 20, lambda: None)
    return time_trial([replace(record, model_limit=limit)]).metrics


@pytest.mark.parametrize("step_seconds", [0.5, 4])
def test_on_the_cpu_the_step_waits_for_all_of_the_loaders_time(clock, step_seconds):
    found = figures(open_delivery("cpu", "dense"), lambda batch: time.sleep(step_seconds), load_seconds=2)
    assert found["model_limit_samples_per_sec"] == pytest.approx(8 / step_seconds)
    assert found["wait_share"] == pytest.approx(2 / (2 + step_seconds))


@pytest.mark.parametrize(
    ("host_seconds", "gpu_seconds", "alone", "period"),
    [(0, 0.5, 0.5, 2), (0, 4, 4, 4), (1, 0.5, 1, 3), (1, 4, 4, 4)],
)
def test_on_a_gpu_only_what_its_queue_does_not_hide_is_waiting(clock, host_seconds, gpu_seconds, alone, period):
    with late_cuda():
        delivery = open_delivery("cuda", "dense", pinned=False)
        idle = delivery.device.idle_step(gpu_seconds)

        def step(batch):
            idle()
            time.sleep(host_seconds)

        found = figures(delivery, step, load_seconds=2)
    assert found["model_limit_samples_per_sec"] == pytest.approx(8 / alone, rel=0.01)
    assert found["wait_share"] == pytest.approx(1 - alone / period, abs=0.01)


def test_a_loader_that_slows_the_step_itself_counts_as_waiting(clock):
    """As one does that holds the GIL. The time in the step would show no waiting at all."""
    seen = []

    def step(batch):
        time.sleep(1 if any(batch.x is x for x in seen) else 2)
        seen.append(batch.x)

    found = figures(open_delivery("cpu", "dense"), step, load_seconds=0)
    assert found["compute_ms"] == 2000
    assert 0.4 <= found["wait_share"] <= 0.5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_short_batches_are_not_taken_for_waiting(clock, layout):
    def step(batch):
        assert np.array_equal(batch.x.to_dense(), counts(len(batch.rows), 3) + 1)
        time.sleep(1 + batch.x.shape[0] / 100)

    found = figures(open_delivery("cpu", "native"), step, load_seconds=0, sizes=(100, 100, 10), layout=layout)
    assert found["wait_share"] < 0.01
    assert found["model_limit_samples_per_sec"] == pytest.approx(70 / 1.7, rel=0.01)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_step_that_writes_to_its_batch_always_gets_the_counts(clock, layout):
    def step(batch):
        values = batch.x if batch.x.layout == torch.strided else batch.x.values()
        assert (values == values.round()).all()
        values.log1p_()
        batch.x = None
        time.sleep(1)

    found = figures(open_delivery("cpu", "native"), step, load_seconds=1, layout=layout)
    assert found["wait_share"] == pytest.approx(0.5)
