"""Make a campaign's plan, and describe it: which cases will run, what they keep of an earlier one, and where.

It writes nothing.
"""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from omegaconf import OmegaConf

from bench.campaign.cases import plan_cases
from bench.campaign.composer import CaseConfig
from bench.campaign.folders import Earlier, assign_folders, choose_root, earlier_cases, uses_run_dir
from bench.campaign.jobs import HydraApp, override_dirname
from bench.campaign.overrides import as_the_user_would_type, overrides_in
from bench.cells.errors import InputError
from bench.cells.listing import digest
from bench.plan.campaign import Plan, PlannedCase, Runner, RunnerName, bytes_to_write, recipes_of
from bench.report.formatting import duration
from bench.results.estimator import MOST_ROUNDS
from bench.results.identity import variant_key
from bench.results.schema import Result
from bench.slurm.collect import ask_queue, has_live_job
from bench.system.console import command_line, say, shown
from bench.system.disk import free_bytes, human_size
from bench.system.host import Versions, changed
from bench.system.redact import redact
from bench.trial.server import build_folders

_TRIAL_BYTES, _REPORT_BYTES = 100_000, 10_000_000

type Runners = Mapping[RunnerName, Runner]
type VersionsNow = Callable[[PlannedCase, Result], dict[str, str]]

_MEASURED = ("trials", "audit", "metrics", "warnings", "conditions", "dataset", "host", "versions", "commit")

GUESSED_SAMPLES_PER_SEC = 20_000
_MOST_UNASKED_BYTES = 20 * 10**9


def make_plan(app: HydraApp, configs: Sequence[CaseConfig], runners: Runners, *, flat: bool = True) -> Plan:
    """With `flat`, a lone case in `hydra.run.dir` lies in that folder itself, as in any Hydra application."""
    cases = plan_cases(app.composer, configs)
    first = configs[0].in_full()
    OmegaConf.copy_cache(app.config, first)  # So that ${now} is the time that Hydra's callbacks have seen.
    typed = as_the_user_would_type(overrides_in(app.config.hydra.overrides.task))
    first.hydra.job.override_dirname = override_dirname(configs[0], typed)
    in_run_dir = uses_run_dir(first, is_single_run=app.is_single_run)
    root, root_is_fixed = choose_root(first, in_run_dir=in_run_dir, resume=cases[0].case.settings.resume)
    plan = plan_in_folder(cases, root, runners, root_is_fixed=root_is_fixed)
    if flat and len(cases) == 1 and in_run_dir and not plan.earlier_ids:
        plan = replace(plan, cases=(replace(plan.cases[0], subdir=Path()),))
    return plan


def plan_in_folder(cases: Sequence[PlannedCase], root: Path, runners: Runners, *, root_is_fixed: bool) -> Plan:
    """Plan these cases beside whatever the folder holds."""
    earlier = earlier_cases(root) if root_is_fixed else {}
    live_jobs = _live_jobs(root, earlier)
    cases = beside_earlier(cases, earlier, live_jobs)
    checked = {}
    for name, runner in runners.items():
        for planned in runner.check([planned for planned in cases if planned.runner == name and planned.will_run]):
            checked[planned.result.key] = planned
    cases = [checked.get(planned.result.key, planned) for planned in cases]
    plan = Plan(
        cases=tuple(assign_folders(cases, root, earlier, fresh=not root_is_fixed)),
        root=root,
        root_is_fixed=root_is_fixed,
        earlier_ids=frozenset(result.id for _, result in earlier.values()),
        live_jobs=tuple(live_jobs),
    )
    _check_room(plan.to_prepare())
    _check_room_for_results(plan)
    return plan


def beside_earlier(cases: Sequence[PlannedCase], earlier: Earlier, live_jobs: Sequence[str]) -> list[PlannedCase]:
    """Each case joins the earlier campaign. It is left alone if it is done or has a job, and else keeps its trials.

    If other code measured it, it becomes a new case, and the earlier result stays beside it.
    """
    if not earlier:
        return list(cases)
    _, first = next(iter(earlier.values()))
    versions_now, joined = _versions_now(), []
    other_code: set[str] = set()
    for planned in cases:
        result = planned.result.model_copy(update={"campaign": first.campaign})
        if result.key in earlier and (before := earlier[result.key][1]).status == "ok":
            now = versions_now(planned, before)
            if names := changed(before.versions, now):
                result.key = variant_key(result.key, digest(now)[:8])
                other_code.update(names if result.key not in earlier else ())
        joined.append(_carried_on(replace(planned, result=result), earlier, live_jobs, versions_now))
    if other_code:
        say(f"The code of {', '.join(sorted(other_code))} has changed, so its cases are measured anew, beside the old.")
    return joined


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


def describe_plan(plan: Plan, runners: Runners, *, measuring: bool = True) -> str:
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


def _live_jobs(root: Path, earlier: Earlier) -> list[str]:
    """The jobs that have outlived the command that submitted them."""
    uncollected = {
        folder.job_id: folder for folder, result in earlier.values() if folder.job_id and not result.collected
    }
    queue = ask_queue(root, list(uncollected)) if uncollected else {}
    return [job_id for job_id, folder in uncollected.items() if has_live_job(folder, queue)]


def _check_room(to_prepare: list[PlannedCase]) -> None:
    for cache in {planned.case.data.cache for planned in to_prepare}:
        cache.check(recipes_of([planned for planned in to_prepare if planned.case.data.cache == cache]))


def _check_room_for_results(plan: Plan) -> None:
    needed = _REPORT_BYTES + _TRIAL_BYTES * sum(planned.result.most_trials for planned in plan.to_run())
    if needed > (free := free_bytes(plan.root)):
        raise InputError(
            f"The results need about {human_size(needed)}, and the disk of {plan.root} has {human_size(free)} free. "
            "Make room, or set hydra.sweep.dir=... to another disk."
        )


def _carried_on(
    planned: PlannedCase, earlier: Earlier, live_jobs: Sequence[str], versions_now: VersionsNow
) -> PlannedCase:
    if planned.result.key not in earlier:
        return planned
    folder, before = earlier[planned.result.key]
    if before.is_complete or folder.job_id in live_jobs:
        return replace(planned, kept=True)
    now = versions_now(planned, before)
    if before.status == "invalid" or not before.trials or not now or changed(before.versions, now):
        return planned
    measured = {name: getattr(before, name) for name in _MEASURED}
    return replace(planned, result=planned.result.model_copy(update=measured))


def _versions_now() -> VersionsNow:
    """A function for the versions that a case's trial would now record, of the code that an earlier result names.

    It finds nothing if that result's versions could not tell.
    """

    @functools.cache
    def on_path(folders: tuple[str, ...]) -> Versions:
        return Versions([*folders, str(Path.cwd()), *sys.path])

    @functools.cache
    def of(folders: tuple[str, ...], names: tuple[str, ...]) -> dict[str, str]:
        return on_path(folders).of(names)

    def versions_now(planned: PlannedCase, before: Result) -> dict[str, str]:
        if not before.versions_are_exact:
            return {}
        return of(tuple(build_folders(planned.hydra["job"]["env_set"])), tuple(before.versions))

    return versions_now


def _note(planned: PlannedCase) -> str:
    if planned.kept:
        return "done or queued"
    if planned.result.status == "skipped":
        return f"skipped: {planned.result.reason}"
    return f"store {planned.result.conditions.store}"
