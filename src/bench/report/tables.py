"""The ranked tables and their notes, as plain text for the terminal and the page, and as Markdown."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jinja2

from bench.report.formatting import (
    METRIC_COLUMNS,
    NOT_AUDITED,
    bytes_read,
    capitalised,
    host_limits,
    how_cut,
    rate,
    share_of_limit,
    some_of,
)
from bench.results.claims import has_model_limit, nearest
from bench.results.findings import Findings
from bench.results.folder import CaseFolder
from bench.results.identity import INCIDENTAL
from bench.results.ranking import Group
from bench.results.schema import Result, as_typed
from bench.system.console import shown
from bench.watch import BUSY_WAIT_SHARE

type Texts = dict[str, Callable[[Result], str]]  # Each column's title, and how it gets its text from a case.

NO_RANK = "-"
# An underscore inside a word, as in chunk_size, means nothing in Markdown.
_SYNTAX = re.compile(r"([\\`*\[\]<>|&~#$]|(?<!\w)_|_(?!\w))")


class Cell(NamedTuple):
    """`value` is what a column of numbers is sorted by."""

    text: str
    value: float | None = None


class Problem(NamedTuple):
    """A warning, or a reason why there is no rate, with the name of every case that has it."""

    kind: str
    text: str
    names: list[str]


@dataclass(frozen=True)
class Table:
    """`numbers` are the positions of the columns that hold numbers. `note` stands below the table.

    `cases` are those of its rows, if the page's filter is to find them by their settings.
    """

    heading: str
    columns: Sequence[str]
    numbers: Sequence[int]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    cases: Sequence[Result] = ()

    @property
    def texts(self) -> list[list[str]]:
        return [[cell.text for cell in row] for row in self.rows]

    @property
    def settings(self) -> list[str]:
        """For each row, its settings as one would type them, in lower case. The cache also counts as it was reached."""
        return [
            " ".join(f"{key}={as_typed(value)}" for key, value in _settings_of(result)).lower() for result in self.cases
        ]


def tables(findings: Findings) -> list[Table]:
    """A ranking for each group, then the cases that have nothing to be compared with, and those without a rate."""
    groups = findings.groups
    if len(groups) <= 1:
        cases = [result for group in groups for result in group.rows]
        return [_table(findings, "", [*cases, *findings.unmeasured], {}, "".join(map(unfairness, groups)))]
    compared = [group for group in groups if len(group.cases) > 1]
    found = [_table(findings, capitalised(group.title), group.rows, {}, unfairness(group)) for group in compared]
    if alone := [group.cases[0] for group in groups if len(group.cases) == 1]:
        found.append(_table(findings, "Not ranked: each ran under conditions of its own", alone, findings.unshared))
    if findings.unmeasured:
        found.append(_table(findings, "Without a rate", findings.unmeasured, {}))
    return found


def remarks(findings: Findings) -> Iterator[str]:
    """What a reader needs to know about the tables."""
    measured, groups = findings.measured, findings.groups
    if any(len(group.busy) > 1 for group in groups):
        yield (
            f"A case keeps the model busy if it surely waits {BUSY_WAIT_SHARE:.0%} of the time or less. "
            "Such cases rank by the CPUs and then the GB that a job needs, and tie (=) if those are the same."
        )
    if any(len(tier) > 1 and tier[0] not in group.busy for group in groups for tier in group.tiers):
        yield "= marks a tie: the difference is within the noise."
    if any(group.eligible and group.race.lacks_repeats for group in groups):
        yield "With a single trial of each case the noise is unknown, so their order may be chance."
    if any(group.epochs for group in groups):
        yield "`whole job` is the time to convert, to open, and for all epochs of the whole dataset. Cases rank by it."
    if any(len(group.ranked) < len(group.cases) for group in groups):
        yield f"{NO_RANK} marks a case with no rank, and its note says why."
    if any(group.shuffle_faults for group in groups):
        yield f"To shuffle well, a case needs a mixing of {findings.min_mixing:g} or more, and new batches each epoch."
    if any("first_epoch_samples_per_sec" in result.metrics for result in measured):
        yield "A case with a `first epoch` keeps its rows, and its samples/s are those of later epochs."
    if any(map(bytes_read, measured)):
        yield "`read` is the bytes read from disk for each byte delivered."
    for n_obs in sorted({result.dataset.whole_n_obs or 0 for result in measured if "epoch_hours" in result.metrics}):
        if n_obs:
            yield f"`epoch` is the time for the whole dataset, of about {n_obs:,} rows, and not the sample."
    if sentence := host_limits(measured):
        yield sentence
    if any(result.conditions.device == "cuda" and result.conditions.densifier == "torch" for result in measured):
        yield (
            "torch, and not the Triton kernel, made some batches dense, which may cap their rate. "
            "If Triton failed, case.log says why."
        )
    if any(result.config["hardware"]["device"] == "auto" and result.conditions.device == "cpu" for result in measured):
        yield "No GPU was found, so these are CPU figures. `bench doctor` says why."


def unfairness(group: Group) -> str:
    """What could pass for a difference between the group's cases, if they did not take turns on one machine."""
    on_slurm = any(result.job_id for result in group.ranked)
    cure = "Add hardware.by_turns=true to run them by turns in one job." if on_slurm else "Measure them in one command."
    if len(nodes := sorted({str(result.host.get("name")) for result in group.ranked})) > 1:
        return f"These cases ran on different nodes ({some_of(nodes)}), which may differ in speed. {cure}"
    rounds = [{trial.round for trial in result.trials if trial.round} for result in group.ranked]
    if len(rounds) > 1 and not group.is_search and not set.intersection(*rounds):
        return f"These cases did not take turns, so a drift of the machine could pass for a difference. {cure}"
    return ""


def problems(findings: Findings) -> list[Problem]:
    """Each reason and warning once. Warnings come last."""
    n_named = Counter(map(findings.name, findings.cases.values()))
    names_by_problem: dict[tuple[str, str], list[str]] = {}
    for folder, result in findings.cases.items():
        name, parts = findings.name(result), _pooled_from(findings, folder)
        for kind, text in _problems_of(folder, result):
            campaigns = [part.campaign for part in parts if text in part.warnings]
            if not campaigns and n_named[name] > 1:
                campaigns = [result.campaign]
            names = [f"{name}, in campaign {findings.campaigns[campaign]}" for campaign in campaigns] or [name]
            names_by_problem.setdefault((kind, text), []).extend(names)
    found = [Problem(kind, text, names) for (kind, text), names in names_by_problem.items()]
    return sorted(found, key=lambda problem: problem.kind == "Warning")


def markdown_table(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escape_markdown, cells))} |"

    alignments = ["--:" if index in table.numbers else "---" for index in range(len(table.columns))]
    return "\n".join(map(line, [table.columns, alignments, *table.texts]))


def escape_markdown(words: str) -> str:
    """The words on one line, with nothing in them that Markdown would read as markup."""
    return _SYNTAX.sub(r"\\\1", " ".join(words.split()))


def _table(findings: Findings, heading: str, cases: Sequence[Result], conditions: Texts, note: str = "") -> Table:
    """It has only the columns that some case fills. With `conditions` as columns, the cases get no rank."""

    def rank(result: Result) -> Cell:
        if result.status != "ok" or conditions:
            return Cell("")
        text = findings.group_of(result).ranks.get(result.id)
        return Cell(text, int(text.rstrip("="))) if text else Cell(NO_RANK)

    texts: Texts = {
        "loader": lambda result: result.loader,
        "varied": lambda result: result.variation(besides="store"),
        "note": lambda result: findings.group_of(result).note(result) if result.status == "ok" else "",
        "store": lambda result: result.conditions.store,
        "route": lambda result: result.conditions.route or "",
        "layout": lambda result: result.conditions.layout or "",
        "cut": how_cut,
        **conditions,
    }
    numbers = [_numbers(result) for result in cases]
    if len({len(result.trials) for result in cases if result.status == "ok"}) < 2:
        numbers = [row | {"trials": Cell("")} for row in numbers]
    columns = {
        "#": [rank(result) for result in cases],
        **{title: [Cell(text(result)) for result in cases] for title, text in texts.items()},
        **{title: [row[title] for row in numbers] for title in numbers[0]},
    }
    filled = {title: cells for title, cells in columns.items() if any(cell.text for cell in cells)}
    positions = [position for position, title in enumerate(filled) if title in numbers[0]]
    return Table(heading, list(filled), positions, list(zip(*filled.values(), strict=True)), note, cases)


def _settings_of(result: Result) -> list[tuple[str, object]]:
    known = [*result.parameters.items(), *result.varied.items(), ("page_cache", result.conditions.page_cache)]
    return [(key, value) for key, value in known if key not in INCIDENTAL and not key.endswith("_target_")]


def _numbers(result: Result) -> dict[str, Cell]:
    """A case that has no rate shows its status in that place. One that is under way also shows its trials so far."""
    if result.status != "ok":
        status = result.outcome
        if result.state != "ended" and result.metrics:
            status += f" ({rate(result.metrics['samples_per_sec'])} so far)"
        return dict.fromkeys([*METRIC_COLUMNS, "read", "of limit", "trials"], Cell("")) | {"samples/s": Cell(status)}
    metrics, limit = result.metrics, nearest(result)
    # With a model, the question is what the whole job needs. Without one, it is what the loader adds.
    left_out = ("memory",) if has_model_limit(result) else ("job memory", "busy CPUs")
    return {
        **{title: Cell(column.cell(result), metrics.get(column.metric)) for title, column in METRIC_COLUMNS.items()},
        **dict.fromkeys(left_out, Cell("")),
        "read": Cell(bytes_read(result), metrics.get("bytes_read_per_byte")),
        "of limit": Cell(share_of_limit(result), limit[1] if limit else None),
        "trials": Cell(str(len(result.trials)), len(result.trials)),
    }


def _pooled_from(findings: Findings, folder: CaseFolder) -> list[Result]:
    """Each campaign's own result of a case that several measured, or else nothing."""
    trials = findings.cases[folder].trials
    if len(trials) == len(findings.unpooled[folder].trials):
        return []
    own = set(map(id, trials))
    return [part for part in findings.unpooled.values() if own.intersection(map(id, part.trials))]


def _problems_of(folder: CaseFolder, result: Result) -> list[tuple[str, str]]:
    """The kind and the text of each of a case's warnings, or of the reason why it has no rate."""
    if result.status is None:  # It has not ended, and its row says so.
        return []
    if result.status == "ok":
        notes = [("Note", NOT_AUDITED)] if result.conditions.changes_values else []
        return notes + [("Warning", warning) for warning in result.warnings]
    reason = str(result.reason)
    if result.status != "skipped" and folder.log.exists() and folder.log.stat().st_size:
        first_line, newline, traceback = reason.partition("\n")
        reason = f"{first_line} (log: {shown(folder.log)}){newline}{traceback}"
    return [(result.status.capitalize(), reason)]


def page_template(name: str) -> jinja2.Template:
    """One of the HTML files beside this module. It escapes every text that it is given."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bench.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)
