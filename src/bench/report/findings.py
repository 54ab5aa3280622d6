"""A set of results, made ready to show: pooled, named, and sorted into groups that can be compared."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from bench.report.groups import NOT_A_FINALIST, WINDOW_TOO_SHORT, Group
from bench.results.claims import MIN_MIXING, has_short_window, shuffle_fault
from bench.results.comparable import conditions_of, differing, listed, worth_saying
from bench.results.folder import CaseFolder
from bench.results.pooling import fold_finals, pool_campaigns, with_contents
from bench.results.schema import Result
from bench.results.settings import renamed, told_apart


class Findings:
    """`allows` says which cases may have a rank. A search uses it for its cap on memory.

    Attributes
    ----------
    unpooled
        Every case by its folder, named by the settings that vary among them.
    cases
        The same, but a case that several campaigns measured comes once, with all its trials.
    measured
        The `cases` that are ok, fastest first.
    unshared
        The conditions that differ among them, with how each is written.
    """

    def __init__(
        self,
        cases: Mapping[CaseFolder, Result],
        min_mixing: float = MIN_MIXING,
        allows: Callable[[Result], bool] = lambda _: True,
    ) -> None:
        cases = fold_finals(with_contents(cases))
        self.unpooled = _named(cases)
        pooled = pool_campaigns(cases)
        self.cases = self.unpooled if len(pooled) == len(cases) else _named(pooled)
        self.min_mixing = min_mixing
        self.measured = sorted(
            (result for result in self.cases.values() if result.status == "ok"),
            key=lambda result: -result.metrics["samples_per_sec"],
        )
        self.unshared = differing(self.measured)
        self._allows = allows
        self._searches = {result.campaign for result in self.cases.values() if result.repeat_of}

    @cached_property
    def groups(self) -> list[Group]:
        """The largest comes first."""
        alike: dict[tuple[str, ...], list[Result]] = {}
        for result in self.measured:
            alike.setdefault(conditions_of(result), []).append(result)
        return sorted(map(self._group, alike.values()), key=lambda group: -len(group.cases))

    @property
    def unmeasured(self) -> list[Result]:
        return [result for result in self.cases.values() if result.status != "ok"]

    @property
    def shared(self) -> str:
        """The conditions that all cases share, such as "device CPU, batch 1024"."""
        return listed(worth_saying(self.measured[0], besides=self.unshared)) if self.measured else ""

    def group_of(self, result: Result) -> Group:
        return self._placed[result.id][0]

    def name(self, result: Result) -> str:
        """A name that sets any case apart from all the others."""
        if result.status != "ok":
            return result.name
        group, named = self._placed[result.id]
        return f"{named.name} ({group.title})" if group.title else named.name

    def label(self, result: Result, *, with_group: bool = True) -> str:
        """A case's short name, with its store and its layout unless all cases have the same."""
        group, named = self._placed[result.id]
        facts = [getattr(result.conditions, fact) for fact in self._facts_that_differ]
        if with_group and group.title:
            facts.append(group.title)
        name = f"{named.loader} {named.variation(besides='store')}".strip()
        return f"{name} ({', '.join(facts)})" if facts else name

    @cached_property
    def _facts_that_differ(self) -> list[str]:
        return [
            fact
            for fact in ("store", "layout")
            if len({getattr(result.conditions, fact) for result in self.measured}) > 1
        ]

    @cached_property
    def _placed(self) -> dict[str, tuple[Group, Result]]:
        """By a case's id, its group and the case as it is named there."""
        return {result.id: (group, result) for group in self.groups for result in group.cases}

    def _group(self, alike: Sequence[Result]) -> Group:
        barred = {result.id: self._reason_to_bar(result) for result in alike}
        faults = {result.id: shuffle_fault(result, self.min_mixing) for result in alike}
        return Group(
            title=listed({name: describe(alike[0]) for name, describe in self.unshared.items()}),
            cases=told_apart(_without_shared_settings(alike)),
            barred={key: reason for key, reason in barred.items() if reason},
            shuffle_faults={key: fault for key, fault in faults.items() if fault},
            is_search=alike[0].campaign in self._searches,
        )

    def _reason_to_bar(self, result: Result) -> str:
        if has_short_window(result):
            return WINDOW_TOO_SHORT
        if not self._allows(result):
            return "outside the limits"
        return NOT_A_FINALIST if result.campaign in self._searches and not result.repeat_of else ""


def _named(cases: Mapping[CaseFolder, Result]) -> dict[CaseFolder, Result]:
    return dict(zip(cases, renamed(list(cases.values())), strict=True))


def _without_shared_settings(alike: Sequence[Result]) -> list[Result]:
    """A setting that all of a group's cases share stays in a name only if it is the loader's or the store's own."""
    keys = {key for result in alike for key in result.varied if not key.startswith(("loader.", "store"))}
    shared = {key for key in keys if len({repr(result.varied.get(key)) for result in alike}) == 1}
    return [
        result.model_copy(update={"varied": {key: value for key, value in result.varied.items() if key not in shared}})
        for result in alike
    ]
