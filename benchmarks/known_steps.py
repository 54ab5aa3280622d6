"""The model's limit and the share of waiting against steps and loaders of known cost, and what `watch` costs."""

import contextlib
import gc
import io
import itertools
import statistics
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from calibration import BATCH, PACED
from conf.paced import wait_until
from harness import measure
from torch.utils.data import DataLoader

import bench
from bench.delivery.choose import open_delivery
from bench.delivery.device import device_named
from bench.metrics.record import time_trial
from bench.trial.loop import Loop
from bench.trial.steps import measure_limit
from bench.workloads.window import Hooks, Window

LOAD_SECONDS = 0.02
STEP_SECONDS = (0.008, 0.032)


def errors(limit, wait_share, step_seconds, period):
    """The error in the limit as a share, and that in the waiting in points. A batch comes once in each `period`."""
    return limit * step_seconds / BATCH - 1, 100 * (wait_share - (1 - step_seconds / period))


def in_trials(*options):
    """The loader makes a batch every 20 ms whatever the consumer does, so the slower of the two sets the rate."""
    for result in measure(*PACED, "dataset.n_obs=200000", f"loader.period={LOAD_SECONDS}", "repeats=1", *options):
        config, metrics = result["config"], result["metrics"]
        ms = config["step_ms"] or config["workload"]["model"]["ms"]
        found = metrics["model_limit_samples_per_sec"], metrics["wait_share"]
        name = f"a trial, {config['loader']['rhythm']} loader of 20 ms, step of {ms:g} ms"
        yield name, *errors(*found, ms / 1000, max(LOAD_SECONDS, ms / 1000))


class Slow:
    """A Dataset whose items are whole batches."""

    def __init__(self, n_batches):
        self.n_batches = n_batches

    def __len__(self):
        return self.n_batches

    def __getitem__(self, index):
        wait_until(time.perf_counter() + LOAD_SECONDS)
        return torch.ones(BATCH, 16)


def watched(device, n_batches=200):
    """A DataLoader has costs of its own, so the true period comes from a clock around the whole loop."""
    for workers, step_seconds in itertools.product((0, 1), STEP_SECONDS):
        if device.queues_work:
            step = device.idle_step(step_seconds)
        else:
            step = lambda seconds=step_seconds: wait_until(time.perf_counter() + seconds)  # noqa: E731
        loader = bench.watch(DataLoader(Slow(n_batches), batch_size=None, num_workers=workers))
        started = time.perf_counter()
        with contextlib.redirect_stderr(io.StringIO()):
            for _ in loader:
                step()
        device.synchronize()
        period = (time.perf_counter() - started) / n_batches
        found = loader.summary()
        limit = found["samples_per_sec"] * found["most_speedup"]
        name = f"`watch`, DataLoader of 20 ms with {workers} workers, step of {1000 * step_seconds:g} ms"
        yield name, *errors(limit, found["wait_share"], step_seconds, period)


def through_delivery():
    """The timed loop on "cuda", with each way to the device."""

    def epochs(epoch):
        due = time.perf_counter()
        for start in itertools.count(0, BATCH):
            due = max(due + LOAD_SECONDS, time.perf_counter())
            wait_until(due)
            yield bench.Batch(np.ones((BATCH, 16), np.float32), np.arange(start, start + BATCH))

    for transfer, step_seconds in itertools.product(("pinned", "sync"), STEP_SECONDS):
        delivery = open_delivery("cuda", "dense", pinned=transfer == "pinned")
        idle = delivery.device.idle_step(step_seconds)
        step = lambda batch, idle=idle: idle()  # noqa: E731
        loop = Loop(epochs, delivery, Hooks(), step)
        rate = time_trial([loop.run(Window(seconds=3), 0.5)]).metrics["samples_per_sec"]
        limit = measure_limit(step, loop.resident, delivery.device, 1, lambda: None)
        name = f"the loop, {transfer}, loader of 20 ms, step of {1000 * step_seconds:g} ms"
        yield name, *errors(limit, 1 - rate / limit, step_seconds, max(LOAD_SECONDS, step_seconds))


def watch_microseconds(batch, n_batches=50_000):
    def seconds(loader):
        started = time.perf_counter()
        for _ in loader:
            pass
        return time.perf_counter() - started

    with contextlib.redirect_stderr(io.StringIO()):
        costs = [seconds(bench.watch([batch] * n_batches)) - seconds([batch] * n_batches) for _ in range(5)]
    return 1e6 * statistics.median(costs) / n_batches


def watch_peak_bytes(n_batches):
    batch = torch.ones(4)
    tracemalloc.start()
    with contextlib.redirect_stderr(io.StringIO()):
        for _ in bench.watch(itertools.repeat(batch, n_batches)):
            pass
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def show(title, rows):
    print(f"\n{title:<72}{'limit':>8}{'waiting':>16}")
    for name, limit_error, points in rows:
        print(f"{name:<72}{limit_error:>+8.1%}{points:>+9.1f} points", flush=True)


if __name__ == "__main__":
    x = torch.ones(BATCH, 16)
    for name, batch in {"a tensor": x, "a list": [x, x], "a dict": {"x": x}, "a Batch": bench.Batch(x, None)}.items():
        print(f"`watch`, for {name}: {watch_microseconds(batch):.1f} microseconds a batch")
    for n_batches in (10**3, 10**6):
        print(f"Its peak memory in {n_batches:,} steps: {watch_peak_bytes(n_batches):,} bytes")
    steps = ["workload.model=paced.make_step", "workload.model.ms=8,16,32", "loader.rhythm=steady,bursty"]
    show("Errors on the CPU", [*in_trials("hardware=cpu", "max_seconds=8", *steps), *watched(device_named("cpu"))])

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from late_cuda import late_cuda

    with late_cuda():
        x.to("cuda")  # `watch` follows the GPU that holds memory.
        show("Errors on simulated streams, which are no GPU", [*through_delivery(), *watched(device_named("cuda"))])
    gc.unfreeze()  # The loop froze all objects, and Triton would list its own as leaks.
