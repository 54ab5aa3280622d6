"""What a case costs in time, disk and memory, and when converting has paid for itself."""

from bench.io.disk import human_size
from bench.report.formatting import duration, rate
from bench.report.groups import WINDOW_TOO_SHORT, Group
from bench.results.claims import holds_beyond_memory
from bench.results.schema import Result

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


def epochs_to_pay(result: Result, rival: Result) -> float | None:
    """The epochs after which a case's conversion has saved its own time against a rival, or None if it never does."""
    own_rate, rival_rate = (case.metrics["samples_per_sec"] for case in (result, rival))
    return epochs_to_save(result.metrics["conversion_seconds"], result.dataset.epoch_rows, own_rate, rival_rate)


def epochs_to_save(seconds: float, epoch_rows: int, own_rate: float, rival_rate: float) -> float | None:
    saved_in_an_epoch = epoch_rows * (1 / rival_rate - 1 / own_rate)
    return seconds / saved_in_an_epoch if saved_in_an_epoch > 0 else None


def payback(group: Group, result: Result) -> str:
    """When converting has paid for itself, against the group's best case that needs no conversion."""
    if "conversion_seconds" not in result.metrics:
        return "no conversion"
    if group.note(result) == WINDOW_TOO_SHORT:
        return WINDOW_TOO_SHORT
    if (rival := best_in_place(group)) is None:
        return "every case needs a conversion"
    if rival in group.busy:
        return f"never: {rival.name} keeps the model busy"
    if group.ties(result, rival):
        return f"no clear gain: it ties with {rival.name}"
    epochs = epochs_to_pay(result, rival)
    return f"never: {rival.name} is faster" if epochs is None else f"{rate(epochs)} epochs, against {rival.name}"
