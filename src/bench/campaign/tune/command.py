"""`bench tune`: search the loaders' grids within a time budget, and print the winner with its script."""

import dataclasses
import importlib.util
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from bench.campaign.build import Config, resolve
from bench.campaign.expand import expand
from bench.campaign.jobs import HydraApp
from bench.campaign.overrides import key_of, parse, value_of
from bench.campaign.planning import describe_plan, make_plan, refuse_large_conversion
from bench.campaign.run import conclude, make_runners, tracker_for
from bench.campaign.tune.goal import Defaults, Goal, gains, is_judged_by_cost
from bench.cells.errors import InputError
from bench.cells.job import TrainingJob
from bench.cells.selection import Selection
from bench.config import checked
from bench.contracts import Request
from bench.datasets.cut import Cut
from bench.loaders import snippets
from bench.plan.campaign import Plan
from bench.plan.case import Case
from bench.report.answers import answers
from bench.report.formatting import all_of, percent
from bench.report.terminal import print_answer
from bench.report.verdicts import job_line
from bench.results.claims import has_model_limit, keeps_model_busy, needs_of
from bench.results.identity import differing
from bench.results.ranking import Group
from bench.results.schema import Result, exit_status
from bench.system.console import command_line, say, show, warn
from bench.system.disk import CONF
from bench.system.redact import redact
from bench.trial.machine import place_store


def tune(app: HydraApp, arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    started = time.monotonic()
    if not importlib.util.find_spec("optuna"):
        raise InputError(
            "`bench tune` needs Optuna. Run `pip install optuna`, or measure a whole grid with sweep=NAME."
        )
    from bench.campaign.tune.study import Study

    goal = _goal([argument for argument in arguments if key_of(argument).startswith("tune.")])
    overrides = [argument for argument in arguments if not key_of(argument).startswith("tune.")]
    configs = expand(app.composer, overrides, loaders_grids=True)
    defaults = Defaults(app.composer, overrides)
    configs = [*defaults.configs(configs), *configs]
    first = resolve(configs[0])
    rounds, shortened = first["repeats"], _shorter_trials(first)
    for key, value in shortened.items():
        configs = [config.with_value(key, value) for config in configs]
    runners = make_runners(app)
    grid = make_plan(app, configs, runners, flat=False)
    _check_searchable(grid)

    skipped = [planned.result for planned in grid.cases if planned.result.status == "skipped"]
    say(f"Searching {len(grid.cases) - len(skipped)} points for at most {goal.budget_seconds:g} s.")
    for result in {result.loader: result for result in skipped}.values():
        say(f"Left out, among others perhaps: {result.name}. {result.reason}")
    if grid.settings.dry_run:
        show(describe_plan(grid, runners))
        return 0
    if len(skipped) == len(grid.cases):
        return 1
    refuse_large_conversion(grid, app, overrides)

    tracker = tracker_for(grid)
    study = Study(grid, runners, tracker, goal, rounds, deadline=started + goal.budget_seconds)
    study.search(first=defaults.include)
    study.measure_finalists(also=defaults.include)
    study.note_untried_loaders()
    app.set_folder(study.root)
    cases = {planned.result.key: planned.case for planned in grid.cases}
    findings = conclude(study.root, tracker, goal.min_mixing, study.bars)
    for answer in answers(findings):
        show()
        print_answer(answer)
    points = [planned.result for planned in grid.cases if planned.result.status != "skipped"]
    show("\n" + "\n".join(gains(findings, points, defaults)))
    leaders = next((_leaders(group) for group in findings.groups if group.tiers and goal.allows(group.ranked[0])), [])
    if not leaders:
        show(
            "\nNo point kept to the limits. Lower tune.min_mixing, or raise tune.max_memory_mb or tune.budget_seconds."
        )
        return 1
    winner = leaders[0]
    if len(leaders) > 1:
        show(f"\nNo point won: {all_of([case.name for case in leaders])} tie. What follows is for the first of them.")
    if not winner.repeat_of:
        warn("There was no time to confirm the winner, which may be a lucky draw. Raise tune.budget_seconds.")
    _print_winner(winner, cases[winner.point], study.root, [f"{key}={value}" for key, value in shortened.items()])
    if has_model_limit(winner):
        _print_job(winner)
    return exit_status(findings.cases.values())


def winning_script(case: Case, winner: Result, folder: Path) -> str:
    """For the device on which the winner ran, and with the automatic settings that the loader needs to be told.

    A long list of genes is saved in `folder`, and the script reads it from there.
    """
    loader = case.loader
    assert loader is not None
    came_to = {name: own for name, own in winner.conditions.loader_settings.items() if name not in loader.own_choices}
    if dataclasses.is_dataclass(type(loader)):
        loader = replace(loader, **came_to)  # type: ignore[type-var]
    device = "cuda:0" if winner.conditions.device == "cuda" else "cpu"
    dense = case.workload.model is not None and winner.conditions.layout == "dense"
    request = replace(case.request, device=device, world_size=1, dense=dense, artifacts=folder.absolute())
    prepared = place_store(case) if case.streams else case.data.prepare()  # Not a node's staged copy.
    if not request.job.parts:
        return loader.snippet(prepared.stored, request)
    request = replace(request, selection=Selection(prepared.source, request.job))
    if script := loader.job_snippet(prepared.stored, request):
        return script
    return snippets.adapter_script(loader, prepared.stored, request, _job_code(case, request))


def _leaders(group: Group) -> list[Result]:
    """Where noise alone decides between points that all seem to keep the model busy, the cheapest comes first."""
    alike = [case for case in group.ranked if is_judged_by_cost(case) and group.ties(case, group.ranked[0])]
    return sorted(alike, key=needs_of) if alike and not group.busy else group.tiers[0]


def _goal(overrides: Sequence[str]) -> Goal:
    values = yaml.safe_load((CONF / "tune.yaml").read_text(encoding="utf-8"))
    for axis in map(parse, overrides):
        if len(axis.values) > 1:
            raise InputError(f"{axis.key} takes a single value.")
        values[axis.key.removeprefix("tune.")] = value_of(axis.values[0])
    return Goal(**checked(Goal, values, "tune"))


def _shorter_trials(config: Config) -> dict[str, str]:
    """A search gains more from many points than from long windows. One that is too short still grows."""
    if config["n_samples"] is None and config["max_seconds"] is None and "default_seconds" in config["dataset"]:
        return {"repeats": "1", "dataset.default_seconds": str(config["dataset"]["default_seconds"] / 2)}
    return {"repeats": "1"}


def _check_searchable(grid: Plan) -> None:
    if grid.settings.detach:
        raise InputError(
            "A search chooses each case from the results so far, so it cannot detach. Run it in tmux or screen."
        )
    unlike = list(differing([planned.result for planned in grid.cases]))
    if len({planned.case.settings.page_cache for planned in grid.cases}) > 1:
        unlike.append("cache")
    if unlike:
        raise InputError(
            f"A search ranks its points, and these would differ in their {' and '.join(unlike)}. "
            "Give such settings a single value, and search once for each."
        )
    if any(planned.case.loader is None for planned in grid.cases):
        raise InputError("A search is over loaders' settings, and so needs workload=epoch.")


def _print_job(winner: Result) -> None:
    show()
    if keeps_model_busy(winner) is None:
        show("The model may still wait with these CPUs: that takes more trials. Raise repeats or tune.budget_seconds.")
    elif not keeps_model_busy(winner):
        waiting = percent(winner.metrics["wait_share"])
        needs = needs_of(winner)
        cure = "More CPUs, another store" if needs.busy_cpus == needs.cpus else "Another store"
        show(f"The model still waits {waiting} of the time. {cure} or another loader may end that.")
    show(job_line(winner))


def _print_winner(winner: Result, case: Case, root: Path, only_for_the_search: Sequence[str]) -> None:
    overrides = [argument for argument in winner.arguments if argument not in only_for_the_search]
    show(f"\nOverrides:\n  {command_line(overrides)}")
    show(f"\nIn a training script:\n\n{redact(winning_script(case, winner, root))}")
    if winner.dataset.whole_n_obs:
        show("\nThese paths are those of the sample. Give the script the whole dataset's, and keep its settings.")


def _job_code(case: Case, request: Request) -> snippets.JobCode:
    """The job's genes and cells are found in the dataset's own files, as in a trial."""
    imports = [
        "from bench.contracts import TrainingJob",
        "from bench.cells.selection import Selection",
        "from bench.writers.cache import Cache",
    ]
    dataset: Any = case.data.dataset
    uncut = dataset.uncut
    imports.append(snippets.import_of(type(uncut)))
    setup = [f"dataset = {snippets.call(type(uncut).__name__, snippets.settings_of(uncut))}"]
    if isinstance(dataset, Cut):
        imports.append(snippets.import_of(Cut))
        setup.append(f"dataset = Cut(dataset, {_job_call(dataset.job, request)})")
    setup.append(f"source = dataset.source(Cache(Path({str(case.data.cache.root)!r})))")
    setup.append(f"job = {_job_call(request.job, request)}")
    opener = "loader.open"
    if left := case.parts_for_harness:
        imports.append("from bench.loaders.job import WithJob")
        opener = f"WithJob(loader.open, {left!r})"
    return snippets.JobCode("\n".join(imports) + "\n", "\n".join(setup) + "\n", opener)


def _job_call(job: TrainingJob, request: Request) -> str:
    genes = [] if job.genes is None else [f"genes=tuple({snippets.listed(request.selection.genes, request)})"]
    return snippets.call("TrainingJob", {part: getattr(job, part) for part in job.parts if part != "genes"}, *genes)
