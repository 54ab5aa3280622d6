"""The ranked table."""

from collections.abc import Callable, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench.console import shown
from bench.results.folder import CaseFolder, read_all
from bench.results.schema import Result
from bench.results.stats import tied

# Rates cannot be compared across these without knowing it: each is in the heading, or else a column.
_CONDITIONS: dict[str, Callable[[Result], str]] = {
    "data": lambda result: f"{result.dataset.name} ({result.dataset.n_obs:,} x {result.dataset.n_vars:,})",
    "device": lambda result: str(result.host.get("gpu", "CPU")),
    "batch": lambda result: str(result.config["batch_size"]),
    "cache": lambda result: result.conditions.page_cache or "",
}


def outcome(result: Result) -> str:
    return f"{_rate(result.metrics['samples_per_sec'])} samples/s" if result.status == "ok" else result.status


def exit_status(results: Sequence[Result]) -> int:
    statuses = {result.status for result in results}
    return 0 if "ok" in statuses and statuses <= {"ok", "skipped"} else 1


def print_results(folders: Iterable[CaseFolder]) -> list[Result]:
    cases = sorted(read_all(folders).items(), key=lambda case: -case[1].metrics.get("samples_per_sec", 0))
    results = [result for _, result in cases]
    if not results:
        return []
    measured = [result for result in results if result.status == "ok"]
    values = {name: {describe(result) for result in measured} for name, describe in _CONDITIONS.items()}
    ranks = _ranks(measured)
    numbers = {"samples/s": lambda result: _rate(result.metrics["samples_per_sec"]), **_figures(measured)}
    columns: dict[str, Callable[[Result], str]] = {
        "loader": lambda result: result.loader,
        "varied": lambda result: result.model_copy(update={"varied": _unshown(result)}).variation,
        "store": lambda result: result.conditions.store,
        "layout": lambda result: result.conditions.layout or "",
        **{name: _CONDITIONS[name] for name, seen in values.items() if len(seen) > 1},
    }
    columns = {name: cell for name, cell in columns.items() if any(map(cell, results))}

    table = Table(
        "#", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0)
    )
    for name in columns:
        table.add_column(name, overflow="fold", no_wrap=name != "varied")
    for name in numbers:
        table.add_column(name, justify="right", no_wrap=True)
    for rank, result in zip([*ranks, *[""] * len(results)], results, strict=False):
        figures = [cell(result) for cell in numbers.values()] if result.status == "ok" else [result.status]
        cells = [rank, *(cell(result) for cell in columns.values()), *figures]
        table.add_row(*map(Text, cells), style=None if result.status == "ok" else "dim")

    console = Console(markup=False, highlight=False, emoji=False)
    # Sooner wrap a line than cut a figure off.
    needed = console.measure(table, options=console.options.update_width(10_000)).maximum
    varied = max(len(columns["varied"](result)) for result in results) if "varied" in columns else 0
    console.width = max(console.width, needed - max(0, varied - 24)) if console.is_terminal else needed
    heading = ", ".join(f"{name} {next(iter(seen))}" for name, seen in values.items() if len(seen) == 1)
    console.print(f"\n{heading[:1].upper()}{heading[1:]}\n" if heading else "", soft_wrap=True)
    console.print(table)
    for note in _notes(cases, ranks):
        console.print(note, soft_wrap=True)
    return results


def _unshown(result: Result) -> dict[str, object]:
    return {key: value for key, value in result.varied.items() if key != "store"}


def _figures(results: Sequence[Result]) -> dict[str, Callable[[Result], str]]:
    forms: dict[str, tuple[str, Callable[[dict[str, float]], str]]] = {
        "spread": ("samples_per_sec_spread", lambda m: f"{m['samples_per_sec_spread']:.0%}"),
        "95% interval": (
            "samples_per_sec_low",
            lambda m: f"{_short(m['samples_per_sec_low'])}-{_short(m['samples_per_sec_high'])}",
        ),
        "slowest rank": ("slowest_rank_samples_per_sec", lambda m: _rate(m["slowest_rank_samples_per_sec"])),
        "waiting": ("wait_share", lambda m: f"{m['wait_share']:.0%}"),
        "mixing": ("mixing", lambda m: f"{m['mixing']:.2f}"),
        "memory": ("peak_memory_mb", lambda m: f"{m['peak_memory_mb']:,.0f} MB"),
    }

    def cell(metric: str, form: Callable[[dict[str, float]], str]) -> Callable[[Result], str]:
        return lambda result: form(result.metrics) if metric in result.metrics else ""

    return {
        name: cell(metric, form) for name, (metric, form) in forms.items() if any(metric in r.metrics for r in results)
    }


def _ranks(ranked: Sequence[Result]) -> list[str]:
    """A case shares the rank of the fastest case above it from which it cannot be told apart."""
    leaders: list[int] = []
    for index, result in enumerate(ranked):
        leaders.append(leaders[-1] if leaders and tied(ranked[leaders[-1]].rates, result.rates) else index)
    return [f"{leader + 1}{'=' * (leaders.count(leader) > 1)}" for leader in leaders]


def _notes(cases: Sequence[tuple[CaseFolder, Result]], ranks: Sequence[str]) -> list[str]:
    notes = ["= marks a tie: the difference is within the noise."] * any("=" in rank for rank in ranks)
    if any(result.config["hardware"]["device"] == "auto" and result.conditions.device == "cpu" for _, result in cases):
        notes.append("No GPU was found, so these are CPU figures. `bench doctor` says why.")
    concerned: dict[tuple[str, str], list[str]] = {}
    for folder, result in cases:
        for warning in result.warnings if result.status == "ok" else ():
            concerned.setdefault(("Warning", warning), []).append(result.name)
        if result.status != "ok":
            has_log = result.status != "skipped" and folder.log.exists() and folder.log.stat().st_size
            reason = f"{result.reason}" + (f" (log: {shown(folder.log)})" if has_log else "")
            concerned.setdefault((result.status.capitalize(), reason), []).append(result.name)
    for (kind, text), names in concerned.items():
        listed = "; ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        notes.append(f"{kind} [{listed}]: {text}")
    return ["", *notes] if notes else []


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _short(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded / 1e6:g}M" if rounded >= 1e6 else f"{rounded / 1e3:g}k" if rounded >= 1e3 else f"{rounded:g}"
