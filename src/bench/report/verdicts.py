"""The verdicts that open an answer: who is the quickest, and whether the loader holds the model back.

Where one is open, it comes with the command that would settle it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.report.formatting import (
    all_of,
    capitalised,
    duration,
    job_time,
    percent,
    plural,
    rate,
    rates_of,
    some_of,
    times,
)
from bench.results.claims import cached_bytes, has_model_limit, has_unsure_waiting, keeps_model_busy, needs_of
from bench.results.estimator import LEAD, centre
from bench.results.metrics import compute_share, epochs_to_overtake, job_seconds, jobs_of
from bench.results.ranking import WINDOW_TOO_SHORT, Group, Race
from bench.results.schema import Result, as_typed, flatten
from bench.system.console import command_line
from bench.system.disk import human_size
from bench.watch import BUSY_WAIT_SHARE

NO_JOB_TIME = "Unknown: this sample was in memory, and the whole dataset would not be. Use page_cache=out_of_core."
_FINEST_SHARE = 0.02


@dataclass(frozen=True)
class Point:
    """One line of an answer. A command, if there is one, follows the text."""

    topic: str
    text: str
    command: str = ""


@dataclass(frozen=True)
class Answer:
    """`verdicts` qualify the headline, and go wherever it does. `details` are about `first`, which heads the table."""

    headline: str
    conditions: str = ""
    verdicts: Sequence[Point] = ()
    details: Sequence[Point] = ()
    first: Result | None = None

    @property
    def points(self) -> list[Point]:
        return [*self.verdicts, *self.details]


def command_for(cases: Sequence[Result], settings: dict[str, object]) -> str:
    """The command that measures these cases by turns, with these settings on top."""
    given = [dict(_overrides(case)) for case in cases]
    if len(cases) > 1 and any(case.job_id for case in cases):
        settings = settings | {"hardware.by_turns": True}
    several_loaders = len({case.loader for case in cases}) > 1
    values: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for own in given for key in own if key.lstrip("+") not in settings):
        of_each = [
            own.get(key) or _unasked(case, key, beside_other_loaders=several_loaders)
            for case, own in zip(cases, given, strict=True)
        ]
        values[key] = list(dict.fromkeys(filter(None, of_each)))
    values |= {key: [as_typed(value)] for key, value in settings.items()}
    overrides = [f"{key}={','.join(own)}" for key, own in values.items()]
    is_sweep = any(len(own) > 1 for own in values.values())
    return command_line(["bench", *_not_overrides(cases[0]), *overrides, *(["-m"] if is_sweep else [])])


def race_verdict(group: Group) -> str:
    """One or two sentences, for a group that has several cases with a rank."""
    among = " that shuffles well" if any(key not in group.ranks for key in group.shuffle_faults) else ""
    outcome, one_epoch = _outcome(group.race, among), _one_epoch(group)
    if group.epochs:
        return f"For {plural(group.epochs, 'epoch')}, {outcome}."
    if one_epoch is None:
        return f"{capitalised(outcome) if group.race.is_open else outcome}."
    [leader, *ties] = group.race.leaders
    if _ids(one_epoch.leaders) == _ids(group.race.leaders):
        if not ties and (first := leader.metrics.get("first_epoch_samples_per_sec")):
            return f"For one epoch, with converting, and for many, {outcome} after a first epoch at {rate(first)}."
        return f"For one epoch and for many, {outcome}."
    long_run = "For many epochs"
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


def model_verdict(group: Group) -> str:
    """Whether a case keeps the model busy: yes, no, or too noisy to tell."""
    first = group.ranked[0]
    fault = f", but it {group.shuffle_faults[first.id]}" if first.id in group.shuffle_faults else ""
    if keeps_model_busy(first):
        busy = [case for case in group.tiers[0] if keeps_model_busy(case)]
        keeps = f"{all_of([case.name for case in busy])} keep{'s' * (len(busy) == 1)} the model busy"
        when = " after the first epoch" if any("first_epoch_samples_per_sec" in case.metrics for case in busy) else ""
        return f"{keeps}{when}{_cost_clause(group)}, at {rates_of(busy)}{fault}."
    # With `epochs`, the first case need not have the highest rate, and the verdict is on that case alone.
    cases = [first] if group.epochs else group.ranked
    if busy := list(filter(keeps_model_busy, cases)):
        names = all_of([case.name for case in busy])
        return f"The model is kept busy by {names}, but runs faster with {first.name}, at {rates_of([first])}{fault}."
    if unsure := next(filter(has_unsure_waiting, cases), None):
        cause = "It is too noisy to tell" if len(unsure.trials) > 1 else "A single trial cannot tell"
        return f"{cause} whether {unsure.name} keeps the model busy. It waits {_waiting(unsure)} of the time{fault}."
    waits = f"waits {_waiting(first)} of the time, at {rates_of([first])}{fault}."
    if group.epochs:
        return f"With {first.name} the model {waits}"
    among = " that shuffles well" if group.shuffle_faults and not fault else ""
    return f"No case{among} keeps the model busy. With {first.name} it {waits}"


def model_points(group: Group) -> Iterator[Point]:
    first, metrics = group.ranked[0], group.ranked[0].metrics
    limit = metrics["model_limit_samples_per_sec"]
    alone = f"On batches that are on the device already, it takes {rate(limit)} samples/s."
    if keeps_model_busy(first) is False:
        alone += f" A faster loader could make training up to {times(limit / metrics['samples_per_sec'])} as fast."
    yield Point("Model", alone)
    others = [
        case
        for case in group.cases
        if case is not first and has_model_limit(case) and group.note(case) != WINDOW_TOO_SHORT
    ]
    in_headline = {case.id for case in group.tiers[0] if keeps_model_busy(first)}
    if busy := [_noted(group, case) for case in others if keeps_model_busy(case) and case.id not in in_headline]:
        yield Point("Busy", f"It is {'also ' if keeps_model_busy(first) else ''}kept busy by {some_of(busy)}.")
    if slow := [f"{_waiting(case)} with {case.name}" for case in others if not keeps_model_busy(case)]:
        yield Point("Waiting", f"It waits {some_of(slow)}.")
    if unsure := list(filter(has_unsure_waiting, group.ranked)):
        text = f"More trials would tell on which side of {BUSY_WAIT_SHARE:.0%} the waiting lies:"
        yield Point("Unsure", text, command_for(unsure, {"repeats": max(map(_trials_to_settle, unsure))}))
    if not group.epochs:
        yield Point("Epoch", _epoch_in_words(first))
    if not group.is_search and "job_memory_mb" in metrics:
        memory = human_size(1e6 * metrics["job_memory_mb"])
        yield Point(
            "Job", f"{first.name} kept {metrics['busy_cpus']:.1f} CPUs busy, and used {memory} of memory in all."
        )
    if not group.is_search:
        aim = "fewest CPUs that keep it busy" if keeps_model_busy(first) else "settings with which it waits least"
        yield Point("Next", f"Find the {aim}:", command_line(["bench", "tune", *first.arguments]))


def job_line(result: Result) -> str:
    """What to ask a scheduler for."""
    needs = needs_of(result)
    on_gpu = result.conditions.device == "cuda"
    unit = "GPU" if on_gpu else "training process (measured without a GPU)"
    line = f"Ask for {plural(needs.cpus, 'CPU')} and {needs.memory_gb} GB for each {unit}"
    if cached := cached_bytes(result):
        line += f", with room for {human_size(cached)} of files in the page cache"
    flags = "--cpus-per-gpu={} --mem-per-gpu={}G" if on_gpu else "--cpus-per-task={} --mem={}G"
    return f"{line}: {flags.format(needs.cpus, needs.memory_gb)}"


def _not_overrides(result: Result) -> list[str]:
    """The flags with their values, and any keys to remove."""
    words = result.arguments
    return [word for before, word in zip(["", *words], words, strict=False) if "=" not in word or before[:2] == "--"]


def _overrides(result: Result) -> list[tuple[str, str]]:
    others = _not_overrides(result)
    parts = (word.partition("=") for word in result.arguments if word not in others)
    return [(key, value) for key, _, value in parts]


def _unasked(result: Result, key: str, *, beside_other_loaders: bool) -> str | None:
    """The value that a case had for a setting that its command left out, or None if it has no such setting.

    Another loader's setting of that name may not take null, so it then gets the value that this came to.
    """
    settings = flatten(result.config) | {"loader": result.loader, "store": "auto"}
    if beside_other_loaders and key.startswith("loader.") and settings.get(key) is None:
        came_to = result.parameters.get(key)
        return None if came_to is None else as_typed(came_to)
    return as_typed(settings[key]) if key in settings else None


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


def _cost_clause(group: Group) -> str:
    """The cheapest is named only if it is so alone, and no case whose waiting is open could be as cheap."""
    if len(group.busy) < 2:
        return ""
    if len(group.tiers[0]) > 1:
        return " at the same cost"
    rivals = filter(has_unsure_waiting, group.eligible)
    return "" if any(needs_of(case) <= needs_of(group.busy[0]) for case in rivals) else " at the lowest cost"


def _waiting(result: Result) -> str:
    """The share of the time, or its interval if that lies on both sides of what counts as busy."""
    metrics = result.metrics
    if keeps_model_busy(result) is None and "wait_share_low" in metrics:
        return f"{metrics['wait_share_low']:.0%} to {metrics['wait_share_high']:.0%}"
    return percent(metrics["wait_share"])


def _trials_to_settle(result: Result) -> int:
    computing = compute_share(result)
    assert computing is not None
    distance = abs(result.metrics["wait_share"] - BUSY_WAIT_SHARE)
    return computing.trials_to_resolve(max(_FINEST_SHARE, distance), len(result.trials))


def _noted(group: Group, case: Result) -> str:
    share = case.metrics["samples_per_sec"] / group.eligible[0].metrics["samples_per_sec"]
    is_slower = not group.epochs and case not in group.busy
    note = group.note(case) or (f"at only {percent(share)} of the highest rate" if is_slower else "")
    return f"{case.name} ({note})" if note else case.name


def _epoch_in_words(result: Result) -> str:
    if "epoch_hours" not in result.metrics:
        return NO_JOB_TIME
    seconds, dataset = 3600 * result.metrics["epoch_hours"], result.dataset
    n_rows, about = dataset.epoch_rows * dataset.scale, "about " if dataset.whole_n_obs else ""
    text = f"{duration(seconds)} for the whole dataset, which has {about}{round(n_rows):,} such rows."
    if keeps_model_busy(result) is False:
        text += f" Without waiting it would take {duration(seconds * result.metrics['compute_share'])}."
    if at_first := result.metrics.get("first_epoch_samples_per_sec"):
        text += f" The first epoch, with opening, takes {duration(n_rows / at_first)}."
    return text
