"""The ranked table and its notes, as plain text, for the terminal, the page and Markdown alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from bench.console import shown
from bench.report.formatting import FIGURES, host_limits, listed, share_of_limit, shared_conditions, unshared_conditions
from bench.results.folder import CaseFolder
from bench.results.schema import Result
from bench.results.stats import tied

_MOST_NAMED = 3


@dataclass(frozen=True)
class Ranking:
    heading: str
    columns: list[str]
    numbers: range  # The columns that hold figures.
    rows: list[list[str]]
    remarks: list[str]


def by_rate(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: -result.metrics.get("samples_per_sec", 0))


def ranking(results: Sequence[Result]) -> Ranking:
    results = by_rate(results)
    measured = [result for result in results if result.status == "ok"]
    ranks = _ranks(measured)
    described: dict[str, Callable[[Result], str]] = {
        "loader": lambda result: result.loader,
        "varied": lambda result: result.variation(besides="store"),
        "store": lambda result: result.conditions.store,
        "route": lambda result: result.conditions.route or "",
        "layout": lambda result: result.conditions.layout or "",
        **unshared_conditions(measured),
    }
    described = {name: cell for name, cell in described.items() if any(map(cell, results))}
    figures = {
        name: own for name, own in FIGURES.items() if name == "samples/s" or any(own[0] in r.metrics for r in measured)
    }
    has_limits = any(map(share_of_limit, measured))
    rows = []
    for index, result in enumerate(results):
        cells = [form(result.metrics) if metric in result.metrics else "" for metric, form in figures.values()]
        if has_limits:
            cells.append(share_of_limit(result))
        rank, cells[0] = (ranks[index], cells[0]) if result.status == "ok" else ("", result.status)
        rows.append([rank, *(cell(result) for cell in described.values()), *cells])

    remarks = ["= marks a tie: the difference is within the noise."] * any("=" in rank for rank in ranks)
    remarks += filter(None, [host_limits(measured)])
    if any(result.conditions.device == "cuda" and result.conditions.densifier == "torch" for result in measured):
        remarks.append(
            "torch, and not the Triton kernel, made some batches dense, which may cap their rate. "
            "If Triton failed, case.log says why."
        )
    if any(result.config["hardware"]["device"] == "auto" and result.conditions.device == "cpu" for result in measured):
        remarks.append("No GPU was found, so these are CPU figures. `bench doctor` says why.")
    heading, columns = listed(shared_conditions(measured)), ["#", *described, *figures]
    if has_limits:
        columns.append("of limit")
    return Ranking(heading[:1].upper() + heading[1:], columns, range(1 + len(described), len(columns)), rows, remarks)


def problems(cases: Mapping[CaseFolder, Result], most_named: int = _MOST_NAMED) -> list[tuple[str, str, str]]:
    """Each reason and warning once: its kind, the cases that it concerns, and its text. Warnings come last."""
    concerned: dict[tuple[str, str], list[str]] = {}
    for folder, result in cases.items():
        if result.status == "ok":
            found = [("Warning", warning) for warning in result.warnings]
        else:
            has_log = result.status != "skipped" and folder.log.exists() and folder.log.stat().st_size
            found = [
                (result.status.capitalize(), f"{result.reason}" + (f" (log: {shown(folder.log)})" if has_log else ""))
            ]
        for problem in found:
            concerned.setdefault(problem, []).append(result.name)
    return [
        (
            kind,
            "; ".join(names[:most_named]) + (f" and {len(names) - most_named} more" if len(names) > most_named else ""),
            text,
        )
        for (kind, text), names in sorted(concerned.items(), key=lambda item: item[0][0] == "Warning")
    ]


def _ranks(ranked: Sequence[Result]) -> list[str]:
    """A case shares the rank of the fastest case above it from which it cannot be told apart."""
    leaders: list[int] = []
    for index, result in enumerate(ranked):
        leaders.append(leaders[-1] if leaders and tied(ranked[leaders[-1]].rates, result.rates) else index)
    shared = {leader for index, leader in enumerate(leaders) if leader != index}
    return [f"{leader + 1}{'=' * (leader in shared)}" for leader in leaders]
