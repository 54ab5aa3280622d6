"""`bench compare`: did anything get slower?"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from bench.cells.errors import InputError
from bench.console import show
from bench.report.formatting import rate
from bench.report.terminal import print_table
from bench.results.claims import has_short_window
from bench.results.comparable import CONDITIONS
from bench.results.comparison import Change, changes, match
from bench.results.folder import load_cases
from bench.results.schema import Result, as_typed, flatten
from bench.results.settings import INCIDENTAL


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="bench compare",
        description="Compare two campaigns. Exits 1 if a case got slower, stopped being ok, or cannot be judged.",
    )
    parser.add_argument("old", type=Path, metavar="OLD")
    parser.add_argument("new", type=Path, metavar="NEW")
    parser.add_argument("--threshold", default="0.05", help="the slowdown to tolerate, as 0.05 (the default) or 5%%")
    options = parser.parse_args(arguments)
    threshold = _share(options.threshold)

    matched = match(list(load_cases([options.old]).values()), list(load_cases([options.new]).values()))
    pairs = [(old, new) for old, new in matched if old and new]
    if not pairs:
        raise InputError(f"No case is in both {options.old} and {options.new}. Run the same command for each.")
    if not any(old.status == "ok" for old, _ in pairs):
        raise InputError(f"None of the cases in both was ok in {options.old}, so there is nothing to compare with.")
    failures = _print_changes(pairs, threshold)
    show()
    only_old = [old.name for old, new in matched if old and not new]
    only_new = [new.name for old, new in matched if new and not old]
    for folder, names in ((options.old, only_old), (options.new, only_new)):
        if names:
            show(f"Only in {folder}: {'; '.join(names)}")
    differences = [line for old, new in pairs if old.status == new.status == "ok" for line in _differences(old, new)]
    if differences:
        show("\n  ".join(["What differed:", *dict.fromkeys(differences)]))
    else:
        show("Settings, host and versions are the same.")
    show("\n".join(failures) or f"No significant slowdown past {100 * threshold:g}%.")
    return 1 if failures else 0


def _print_changes(pairs: Sequence[tuple[Result, Result]], threshold: float) -> list[str]:
    """Print a row for each case, and return a line for each that fails the gate."""
    both_ok = {new.id: (old.rates, new.rates) for old, new in pairs if old.status == new.status == "ok"}
    change_of = dict(zip(both_ok, changes(list(both_ok.values())), strict=True))
    rows, failures = [], []
    for old, new in pairs:
        row = [new.name, _rate_or_outcome(old), _rate_or_outcome(new)]
        if change := change_of.get(new.id):
            interval = "{:.2f}-{:.3g}".format(*change.interval) if change.interval else ""
            doubt = _doubt(old, new, change, threshold)
            rows.append([*row, f"{change.ratio:.2f}", interval, "cannot be judged" if doubt else change.verdict])
            if doubt:
                failures.append(f"Cannot judge {new.name}: {doubt}")
            elif change.is_regression(threshold):
                failures.append(f"Regression: {new.name} is {1 - change.ratio:.0%} slower.")
        elif old.status == "ok":
            rows.append([*row, "", "", "stopped being ok"])
            failures.append(f"Regression: {new.name} is now {new.outcome}: {new.reason or 'it has not ended.'}")
        else:
            rows.append([*row, "", "", ""])
    print_table(["case", "old", "new", "new / old", "95% interval", "verdict"], rows, numbers=range(1, 5), wrap=0)
    return failures


def _doubt(old: Result, new: Result, change: Change, threshold: float) -> str:
    """Why a change cannot be judged, with the cure, or nothing if it can."""
    unlike = [
        f"{name} {describe(old)} against {describe(new)}"
        for name, describe in CONDITIONS.items()
        if describe(old) != describe(new)
    ]
    if unlike:
        return f"it ran under unlike conditions ({'; '.join(unlike)}). Measure both sides alike."
    if has_short_window(old) or has_short_window(new):
        return "its timed window was too short. Raise max_seconds or n_samples."
    if change.interval is None:
        return "with one trial on each side, the noise is unknown. Use repeats=3."
    if change.may_hide_regression(threshold) and not change.is_regression(threshold):
        return f"it seems {1 - change.ratio:.0%} slower, but its trials vary too much to tell. Raise repeats."
    return ""


def _rate_or_outcome(result: Result) -> str:
    return rate(result.metrics["samples_per_sec"]) if result.status == "ok" else result.outcome


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share < 1:
        raise InputError(f"--threshold {text} should be a share below 1, such as 0.1, or a percentage, such as 10%.")
    return share


def _differences(old: Result, new: Result) -> list[str]:
    def facts(result: Result) -> dict[str, object]:
        about = {
            "data": result.dataset.fingerprint,
            "host": result.host,
            "version": result.versions,
            "commit": result.commit,
        }
        return {key: value for key, value in result.parameters.items() if key not in INCIDENTAL} | flatten(about)

    before, after = facts(old), facts(new)
    changed = (key for key in before | after if before.get(key) != after.get(key))
    return [f"{key}: {as_typed(before.get(key))} -> {as_typed(after.get(key))}" for key in changed]
