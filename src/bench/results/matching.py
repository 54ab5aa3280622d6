"""Match the cases of two sets of results."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations

from bench.cells.errors import InputError
from bench.results.schema import Result
from bench.results.settings import VERSION, Settings, measured, renamed
from bench.results.summary import pooled
from bench.versions import changed

type ByName = dict[str, list[Result]]

BUILD = "hydra.job.env_set.PYTHONPATH"


def builds_of(results: Iterable[Result]) -> dict[str, list[Result]]:
    """The cases under each value of PYTHONPATH, in the order in which those were given."""
    builds: dict[str, list[Result]] = {}
    for result in results:
        builds.setdefault(str(measured(result).get(BUILD, "")), []).append(result)
    return builds


def match(old: Sequence[Result], new: Sequence[Result]) -> list[tuple[Result | None, Result | None]]:
    """Pair each old case with the new one of the same name. A case on one side only is paired with None.

    A case is named by its loader, and by the settings that vary within either side. Any other setting that differs
    between the sides is the change that is being judged. Cases of the same name on one side are pooled.
    """
    keys_by_loader: dict[str, set[str]] = {}
    for result in (*renamed(old), *renamed(new)):
        keys = {key for key in result.varied if not key.startswith(VERSION)}
        keys_by_loader.setdefault(result.loader, set()).update(keys)
    sides = [_by_name(side, keys_by_loader, measured) for side in (old, new)]
    portable = [_by_name(side, keys_by_loader, _without_paths) for side in (old, new)]
    if list(map(len, portable)) == list(map(len, sides)) and _n_shared(portable) > _n_shared(sides):
        sides = portable
    before, after = ({name: _pooled(repeats) for name, repeats in side.items()} for side in sides)
    return [(before.get(name), after.get(name)) for name in before | after]


def _without_paths(result: Result) -> Settings:
    """Its settings, with what the files hold in place of where they lie."""
    settings = measured(result) | {"dataset.path": result.dataset.identity}
    return settings | {"genes": result.conditions.job} if isinstance(settings["genes"], str) else settings


def _n_shared(sides: Sequence[ByName]) -> int:
    return len(sides[0].keys() & sides[1].keys())


def _by_name(
    results: Sequence[Result], keys_by_loader: dict[str, set[str]], settings_of: Callable[[Result], Settings]
) -> ByName:
    """A name is made of what was asked, and not of what that came to."""
    by_name: ByName = {}
    for result in results:
        keys, typed, settings = sorted(keys_by_loader[result.loader]), measured(result), settings_of(result)
        named = result.model_copy(update={"varied": {key: typed.get(key) for key in keys}})
        by_name.setdefault(repr([result.loader, [settings.get(key) for key in keys]]), []).append(named)
    return by_name


def _pooled(repeats: Sequence[Result]) -> Result:
    for one, other in combinations(repeats, 2):
        if names := changed(one.versions, other.versions):
            raise InputError(
                f"One side has {one.name} with two builds of {names[0]}: {one.versions[names[0]]} and "
                f"{other.versions[names[0]]}. Give each side a folder with one build."
            )
    return pooled(repeats)
