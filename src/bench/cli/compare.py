"""`bench compare`: did anything get slower?"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from bench.cells.errors import InputError
from bench.report.comparison import gate_as_json, gate_as_markdown, print_gate
from bench.results.folder import find_cases, load_cases
from bench.results.gate import BUILD, Side, builds_of, judge
from bench.system.console import shown

_EXIT_STATUS = {"passed": 0, "failed": 1, "unknown": 3}


def main(arguments: Sequence[str]) -> int:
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
