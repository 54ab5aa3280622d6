"""What a search is after and may spend, and what it gained over each loader's defaults, which it measures first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from bench.campaign.composer import CaseConfig, Composer
from bench.campaign.expand import expand, read_grid
from bench.campaign.overrides import key_of
from bench.config import Amount, Duration, Positive
from bench.report.formatting import speed_in_words, times
from bench.results.claims import has_model_limit, has_short_window, keeps_model_busy, shuffle_fault
from bench.results.findings import Findings
from bench.results.ranking import NOT_A_FINALIST, speed
from bench.results.schema import Result, as_typed, by_loader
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


class Defaults:
    """A loader's defaults are its points without the settings of loaders and stores that the search chooses.

    A setting that the user gave a single value is not the search's to choose.
    """

    def __init__(self, composer: Composer, typed: Sequence[str]) -> None:
        self._composer = composer
        self._fixed = {key for key, axis in read_grid(composer, typed).items() if len(axis.values) == 1}

    def configs(self, grid: Sequence[CaseConfig]) -> list[CaseConfig]:
        commands = {tuple(given for given in config.overrides if not self._is_searched(given)): None for config in grid}
        return [config for command in commands for config in expand(self._composer, command)]

    def include(self, result: Result) -> bool:
        return not any(map(self._is_searched, result.arguments))

    def _is_searched(self, override: str) -> bool:
        key = key_of(override)
        return (key == "store" or key.startswith(("loader.", "store."))) and key not in self._fixed


def gains(findings: Findings, points: Sequence[Result], defaults: Defaults) -> Iterator[str]:
    """A few sentences for each loader: what the search gained over its defaults, and which values it never tried."""
    ran = {result.key: result for result in findings.cases.values() if result.status != "skipped"}
    for loader, own in by_loader(points).items():
        tried = [point for point in own if point.key in ran]
        if not tried:
            yield f"{loader}: never tried, so it may be the fastest. Raise tune.budget_seconds."
            continue
        sentences = [f"{loader}: tried {len(tried)} of {len(own)} points."]
        if at_defaults := next((ran[point.key] for point in tried if defaults.include(point)), None):
            sentences.append(_gain(findings, at_defaults))
        if untried := _untried_values(own, tried):
            sentences.append(f"Never tried: {untried}.")
        yield " ".join(sentences)


def _gain(findings: Findings, at_defaults: Result) -> str:
    if at_defaults.status != "ok" or has_short_window(at_defaults):
        return "Its defaults gave no rate that can be trusted."
    group = findings.group_of(at_defaults)
    gave = f"Its defaults gave {speed_in_words(at_defaults)}"
    if (note := group.note(at_defaults)) not in ("", NOT_A_FINALIST):
        gave += f" ({note})"
    best = next((result for result in group.ranked if result.loader == at_defaults.loader), None)
    if best is None:
        return f"{gave}."
    if best.id == at_defaults.id:
        return f"{gave}, and the search found nothing better."
    if best in group.busy and keeps_model_busy(at_defaults):
        return f"{gave}, which keeps the model busy too."
    if min(len(best.trials), len(at_defaults.trials)) < 2:
        certainty = "by a single trial"
    else:
        certainty = "within the noise" if group.ties(best, at_defaults, group.epochs) else "beyond the noise"
    return f"{gave}, and its best {times(speed(best) / speed(at_defaults))} that speed ({certainty})."


def _untried_values(points: Sequence[Result], tried: Sequence[Result]) -> str:
    """Such as "chunk_size=64,1024 preload_nchunks=16"."""
    words = []
    for key in dict.fromkeys(key for point in points for key in point.varied):
        seen = {as_typed(point.varied.get(key)) for point in tried}
        values = dict.fromkeys(as_typed(point.varied.get(key)) for point in points)
        if untried := [value for value in values if value not in seen]:
            words.append(f"{key.removeprefix('loader.')}={','.join(untried)}")
    return " ".join(words)
