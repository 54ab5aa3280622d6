"""The one estimator, behind every figure, interval, tie and verdict.

Noise is proportional, so all of it works on logarithms. A case's figure is the geometric mean of its trials, and its
interval is Student's. Two cases are compared by Student's t too, within rounds if they took turns.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri, stdtr, stdtrit  # The distributions, without the slow import of scipy.stats.

type Floats = NDArray[np.float64]
type Positions = NDArray[np.intp]

LEAD = 1.15  # A lead of this size must not stay hidden in a tie.
LEAST_ROUNDS, MOST_ROUNDS = 3, 10  # For a case that is measured until sure.

_RISK = 0.05  # That an interval misses the truth.
_RISK_OF_A_LEAD = 0.04  # It is lower, because drift and unequal noise add to it.
_BORROWED_FREEDOM = 8  # The weight of the other cases' noise, in degrees of freedom.
_ALMOST_SURE = 0.999
_MOST_LEADERS = 32  # In a longer tie, cases are compared only with so many of the best.
_ERRORS_TO_SETTLE = 2.5
_TRIALS_FOR_UNKNOWN_NOISE, _MOST_ADVISED_TRIALS = 5, 100
_LEAST_VARIANCE = 1e-18
_LARGEST_LOG = 300  # The exponential of much more overflows a float.


class Estimate(NamedTuple):
    """A figure, its interval, and the standard error of its logarithm. With a single trial, those are unknown."""

    value: float
    low: float = 0
    high: float = math.inf
    error: float = math.inf

    @property
    def has_interval(self) -> bool:
        return self.error < math.inf

    def trials_to_resolve(self, share: float, n_trials: int) -> int:
        """About how many trials, in place of `n_trials`, would narrow the interval to this share on either side."""
        if not self.has_interval:
            return _TRIALS_FOR_UNKNOWN_NOISE
        needed = math.ceil(n_trials * (_ERRORS_TO_SETTLE * self.error / share) ** 2)
        return max(2 * n_trials, min(needed, _MOST_ADVISED_TRIALS))


def centre(values: Sequence[float]) -> float:
    """The geometric mean. It is taken around the first value, so that equal values give exactly that."""
    return values[0] * statistics.geometric_mean([value / values[0] for value in values])


def estimate(values: Sequence[float], *, until_sure: bool = False) -> Estimate:
    """One case's figure. `until_sure` allows for trials that stop once this interval gives an answer."""
    if len(values) < 2:
        return Estimate(values[0])
    error = np.log(values).std(ddof=1) / np.sqrt(len(values))
    margin = error * _critical(len(values) - 1, _RISK * _share_of_risk(len(values), until_sure))
    return _around(centre(values), margin, margin, error)


@dataclass(frozen=True)
class Series:
    """A figure of each of a case's trials, of which more is better, and the rounds in which they ran.

    `once` is the share of the figure that was measured a single time for all trials, and what that was, as for a
    conversion. Its noise is unknown, so a lead must hold even if it was off by a tenth.
    """

    values: Sequence[float]
    rounds: Sequence[str | None]
    once: tuple[float, object] = (0, None)


class _Noise(NamedTuple):
    """For each of some pairs of cases: their gap, the variance of a trial, and the number of trials on a side."""

    gap: Floats
    variance: Floats
    freedom: Floats
    n_trials: Floats


class _Gaps(NamedTuple):
    """For each of some pairs of cases, how far the first is ahead of the second, in logarithms.

    `least` and `most` differ if one has trials from rounds that the other missed. One is then the gap between their
    figures, and the other that within the rounds which they share. A verdict must hold for both.
    """

    least: Floats
    most: Floats
    error: Floats
    freedom: Floats
    share_of_risk: Floats


class Comparison:
    """Cases that can be compared, by their positions. `until_sure` allows for a look after each round.

    A few trials say little of the noise of two cases. So that is averaged with the typical noise of all cases.
    """

    def __init__(self, cases: Sequence[Series], *, until_sure: bool = False) -> None:
        self._until_sure = until_sure
        self._figures = [centre(case.values) for case in cases]
        self._means = np.log(self._figures)
        self._order = np.argsort(-self._means, kind="stable")
        self.by_turns = _took_turns([case.rounds for case in cases])
        self._logs = _table_of_logs(cases, by_round=self.by_turns)
        self._doubts = np.array([case.once[0] / 10 for case in cases])
        sources: dict[object, int] = {}
        self._sources = np.array([sources.setdefault(case.once[1], len(sources)) for case in cases])

        _, variances, freedom, _ = self._own_noise(self._order[:-1], self._order[1:])
        known = freedom > 0
        # The median of a variance lies below its true value, by a factor that its degrees of freedom give.
        unbiased = variances[known] * freedom[known] / chdtri(freedom[known], 0.5)
        self._typical = float(np.median(unbiased)) if known.any() else 0
        self._borrowed = min(_BORROWED_FREEDOM, freedom.sum() - freedom.max(initial=0))

    def ratio(self, first: int, second: int, n_ratios: int = 1) -> Estimate:
        """The first's figure over the second's. The intervals of `n_ratios` of them hold together."""
        value, gaps = self._figures[first] / self._figures[second], self._gaps(np.array(first), np.array(second))
        if not gaps.freedom:
            return Estimate(value)
        margin = gaps.error * _critical(gaps.freedom, _RISK * gaps.share_of_risk / n_ratios)
        gap = self._means[first] - self._means[second]
        return _around(value, gap - gaps.least + margin, gaps.most - gap + margin, gaps.error)

    def tiers(self) -> list[list[int]]:
        """The cases that share each rank, the best first.

        A case that is clearly ahead of each of the rest has a rank to itself. Otherwise the rank goes to the longest
        run of cases in which none is clearly ahead of another, with Bonferroni's correction for its pairs. If no case
        has a second trial, the noise is unknown, and only the order is left.
        """
        if self._logs.shape[1] < 2:
            return [[position] for position in self._order.tolist()]
        tiers: list[list[int]] = []
        left = self._order
        while len(left):
            chances = self._chances(left[:_MOST_LEADERS, None], left[None, :])
            least_chances = np.minimum.accumulate(chances.min(axis=0))
            lengths = np.arange(1, len(left) + 1)
            are_alike = least_chances * lengths * (lengths - 1) / 2 > _RISK_OF_A_LEAD
            not_behind = lengths[chances[0] > _RISK_OF_A_LEAD]  # The best is among them.
            length = lengths[are_alike].max(initial=1) if len(not_behind) > 1 else 1
            if length == 1 and not tiers:  # No case wins while a noisy one further down could be ahead of it.
                length = not_behind.max()
            tiers.append(left[:length].tolist())
            left = left[length:]
        return tiers

    def most_lead(self, tie: Sequence[int]) -> float:
        """The most by which any one of these cases could be ahead of all the others, as a ratio."""
        members = np.array(tie)
        first, second = members[:, None], members[None, :_MOST_LEADERS]
        gaps = self._gaps(first, second)
        if not gaps.freedom.all():
            return math.inf
        bounds = gaps.most + gaps.error * _critical(gaps.freedom, _RISK * gaps.share_of_risk / (len(tie) - 1))
        return float(np.exp(min(_LARGEST_LOG, np.where(first == second, np.inf, bounds).min(axis=1).max())))

    def _chances(self, first: Positions, second: Positions) -> Floats:
        """For each pair, how often equal cases would be as far apart. It is 1 or more unless the first is ahead."""
        gaps = self._gaps(first, second)
        doubt = (self._doubts[first] + self._doubts[second]) * (self._sources[first] != self._sources[second])
        chances: Floats = 2 * stdtr(np.maximum(1, gaps.freedom), (doubt - gaps.least) / gaps.error)
        return np.where(gaps.freedom > 0, chances / gaps.share_of_risk, 1)

    def _gaps(self, first: Positions, second: Positions) -> _Gaps:
        shared_gap, own, own_freedom, n_trials = self._own_noise(first, second)
        freedom = own_freedom + self._borrowed
        # Two steady cases get no more noise from a wild one than the spread of their own trials leaves room for.
        _, spread, known, _ = self._noise_without_rounds(first, second)
        most = np.where(known > 0, spread * known / chdtri(np.maximum(1, known), _ALMOST_SURE), np.inf)
        blended = (own_freedom * own + self._borrowed * np.minimum(self._typical, most)) / np.maximum(1, freedom)
        error = np.sqrt(np.maximum(blended, _LEAST_VARIANCE) * 2 / n_trials)
        gap = self._means[first] - self._means[second]
        share = _share_of_risk(n_trials, self._until_sure)
        return _Gaps(np.minimum(gap, shared_gap), np.maximum(gap, shared_gap), error, freedom, share)

    def _own_noise(self, first: Positions, second: Positions) -> _Noise:
        if not self.by_turns:
            return self._noise_without_rounds(first, second)
        count, gap, squares = _moments(self._logs[first] - self._logs[second])
        return _Noise(gap, squares / 2 / (count - 1), count - 1, count)

    def _noise_without_rounds(self, first: Positions, second: Positions) -> _Noise:
        counts, means, squares = _moments(self._logs)
        freedom = counts[first] + counts[second] - 2
        variance = (squares[first] + squares[second]) / np.maximum(1, freedom)
        return _Noise(means[first] - means[second], variance, freedom, 2 / (1 / counts[first] + 1 / counts[second]))


def _took_turns(rounds_of_cases: Sequence[Sequence[str | None]]) -> bool:
    """Whether all their trials ran in rounds, of which they share two or more."""
    own = [set(rounds) for rounds in rounds_of_cases]
    has_one_in_each = all(
        len(names - {None}) == len(rounds) for names, rounds in zip(own, rounds_of_cases, strict=True)
    )
    return has_one_in_each and len(set.intersection(*own)) > 1


def _table_of_logs(cases: Sequence[Series], *, by_round: bool) -> Floats:
    """A row for each case, and a column for each round, or else for each trial. A missing one is NaN."""
    columns: dict[object, int] = {}
    places = [
        [columns.setdefault(key, len(columns)) for key in (case.rounds if by_round else range(len(case.values)))]
        for case in cases
    ]
    logs = np.full((len(cases), len(columns)), np.nan)
    for row, own, case in zip(logs, places, cases, strict=True):
        row[own] = np.log(case.values)
    return logs


def _moments(values: Floats) -> tuple[Floats, Floats, Floats]:
    """Along the last axis, and without NaN: the count, the mean, and the sum of squared deviations."""
    count = (~np.isnan(values)).sum(axis=-1)
    mean = np.nansum(values, axis=-1) / count
    return count, mean, np.nansum((values - mean[..., None]) ** 2, axis=-1)


def _share_of_risk(n_trials: Floats | int, until_sure: bool) -> Floats:
    """Each look at the trials is another chance to err. So early looks get little of the risk, and the last most."""
    return np.minimum(1, n_trials / MOST_ROUNDS) ** 2.5 if until_sure else np.ones_like(n_trials, float)


def _critical(freedom: Floats | int, risk: Floats) -> Floats:
    """The value that Student's t exceeds, on either side, with this risk."""
    value: Floats = stdtrit(freedom, 1 - risk / 2)
    return value


def _around(value: float, below: Floats, above: Floats, error: Floats) -> Estimate:
    low, high = (value * math.exp(min(float(shift), _LARGEST_LOG)) for shift in (-below, above))
    return Estimate(value, low, high, float(error))
