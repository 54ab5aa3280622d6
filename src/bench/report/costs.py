"""What a case costs in time, disk and memory, and when converting has paid for itself."""

from bench.report.formatting import duration, plural
from bench.results.claims import holds_beyond_memory
from bench.results.ranking import WINDOW_TOO_SHORT, Group
from bench.results.schema import Result
from bench.results.summary import epochs_to_overtake, job_seconds
from bench.system.disk import human_size

ATLAS_ROWS = 100_000_000


def cost_in_words(result: Result) -> str:
    metrics, sentences = result.metrics, []
    if "conversion_seconds" in metrics:
        sentences.append(
            f"Converting to {result.conditions.store} took {duration(metrics['conversion_seconds'])}, "
            f"and {size(result, 'store_size_mb')} of disk."
        )
        if library := result.conditions.writer_stood_in_for:
            sentences.append(f"That is the time of loaderbench's writer, and not of {library}'s own.")
    elif result.conditions.in_place:
        sentences.append("No conversion and no more disk: it reads the files where they lie.")
    elif "store_size_mb" in metrics:
        sentences.append(f"Its store takes {size(result, 'store_size_mb')}.")
    if memory := size(result, "peak_memory_mb"):
        on_gpu = size(result, "peak_gpu_memory_mb")
        sentences.append(f"It used {memory} of memory{f', and {on_gpu} on the GPU' if on_gpu else ''}.")
    if job_memory := size(result, "job_memory_mb"):
        sentences.append(f"With Python, its libraries and any model, the whole job used {job_memory}.")
    return " ".join(sentences)


def size(result: Result, metric: str) -> str:
    """A metric in MB as a size such as "2.3 GB", or nothing if the case lacks it."""
    return human_size(1e6 * result.metrics[metric]) if metric in result.metrics else ""


def atlas_epoch(result: Result) -> str:
    """The time for an epoch of `ATLAS_ROWS`, or nothing if the rate need not hold at that size."""
    return duration(ATLAS_ROWS / result.metrics["samples_per_sec"]) if holds_beyond_memory(result) else ""


def best_in_place(group: Group) -> Result | None:
    """The fastest case that needs no conversion and whose rate can be trusted. It shuffles well if any does."""
    in_place = [case for case in group.cases if case.conditions.in_place and group.note(case) != WINDOW_TOO_SHORT]
    return next((case for case in in_place if case.id not in group.shuffle_faults), in_place[0] if in_place else None)


def payback(group: Group, result: Result) -> str:
    """When converting has paid for itself, against the group's best case that needs no conversion."""
    if "conversion_seconds" not in result.metrics:
        return "no conversion"
    if group.note(result) == WINDOW_TOO_SHORT:
        return WINDOW_TOO_SHORT
    if (rival := best_in_place(group)) is None:
        return "every case needs a conversion"
    if not group.has_job_times:
        return "unknown for the whole dataset"
    is_ahead_at_first = job_seconds(result, 1) < job_seconds(rival, 1) and not group.ties(result, rival, epochs=1)
    if group.ties(result, rival):
        return f"1 epoch, against {rival.name}" if is_ahead_at_first else f"no clear gain: it ties with {rival.name}"
    if result.metrics["samples_per_sec"] > rival.metrics["samples_per_sec"]:
        return f"{plural(epochs_to_overtake(result, rival), 'epoch')}, against {rival.name}"
    if is_ahead_at_first:
        return f"only below {epochs_to_overtake(rival, result):,} epochs, against {rival.name}"
    return f"never: {rival.name} is faster"
