"""Check the arguments of `DirectLoader`, and bring them into one form."""

import difflib
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from bench.cells.atlas import Atlas
from bench.cells.errors import InputError
from bench.cells.job import Columns, TrainingJob, as_columns
from bench.cells.opening import Paths, checked_choices
from bench.cells.part import Join
from bench.cells.values import label_text
from bench.direct.trainers import current_share

Default = TypeVar("Default")


def atlas_of(paths: Atlas | Paths, genes: Any, join: Join, layer: Any, label: Any, categories: Any) -> Atlas:
    """The loader's own copy, with its labels."""
    if not isinstance(label, str | None):
        raise InputError(f"label={label!r} should be the name of one column of obs. Put others in extras.")
    names = None if categories is None else category_names("categories=", categories)
    if names and label is None:
        raise InputError("categories= has no effect without label=. For extras, pass extra_categories=.")
    if not isinstance(paths, Atlas):
        return Atlas(paths, genes=genes, join=join, layer=layer).with_label(label, names)
    if join is not None or layer is not None:
        raise InputError(f"The Atlas has opened its files already. Pass {'join' if join else 'layer'}= to the Atlas.")
    chosen = checked_choices(genes).genes
    return (paths if chosen is None else paths[:, chosen]).with_label(label, names)


def category_names(name: str, categories: Iterable[Any]) -> tuple[str, ...]:
    if isinstance(categories, str | set | frozenset) or not isinstance(categories, Iterable):
        raise InputError(f"{name} should be a list in the order of the codes, not a {type(categories).__name__}.")
    names = tuple(str(value) if label_text(value) is None else str(label_text(value)) for value in categories)
    if twice := [text for text, count in Counter(names).items() if count > 1]:
        raise InputError(f"{name} has {twice[0]!r} more than once. List each value once.")
    return names


def categories_of_extras(given: Mapping[str, Iterable[Any]], extras: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """They may be those of a loader with more extras. But a list that goes unused could also have a mistyped key."""
    if not isinstance(given, Mapping):
        raise InputError('extra_categories= should be a dict, such as {"obs/donor": ["a", "b"]}.')
    for path in given.keys() - extras:
        meant = difflib.get_close_matches(f"obs/{path.removeprefix('obs/')}", extras - given.keys(), n=1, cutoff=0.9)
        if meant or not path.startswith("obs/"):
            raise InputError(f"extra_categories= has {path}. Its keys are extras, such as {[*meant, 'obs/donor'][0]}.")
    return {path: category_names(f'extra_categories["{path}"]', own) for path, own in given.items()}


def whole_number(name: str, value: int | None, *, default: Default, least: int = 1) -> int | Default:
    """The argument as an int, or `default` if it is None. Raises unless it is a whole number of `least` or more."""
    if value is None:
        return default
    if not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name}={value!r} should be a whole number, {least} or more.")
    return operator.index(value)


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Check both, and take from the trainer or torch.distributed what was not given."""
    share = current_share()
    world_size = whole_number("world_size", world_size, default=share.world_size)
    if rank is None and world_size > 1:
        if world_size != share.world_size:
            raise InputError(f"world_size={world_size} needs a rank, as torch.distributed has no such group.")
        rank = share.rank
    rank = whole_number("rank", rank, default=0, least=0)
    if rank >= world_size:
        raise InputError(f"rank={rank} should be below world_size={world_size}.")
    return rank, world_size


def training_job(
    where: Mapping[str, Any] | None,
    extras: Iterable[str],
    balance: Iterable[str] | None,
    group_by: Iterable[str] | None,
) -> TrainingJob:
    """A lone value or path counts as a list of one."""
    if where is not None and not isinstance(where, Mapping):
        raise InputError('where= should be a dict, such as {"donor": ["a", "b"]}. Pass a mask as rows=.')
    return TrainingJob(
        where={name: listed(values) for name, values in (where or {}).items()},
        extras=tuple(dict.fromkeys(listed(extras))),
        balance=columns_of("balance", balance),
        group_by=columns_of("group_by", group_by),
    )


def columns_of(argument: str, names: Iterable[str] | None) -> Columns | None:
    if names is not None and not (
        isinstance(names, str | list | tuple) and all(isinstance(name, str) for name in names)
    ):
        raise InputError(f"{argument}= should be the name of a column of obs, or a list of names.")
    return as_columns(names)


def listed(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else (values,)
