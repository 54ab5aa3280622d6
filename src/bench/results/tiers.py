"""Which cases tie. Rates are compared on a log scale, since their noise is proportional.

A tier is the longest run of cases, from the fastest down, in which none differs from the mean of the others. That is
Student's t, with Bonferroni's correction for the length of the run. A few trials say little of one case's noise, so
the cases share an estimate of it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc, stdtrit  # The F and t distributions, without the slow import of scipy.stats.

type Rates = Sequence[float]
type Floats = NDArray[np.float64]

_FALSE_SPLIT_RATE = 0.035  # With the errors of the next one, under 5% of all sets of equal cases are split.
_FALSELY_NOISY_RATE = 0.01
_LEAST_VARIANCE = 1e-18


@dataclass(frozen=True)
class Levels:
    """Each case's mean log rate, the variance of that mean, and the degrees of freedom of the variances."""

    means: Floats
    variances: Floats
    freedom: int

    def tiers(self) -> list[list[int]]:
        """The positions of the cases in each tier, the fastest first. With no repeats, the noise is unknown."""
        left = np.argsort(-self.means, kind="stable")
        if not self.freedom:
            return [[position] for position in left.tolist()]
        tiers = []
        while len(left):
            length = next(length for length in range(self._reach(left), 0, -1) if self._are_alike(left[:length]))
            tiers.append(left[:length].tolist())
            left = left[length:]
        return tiers

    def margin(self, first: int, second: int) -> float:
        """How many times as fast one of two cases must be, for the pair not to tie."""
        return float(np.exp(self._critical(2) * np.sqrt(self.variances[first] + self.variances[second])))

    def _reach(self, fastest_first: NDArray[np.intp]) -> int:
        """A length that no tier exceeds, which spares a large grid most of the tests."""
        means, errors = self.means[fastest_first], np.sqrt(self.variances[fastest_first])
        widest_gaps = self._critical(len(means)) * (errors + errors[0])
        return int(np.flatnonzero(means[0] - means <= widest_gaps)[-1]) + 1

    def _are_alike(self, positions: NDArray[np.intp]) -> bool:
        if len(positions) == 1:
            return True
        means, weights = self.means[positions], 1 / self.variances[positions]
        weights_of_others = weights.sum() - weights
        deviations = means - (np.dot(weights, means) - weights * means) / weights_of_others
        errors = np.sqrt(1 / weights + 1 / weights_of_others)
        return bool((np.abs(deviations) <= self._critical(len(positions)) * errors).all())

    def _critical(self, n_cases: int) -> float:
        n_tests = n_cases if n_cases > 2 else 1  # Two cases differ from each other by the same.
        return float(stdtrit(self.freedom, 1 - _FALSE_SPLIT_RATE / 2 / n_tests))


def levels_of(cases: Sequence[Rates], *, paired: bool) -> Levels:
    """With `paired`, the cases' trials are from the same rounds, and what a round did to all of them is no noise.

    A case's noise is the shared one, or halfway to its own if that is more. A case that is clearly noisier than the
    rest has only its own, and no part in the shared one, or it would make all the others tie.
    """
    logs = [np.log(rates) for rates in cases]
    means, counts = np.array([own.mean() for own in logs]), np.array([len(own) for own in logs])
    if not (counts > 1).any():
        return Levels(means, np.zeros(len(cases)), 0)
    paired = paired and len(cases) > 1
    deviations = np.zeros((len(cases), counts.max()))
    for row, own in zip(deviations, logs, strict=True):
        row[: len(own)] = own - own.mean()

    steady = counts > 1
    while True:
        squares, shared, freedom = _noise(deviations, counts, steady, paired=paired)
        noisiest = int(np.argmax(np.where(steady, squares / np.maximum(1, counts - 1), -1)))
        rest = steady & (np.arange(len(cases)) != noisiest)
        if rest.sum() < 2:
            break
        squares_of_rest, noise_of_rest, freedom_of_rest = _noise(deviations, counts, rest, paired=paired)
        own_freedom = counts[noisiest] - 1
        # The rest's mean in each round, from which its trials are counted, is noisy too.
        expected = noise_of_rest * (1 + paired / rest.sum())
        chance = fdtrc(own_freedom, freedom_of_rest, squares_of_rest[noisiest] / own_freedom / expected)
        if chance * steady.sum() > _FALSELY_NOISY_RATE:
            break
        steady = rest
    own = squares / np.maximum(1, counts - 1)
    if paired:  # A steady case is part of each round's mean, which hides some of its noise.
        own[steady] *= steady.sum() / (steady.sum() - 1)
    variances = np.maximum(shared, np.where(steady, (shared + own) / 2, own))
    return Levels(means, variances / counts, freedom)


def ranks_of[T](tiers: Iterable[Sequence[T]]) -> dict[T, str]:
    """Each member's rank, such as 1, 2=, 2= and 4."""
    ranks: dict[T, str] = {}
    for tier in tiers:
        ranks |= dict.fromkeys(tier, f"{len(ranks) + 1}{'=' if len(tier) > 1 else ''}")
    return ranks


def tied(first: Rates, second: Rates) -> bool:
    """Whether two cases would share a rank if there were no others, and they had not taken turns."""
    return len(levels_of([first, second], paired=False).tiers()) == 1


def _noise(
    deviations: Floats, counts: NDArray[np.intp], chosen: NDArray[np.bool_], *, paired: bool
) -> tuple[Floats, float, int]:
    """Each case's sum of squared residuals, and the variance that the chosen ones share with its degrees of freedom."""
    residuals = deviations - deviations[chosen].mean(axis=0) if paired else deviations
    squares = (residuals**2).sum(axis=1)
    freedom = int((counts[chosen] - 1).sum() - paired * (deviations.shape[1] - 1))
    return squares, max(_LEAST_VARIANCE, float(squares[chosen].sum()) / freedom), freedom
