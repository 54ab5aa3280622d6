"""The step before Hydra: read the command line as people type it, and hand Hydra one that it accepts.

Hydra alone would refuse `-m` between two overrides, a setting that only some of the loaders have, `loader=scDataset`,
an unquoted path with an accent, and `-m --cfg job`.
"""

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from hydra.types import RunMode
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from omegaconf import DictConfig

from bench.campaign.build import unknown_setting
from bench.campaign.composer import CaseConfig, Composer
from bench.campaign.expand import Grid, expand, is_composed, read_grid, unswept_overrides
from bench.campaign.overrides import VARIABLES, Axis, key_of, parse, quote
from bench.cells.errors import InputError
from bench.results.folder import GENES
from bench.system.console import warn
from bench.system.disk import CONF
from bench.system.redact import redact

_SWEEPER = "loaderbench"


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    """Hydra's options, which may stand anywhere among the overrides."""
    parser = argparse.ArgumentParser(prog="bench", add_help=False, exit_on_error=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-r", "--run", action="store_true")
    parser.add_argument("-cp", "--config-path", type=_folder, default=CONF)
    parser.add_argument("-cd", "--config-dir", type=_folder)
    parser.add_argument("-cn", "--config-name", default="config", type=lambda name: name.removesuffix(".yaml"))
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("-i", "--info", nargs="?", const="all", choices=topics)
    try:
        options, unknown = parser.parse_known_intermixed_args(arguments)
    except argparse.ArgumentError as error:
        raise InputError(f"{error}. See `bench --help`.") from None
    if unknown and unknown[0].startswith("--experimental-rerun"):
        raise InputError("--experimental-rerun would skip planning. Replay a case with: bench -cp ITS_FOLDER/.hydra")
    if unknown:
        raise InputError(f"There is no option {unknown[0]}. Settings are written key=value: see `bench --help`.")
    if options.run and options.multirun:
        raise InputError("--run measures one case, and -m sweeps. Give only one of them.")
    if (options.resolve or options.package) and not options.cfg:
        warn("--resolve and --package only change what --cfg prints, so they have no effect here.")
    if options.config_dir and options.config_dir.name == ".hydra" and options.config_path == CONF:
        options.config_path, options.config_dir = options.config_dir, None  # Or the built-in config.yaml would win.
    return options


def hydra_commands(command: str, options: argparse.Namespace, composer: Composer) -> list[list[str]]:
    """The command lines to give to Hydra: a single one, or one for each case if they are only to be shown."""
    typed, sweeper = options.overrides, [f"hydra.sweeper.command={command}"]
    has_original = command in ("rerun", "prepare") and bool(typed) and _is_folder(typed[0])
    if command == "rerun" and not has_original:
        raise InputError("`bench rerun` needs a campaign's folder first, as in: bench rerun multirun/DATE/TIME")
    if has_original:
        sweeper.append(f"hydra.sweeper.original={quote(str(Path(typed[0]).expanduser().absolute()))}")
        typed = typed[1:]
    keys = set(map(key_of, typed))
    saved_genes = options.config_path.parent / GENES
    if saved_genes.exists() and (options.config_path / "overrides.yaml").exists() and "genes" not in keys:
        typed = [f"genes={quote(str(saved_genes))}", *typed]  # A case is replayed, and its file may have stayed behind.
    for override in typed:
        if key_of(override) == "hydra/sweeper":
            _check_sweeper(parse(override).values[0])
    if command == "prepare" and "store" in keys and not any(map(_names_a_loader, keys)):
        typed = ["workload=read", *typed]  # The store itself is meant, whatever the default loader reads.
    grid = read_grid(composer, [override for override in typed if key_of(override) != "hydra/sweeper"])
    if "sweep" in grid:
        grid["sweep"] = replace(grid["sweep"], prefix="")  # Hydra would take +sweep= for a second sweep.
    if "sweep" in grid or ("hardware" in grid and len(grid["hardware"].values) > 1):
        # SLURM's launcher, for which these are meant, may not be chosen until the sweep is expanded.
        for_slurm = {f"hydra.launcher.{field.name}" for field in fields(SlurmQueueConf)}
        grid |= {key: replace(axis, prefix="++") for key, axis in grid.items() if key in for_slurm}

    config = composer.compose(unswept_overrides(composer, grid))
    is_sweep = _is_sweep(command, options, grid, config)
    grid.pop("hydra.mode", None)
    overrides = [str(_accepted_by_hydra(axis, command, config, composer)) for axis in grid.values()]
    overrides += _our_sweeper(config)
    files = ["--config-path", str(options.config_path), "--config-name", options.config_name]

    if options.cfg or options.info:
        if command == "tune" or has_original:
            raise InputError(f"To see what `bench {command}` would do, add dry_run=true.")
        cases = expand(composer, overrides)
        return [[*_to_show(case, composer), *files, *_showing_flags(options)] for case in cases]
    # Hydra refuses to sweep a setting of its own, so those go to the sweeper as one value.
    swept = [str(axis) for axis in grid.values() if axis.key.startswith(VARIABLES) and len(axis.values) > 1]
    sweeper += [f"hydra.sweeper.single_run={not is_sweep}", f"hydra.sweeper.variables=[{','.join(map(quote, swept))}]"]
    return [[*(override for override in overrides if override not in swept), *sweeper, "hydra.mode=MULTIRUN", *files]]


def _folder(text: str) -> Path:
    folder = Path(text).expanduser().absolute()
    if not folder.is_dir():
        raise argparse.ArgumentTypeError(f"{folder} is not a folder")
    return folder


def _names_a_loader(key: str) -> bool:
    return key.startswith(("loader", "sweep", "workload"))


def _check_sweeper(name: str) -> None:
    if name == "basic":
        warn(f"hydra/sweeper=basic is replaced by hydra/sweeper={_SWEEPER}, which makes the same grid of cases.")
    elif name != _SWEEPER:
        raise InputError(
            f"hydra/sweeper={name} cannot be used, because only our own sweeper prepares the data and measures one "
            "case at a time. Leave it out. For a search, use `bench tune`."
        )


def _our_sweeper(config: DictConfig) -> list[str]:
    """The overrides that a config needs if it does not build on conf/config.yaml, as a saved one does not."""
    choices = config.hydra.runtime.choices
    if config.hydra.sweeper.get("max_batch_size"):
        raise InputError("hydra.sweeper.max_batch_size has no use here. On SLURM, set hardware.max_jobs.")
    if choices["hydra/sweeper"] != "basic":  # Hydra's default.
        _check_sweeper(choices["hydra/sweeper"])
        return []
    logs = [f"{group}=none" for group in ("hydra/hydra_logging", "hydra/job_logging") if choices[group] == "default"]
    return [f"hydra/sweeper={_SWEEPER}", *logs]


def _is_sweep(command: str, options: argparse.Namespace, grid: Grid, config: DictConfig) -> bool:
    """Raises if several values are given without asking for a sweep, which may be a list without its brackets."""
    if options.run and "sweep" in grid:
        raise InputError("--run measures one case, and sweep= names many. Give only one of them.")
    if options.multirun or command != "measure" or "sweep" in grid:
        return True
    if config.hydra.mode == RunMode.MULTIRUN and not options.run:
        return True
    for axis in grid.values():
        if len(axis.values) > 1:
            raise InputError(f"{axis.key} has several values. Add -m to sweep over them, or write a list as [a,b].")
    return False


def _accepted_by_hydra(axis: Axis, command: str, config: DictConfig, composer: Composer) -> Axis:
    """`++` makes Hydra take a key that the default loader lacks. The sweeper checks it against each case."""
    if is_composed(composer, axis):
        return axis
    if axis.section in config or (command == "tune" and axis.section == "tune"):
        return replace(axis, prefix="++")
    if not axis.prefix:
        raise unknown_setting(axis.key, config)
    return replace(axis, prefix="+")


def _to_show(case: CaseConfig, composer: Composer) -> list[str]:
    axes = [parse(override) for override in redact(case.overrides)]
    return [str(axis if is_composed(composer, axis) else replace(axis, prefix="++")) for axis in axes]


def _showing_flags(options: argparse.Namespace) -> list[str]:
    if options.info:
        return ["--info", options.info]
    flags = ["--cfg", options.cfg]
    if options.package:
        flags += ["--package", options.package]
    if options.resolve:
        flags.append("--resolve")
    return flags


def _is_folder(word: str) -> bool:
    """pathlib would raise for an override that is long, or that begins with a tilde."""
    return os.path.isdir(os.path.expanduser(word))  # noqa: PTH111, PTH112
