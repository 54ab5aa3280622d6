"""From the command line and the sweeps that it names to one composed config for each case."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from bench.campaign.build import settings_of
from bench.campaign.composer import Composer
from bench.campaign.overrides import Axis, glob_filter, parse, value_of
from bench.contracts import InputError
from bench.results.schema import as_typed
from bench.schema import checked, suggest

type Grid = dict[str, Axis]

# Each option of these groups has settings of its own, so an override applies to those that have it.
_VARYING = ("loader", "store", "dataset", "workload")


@dataclass(frozen=True)
class Point:
    """One case. `overrides` give it alone, without any sweep."""

    overrides: tuple[str, ...]
    config: DictConfig

    def overridden(self, settings: Mapping[str, object]) -> "Point":
        config = copy.deepcopy(self.config)
        config.merge_with(settings)
        return Point((*self.overrides, *(f"{key}={value}" for key, value in settings.items())), config)


@dataclass(frozen=True)
class _Sweep:
    grids: tuple[dict[str, Any], ...] = ({},)
    common: dict[str, Any] | None = None


def expand(composer: Composer, arguments: Sequence[str], *, multirun: bool, own_grids: bool = False) -> list[Point]:
    """With `own_grids` and no sweep, each loader gets the sweep that has its name, if there is one."""
    typed = _grid(composer, arguments)
    sweeps = typed.pop("sweep", None)
    if not multirun and not sweeps:
        for axis in typed.values():
            if len(axis.values) > 1:
                raise InputError(f"{axis.key} has several values. Add -m to sweep over them, or write a list as [a,b].")

    wanted: list[tuple[str | None, Grid]] = [(sweep, typed) for sweep in (sweeps.values if sweeps else [None])]
    if own_grids and not sweeps:
        names = typed["loader"].values if "loader" in typed else [composer.compose([]).hydra.runtime.choices.loader]
        wanted = [
            (name if name in composer.options("sweep") else None, typed | {"loader": Axis("", "loader", (name,))})
            for name in names
        ]
    grids = [grid for sweep, own in wanted for grid in _narrow(_grids_of(composer, sweep, own), own, sweep)]
    for name in typed["loader"].values if "loader" in typed else ():
        if not any(name in grid["loader"].values for grid in grids):
            raise InputError(f"No grid of the sweep is for loader={name}. Leave it out, or add a sweep that has it.")
    points: dict[tuple[str, ...], Point] = {}
    for grid in grids:
        for values in itertools.product(*(axis.values for axis in grid.values())):
            point = _point(composer, list(zip(grid.values(), values, strict=True)))
            points.setdefault(tuple(sorted(point.overrides)), point)
    _check_all_applied(grids, list(points.values()))
    return list(points.values())


def _grid(composer: Composer, arguments: Sequence[str]) -> Grid:
    """As in Hydra, the last word on a key wins."""
    grid = {}
    for axis in map(parse, arguments):
        if (options := composer.options(axis.key)) and axis.prefix != "~":
            names = [name for text in axis.values for name in glob_filter(text, options) or [as_typed(value_of(text))]]
            axis = replace(axis, values=tuple(composer.choose(axis.key, name) for name in names))
        grid[axis.key] = axis
    return grid


def _grids_of(composer: Composer, sweep: str | None, typed: Grid) -> list[Grid]:
    """Those of the sweep's file, crossed with `hydra.sweeper.params` if a user's config sets any."""
    fixed = [a.override(a.values[0]) for a in typed.values() if len(a.values) == 1 and _is_composed(composer, a)]
    config = composer.compose([*fixed, *([f"sweep={sweep}"] if sweep else [])])
    spec = _Sweep(**checked(_Sweep, _plain(config.get("sweep")), "sweep"))
    if not spec.grids or (sweep and spec == _Sweep() and not config.hydra.sweeper.params):
        raise InputError(f"sweep={sweep} has no grids. List at least one under `grids`.")
    shared = (spec.common or {}) | _plain(config.hydra.sweeper.params)
    return [_grid(composer, [_as_argument(*item) for item in (shared | grid).items()]) for grid in spec.grids]


def _as_argument(key: str, value: Any) -> str:
    if isinstance(value, dict):
        raise InputError(
            f"A sweep's keys are dotted, as on the command line: write {key}.{next(iter(value), 'key')}: ..."
        )
    return f"{key}={','.join(map(as_typed, value)) if isinstance(value, list) else as_typed(value)}"


def _narrow(grids: list[Grid], typed: Grid, sweep: str | None) -> list[Grid]:
    """A typed loader picks among the grids, since each is written for its own. Any other key replaces its axis."""
    wanted, kept = typed.get("loader"), []
    for grid in grids:
        if not wanted or "loader" not in grid:
            kept.append(grid | typed)
        elif shared := tuple(name for name in wanted.values if name in grid["loader"].values):
            kept.append(grid | typed | {"loader": replace(wanted, values=shared)})
    if not kept:
        held = sorted({name for grid in grids for name in grid["loader"].values})
        raise InputError(f"sweep={sweep} has cases only for loader={','.join(held)}. Choose among those.")
    return kept


def _is_composed(composer: Composer, axis: Axis) -> bool:
    return axis.is_hydras or axis.prefix == "~" or bool(composer.options(axis.key.partition("@")[0]))


def _point(composer: Composer, choices: list[tuple[Axis, str]]) -> Point:
    """Hydra composes each choice of groups once. Values go onto a copy, which is ten times quicker for a large grid."""
    overrides = [axis.override(value) for axis, value in choices if _is_composed(composer, axis)]
    config = copy.deepcopy(composer.compose(overrides))
    for key in _plain(config.hydra.sweeper.params):
        if key.lstrip("+") not in {axis.key for axis, _ in choices}:
            raise InputError(
                f"hydra.sweeper.params sweeps {key} in a file that is itself swept. Move it to a file in sweep/."
            )
    for axis, value in choices:
        section, _, name = axis.key.partition(".")
        if _is_composed(composer, axis) or (
            section in _VARYING and name.partition(".")[0] not in settings_of(config, section)
        ):
            continue
        try:
            with open_dict(config):
                OmegaConf.update(config, axis.key, value_of(value), force_add=True)
        except (OmegaConfBaseException, ValueError) as error:
            raise InputError(f"Cannot set {axis.override(value)}: {str(error).splitlines()[0]}") from None
        overrides.append(f"{axis.key}={value}")
    return Point(tuple(overrides), config)


def _check_all_applied(grids: list[Grid], points: list[Point]) -> None:
    applied = {override.partition("=")[0].lstrip("+~") for point in points for override in point.overrides}
    for grid in grids:
        for key in grid.keys() - applied:
            section = key.partition(".")[0]
            valid = {f"{section}.{name}" for point in points for name in settings_of(point.config, section)}
            chosen = sorted({str(point.config.hydra.runtime.choices.get(section)) for point in points})
            hint = "Add dataset=files." if key == "dataset.path" else suggest(key, valid)
            raise InputError(f"{section}={','.join(chosen)} has no setting {key}. {hint}")


def _plain(node: Any) -> dict[str, Any]:
    plain = OmegaConf.to_container(node) if OmegaConf.is_config(node) else node or {}
    if not isinstance(plain, Mapping):
        raise InputError("A sweep file is a mapping with `grids`, and perhaps `common`. See docs/sweeps.md.")
    return {str(key): value for key, value in plain.items()}
