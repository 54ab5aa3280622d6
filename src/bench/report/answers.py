"""Which case to choose, how sure that is, and what it costs, in words for the page, the terminal and Markdown."""

from collections import Counter
from collections.abc import Iterator

from bench.console import command_line
from bench.report import model_answer
from bench.report.costs import ATLAS_ROWS, atlas_epoch, cost_in_words
from bench.report.findings import Findings
from bench.report.formatting import METRIC_COLUMNS, NOT_AUDITED, capitalised, percent, rate, some_of, times
from bench.report.groups import WINDOW_TOO_SHORT, Group
from bench.report.points import Answer, Point
from bench.results.claims import has_model_limit
from bench.results.comparable import listed, worth_saying
from bench.results.limits import nearest
from bench.results.schema import Result

_LIMITS = {
    "copy": "this machine can copy these rows in memory",
    "disk": "this machine's disk can read these rows",
    "bus": "the bus can carry these rows to the GPU",
}


def answers(findings: Findings) -> list[Answer]:
    """An answer for each group, or a single one that says that nothing was measured."""
    if findings.groups:
        return [_answer(findings, group) for group in findings.groups]
    statuses = Counter(result.outcome for result in findings.cases.values())
    return [Answer(f"Nothing was measured ({', '.join(f'{count} {status}' for status, count in statuses.items())}).")]


def _answer(findings: Findings, group: Group) -> Answer:
    own = {name: describe(group.cases[0]) for name, describe in findings.unshared.items()}
    if own.get("data") == group.cases[0].dataset.name:  # Here there is room for its shape.
        del own["data"]
    conditions = capitalised(listed(worth_saying(group.cases[0]) | own))
    if not group.ranked:
        all_too_short = set(group.barred.values()) == {WINDOW_TOO_SHORT}
        headline = "No rate can be trusted yet." if all_too_short else "No case kept to the limits that it was given."
        return Answer(headline, conditions, list(_not_ranked(group)))
    best = group.ranked[0]
    points = [
        Point("Measured", _measured(best)),
        *(() if group.busy else (*_lead(group), *_passed_over(group))),
        *_not_ranked(group),
        *(Point("Warning", warning) for warning in best.warnings),
        Point("Cost", cost_in_words(best)),
        *_headroom(best),
        *_at_scale(best),
        Point("To repeat it", "", command_line(["bench", *best.arguments])),
    ]
    if has_model_limit(best):
        return Answer(model_answer.headline(group), conditions, points, best, list(model_answer.points(group)))
    return Answer(f"{_verdict(group)}: {_rate(best)}.", conditions, points, best)


def _verdict(group: Group) -> str:
    best = group.ranked[0]
    if best.id in group.shuffle_faults:
        return f"No case shuffles well. The fastest is {best.name}, which {group.shuffle_faults[best.id]}"
    if len(group.cases) == 1:
        return f"{best.name} is the only case that was measured{' like this' if group.title else ''}"
    if len(group.ranked) == 1 and WINDOW_TOO_SHORT in group.barred.values():
        return f"{best.name} is the only case that can be ranked"
    place = "ties for the fastest" if len(group.tiers[0]) > 1 else "is the fastest"
    return f"{best.name} {place}{' that still shuffles well' if 'mixing' in best.metrics else ''}"


def _rate(result: Result) -> str:
    return f"{rate(result.metrics['samples_per_sec'])} samples/s"


def _measured(best: Result) -> str:
    cells = {name: METRIC_COLUMNS[name].cell(best) for name in ("95% interval", "MB/s", "mixing")}
    facts = {"store": best.conditions.store, "layout": best.conditions.layout or "", **cells}
    trials = f"the median of {len(best.trials)} trials" if len(best.trials) > 1 else "a single trial"
    text = f"{capitalised(trials)}, with {listed({name: fact for name, fact in facts.items() if fact})}."
    return f"{text} {NOT_AUDITED}" if best.conditions.changes_values else text


def _lead(group: Group) -> Iterator[Point]:
    """Whether the best case's lead is more than noise."""
    best, *ties = group.tiers[0]
    if ties:
        yield Point(
            "Lead",
            f"It is within the noise of {some_of([result.name for result in ties])}. "
            f"A lead would take {times(group.margin(best, ties[0]))} the rate, or less with more repeats.",
        )
    elif len(group.ranked) > 1:
        second = group.ranked[1]
        ratio = times(best.metrics["samples_per_sec"] / second.metrics["samples_per_sec"])
        lead = f"That is {ratio} the next, {second.name} ({second.conditions.store}, {second.conditions.layout})"
        if min(len(best.trials), len(second.trials)) > 1:
            yield Point("Lead", f"{lead}, and beyond the noise.")
        else:
            yield Point("Lead", f"{lead}. With a single trial the noise is unknown: use repeats=3.")


def _passed_over(group: Group) -> Iterator[Point]:
    """The fastest case that shuffles badly, if it is faster than the best."""
    for result in group.cases[: group.cases.index(group.ranked[0])]:
        if group.note(result) == group.shuffle_faults.get(result.id):
            yield Point("Passed over", f"{result.name} gave {_rate(result)}, but it {group.note(result)}.")
            return


def _not_ranked(group: Group) -> Iterator[Point]:
    if names := [result.name for result in group.cases if group.note(result) == WINDOW_TOO_SHORT]:
        yield Point(
            "Not ranked",
            f"The timed window was too short for {some_of(names)}, whose true rate may be higher or lower. "
            "Raise max_seconds or n_samples.",
        )


def _headroom(best: Result) -> Iterator[Point]:
    if "wait_share" in best.metrics and not has_model_limit(best):  # As results were saved before there was a limit.
        yield Point("Waiting", f"The training step waited for data {percent(best.metrics['wait_share'])} of the time.")
    if limit := nearest(best):
        name, share = limit
        if name in _LIMITS:  # The answer has opened with the model's.
            yield Point("Limit", f"It reaches {percent(share)} of the rate at which {_LIMITS[name]}.")
    else:
        yield Point("Limit", "Not measured. The machine's limits are unknown for small data, and for some jobs.")


def _at_scale(best: Result) -> Iterator[Point]:
    if best.workload != "epoch":
        return
    if epoch := atlas_epoch(best):
        yield Point("At scale", f"At this rate, an epoch of {ATLAS_ROWS // 10**6} million rows would take {epoch}.")
    elif str(best.conditions.page_cache).startswith("out_of_core"):
        yield Point(
            "At scale", "This sample is too small to tell the rate on an atlas. The warning says what would do."
        )
    elif best.conditions.holds_dataset and "kept_mb" not in best.metrics:
        yield Point("At scale", "It holds the whole dataset in memory, so it cannot read one that is larger.")
    else:
        arguments = [argument for argument in best.arguments if not argument.startswith("page_cache=")]
        command = command_line(["bench", *arguments, "page_cache=out_of_core"])
        yield Point("At scale", "This rate need not hold for data that is larger than memory. Measure that:", command)
