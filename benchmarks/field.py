"""Measure every loader, at its defaults, at its best and under a model, and write the tables. Run it again to resume.

Without `dataset=`, the data is 12 copies of PBMC 8k. Any other key=value goes to the campaign.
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

from bench.results.folder import load_cases
from bench.system.disk import CONF as BUILT_IN

PBMC_COPIES = 12


def main(arguments=None):
    options = parse(arguments)
    folder = options.folder.absolute()
    if options.config_dir:  # Hydra takes only one such folder, and the sweep is written to this one.
        shutil.copytree(options.config_dir.expanduser(), folder / "conf", dirs_exist_ok=True)
    settings = shared_settings(options.settings)
    every_loader = ",".join(sorted(file.stem for file in Path(BUILT_IN, "loader").glob("*.yaml")))
    loaders = settings.pop("loader", every_loader).split(",")
    training = {"genes": settings.pop("genes", 2000), "workload.model": settings.pop("workload.model", "vae")}
    if "dataset.label" in settings:
        training["extras"] = f"obs/{settings['dataset.label']}"

    grids = [grid for loader in loaders for grid in grids_of(loader, training)]
    trials = field_table.write(run(folder, grids, settings | {"repeats": options.rounds}), folder)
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
    """What every case gets: the defaults, and what was typed over them."""
    settings = dict(setting.partition("=")[::2] for setting in typed)
    if "dataset" not in settings:
        files = pbmc.copies(PBMC_COPIES, settings.get("data_dir"))
        settings = {"dataset": "files", "dataset.path": files, "dataset.label": "copy"} | settings
    return {"dataset.default_seconds": 3} | settings | {"resume": "true"}


def grids_of(loader, training):
    """Its defaults and its best settings in each state of the cache, and its best out of core under the model."""
    listed = yaml.safe_load(Path(CONF, "sweep/field.yaml").read_text())["grids"]
    best = [grid for grid in listed if grid["loader"] == loader]
    for_training = next((grid for grid in best if "out_of_core" in grid["page_cache"]), {"loader": loader})
    return [
        {"loader": loader, "page_cache": list(CACHES)},
        *best,
        for_training | training | {"page_cache": "out_of_core"},
    ]


def run(folder, grids, settings):
    """The results of one campaign. Each case that failed is a row of the table, so only a refused command ends it."""
    (folder / "conf/sweep").mkdir(parents=True, exist_ok=True)
    (folder / "conf/sweep/all.yaml").write_text(yaml.safe_dump({"grids": grids}, sort_keys=False))
    command = ["--config-dir", folder / "conf", "sweep=all", f"hydra.sweep.dir={folder / 'campaign'}"]
    command += [f"{key}={value}" for key, value in settings.items()]
    status = subprocess.run([sys.executable, "-m", "bench", *command]).returncode
    if status not in (0, 1) or not (folder / "campaign").exists():  # A dry run leaves no folder.
        sys.exit(status)
    return list(load_cases([folder / "campaign"]).values())


if __name__ == "__main__":
    main()
