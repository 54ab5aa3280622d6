"""Tables in the terminal."""

from collections.abc import Container, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench.report.formatting import rate
from bench.report.ranking import problems, ranking
from bench.results.folder import CaseFolder
from bench.results.schema import Result

_LEAST_WRAPPED_WIDTH = 24


def outcome(result: Result) -> str:
    return f"{rate(result.metrics['samples_per_sec'])} samples/s" if result.status == "ok" else result.outcome


def print_results(cases: Mapping[CaseFolder, Result]) -> None:
    if not cases:
        return
    table = ranking(list(cases.values()))
    print(f"\n{table.heading}\n" if table.heading else "")
    print_table(
        table.columns,
        table.rows,
        table.numbers,
        wrap=table.columns.index("varied") if "varied" in table.columns else None,
    )
    if notes := [*table.remarks, *(f"{kind} [{names}]: {text}" for kind, names, text in problems(cases))]:
        print("\n" + "\n".join(notes))


def print_table(
    columns: Sequence[str], rows: Sequence[Sequence[str]], numbers: Container[int], wrap: int | None
) -> None:
    """Only the column `wrap` gives way to a narrow terminal: sooner a long line than a figure cut off."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    for index, name in enumerate(columns):
        table.add_column(name, justify="right" if index in numbers else "left", overflow="fold", no_wrap=index != wrap)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(markup=False, highlight=False, emoji=False)
    needed = console.measure(table, options=console.options.update_width(10_000)).maximum
    spare = 0 if wrap is None else max(0, max(len(row[wrap]) for row in rows) - _LEAST_WRAPPED_WIDTH)
    console.width = max(console.width, needed - spare) if console.is_terminal else needed
    console.print(table)
