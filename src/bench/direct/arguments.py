"""Check the arguments of `DirectLoader`, and bring them into one form."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist

from bench.cells.columns import label_text
from bench.cells.errors import InputError
from bench.cells.job import TrainingJob


def whole_number[Default](name: str, value: int | None, *, default: Default, least: int = 1) -> int | Default:
    """The argument as an int, or `default` if it is None. Raises unless it is a whole number of `least` or more."""
    if value is None:
        return default
    if not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name}={value!r} should be a whole number, {least} or more.")
    return operator.index(value)


def torch_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Check both, and take from torch.distributed what was not given."""
    world_size = whole_number("world_size", world_size, default=torch_world_size())
    if rank is None and world_size > 1:
        if world_size != torch_world_size():
            raise InputError(f"world_size={world_size} needs a rank, as torch.distributed has no such group.")
        rank = dist.get_rank()
    rank = whole_number("rank", rank, default=0, least=0)
    if rank >= world_size:
        raise InputError(f"rank={rank} should be below world_size={world_size}.")
    return rank, world_size


def training_job(
    genes: Iterable[str] | None,
    where: Mapping[str, Any] | None,
    extras: Iterable[str],
    balance: str | None,
    group_by: str | None,
) -> TrainingJob:
    """A lone value or path counts as a list of one."""
    if genes is not None and (isinstance(genes, str | set | frozenset) or not isinstance(genes, Iterable)):
        raise InputError(f"genes= should be a list of names in the order of the columns, not a {type(genes).__name__}.")
    if where is not None and not isinstance(where, Mapping):
        raise InputError('where= should be a dict, such as {"donor": ["a", "b"]}. Pass a mask as rows=.')
    for name, column in {"balance": balance, "group_by": group_by}.items():
        if column is not None and not isinstance(column, str):
            raise InputError(f"{name}= should be the name of one column of obs, not a {type(column).__name__}.")
    return TrainingJob(
        genes=None if genes is None else tuple(str(label_text(name)) for name in genes),
        where={name: _listed(values) for name, values in (where or {}).items()},
        extras=tuple(dict.fromkeys(_listed(extras))),
        balance=balance,
        group_by=group_by,
    )


def _listed(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else (values,)
