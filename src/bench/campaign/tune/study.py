"""Try points of a grid until the budget is nearly spent, and then measure the finalists again.

Optuna chooses the points. It learns from results alone, so the results are all the state there is.
"""

import statistics
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from bench.campaign.folders import earlier_cases
from bench.campaign.local import write_stores
from bench.campaign.overrides import key_of
from bench.campaign.planning import GUESSED_SAMPLES_PER_SEC, Runners, plan_in_folder
from bench.campaign.run import run_plan
from bench.campaign.tune.goal import Goal, is_judged_by_cost, seems_busy
from bench.cells.listing import digest
from bench.plan.campaign import Plan, PlannedCase, in_order
from bench.report.formatting import plural
from bench.results.claims import needs_of
from bench.results.estimator import LEAST_ROUNDS, MOST_ROUNDS
from bench.results.findings import Findings
from bench.results.identity import variant_key
from bench.results.ranking import NEAR_THE_FASTEST, speed
from bench.results.schema import Result, grouped
from bench.system.console import say
from bench.tracking.tracker import Tracker
from bench.watch import BUSY_WAIT_SHARE

type Picks = Callable[[Result], bool]

_SECONDS_BETWEEN_CASES = 0.5
_STEPS_FOR_CPUS = 2  # About how many cases it takes to find a finalist's fewest CPUs.
_RANDOM_POINTS = 4


class Study:
    """`grid` holds every point, as a case of one trial. Each step plans and runs a few of them in the grid's folder.

    The finalists are measured again `rounds` times, or with None until sure. `deadline` is a time of `time.monotonic`.
    """

    def __init__(
        self, grid: Plan, runners: Runners, tracker: Tracker, goal: Goal, rounds: int | None, deadline: float
    ) -> None:
        self.root = grid.root
        self._root_is_fixed = grid.root_is_fixed
        self._runners = runners
        self._tracker = tracker
        self._goal = goal
        self._rounds, self._until_sure = rounds or LEAST_ROUNDS, rounds is None
        self._deadline = deadline
        self._seed = grid.settings.seed
        self._points = [planned for planned in grid.cases if planned.result.status != "skipped"]
        self._keys = {planned.result.key for planned in grid.cases}
        self._on_slurm = self._points[0].runner == "slurm"
        self._results: dict[int, Result] = {}  # By the point's position in `_points`.
        self._seconds_of_steps: list[float] = []

    def search(self, first: Picks) -> None:
        """The points that `first` picks come before any other, and may use the time that is kept for the finals."""
        search = Search([(point.result.loader, point.result.varied) for point in self._points], self._seed)
        self._results = self._earlier_results()
        for index, result in self._results.items():
            search.tell(index, self._goal.score(result))
        at_once = self._points[0].case.hardware.max_jobs
        n_finals = self._goal.finalists * (self._rounds + _STEPS_FOR_CPUS * self._points[0].case.has_step)
        while search.untried:
            chosen = [index for index in search.untried if first(self._points[index].result)][:at_once]
            kept_for_finals = min(n_finals * self._seconds_per_step / at_once, self._goal.budget_seconds / 2)
            if self._results and self._seconds_left < self._seconds_per_step + (0 if chosen else kept_for_finals):
                break
            chosen = chosen or [search.ask() for _ in range(min(at_once, len(search.untried)))]
            for index, result in zip(chosen, self._run([self._points[index] for index in chosen]), strict=True):
                self._results[index] = result
                search.tell(index, self._goal.score(result))
        if search.untried:
            whole = (len(self._points) + n_finals) * self._seconds_per_step / at_once
            say(f"Tried {len(self._results)} of {len(self._points)} points. All would take about {whole:.0f} s.")

    def measure_finalists(self, also: Picks) -> None:
        """In turns, so that drift in the machine hits all alike. The trial that chose a finalist does not count.

        A point of the leading loader that `also` picks joins them, if there is time. It also stands for any others that
        came to the same settings. With a training step, each goes in with the fewest CPUs with which it does as well.
        """
        allowed = [index for index, result in self._results.items() if self._goal.allows(result)]
        if not allowed:
            return
        allowed.sort(key=lambda index: -self._goal.score(self._results[index]))
        # Two points are alike if an automatic setting of one came to the value that the other was given.
        alike = grouped(allowed, lambda index: digest(self._results[index].parameters))
        allowed = [max(own, key=lambda index: also(self._points[index].result)) for own in alike.values()]
        affordable = int(self._seconds_left / self._seconds_per_step / min(2, self._rounds))
        points = [self._points[index] for index in allowed]
        leader, others = points[0].result.loader, points[self._goal.finalists :]
        joining = [point for point in others if point.result.loader == leader and also(point.result)]
        finalists = [*points[: self._goal.finalists], *joining][: max(1, affordable)]
        if finalists[0].case.has_step:
            results = {self._points[index].result.key: self._results[index] for index in allowed}
            fewer = [self._with_fewest_cpus(point, results[point.result.key]) for point in finalists]
            # The leader also goes in as it was, in case none of the others keeps the model busy a second time.
            has_fallback = fewer[0] is not finalists[0] and seems_busy(self._results[allowed[0]])
            finalists = [*fewer, finalists[0]] if has_fallback else fewer
        self._run_finals(finalists)

    def bars(self, result: Result) -> str:
        """Why a case in the search's folder may have no rank, or nothing."""
        if result.point not in self._keys:
            return "of an earlier search"
        return "" if self._goal.fits_in_memory(result) else "over the cap on memory"

    def _run_finals(self, finalists: Sequence[PlannedCase]) -> None:
        for turn in range(1, 1 + (MOST_ROUNDS if self._until_sure else self._rounds)):
            title = f"Measuring the finalists again, round {turn} of {self._rounds}"
            if turn > self._rounds:
                unsure = Findings(dict(earlier_cases(self.root).values()), self._goal.min_mixing, self.bars).unsure
                finalists = [finalist for finalist in finalists if finalist.result.key in unsure]
                title = f"Round {turn} of at most {MOST_ROUNDS}, for the finalists that are too close to call"
            steps = 1 if self._on_slurm else len(finalists)
            if not finalists or self._seconds_left < self._seconds_per_step * steps:
                return
            say(title)
            in_turn = in_order(finalists, turn - 1)
            self._run([_as_final(finalist, self._seed + turn, until_sure=self._until_sure) for finalist in in_turn])

    def note_untried_loaders(self) -> None:
        """Give each loader that never had a turn a skipped case, so that the table and the report name it."""
        tried = {self._points[index].result.loader for index in self._results}
        untried = {point.result.loader: point for point in reversed(self._points) if point.result.loader not in tried}
        reason = "The search's time ran out before this loader had a turn. Raise tune.budget_seconds."
        if untried:
            self._run([replace(point, result=point.result.ended_as("skipped", reason)) for point in untried.values()])

    def _with_fewest_cpus(self, point: PlannedCase, result: Result) -> PlannedCase:
        """Bisect, starting from as many CPUs as the point kept busy."""
        needs = needs_of(result)
        if needs.busy_cpus == needs.cpus and not seems_busy(result):
            return point
        best, too_few, enough = point, 0, needs.cpus
        cpus = min(needs.busy_cpus, enough - 1)
        while too_few < cpus < enough and self._seconds_left > self._seconds_per_step * (1 + self._rounds):
            say(f"Trying it with {plural(cpus, 'CPU')}")
            held = _with_cpus(point, cpus)
            [found] = self._run([held])
            if self._goal.allows(found) and _does_as_well(found, result) and needs_of(found).cpus == cpus:
                best, enough = held, cpus
            else:
                too_few = cpus
            cpus = (too_few + enough) // 2
        return best

    def _earlier_results(self) -> dict[int, Result]:
        """Those that a resumed search need not measure again."""
        earlier = earlier_cases(self.root) if self._root_is_fixed else {}
        done = {key: result for key, (_, result) in earlier.items() if result.status == "ok"}
        return {index: done[point.result.key] for index, point in enumerate(self._points) if point.result.key in done}

    def _run(self, cases: Sequence[PlannedCase]) -> list[Result]:
        started = time.monotonic()
        plan = write_stores(plan_in_folder(cases, self.root, self._runners, root_is_fixed=self._root_is_fixed))
        self._deadline += time.monotonic() - started  # Converting is not searching.
        plan = run_plan(plan, self._runners, self._tracker)
        self.root, self._root_is_fixed = plan.root, True
        results = [plan.folder(planned).read() for planned in plan.cases]
        if plan.to_run() and self._on_slurm:
            self._seconds_of_steps.append(time.monotonic() - started)  # The wait in the queue counts too.
        elif plan.to_run():  # From each case's own times, since the first one's wait for imports does not come again.
            spans = [result.ended - result.started for result in results if result.started and result.ended]
            self._seconds_of_steps += [span + _SECONDS_BETWEEN_CASES for span in spans]
        return results

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def _seconds_per_step(self) -> float:
        """A step is one case on this machine, or one job array on SLURM."""
        if self._seconds_of_steps:
            return statistics.fmean(self._seconds_of_steps)
        return self._points[0].case.trial_seconds(GUESSED_SAMPLES_PER_SEC)


class Search:
    """`points` are each a loader's name and its varied settings. The methods refer to a point by its position."""

    def __init__(self, points: Sequence[tuple[str, dict[str, Any]]], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        loaders = list(dict.fromkeys(loader for loader, _ in points))
        self.untried = list(range(len(points)))
        self._space: dict[str, BaseDistribution] = {"loader": CategoricalDistribution(loaders)}
        self._params: list[dict[str, Any]] = [{"loader": loader} for loader, _ in points]
        for loader, key in dict.fromkeys((loader, key) for loader, settings in points for key in settings):
            values = {index: settings.get(key) for index, (name, settings) in enumerate(points) if name == loader}
            self._add_dimension(f"{loader}/{key}", values)
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_POINTS, seed=seed)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def ask(self) -> int:
        """The untried point that is nearest to what Optuna suggests. A loader that has had no turn comes first."""
        trial = self._study.ask(self._space)
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # Only measured points may inform the search.
        suggested = trial.params
        had_a_turn = {params["loader"] for index, params in enumerate(self._params) if index not in self.untried}

        def distance(index: int) -> tuple[bool, bool, int]:
            params = self._params[index]
            steps = sum(_steps_between(value, suggested[name]) for name, value in params.items())
            return params["loader"] in had_a_turn, params["loader"] != suggested["loader"], steps

        chosen = min(self.untried, key=distance)
        self.untried.remove(chosen)
        return chosen

    def tell(self, index: int, score: float) -> None:
        if index in self.untried:
            self.untried.remove(index)
        params = self._params[index]
        distributions = {key: self._space[key] for key in params}
        self._study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))

    def _add_dimension(self, name: str, values: dict[int, Any]) -> None:
        """Numbers count by their rank and not by their size, since grids are geometric. Other values have no order."""
        if all(type(value) in (int, float) for value in values.values()):
            ascending = sorted(set(values.values()))
            self._space[name] = IntDistribution(0, len(ascending) - 1)
            for index, value in values.items():
                self._params[index][name] = ascending.index(value)
        else:
            self._space[name] = CategoricalDistribution(sorted(set(map(str, values.values()))))
            for index, value in values.items():
                self._params[index][name] = str(value)


def _does_as_well(result: Result, as_this: Result) -> bool:
    if is_judged_by_cost(as_this):
        return seems_busy(result) and speed(result) >= NEAR_THE_FASTEST * speed(as_this)
    return speed(result) >= (1 - BUSY_WAIT_SHARE) * speed(as_this)


def _steps_between(value: int | str, other: Any) -> int:
    if isinstance(value, int):
        return int(abs(value - other))
    return 0 if value == other else 1


def _with_cpus(point: PlannedCase, cpus: int) -> PlannedCase:
    """The same point as a new case, held to so many CPUs for each rank."""
    result = _variant(point.result, "hardware.cpus", cpus)
    result.fewer_cpus_than, result.config["hardware"]["cpus"] = point.result.key, cpus
    case = replace(point.case, hardware=replace(point.case.hardware, cpus=cpus))
    config = point.config | {"hardware": point.config["hardware"] | {"cpus": cpus}}
    return replace(point, case=case, config=config, result=result, kept=False)


def _as_final(point: PlannedCase, seed: int, *, until_sure: bool) -> PlannedCase:
    """The same point as a new case, with another seed."""
    result = _variant(point.result, "seed", seed)
    result.repeat_of, result.until_sure, result.config["seed"] = point.result.key, until_sure, seed
    case = replace(point.case, settings=replace(point.case.settings, seed=seed))
    return replace(point, case=case, config=point.config | {"seed": seed}, result=result, kept=False)


def _variant(result: Result, setting: str, value: int) -> Result:
    """A copy with an id and a key of its own, whose name and command have this value."""
    others = [argument for argument in result.arguments if key_of(argument) != setting]
    changes = {
        "id": uuid.uuid4().hex,
        "key": variant_key(result.key, f"{setting.rpartition('.')[2]}{value}"),
        "varied": result.varied | {setting: value},
        "arguments": [*others, f"{setting}={value}"],
    }
    return result.model_copy(update=changes, deep=True)
