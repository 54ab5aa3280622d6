"""What a resumed campaign keeps of its earlier cases. It never adds to what other code measured."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from bench.campaign.folders import Earlier
from bench.cells.listing import digest
from bench.console import say
from bench.plan import PlannedCase
from bench.results.schema import Result
from bench.trial.python_path import build_folders
from bench.versions import Versions, changed, has_digest

type VersionsNow = Callable[[PlannedCase, Result], dict[str, str]]

_MEASURED = ("trials", "audit", "metrics", "warnings", "conditions", "dataset", "host", "versions", "commit")


def beside_earlier(cases: Sequence[PlannedCase], earlier: Earlier, live_jobs: Sequence[str]) -> list[PlannedCase]:
    """Each case joins the earlier campaign. It is left alone if it is done or has a job, and else keeps its trials.

    If other code measured it, it becomes a new case, and the earlier result stays beside it.
    """
    if not earlier:
        return list(cases)
    _, first = next(iter(earlier.values()))
    versions_now, joined = _versions_now(), []
    other_code: set[str] = set()
    for planned in cases:
        result = planned.result.model_copy(update={"campaign": first.campaign})
        if result.key in earlier and (before := earlier[result.key][1]).status == "ok":
            now = versions_now(planned, before)
            if names := changed(before.versions, now):
                result.key += f"-{digest(now)[:8]}"
                other_code.update(names if result.key not in earlier else ())
        joined.append(_carried_on(replace(planned, result=result), earlier, live_jobs, versions_now))
    if other_code:
        say(f"The code of {', '.join(sorted(other_code))} has changed, so its cases are measured anew, beside the old.")
    return joined


def _carried_on(
    planned: PlannedCase, earlier: Earlier, live_jobs: Sequence[str], versions_now: VersionsNow
) -> PlannedCase:
    if planned.result.key not in earlier:
        return planned
    folder, before = earlier[planned.result.key]
    if before.is_complete or folder.job_id in live_jobs:
        return replace(planned, kept=True)
    now = versions_now(planned, before)
    if before.status == "invalid" or not before.trials or not now or changed(before.versions, now):
        return planned
    measured = {name: getattr(before, name) for name in _MEASURED}
    return replace(planned, result=planned.result.model_copy(update=measured))


def _versions_now() -> VersionsNow:
    """A function for the versions that a case's trial would now record, of the code that an earlier result names.

    Earlier releases recorded no digests, so for their results it finds nothing.
    """

    @cache
    def on_path(folders: tuple[str, ...]) -> Versions:
        return Versions([*folders, str(Path.cwd()), *sys.path])

    @cache
    def of(folders: tuple[str, ...], names: tuple[str, ...]) -> dict[str, str]:
        return on_path(folders).of(names)

    def versions_now(planned: PlannedCase, before: Result) -> dict[str, str]:
        if not any(map(has_digest, before.versions.values())):
            return {}
        return of(tuple(build_folders(planned.hydra["job"]["env_set"])), tuple(before.versions))

    return versions_now
