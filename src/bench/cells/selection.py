"""What a training job comes to in a source: which genes and rows, and their classes, groups and extras.

`DirectLoader`, the adapters and the audit all ask a `Selection`, so the job's words mean the same to each.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.errors import InputError, some, suggest
from bench.cells.genes import find_genes
from bench.cells.job import TOTAL, Columns, TrainingJob, names_of
from bench.cells.matrix import Rows
from bench.cells.source import Source
from bench.cells.values import as_number, equal_to, for_a_tensor, label_text, name_among, recoded

Codes: TypeAlias = NDArray[np.integer]

_MOST_UNUSED_CODES = 2**20  # Where there could be more combinations, only those that occur get a code.
_FOR_OTHER_GENES = (
    "Leave them out, or give the list as dataset.genes. That adds up repeated ones, "
    "and with dataset.join=outer has zeros for absent ones."
)
_MOST_WHOLE_CLASSES, _MOST_FRACTIONAL_CLASSES = 1000, 50  # More distinct numbers than these look like a measurement.


class Selection:
    """Each attribute is read from the source when it is first used. Arrays have an item for each row of the source.

    `categories` has, for some extras, the list that their codes are positions in.
    """

    def __init__(self, source: Source, job: TrainingJob, categories: Mapping[str, Sequence[str]] | None = None) -> None:
        check_extras(job.extras)
        self.source, self.job, self._given_categories = source, job, categories or {}
        self._columns_read: dict[str, pd.Categorical] = {}

    def column(self, name: str) -> pd.Categorical:
        """A column of `obs`. One that several parts of the job name is read once."""
        if name not in self._columns_read:
            self._columns_read[name] = self.source.column(name)
        return self._columns_read[name]

    def check(self) -> None:
        """Raise if the job names a gene, column or matrix that the source lacks. This reads none of their values."""
        job = self.job
        named = {
            "where": job.where,
            "balance": names_of(job.balance),
            "group_by": names_of(job.group_by),
            "extras": [path.removeprefix("obs/") for path in job.from_obs],
        }
        for setting, names in named.items():
            for name in names:
                check_column(self.source, name, setting)
        _ = self.columns, self.matrices

    @cached_property
    def columns(self) -> NDArray[np.intp] | None:
        """The source's column for each gene of the output, or None if the job takes them all."""
        genes, known = self.job.genes, self.source.genes
        if genes is None:
            return None
        return _pick_genes(genes, known) if isinstance(genes, int) else find_genes(genes, known, _FOR_OTHER_GENES)

    @cached_property
    def genes(self) -> tuple[str, ...]:
        """The names of the output's columns."""
        known = self.source.genes
        return tuple(known if self.columns is None else (known[column] for column in self.columns))

    def columns_of(self, path: str) -> NDArray[np.intp] | None:
        """As `columns`, for one of the extras. Only layers have genes."""
        return self.columns if path.startswith("layers/") else None

    @cached_property
    def mask(self) -> NDArray[np.bool_] | None:
        """Which rows `where` keeps, or None if there is no `where`."""
        if not self.job.where:
            return None
        mask = np.ones(self.source.shape[0], bool)
        for name, values in self.job.where.items():
            mask &= self._matching(name, values)
        if not mask.any():
            raise InputError(f"No row has all that `where` asks of {' and '.join(self.job.where)}. Allow more values.")
        return mask

    def _matching(self, name: str, values: Sequence[Any]) -> NDArray[np.bool_]:
        """The rows whose column has one of these values."""
        if not values:
            raise InputError(f"where has no values for {name}, so no row would be left. List those to keep.")
        are_numbers = self.source.holds_numbers(name)
        numbers = self.source.numbers(name) if are_numbers else None
        if numbers is not None and numbers.dtype.kind == "f":  # These may be too many to give each a name.
            return _matching_floats(numbers, name, values)
        column = self.column(name)
        texts = {text: value for value in values if (text := label_text(value)) is not None}
        names = {text: name_among(column.categories, value, are_numbers=are_numbers) for text, value in texts.items()}
        if unknown := [text for text, found in names.items() if found is None]:
            raise InputError(
                f"No row has {some(unknown)} as its {name}, which `where` asks for. It has {some(column.categories)}."
            )
        keeps_missing = None in map(label_text, values)
        keeps = np.append(column.categories.isin(names.values()), keeps_missing)  # The code -1 picks this last item.
        return np.asarray(keeps[column.codes])

    @property
    def where_by_name(self) -> dict[str, tuple[str | None, ...]]:
        """`where` with the names of the values that it keeps, for a store that has its columns as text."""
        kept = {name: self.column(name)[self.mask].unique() for name in self.job.where}
        return {name: tuple(map(label_text, values)) for name, values in kept.items()}

    @cached_property
    def n_rows(self) -> int:
        return self.source.shape[0] if self.mask is None else int(np.count_nonzero(self.mask))

    @cached_property
    def classes(self) -> Codes | None:
        """The codes of `balance`."""
        return None if self.job.balance is None else self.combinations(self.job.balance)

    @cached_property
    def groups(self) -> Codes | None:
        """The codes of `group_by`."""
        return None if self.job.group_by is None else self.combinations(self.job.group_by)

    def combinations(self, columns: Columns) -> Codes:
        """As `class_codes`, for the combinations of these columns' values."""
        first, *others = map(self.column, names_of(columns))
        codes, count = class_codes(first), len(first.categories) + 1
        for column in others:
            count *= len(column.categories) + 1
            codes = codes.astype(np.min_scalar_type(-count - 1)) * (len(column.categories) + 1) + class_codes(column)
            if count > _MOST_UNUSED_CODES:
                codes, distinct = pd.factorize(codes, sort=True)
                codes, count = codes.astype(np.min_scalar_type(-len(distinct) - 1)), len(distinct)
        return codes

    @cached_property
    def _obs(self) -> dict[str, Any]:
        """The extras from `obs`, each as numbers or as a categorical."""
        columns = {}
        for path in self.job.from_obs:
            name = path.removeprefix("obs/")
            if path in self._given_categories:
                columns[path] = recoded(self.column(name), self._given_categories[path])
            elif (numbers := self.source.numbers(name)) is None:
                columns[path] = self.column(name)
            else:
                columns[path] = for_a_tensor(numbers, name)
        return columns

    @property
    def extra_categories(self) -> dict[str, tuple[str, ...]]:
        """What the codes of each categorical extra stand for."""
        return {path: tuple(own.categories) for path, own in self._obs.items() if isinstance(own, pd.Categorical)}

    def obs_at(self, rows: Rows) -> dict[str, NDArray[Any]]:
        """The extras from `obs` for these rows. Codes and whole numbers are int64."""
        taken = {}
        for path, column in self._obs.items():
            values = (column.codes if isinstance(column, pd.Categorical) else column)[rows]
            taken[path] = values if values.dtype.kind == "f" else values.astype(np.int64)
        return taken

    @cached_property
    def matrices(self) -> dict[str, Source]:
        """The extras that are layers or entries of `obsm`. A layer still has all the source's genes."""
        matrices = {path: self.source.matrix(path) for path in self.job.matrices}
        for path, matrix in matrices.items():
            check_has_genes(matrix, path, self.genes)
        return matrices


def check_has_genes(matrix: Source, path: str, genes: Sequence[str]) -> None:
    if absent := [gene for gene in genes if gene in matrix.absent_genes]:
        raise InputError(f"{path} lacks genes that raw has: {some(absent)}. List in genes only those that both have.")


def check_extras(paths: Sequence[str]) -> None:
    for path in paths:
        group, _, name = path.partition("/")
        if path != TOTAL and (group not in ("obs", "obsm", "layers", "mod") or not name):
            raise InputError(
                f"extras has {path}, which is not obs/NAME, obsm/NAME, layers/NAME, mod/NAME or total. Write it as one."
            )


def check_column(source: Source, name: str, setting: str) -> None:
    if name not in source.obs_columns:
        raise InputError(f"obs has no column {name}, which {setting} asks for. {suggest(name, source.obs_columns)}")


def class_codes(column: pd.Categorical) -> Codes:
    """A column as small numbers from 0 on. The rows that lack a value are a class too, the class 0."""
    return np.asarray(column.codes + 1)  # pandas leaves room for one more code in the dtype.


def continuous_label_warning(source: Source) -> str | None:
    """A warning if the label's values are so many different numbers that they can hardly be classes."""
    if source.label is None or source.labels is None:
        return None
    count = len(source.labels.categories)
    if count <= min(_MOST_FRACTIONAL_CLASSES, source.shape[0] // 2):
        return None
    numbers = source.numbers(source.label)
    if numbers is None or (count <= _MOST_WHOLE_CLASSES and not np.nansum(numbers % 1)):
        return None
    return (
        f"The label {source.label} has {count:,} different numbers, and each becomes a category. "
        f'To get the numbers themselves, put "obs/{source.label}" in extras.'
    )


def _pick_genes(count: int, known: Sequence[str]) -> NDArray[np.intp]:
    """Always the same random genes, in the source's order. Only those are picked that a name would find again."""
    unique = np.flatnonzero(~pd.Index(known).duplicated(keep=False))
    if count > len(unique):
        raise InputError(f"genes={count}, but the data has only {len(unique):,} with a name of their own. Lower it.")
    return np.sort(np.random.default_rng(0).choice(unique, count, replace=False))


def _matching_floats(numbers: NDArray[np.floating], name: str, values: Sequence[Any]) -> NDArray[np.bool_]:
    mask = np.zeros(len(numbers), bool)
    for value in values:
        number = as_number(value)
        if number is None or not ((found := equal_to(numbers, number)).any() or label_text(value) is None):
            raise InputError(f"No row has '{label_text(value)}' as its {name}, which `where` asks for. Leave that out.")
        mask |= found
    return mask
