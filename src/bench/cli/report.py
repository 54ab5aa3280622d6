"""`bench report`: one page and one table for any number of campaigns."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from bench.cells.errors import InputError, suggest
from bench.report.answers import answers
from bench.report.export import DEFAULT_FORMATS, FORMATS, write_report
from bench.report.terminal import print_answer
from bench.results.claims import MIN_MIXING
from bench.results.findings import Findings
from bench.results.folder import load_cases
from bench.system.console import show, shown


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="bench report", description="Write report.html, results.csv and results.parquet."
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument(
        "--format", action="append", default=[], help=f"also write these, with commas: {', '.join(FORMATS)}"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="default: the one DIR, or ./report for several"
    )
    parser.add_argument(
        "--min-mixing", type=float, default=MIN_MIXING, help="what counts as shuffling well (default: %(default)s)"
    )
    options = parser.parse_intermixed_args(arguments)

    formats = [name.strip().lower() for names in options.format for name in names.split(",")]
    formats = [{"md": "markdown", "yml": "yaml"}.get(name, name) for name in formats]
    for name in formats:
        if name not in FORMATS:
            raise InputError(f"There is no format {name}. {suggest(name, FORMATS)}")
    if not 0 <= options.min_mixing <= 1:
        raise InputError(f"--min-mixing {options.min_mixing:g} should lie between 0 and 1.")

    findings = Findings(load_cases(options.folders), options.min_mixing)
    output = options.output or (options.folders[0] if len(options.folders) == 1 else Path("report"))
    try:
        files = write_report(findings, output, [*DEFAULT_FORMATS, *formats])
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}. Give another folder with --output.") from None
    for answer in answers(findings):
        print_answer(answer)
        show()
    show("\n".join(map(shown, files)))
    return 0
