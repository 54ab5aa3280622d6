"""What a search is after, and what it may spend."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from bench.results.claims import has_short_window, keeps_model_busy, shuffle_fault
from bench.results.schema import Result
from bench.validation import Amount, Duration, Positive

_PENALTY = 30  # More than the logarithms of any two rates differ.


@dataclass(frozen=True)
class Goal:
    budget_seconds: Duration
    min_mixing: Annotated[Amount, Field(le=1)]
    max_memory_mb: Duration | None
    finalists: Positive

    def allows(self, result: Result) -> bool:
        if result.status != "ok" or shuffle_fault(result, self.min_mixing) or has_short_window(result):
            return False
        return self.max_memory_mb is None or result.metrics.get("peak_memory_mb", math.inf) <= self.max_memory_mb

    def score(self, result: Result) -> float:
        """Any allowed case beats any other. Among the others, nearer the limits is better, to lead the search back."""
        if self.allows(result):
            # Once the model is busy, the rates differ only by noise, and a case is better if it uses less CPU.
            bonus = 1 + 1 / (1 + result.metrics["busy_cpus"]) if keeps_model_busy(result) else 0
            return math.log(result.metrics["samples_per_sec"]) + bonus
        if result.status != "ok":
            return -3 * _PENALTY
        memory_over = max(0, result.metrics.get("peak_memory_mb", 0) / (self.max_memory_mb or math.inf) - 1)
        mixing_short = max(0, self.min_mixing - result.metrics.get("mixing", 1))
        return -_PENALTY - min(_PENALTY, memory_over + mixing_short)
