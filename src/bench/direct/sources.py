"""Find and inspect the files that a `DirectLoader` is given."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from bench.contracts import InputError
from bench.datasets.anndata_source import AnnDataSource, Join
from bench.datasets.file_search import find
from bench.datasets.part import Part, inspect


def open_source(patterns: Sequence[str], layer: str | None, label: str | None, join: Join) -> AnnDataSource:
    """The matching files that are not empty. Raises if their genes differ and there is no `join`."""
    parts: list[Part] = []
    for path in chain.from_iterable(find(pattern, key="paths") for pattern in patterns):
        part = inspect(path, layer, label, section="")
        if not part.n_obs or not part.genes:
            continue
        first = parts[0] if parts else part
        if part.genes == first.genes:
            part = replace(part, genes=first.genes)  # One copy of the names, which take megabytes for each file.
        elif join is None:
            raise InputError(
                f"{first.path} and {path} cannot be read as one: their genes differ. "
                'Align them by name with join="inner" (the shared genes) or join="outer" (all of them).'
            )
        parts.append(part)
    if not parts:
        raise InputError(f"There are no rows to read in {', '.join(patterns) or 'an empty list of paths'}.")
    return AnnDataSource(parts, label, join)
