"""What a model is to be fed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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
        Paths in the files, such as "obs/age", "obsm/X_pca" and "layers/spliced".
    balance, group_by
        The column of `obs` whose classes are drawn equally often, and the one of which a batch holds a single value.
    """

    genes: tuple[str, ...] | int | None = None
    where: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    extras: tuple[str, ...] = ()
    balance: str | None = None
    group_by: str | None = None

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
        return tuple(name for name in (*self.where, self.balance, self.group_by) if name is not None)

    @property
    def matrices(self) -> tuple[str, ...]:
        """The extras that are layers or entries of `obsm`."""
        return tuple(path for path in self.extras if not path.startswith("obs/"))
