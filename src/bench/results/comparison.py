"""Match the cases of two sets of results, and judge each change of rate."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from bench.cells.errors import InputError
from bench.results.schema import Result
from bench.results.settings import VERSION, Settings, measured, renamed
from bench.results.stats import pooled
from bench.versions import changed

type Verdict = Literal["faster", "slower", "no clear difference"]
type ByName = dict[str, list[Result]]

BUILD = "hydra.job.env_set.PYTHONPATH"
_FALSE_ALARM_RATE = 0.05
_LARGEST_LOG = 700  # The exponential of much more overflows a float.


@dataclass(frozen=True)
class Change:
    """The new rate over the old. The interval is absent if neither side has a repeat."""

    ratio: float
    interval: tuple[float, float] | None

    @property
    def verdict(self) -> Verdict:
        if self.interval is None or self.interval[0] <= 1 <= self.interval[1]:
            return "no clear difference"
        return "faster" if self.ratio > 1 else "slower"

    def may_hide_regression(self, threshold: float) -> bool:
        """Whether it fell by more than `threshold`, amid so much noise that even half the rate would not have shown."""
        return self.interval is not None and self.ratio < 1 - threshold and self.interval[0] < self.ratio / 2

    def is_regression(self, threshold: float) -> bool:
        """Whether it is significantly slower, and by more than `threshold`, a share of the old rate."""
        return self.verdict == "slower" and self.ratio < 1 - threshold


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


def changes(pairs: Sequence[tuple[Sequence[float], Sequence[float]]], *, paired: bool = False) -> list[Change]:
    """The change in each case, given the rates of its old trials and of its new ones.

    The test is Student's t on log rates, with Bonferroni's correction, so the intervals hold for all cases together.
    If the sides took turns, it is `paired` by rounds. Otherwise it pools their variance, which gives four degrees of
    freedom at three repeats, where Welch's test may have two and little power. With few trials, a case can look steady
    by chance. So the test uses at least the median variance of all cases.
    """
    logs = [(np.log(old), np.log(new)) for old, new in pairs]
    noises = [_paired_noise(old, new) if paired else _pooled_noise(old, new) for old, new in logs]
    known_variances = [variance for variance, freedom in noises if freedom]
    least_variance = statistics.median(known_variances) if known_variances else 0
    judged = []
    for (old, new), (variance, freedom) in zip(logs, noises, strict=True):
        shift = new.mean() - old.mean()
        interval = None
        if freedom:
            standard_error = np.sqrt(max(variance, least_variance) * (1 / len(old) + 1 / len(new)))
            quantile = 1 - _FALSE_ALARM_RATE / 2 / len(known_variances)
            margin = standard_error * stdtrit(freedom, quantile)  # The quantile of Student's t.
            interval = float(np.exp(shift - margin)), float(np.exp(min(shift + margin, _LARGEST_LOG)))
        judged.append(Change(float(np.exp(shift)), interval))
    return judged


def _pooled_noise(old: NDArray[np.float64], new: NDArray[np.float64]) -> tuple[float, int]:
    """The variance of a trial, from within the two sides, and its degrees of freedom."""
    freedom = len(old) + len(new) - 2
    return float((len(old) * old.var() + len(new) * new.var()) / max(1, freedom)), freedom


def _paired_noise(old: NDArray[np.float64], new: NDArray[np.float64]) -> tuple[float, int]:
    """The same from the differences within rounds, each of which has the noise of two trials."""
    freedom = len(old) - 1
    return float(len(old) * (new - old).var() / 2 / max(1, freedom)), freedom
