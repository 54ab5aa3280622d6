"""Read a list of genes, as pandas, R or a spreadsheet saves one."""

import csv
import re
from pathlib import Path

from bench.cells.errors import InputError

_MOST_BYTES = 2**25
# pandas heads an unnamed column with 0, and R with x or V1.
_HEADING = re.compile(
    r"0|x|V1|_?index|((gene|feature|var|ensembl|hgnc|hvg)s?[ _.-]?)*(names?|ids?|symbols?|list)?", re.IGNORECASE
)
_NO_NAME = re.compile(r"([-+]?[\d.,]+(e[-+]?\d+)?|true|false|nan?|-?inf)?", re.IGNORECASE)


def read_genes(path: Path) -> tuple[str, ...]:
    """The names in a file's one line, or in its one column of text. A heading and row numbers are left out."""
    rows = _rows(path)
    if len(rows) == 1:
        return tuple(cell for cell in rows[0] if cell)
    width = max(map(len, rows))
    if width > 1 and len(rows[0]) == width - 1 and all(len(row) == width for row in rows[1:]):
        rows[0].insert(0, "")  # R's write.table puts no heading over the row names.
    columns = [[row[index] if index < len(row) else "" for row in rows] for index in range(width)]
    columns = [column for column in columns if any(column[1:])]
    # A table has a heading if some column of numbers, or with no other name, starts with something else.
    has_heading = any(not top or (_is_name(top) and not _are_names(rest)) for top, *rest in columns)
    top, *names = _column_of_names(columns, path)
    if not has_heading and not (_HEADING.fullmatch(top) and _are_names(names)):
        names.insert(0, top)
    return tuple(name for name in names if name)


def _rows(path: Path) -> list[list[str]]:
    """The cells of each line that has any."""
    if not path.is_file():
        raise InputError(f"genes={path}: there is no such file. For names, write a list, as in genes=[CD4,CD8A].")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is over {_MOST_BYTES >> 20} MB, too large for a list of genes. Save just the names.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiter = next((mark for mark in "\t;," if mark in text), " " if '" "' in text else ",")
        lines = list(csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True))
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read the genes in {path} ({error}). Save it as CSV or text, in UTF-8.") from None
    rows = [[cell.strip() for cell in line] for line in lines if "".join(line).strip()]
    if not rows:
        raise InputError(f"{path} is empty. Give it a gene's name on each line.")
    return rows


def _column_of_names(columns: list[list[str]], path: Path) -> list[str]:
    of_text = [column for column in columns if _are_names(column[1:])]
    if not of_text:  # Genes may be named by numbers.
        of_text = columns[1:] if len(columns) > 1 and not columns[0][0] else columns
    is_index = of_text[0] is columns[0] and not columns[0][0]  # As in `adata.var.to_csv()`.
    if len(of_text) > 1 and not is_index:
        first, second = (column[1] for column in of_text[:2])
        raise InputError(
            f"Several columns of {path} could be the genes: one has {first!r}, and one {second!r}. Keep just one."
        )
    return of_text[0]


def _is_name(cell: str) -> bool:
    return not _NO_NAME.fullmatch(cell)


def _are_names(cells: list[str]) -> bool:
    return any(map(_is_name, cells))
