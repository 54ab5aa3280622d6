"""`bench tune`: search the loaders' grids within a time budget, and print the winner."""

import dataclasses
import importlib.util
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace

import yaml

from bench.campaign import admit
from bench.campaign.composer import Composer
from bench.campaign.expand import Point, expand
from bench.campaign.options import parse_options
from bench.campaign.overrides import parse, value_of
from bench.campaign.plan import plan
from bench.campaign.run import Campaign
from bench.campaign.tune.goal import Goal
from bench.case import Case
from bench.cli import measure
from bench.console import say, warn
from bench.contracts import InputError, Request
from bench.io.disk import CONF
from bench.redact import redact
from bench.results.schema import Result, exit_status
from bench.schema import checked


def main(arguments: Sequence[str]) -> int:
    started = time.monotonic()
    if not importlib.util.find_spec("optuna"):
        raise InputError(
            "`bench tune` needs Optuna. Run `pip install optuna`, or measure a whole grid with sweep=NAME."
        )
    from bench.campaign.tune.study import Study

    options = parse_options(arguments)
    if options.cfg or options.info:
        raise InputError("To see what a search would try, add dry_run=true.")
    goal = _goal([own for own in options.overrides if own.startswith("tune.")])
    composer = Composer(options.config_dir, options.config_name)
    points = expand(
        composer, [own for own in options.overrides if not own.startswith("tune.")], multirun=True, own_grids=True
    )
    rounds = plan(composer, points[:1])[0].case.settings.repeats
    brief = _brief(points[0])
    campaign = Campaign(plan(composer, [point.overridden(brief) for point in points]), composer.config_dir)
    if campaign.settings.detach:
        raise InputError(
            "A search chooses each case from the results so far, so it cannot detach. Run it in tmux or screen."
        )
    if len({(planned.result.dataset.fingerprint, planned.case.settings.batch_size) for planned in campaign.cases}) > 1:
        raise InputError("A search compares settings on one dataset and batch size. Give each a single value.")
    if not all(planned.case.uses_loader for planned in campaign.cases):
        raise InputError("A search is over loaders' settings, and so needs workload=epoch.")
    skipped = [planned for planned in campaign.cases if planned.skipped]
    say(f"Searching {len(campaign.cases) - len(skipped)} points for at most {goal.budget_seconds:g} s.")
    for planned in {planned.result.loader: planned for planned in skipped}.values():
        say(f"Left out, among others perhaps: {planned.result.name}. {planned.result.reason}")
    if campaign.settings.dry_run:
        print(campaign.describe())
        return 0
    if len(skipped) == len(campaign.cases):
        return 1
    admit.refuse_large(campaign.unprepared, [*(own for own in arguments if not own.startswith("tune."))])

    searched = {planned.result.key: planned for planned in campaign.cases}
    tracker = measure.tracker_of(campaign)
    study = Study(campaign, goal, rounds, tracker, started)
    with measure.resumable(campaign):
        study.search()
        study.finals()

    findings = measure.conclude(
        campaign, tracker, goal.min_mixing, lambda result: result.key in searched and goal.allows(result)
    )
    answers = [(answer.best, answer.text) for answer in findings.answers if answer.best]
    if not answers:
        print(
            "\nNo point kept to the limits. Lower tune.min_mixing, or raise tune.max_memory_mb or tune.budget_seconds."
        )
        return 1
    winner, text = max(answers, key=lambda answer: answer[0].metrics["samples_per_sec"])
    if len(winner.trials) < 2:
        warn("There was no time to confirm the winner, which may be a lucky draw. Raise tune.budget_seconds.")
    overrides = [own for own in winner.arguments if own not in {f"{key}={value}" for key, value in brief.items()}]
    print(f"\n{text}\n\nOverrides:\n  {shlex.join(overrides)}")
    print(f"\nIn a training script:\n\n{redact(_snippet(searched[winner.key].case, winner))}")
    return exit_status(findings.cases.values())


def _goal(overrides: Sequence[str]) -> Goal:
    values = yaml.safe_load((CONF / "tune.yaml").read_text(encoding="utf-8"))
    for axis in map(parse, overrides):
        if len(axis.values) > 1:
            raise InputError(f"{axis.key} takes a single value.")
        values[axis.key.removeprefix("tune.")] = value_of(axis.values[0])
    return Goal(**checked(Goal, values, "tune"))


def _brief(point: Point) -> dict[str, object]:
    """A search gains more from many points than from long windows."""
    config = point.config
    if config.n_samples is None and config.max_seconds is None:
        return {"repeats": 1, "max_seconds": config.dataset.get("default_seconds", 30) / 2}
    return {"repeats": 1}


def _snippet(case: Case, winner: Result) -> str:
    loader = case.loader
    if dataclasses.is_dataclass(loader):
        loader = replace(loader, **winner.conditions.loader_settings)
    stored = case.data.prepare().stored
    request = Request(
        batch_size=case.settings.batch_size, shuffle=case.settings.shuffle, drop_last=case.settings.drop_last
    )
    if hasattr(loader, "snippet"):
        return str(loader.snippet(stored, request))
    return (
        "from pathlib import PosixPath\n\nfrom bench import Request, Stored\n"
        f"from {type(loader).__module__} import {type(loader).__name__}\n\n"
        f"stored = {stored!r}\nrequest = {request!r}\n"
        f"with {loader!r}.open(stored, request) as epochs:\n    for batch in epochs(0):\n        x = batch.x"
    )
