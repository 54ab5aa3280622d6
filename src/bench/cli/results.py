"""The commands that only read results: `bench report` and `bench compare`."""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.cells.errors import InputError, suggest
from bench.report import standard
from bench.report.answers import answers
from bench.report.comparison import gate_as_json, gate_as_markdown, print_gate
from bench.report.formatting import plural
from bench.report.terminal import print_answer
from bench.results.claims import MIN_MIXING
from bench.results.findings import Findings
from bench.results.folder import find_cases, load_cases
from bench.results.gate import BUILD, Side, builds_of, judge
from bench.results.standard import RUN, Run, by_machine, load_runs
from bench.system.console import show, shown

_EXIT_STATUS = {"passed": 0, "failed": 1, "unknown": 3}


def report(arguments: Sequence[str]) -> int:
    from bench.report.export import DEFAULT_FORMATS, FORMATS, write_report  # `compare` need not wait for pandas.

    parser = argparse.ArgumentParser(
        prog="bench report",
        description="Write report.html, results.csv and results.parquet for campaigns. "
        "For a folder of standard runs, such as results, write report.html alone.",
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

    output = options.output or (options.folders[0] if len(options.folders) == 1 else Path("report"))
    if not find_cases(options.folders) and (runs := load_runs(options.folders)):
        files = _report_runs(list(runs.values()), output, formats)
    else:
        findings = Findings(load_cases(options.folders), options.min_mixing)
        with _writing_to(output):
            files = write_report(findings, output, [*DEFAULT_FORMATS, *formats])
        for answer in answers(findings):
            print_answer(answer)
            show()
    show("\n".join(map(shown, files)))
    return 0


def compare(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="bench compare",
        description="Compare two campaigns, or the two builds of one. "
        "Exits 1 if a case got slower, stopped being ok or was lost, and 3 if one cannot be judged.",
    )
    parser.add_argument("old", type=Path, metavar="OLD")
    parser.add_argument("new", type=Path, metavar="NEW", nargs="?", help="leave it out if OLD swept PYTHONPATH=old,new")
    parser.add_argument("--threshold", default="0.05", help="the slowdown to tolerate, as 0.05 (the default) or 5%%")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write the comparison there")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write it there, for a program")
    options = parser.parse_intermixed_args(arguments)
    threshold = _share(options.threshold)

    old, new = (_side(options.old), _side(options.new)) if options.new else _two_builds(_side(options.old))
    gate = judge(old, new, threshold)
    print_gate(gate)
    for file, write in ((options.markdown, gate_as_markdown), (options.json, gate_as_json)):
        try:
            if file:
                file.write_text(write(gate), encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot write {file}: {error.strerror}. Give another file.") from None
    return _EXIT_STATUS[gate.outcome]


def _report_runs(runs: Sequence[Run], output: Path, formats: Sequence[str]) -> list[Path]:
    if other := [name for name in formats if name not in standard.FORMATS]:
        raise InputError(f"Standard runs have no format {other[0]}. Use markdown, or read each folder's {RUN}.")
    for machine, own in by_machine(runs).items():
        show(f"{machine}: {plural(len(own), 'run')}")
    with _writing_to(output):
        return standard.write_runs(runs, output, formats)


@contextmanager
def _writing_to(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}. Give another folder with --output.") from None


def _side(folder: Path) -> Side:
    """Its cases are in the order in which they were given. Only numbered folders have that order themselves."""
    cases = load_cases([folder])
    results = list(cases.values())
    if not all(case.path.name.isdigit() for case in cases):
        results.sort(key=lambda result: result.started or math.inf)
    return Side(str(folder), results, [shown(case.path) for case in find_cases([folder]) if case not in cases])


def _two_builds(campaign: Side) -> list[Side]:
    builds = builds_of(campaign.results)
    if len(builds) != 2:
        raise InputError(
            f"{campaign.name} does not have exactly two builds. Give a second folder, or sweep +{BUILD}=old,new."
        )
    return [Side(name or "the installed build", results, campaign.damaged) for name, results in builds.items()]


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share < 1:
        raise InputError(f"--threshold {text} should be a share below 1, such as 0.1, or a percentage, such as 10%.")
    return share
