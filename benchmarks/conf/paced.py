"""Loaders whose true rate is known: one batch for each `period`, delivered in different rhythms."""

import queue
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal

import anndata
import numpy as np

from bench import Batch, Loader

PERIOD = 0.005


def wait_until(moment):
    time.sleep(max(0, moment - time.perf_counter() - 0.001))
    while time.perf_counter() < moment:
        pass


@dataclass(frozen=True)
class Paced(Loader):
    rhythm: Literal["steady", "bursty", "slow_start", "full_queue", "short_batches"] = "steady"
    period: float = PERIOD

    formats: ClassVar[tuple[str, ...]] = ("h5ad",)

    @contextmanager
    def open(self, stored, request):
        x = np.concatenate([anndata.read_h5ad(path).X.toarray() for path in stored.paths])

        def ready():
            for start in range(0, len(x), request.batch_size):
                stop = min(start + request.batch_size, len(x))
                yield Batch(x[start:stop], np.arange(start, stop))

        def bursts(size, delay=0.0):
            """Each burst is ready a fixed time after the one before, unless the consumer is later still."""
            time.sleep(delay)
            due = time.perf_counter()
            for index, batch in enumerate(ready()):
                if index % size == 0:
                    due = max(due + size * self.period, time.perf_counter())
                    wait_until(due)
                yield batch

        if self.rhythm != "full_queue":
            size, delay = 64 if self.rhythm == "bursty" else 1, 2.0 * (self.rhythm == "slow_start")
            yield lambda epoch: bursts(size, delay if epoch == 0 else 0)
            return
        waiting = queue.Queue(200)
        threading.Thread(target=lambda: [waiting.put(batch) for batch in bursts(1)], daemon=True).start()
        while not waiting.full():
            time.sleep(0.01)
        yield lambda epoch: iter(waiting.get, None)


def make_step(n_genes, n_classes, device, ms):
    """A step of known cost. On a GPU, `step_ms` is one."""
    return lambda batch: wait_until(time.perf_counter() + ms / 1000)
