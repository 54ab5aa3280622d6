"""Which case to choose, how sure that is, and what it costs, in words for the page, the terminal and Markdown."""

from collections import Counter
from collections.abc import Iterator

from bench.report.formatting import (
    METRIC_COLUMNS,
    NOT_AUDITED,
    capitalised,
    duration,
    percent,
    plural,
    rate,
    some_of,
    speed_in_words,
)
from bench.report.tables import unfairness
from bench.report.verdicts import (
    NO_JOB_TIME,
    Answer,
    Point,
    command_for,
    doubts,
    lead,
    model_points,
    model_verdict,
    parts_of_job,
    race_verdict,
)
from bench.results.claims import has_model_limit, has_small_sample, holds_beyond_memory, large_enough_sample, nearest
from bench.results.findings import Findings
from bench.results.identity import listed, worth_saying
from bench.results.metrics import epochs_to_overtake, job_seconds
from bench.results.ranking import WINDOW_TOO_SHORT, Group, speed
from bench.results.schema import Result
from bench.system.console import command_line
from bench.system.disk import human_size

_LIMITS = {
    "copy": "this machine can copy these rows in memory",
    "disk": "this machine's disk can read these rows",
    "bus": "the bus can carry these rows to the GPU",
}
_NOT_AT_SCALE = "This rate need not hold for data that is larger than memory. Measure that:"
ATLAS_ROWS = 100_000_000


def answers(findings: Findings) -> list[Answer]:
    """An answer for each sweep of the batch size and for each group, or one that says that nothing was measured."""
    if findings.groups:
        swept = [_on_batch_sizes(findings, group) for group in findings.across_batch_sizes if len(group.eligible) > 1]
        return [*swept, *(_answer(findings, group) for group in findings.groups)]
    statuses = Counter(result.outcome for result in findings.cases.values())
    return [Answer(f"Nothing was measured ({', '.join(f'{count} {status}' for status, count in statuses.items())}).")]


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


def _answer(findings: Findings, group: Group) -> Answer:
    conditions = _conditions(findings, group)
    if not group.ranked:
        all_too_short = set(group.barred.values()) == {WINDOW_TOO_SHORT}
        headline = "No rate can be trusted yet." if all_too_short else "No case kept to the limits that it was given."
        return Answer(headline, conditions, details=list(_not_ranked(group)))
    first, is_race = group.ranked[0], len(group.ranked) > 1
    headline, verdicts = _verdict(group), list(doubts(group)) if not group.busy else []
    if has_model_limit(first) and group.epochs:
        verdicts += [Point("Later epochs" if group.epochs > 1 else "Once running", model_verdict(group))]
    elif has_model_limit(first):
        verdicts = [*([Point("Time", headline)] if is_race else []), *verdicts]
        headline = model_verdict(group)
    if has_model_limit(first):
        verdicts += model_points(group)
    if first.config["epochs"] and not group.epochs:
        verdicts.append(Point("Whole job", NO_JOB_TIME))
    details = [
        Point("Measured", _measured(first)),
        *([parts_of_job(first, group.epochs or 1)] if group.has_job_times else []),
        *(() if group.busy else (*lead(group), *_passed_over(group))),
        *_not_ranked(group),
        *_cautions(group),
        *(Point("Warning", warning) for warning in first.warnings),
        Point("Cost", cost_in_words(first)),
        *_headroom(first),
        *_at_scale(first),
        Point("To repeat it", "", command_line(["bench", *first.arguments])),
    ]
    return Answer(headline, conditions, verdicts, details, first)


def _on_batch_sizes(findings: Findings, group: Group) -> Answer:
    note = Point("Batch size", "This goes by speed alone. The batch size also changes what a model learns.")
    conditions = _conditions(findings, group, besides="batch")
    return Answer(_verdict(group), conditions, [note, *doubts(group)], list(_cautions(group)), group.ranked[0])


def _conditions(findings: Findings, group: Group, besides: str = "") -> str:
    own = {name: describe(group.cases[0]) for name, describe in findings.unshared.items() if name != besides}
    if own.get("data") == group.cases[0].dataset.name:  # Here there is room for its shape.
        del own["data"]
    return capitalised(listed(worth_saying(group.cases[0], [besides]) | own))


def _verdict(group: Group) -> str:
    first = group.ranked[0]
    if len(group.ranked) > 1:
        verdict = race_verdict(group)
    elif len(group.cases) == 1:
        verdict = f"{first.name} is the only case that was measured{' like this' if group.title else ''}"
    else:
        verdict = f"{first.name} is the only case that can be ranked"
    if len(group.ranked) == 1:
        verdict += f": {speed_in_words(first)}."
    gives_one_epoch = group.epochs or (group.has_job_times and len(group.ranked) > 1)
    if not gives_one_epoch and (at_first := first.metrics.get("first_epoch_samples_per_sec")):
        verdict += f" The first epoch of {first.name} runs at {rate(at_first)} samples/s."
    if first.id in group.shuffle_faults:
        return f"No case shuffles well. {verdict} {first.name} {group.shuffle_faults[first.id]}."
    return verdict


def _measured(result: Result) -> str:
    cells = {name: METRIC_COLUMNS[name].cell(result) for name in ("samples/s", "95% interval", "MB/s", "mixing")}
    facts = {"store": result.conditions.store, "layout": result.conditions.layout or "", **cells}
    trials = f"{len(result.trials)} trials" if len(result.trials) > 1 else "a single trial"
    text = f"{result.name}, in {trials}: {listed({name: fact for name, fact in facts.items() if fact})}."
    return f"{text} {NOT_AUDITED}" if result.conditions.changes_values else text


def _cautions(group: Group) -> Iterator[Point]:
    if text := unfairness(group):
        yield Point("Warning", text)


def _passed_over(group: Group) -> Iterator[Point]:
    """The fastest case that shuffles badly, if it is faster than the first."""
    for result in sorted(group.cases, key=speed, reverse=True):
        if speed(result) > speed(group.ranked[0]) and group.note(result) == group.shuffle_faults.get(result.id):
            yield Point("Passed over", f"{result.name} gave {speed_in_words(result)}, but it {group.note(result)}.")
            return


def _not_ranked(group: Group) -> Iterator[Point]:
    if names := [result.name for result in group.cases if group.note(result) == WINDOW_TOO_SHORT]:
        yield Point(
            "Not ranked",
            f"The timed window was too short for {some_of(names)}, whose true rate may be higher or lower. "
            "Raise max_seconds or n_samples.",
        )


def _headroom(result: Result) -> Iterator[Point]:
    if limit := nearest(result):
        name, share = limit
        if name in _LIMITS:  # The answer has opened with the model's.
            yield Point("Limit", f"It reaches {percent(share)} of the rate at which {_LIMITS[name]}.")
    else:
        yield Point("Limit", "Not measured. The machine's limits are unknown for small data, and for some jobs.")


def _at_scale(result: Result) -> Iterator[Point]:
    if result.workload != "epoch":
        return
    if epoch := atlas_epoch(result):
        yield Point("At scale", f"At this rate, an epoch of {ATLAS_ROWS // 10**6} million rows would take {epoch}.")
    elif str(result.conditions.page_cache).startswith("out_of_core"):
        yield Point(
            "At scale", "This sample is too small to tell the rate on an atlas. The warning says what would do."
        )
    elif result.conditions.holds_dataset and "kept_mb" not in result.metrics:
        yield Point("At scale", "It holds the whole dataset in memory, so it cannot read one that is larger.")
    elif not has_small_sample(result):
        yield Point("At scale", _NOT_AT_SCALE, command_for([result], {"page_cache": "out_of_core"}))
    elif (n_obs := result.conditions.least_n_obs or 0) <= (result.dataset.whole_n_obs or 0) or result.dataset.can_grow:
        key, value = large_enough_sample(result)
        larger = command_for([result], {"page_cache": "out_of_core", key: value} | _all_files(result))
        yield Point("At scale", _NOT_AT_SCALE, larger)
    else:
        yield Point("At scale", f"This dataset is too small to tell the rate on an atlas. That takes {n_obs:,} rows.")


def _all_files(result: Result) -> dict[str, object]:
    return {"dataset.n_files": None} if result.dataset.whole_n_obs and result.config["dataset"].get("n_files") else {}
