"""Write a campaign's report, and put it in MLflow."""

from pathlib import Path

from bench.report.answers import answers
from bench.report.export import as_markdown, write_report
from bench.results.findings import Findings
from bench.system.console import warn
from bench.tracking.tracker import Tracker


def publish(findings: Findings, folder: Path, tracker: Tracker) -> Path | None:
    """Returns the report's page. It goes to the run of the leading case, since a campaign has no run of its own."""
    try:
        files = write_report(findings, folder)
    except OSError as error:  # A full disk must not hide the results.
        warn(f"Cannot write the report to {folder}: {error.strerror}. Try `bench report` with --output.")
        return None
    answer = answers(findings)[0]
    first = answer.first or next(iter(findings.measured or findings.cases.values()))
    tracker.attach(first, files, description=as_markdown(answer) if answer.verdicts else "")
    return files[0]
