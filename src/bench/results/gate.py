"""Whether anything got slower from one set of results to another: the verdict that `bench compare` prints."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.cells.errors import InputError
from bench.results.claims import has_short_window
from bench.results.comparable import CONDITIONS
from bench.results.comparison import Change, changes, match
from bench.results.schema import Result, as_typed, flatten, took_turns
from bench.results.settings import INCIDENTAL
from bench.versions import changed


@dataclass(frozen=True)
class Side:
    name: str
    results: Sequence[Result]


@dataclass(frozen=True)
class Judged:
    """A case that both sides have. There is a `change` if both were ok. `failure` says why it fails the gate."""

    old: Result
    new: Result
    verdict: str = ""
    change: Change | None = None
    failure: str = ""


@dataclass(frozen=True)
class Gate:
    """`only_old` and `only_new` name the cases that have no match. `differences` are those between matched ones."""

    old_name: str
    new_name: str
    threshold: float
    cases: Sequence[Judged]
    by_turns: bool
    only_old: Sequence[str]
    only_new: Sequence[str]
    differences: Sequence[str]

    @property
    def failures(self) -> list[str]:
        return [case.failure for case in self.cases if case.failure]

    @property
    def same_data(self) -> bool:
        return all(_same_data(case.old, case.new) for case in self.cases)

    @property
    def same_code(self) -> bool:
        return not any(changed(case.old.versions, case.new.versions) for case in self.cases)


def judge(before: Side, after: Side, threshold: float) -> Gate:
    """`threshold` is the slowdown to tolerate, as a share of the old rate."""
    matched = match(before.results, after.results)
    pairs = [(old, _named_like(old, new)) for old, new in matched if old and new]
    if not pairs:
        raise InputError(f"No case is in both {before.name} and {after.name}. Run the same command for each.")
    if not any(old.status == "ok" for old, _ in pairs):
        raise InputError(f"None of the cases in both was ok in {before.name}, so there is nothing to compare with.")
    both_ok = [(old, new) for old, new in pairs if old.status == new.status == "ok"]
    by_turns = all(map(took_turns, both_ok))
    found = changes([(old.rates, new.rates) for old, new in both_ok], paired=by_turns)
    change_of = {new.id: change for (_, new), change in zip(both_ok, found, strict=True)}
    return Gate(
        old_name=before.name,
        new_name=after.name,
        threshold=threshold,
        cases=[_judged(old, new, change_of.get(new.id), threshold) for old, new in pairs],
        by_turns=by_turns,
        only_old=[old.name for old, new in matched if old and not new],
        only_new=[new.name for old, new in matched if new and not old],
        differences=list(dict.fromkeys(line for old, new in both_ok for line in _differences(old, new))),
    )


def _named_like(old: Result, new: Result) -> Result:
    """Their names differ only if the same files lie elsewhere."""
    return new.model_copy(update={"varied": old.varied})


def _judged(old: Result, new: Result, change: Change | None, threshold: float) -> Judged:
    if old.status != "ok":
        return Judged(old, new)
    if change is None:
        failure = f"Regression: {new.name} is now {new.outcome}: {new.reason or 'it has not ended.'}"
        return Judged(old, new, "stopped being ok", failure=failure)
    if doubt := _doubt(old, new, change, threshold):
        return Judged(old, new, "cannot be judged", change, f"Cannot judge {new.name}: {doubt}")
    failure = f"Regression: {new.name} is {1 - change.ratio:.0%} slower." if change.is_regression(threshold) else ""
    return Judged(old, new, change.verdict, change, failure)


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


def _same_data(old: Result, new: Result) -> bool:
    return old.dataset.identity == new.dataset.identity or old.dataset.fingerprint == new.dataset.fingerprint


def _differences(old: Result, new: Result) -> list[str]:
    def facts(result: Result) -> dict[str, object]:
        about = {
            "data": None if _same_data(old, new) else result.dataset.identity,
            "host": result.host,
            "version": result.versions,
            "commit": result.commit,
        }
        return {key: value for key, value in result.parameters.items() if key not in INCIDENTAL} | flatten(about)

    before, after = facts(old), facts(new)
    if old.conditions.job == new.conditions.job and "genes" in before:  # Wherever their file lay.
        after["genes"] = before["genes"]
    keys = (key for key in before | after if before.get(key) != after.get(key))
    return [f"{key}: {as_typed(before.get(key))} -> {as_typed(after.get(key))}" for key in keys]
