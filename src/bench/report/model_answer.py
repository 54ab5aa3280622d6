"""The start of the answer for cases with a training step: does the loader hold the model back, and what would not?"""

from collections.abc import Iterator

from bench.console import command_line
from bench.io.disk import human_size
from bench.report.formatting import duration, percent, plural, rate, some_of, times
from bench.report.groups import WINDOW_TOO_SHORT, Group
from bench.report.points import Point
from bench.results.claims import has_model_limit, keeps_model_busy
from bench.results.needs import cached_bytes, needs_of
from bench.results.schema import Result


def headline(group: Group) -> str:
    best = group.ranked[0]
    speed = f"{rate(best.metrics['samples_per_sec'])} samples/s"
    fault = f", but it {group.shuffle_faults[best.id]}" if best.id in group.shuffle_faults else ""
    if not group.busy:
        waiting = percent(best.metrics["wait_share"])
        return f"No case keeps the model busy. With {best.name} it waits {waiting} of the time, at {speed}{fault}."
    cheapest = " at the lowest cost" if len(group.busy) > 1 else ""
    return f"{best.name} keeps the model busy{cheapest}, at {speed}{fault}."


def points(group: Group) -> Iterator[Point]:
    best, metrics = group.ranked[0], group.ranked[0].metrics
    limit = metrics["model_limit_samples_per_sec"]
    alone = f"On batches that are on the device already, it takes {rate(limit)} samples/s."
    if not group.busy:
        alone += f" A faster loader could make training up to {times(limit / metrics['samples_per_sec'])} as fast."
    yield Point("Model", alone)
    others = [
        case
        for case in group.cases
        if case is not best and has_model_limit(case) and group.note(case) != WINDOW_TOO_SHORT
    ]
    if busy := [_noted(group, case) for case in others if keeps_model_busy(case)]:
        yield Point("Busy", f"It is {'also ' if group.busy else ''}kept busy by {some_of(busy)}.")
    if slow := [case for case in others if not keeps_model_busy(case)]:
        shares = [f"{percent(case.metrics['wait_share'])} with {case.name}" for case in slow]
        yield Point("Waiting", f"It waits {some_of(shares)}.")
    yield Point("Epoch", _epoch(best))
    if not group.is_search and "job_memory_mb" in metrics:
        memory = human_size(1e6 * metrics["job_memory_mb"])
        yield Point("Job", f"It kept {metrics['busy_cpus']:.1f} CPUs busy, and used {memory} of memory in all.")
    if not group.is_search:
        aim = "fewest CPUs that keep it busy" if group.busy else "settings with which it waits least"
        yield Point("Next", f"Find the {aim}:", command_line(["bench", "tune", *best.arguments]))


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


def _noted(group: Group, case: Result) -> str:
    note = group.note(case) or ("" if case in group.busy else "which slows the model itself")
    return f"{case.name} ({note})" if note else case.name


def _epoch(best: Result) -> str:
    if "epoch_hours" not in best.metrics:
        return "Unknown: this sample was in memory, and the whole dataset would not be. Use page_cache=out_of_core."
    seconds, whole = 3600 * best.metrics["epoch_hours"], best.dataset.whole_n_obs
    n_rows = round(best.dataset.epoch_rows * (whole or best.dataset.n_obs) / best.dataset.n_obs)
    text = f"{duration(seconds)} for the whole dataset, which has {'about ' if whole else ''}{n_rows:,} such rows."
    if not keeps_model_busy(best):
        text += f" Without waiting it would take {duration(seconds * best.metrics['compute_share'])}."
    return text
