"""Measure every loader, at its defaults and at its best, and write the table. Run it again to resume.

Without `dataset=`, the data is 12 copies of PBMC 8k. Any other key=value goes to every campaign.
It needs about 9 GB of disk, and Chrome or Chromium for the figure.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import field_table
import pbmc
import yaml
from field_table import CACHES
from harness import CONF

from bench.results.claims import MIN_MIXING, has_short_window, shuffle_fault
from bench.results.folder import load_cases

PBMC_COPIES = 12
EVERY_LOADER = "glob(*)"


def main(arguments=None):
    options = parse(arguments)
    folder = options.folder.absolute()
    if options.config_dir:  # Hydra takes only one such folder, and the sweeps are written to this one.
        shutil.copytree(options.config_dir.expanduser(), folder / "conf", dirs_exist_ok=True)
    settings = shared_settings(options.settings)
    loaders = settings.pop("loader", EVERY_LOADER)
    job = {"genes": settings.pop("genes", 2000)}
    if "dataset.label" in settings:
        job["extras"] = f"obs/{settings['dataset.label']}"

    searched = search(folder, loaders, settings)
    grids = []
    for cache in CACHES:
        chosen = [{"loader": loaders}, *best_settings(searched, cache)]
        grids += [grid | asked | {"page_cache": cache} for asked in ({}, job) for grid in chosen]
    results = []
    for seed in range(1, options.rounds + 1):
        results += run(folder, f"round{seed}", grids, settings | {"seed": seed})
    trials = field_table.write(results, folder)
    if options.publish:
        field_table.publish(trials)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=3, help="each measures every case once (default: 3)")
    parser.add_argument("--folder", type=Path, default=Path("multirun/field"), help="default: multirun/field")
    parser.add_argument("--config-dir", type=Path, help="your own configs, such as those of a cluster")
    parser.add_argument("--publish", action="store_true", help="replace the results that the manual shows")
    return parser.parse_intermixed_args(arguments)


def shared_settings(typed):
    """What every campaign gets: the defaults, what was typed over them, and what a round needs."""
    settings = dict(setting.partition("=")[::2] for setting in typed)
    if "dataset" not in settings:
        files = pbmc.copies(PBMC_COPIES, settings.get("data_dir"))
        settings = {"dataset": "files", "dataset.path": files, "dataset.label": "copy"} | settings
    return {"dataset.default_seconds": 3} | settings | {"repeats": 1, "resume": "true"}


def search(folder, loaders, settings):
    """The results of one trial of each setting that the sweep `field` lists for these loaders."""
    grids = yaml.safe_load(Path(CONF, "sweep/field.yaml").read_text())["grids"]
    if loaders != EVERY_LOADER:
        grids = [grid for grid in grids if grid["loader"] in loaders.split(",")]
    return run(folder, "search", [grid | {"page_cache": list(CACHES)} for grid in grids], settings) if grids else []


def run(folder, name, grids, settings):
    """The results of a campaign. Each case that failed is a row of the table, so only a refused command ends it all."""
    (folder / "conf/sweep").mkdir(parents=True, exist_ok=True)
    (folder / f"conf/sweep/{name}.yaml").write_text(yaml.safe_dump({"grids": grids}, sort_keys=False))
    command = ["--config-dir", folder / "conf", f"sweep={name}", f"hydra.sweep.dir={folder / name}"]
    command += [f"{key}={value}" for key, value in settings.items()]
    print(f"\n{name}:", flush=True)
    status = subprocess.run([sys.executable, "-m", "bench", *command]).returncode
    if status not in (0, 1) or not (folder / name).exists():  # A dry run leaves no folder.
        sys.exit(status)
    return list(load_cases([folder / name]).values())


def best_settings(searched, cache):
    """For each loader, a grid of the fastest settings that shuffled well and reached this state of the cache."""
    best = {}
    usable = [result for result in searched if result.status == "ok" and not has_short_window(result)]
    for result in sorted(usable, key=lambda result: result.metrics["samples_per_sec"]):
        if field_table.reached(result, cache) and not shuffle_fault(result, MIN_MIXING):
            best[result.loader] = {"loader": result.loader, **field_table.own_settings(result)}
    return list(best.values())


if __name__ == "__main__":
    main()
