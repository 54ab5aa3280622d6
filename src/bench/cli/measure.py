"""The commands that take Hydra overrides: measuring, and `prepare`."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from bench.campaign import admit
from bench.campaign.composer import Composer
from bench.campaign.expand import expand
from bench.campaign.options import parse_options, show_config
from bench.campaign.plan import plan
from bench.campaign.run import Campaign
from bench.console import say, shown
from bench.report.export import publish
from bench.report.findings import MIN_MIXING, Findings
from bench.report.terminal import print_results
from bench.results.folder import find_cases, read_all
from bench.results.schema import Result, exit_status
from bench.slurm.commands import SlurmUnreachable
from bench.tracking.lamin_run import track_in_lamin
from bench.tracking.tracker import Tracker


def measure(arguments: Sequence[str]) -> int:
    if not (campaign := _campaign(arguments)):
        return 0
    say(admit.announce(campaign.runnable, len(campaign.cases)))
    if campaign.settings.dry_run:
        print(campaign.describe())
        say("This was a dry run: nothing was written, measured or submitted.")
        return 0
    admit.refuse_large(campaign.unprepared, arguments)
    tracker = tracker_of(campaign)
    with resumable(campaign):
        folders = campaign.run(on_start=tracker.connect, on_end=tracker.log)
    if campaign.settings.detach and not all(folder.ended for folder in folders):
        print(f"Collect the results, at any time and as often as you like, with: bench sync {_root(campaign)}")
        return 0
    return exit_status(conclude(campaign, tracker).cases.values())


def tracker_of(campaign: Campaign) -> Tracker:
    destination = campaign.cases[0].config["mlflow"]
    return Tracker(destination["tracking_uri"], destination["experiment"])


@contextmanager
def resumable(campaign: Campaign) -> Iterator[None]:
    """If the campaign is cut short, show what there is and how to go on."""
    try:
        yield
    except (KeyboardInterrupt, SlurmUnreachable) as error:
        if campaign.folders.root.is_dir():
            say(f"\nLost touch with SLURM: {error}." if isinstance(error, SlurmUnreachable) else "")
            print_results(read_all(find_cases([campaign.folders.root])))
            say(f"To complete it, add: resume=true hydra.sweep.dir={_root(campaign)}")
        raise KeyboardInterrupt from None


def conclude(
    campaign: Campaign,
    tracker: Tracker,
    min_mixing: float = MIN_MIXING,
    allows: Callable[[Result], bool] = lambda _: True,
) -> Findings:
    """Log, show and report all that the campaign's folder holds, from before a resume too."""
    cases = dict(campaign.folders.earlier().values())
    logged = tracker.log_all([folder for folder in cases if folder.ended])
    findings = Findings(cases, min_mixing, allows)
    print_results(findings.cases)
    report = publish(findings, campaign.folders.root, tracker)
    print(f"\nResults: {_root(campaign)}" + (f"\nReport:  {shown(report)}" if report else ""))
    track_in_lamin(cases)
    if logged:
        print(f"MLflow:  {tracker.how_to_view()}")
    elif tracker.is_installed:
        print(f"MLflow:  not logged yet. Run: bench sync {_root(campaign)}")
    else:
        print(
            f"MLflow:  not installed. Copy the results to a machine that has it, and run: bench sync {_root(campaign)}"
        )
    return findings


def _root(campaign: Campaign) -> str:
    return shlex.quote(shown(campaign.folders.root))


def prepare(arguments: Sequence[str]) -> int:
    keys = {argument.partition("=")[0] for argument in arguments}
    if "store" in keys and not any(key.startswith(("loader", "sweep", "workload")) for key in keys):
        arguments = ["workload=read", *arguments]  # The store itself is meant, whatever the default loader reads.
    if not (campaign := _campaign(arguments, multirun=True)):
        return 0
    if campaign.settings.dry_run:
        print(campaign.describe(measuring=False))
        return 0
    for planned in campaign.cases:
        if planned.skipped:
            say(f"Nothing to prepare for {planned.result.name}: {planned.result.reason}")
    if problem := campaign.prepare():
        say(f"The data could not be prepared: {problem}")
        return 1
    for line in dict.fromkeys(planned.case.data.whereabouts() for planned in campaign.runnable):
        print(line)
    return 0 if campaign.runnable else 1


def _campaign(arguments: Sequence[str], *, multirun: bool = False) -> Campaign | None:
    """None if the command only asked to see the config."""
    options = parse_options(arguments)
    composer = Composer(options.config_dir, options.config_name)
    points = expand(composer, options.overrides, multirun=multirun or options.multirun)
    if options.cfg or options.info:
        for point in points:
            show_config(composer, point.overrides, options)
        return None
    return Campaign(plan(composer, points), composer.config_dir)
