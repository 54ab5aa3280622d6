"""A case: one resolved config as the objects that it names, and whether a machine can run it."""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bench.allocation import Limits
from bench.cells.job import TOTAL, TrainingJob
from bench.config import WHOLE_EPOCH, Hardware, Settings
from bench.contracts import IN_THE_STORE, Epochs, Footprint, Request, Stored, Unsupported
from bench.datasets.cut import count_genes
from bench.delivery.pool import BATCHES_HELD, pinned_size
from bench.loaders.base import Loader
from bench.loaders.job import WithJob, harness_methods
from bench.stores.prepare import Data
from bench.system.disk import human_size
from bench.system.host import ALWAYS_RECORDED, version_of
from bench.system.user_code import UserCall
from bench.workloads.base import StoreWorkload, Workload, model_of
from bench.workloads.window import Window, seconds_for_limit

type OpenEpochs = Callable[[Stored, Request], AbstractContextManager[Epochs]]

_PROCESS_BYTES = 400 * 10**6  # Python with torch imported.
_WORKER_BYTES = 20 * 10**6  # What a forked process does not share with it.
_TRIAL_OVERHEAD_SECONDS = 1.5
_ATLAS_ROWS = 10**8
_MOST_GROWN_SECONDS = 120


@dataclass(frozen=True)
class Case:
    """`loader` is None if the workload times the store itself. `on` fits `request` and `loader` to a machine.

    `job` is all that was asked for. `request.job` is what is left for a trial to do, which is less for a cut store.
    """

    data: Data
    loader: Loader | None
    workload: Workload
    hardware: Hardware
    settings: Settings
    request: Request
    job: TrainingJob = field(default_factory=TrainingJob)

    def on(self, node: Limits, *, gpu: bool) -> "Case":
        """This case with its share of a node, and with the loader's automatic settings filled in.

        Raises `Unsupported` if a library is absent, refuses these settings, or would not fit.
        """
        ranks = self.hardware.ranks_per_node
        request = replace(
            self.request,
            device="cuda:0" if gpu else "cpu",
            pin_memory=gpu and self.hardware.transfer == "pinned",
            cpus=max(1, min(node.cpus // ranks, self.hardware.cpus or node.cpus)),
            memory_bytes=node.memory_bytes // ranks,
            out_of_core=self._is_out_of_core(node),
            from_disk=self.settings.page_cache in ("cold", "out_of_core") or self.streams,
        )
        stored = self._sketch()
        self._check_supported(stored)
        if request.out_of_core and self.loader is not None and self.loader.holds_dataset():
            raise Unsupported(
                "This loader holds the dataset in memory, so it has no rate for one that is larger than memory. "
                "To measure it on these rows alone, use page_cache=warm."
            )
        self.workload.check(stored, request)
        case = replace(self, request=request)
        if self.loader is not None:
            case = replace(case, loader=self.loader.resolve(stored, request))
        _ = case.job_methods
        _check_room("memory", case.memory_bytes, node.memory_bytes)
        _check_room("/dev/shm", ranks * case.footprint.shared_bytes, node.shared_bytes)
        return case

    @property
    def on_gpu(self) -> bool:
        return self.request.device != "cpu"

    @property
    def has_step(self) -> bool:
        return self.workload.model is not None or self.settings.step_ms > 0

    @property
    def streams(self) -> bool:
        """Whether the trial reads its rows over the network."""
        remote = self.settings.store_url is not None or (self.data.in_place and self.data.outline.remote)
        return remote and self.workload.reads_store and not self.hardware.stage_dir

    @property
    def requires(self) -> tuple[str, ...]:
        """The distributions whose work is timed."""
        return self.data.store.requires if self.loader is None else self.loader.requires

    @property
    def code(self) -> tuple[str, ...]:
        """The distributions and modules whose versions a trial records, wherever it finds them."""
        timed = self.data.store if self.loader is None else self.loader
        called = [model_of(self.workload)]
        called += [UserCall.of(key, getattr(timed, key)) for key in getattr(timed, "called_in_trial", ())]
        named = [type(timed).__module__, *(call.name for call in called if call)]
        return *ALWAYS_RECORDED, *self.requires, *(name.partition(".")[0] for name in named)

    @property
    def preload(self) -> tuple[str, ...]:
        return () if self.loader is None else self.loader.preload

    @property
    def open_epochs(self) -> OpenEpochs:
        """The function that a trial calls for its batches."""
        if isinstance(self.workload, StoreWorkload):
            return functools.partial(self.workload.open, self.data)
        assert self.loader is not None
        left = self.parts_for_harness
        return WithJob(self.loader.open, left) if left else self.loader.open

    @property
    def parts_for_harness(self) -> tuple[str, ...]:
        """The parts of the job that the loader leaves undone."""
        own = self._own_methods()
        return tuple(part for part in self.request.job.parts if part not in own)

    @property
    def job_methods(self) -> dict[str, str]:
        """How each part of the job is done. Raises `Unsupported` if one cannot be."""
        in_trial = self.request.job
        if in_trial.parts and self.loader is None:
            raise Unsupported(f"This workload times the store alone. Leave out {in_trial.parts[0]}.")
        if self.data.outline.cut and not self.workload.reads_store:
            raise Unsupported("This workload writes the whole dataset. Leave out cut_store.")
        own = self._own_methods()
        methods = own | harness_methods(own, self.request)
        if not self.data.in_place:
            _check_kept(in_trial.matrices, self.data.store.matrices())
            if TOTAL in in_trial.extras and (self.data.outline.cut or self.data.outline.drops_genes):
                raise Unsupported("total counts genes that a cut or joined store leaves out. Read the files in place.")
        return {part: methods[part] if part in in_trial.parts else IN_THE_STORE for part in self.job.parts}

    def _own_methods(self) -> dict[str, str]:
        if self.loader is None or not self.request.job.parts:
            return {}
        return dict(self.loader.job_methods(self._sketch(), self.request))

    @property
    def footprint(self) -> Footprint:
        return self._footprint_on(self._sketch())

    @property
    def rows_held(self) -> int:
        """About how many rows the ranks would hold at once, if the dataset were too large to limit their buffers."""
        stored = self._sketch()
        footprint = self._footprint_on(replace(stored, shape=(_ATLAS_ROWS, stored.shape[1])))
        return self.hardware.ranks * footprint.memory_bytes // stored.row_bytes

    def _footprint_on(self, stored: Stored) -> Footprint:
        if isinstance(self.workload, StoreWorkload):
            return self.workload.footprint(stored, self.request)
        assert self.loader is not None
        return self.loader.footprint(stored, self.request)

    @property
    def workers(self) -> int:
        """The worker processes of one rank. A loader with no footprint may still have a setting `num_workers`."""
        return self.footprint.workers or getattr(self.loader, "num_workers", None) or 0

    @property
    def output(self) -> str:
        """The layout in which a batch counts as delivered."""
        if self.settings.output:
            return self.settings.output
        if self.on_gpu or self.workload.model is not None:  # A model must get the same from every loader.
            return "dense"
        return "asis" if self.loader is None else "native"

    @property
    def memory_bytes(self) -> int:
        """An estimate of the memory that the ranks on one node need together."""
        stored, footprint = self._sketch(), self.footprint
        rows = min(self.settings.batch_size, stored.shape[0])
        dense_on_host = not self.on_gpu and (self.output == "dense" or self.workload.model is not None)
        batch_bytes = rows * (4 * count_genes(self.request.job, stored.shape[1]) if dense_on_host else stored.row_bytes)
        rank_bytes = _PROCESS_BYTES + 2 * batch_bytes + footprint.memory_bytes + self.workers * _WORKER_BYTES
        if self.request.pin_memory:
            pinned_row_bytes = stored.row_bytes if footprint.row_bytes is None else footprint.row_bytes
            rank_bytes += BATCHES_HELD * pinned_size(rows * pinned_row_bytes)
        return self.hardware.ranks_per_node * rank_bytes

    @property
    def window(self) -> Window:
        """When one rank's clock stops. Ranks share the machine, so none may run on after the others."""
        n_samples, seconds = self.settings.n_samples, self.settings.max_seconds
        may_grow = False
        if n_samples is None and seconds is None:
            if self.workload.reads_store:
                seconds, may_grow = self.data.dataset.default_seconds, self.hardware.ranks == 1
            else:
                n_samples = WHOLE_EPOCH  # Writing store after store for a set time could fill the disk.
        one_epoch = n_samples == WHOLE_EPOCH
        return Window(
            seconds=seconds or math.inf,
            samples=n_samples / self.hardware.ranks if n_samples and not one_epoch else math.inf,
            one_epoch=one_epoch,
            fresh_epoch=one_epoch or self.settings.page_cache == "cold",
            grows_to_seconds=_MOST_GROWN_SECONDS if may_grow else 0,
        )

    @property
    def warmup_seconds(self) -> float:
        """The workload's, or more if the loader needs it. A warm-up that is turned off stays so."""
        asked = self.workload.warmup_seconds
        return max(asked, self.loader.settling_seconds) if asked and self.loader is not None else asked

    def trial_seconds(self, samples_per_sec: float) -> float:
        """About how long a trial takes. A window that is set in samples needs this guess at the rate."""
        window = self.window
        samples = self.data.outline.shape[0] / self.hardware.ranks if window.one_epoch else window.samples
        timed = min(window.seconds, samples / samples_per_sec)
        if self.has_step:
            timed += seconds_for_limit(timed)
        return timed + self.warmup_seconds + _TRIAL_OVERHEAD_SECONDS

    def trial_seed(self, trial: int) -> int:
        """Halved to fit a signed 32-bit integer."""
        return int(np.random.SeedSequence([self.settings.seed, trial]).generate_state(1)[0]) // 2

    def whole_fits(self, node: Limits) -> bool:
        """Whether the dataset would fit in the node's memory. For a sample, that is the whole that it is taken from."""
        outline = self.data.outline
        n_obs = outline.whole.n_obs if outline.whole else outline.shape[0]
        return n_obs * outline.row_bytes <= node.memory_bytes

    def _is_out_of_core(self, node: Limits) -> bool:
        if self.streams or not self.workload.reads_store:
            return False
        if self.settings.page_cache == "auto":
            return self.data.outline.whole is not None and not self.whole_fits(node)
        return self.settings.page_cache == "out_of_core"

    def _sketch(self) -> Stored:
        return replace(self.data.sketch(), remote=self.streams)

    def _check_supported(self, stored: Stored) -> None:
        loader, store, settings = self.loader, self.data.store, self.settings
        if loader is not None:
            if absent := absent_libraries(loader.requires, loader.extra):
                raise Unsupported(absent)
            if stored.format not in loader.formats:
                raise Unsupported(f"This loader does not read {stored.format}. Use store={loader.formats[0]}.")
            if stored.remote and not loader.streams:
                raise Unsupported(
                    "This loader reads only local files. Use dataset.stream=false, or hardware.stage_dir."
                )
        if (loader is None or not self.data.in_place) and (absent := absent_libraries(store.requires, store.extra)):
            raise Unsupported(absent)
        if loader is None and settings.epochs:
            raise Unsupported("This workload times the store alone. Leave out epochs.")
        if settings.drop_last and stored.shape[0] // self.hardware.ranks < settings.batch_size:
            raise Unsupported(
                f"drop_last=true leaves no batch of {settings.batch_size} in {stored.shape[0]} rows. Lower batch_size."
            )


def absent_libraries(requires: Iterable[str], extra: str | None) -> str | None:
    """A message that names the distributions that are not installed and the command to install them, or None."""
    absent = [name for name in requires if not version_of(name)]
    if not absent:
        return None
    command = f"pip install {' '.join(absent)}"
    if extra and (Path(__file__).parents[3] / "Makefile").exists():
        command = f"make install EXTRAS={extra}"
    elif extra:
        command += f" (the extra `{extra}`)"
    return f"Not installed: {', '.join(absent)}. Run: {command}"


def _check_kept(wanted: Iterable[str], kept: tuple[str, ...]) -> None:
    for path in wanted:
        if path not in kept:
            group, _, name = path.partition("/")
            raise Unsupported(f"This store does not keep {path}. Use store=zarr_compact store.{group}=[{name}].")


def _check_room(what: str, needed: int, available: int | None) -> None:
    if available is not None and needed > available:
        raise Unsupported(
            f"These settings need about {human_size(needed)} of {what}, and there is {human_size(available)}. "
            "Lower batch_size, or the loader's workers or buffer."
        )
