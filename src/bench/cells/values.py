"""The one rule for the values of `obs`: which are the same, what they are called, and what type holds them.

A number is the same in every type: 0.1 in float32 and in float64, 1 and 1.0, True and 1. It is also the same as the
text that Python prints for it. Two texts are the same only if they are equal. NaN, None and a masked value are missing.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.errors import InputError

_TRUTH = {"true": 1, "false": 0}
_DECIMAL = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|nan)", re.IGNORECASE)
_MOST_ROUNDING = 0.005  # float32 keeps seven digits. It holds a number if they reach to the second decimal.


def label_text(value: object) -> str | None:
    """The name of a value, or None if it is missing."""
    if isinstance(value, np.ndarray):
        value = value.item()
    if value is None or value is pd.NA:
        return None
    if isinstance(value, float | np.floating):
        return _float_text(float(value))
    return value.decode() if isinstance(value, bytes) else str(value)


def _float_text(number: float) -> str | None:
    if math.isnan(number):
        return None
    if number.is_integer():
        return str(int(number))
    narrow = np.float32(number)  # Its 0.1 is 0.10000000149011612, also after pandas has widened the column.
    return repr(float(str(narrow)) if float(narrow) == number else number)


def _number_text(name: str) -> str:
    """One spelling for the names that Python prints for a number, such as 1, 1.0 and True. Other names stay."""
    if name.lower() in _TRUTH:
        return str(_TRUTH[name.lower()])
    if _DECIMAL.fullmatch(name) and repr(float(name)) == name:
        return label_text(float(name)) or name
    return name


def as_labels(codes: NDArray[np.integer], categories: Iterable[object]) -> pd.Categorical:
    """A categorical of text from codes into categories of any type. Categories with the same name are merged."""
    names = list(map(label_text, categories))
    distinct = _index(name for name in names if name is not None)
    return with_codes(codes, distinct.get_indexer(names), distinct)


def with_codes(codes: NDArray[np.integer], new_codes: NDArray[np.intp], categories: pd.Index) -> pd.Categorical:
    """A categorical in which each of `codes` is replaced by its item of `new_codes`. -1 stays missing."""
    table = np.append(new_codes, -1).astype(np.min_scalar_type(-len(categories) - 1))
    return pd.Categorical.from_codes(table[codes], categories, validate=False)


def join_names(files: Sequence[tuple[Sequence[str], bool]]) -> tuple[pd.Index, list[NDArray[np.intp]]]:
    """Takes each file's names, and whether they are those of numbers. Returns them all, and where each file's are.

    The names keep the order and the spelling in which the files first list them.
    """
    numbers = {_number_text(name) for names, are_numbers in files if are_numbers for name in names}
    first_spelling: dict[str, str] = {}

    def common(name: str) -> str:
        number = _number_text(name)
        return first_spelling.setdefault(number, name) if number in numbers else name

    respelled = [list(map(common, names)) if numbers else names for names, _ in files]
    joined = _index(name for names in respelled for name in names)
    return joined, [joined.get_indexer(names) for names in respelled]


def positions_in(categories: Sequence[str], names: Sequence[str]) -> NDArray[np.intp]:
    """Where each of a column's names is among the categories of other files, or -1."""
    own = set(names)
    exact = {name: code for code, name in enumerate(categories)}
    as_numbers = {_number_text(name): code for name, code in exact.items() if name not in own}
    return np.array([exact.get(name, as_numbers.get(_number_text(name), -1)) for name in names], np.intp)


def recoded(column: pd.Categorical, categories: Sequence[str]) -> pd.Categorical:
    """The column with other categories. A value that is not among them becomes missing."""
    return with_codes(column.codes, positions_in(categories, column.categories), _index(categories))


def as_number(value: object) -> float | None:
    """What a value stands for in a column of numbers: NaN if it is missing, and None if it is other text."""
    text = label_text(value)
    if text is None:
        return math.nan
    if text.lstrip("+-").isdecimal() and _DECIMAL.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) else _TRUTH.get(text.lower())


def name_among(names: pd.Index, value: object, *, are_numbers: bool) -> str | None:
    """The one of a column's names that a user means by this value, if any. Among texts, "1.10" is not "1.1"."""
    text = str(label_text(value))
    if text in names:
        return text
    if isinstance(value, str) and not are_numbers and text.lower() not in _TRUTH:
        return None
    number = label_text(as_number(value))
    return next((name for name in names if _number_text(name) == number), None)


def equal_to(numbers: NDArray[np.floating], number: float) -> NDArray[np.bool_]:
    """Where a column of floats has this number. As `name_among`, without a name for each of its values."""
    if math.isnan(number):
        return np.isnan(numbers)
    if float(number).is_integer():
        return np.asarray(numbers == np.float64(number))
    narrow = np.float32(number)
    return np.isin(numbers, [numbers.dtype.type(number), *([narrow] if label_text(narrow) == repr(number) else [])])


def converted(numbers: NDArray[Any], dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    """The same numbers in a wider type, in which float32's 0.1 is 0.1. Raises if one would change."""
    result = numbers.astype(dtype, copy=False)
    if numbers.dtype.kind == "f" and dtype.itemsize > numbers.dtype.itemsize:
        is_fraction = numbers != np.trunc(numbers)
        distinct, positions = np.unique(numbers[is_fraction], return_inverse=True)
        result[is_fraction] = distinct.astype(str).astype(dtype)[positions]
    elif numbers.dtype.kind in "iu" and numbers.dtype.itemsize == 8 and dtype != numbers.dtype:
        with np.errstate(invalid="ignore"):
            changes = (result.astype(numbers.dtype) != numbers) | ((result < 0) != (numbers < 0))
        if changes.any():
            raise InputError(f"{name} has {numbers[changes][0]}, which {dtype} cannot hold. Store the column as text.")
    return result


def join_numbers(files: Sequence[NDArray[Any]], name: str) -> NDArray[Any]:
    """The files' columns, one after the other."""
    dtype = np.result_type(*files)
    return np.concatenate([converted(numbers, dtype, name) for numbers in files])


def row_dtype(n_obs: int) -> np.dtype[Any]:
    """The narrowest type for row numbers, of which there may be one for each row."""
    return np.dtype(np.uint32 if n_obs < 2**32 else np.int64)


def float32_holds(numbers: NDArray[Any]) -> bool:
    """False for a date such as 20240101, which would become 20240100."""
    if np.can_cast(numbers.dtype, np.float32):
        return True
    with np.errstate(all="ignore"):
        return not (np.abs(numbers.astype(np.float32) - numbers) > _MOST_ROUNDING).any()


def for_a_tensor(numbers: NDArray[Any], name: str) -> NDArray[Any]:
    """Whole numbers in a type that int64 holds. Others as float32, unless that would change one or make it 0."""
    if numbers.dtype.kind != "f":
        return converted(numbers, np.dtype(np.int64), name) if numbers.dtype == np.uint64 else numbers
    with np.errstate(all="ignore"):
        narrow = numbers.astype(np.float32, copy=False)
    return narrow if float32_holds(numbers) and np.count_nonzero(narrow) == np.count_nonzero(numbers) else numbers


def _index(names: Iterable[str]) -> pd.Index:
    return pd.Index(list(dict.fromkeys(names)), dtype=object)
