"""A config for each case: from the command line and the sweeps that it names, or from a saved campaign."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from bench.campaign import standard
from bench.campaign.build import TARGETED, settings_of, unknown_setting
from bench.campaign.composer import CaseConfig, Composer, escaped, make_importable
from bench.campaign.overrides import VARIABLES, Axis, glob_filter, key_of, parse, quote, value_of
from bench.cells.errors import InputError, suggest
from bench.config import MOST_CASES, checked
from bench.results.folder import GENES, CaseFolder, load_cases
from bench.results.identity import INCIDENTAL
from bench.results.schema import Result, as_typed
from bench.trial.server import build_folders

type Grid = dict[str, Axis]  # Its cases are all combinations of its axes' values.
type Saved = Mapping[CaseFolder, Result]

# The rest of `hardware` describes a site: its partitions, its accounts and its folders.
_HARDWARE_OF_A_CASE = ("device", "transfer", "cpus", "ranks")
_OF_THE_MACHINE = ("data_dir", "mlflow", "lamin", "hardware", "resume", "dry_run", "detach", "hydra")
_CHOSEN_BY_THE_CAMPAIGN = ("dataset", "store", "workload", "sweep")


@dataclass(frozen=True)
class _SweepFile:
    grids: tuple[dict[str, Any], ...] = ({},)
    common: dict[str, Any] | None = None


def expand(composer: Composer, arguments: Sequence[str], *, loaders_grids: bool = False) -> list[CaseConfig]:
    """With `loaders_grids` and no `sweep=`, each loader gets the sweep that has its name, if there is one."""
    typed = read_grid(composer, arguments)
    sweeps = typed.pop("sweep", None)
    grids = []
    if sweeps:
        for sweep in sweeps.values:
            grids += _grids(composer, sweep, typed)
    elif loaders_grids:
        default = composer.compose([]).hydra.runtime.choices.loader
        for name in typed["loader"].values if "loader" in typed else [default]:
            sweep_name = name if name in composer.options("sweep") else None
            grids += _grids(composer, sweep_name, typed | {"loader": Axis("", "loader", (name,))})
    else:
        grids = _grids(composer, None, typed)

    for name in typed["loader"].values if "loader" in typed else ():
        if not any(name in grid["loader"].values for grid in grids):
            raise InputError(f"No grid of the sweep is for loader={name}. Leave it out, or add a sweep that has it.")

    count = sum(math.prod(len(axis.values) for axis in grid.values()) for grid in grids)
    if count > MOST_CASES:
        raise InputError(
            f"This grid has {count:,} combinations, and a campaign may have {MOST_CASES:,}. Sweep fewer values."
        )
    configs: dict[frozenset[str], CaseConfig] = {}
    for grid in grids:
        for config in _cases_of(composer, grid):
            configs.setdefault(frozenset(config.overrides), config)
    check_all_applied(grids, list(configs.values()))
    return list(configs.values())


def read_grid(composer: Composer, arguments: Iterable[str]) -> Grid:
    """Parse overrides, and spell the options of groups as their files do. As in Hydra, a key's last value wins."""
    grid = {}
    for axis in map(parse, arguments):
        options = composer.options(axis.key)
        if options and axis.prefix != "~":
            names = []
            for text in axis.values:
                names += glob_filter(text, options) or [composer.choose(axis.key, as_typed(value_of(text)))]
            axis = replace(axis, values=tuple(names))
        grid[axis.key] = axis
    return grid


def is_composed(composer: Composer, axis: Axis) -> bool:
    """Whether Hydra must apply this override. Any other only sets a value, which `set_value` does faster."""
    is_group = bool(composer.options(axis.key.partition("@")[0]))
    return is_group or axis.is_hydra_setting or axis.prefix == "~"


def unswept_overrides(composer: Composer, grid: Grid) -> list[str]:
    """The choices of groups, and Hydra's settings, that hold for all cases of the grid."""
    return [str(axis) for axis in grid.values() if len(axis.values) == 1 and is_composed(composer, axis)]


def applies(axis: Axis, config: CaseConfig) -> bool:
    """A setting of a loader, store, dataset or workload goes only to the cases whose choice has that setting."""
    if axis.section not in config.settings and not axis.prefix:
        raise unknown_setting(axis.key, config.composed)
    if axis.section not in TARGETED:
        return True
    section = config.settings.get(axis.section) or {}
    if axis.section == "store" and "_target_" not in section:
        return True  # It is `auto`, and the setting is checked once the store has been chosen.
    name = axis.key.removeprefix(f"{axis.section}.").partition(".")[0]
    return name in settings_of(axis.section, section)


def check_all_applied(grids: list[Grid], configs: list[CaseConfig]) -> None:
    applied = {key_of(override) for config in configs for override in config.overrides}
    unused = [axis for grid in grids for axis in grid.values() if axis.key not in applied]
    if not unused:
        return
    key, section = unused[0].key, unused[0].section
    names = {name for config in configs for name in settings_of(section, config.settings.get(section) or {})}
    chosen = sorted({config.choices.get(section) or "(given in the config)" for config in configs})
    hint = "Add dataset=files." if key == "dataset.path" else suggest(key, {f"{section}.{name}" for name in names})
    raise InputError(f"{section}={','.join(chosen)} has no setting {key}. {hint}")


def saved_cases(folder: Path) -> Saved:
    """Without a search's repeats of its finalists."""
    return {own: result for own, result in load_cases([folder]).items() if not result.repeat_of}


def expand_saved(composer: Composer, saved: Saved, arguments: Sequence[str]) -> list[CaseConfig]:
    """What was measured comes from the results, and where it runs and logs from this machine. `arguments` go on top."""
    typed = read_grid(composer, arguments)
    if loaders := typed.pop("loader", None):
        saved = {folder: result for folder, result in saved.items() if result.loader in loaders.values}
        if not saved:
            raise InputError(f"The campaign has no case of {loaders}. Leave that out.")
    if "dataset" in typed and {*typed["dataset"].values} == {result.dataset.name for result in saved.values()}:
        del typed["dataset"]
    for axis in typed.values():
        if len(axis.values) > 1 or axis.key in _CHOSEN_BY_THE_CAMPAIGN:
            raise InputError(f"The cases come from the saved campaign, and {axis} would make others. Leave it out.")
    here = CaseConfig.of(composer.compose(unswept_overrides(composer, typed)))
    configs = []
    for folder, result in saved.items():
        config = _as_saved(here, result, typed)
        if (folder.path / GENES).exists() and "genes" not in typed:
            config = config.with_value("genes", quote(str(folder.path / GENES)))
        for axis in typed.values():
            if not is_composed(composer, axis) and applies(axis, config):
                config = config.with_value(axis.key, axis.values[0])
        configs.append(config)
    check_all_applied([typed], configs)
    return configs


def _grids(composer: Composer, sweep: str | None, typed: Grid) -> list[Grid]:
    """The grids of the sweep's file and of `hydra.sweeper.params`, with the typed overrides on top."""
    config = composer.compose([*unswept_overrides(composer, typed), *([f"sweep={sweep}"] if sweep else [])])
    params = _as_dict(config.hydra.sweeper.get("params"))
    file = _SweepFile(**checked(_SweepFile, _as_dict(config.get("sweep")), "sweep"))
    if not file.grids or (sweep and file == _SweepFile() and not params):
        raise InputError(f"sweep={sweep} has no grids. List at least one under `grids`.")
    entries = [(file.common or {}) | params | entry for entry in file.grids]
    if sweep == standard.NAME:
        loaders = typed.get("loader") or _as_grid(composer, entries[0])["loader"]
        entries = list(standard.entries(composer, config, entries, loaders.values, typed))
    grids = [_as_grid(composer, entry) for entry in entries]
    return [_with_sections(grid) for grid in _narrow(grids, typed, sweep)]


def _as_grid(composer: Composer, entry: Mapping[str, Any]) -> Grid:
    return read_grid(composer, [_as_argument(key, value) for key, value in entry.items()])


def _with_sections(grid: Grid) -> Grid:
    """Beside `workload.model.hidden=64`, `workload.model=vae` names the `_target_` of that section."""
    axes = []
    for key, axis in grid.items():
        has_arguments = any(other.startswith(f"{key}.") for other in grid)
        is_name = axis.section in TARGETED and "." in key and all(isinstance(value_of(v), str) for v in axis.values)
        axes.append(replace(axis, key=f"{key}._target_") if has_arguments and is_name else axis)
    return {axis.key: axis for axis in axes}


def _as_argument(key: str, value: Any) -> str:
    if isinstance(value, dict):
        raise InputError(
            f"A sweep's keys are dotted, as on the command line: write {key}.{next(iter(value), 'key')}: ..."
        )
    values = value if isinstance(value, list) else [value]
    return f"{key}={','.join(map(as_typed, values))}"


def _narrow(grids: list[Grid], typed: Grid, sweep: str | None) -> list[Grid]:
    """A typed loader picks among the grids, since each is written for one loader. Any other key replaces its axis."""
    wanted = typed.get("loader")
    kept = []
    for grid in grids:
        if not wanted or "loader" not in grid:
            kept.append(grid | typed)
        elif in_both := tuple(name for name in wanted.values if name in grid["loader"].values):
            kept.append(grid | typed | {"loader": replace(wanted, values=in_both)})
    if not kept:
        loaders = sorted({name for grid in grids for name in grid["loader"].values})
        raise InputError(f"sweep={sweep} has cases only for loader={','.join(loaders)}. Choose among those.")
    return kept


def _cases_of(composer: Composer, grid: Grid) -> Iterator[CaseConfig]:
    """Hydra composes each choice of groups once, and the other values are set on top of that."""
    for_hydra = {key for key, axis in grid.items() if is_composed(composer, axis)}

    @functools.cache
    def composed(overrides: tuple[str, ...]) -> CaseConfig:
        config = composer.compose(overrides)
        for key in _as_dict(config.hydra.sweeper.get("params")):
            if key.lstrip("+") not in grid:
                raise InputError(
                    f"hydra.sweeper.params sweeps {key} in a file that is itself swept. Move it to a file in sweep/."
                )
        case = CaseConfig.of(config)
        make_importable(map(Path, build_folders(case.hydra["job"]["env_set"])))  # The user's loader may be only there.
        return case

    for combination in itertools.product(*(axis.values for axis in grid.values())):
        values = list(zip(grid.values(), combination, strict=True))
        config = composed(tuple(axis.override(value) for axis, value in values if axis.key in for_hydra))
        for axis, value in values:
            if axis.key not in for_hydra and applies(axis, config):
                config = config.with_value(axis.key, value)
        yield config


def _as_dict(node: Any) -> dict[str, Any]:
    plain = OmegaConf.to_container(node) if OmegaConf.is_config(node) else node or {}
    if not isinstance(plain, Mapping):
        raise InputError("A sweep file is a mapping with `grids`, and perhaps `common`. See docs/sweeps.md.")
    return {str(key): value for key, value in plain.items()}


def _as_saved(here: CaseConfig, result: Result, typed: Grid) -> CaseConfig:
    settings = here.settings | escaped({key: own for key, own in result.config.items() if key not in _OF_THE_MACHINE})
    if settings["store"].get("path"):
        settings["store"]["path"] = None
    if (url := result.config["store_url"]) and "store_url" not in typed:
        raise InputError(
            f"The campaign uploaded its stores to {url}. Add store_url=... for a bucket that you may fill."
        )
    taken = [key for key in _HARDWARE_OF_A_CASE if key != "device" or "hardware" not in typed]
    settings["hardware"] = here.settings["hardware"] | {key: result.config["hardware"][key] for key in taken}

    variables = result.config.get("hydra", {}).get("job", {}).get("env_set", {}) | here.hydra["job"]["env_set"]
    make_importable(map(Path, build_folders(variables)))
    names = {"loader": result.loader, "dataset": result.dataset.name, "workload": result.workload}
    choices = here.choices | names | {"store": result.conditions.store}
    replaced = {*typed, "genes"} if isinstance(result.config.get("genes"), str) else set(typed)
    overrides = [given for given in result.arguments if _goes_along(given) and key_of(given) not in replaced]
    hydra: dict[str, Any] = {
        "runtime": here.hydra["runtime"] | {"choices": choices},
        "job": here.hydra["job"] | {"env_set": variables},
        "overrides": here.hydra["overrides"] | {"task": [*overrides, *here.hydra["overrides"]["task"]]},
    }
    return replace(here, settings=settings, hydra=here.hydra | hydra)


def _goes_along(argument: str) -> bool:
    """Whether one of a case's arguments belongs in the command that repeats it here. A flag or its value does not."""
    key = key_of(argument)
    if key.startswith(VARIABLES) or key in (f"hardware.{name}" for name in _HARDWARE_OF_A_CASE):
        return True
    is_setting = "=" in argument and "/" not in key
    return is_setting and key not in (*INCIDENTAL, "store.path") and key.partition(".")[0] not in _OF_THE_MACHINE
