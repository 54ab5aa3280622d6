"""Whether a matrix holds counts, as a sample of it shows, and the check that all the files agree in that."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.errors import InputError, setting
from bench.cells.groups import Node
from bench.cells.matrix import Matrix
from bench.cells.part import Choices, Part, matrices_in, reading
from bench.cells.remote import for_each

COUNTS, LOGARITHMS, NORMALISED, SCALED = "counts", "logarithms", "normalised values", "scaled values"
_PARTIAL = {"spliced", "unspliced", "ambiguous", "nascent", "mature"}  # Layers with only some of a cell's counts.
_SAMPLE_ROWS, _LEAST_ROWS, _LEAST_VALUES = 32, 4, 5
_MOST_LOG = 20  # That of a million, to the base 2.
_LEAST_PEAK = 10  # Some gene has more than this in a cell that was normalised to the usual totals.
_MOST_MULTIPLE, _ROUNDING = 20, 0.0051
# How far the totals of normalised cells may lie apart. A few genes are often dropped after logarithms were taken.
_SAME_TOTAL, _SIMILAR_TOTAL = 1.0001, 1.1


def scale_of(part: Part) -> str | None:
    """None if the sample is all zeros. Counts may have fractions, as a correction for ambient RNA leaves them."""
    with reading(part.path):
        return _scale(part.open(), part.key)


def check_same_scale(parts: Sequence[Part], choices: Choices) -> None:
    """Raise if some of the files have counts and others do not, or if they were transformed in different ways."""
    scales = for_each(scale_of, parts, [part.path for part in parts]) if len(parts) > 1 else [None]
    firsts = dict(zip(reversed(scales), reversed(parts), strict=True))
    firsts.pop(None, None)
    if len(firsts) < 2:
        return
    usual, odd, *_ = sorted(firsts, key=lambda scale: scale != COUNTS)
    other, part = firsts[usual], firsts[odd]
    cure = _cure([part, *(own for own in parts if own is not part and scale_of(own) not in (COUNTS, None))], choices)
    raise InputError(f"{other.path} has {usual} in {other.key}, and {part.path} has {odd} in {part.key}. {cure}")


def has_fractions(part: Part) -> bool:
    with reading(part.path):
        return bool((_present(part.matrix().first_values()) % 1).any())


def _cure(parts: Sequence[Part], choices: Choices) -> str:
    """The `layer` with which all these files give counts, if there is no doubt of it."""
    layers = []
    for part in parts:
        found = _layers_with_counts(part)
        whole = [name for name in found if name not in _PARTIAL]
        usual = [name for name in ("counts", "raw", "X") if name in whole]
        if not found:
            return f"{part.path.name} has no counts in any matrix. Leave it out."
        if not usual and len(whole) != 1:
            return f"{part.path.name} has counts in {', '.join(found)}. If one has them all, list it first in layer."
        layers.append((usual or whole)[0])
    # Where a file has both, its raw often holds logarithms.
    listed = dict.fromkeys([*sorted(layers, key=lambda name: name in ("raw", "X")), *(choices.layer or ["X"])])
    argument = setting(choices.section, "layer", list(listed))
    return f"The counts of {parts[0].path.name} are in {layers[0]}. Pass {argument}."


def _layers_with_counts(part: Part) -> list[str]:
    with reading(part.path):
        root = part.open()
        return [name for name, (key, _) in matrices_in(root).items() if _scale(root, key) == COUNTS]


def _scale(root: Node, key: str) -> str | None:
    matrix = Matrix(root[key])
    if matrix.dtype.kind != "f":
        return COUNTS
    values = _present(matrix.first_values())
    if not (values % 1).any():
        return COUNTS if len(values) else None
    block = sp.csr_matrix(matrix.take(np.arange(min(_SAMPLE_ROWS, matrix.shape[0]))), dtype=np.float64)
    rows = [row for row in map(_present, np.split(block.data, block.indptr[1:-1])) if len(row)]
    values = np.concatenate([values, *rows])
    if values.min() < 0:
        return SCALED
    if _have_one_total(rows, _SAME_TOTAL):
        return NORMALISED
    if values.max() > _MOST_LOG:
        return COUNTS
    if any(_are_logarithms(values, rows, base) for base in (np.e, 2, 10)):
        return LOGARITHMS
    return LOGARITHMS if key == "X" and "uns/log1p" in root else COUNTS  # scanpy leaves that mark.


def _are_logarithms(values: NDArray[Any], rows: Sequence[NDArray[Any]], base: float) -> bool:
    """Of counts, or of counts that were normalised. Whole numbers tell nothing: each is a logarithm of one."""
    of_whole = np.log(np.round(base**values)) / np.log(base)
    is_telling = (values % 1 > 0) & (base**values < _LEAST_PEAK)  # Among larger ones, any is near such a logarithm.
    if is_telling.sum() >= _LEAST_VALUES and np.abs(of_whole - values).max() <= _ROUNDING:
        return True
    if np.mean(values % 1 > 0) < 0.5:
        return False
    undone = [base**row - 1 for row in rows]
    if _are_multiples(undone):
        return True
    return base ** values.max() > _LEAST_PEAK and _have_one_total(undone, _SIMILAR_TOTAL)


def _present(values: NDArray[Any]) -> NDArray[Any]:
    return np.extract(np.isfinite(values) & (values != 0), values)


def _have_one_total(rows: Sequence[NDArray[Any]], ratio: float) -> bool:
    totals = [row.sum() for row in rows]
    return len(totals) >= _LEAST_ROWS and max(totals) <= ratio * min(totals) and len(set(map(len, rows))) > 1


def _are_multiples(rows: Sequence[NDArray[Any]]) -> bool:
    """Whether most rows are whole multiples of their least value, as counts stay when each cell is divided."""
    multiples = [row / row.min() for row in rows if row.min() > 0]
    telling = [small for own in multiples if len(small := own[(own > 1.5) & (own < _MOST_MULTIPLE)])]
    return sum(np.abs(own - own.round()).max() < _ROUNDING for own in telling) > len(telling) / 2
