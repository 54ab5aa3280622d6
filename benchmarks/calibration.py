"""How close reported rates come to true ones, and what the loop and the monitor cost."""

import ctypes
import itertools
import multiprocessing
import os
import statistics
import time

import numpy as np
import torch
from harness import measure

from bench import Batch
from bench.delivery.choose import open_delivery
from bench.trial.loop import Loop
from bench.trial.monitor import Monitor
from bench.workloads.window import Hooks, Window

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
    batch = Batch(torch.zeros(1024, 8), np.arange(1024), np.arange(1024))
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


if __name__ == "__main__":
    known_rates()
    loop_cost()
    monitor_cost()
