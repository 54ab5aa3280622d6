"""The ranked table and its notes, as plain text, for the terminal, the page and Markdown alike."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from bench.console import shown
from bench.report.formatting import (
    METRIC_COLUMNS,
    bytes_read,
    host_limits,
    how_cut,
    listed,
    share_of_limit,
    shared_conditions,
    unshared_conditions,
)
from bench.results.folder import CaseFolder
from bench.results.schema import Result
from bench.results.stats import tied

type Columns = dict[str, Callable[[Result], str]]  # Each column's title, and how it gets its cell from a case.

_MOST_NAMED = 3


@dataclass(frozen=True)
class Ranking:
    """The table's text. `heading` has the conditions that all cases share, and `remarks` go below the table."""

    heading: str
    columns: list[str]
    numbers: range  # The columns that hold numbers.
    rows: list[list[str]]
    remarks: list[str]


def by_rate(results: Sequence[Result]) -> list[Result]:
    """Fastest first, and the cases without a rate last."""
    return sorted(results, key=lambda result: -result.metrics.get("samples_per_sec", 0))


def ranking(results: Sequence[Result]) -> Ranking:
    """The table of these cases, fastest first. It has only the columns that some case fills."""
    results = by_rate(results)
    measured = [result for result in results if result.status == "ok"]
    ranks = _ranks(measured)
    text_columns, number_columns = _text_columns(results, measured), _number_columns(measured)
    rows = []
    for index, result in enumerate(results):
        texts = [cell(result) for cell in text_columns.values()]
        numbers = [cell(result) for cell in number_columns.values()]
        if result.status == "ok":
            rows.append([ranks[index], *texts, *numbers])
        else:
            rows.append(["", *texts, result.outcome, *numbers[1:]])  # The status takes the place of the rate.

    heading = listed(shared_conditions(measured))
    columns = ["#", *text_columns, *number_columns]
    return Ranking(
        heading=heading[:1].upper() + heading[1:],
        columns=columns,
        numbers=range(1 + len(text_columns), len(columns)),
        rows=rows,
        remarks=_remarks(measured, ranks),
    )


def _text_columns(results: Sequence[Result], measured: Sequence[Result]) -> Columns:
    unshared = unshared_conditions(measured)
    columns: Columns = {
        "loader": lambda result: result.loader,
        "varied": lambda result: result.variation(besides="store", with_job="job" not in unshared),
        "store": lambda result: result.conditions.store,
        "route": lambda result: result.conditions.route or "",
        "layout": lambda result: result.conditions.layout or "",
        "cut": how_cut,
        **unshared,
    }
    return {title: cell for title, cell in columns.items() if any(map(cell, results))}


def _number_columns(measured: Sequence[Result]) -> Columns:
    columns: Columns = {title: column.cell for title, column in METRIC_COLUMNS.items()}
    columns["read"] = bytes_read
    columns["of limit"] = share_of_limit
    return {title: cell for title, cell in columns.items() if title == "samples/s" or any(map(cell, measured))}


def _ranks(fastest_first: Sequence[Result]) -> list[str]:
    """Such as 1, 2=, 2=, 4. A case shares the rank above it if it ties with the fastest case that has that rank."""
    leaders = []  # For each case, the index of the fastest case with its rank.
    leader = 0
    for index, result in enumerate(fastest_first):
        if not tied(fastest_first[leader].rates, result.rates):
            leader = index
        leaders.append(leader)
    n_cases = Counter(leaders)
    return [f"{leader + 1}=" if n_cases[leader] > 1 else str(leader + 1) for leader in leaders]


def _remarks(measured: Sequence[Result], ranks: Sequence[str]) -> list[str]:
    remarks = []
    if any("=" in rank for rank in ranks):
        remarks.append("= marks a tie: the difference is within the noise.")
    if any(map(bytes_read, measured)):
        remarks.append("`read` is the bytes read from disk for each byte delivered.")
    for n_obs in sorted({result.dataset.whole_n_obs or 0 for result in measured if "epoch_hours" in result.metrics}):
        if n_obs:
            remarks.append(f"`epoch` is the time for the whole dataset, of about {n_obs:,} rows, and not the sample.")
    if sentence := host_limits(measured):
        remarks.append(sentence)
    if any(result.conditions.device == "cuda" and result.conditions.densifier == "torch" for result in measured):
        remarks.append(
            "torch, and not the Triton kernel, made some batches dense, which may cap their rate. "
            "If Triton failed, case.log says why."
        )
    if any(result.config["hardware"]["device"] == "auto" and result.conditions.device == "cpu" for result in measured):
        remarks.append("No GPU was found, so these are CPU figures. `bench doctor` says why.")
    return remarks


def problems(cases: Mapping[CaseFolder, Result], most_named: int = _MOST_NAMED) -> list[tuple[str, str, str]]:
    """Each reason and warning once: its kind, the cases that it concerns, and its text. Warnings come last."""
    names_by_problem: dict[tuple[str, str], list[str]] = {}
    for folder, result in cases.items():
        for problem in _problems_of(folder, result):
            names_by_problem.setdefault(problem, []).append(result.name)
    rows = []
    for (kind, text), names in names_by_problem.items():
        named = "; ".join(names[:most_named])
        if len(names) > most_named:
            named += f" and {len(names) - most_named} more"
        rows.append((kind, named, text))
    return sorted(rows, key=lambda row: row[0] == "Warning")


def _problems_of(folder: CaseFolder, result: Result) -> list[tuple[str, str]]:
    """The kind and the text of each of a case's warnings, or of the reason why it has no rate."""
    if result.status is None:  # It has not ended, and its row says so.
        return []
    if result.status == "ok":
        return [("Warning", warning) for warning in result.warnings]
    reason = str(result.reason)
    if result.status != "skipped" and folder.log.exists() and folder.log.stat().st_size:
        reason += f" (log: {shown(folder.log)})"
    return [(result.status.capitalize(), reason)]
