"""The start of the answer for cases with a training step: does the loader hold the model back, and what would not?"""

from collections.abc import Iterator

from bench.report import races
from bench.report.formatting import all_of, duration, percent, plural, rate, rates_of, some_of, times
from bench.report.points import Point, command_for
from bench.results.claims import cached_bytes, has_model_limit, has_unsure_waiting, keeps_model_busy, needs_of
from bench.results.ranking import WINDOW_TOO_SHORT, Group
from bench.results.schema import Result
from bench.results.summary import compute_share
from bench.system.console import command_line
from bench.system.disk import human_size
from bench.watch import BUSY_WAIT_SHARE

_FINEST_SHARE = 0.02


def verdict(group: Group) -> str:
    """Whether a case keeps the model busy: yes, no, or too noisy to tell."""
    first = group.ranked[0]
    fault = f", but it {group.shuffle_faults[first.id]}" if first.id in group.shuffle_faults else ""
    if keeps_model_busy(first):
        busy = [case for case in group.tiers[0] if keeps_model_busy(case)]
        keeps = f"{all_of([case.name for case in busy])} keep{'s' * (len(busy) == 1)} the model busy"
        when = " after the first epoch" if any("first_epoch_samples_per_sec" in case.metrics for case in busy) else ""
        return f"{keeps}{when}{_cost(group)}, at {rates_of(busy)}{fault}."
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


def points(group: Group) -> Iterator[Point]:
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
        yield Point("Epoch", _epoch(first))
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


def _cost(group: Group) -> str:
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


def _epoch(result: Result) -> str:
    if "epoch_hours" not in result.metrics:
        return races.NO_JOB_TIME
    seconds, dataset = 3600 * result.metrics["epoch_hours"], result.dataset
    n_rows, about = dataset.epoch_rows * dataset.scale, "about " if dataset.whole_n_obs else ""
    text = f"{duration(seconds)} for the whole dataset, which has {about}{round(n_rows):,} such rows."
    if keeps_model_busy(result) is False:
        text += f" Without waiting it would take {duration(seconds * result.metrics['compute_share'])}."
    if at_first := result.metrics.get("first_epoch_samples_per_sec"):
        text += f" The first epoch, with opening, takes {duration(n_rows / at_first)}."
    return text
