"""What a set of results says: which case to choose, how sure that is, and whether converting pays."""

import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench.report.formatting import CONDITIONS, METRIC_COLUMNS, listed, rate, unshared_conditions
from bench.report.ranking import by_rate
from bench.results.finals import fold_finals
from bench.results.folder import CaseFolder
from bench.results.schema import Result
from bench.results.settings import renamed
from bench.results.stats import tied

MIN_MIXING = 0.8  # From benchmarks/enough_mixing.py.
_MOST_EPOCH_REPEAT = 0.5


@dataclass(frozen=True)
class Answer:
    """A few sentences on which case to choose, and that case, if there is one."""

    text: str
    best: Result | None = None

    @property
    def command(self) -> str:
        return shlex.join(["bench", *self.best.arguments]) if self.best else ""


class Findings:
    """A set of results, sorted into groups that can be compared, with an answer for each group.

    `allows` says which cases may be an answer. A search uses it for its cap on memory.

    Attributes
    ----------
    cases
        Every case by its folder, named by the settings that vary among them.
    measured
        The cases that are ok, fastest first.
    """

    def __init__(
        self,
        cases: Mapping[CaseFolder, Result],
        min_mixing: float = MIN_MIXING,
        allows: Callable[[Result], bool] = lambda _: True,
    ) -> None:
        cases = fold_finals(cases)
        self.cases = dict(zip(cases, renamed(list(cases.values())), strict=True))
        self.min_mixing = min_mixing
        self.measured = by_rate([result for result in self.cases.values() if result.status == "ok"])
        self._unshared = unshared_conditions(self.measured)
        self._contender_ids = {result.id for result in self.measured if allows(result)}
        # In a search that had finals, only a finalist can win.
        campaigns_with_finals = {result.campaign for result in self.cases.values() if result.repeat_of}
        for result in self.measured:
            if result.campaign in campaigns_with_finals and not result.repeat_of:
                self._contender_ids.discard(result.id)

    @cached_property
    def groups(self) -> dict[str, list[Result]]:
        """The cases that share all their conditions, fastest first, by `group_of`. The largest group comes first."""
        groups: dict[str, list[Result]] = {}
        for result in self.measured:
            groups.setdefault(self.group_of(result), []).append(result)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

    def group_of(self, result: Result) -> str:
        """The conditions that set a case's group apart, such as "cache cold". Empty if there is only one group."""
        return listed({name: describe(result) for name, describe in self._unshared.items()})

    def label(self, result: Result) -> str:
        """A case's name, followed by its store, layout and group, without which its rate would mislead."""
        name = f"{result.loader} {result.variation(besides='store', with_job='job' not in self._unshared)}".strip()
        facts = [result.conditions.store, result.conditions.layout, self.group_of(result)]
        return f"{name} ({', '.join(fact for fact in facts if fact)})"

    @cached_property
    def answers(self) -> list[Answer]:
        """An answer for each group, or a single one that says that nothing was measured."""
        if self.groups:
            return [self._answer(group) for group in self.groups.values()]
        statuses = Counter(result.outcome for result in self.cases.values())
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
        return [Answer(f"Nothing was measured ({counts}).")]

    def payback(self, result: Result) -> str:
        """The epochs after which converting has paid for itself, against the best case that needs no conversion."""
        if "conversion_seconds" not in result.metrics:
            return "no conversion"
        rival = self._best_in_place.get(self.group_of(result))
        if rival is None:
            return "no case in place to compare with"
        seconds_saved_per_row = 1 / rival.metrics["samples_per_sec"] - 1 / result.metrics["samples_per_sec"]
        seconds_saved_per_epoch = result.dataset.epoch_rows * seconds_saved_per_row
        if seconds_saved_per_epoch <= 0:
            return "never"
        epochs = result.metrics["conversion_seconds"] / seconds_saved_per_epoch
        return f"{rate(epochs)} epochs, against {rival.name}"

    @cached_property
    def _best_in_place(self) -> dict[str, Result]:
        """Each group's fastest case that reads the source where it lies, and shuffles well if any does."""
        best = {}
        for name, group in self.groups.items():
            in_place = [result for result in group if result.conditions.in_place]
            good = [result for result in in_place if shuffles_well(result, self.min_mixing)]
            if in_place:
                best[name] = (good or in_place)[0]
        return best

    def _answer(self, group: list[Result]) -> Answer:
        allowed = [result for result in group if result.id in self._contender_ids]
        if not allowed:
            return Answer("No case kept to the limits that it was given.")
        good = [result for result in allowed if shuffles_well(result, self.min_mixing)]
        best, *others = good or allowed
        if not good:
            lead = (
                f"No case shuffles well (mixing of {self.min_mixing:g} or more, and new batches each epoch). "
                f"The fastest is {best.name}"
            )
        elif len(group) == 1:
            lead = f"{best.name} is the only case"
        elif "mixing" in best.metrics:
            lead = f"{best.name} is the fastest that still shuffles well"
        else:
            lead = f"{best.name} is the fastest"
        certainty = _certainty(best, others)
        if best.warnings:
            certainty += " It has warnings."
        return Answer(f"{lead}: {_rate_and_conditions(best)}. {certainty}".strip(), best)


def shuffles_well(result: Result, min_mixing: float) -> bool:
    """Whether a case mixes its rows, and makes new batches each epoch. A `min_mixing` of 0 accepts any order.

    Mixing alone is not enough: a pre-shuffled store that is read in order mixes well, but repeats its batches.
    """
    if not min_mixing:
        return True
    repeats_batches = result.metrics.get("epoch_repeat", 0) > _MOST_EPOCH_REPEAT or not result.config["shuffle"]
    return result.metrics.get("mixing", 1) >= min_mixing and not repeats_batches


def _rate_and_conditions(result: Result) -> str:
    """Such as "510 samples/s (mixing 0.98), with data ..., store zarr, layout sparse"."""
    speed = f"{rate(result.metrics['samples_per_sec'])} samples/s"
    cells = {name: METRIC_COLUMNS[name].cell(result) for name in ("95% interval", "MB/s", "mixing")}
    details = listed({name: cell for name, cell in cells.items() if cell})
    if details:
        speed += f" ({details})"
    conditions = listed({name: describe(result) for name, describe in CONDITIONS.items()})
    return f"{speed}, with {conditions}, store {result.conditions.store}, layout {result.conditions.layout}"


def _certainty(best: Result, others: Sequence[Result]) -> str:
    """A sentence on whether the best case's lead over the others, which come fastest first, is more than noise."""
    if len(best.trials) < 2 or (others and len(others[0].trials) < 2):
        return "With a single trial, the noise is unknown."
    if not others:
        return ""
    ties = [other for other in others if tied(best.rates, other.rates)]
    if len(ties) == 1:
        return f"It is within the noise of {ties[0].name}."
    if ties:
        return f"It is within the noise of {ties[0].name} and {len(ties) - 1} more."
    runner_up = others[0]
    ratio = best.metrics["samples_per_sec"] / runner_up.metrics["samples_per_sec"]
    decimals = 2 if ratio < 2 else 1
    return (
        f"That is {ratio:.{decimals}f} times the next, {runner_up.name} ({runner_up.conditions.store}, "
        f"{runner_up.conditions.layout}), and beyond the noise."
    )
