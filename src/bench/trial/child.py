"""The timed process."""

import ctypes
import faulthandler
import fcntl
import functools
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from bench.contracts import Invalid, Unsupported, chosen_by
from bench.datasets.cut import count_genes
from bench.delivery.choose import open_delivery
from bench.loaders.bucket import allow_requests, default_concurrency
from bench.system.console import explained
from bench.system.host import IMPORTED, users_modules
from bench.trial import page_cache
from bench.trial.loop import Loop
from bench.trial.monitor import wait_until_idle
from bench.trial.protocol import Event, TrialSpec, record_path
from bench.trial.steps import make_step, measure_limit
from bench.trial.unmapping import serve_evictor
from bench.workloads.window import Hooks, seconds_for_limit
from bench.writers import zarr_pipeline  # noqa: F401 (importing it is what counts)

_MOST_IDLE_WAIT_SECONDS = 15


def main(spec: TrialSpec, environment: dict[str, str], parent: Connection, progress: ctypes.c_int64) -> None:
    try:
        _detach(spec, environment)
        serve_evictor()
        _import(spec.preload)
        sys.path.insert(len(spec.build_folders), str(spec.command_dir))  # As Python does for a script.
        search_path = list(sys.path)  # Libraries add folders for the code that they generate.
        _measure(spec, parent, progress, functools.partial(_send_versions, spec, search_path, parent))
    except Unsupported as error:
        parent.send((Event.FAILED, ("skipped", str(error))))
    except Invalid as error:
        parent.send((Event.FAILED, ("invalid", str(error))))
    except BaseException as error:
        with suppress(OSError):  # The log's disk may be full.
            traceback.print_exc()
        parent.send((Event.FAILED, ("failed", explained(error))))
    parent.recv()  # Until the parent ends this process group. Exiting would wait for the library's threads.


def _detach(spec: TrialSpec, environment: dict[str, str]) -> None:
    """Leave the fork server behind: take a new process group, the case's log, and the job's environment and CPUs."""
    os.setsid()
    if hasattr(fcntl, "F_SETSIG") and (parent := multiprocessing.parent_process()):
        # When the parent dies this pipe closes, and the kernel kills the whole group, even one stuck in C code.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    with spec.log.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # The parent asks where a trial hangs before it ends it.
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(spec.working_dir)
    multiprocessing.set_start_method(None, force=True)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, spec.cpus)
    torch.set_num_threads(min(torch.get_num_threads(), spec.request.cpus))
    torch.manual_seed(spec.request.seed)


def _import(modules: Iterable[str]) -> None:
    """This costs nothing if the fork server has them. If one fails, the loader will raise when it needs that one."""
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception:
            traceback.print_exc()


def _send_versions(spec: TrialSpec, search_path: list[str], parent: Connection) -> None:
    parent.send((Event.VERSIONS, IMPORTED.of([*spec.code, *users_modules(search_path)])))


def _measure(spec: TrialSpec, parent: Connection, progress: ctypes.c_int64, send_versions: Callable[[], None]) -> None:
    send_versions()  # Already now, in case a file is edited during the trial.
    request = spec.request
    allow_requests(spec.stored, default_concurrency(spec.stored))
    gpu = _start_cuda(request.device) if request.device != "cpu" else None
    delivery = open_delivery(
        request.device,
        spec.output,
        pinned=request.pin_memory,
        with_labels=bool(spec.model),
        fresh_batches=spec.fresh_batches,
    )
    delivery.finish.compile_all()
    n_vars = count_genes(request.job, spec.stored.shape[1])
    step = make_step(spec.model, spec.step_ms, n_vars, len(spec.stored.categories), delivery.device)

    def send_and_wait(event: Event, value: object = None) -> None:
        parent.send((event, value))
        parent.recv()

    def wait_for_loader() -> None:
        wait_until_idle(min(_MOST_IDLE_WAIT_SECONDS, spec.timeout_seconds / 2))

    hooks = Hooks(
        before_epoch=functools.partial(page_cache.evict, spec.stored.paths) if spec.cold else None,
        epoch_abandoned=wait_for_loader,
        window_starts=lambda: parent.send((Event.STARTED, None)),
        window_ended=lambda: send_and_wait(Event.STOPPED),
        progress=functools.partial(setattr, progress, "value"),
    )
    if request.world_size > 1:
        _join_ranks(spec)
        hooks = replace(hooks, meet_ranks=dist.barrier)
    send_and_wait(Event.READY, gpu)

    if hooks.before_epoch:
        hooks.before_epoch()
    request.artifacts.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        compilations = stack.enter_context(_numba_compilations())
        started = time.perf_counter()
        epochs = stack.enter_context(spec.open_epochs(spec.stored, request))
        open_seconds = time.perf_counter() - started
        chosen = chosen_by(epochs)
        loop = Loop(epochs, delivery, hooks, step)
        keeps_rows = bool(spec.holds_dataset or chosen.in_memory or chosen.in_cache)
        record = loop.run(spec.window, spec.warmup_seconds, keeps_rows=keeps_rows)
        record = replace(record, open_seconds=open_seconds, compiled=bool(compilations), chosen=chosen)
    if step:

        def show_progress() -> None:
            progress.value += 1

        wait_for_loader()  # Its threads and workers may still be filling their queues, at the step's expense.
        hooks.meet_ranks()
        seconds = seconds_for_limit(record.ends[-1])
        limit = measure_limit(step, loop.resident, delivery.device, seconds, show_progress)
        record = replace(record, model_limit=limit)
    record.save(record_path(spec.scratch, request.rank))
    with suppress(OSError):
        os.removedirs(request.artifacts)  # If it is empty.
    send_versions()
    parent.send((Event.DONE, None))  # Before `epochs` is released: a DataLoader would then wait for its workers.


@contextmanager
def _numba_compilations() -> Iterator[Sized]:
    """What numba compiles meanwhile, if the loader has imported it. A function from its cache does not count."""
    if (events := sys.modules.get("numba.core.event")) is None:
        yield ()
        return
    with events.install_recorder("numba:compile") as recorder:
        yield recorder.buffer


def _start_cuda(device: str) -> str:
    """Create the context, which takes seconds that are not the loader's. Returns the GPU's UUID."""
    torch.cuda.set_device(device)
    torch.ones(1).to(device)
    return str(torch.cuda.get_device_properties(device).uuid)


def _join_ranks(spec: TrialSpec) -> None:
    """The ranks only meet at barriers. gloo serves for that on GPUs too, and needs nothing of a site's fabric."""
    if spec.one_node and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(spec.scratch / "rendezvous"), spec.request.world_size),  # type: ignore[attr-defined]
        rank=spec.request.rank,
        world_size=spec.request.world_size,
        timeout=timedelta(seconds=2 * spec.timeout_seconds + 60),  # The parent's timeout should come first.
    )
