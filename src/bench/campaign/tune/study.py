"""Try points until the budget is nearly spent, and then measure the finalists again."""

import time
from collections.abc import Sequence

from bench.campaign.admit import expected_seconds
from bench.campaign.plan import Planned
from bench.campaign.run import Campaign
from bench.campaign.tune.goal import Goal
from bench.campaign.tune.search import Search
from bench.console import say
from bench.results.folder import CaseFolder, read_all
from bench.results.schema import Result
from bench.tracking.tracker import Tracker

_GUESSED_RATE = 20_000


class Study:
    """`campaign` holds every point of the grid, as a case of one trial. Only some of them are run."""

    def __init__(self, campaign: Campaign, goal: Goal, rounds: int, tracker: Tracker, started: float) -> None:
        self._campaign, self._goal, self._rounds, self._tracker = campaign, goal, rounds, tracker
        self._points = [planned for planned in campaign.cases if not planned.skipped]
        self._deadline = started + goal.budget_seconds
        self._seconds_each: list[float] = []
        self._searched: dict[int, tuple[CaseFolder, Result]] = {}

    def search(self) -> None:
        search = Search([(p.result.loader, p.result.varied) for p in self._points], self._campaign.settings.seed)
        earlier = self._campaign.folders.earlier()
        for index, planned in enumerate(self._points):
            if planned.result.key in earlier and earlier[planned.result.key][1].status == "ok":
                self._searched[index] = earlier[planned.result.key]
                search.tell(index, self._goal.score(self._searched[index][1]))
        at_once = self._points[0].case.hardware.max_jobs if self._points[0].on_slurm else 1
        while search.untried:
            finals = min(self._goal.finalists * self._rounds * self._cost / at_once, self._goal.budget_seconds / 2)
            if self._searched and self._left < self._cost + finals:
                break
            chosen = [search.ask() for _ in range(min(at_once, len(search.untried)))]
            for index, case in zip(chosen, self._run([self._points[index] for index in chosen]).items(), strict=True):
                self._searched[index] = case
                search.tell(index, self._goal.score(case[1]))
        if search.untried:
            whole = (len(self._points) + self._goal.finalists * self._rounds) * self._cost / at_once
            say(f"Tried {len(self._searched)} of {len(self._points)} points. All would take about {whole:.0f} s.")

    def finals(self) -> None:
        """In turns, so that drift in the machine hits all alike. The trial that chose a finalist does not count."""
        allowed = [index for index, (_, result) in self._searched.items() if self._goal.allows(result)]
        allowed.sort(key=lambda index: -self._searched[index][1].metrics["samples_per_sec"])
        affordable = int(self._left / self._cost / min(2, self._rounds))
        chosen = allowed[: max(1, min(self._goal.finalists, affordable))]
        for turn in range(self._rounds if chosen else 0):
            if self._left < self._cost * (1 if self._points[0].on_slurm else len(chosen)):
                break
            say(f"Measuring the finalists again, round {turn + 1} of {self._rounds}")
            self._run([self._points[index].with_seed(self._campaign.settings.seed + turn + 1) for index in chosen])

    def _run(self, cases: Sequence[Planned]) -> dict[CaseFolder, Result]:
        started = time.monotonic()
        part = self._campaign.part(cases)
        part.prepare_for_measuring()
        self._deadline += time.monotonic() - started  # Converting is not searching.
        folders = part.run(on_start=self._tracker.connect, on_end=self._tracker.log)
        results = read_all(folders)
        if part.runnable:
            spans = [result.ended - result.started for result in results.values() if result.started and result.ended]
            # On SLURM the wait counts too. Here, the first case's wait for the imports does not come again.
            self._seconds_each += [time.monotonic() - started] if cases[0].on_slurm else [span + 0.5 for span in spans]
        return results

    @property
    def _left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def _cost(self) -> float:
        if self._seconds_each:
            return sum(self._seconds_each) / len(self._seconds_each)
        return expected_seconds(self._points[0].case, _GUESSED_RATE)
