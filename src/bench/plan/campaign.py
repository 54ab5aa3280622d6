"""A campaign's plan as plain data, what a runner is, and the rounds in which it gives the cases their turns.

`campaign.planning` makes a plan. Cases take turns so that a drift of the machine hits them all alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bench.cells.listing import digest
from bench.config import Settings
from bench.plan.case import Case
from bench.results.estimator import LEAST_ROUNDS
from bench.results.findings import Findings
from bench.results.folder import CaseFolder, read_all
from bench.results.schema import Result, Status
from bench.writers.cache import Recipe

type RunnerName = Literal["local", "slurm"]


@dataclass(frozen=True)
class Resources:
    """What a SLURM job asks for: CPUs for each task, and memory for each node if SLURM manages that."""

    cpus: int
    mem_gb: int | None
    minutes: int


@dataclass(frozen=True, eq=False)
class PlannedCase:
    """A case, and where and how it is to run.

    Attributes
    ----------
    config, hydra
        The resolved config that its job gets, and Hydra's own settings for that job.
    result
        What is known before it runs. It is queued, unless planning has ended it by skipping it.
    number, subdir
        Its `hydra.job.num`, and its folder within the campaign's.
    kept
        Whether a resumed campaign leaves it alone, because it is ok or because its job is still alive.
    launcher_settings, resources
        For SLURM: what the user set under `hydra.launcher`, and what the job asks for.
    """

    case: Case
    config: dict[str, Any]
    hydra: dict[str, Any]
    result: Result
    runner: RunnerName
    number: int = 0
    subdir: Path = Path()
    kept: bool = False
    launcher_settings: dict[str, Any] = field(default_factory=dict)
    resources: Resources | None = None

    @property
    def will_run(self) -> bool:
        return not self.kept and self.result.state == "queued"

    @property
    def least_trials(self) -> int:
        return self.case.settings.repeats or LEAST_ROUNDS

    def ended_as(self, status: Status, reason: str) -> "PlannedCase":
        return replace(self, result=self.result.ended_as(status, reason))


@dataclass(frozen=True)
class Plan:
    """The cases of one command, checked and ready to run.

    Attributes
    ----------
    root, root_is_fixed
        The campaign's folder. Unless it is fixed, it gets a suffix if another campaign has taken its name.
    earlier_ids
        The ids of the results that the folder held when the plan was made.
    live_jobs
        The SLURM jobs of an earlier command in that folder that are still queued or running.
    """

    cases: tuple[PlannedCase, ...]
    root: Path
    root_is_fixed: bool
    earlier_ids: frozenset[str] = frozenset()
    live_jobs: tuple[str, ...] = ()

    @property
    def settings(self) -> Settings:
        """For those that cannot be swept, such as `dry_run`, and so are the same in every case."""
        return self.cases[0].case.settings

    def folder(self, planned: PlannedCase) -> CaseFolder:
        return CaseFolder(self.root / planned.subdir)

    def to_run(self, runner: RunnerName | None = None) -> list[PlannedCase]:
        return [planned for planned in self.cases if planned.will_run and runner in (None, planned.runner)]

    def to_prepare(self, runner: RunnerName | None = None) -> list[PlannedCase]:
        """One case for each store that must be written first."""
        if not self.to_run(runner):
            return []
        # Looking for a store means checking the size of all its files, so cases that share one look only once.
        first_to_ask: dict[str, PlannedCase] = {}
        for planned in self.to_run():
            config = planned.config
            data = planned.case.data
            stored_as = data.converts, data.opens_atlas, data.columns, data.outline.cut
            asked = digest(config["dataset"], config["store"], config["data_dir"], stored_as)
            first_to_ask.setdefault(asked, planned)
        # Different settings may still come to the same store, as two labels of one dataset do.
        first_to_need: dict[tuple[Path, str], PlannedCase] = {}
        for planned in first_to_ask.values():
            if missing := planned.case.data.missing():
                first_to_need.setdefault((planned.case.data.cache.root, missing[-1].name), planned)
        return [planned for planned in first_to_need.values() if runner in (None, planned.runner)]


def recipes_of(cases: list[PlannedCase]) -> list[Recipe]:
    """Everything that must be written for these cases, once each."""
    return list({recipe.name: recipe for planned in cases for recipe in planned.case.data.missing()}.values())


def bytes_to_write(cases: list[PlannedCase]) -> int:
    return sum(recipe.estimated_bytes for recipe in recipes_of(cases))


class Runner(ABC):
    """Runs those cases of a plan that name it. One campaign may have cases for both runners."""

    @abstractmethod
    def check(self, cases: Sequence[PlannedCase]) -> list[PlannedCase]:
        """Return the cases, with those that cannot run here skipped. Raise `InputError` if a setting is wrong."""

    @abstractmethod
    def describe(self, plan: Plan, *, measuring: bool) -> list[str]:
        """What a dry run shows of this runner's work. Without `measuring`, only the preparing of the data."""

    @abstractmethod
    def prepare(self, plan: Plan) -> str | None:
        """Write the missing data and nothing else, for `bench prepare`. Returns the problem, if a job had one."""

    @abstractmethod
    def start(self, plan: Plan) -> None:
        """Set the work going, and return at once. The cases' folders exist by now."""

    @abstractmethod
    def finish(self, plan: Plan) -> Iterator[CaseFolder]:
        """See the cases through, and yield each as it ends. Nothing is measured on this machine during a yield."""

    @abstractmethod
    def cancel(self, plan: Plan) -> None:
        """Stop whatever would otherwise outlive this process."""


class Round(NamedTuple):
    """A turn for each of these cases. If they are `settled`, that turn runs no trial, and only ends the case."""

    number: int
    folders: list[CaseFolder]
    settled: bool = False


def in_order[T](cases: Sequence[T], round_number: int) -> list[T]:
    """Each round starts a third further down the list, so in three rounds a case runs early, midway and late."""
    start = round_number * max(1, round(len(cases) / 3)) % max(1, len(cases))
    return [*cases[start:], *cases[:start]]


def rounds(folders: Sequence[CaseFolder], others: Sequence[CaseFolder] = ()) -> Iterator[Round]:
    """The rounds until all these cases have ended. `others` are the rest of their campaign.

    A round is for the cases with the fewest trials, so a resumed campaign first completes the round that was cut short.
    """
    while waiting := {folder: folder.read() for folder in folders if not folder.ended}:
        counts = {len(result.trials) for result in waiting.values()}
        number = min(counts)
        if number >= LEAST_ROUNDS and len(counts) == 1 and (settled := _settle(waiting, [*folders, *others])):
            yield Round(number, settled, settled=True)
        else:
            due = [folder for folder in in_order(list(waiting), number) if len(waiting[folder].trials) == number]
            yield Round(number, due)


def _settle(waiting: Mapping[CaseFolder, Result], campaign: Sequence[CaseFolder]) -> list[CaseFolder]:
    """Mark the cases that are measured until sure and now are, and return them."""
    open_ended = {folder: result for folder, result in waiting.items() if result.config["repeats"] is None}
    if not open_ended:
        return []
    so_far = {folder: case.ended_as("ok", None) for folder, case in read_all(campaign).items() if case.metrics}
    unsure = Findings(so_far).unsure
    settled = [folder for folder, result in open_ended.items() if result.key not in unsure]
    for folder in settled:
        folder.save_progress(waiting[folder].model_copy(update={"settled": True}))
    return settled
