"""What a set of results says: which case to choose, how sure that is, and whether converting pays."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench.report.formatting import CONDITIONS, FIGURES, listed, rate, unshared_conditions
from bench.report.ranking import by_rate
from bench.results.finals import fold_finals
from bench.results.folder import CaseFolder
from bench.results.schema import Result
from bench.results.settings import renamed
from bench.results.stats import tied

MIN_MIXING = 0.8
_MOST_EPOCH_REPEAT = 0.5


@dataclass(frozen=True)
class Answer:
    text: str
    best: Result | None = None

    @property
    def command(self) -> str:
        return shlex.join(["bench", *self.best.arguments]) if self.best else ""


class Findings:
    """`allows` narrows the choice of an answer, as a search's cap on memory does."""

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
        # Of a search that had finals, only a finalist can win.
        searches = {result.campaign for result in self.cases.values() if result.repeat_of}
        self._contenders = {r.id for r in self.measured if allows(r) and (r.repeat_of or r.campaign not in searches)}

    @cached_property
    def groups(self) -> dict[str, list[Result]]:
        """Cases that can be ranked as one list, under what sets them apart. Largest first, and each fastest first."""
        groups: dict[str, list[Result]] = {}
        for result in self.measured:
            groups.setdefault(self.apart(result), []).append(result)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

    def apart(self, result: Result) -> str:
        return listed({name: describe(result) for name, describe in self._unshared.items()})

    def label(self, result: Result) -> str:
        """The name, with all that a rate must not stand without."""
        facts = filter(None, [result.conditions.store, result.conditions.layout, self.apart(result)])
        return f"{result.loader} {result.variation(besides='store')}".strip() + f" ({', '.join(facts)})"

    @cached_property
    def answers(self) -> list[Answer]:
        """One for each group."""
        answers = [self._answer(group) for group in self.groups.values()]
        if answers:
            return answers
        statuses = [result.status for result in self.cases.values()]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
        return [Answer(f"Nothing was measured ({counts}).")]

    def payback(self, result: Result) -> str:
        """The epochs after which converting has paid for itself, against the best case that needs no conversion."""
        if "conversion_seconds" not in result.metrics:
            return "no conversion"
        rival = self._best_in_place.get(self.apart(result))
        if rival is None:
            return "no case in place to compare with"
        saved = result.dataset.n_obs * (1 / rival.metrics["samples_per_sec"] - 1 / result.metrics["samples_per_sec"])
        return (
            f"{rate(result.metrics['conversion_seconds'] / saved)} epochs, against {rival.name}"
            if saved > 0
            else "never"
        )

    @cached_property
    def _best_in_place(self) -> dict[str, Result]:
        best = {}
        for name, group in self.groups.items():
            if in_place := [result for result in group if result.conditions.in_place]:
                best[name] = next(
                    (result for result in in_place if shuffles_well(result, self.min_mixing)), in_place[0]
                )
        return best

    def _answer(self, group: list[Result]) -> Answer:
        allowed = [result for result in group if result.id in self._contenders]
        if not allowed:
            return Answer("No case kept to the limits that it was given.")
        good = [result for result in allowed if shuffles_well(result, self.min_mixing)]
        best, *others = good or allowed
        figures = {name: form(best.metrics) for name, (metric, form) in FIGURES.items() if metric in best.metrics}
        details = listed({name: figures[name] for name in ("95% interval", "MB/s", "mixing") if name in figures})
        where = listed({name: describe(best) for name, describe in CONDITIONS.items()})
        where += f", store {best.conditions.store}, layout {best.conditions.layout}"
        speed = f"{figures['samples/s']} samples/s{f' ({details})' if details else ''}, with {where}"
        if not good:
            lead = (
                f"No case shuffles well (mixing of {self.min_mixing:g} or more, and new batches each epoch). "
                f"The fastest is {best.name}"
            )
        elif len(group) == 1:
            lead = f"{best.name} is the only case"
        else:
            lead = f"{best.name} is the fastest" + (" that still shuffles well" if "mixing" in best.metrics else "")
        return Answer(f"{lead}: {speed}. {_certainty(best, others)}".strip(), best)


def shuffles_well(result: Result, min_mixing: float) -> bool:
    """Reading a pre-shuffled store in order mixes well, but gives the same batches each epoch."""
    repeats = result.metrics.get("epoch_repeat", 0) > _MOST_EPOCH_REPEAT or not result.config["shuffle"]
    return not min_mixing or (result.metrics.get("mixing", 1) >= min_mixing and not repeats)


def _certainty(best: Result, others: Sequence[Result]) -> str:
    caveat = " It has warnings." * bool(best.warnings)
    if len(best.trials) < 2 or (others and len(others[0].trials) < 2):
        return "With a single trial, the noise is unknown." + caveat
    if not others:
        return caveat
    if ties := [other for other in others if tied(best.rates, other.rates)]:
        return (
            f"It is within the noise of {ties[0].name}"
            + (f" and {len(ties) - 1} more." if len(ties) > 1 else ".")
            + caveat
        )
    ratio = best.metrics["samples_per_sec"] / others[0].metrics["samples_per_sec"]
    return (
        f"That is {ratio:.{2 if ratio < 2 else 1}f} times the next, {others[0].name} ({others[0].conditions.store}, "
        f"{others[0].conditions.layout}), and beyond the noise." + caveat
    )
