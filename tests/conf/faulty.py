"""A loader that can go wrong in every way that the harness must notice."""

import ctypes
import multiprocessing
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import h5py
import numpy as np
import scipy.sparse as sp
from anndata.io import read_elem

from bench import Batch, Loader, Unsupported


def hold(megabytes):
    held = np.ones(megabytes * 10**6, np.uint8)
    time.sleep(600 * held[0].item())


@dataclass(frozen=True)
class Faulty(Loader):
    fault: str | None = None
    on_rank: int = 0
    delay_ms: float = 0.0
    worker_mb: int = 0
    api_token: str | None = None

    formats: ClassVar[tuple[str, ...]] = ("h5ad",)
    requires: ClassVar[tuple[str, ...]] = ("h5py",)

    @contextmanager
    def open(self, stored, request):
        files = [h5py.File(path) for path in stored.paths]
        x = sp.vstack([read_elem(file["X"]) for file in files]).toarray()
        codes = np.concatenate([file["obs/cell_line/codes"][...] for file in files])
        fault = self.fault if request.rank == self.on_rank else None
        print("noise from a library")
        workers = [
            multiprocessing.Process(target=hold, args=(self.worker_mb,)) for _ in range(2 * bool(self.worker_mb))
        ]
        for worker in workers:
            worker.start()
        with Path("opened").open("a") as log:
            print(self.fault, os.getpid(), *(worker.pid for worker in workers), file=log)
        if fault == "wait_in_the_second_trial" and request.artifacts.name.startswith("trial-1"):
            waited = request.artifacts / "waited"
            if not waited.exists():  # Only the first attempt does.
                waited.touch()
                time.sleep(600)
        if fault == "fill_the_disk":
            with Path(request.artifacts, "filler").open("wb") as filler:
                while True:
                    filler.write(bytes(2**16))
        if fault == "refuse":
            raise Unsupported("It cannot do that.")

        def batches(epoch):
            order = np.random.default_rng([request.seed, epoch]).permutation(len(x))
            order = order[0 if fault == "same_shard" else request.rank :: request.world_size]
            order = {"repeat": np.r_[order[:-1], order[0]], "drop": order[:-1]}.get(fault, order)
            for start in range(0, len(order), request.batch_size):
                time.sleep(self.delay_ms / 1000)
                rows = order[start : start + request.batch_size]
                midway = len(order) // 5 < start < len(order) * 4 // 5
                yield spoil(
                    "value" if fault == "value_midway" and midway else fault, x[rows], rows, codes[rows], len(x)
                )

        yield batches


def spoil(fault, x, rows, labels, n_obs):
    match fault:
        case "raise":
            raise RuntimeError("the library broke")
        case "segfault":
            ctypes.string_at(0)
        case "exit":
            os._exit(3)
        case "hang":
            ctypes.PyDLL(None).sleep(3600)  # With the GIL held, as in a library's C code.
        case "wait":
            while not Path("go").exists():
                time.sleep(0.05)
        case "value":
            x[np.arange(len(x)), x.argmax(axis=1)] += 1
        case "labels":
            labels = np.roll(labels, 1)
        case "genes":
            busiest, quietest = x.sum(axis=0).argmax(), x.sum(axis=0).argmin()
            x[:, [busiest, quietest]] = x[:, [quietest, busiest]]
        case "numbers":
            rows = (rows + 1) % n_obs
        case "width":
            x = x[:, 1:]
        case "unlabelled":
            labels = None
    return Batch(x, rows, labels)


@dataclass(frozen=True)
class FaultyJob(Loader):
    """Claims every part of a training job, and does one of them wrongly."""

    fault: str | None = None

    formats: ClassVar[tuple[str, ...]] = ("h5ad",)

    def job_methods(self, stored, request):
        return dict.fromkeys(request.job.parts, "its own")

    @contextmanager
    def open(self, stored, request):
        selection, fault = request.selection, self.fault
        x = sp.vstack([read_elem(h5py.File(path)["X"]) for path in stored.paths]).toarray()
        genes = selection.columns.copy()
        if fault == "wrong_genes":
            genes[0] += 1
        x = x[:, genes]
        rng = np.random.default_rng(request.seed)
        rows = np.flatnonzero(selection.mask)
        if request.job.balance:
            classes = selection.classes[rows]
            weights = np.ones(len(rows)) if fault == "unbalanced" else 1 / np.bincount(classes)[classes]
            rows = rng.choice(rows, len(rows), p=weights / weights.sum())
        if fault == "leak":
            rows[0] = selection.mask.argmin()
        groups = selection.groups[rows] if request.job.group_by else 0 * rows
        batches = []
        for group in np.unique(groups):
            own = rng.permutation(rows[groups == group])
            batches += np.split(own, range(request.batch_size, len(own), request.batch_size))
        if fault == "mixed":
            batches[0][-1], batches[-1][-1] = batches[-1][-1], batches[0][-1]
        if fault == "short":
            batches.pop()

        def batch_of(rows):
            extras = selection.obs_at(np.roll(rows, 1) if fault == "shifted" else rows)
            return Batch(x[rows], rows, selection.source.labels.codes[rows], None if fault == "no_extras" else extras)

        yield lambda epoch: map(batch_of, batches)


@dataclass(frozen=True)
class Absent(Faulty):
    requires: ClassVar[tuple[str, ...]] = ("loaderbench-absent-library",)
