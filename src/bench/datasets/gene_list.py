"""Read a list of genes, as pandas, R or a spreadsheet saves one, and write one."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, zip_longest
from pathlib import Path

from bench.cells.errors import InputError

_MOST_BYTES = 2**25
_MOST_TITLE_LINES = 4
_SAMPLE_CHARACTERS = 1000
# pandas heads an unnamed column with 0, and R with x or V1. IDS and VARS are genes.
_HEADING = re.compile(
    r"(?!(?-i:IDS|Ids|VARS|Vars)$)"
    r"(0|x|V1|_?index|((gene|feature|marker|var|ensembl|hgnc|hvg)s?[ _.-]?)*(names?|ids?|symbols?|list)?)",
    re.IGNORECASE,
)
_NO_NAME = re.compile(r"([-+]?[\d.,]+(e[-+]?\d+)?|true|false|nan?|-?inf)?", re.IGNORECASE)


def read_genes(path: Path) -> tuple[str, ...]:
    """The names in a file's one line, or in its one column of text. A heading and row numbers are left out."""
    rows = _rows(path)
    if len(rows) == 1:
        return tuple(cell for cell in rows[0] if cell)
    title = InputError(
        f"{path} seems to start with a title, {next(filter(None, rows[0]))!r}. "
        "Delete it, and keep only the genes under one heading, such as `gene`."
    )
    if _is_table_under_title(rows):
        raise title
    if _has_short_heading(rows):
        rows[0].insert(0, "")
    columns = _columns(rows)
    # A table has a heading if some column of numbers, or with no other name, starts with something else.
    has_heading = any(not top or (_is_name(top) and not _are_names(rest)) for top, *rest in columns)
    top, *names = _column_of_names(columns, path)
    if _has_late_heading([top, *names]):
        raise title
    if not has_heading and not _is_heading(top, names):
        if _has_prose_on_top([top, *names]):
            raise title
        names.insert(0, top)
    return tuple(name for name in names if name)


def write_genes(path: Path, genes: Sequence[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([name] for name in ("gene", *genes))


def _rows(path: Path) -> list[list[str]]:
    """The cells of each line that has any."""
    if not path.is_file():
        raise InputError(f"genes={path}: there is no such file. For names, write a list, as in genes=[CD4,CD8A].")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is over {_MOST_BYTES >> 20} MB, too large for a list of genes. Save just the names.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        lines = list(csv.reader(text.splitlines(), delimiter=_delimiter(text), skipinitialspace=True))
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read the genes in {path} ({error}). Save it as CSV or text, in UTF-8.") from None
    rows = [[cell.strip() for cell in line] for line in lines if "".join(line).strip()]
    if not rows:
        raise InputError(f"{path} is empty. Give it a gene's name on each line.")
    return rows


def _delimiter(text: str) -> str:
    """That of the last line, which is neither a title nor a heading."""
    sample = next((line for line in reversed(text.splitlines()) if line.strip()), "")[:_SAMPLE_CHARACTERS]
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", ","]  # Beside the first two, a comma is a decimal mark.
    with suppress(csv.Error):  # A single column has none. A space separates only quoted names, as R writes them.
        return sniffer.sniff(sample, "\t;, " if '"' in sample else "\t;,").delimiter
    return ","


def _columns(rows: list[list[str]]) -> list[list[str]]:
    """Those that have anything below their first cell."""
    columns = zip_longest(*rows, fillvalue="")
    return [list(column) for column in columns if any(column[1:])]


def _is_table_under_title(rows: list[list[str]]) -> bool:
    """Whether a heading comes after the first line. Under lines of one cell, any text above numbers is a heading."""
    if _has_late_heading(_columns(rows)[0]):
        return True
    is_headed = _HEADING.fullmatch(rows[0][0])
    if not is_headed and any(_has_short_heading(rows[line:]) for line in range(1, _MOST_TITLE_LINES + 1)):
        return True
    start = next((index for index, row in enumerate(rows) if any(row[1:])), 0)
    if not start or not (columns := _columns(rows[start:])):
        return False
    return not columns[0][0] or any(_is_name(top) and not _are_names(rest) for top, *rest in columns)


def _has_short_heading(rows: list[list[str]]) -> bool:
    """R's write.table puts no heading over the row names."""
    return len(rows) > 1 and all(len(row) == len(rows[0]) + 1 for row in rows[1:])


def _has_late_heading(column: list[str]) -> bool:
    return any(_is_heading(top, column[line + 1 :]) for line, top in enumerate(column[1 : _MOST_TITLE_LINES + 1], 1))


def _is_heading(top: str, rest: list[str]) -> bool:
    return bool(top and _HEADING.fullmatch(top)) and _are_names(rest)


def _has_prose_on_top(column: list[str]) -> bool:
    """Whether the first cells, and no others, have spaces or are comments."""
    is_prose = (" " in cell or cell.startswith("#") for cell in column)
    return [prose for prose, _ in groupby(is_prose)] == [True, False]


def _column_of_names(columns: list[list[str]], path: Path) -> list[str]:
    of_text = [column for column in columns if _are_names(column[1:])]
    if not of_text:  # Genes may be named by numbers.
        of_text = columns[1:] if len(columns) > 1 and not columns[0][0] else columns
    is_index = of_text[0] is columns[0] and not columns[0][0]  # As in `adata.var.to_csv()`.
    if len(of_text) > 1 and not is_index:
        first, second = (column[1] for column in of_text[:2])
        raise InputError(
            f"Several columns of {path} could be the genes: one has {first!r}, and one {second!r}. "
            "Keep just one, with no title above its heading."
        )
    return of_text[0]


def _is_name(cell: str) -> bool:
    return not _NO_NAME.fullmatch(cell)


def _are_names(cells: list[str]) -> bool:
    return any(map(_is_name, cells))
