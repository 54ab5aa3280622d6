"""`bench doctor`: what a benchmark would find on this machine."""

import argparse
import importlib.util
import shutil
from collections.abc import Sequence

from hydra.utils import instantiate

from bench import host
from bench.campaign.composer import Composer
from bench.case import absent_libraries
from bench.io.cache import Cache
from bench.io.disk import human_size
from bench.tracking.tracker import Tracker
from bench.trial.cuda import probe_cuda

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

    cuda, limits, cache = probe_cuda(), host.limits(), Cache.at(options.data_dir)
    shared = f", {human_size(limits.shared_bytes)} free in /dev/shm" if limits.shared_bytes is not None else ""
    entries = cache.entries()
    cure = " Install a torch built for it, as in: make install TORCH=cu126" * ("too old" in cuda.problem)
    facts = {
        "Device": ", ".join(cuda.gpus) or f"the CPU. CUDA is unusable: {cuda.problem}.{cure}",
        "CPUs": f"{limits.cpus} usable ({host.describe(limits)['cpu']})",
        "Memory": f"{human_size(limits.memory_bytes)} usable{shared}",
        "Python": ", ".join(f"{name} {version}" for name, version in host.versions(()).items()),
        "SLURM": shutil.which("sbatch") or "not on this machine",
        "Data": f"{cache.root}: {human_size(sum(entry.size_bytes for entry in entries))} in {len(entries)} entries "
        f"(`bench cache` lists them), {human_size(cache.free_bytes)} free",
        "Tracking": Tracker(None, "").health(),
    }
    if absent := [f"{name} ({use})" for name, use in _OPTIONAL.items() if not importlib.util.find_spec(name)]:
        facts["Missing"] = ", ".join(absent)
    for title, fact in facts.items():
        print(f"{title:<10}{fact}")
    print("Loaders")
    composer = Composer()
    for name in composer.options("loader"):
        loader = instantiate(composer.group_config("loader", name))
        requires = loader.requires
        print(
            f"  {name:<20}{absent_libraries(loader) or ', '.join(f'{own} {host.version_of(own)}' for own in requires)}"
        )
    return 0
