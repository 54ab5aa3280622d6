"""`bench doctor`: what a benchmark would find on this machine."""

import argparse
import importlib.util
import shutil
from collections.abc import Mapping, Sequence

from hydra.utils import instantiate

from bench import allocation
from bench.campaign.composer import open_composer
from bench.plan.case import absent_libraries
from bench.system import host
from bench.system.console import show
from bench.system.disk import human_size
from bench.system.host import ALWAYS_RECORDED, Versions
from bench.tracking.tracker import Tracker
from bench.trial.machine import probe_cuda
from bench.writers.cache import Cache

# A campaign runs without these.
_OPTIONAL = {
    "plotly": "the report's figures",
    "optuna": "bench tune",
    "hdf5plugin": "blosc and zstd in .h5ad",
    "triton": "fast densifying on a GPU",
}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="bench doctor", description="Show the device, the loaders and the folders.")
    parser.add_argument("--data-dir", help="default: BENCH_DATA_DIR, or else the user's cache folder")
    options = parser.parse_args(arguments)

    limits = allocation.limits()
    facts = {
        "Device": _device(),
        "CPUs": f"{limits.cpus} usable ({host.describe(limits)['cpu']})",
        "Memory": _memory(limits),
        "Python": _with_versions(Versions().of(ALWAYS_RECORDED)),
        "SLURM": shutil.which("sbatch") or "not on this machine",
        "Data": _data_folder(Cache.at(options.data_dir)),
        "Tracking": Tracker(None, "").health(),
    }
    if absent := [f"{name} ({use})" for name, use in _OPTIONAL.items() if not importlib.util.find_spec(name)]:
        facts["Missing"] = ", ".join(absent)
    for title, fact in facts.items():
        show(f"{title:<10}{fact}")
    show("Loaders")
    with open_composer() as composer:
        for name in composer.options("loader"):
            loader = instantiate(composer.group_config("loader", name))
            installed = _with_versions({library: host.version_of(library) for library in loader.requires})
            show(f"  {name:<20}{absent_libraries(loader.requires, loader.extra) or installed}")
    return 0


def _device() -> str:
    cuda = probe_cuda()
    if cuda.gpus:
        return ", ".join(cuda.gpus)
    cure = " Install a torch built for it, as in: make install TORCH=cu126" if "too old" in cuda.problem else ""
    return f"the CPU. CUDA is unusable: {cuda.problem}.{cure}"


def _memory(limits: allocation.Limits) -> str:
    text = f"{human_size(limits.memory_bytes)} usable"
    if limits.shared_bytes is not None:
        text += f", {human_size(limits.shared_bytes)} free in /dev/shm"
    return text


def _data_folder(cache: Cache) -> str:
    entries = cache.entries()
    used = human_size(sum(entry.size_bytes for entry in entries))
    free = human_size(cache.free_bytes)
    return f"{cache.root}: {used} in {len(entries)} entries (`bench cache` lists them), {free} free"


def _with_versions(versions: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
