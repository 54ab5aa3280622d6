"""A set of results, made ready to show: pooled, named, and sorted into groups that can be compared."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from bench.results.claims import MIN_MIXING, has_short_window, shuffle_fault
from bench.results.folder import CaseFolder
from bench.results.identity import (
    Identity,
    differing,
    listed,
    renamed,
    told_apart,
    worth_saying,
)
from bench.results.metrics import pooled
from bench.results.ranking import NOT_A_FINALIST, WINDOW_TOO_SHORT, Group
from bench.results.schema import Result, grouped


class Findings:
    """`bars` gives any reason of the caller's why a case may have no rank, as for a search's cap on memory.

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
    campaigns
        The name of each campaign, by its id.
    """

    def __init__(
        self,
        cases: Mapping[CaseFolder, Result],
        min_mixing: float = MIN_MIXING,
        bars: Callable[[Result], str] = lambda _: "",
    ) -> None:
        cases = fold_finals(cases)
        self.unpooled = _named(cases)
        joined = pool_campaigns(cases)
        self.cases = self.unpooled if len(joined) == len(cases) else _named(joined)
        self.min_mixing = min_mixing
        self.measured = sorted(
            (result for result in self.cases.values() if result.status == "ok"),
            key=lambda result: -result.metrics["samples_per_sec"],
        )
        self.unshared = differing(self.measured)
        self.campaigns = _campaign_names(cases)
        self._bars = bars
        self._searches = {result.campaign for result in self.cases.values() if result.repeat_of}

    @cached_property
    def groups(self) -> list[Group]:
        """The largest comes first."""
        return self._groups()

    @cached_property
    def across_batch_sizes(self) -> list[Group]:
        """A group for each set of cases that differ in their batch size, and in no other condition."""
        groups = self._groups(besides="batch") if "batch" in self.unshared else []
        return [group for group in groups if "batch" in differing(group.cases)]

    @property
    def unsure(self) -> set[str]:
        """The keys of the cases whose further trials could change an answer."""
        return {result.key for group in (*self.groups, *self.across_batch_sizes) for result in group.unsure}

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

    def _groups(self, besides: str = "") -> list[Group]:
        alike = grouped(self.measured, lambda result: Identity.of(result).to_rank(besides))
        return sorted((self._group(own, besides) for own in alike.values()), key=lambda group: -len(group.cases))

    def _group(self, alike: Sequence[Result], besides: str) -> Group:
        barred = {result.id: self._reason_to_bar(result) for result in alike}
        faults = {result.id: shuffle_fault(result, self.min_mixing) for result in alike}
        return Group(
            title=listed({name: describe(alike[0]) for name, describe in self.unshared.items() if name != besides}),
            cases=told_apart(_without_shared_settings(alike), self.campaigns),
            barred={key: reason for key, reason in barred.items() if reason},
            shuffle_faults={key: fault for key, fault in faults.items() if fault},
            is_search=alike[0].campaign in self._searches,
        )

    def _reason_to_bar(self, result: Result) -> str:
        if has_short_window(result):
            return WINDOW_TOO_SHORT
        if reason := self._bars(result):
            return reason
        return NOT_A_FINALIST if result.campaign in self._searches and not result.repeat_of else ""


def _campaign_names(cases: Mapping[CaseFolder, Result]) -> dict[str, str]:
    """A campaign goes by its folder, or by its id if another has a folder of that name."""
    folders = {result.campaign: folder for folder, result in cases.items()}
    names = {campaign: folder.campaign_name for campaign, folder in folders.items()}
    counts = Counter(names.values())
    return {campaign: name if name and counts[name] == 1 else campaign for campaign, name in names.items()}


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


def pool_campaigns(cases: Mapping[CaseFolder, Result]) -> dict[CaseFolder, Result]:
    """Make one case of those that several campaigns measured alike, with the same code. It takes the first's folder.

    A search's cases are left alone, since they were chosen for their rates.
    """
    searches = {result.campaign for result in cases.values() if result.repeat_of}
    folders = [folder for folder, result in cases.items() if result.status == "ok" and result.campaign not in searches]
    alike = grouped(folders, lambda folder: Identity.of(cases[folder]).to_pool())
    left = dict(cases)
    for first, *others in alike.values():
        if others and len({cases[folder].campaign for folder in (first, *others)}) == 1 + len(others):
            left[first] = pooled([cases[first], *(left.pop(folder) for folder in others)])
    return left


def fold_finals(cases: Mapping[CaseFolder, Result]) -> dict[CaseFolder, Result]:
    """Make one case of each finalist, from its repeats alone. Other cases stay as they are.

    The trial that chose a finalist may have been lucky, so it is left out. The pooled result takes its folder, its
    name and its config, and keeps `repeat_of`, which marks it as a finalist.
    """
    keys = {(result.campaign, result.key) for result in cases.values()}
    repeats: dict[tuple[str, str | None], list[Result]] = {}
    folded = {}
    for folder, result in cases.items():
        if (result.campaign, result.repeat_of) in keys:
            repeats.setdefault((result.campaign, result.repeat_of), []).append(result)
        else:
            folded[folder] = result
    for folder, result in folded.items():
        finals = repeats.get((result.campaign, result.key))
        if finals:
            finals.sort(key=lambda final: final.config["seed"])
            # The search itself added repeats=1, which the command to run the case again should not have.
            arguments = [argument for argument in result.arguments if argument != "repeats=1"]
            identity = {"key": result.key, "varied": result.varied, "config": result.config, "arguments": arguments}
            folded[folder] = pooled(list(map(_with_round, finals))).model_copy(update=identity)
    return folded


def _with_round(final: Result) -> Result:
    """Each round of finals has a seed of its own."""
    name = f"{final.campaign}/seed{final.config['seed']}"
    return final.model_copy(update={"trials": [trial.model_copy(update={"round": name}) for trial in final.trials]})
