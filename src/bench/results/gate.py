"""Whether anything got slower from one set of results to another: the verdict that `bench compare` prints."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from bench.cells.errors import InputError
from bench.results.claims import has_short_window
from bench.results.estimator import Estimate
from bench.results.identity import INCIDENTAL, VERSION, Identity, renamed
from bench.results.metrics import pooled
from bench.results.ranking import comparison_of
from bench.results.schema import Result, as_typed, flatten, grouped
from bench.system.host import changed

type Outcome = Literal["passed", "failed", "unknown"]

_FINEST_SHARE = 0.01
type ByName = dict[Hashable, list[Result]]

BUILD = "hydra.job.env_set.PYTHONPATH"


@dataclass(frozen=True)
class Side:
    """`damaged` are the folders of its results that cannot be read."""

    name: str
    results: Sequence[Result]
    damaged: Sequence[str] = ()


@dataclass(frozen=True)
class Judged:
    """A case that both sides have. `change` is the new rate over the old, if both were ok.

    `failure` says why it does not pass. If more trials would tell, `repeats` is about how many.
    """

    old: Result
    new: Result
    verdict: str = ""
    change: Estimate | None = None
    outcome: Outcome = "passed"
    failure: str = ""
    repeats: int = 0


@dataclass(frozen=True)
class Gate:
    """`only_old` and `only_new` name the cases that have no match, and `lost` those of the first that had a rate.

    `differences` are those between matched cases.
    """

    old: Side
    new: Side
    threshold: float
    cases: Sequence[Judged]
    by_turns: bool
    only_old: Sequence[str]
    only_new: Sequence[str]
    lost: Sequence[str]
    differences: Sequence[str]

    @property
    def outcome(self) -> Outcome:
        outcomes = {case.outcome for case in self.cases}
        if self.lost or "failed" in outcomes:
            return "failed"
        return "unknown" if self.old.damaged or self.new.damaged or "unknown" in outcomes else "passed"

    @property
    def failures(self) -> list[str]:
        damaged = dict.fromkeys([*self.old.damaged, *self.new.damaged])
        return [
            *(f"Lost: {name} has no result in {self.new.name}. Measure it there too." for name in self.lost),
            *(f"Cannot judge the case in {folder}: its result is damaged. Measure it again." for folder in damaged),
            *(case.failure for case in self.cases if case.failure),
        ]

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
    changes, by_turns = {}, False
    if both_ok:
        comparison = comparison_of([side for pair in both_ok for side in pair])
        changes = {new.id: comparison.ratio(2 * n + 1, 2 * n, len(both_ok)) for n, (_, new) in enumerate(both_ok)}
        by_turns = comparison.by_turns
    return Gate(
        old=before,
        new=after,
        threshold=threshold,
        cases=[_judged(old, new, changes.get(new.id), threshold) for old, new in pairs],
        by_turns=by_turns,
        only_old=[old.name for old, new in matched if old and not new],
        only_new=[new.name for old, new in matched if new and not old],
        lost=[old.name for old, new in matched if old and old.status == "ok" and not new],
        differences=list(dict.fromkeys(line for old, new in both_ok for line in _differences(old, new))),
    )


def outcome_of(change: Estimate, threshold: float) -> Outcome:
    """A change passes if it is measured within the threshold, and its interval rules out twice the threshold."""
    if change.high < 1 - threshold:
        return "failed"
    is_within = change.has_interval and change.value >= 1 - threshold and change.low >= 1 - 2 * threshold
    return "passed" if is_within else "unknown"


def _named_like(old: Result, new: Result) -> Result:
    """Their names differ only if the same files lie elsewhere."""
    return new.model_copy(update={"varied": old.varied})


def _judged(old: Result, new: Result, change: Estimate | None, threshold: float) -> Judged:
    if old.status != "ok":
        return Judged(old, new)
    if change is None:
        failure = f"Regression: {new.name} is now {new.outcome}: {new.reason or 'it has not ended.'}"
        return Judged(old, new, "stopped being ok", outcome="failed", failure=failure)
    if doubt := _doubt(old, new):
        return Judged(old, new, "cannot be judged", change, "unknown", f"Cannot judge {new.name}: {doubt}")
    outcome = outcome_of(change, threshold)
    if outcome == "failed":
        return Judged(old, new, "slower", change, outcome, f"Regression: {new.name} is {1 - change.value:.0%} slower.")
    if outcome == "passed":
        verdict = "faster" if change.low > 1 else "slower" if change.high < 1 else "no clear difference"
        return Judged(old, new, verdict, change)
    failure = f"Cannot judge {new.name}: with one trial on each side, the noise is unknown."
    if change.has_interval:
        seems = f"{abs(1 - change.value):.0%} {'slower' if change.value < 1 else 'faster'}"
        failure = f"Too noisy to judge {new.name}: it seems {seems}, and could be {1 - change.low:.0%} slower."
    repeats = change.trials_to_resolve(max(_FINEST_SHARE, threshold), min(len(old.trials), len(new.trials)))
    return Judged(old, new, "cannot be judged", change, outcome, failure, repeats)


def _doubt(old: Result, new: Result) -> str:
    """Why no number of trials could judge a change, with the cure, or nothing."""
    before, after = Identity.of(old).conditions, Identity.of(new).conditions
    unlike = [f"{name} {before[name]} against {after[name]}" for name in before if before[name] != after[name]]
    if unlike:
        return f"it ran under unlike conditions ({'; '.join(unlike)}). Measure both sides alike."
    if has_short_window(old) or has_short_window(new):
        return "its timed window was too short. Raise max_seconds or n_samples."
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


def builds_of(results: Iterable[Result]) -> dict[str, list[Result]]:
    """The cases under each value of PYTHONPATH, in the order in which those were given."""
    return grouped(results, lambda result: str(Identity.of(result).settings.get(BUILD, "")))


def match(old: Sequence[Result], new: Sequence[Result]) -> list[tuple[Result | None, Result | None]]:
    """Pair each old case with the new one of the same name. A case on one side only is paired with None.

    A case is named by its loader, and by the settings that vary within either side. Any other setting that differs
    between the sides is the change that is being judged. Cases of the same name on one side are pooled.
    """
    keys_by_loader: dict[str, set[str]] = {}
    for result in (*renamed(old), *renamed(new)):
        keys = {key for key in result.varied if not key.startswith(VERSION)}
        keys_by_loader.setdefault(result.loader, set()).update(keys)
    sides = [_by_name(side, keys_by_loader, portable=False) for side in (old, new)]
    portable = [_by_name(side, keys_by_loader, portable=True) for side in (old, new)]
    if list(map(len, portable)) == list(map(len, sides)) and _n_shared(portable) > _n_shared(sides):
        sides = portable
    before, after = ({name: _pooled(repeats) for name, repeats in side.items()} for side in sides)
    return [(before.get(name), after.get(name)) for name in before | after]


def _n_shared(sides: Sequence[ByName]) -> int:
    return len(sides[0].keys() & sides[1].keys())


def _by_name(results: Sequence[Result], keys_by_loader: dict[str, set[str]], *, portable: bool) -> ByName:
    """A name is made of what was asked, and not of what that came to."""
    by_name: ByName = {}
    for result in results:
        keys, identity = sorted(keys_by_loader[result.loader]), Identity.of(result)
        named = result.model_copy(update={"varied": {key: identity.settings.get(key) for key in keys}})
        by_name.setdefault(identity.to_match(keys, portable=portable), []).append(named)
    return by_name


def _pooled(repeats: Sequence[Result]) -> Result:
    for one, other in combinations(repeats, 2):
        if names := changed(one.versions, other.versions):
            raise InputError(
                f"One side has {one.name} with two builds of {names[0]}: {one.versions[names[0]]} and "
                f"{other.versions[names[0]]}. Give each side a folder with one build."
            )
    return pooled(repeats)
