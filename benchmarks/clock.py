"""Is the clock true? Rates and waiting for loaders and steps of known cost, and what measuring itself costs."""

import contextlib
import ctypes
import gc
import io
import itertools
import multiprocessing
import os
import statistics
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from conf.paced import wait_until
from harness import measure
from torch.utils.data import DataLoader

import bench
from bench.delivery.choose import open_delivery
from bench.delivery.device import device_named
from bench.metrics.record import time_trial
from bench.trial.loop import Loop
from bench.trial.monitor import Monitor
from bench.trial.steps import measure_limit
from bench.workloads.window import Hooks, Window

LOAD_SECONDS = 0.02
STEP_SECONDS = (0.008, 0.032)
PERIOD, BATCH = 0.005, 64
PACED = ["-m", "loader=paced", "dataset.n_vars=16", "dataset.label=null", f"batch_size={BATCH}"]


def known_rates():
    # Without a warm-up, the queue is still full when the clock starts.
    common = [*PACED, "max_seconds=4", "workload.warmup_seconds=0", "repeats=3"]
    results = measure(*common, "dataset.n_obs=200000", "loader.rhythm=steady,bursty,slow_start,full_queue")
    results += measure(*common, f"dataset.n_obs={3 * BATCH + 8}", "loader.rhythm=short_batches")
    print(f"{'rhythm':<16}{'true':>8}{'reported':>10}{'worst trial':>13}{'rows / seconds':>16}")
    for result in results:
        n_obs = result["dataset"]["n_obs"]
        true = n_obs / -(-n_obs // BATCH) / PERIOD
        worst = max((trial["metrics"]["samples_per_sec"] / true - 1 for trial in result["trials"]), key=abs)
        naive = statistics.median(trial["samples"] / trial["seconds"] for trial in result["trials"]) / true - 1
        rate, rhythm = result["metrics"]["samples_per_sec"], result["config"]["loader"]["rhythm"]
        print(f"{rhythm:<16}{true:>8.0f}{rate:>10.0f}{worst:>+13.2%}{naive:>+16.1%}")


def loop_cost():
    batch = bench.Batch(torch.zeros(1024, 8), np.arange(1024), np.arange(1024))
    progress, costs = ctypes.c_int64(), []
    for _ in range(7):
        hooks = Hooks(progress=lambda kept: setattr(progress, "value", kept))
        loop = Loop(lambda epoch: itertools.repeat(batch), open_delivery("cpu", "native"), hooks)
        record = loop.run(Window(samples=1024 * 20_000), warmup_seconds=0)
        costs.append(1e6 * record.ends[-1] / len(record.ends))
    print(f"\nThe loop, for a batch of 1,024 rows with labels: {statistics.median(costs):.1f} microseconds")


def _work(count):
    held = np.ones(500 * 10**6, np.uint8)
    while held[:100_000].sum():
        count.value += 1


def monitor_cost():
    """With every CPU busy, so that the monitor's time comes out of the workers'."""
    cpus = sorted(os.sched_getaffinity(0))
    counts = [multiprocessing.RawValue(ctypes.c_int64) for _ in cpus]
    workers = [multiprocessing.Process(target=_work, args=(count,), daemon=True) for count in counts]
    for worker in workers:
        worker.start()
    time.sleep(2)
    monitor = Monitor([worker.pid for worker in workers], os.getpid(), cpus, [], lambda: 0)

    def rate(monitored):
        started, before = time.perf_counter(), sum(count.value for count in counts)
        while (left := started + 0.2 - time.perf_counter()) > 0:
            if monitored and not monitor.seconds_until_due():
                monitor.sample()
            time.sleep(min(left, monitor.seconds_until_due()) if monitored else left)
        return (sum(count.value for count in counts) - before) / (time.perf_counter() - started)

    losses = [np.log(rate(False) / rate(True)) for _ in range(200)]
    margin = 2 * statistics.stdev(losses) / len(losses) ** 0.5
    print(
        f"The monitor, over {len(cpus)} busy workers of 500 MB: "
        f"{statistics.mean(losses):.1%} ± {margin:.1%} of the rate"
    )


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
    known_rates()
    loop_cost()
    monitor_cost()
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
