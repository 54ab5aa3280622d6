"""The order of comparable cases. The answer, the tables and the figures all take their ranks from here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from bench.results.claims import at_the_limit
from bench.results.needs import needs_of
from bench.results.schema import Result, took_turns
from bench.results.tiers import Levels, levels_of, ranks_of, tied

WINDOW_TOO_SHORT = "window too short"
NOT_A_FINALIST = "not a finalist"


@dataclass(frozen=True)
class Group:
    """Cases that ran under the same conditions.

    Attributes
    ----------
    title
        The conditions that set the group apart, such as "cache cold". It is empty if there is no other group.
    cases
        Fastest first, and named without the settings that make up those conditions.
    barred
        By a case's id, why it can have no rank.
    shuffle_faults
        By a case's id, how it shuffles badly. Such a case has a rank only if no other could have one.
    is_search
        Whether `bench tune` chose the cases.
    """

    title: str
    cases: Sequence[Result]
    barred: Mapping[str, str]
    shuffle_faults: Mapping[str, str]
    is_search: bool = False

    @cached_property
    def busy(self) -> list[Result]:
        """The cases with a rank that keep the model busy, the cheapest first. More speed would gain them nothing."""
        return at_the_limit(self._eligible)

    @cached_property
    def ranked(self) -> list[Result]:
        """The cases that have a rank. The first is the group's answer."""
        return [result for tier in self.tiers for result in tier]

    @cached_property
    def rows(self) -> list[Result]:
        """All cases as a table lists them: by rank, with those that have none where their rates put them."""
        by_rank = iter(self.ranked)
        return [next(by_rank) if result.id in self.ranks else result for result in self._busy_first(self.cases)]

    def _busy_first(self, cases: Sequence[Result]) -> list[Result]:
        busy = {result.id for result in self.busy}
        return [*self.busy, *(result for result in cases if result.id not in busy)]

    @cached_property
    def _eligible(self) -> list[Result]:
        allowed = [result for result in self.cases if result.id not in self.barred]
        return [result for result in allowed if result.id not in self.shuffle_faults] or allowed

    @cached_property
    def tiers(self) -> list[list[Result]]:
        """The cases that share each rank. Those that keep the model busy tie if a job would need the same for them."""
        by_rate = [[self._by_rate[place] for place in sorted(tier)] for tier in self._levels.tiers()]
        return [*(list(alike) for _, alike in groupby(self.busy, needs_of)), *by_rate]

    def ties(self, first: Result, second: Result) -> bool:
        """The ranking decides, if it has both."""
        if first.id in self.ranks and second.id in self.ranks:
            return self.ranks[first.id] == self.ranks[second.id]
        return tied(first.rates, second.rates)

    def margin(self, first: Result, second: Result) -> float:
        """How many times as fast one of two cases that are ranked by their rates must be, for them not to tie."""
        return self._levels.margin(self._by_rate.index(first), self._by_rate.index(second))

    @cached_property
    def _by_rate(self) -> list[Result]:
        return self._busy_first(self._eligible)[len(self.busy) :]

    @cached_property
    def _levels(self) -> Levels:
        return levels_of([result.rates for result in self._by_rate], paired=took_turns(self._by_rate))

    @cached_property
    def ranks(self) -> dict[str, str]:
        """By a case's id, such as 1, 2=, 2= and 4."""
        return ranks_of([result.id for result in tier] for tier in self.tiers)

    def note(self, result: Result) -> str:
        """What is held against a case, or nothing."""
        barred = self.barred.get(result.id, "")
        return barred if barred == WINDOW_TOO_SHORT else self.shuffle_faults.get(result.id, barred)
