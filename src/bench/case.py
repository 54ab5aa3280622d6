"""A case: one resolved config, as the objects that it names, and whether a machine can run it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bench.config import WHOLE_EPOCH, Hardware, Settings
from bench.contracts import Footprint, Request, Unsupported
from bench.delivery.buffers import BATCHES_HELD, pinned_size
from bench.host import Limits, version_of
from bench.io.disk import human_size
from bench.loaders.base import Loader
from bench.stores.prepare import Data
from bench.workloads import Workload
from bench.workloads.window import Window

_PROCESS_BYTES = 400 * 10**6  # Python with torch imported.


@dataclass(frozen=True)
class Fit:
    """A case on one machine: the loader with its automatic settings filled in, and what one node needs for it."""

    loader: Loader
    request: Request
    output: str
    workers: int
    memory_bytes: int


@dataclass(frozen=True)
class Case:
    data: Data
    loader: Loader
    workload: Workload
    hardware: Hardware
    settings: Settings

    @property
    def uses_loader(self) -> bool:
        """Otherwise the store itself is timed, on the CPU, and nothing is asked of its rows but that they are right."""
        return not hasattr(self.workload, "as_loader")

    @property
    def streams(self) -> bool:
        remote = self.settings.store_url is not None or (self.data.in_place and self.data.outline.remote)
        return remote and self.workload.reads_store and not self.hardware.stage_dir

    @property
    def window(self) -> Window:
        """For one rank."""
        n_samples, seconds = self.settings.n_samples, self.settings.max_seconds
        if not (n_samples or seconds or self.workload.reads_store):
            n_samples = WHOLE_EPOCH  # Writing store after store for a set time could fill the disk.
        window = Window(fresh_epoch=n_samples == WHOLE_EPOCH or self.settings.page_cache == "cold")
        if n_samples == WHOLE_EPOCH:
            window = replace(window, one_epoch=True)
        elif n_samples:
            window = replace(window, samples=n_samples / self.hardware.ranks)
        if seconds or not n_samples:
            window = replace(window, seconds=seconds or self.data.dataset.default_seconds)
        return window

    def trial_seed(self, trial: int) -> int:
        return int(np.random.SeedSequence([self.settings.seed, trial]).generate_state(1)[0]) // 2

    def fit(self, node: Limits, *, gpu: bool) -> Fit:
        """Raise `Unsupported` if the library is absent, refuses these settings, or would not fit."""
        settings, ranks = self.settings, self.hardware.ranks_per_node
        stored = replace(self.data.sketch(), remote=self.streams)
        if absent := absent_libraries(self.loader):
            raise Unsupported(absent)
        if stored.format not in self.loader.formats:
            raise Unsupported(f"This loader does not read {stored.format}. Use store={self.loader.formats[0]}.")
        if stored.remote and not getattr(self.loader, "streams", False):
            raise Unsupported("This loader reads only local files. Use dataset.stream=false, or hardware.stage_dir.")
        if settings.drop_last and stored.shape[0] // self.hardware.ranks < settings.batch_size:
            raise Unsupported(
                f"drop_last=true leaves no batch of {settings.batch_size} in {stored.shape[0]} rows. Lower batch_size."
            )
        request = Request(
            batch_size=settings.batch_size,
            shuffle=settings.shuffle,
            device="cuda:0" if gpu else "cpu",
            drop_last=settings.drop_last,
            pin_memory=gpu and self.hardware.transfer == "pinned",
            cpus=max(1, min(node.cpus // ranks, self.hardware.cpus or node.cpus)),
            memory_bytes=node.memory_bytes // ranks,
            world_size=self.hardware.ranks,
        )
        loader = self.loader.resolve(stored, request) if hasattr(self.loader, "resolve") else self.loader
        footprint = loader.footprint(stored, request) if hasattr(loader, "footprint") else Footprint()
        output = settings.output or ("dense" if gpu else "native" if self.uses_loader else "asis")
        dense_on_host = not gpu and (output == "dense" or self.workload.model is not None)
        rows = min(settings.batch_size, stored.shape[0])
        batch = rows * (4 * stored.shape[1] if dense_on_host else stored.row_bytes)
        to_pin = rows * (stored.row_bytes if footprint.row_bytes is None else footprint.row_bytes)
        pinned = BATCHES_HELD * pinned_size(to_pin) if request.pin_memory else 0
        memory = ranks * (_PROCESS_BYTES + 2 * batch + pinned + footprint.memory_bytes)
        needs = [("memory", memory, node.memory_bytes), ("/dev/shm", ranks * footprint.shared_bytes, node.shared_bytes)]
        for what, needed, there in needs:
            if there is not None and needed > there:
                raise Unsupported(
                    f"These settings need about {human_size(needed)} of {what}, and there is {human_size(there)}. "
                    "Lower batch_size, or the loader's workers or buffer."
                )
        return Fit(loader, request, output, footprint.workers or getattr(loader, "num_workers", 0) or 0, memory)


def absent_libraries(loader: Loader) -> str | None:
    """What a loader lacks, with the command that installs it."""
    absent = [name for name in loader.requires if not version_of(name)]
    if not absent:
        return None
    command, checkout = f"pip install {' '.join(absent)}", Path(__file__).parents[2]
    if extra := getattr(loader, "extra", None):
        in_checkout = (checkout / "Makefile").exists()
        command = f"make install EXTRAS={extra}" if in_checkout else f"{command} (the extra `{extra}`)"
    return f"Not installed: {', '.join(absent)}. Run: {command}"
