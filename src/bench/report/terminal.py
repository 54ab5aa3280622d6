"""Tables and answers in the terminal."""

from collections.abc import Container, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench.report.answers import answers
from bench.report.formatting import capitalised, rate
from bench.report.tables import Problem, problems, remarks, tables
from bench.report.verdicts import Answer, Point
from bench.results.findings import Findings
from bench.results.schema import Result
from bench.system.console import printable, show

_LEAST_WRAPPED_WIDTH = 24
_UNLIMITED_WIDTH = 10_000


def outcome(result: Result) -> str:
    """A case's rate, or its status if it has none."""
    return f"{rate(result.metrics['samples_per_sec'])} samples/s" if result.status == "ok" else result.outcome


def print_results(findings: Findings) -> None:
    """Print the verdicts, the ranked tables, and below them the remarks, reasons and warnings."""
    if not findings.cases:
        return
    for answer in answers(findings):
        if answer.verdicts or (answer.first and len(findings.group_of(answer.first).cases) > 1):
            show(f"\n{answer.headline}")
            if findings.unshared:
                show(f"  {answer.conditions}.")
            _print_points(answer.verdicts)
    if findings.shared:
        show(f"\n{capitalised(findings.shared)}")
    for table in tables(findings):
        show(f"\n{table.heading}:\n" if table.heading else "")
        wrap = table.columns.index("varied") if "varied" in table.columns else None
        print_table(table.columns, table.texts, table.numbers, wrap)
        if table.note:
            show(table.note)
    print_problems(findings, after=list(remarks(findings)))


def print_problems(findings: Findings, after: Sequence[str] = ()) -> None:
    if notes := [*after, *map(_problem, problems(findings))]:
        show("\n" + "\n".join(notes))


def _problem(problem: Problem) -> str:
    kind, text, names = problem
    if len(names) == 1:
        return f"{kind} [{names[0]}]: {text}"
    return "\n  - ".join([f"{kind} [these {len(names)} cases]: {text}", *names])


def print_answer(answer: Answer) -> None:
    show(answer.headline)
    if answer.conditions:
        show(f"  {answer.conditions}.")
    _print_points(answer.points)


def _print_points(points: Sequence[Point]) -> None:
    for point in points:
        show(f"  {point.topic}: {point.text}".rstrip())
        if point.command:
            show(f"      {point.command}")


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
