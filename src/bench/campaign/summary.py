"""The end of a campaign: log it, print its table, write its report, and say where everything is."""

import shlex
from collections.abc import Callable
from pathlib import Path

from bench.campaign.folders import earlier_cases
from bench.report.terminal import print_results
from bench.results.claims import MIN_MIXING
from bench.results.findings import Findings
from bench.results.gate import builds_of
from bench.results.schema import Result
from bench.system.console import say, show, shown
from bench.tracking.lamin_run import track_in_lamin
from bench.tracking.publish import publish
from bench.tracking.tracker import Tracker


def conclude(
    root: Path, tracker: Tracker, min_mixing: float = MIN_MIXING, bars: Callable[[Result], str] = lambda _: ""
) -> Findings:
    """This covers all that the campaign's folder holds, from before a resume too."""
    cases = dict(earlier_cases(root).values())
    all_logged = tracker.log_all([folder for folder in cases if folder.ended])
    findings = Findings(cases, min_mixing, bars)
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


def _quoted(root: Path) -> str:
    return shlex.quote(shown(root))
