"""The interface that the local runner and the SLURM runner share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from bench.plan import Plan, PlannedCase
from bench.results.folder import CaseFolder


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
