"""The order of comparable cases. The answers, the tables, the figures and further rounds all go by it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from bench.results.claims import has_model_limit, has_unsure_waiting, keeps_model_busy, needs_of
from bench.results.estimator import LEAD, LEAST_ROUNDS, Comparison, Estimate, Series
from bench.results.metrics import has_job_time, jobs_of
from bench.results.schema import Result

WINDOW_TOO_SHORT = "window too short"
NOT_A_FINALIST = "not a finalist"
NEAR_THE_FASTEST = 0.9  # A case with a lower share of that rate slows the model itself, however little it waits.


def speed(result: Result) -> float:
    """What a case is ranked by: its rate, or with `epochs` the inverse of the time of its job."""
    metrics = result.metrics
    return 1 / metrics["job_seconds"] if "job_seconds" in metrics else metrics["samples_per_sec"]


def comparison_of(cases: Sequence[Result], epochs: int | None = None) -> Comparison:
    """Of their rates, or of how quickly they do a job of so many epochs."""

    def series(result: Result) -> Series:
        rounds = [trial.round for trial in result.trials]
        if not epochs:
            return Series(result.rates, rounds)
        jobs = jobs_of(result, epochs)
        converting = jobs[0].converting  # It is the same for the cases that share a store.
        return Series([1 / sum(job) for job in jobs], rounds, once=(converting / sum(jobs[0]), converting))

    # More rounds are run only for the figure by which the cases rank. Another is looked at once, unless there were any.
    is_ranked_by = epochs == cases[0].config["epochs"]
    until_sure = any(case.until_sure and (is_ranked_by or len(case.trials) > LEAST_ROUNDS) for case in cases)
    return Comparison(list(map(series, cases)), until_sure=until_sure)


class Race:
    """One or more cases in the order of their rates, or of their times for a job of so many epochs."""

    def __init__(self, cases: Sequence[Result], epochs: int | None = None) -> None:
        self.epochs = epochs
        self._cases = cases
        self._places = {result.id: place for place, result in enumerate(cases)}
        self._comparison = comparison_of(cases, epochs)

    @cached_property
    def tiers(self) -> list[list[Result]]:
        return [[self._cases[place] for place in tier] for tier in self._comparison.tiers()]

    @property
    def leaders(self) -> list[Result]:
        return self.tiers[0]

    @property
    def lacks_repeats(self) -> bool:
        """With a single trial of each case the noise is unknown, and their order shows nothing."""
        return len(self._cases) > 1 and all(len(result.trials) == 1 for result in self._cases)

    @cached_property
    def most_lead(self) -> float:
        """How many times as fast as all the others one of several leaders could be."""
        return self._comparison.most_lead([self._places[result.id] for result in self.leaders])

    @property
    def is_open(self) -> bool:
        """Whether it takes more trials to tell who leads."""
        return self.lacks_repeats or (len(self.leaders) > 1 and self.most_lead >= LEAD)

    @property
    def contenders(self) -> list[Result]:
        """The cases of an open race that are worth more trials: the leaders, and any that could be near them."""
        if not self.is_open:
            return []
        behind = [result for tier in self.tiers[1:] for result in tier]
        return [*self.leaders, *(case for case in behind if self.ratio(case, self.leaders[0]).high > 1 / LEAD)]

    def ratio(self, first: Result, second: Result) -> Estimate:
        return self._comparison.ratio(self._places[first.id], self._places[second.id])

    def ties(self, first: Result, second: Result) -> bool:
        """Whether two of the cases share a rank, or nothing is known of their noise."""
        tiers = [{result.id for result in tier} for tier in self.tiers]
        return self.lacks_repeats or any({first.id, second.id} <= tier for tier in tiers)


@dataclass(frozen=True)
class Group:
    """Cases that ran under the same conditions.

    Attributes
    ----------
    title
        The conditions that set the group apart, such as "cache cold". It is empty if there is no other group.
    cases
        The highest rate first, and named without the settings that make up those conditions.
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
    def eligible(self) -> list[Result]:
        """The cases that have a rank, the highest rate first."""
        allowed = [result for result in self.cases if result.id not in self.barred]
        return [result for result in allowed if result.id not in self.shuffle_faults] or allowed

    @property
    def has_job_times(self) -> bool:
        return all(map(has_job_time, self.cases))

    @cached_property
    def epochs(self) -> int | None:
        """The length of the job by whose time the cases are ranked, if they are."""
        return self.cases[0].config["epochs"] if self.has_job_times else None

    @cached_property
    def busy(self) -> list[Result]:
        """The cases that rank by their cost, the cheapest first. They keep the model busy, and speed gains nothing."""
        if self.epochs or not self.eligible:
            return []
        least_rate = NEAR_THE_FASTEST * self.eligible[0].metrics["samples_per_sec"]
        as_fast = [result for result in self.eligible if result.metrics["samples_per_sec"] >= least_rate]
        return _cheapest_first(filter(keeps_model_busy, as_fast))

    @cached_property
    def race(self) -> Race:
        """Of all the cases that have a rank. There must be one."""
        return Race(self.eligible, self.epochs)

    @cached_property
    def tiers(self) -> list[list[Result]]:
        """The cases that share each rank. Those that keep the model busy tie if a job would need the same for them."""
        if not self.eligible:
            return []
        if self.epochs and all(map(has_model_limit, self.eligible)):
            return list(map(_cheapest_first, self.race.tiers))
        busy = {result.id for result in self.busy}
        others = [[result for result in tier if result.id not in busy] for tier in self.race.tiers]
        return [*(list(alike) for _, alike in groupby(self.busy, needs_of)), *filter(None, others)]

    @cached_property
    def ranked(self) -> list[Result]:
        return [result for tier in self.tiers for result in tier]

    @cached_property
    def ranks(self) -> dict[str, str]:
        """By a case's id."""
        return ranks_of([result.id for result in tier] for tier in self.tiers)

    @cached_property
    def rows(self) -> list[Result]:
        """All cases as a table lists them: by rank, with those that have none where their speed puts them."""
        by_rank, busy = iter(self.ranked), {result.id for result in self.busy}
        by_speed = sorted(self.cases, key=speed, reverse=True) if self.epochs else self.cases
        in_order = sorted(by_speed, key=lambda result: result.id not in busy)
        return [next(by_rank) if result.id in self.ranks else result for result in in_order]

    @property
    def unsure(self) -> list[Result]:
        """The cases whose further trials could change the answer."""
        contenders = self.race.contenders if self.eligible and not self.busy else []
        return [*contenders, *filter(has_unsure_waiting, self.eligible)]

    def ties(self, first: Result, second: Result, epochs: int | None = None) -> bool:
        """Whether any two cases are within each other's noise, in their rates or in a job of so many epochs."""
        if epochs == self.epochs and first.id in self.ranks and second.id in self.ranks:
            return self.race.ties(first, second)
        return Race([first, second], epochs).ties(first, second)

    def note(self, result: Result) -> str:
        """What is held against a case, or nothing."""
        barred = self.barred.get(result.id, "")
        return barred if barred == WINDOW_TOO_SHORT else self.shuffle_faults.get(result.id, barred)


def ranks_of[T](tiers: Iterable[Sequence[T]]) -> dict[T, str]:
    """Each member's rank, such as 1, 2=, 2= and 4."""
    ranks: dict[T, str] = {}
    for tier in tiers:
        ranks |= dict.fromkeys(tier, f"{len(ranks) + 1}{'=' if len(tier) > 1 else ''}")
    return ranks


def _cheapest_first(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: (needs_of(result), result.metrics["busy_cpus"]))
