"""What a model is to be fed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

TOTAL = "total"  # The extra that has each row's sum.

Columns: TypeAlias = str | tuple[str, ...]  # One column of `obs`, or several for their combinations.


def names_of(columns: Columns | None) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else columns or ()


def spelled(columns: Columns | None) -> str:
    """As one types them on the command line."""
    return columns if isinstance(columns, str) else f"[{','.join(names_of(columns))}]"


def as_columns(names: Iterable[str] | None) -> Columns | None:
    """One spelling for each choice of columns: a lone one is its name, and none is None."""
    distinct = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names or ()))
    return distinct[0] if len(distinct) == 1 else distinct or None


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """What a model is to be fed, beyond all genes of all cells in a uniform shuffle. See docs/training.md.

    Attributes
    ----------
    genes
        Their names, in the order of the output's columns, or how many to pick at random.
    where
        Columns of `obs`, each with the values that a row must have one of. None stands for a missing value.
    extras
        Paths in the files, such as "obs/age", "obsm/X_pca" and "layers/spliced", and "total".
    balance, group_by
        The columns of `obs` whose classes are drawn equally often, and those of which a batch holds a single value.
    """

    genes: tuple[str, ...] | int | None = None
    where: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    extras: tuple[str, ...] = ()
    balance: Columns | None = None
    group_by: Columns | None = None

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the fields that are set."""
        return tuple(name for name, value in vars(self).items() if value not in (None, (), {}))

    @property
    def chooses_rows(self) -> bool:
        """Whether an epoch is anything but all rows in any order."""
        return bool(self.where) or self.balance is not None or self.group_by is not None

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of `obs` that decide which rows go into a batch."""
        return (*self.where, *names_of(self.balance), *names_of(self.group_by))

    @property
    def matrices(self) -> tuple[str, ...]:
        """The extras that are layers, entries of `obsm` or other modalities."""
        return tuple(path for path in self.extras if path.startswith(("layers/", "obsm/", "mod/")))

    @property
    def from_obs(self) -> tuple[str, ...]:
        """The extras that are columns of `obs`."""
        return tuple(path for path in self.extras if path.startswith("obs/"))
