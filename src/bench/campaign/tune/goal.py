"""What a search is after, and what it may spend."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from bench.config import Amount, Duration, Positive
from bench.results.claims import has_model_limit, has_short_window, shuffle_fault
from bench.results.ranking import speed
from bench.results.schema import Result
from bench.watch import BUSY_WAIT_SHARE

_PENALTY = 30  # More than the logarithms of any two speeds differ.


@dataclass(frozen=True)
class Goal:
    budget_seconds: Duration
    min_mixing: Annotated[Amount, Field(le=1)]
    max_memory_mb: Duration | None
    finalists: Positive

    def allows(self, result: Result) -> bool:
        if result.status != "ok" or shuffle_fault(result, self.min_mixing) or has_short_window(result):
            return False
        return self.fits_in_memory(result)

    def fits_in_memory(self, result: Result) -> bool:
        return self.max_memory_mb is None or result.metrics.get("peak_memory_mb", math.inf) <= self.max_memory_mb

    def score(self, result: Result) -> float:
        """Any allowed case beats any other. Among the others, nearer the limits is better, to lead the search back."""
        if self.allows(result):
            # Once the model is busy, the rates differ only by noise, and a case is better if it uses less CPU.
            bonus = 1 + 1 / (1 + result.metrics["busy_cpus"]) if is_judged_by_cost(result) else 0
            return math.log(speed(result)) + bonus
        if result.status != "ok":
            return -3 * _PENALTY
        memory_over = max(0, result.metrics.get("peak_memory_mb", 0) / (self.max_memory_mb or math.inf) - 1)
        mixing_short = max(0, self.min_mixing - result.metrics.get("mixing", 1))
        return -_PENALTY - min(_PENALTY, memory_over + mixing_short)


def seems_busy(result: Result) -> bool:
    """Whether the model waited little in a point's one trial. That steers the search, and only the finals judge."""
    return has_model_limit(result) and result.metrics["wait_share"] <= BUSY_WAIT_SHARE


def is_judged_by_cost(result: Result) -> bool:
    """Whether more speed would gain nothing. With `epochs` it always could, in converting and in the first epoch."""
    return seems_busy(result) and "job_seconds" not in result.metrics
