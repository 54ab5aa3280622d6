"""Match the cases of two sets of results, and judge each change of rate."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from bench.results.schema import Result
from bench.results.settings import measured, renamed
from bench.results.stats import pooled

type Verdict = Literal["faster", "slower", "no clear difference"]

_FALSE_ALARMS = 0.05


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

    def is_regression(self, threshold: float) -> bool:
        return self.verdict == "slower" and self.ratio < 1 - threshold


def match(old: Sequence[Result], new: Sequence[Result]) -> list[tuple[Result | None, Result | None]]:
    """By the loader, and the settings that vary within either side. Any other that differs is the change."""
    keys: dict[str, set[str]] = {}
    for result in (*renamed(old), *renamed(new)):
        keys.setdefault(result.loader, set()).update(result.varied)
    sides: dict[str, tuple[list[Result], list[Result]]] = {}
    for side, results in enumerate((old, new)):
        for result in results:
            settings = measured(result)
            named = result.model_copy(
                update={"varied": {key: settings.get(key) for key in sorted(keys[result.loader])}}
            )
            sides.setdefault(named.name, ([], []))[side].append(named)
    return [(pooled(before) if before else None, pooled(after) if after else None) for before, after in sides.values()]


def changes(pairs: Sequence[tuple[Sequence[float], Sequence[float]]]) -> list[Change]:
    """Student's t on log rates, with Bonferroni's correction, so that the intervals hold for all cases together.

    Pooling the two sides' variance gives four degrees of freedom at three repeats, where Welch's test may have two and
    little power. Three repeats can agree by luck, so no case counts as quieter than the median case.
    """
    logs = [(np.log(old), np.log(new)) for old, new in pairs]
    freedoms = [len(old) + len(new) - 2 for old, new in logs]
    variances = [
        (len(old) * old.var() + len(new) * new.var()) / max(1, df)
        for (old, new), df in zip(logs, freedoms, strict=True)
    ]
    testable = [variance for variance, freedom in zip(variances, freedoms, strict=True) if freedom]
    least = statistics.median(testable) if testable else 0
    found = []
    for (old, new), variance, freedom in zip(logs, variances, freedoms, strict=True):
        shift, interval = new.mean() - old.mean(), None
        if freedom:
            error = np.sqrt(max(variance, least) * (1 / len(old) + 1 / len(new)))
            margin = error * stdtrit(freedom, 1 - _FALSE_ALARMS / 2 / len(testable))
            interval = float(np.exp(shift - margin)), float(np.exp(min(shift + margin, 700)))
        found.append(Change(float(np.exp(shift)), interval))
    return found
