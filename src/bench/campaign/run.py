"""The sweeper's commands `measure` and `prepare`: make a plan, have the runners carry it out, and sum up."""

import functools
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bench.campaign import folders, slurm_jobs
from bench.campaign.expand import expand, expand_saved, saved_cases
from bench.campaign.folders import earlier_cases
from bench.campaign.jobs import HydraApp
from bench.campaign.local import LocalRunner, write_stores
from bench.campaign.planning import Runners, announce, describe_plan, make_plan, refuse_large_conversion
from bench.cells.errors import InputError
from bench.plan.campaign import Plan
from bench.report.standard import print_run
from bench.report.terminal import print_problems, print_results
from bench.results.claims import MIN_MIXING
from bench.results.findings import Findings
from bench.results.folder import CaseFolder
from bench.results.gate import builds_of
from bench.results.schema import Result, exit_status
from bench.results.standard import run_of
from bench.slurm.commands import SlurmUnreachable
from bench.slurm.runner import SlurmRunner
from bench.system.console import ctrl_c_held_back, explained, say, show, shown, warn
from bench.tracking.publish import leave_standard_run, publish, track_in_lamin
from bench.tracking.tracker import Tracker


def measure(app: HydraApp, arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    runners = make_runners(app)
    plan = _plan_of(app, arguments, runners)
    say(announce(plan))
    if plan.settings.dry_run:
        show(describe_plan(plan, runners))
        say("This was a dry run: nothing was written, measured or submitted.")
        return 0
    refuse_large_conversion(plan, app, arguments)

    tracker = tracker_for(plan)
    app.notify_run_start()
    plan = run_plan(write_stores(plan), runners, tracker)
    app.set_folder(plan.root)
    if plan.settings.detach and not all(plan.folder(planned).ended for planned in plan.cases):
        tell_how_to_collect(plan.root)
        return 0
    findings = conclude(plan.root, tracker)
    tell_how_to_compare(findings, plan.root, app.original)
    app.notify_run_end(findings.measured[0].metrics["samples_per_sec"] if findings.measured else None)
    return exit_status(findings.cases.values())


def prepare(app: HydraApp, arguments: Sequence[str]) -> int:
    """Only generate and convert the data. Returns the exit status."""
    runners = make_runners(app)
    plan = _plan_of(app, arguments, runners)
    if plan.settings.dry_run:
        show(describe_plan(plan, runners, measuring=False))
        return 0
    for planned in plan.cases:
        if planned.result.status == "skipped":
            say(f"Nothing to prepare for {planned.result.name}: {planned.result.reason}")
    problem = runners["local"].prepare(plan)
    if plan.to_prepare("slurm"):
        with folders.claim(plan) as plan:  # The job's log needs a folder.
            problem = runners["slurm"].prepare(plan)
    if problem:
        say(f"The data could not be prepared: {problem}")
        return 1
    for line in dict.fromkeys(planned.case.data.describe_location() for planned in plan.to_run()):
        show(line)
    return 0 if plan.to_run() else 1


def make_runners(app: HydraApp) -> Runners:
    makers = slurm_jobs.measuring_job, slurm_jobs.job_of_turns, slurm_jobs.preparing_job
    slurm = SlurmRunner(*(functools.partial(make, app) for make in makers))
    return {"local": LocalRunner(app), "slurm": slurm}


def tracker_for(plan: Plan) -> Tracker:
    settings = plan.cases[0].config["mlflow"]
    return Tracker(settings["tracking_uri"], settings["experiment"])


def run_plan(plan: Plan, runners: Runners, tracker: Tracker) -> Plan:
    """Run the cases, and log each as it ends. Returns the plan with its folder's final name.

    Ctrl-C closes the cases that are left, shows the results so far, and says how to resume.
    """
    with folders.claim(plan) as plan:
        try:
            for planned in plan.cases:
                if not planned.kept:
                    folders.begin(planned, plan.folder(planned))
            for runner in runners.values():
                runner.start(plan)
            tracker.connect()
            for runner in runners.values():
                for folder in runner.finish(plan):
                    tracker.log(folder)
        except KeyboardInterrupt:
            _abandon(plan, runners, CaseFolder.interrupt)
            say("")
            tell_how_to_resume(plan.root)
            raise
        except SlurmUnreachable as error:  # The jobs go on, so they are not abandoned.
            say(f"\nLost touch with SLURM: {error}.")
            tell_how_to_resume(plan.root)
            raise KeyboardInterrupt from None
        except Exception as error:
            # The jobs of an earlier command are not to blame, and go on.
            own = replace(plan, cases=tuple(case for case in plan.cases if not case.kept))
            _abandon(
                own, runners, functools.partial(CaseFolder.end_without_result, status="failed", reason=explained(error))
            )
            raise
    return plan


def conclude(
    root: Path, tracker: Tracker, min_mixing: float = MIN_MIXING, bars: Callable[[Result], str] = lambda _: ""
) -> Findings:
    """This covers all that the campaign's folder holds, from before a resume too."""
    cases = dict(earlier_cases(root).values())
    all_logged = tracker.log_all([folder for folder in cases if folder.ended])
    findings = Findings(cases, min_mixing, bars)
    if run := run_of(cases.values()):
        print_problems(findings)
        print_run(run)
        show()
        leave_standard_run(run, root)
    else:
        print_results(findings)
    report = publish(findings, root, tracker)
    show(f"\nResults: {_quoted(root)}")
    if report:
        show(f"Report:  {shown(report)}")
    track_in_lamin(cases)
    sync = f"bench sync {_quoted(root)}"
    if all_logged:
        show(f"MLflow:  {tracker.how_to_view(root)}")
    elif tracker.is_installed:
        show(f"MLflow:  not all is logged. Once that warning is dealt with, run: {sync}")
    else:
        show(f"MLflow:  not installed. Copy the results to a machine that has it, and run: {sync}")
    return findings


def tell_how_to_compare(findings: Findings, root: Path, original: Path | None) -> None:
    """If the campaign repeats the one in `original`, or has two builds of its own."""
    if original:
        show(f"Compare: bench compare {_quoted(original)} {_quoted(root)}")
    elif len(builds_of(findings.unpooled.values())) == 2:
        show(f"Compare: bench compare {_quoted(root)}")


def tell_how_to_collect(root: Path) -> None:
    show(f"Collect the results, at any time and as often as you like, with: bench sync {_quoted(root)}")


def tell_how_to_resume(root: Path) -> None:
    print_results(Findings(dict(earlier_cases(root).values())))
    say(f"To complete it, add: resume=true hydra.sweep.dir={_quoted(root)}")


def _plan_of(app: HydraApp, arguments: Sequence[str], runners: Runners) -> Plan:
    """For the cases that the arguments make, or for those of the saved campaign that the command names."""
    if app.original is None:
        return make_plan(app, expand(app.composer, arguments), runners)
    saved = saved_cases(app.original)
    plan = make_plan(app, expand_saved(app.composer, saved, arguments), runners)
    contents = {result.dataset.content for result in saved.values()}
    if None not in contents and any(planned.result.dataset.content not in contents for planned in plan.cases):
        warn(f"These files are not copies of those that {shown(app.original)} measured.")
    return plan


def _abandon(plan: Plan, runners: Runners, close: Callable[[CaseFolder], None]) -> None:
    with ctrl_c_held_back():
        for runner in runners.values():
            runner.cancel(plan)
        for folder in map(plan.folder, plan.cases):
            if folder.path.is_dir() and not folder.ended:
                with suppress(InputError, OSError):  # Its files may not have been written yet, or the disk be full.
                    close(folder)


def _quoted(root: Path) -> str:
    return shlex.quote(shown(root))
