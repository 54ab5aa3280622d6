"""Which of each file's columns is which gene. Genes are matched by name, and an Ensembl id also without its version."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.columns import read_names
from bench.cells.errors import InputError, setting, some
from bench.cells.frame import TEXT, Frame, Held, Kind, Name, Sheet, all_missing, none_missing
from bench.cells.matrix import Block
from bench.cells.part import Choices, Part, reading

Targets: TypeAlias = NDArray[np.int32]  # The new column of each old one, or -1. Several may have the same.

# GENCODE gives the copy of a gene on the Y chromosome the same id and _PAR_Y. That stays another gene.
_VERSIONED = re.compile(r"(ENS[A-Z]*G\d+)\.\d+(_PAR_Y)?")
_FEW, _MOST = 0.1, 0.5  # Shares of the shorter of two lists that are also in the other.
_MOST_GAP = 4  # Between row numbers, of which some rows were dropped. Entrez ids lie much further apart.


@dataclass(frozen=True)
class Alignment:
    """The genes, and for each file where its columns go among them. None says that they all stay where they are."""

    genes: tuple[str, ...]
    targets: tuple[Targets | None, ...]

    @classmethod
    def by_name(cls, genes: Sequence[str], parts: Sequence[Part]) -> Self:
        places = _places(genes)
        found = {id(part.genes): _targets(part.genes, places) for part in _distinct(parts)}
        stay = {key for key, targets in found.items() if np.array_equal(targets, np.arange(len(genes)))}
        return cls(tuple(genes), tuple(None if id(part.genes) in stay else found[id(part.genes)] for part in parts))

    def targets_of(self, file: int) -> Targets:
        targets = self.targets[file]
        return np.arange(len(self.genes), dtype=np.int32) if targets is None else targets

    @property
    def moves(self) -> bool:
        return any(targets is not None for targets in self.targets)

    @property
    def drops(self) -> bool:
        return any(targets is not None and targets.min() < 0 for targets in self.targets)

    @cached_property
    def summed(self) -> dict[int, str]:
        """By the position of each file that has several columns for one gene, the first such gene."""
        distinct = {id(targets): targets for targets in self.targets if targets is not None}
        twice = {key: np.flatnonzero(np.bincount(own[own >= 0]) > 1) for key, own in distinct.items()}
        first = {key: self.genes[columns[0]] for key, columns in twice.items() if len(columns)}
        return {file: first[id(targets)] for file, targets in enumerate(self.targets) if id(targets) in first}

    def at(self, columns: NDArray[np.integer]) -> Self:
        """Only these distinct columns, in this order."""
        new = np.full(len(self.genes), -1, np.int32)
        new[columns] = np.arange(len(columns))
        return self._moved([self.genes[column] for column in columns], new)

    def named(self, names: Sequence[str]) -> Self:
        """Only these genes, in this order."""
        check_known(names, self.genes, "Leave them out.")
        return self._moved(names, _targets(self.genes, _places(names)))

    def _moved(self, genes: Sequence[str], new: Targets) -> Self:
        distinct = {id(targets): targets for targets in self.targets}
        moved = {key: new if old is None else np.where(old < 0, old, new[old]) for key, old in distinct.items()}
        return replace(self, genes=tuple(genes), targets=tuple(moved[id(targets)] for targets in self.targets))


def align(parts: Sequence[Part], choices: Choices) -> Alignment:
    """Raises if the files' genes differ and there is no `join`, or if their names cannot be matched."""
    first, *others = distinct = _distinct(parts)
    _check_not_numbered(parts, choices)
    if choices.genes is not None:
        return _to_list(parts, choices.genes, choices)
    other = next((part for part in others if _keys(part.genes) != _keys(first.genes)), None)
    if other is None:  # Their names may then repeat.
        kept = {id(part.genes): _without_other_features(part) for part in distinct}
        return Alignment(tuple(_named(first.genes)), tuple(kept[id(part.genes)] for part in parts))
    longest = max(distinct, key=lambda part: len(part.genes))
    for part in distinct:
        if _share(part.genes, longest.genes) < _FEW:
            cure = _gene_key_cure([part, *distinct], None, choices)
            raise InputError(
                f"{part.path} has almost none of the genes of {longest.path}: it has {some(_named(part.genes)[:2])}, "
                f"and not {some(_named(longest.genes)[:2])}. {cure or 'Leave one out, or list the genes to deliver.'}"
            )
    inner, outer = (setting(choices.section, "join", how) for how in ("inner", "outer"))
    if choices.join is None:
        how = "the same genes in another order" if set(_keys(other.genes)) == set(_keys(first.genes)) else "other genes"
        raise InputError(
            f"{other.path} has {how} than {first.path}. "
            f"Align them by name with {inner} (the shared genes) or {outer} (all of them)."
        )
    spellings: dict[str, str] = {}
    for part in distinct if choices.join == "outer" else [first]:
        for name in _named(part.genes):
            spellings.setdefault(_key(name), name)
    for part in others if choices.join == "inner" else ():
        own = set(_keys(part.genes))
        spellings = {key: name for key, name in spellings.items() if key in own}
    if not spellings:
        raise InputError(f"No gene is in all the files, such as {first.path} and {other.path}. Use {outer}.")
    return Alignment.by_name(list(spellings.values()), parts)


def find_genes(names: Sequence[str], known: Sequence[str], cure: str) -> NDArray[np.intp]:
    """The one column that each of these names has among those `known`. `cure` is for those with none, or several."""
    check_known(names, known, cure)
    times_known = Counter(_keys(known))
    if ambiguous := [name for name in names if times_known[_key(name)] > 1]:
        raise InputError(f"The data has several genes named {some(ambiguous)}. {cure}")
    places = _places(known)
    return np.array([places[_key(name)] for name in names])


def check_known(names: Sequence[str], known: Sequence[str], cure: str) -> None:
    check_list(names)
    places = _places(known)
    if unknown := [name for name in names if _key(name) not in places]:
        raise InputError(
            f"{len(unknown):,} of the {len(names):,} genes are not in the data: {some(unknown)}. "
            f"It has names such as {known[0]}. {cure}"
        )


def check_list(names: Sequence[str]) -> None:
    if not names:
        raise InputError("genes is empty. Name at least one, or leave it out.")
    if repeated := [name for name, count in Counter(_keys(names)).items() if count > 1]:
        raise InputError(f"genes names {some(repeated)} more than once. List each gene once.")


def move_columns(block: Block, targets: NDArray[np.integer], width: int) -> Block:
    """Add column `i` to column `targets[i]` of a matrix of zeros, or drop it where that is -1."""
    kept = np.flatnonzero(targets >= 0)
    if sp.issparse(block):
        block = block[:, kept]
        moved = sp.csr_matrix((block.data, targets[kept][block.indices], block.indptr), shape=(block.shape[0], width))
        moved.sum_duplicates()
        return moved
    moved = np.zeros((len(block), width), block.dtype)
    columns, firsts = np.unique(targets[kept], return_index=True)
    moved[:, columns] = block[:, kept[firsts]]
    for column in np.delete(kept, firsts):
        moved[:, targets[column]] += block[:, column]
    return moved


def joined_var(parts: Sequence[Part], alignment: Alignment) -> Held:
    """The files' `var`, with a row for each gene. Each value comes from the first file that has one."""
    unlike = {(id(part.genes), part.var_columns): file for file, part in reversed(list(enumerate(parts)))}
    files = sorted(unlike.values())
    frame = Frame([Sheet(own, own.var_key, len(own.genes), own.var_columns) for own in (parts[file] for file in files)])
    columns = {name: all_missing(kind, len(alignment.genes)) for name, kind in frame.kinds.items()}
    first_row = 0
    for file in files:
        targets = alignment.targets_of(file)
        genes, kept = np.unique(targets, return_index=True)
        genes, kept = genes[genes >= 0], kept[genes >= 0]
        for name, own in frame.take(first_row + kept).items():
            is_new = columns[name].missing[genes] & ~own.missing
            columns[name].values[genes[is_new]], columns[name].missing[genes[is_new]] = own.values[is_new], False
        first_row += len(targets)
    kinds: dict[Name, Kind] = dict(frame.kinds)
    for name, kind in frame.kinds.items():
        if name is not None and kind.categories is None and kind.dtype.kind not in "fc":
            kinds[name] = replace(kind, nullable=kind.nullable or bool(columns[name].missing.any()))
    columns[None] = none_missing(np.array(alignment.genes, TEXT))
    return Held(kinds, columns, "_index" if any(part.gene_key for part in parts) else frame.index_name)


def _to_list(parts: Sequence[Part], genes: Sequence[str], choices: Choices) -> Alignment:
    check_list(genes)
    distinct = _distinct(parts)
    shares = [_share(part.genes, genes) for part in distinct]
    best = distinct[int(np.argmax(shares))]
    for part, share in zip(distinct, shares, strict=True):
        # A file with names like those of the others may simply lack some genes, or all of a very short list.
        may_lack_them = max(shares) >= _FEW and (share or len(genes) * _FEW < 1)
        if share < _FEW and not (may_lack_them and _share(part.genes, best.genes) >= _MOST):
            cure = _gene_key_cure([part, *distinct], genes, choices) or "Use its names, or leave it out."
            raise InputError(
                f"{part.path} has {'almost ' if share else ''}none of the genes: it has names such as "
                f"{some(_named(part.genes)[:2])}, and not {some(genes[:2])}. {cure}"
            )
    for part in distinct if choices.join != "outer" else ():
        own = set(_keys(part.genes))
        if lacking := [name for name in genes if _key(name) not in own]:
            outer = setting(choices.section, "join", "outer")
            raise InputError(
                f"{len(lacking):,} of the {len(genes):,} genes are not in the data of {part.path}: {some(lacking)}. "
                f"Leave them out, or get zeros for them with {outer}."
            )
    return Alignment.by_name(genes, parts)


def _check_not_numbered(parts: Sequence[Part], choices: Choices) -> None:
    """Row numbers say nothing of the genes. They serve if all the files agree in them, and in any other names."""
    distinct = _distinct(parts)
    part = next((part for part in distinct if _are_row_numbers(part.genes)), None)
    if part is None or len(parts) == 1:
        return
    names = dict(_columns_of_names(part))
    if len(distinct) == 1:
        others = (dict(_columns_of_names(other)) for other in parts[1:] if names)
        if all(own.get(column, names[column]) == names[column] for own in others for column in names):
            return
    cure = _gene_key_cure([part, *distinct], choices.genes, choices) or "Give its genes their names."
    raise InputError(f"The genes of {part.path} are only numbered, so they cannot be matched to the others'. {cure}")


def _are_row_numbers(genes: Sequence[str | None]) -> bool:
    return all(name and name.isdecimal() and int(name) <= _MOST_GAP * len(genes) for name in genes)


def _gene_key_cure(parts: Sequence[Part], genes: Sequence[str] | None, choices: Choices) -> str:
    """The `gene_key` with which the most files match `genes`, or else each other. It is empty if none helps."""
    references: list[Sequence[str | None]] = [genes] if genes else _references(parts)
    plans: list[dict[Path, str | None]] = [{} for _ in references]  # The column that each odd file needs.
    for part in parts:
        is_odd = [_share(part.genes, names) < _FEW for names in references]
        columns = dict(_columns_of_names(part, with_index=True)) if any(is_odd) else {}
        for plan, names in compress(zip(plans, references, strict=True), is_odd):
            shares = {column: share for column, own in columns.items() if (share := _share(own, names)) >= _FEW}
            plan[part.path] = max(shares, key=shares.__getitem__, default=None)
    plan = min(plans, key=lambda plan: list(plan.values()).count(None), default={})
    found = {path: column for path, column in plan.items() if column is not None}
    if not found:
        return ""
    path, column = next(iter(found.items()))
    in_the_way = {part.gene_key for part in parts if found.get(part.path) == ""}
    keys = [key for key in dict.fromkeys([*found.values(), *choices.gene_key]) if key and key not in in_the_way]
    fact = f"The {f'column {column}' if column else 'index'} of var in {path.name} matches."
    if not keys:
        return f"{fact} Leave out {choices.section}gene_key."
    return f"{fact} Pass {setting(choices.section, 'gene_key', keys if len(keys) > 1 else keys[0])}."


def _references(parts: Sequence[Part]) -> list[Sequence[str | None]]:
    """Names that all the files might share: those of the one with the most genes, and its ids before its symbols."""
    longest = max(parts, key=lambda part: len(part.genes))
    lists = [longest.genes, *(names for _, names in _columns_of_names(longest, with_index=True))]
    named = [names for names in lists if not _are_row_numbers(names)]
    return sorted(named, key=lambda names: -sum(name.startswith("ENS") for name in _named(names)))


def _columns_of_names(part: Part, *, with_index: bool = False) -> Iterator[tuple[str, list[str]]]:
    """The columns of `var` whose values are mostly distinct, and no measurements. The index has an empty name."""
    with reading(part.path):
        root = part.open()
        for column in [""] * (with_index and bool(part.gene_key)) + list(part.var_columns):
            names = read_names(root, part.var_key, column or None)
            if len(set(names)) > _MOST * len(names) and any(name[:1].isalpha() for name in names):
                yield column, names


def _share(names: Sequence[str | None], others: Sequence[str | None]) -> float:
    own, other = set(_keys(names)), set(_keys(others))
    return len(own & other) / min(len(own), len(other))


def _distinct(parts: Sequence[Part]) -> list[Part]:
    """The first file with each list of genes. Files that have the same one share the object."""
    firsts: dict[int, Part] = {}
    for part in parts:
        firsts.setdefault(id(part.genes), part)
    return list(firsts.values())


def _without_other_features(part: Part) -> Targets | None:
    if not part.other_features:
        return None
    is_gene = np.array([name is not None for name in part.genes])
    return np.where(is_gene, np.cumsum(is_gene) - 1, -1).astype(np.int32)


def _targets(names: Sequence[str | None], places: dict[Any, int]) -> Targets:
    return np.array([places.get(name and _key(name), -1) for name in names], np.int32)


def _places(genes: Sequence[str]) -> dict[str, int]:
    return {key: place for place, key in enumerate(_keys(genes))}


def _named(names: Sequence[str | None]) -> list[str]:
    return [name for name in names if name is not None]


def _keys(names: Sequence[str | None]) -> list[str]:
    return [_key(name) for name in names if name is not None]


def _key(name: str) -> str:
    found = _VERSIONED.fullmatch(name) if "." in name else None
    return found[1] + (found[2] or "") if found else name
