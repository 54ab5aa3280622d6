"""Who is the quickest, in words: for the job that was asked for, or else both for one epoch and for many."""

import math
from collections.abc import Iterator, Sequence

from bench.report.formatting import all_of, capitalised, job_time, plural, rates_of, times
from bench.report.points import Point, command_for
from bench.results.estimator import LEAD, centre
from bench.results.ranking import Group, Race
from bench.results.schema import Result
from bench.results.summary import epochs_to_overtake, job_seconds, jobs_of

NO_JOB_TIME = "Unknown: this sample was in memory, and the whole dataset would not be. Use page_cache=out_of_core."


def verdict(group: Group) -> str:
    """One or two sentences, for a group that has several cases with a rank."""
    among = " that shuffles well" if any(key not in group.ranks for key in group.shuffle_faults) else ""
    outcome, one_epoch = _outcome(group.race, among), _one_epoch(group)
    if group.epochs:
        return f"For {plural(group.epochs, 'epoch')}, {outcome}."
    if one_epoch is None:
        return f"{capitalised(outcome) if group.race.is_open else outcome}."
    if _ids(one_epoch.leaders) == _ids(group.race.leaders):
        return f"For one epoch and for many, {outcome}."
    long_run = "For many epochs"
    [leader, *ties] = group.race.leaders
    if not (ties or group.race.lacks_repeats or leader.id in _ids(one_epoch.leaders)):
        epochs = max(epochs_to_overtake(leader, other) for other in group.eligible if other is not leader)
        long_run = f"From about {epochs:,} epochs on"
    return f"For one epoch, {_outcome(one_epoch, among)}. {long_run}, {outcome}."


def doubts(group: Group) -> Iterator[Point]:
    """For a race that is still open, the command that would settle it."""
    if group.race.is_open:
        yield _to_settle(group.race, {})
    elif (one_epoch := _one_epoch(group)) and one_epoch.is_open:
        yield _to_settle(one_epoch, {"epochs": 1})


def lead(group: Group) -> Iterator[Point]:
    """How far the leader is ahead, or how far one of several could be."""
    race = group.race
    if race.is_open:
        return
    if len(race.leaders) > 1:
        yield Point("Lead", f"None of those that tie is over {race.most_lead - 1:.0%} ahead of the others.")
    elif len(race.tiers) > 1:
        second = race.tiers[1][0]
        ratio = times(race.ratio(race.leaders[0], second).value)
        stored = f"{second.conditions.store}, {second.conditions.layout}"
        yield Point("Lead", f"It is {ratio} as fast as the next, {second.name} ({stored}), and beyond the noise.")


def parts_of_job(result: Result, epochs: int) -> Point:
    jobs = jobs_of(result, epochs)
    parts = [f"{job_time(jobs[0].converting)} to convert"] if jobs[0].converting else []
    parts.append(f"{job_time(centre([job.first_epoch for job in jobs]))} for opening and the first epoch")
    if epochs > 1:
        parts.append(f"{job_time(centre([job.later_epochs for job in jobs]))} for the other {epochs - 1:,}")
    whole = ", scaled from the sample to the whole dataset" if result.dataset.whole_n_obs else ""
    return Point("Whole job" if epochs > 1 else "One epoch", f"It takes {', and '.join(parts)}{whole}.")


def _one_epoch(group: Group) -> Race | None:
    return Race(group.eligible, epochs=1) if group.has_job_times and not group.epochs else None


def _outcome(race: Race, among: str) -> str:
    """Such as "a is the fastest, at 100 samples/s"."""
    names, figures = all_of([result.name for result in race.leaders]), _figures(race)
    best = ("quickest" if race.epochs else "fastest") + among
    if race.lacks_repeats:
        return f"single trials cannot tell which is the {best} ({names} led, at {figures})"
    if race.is_open:
        return f"it is too noisy to tell which of {names} is the {best} ({figures})"
    return f"{names} {'tie for' if len(race.leaders) > 1 else 'is'} the {best}, at {figures}"


def _figures(race: Race) -> str:
    """The leader's rate or time, or the range of those of several."""
    if race.epochs:
        seconds = sorted(job_seconds(result, race.epochs) for result in race.leaders)
        return " to ".join(dict.fromkeys([job_time(seconds[0]), job_time(seconds[-1])]))
    return rates_of(race.leaders)


def _to_settle(race: Race, settings: dict[str, object]) -> Point:
    first, second, *_ = in_order = [result for tier in race.tiers for result in tier]
    ahead = race.ratio(first, second)
    share = max((LEAD - 1) / 2, math.log(ahead.value))
    repeats = ahead.trials_to_resolve(share, min(len(first.trials), len(second.trials)))
    cases = in_order if race.lacks_repeats else race.leaders
    which = " for one epoch" if settings else ""
    return Point(
        "Unsure", f"More trials would tell who leads{which}:", command_for(cases, settings | {"repeats": repeats})
    )


def _ids(results: Sequence[Result]) -> set[str]:
    return {result.id for result in results}
