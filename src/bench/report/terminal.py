"""Tables in the terminal."""

from collections.abc import Container, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench.console import printable, show
from bench.report.formatting import rate
from bench.report.ranking import problems, ranking
from bench.results.folder import CaseFolder
from bench.results.schema import Result

_LEAST_WRAPPED_WIDTH = 24
_UNLIMITED_WIDTH = 10_000


def outcome(result: Result) -> str:
    """A case's rate, or its status if it has none."""
    return f"{rate(result.metrics['samples_per_sec'])} samples/s" if result.status == "ok" else result.outcome


def print_results(cases: Mapping[CaseFolder, Result]) -> None:
    """Print the ranked table, and below it the remarks, reasons and warnings."""
    if not cases:
        return
    table = ranking(list(cases.values()))
    show(f"\n{table.heading}\n" if table.heading else "")
    wrap = table.columns.index("varied") if "varied" in table.columns else None
    print_table(table.columns, table.rows, table.numbers, wrap)
    notes = table.remarks + [f"{kind} [{names}]: {text}" for kind, names, text in problems(cases)]
    if notes:
        show("\n" + "\n".join(notes))


def print_table(
    columns: Sequence[str], rows: Sequence[Sequence[str]], numbers: Container[int], wrap: int | None
) -> None:
    """Print a table, with the columns at the indices in `numbers` aligned to the right.

    In a narrow terminal only the column at the index `wrap` is wrapped. A long line is better than a number cut off.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    for index, name in enumerate(columns):
        table.add_column(name, justify="right" if index in numbers else "left", overflow="fold", no_wrap=index != wrap)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    full_width = console.measure(table, options=console.options.update_width(_UNLIMITED_WIDTH)).maximum
    least_width = full_width
    if wrap is not None:
        longest_cell = max(len(row[wrap]) for row in rows)
        least_width -= max(0, longest_cell - _LEAST_WRAPPED_WIDTH)
    console.width = max(console.width, least_width) if console.is_terminal else full_width
    console.print(table)
