"""What the user is told of a plan before it runs."""

import math
from collections.abc import Sequence

from bench.campaign.app import HydraApp
from bench.campaign.overrides import as_the_user_would_type
from bench.campaign.planning import Runners
from bench.cells.errors import InputError
from bench.plan.campaign import Plan, PlannedCase, bytes_to_write, recipes_of
from bench.report.formatting import duration
from bench.results.estimator import MOST_ROUNDS
from bench.system.console import command_line, shown
from bench.system.disk import human_size
from bench.system.redact import redact

GUESSED_SAMPLES_PER_SEC = 20_000
_MOST_UNASKED_BYTES = 20 * 10**9


def announce(plan: Plan) -> str:
    """One line with the number of cases and the time that they will take."""
    to_run = plan.to_run()
    seconds = 0.0
    for planned in to_run:
        at_once = min(planned.case.hardware.max_jobs, len(to_run))
        seconds += planned.least_trials * planned.case.trial_seconds(GUESSED_SAMPLES_PER_SEC) / at_once
    count = "1 case" if len(plan.cases) == 1 else f"{len(plan.cases)} cases"
    if len(to_run) < len(plan.cases):
        count += f", {len(to_run)} to run"
    length = duration(round(seconds))
    if any(planned.case.window.seconds == math.inf for planned in to_run):
        length += f", if loaders give {GUESSED_SAMPLES_PER_SEC:,} samples/s"
    may_go_on = any(planned.result.until_sure and (len(to_run) > 1 or planned.case.has_step) for planned in to_run)
    more = f" Cases that are too close to call get up to {MOST_ROUNDS} trials." if may_go_on else ""
    return f"{count}: measuring takes about {length}.{more}"


def describe(plan: Plan, runners: Runners, *, measuring: bool = True) -> str:
    """The whole plan, for a dry run."""
    lines = [f"{planned.result.name}  ({_note(planned)})" for planned in plan.cases]
    for recipe in recipes_of(plan.to_prepare()):
        lines.append(f"To write: {recipe.description}, up to about {human_size(recipe.estimated_bytes)}")
    blocks = ["\n".join(lines)]
    for runner in runners.values():
        blocks += runner.describe(plan, measuring=measuring)
    return str(redact("\n\n".join(blocks)))


def refuse_large_conversion(plan: Plan, app: HydraApp, arguments: Sequence[str]) -> None:
    """Writing this much should be asked for by name."""
    to_prepare = plan.to_prepare()
    size = bytes_to_write(to_prepare)
    if size > _MOST_UNASKED_BYTES:
        original = [shown(app.original)] if app.original else []
        command = [*original, *app.composer.flags, *as_the_user_would_type(arguments)]
        raise InputError(
            f"This would first write about {human_size(size)} to {to_prepare[0].case.data.cache.root}. "
            f"To go ahead, run:\n  bench prepare {command_line(command)}"
        )


def _note(planned: PlannedCase) -> str:
    if planned.kept:
        return "done or queued"
    if planned.result.status == "skipped":
        return f"skipped: {planned.result.reason}"
    return f"store {planned.result.conditions.store}"
