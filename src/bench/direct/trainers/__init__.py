"""What a loader must know of the ranks around it. Each trainer has a module, which only that trainer's users import."""

import inspect
import sys
import traceback
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from bench.cells.errors import InputError
from bench.cells.listing import digest


class Share(NamedTuple):
    """A process's place among those that share out the rows. Ranks that split one model have the same."""

    rank: int
    world_size: int


@dataclass(eq=False)
class Pass:
    """Accelerate reads the first two of its current loader. `remainder` is 0, since there are no repeats to drop."""

    end_of_dataloader: bool = False
    remainder: int = 0
    is_uneven: bool = False


_chosen: Share | None = None
_choices_so_far: defaultdict[str, list[str]] = defaultdict(list)


def choose_share(share: Share | None) -> None:
    """For a trainer that knows better than torch.distributed. None withdraws the choice."""
    global _chosen
    _chosen = share


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def current_share() -> Share:
    if _chosen:
        return _chosen
    if not has_other_ranks():
        return Share(0, 1)
    for_one_model = 1
    if "accelerate" in sys.modules:
        from bench.direct.trainers.accelerate import ranks_for_one_model

        for_one_model = ranks_for_one_model()
    return Share(dist.get_rank() // for_one_model, dist.get_world_size() // for_one_model)


def announced_pass() -> AbstractContextManager[Pass]:
    """The loader keeps it up to date, for Accelerate if the script uses that."""
    if "accelerate" not in sys.modules:
        return nullcontext(Pass())
    from bench.direct.trainers.accelerate import announced

    return announced(Pass())


def check_ranks_agree(loader: object, seed: int | None, selection: str) -> None:
    """Raise if another rank's loader has another seed or selection. `loader` has what tells it from a script's others.

    The first rank leaves its choice in torch's store, so none waits for another.
    """
    name, own = digest(loader), f"{seed} {selection}"
    if own in _choices_so_far[name]:
        return
    _choices_so_far[name].append(own)
    store = dist.distributed_c10d._get_default_store()
    first = store.compare_set(f"loaderbench/{name}/{len(_choices_so_far[name])}", "", own).decode()
    if first != own:
        other_seed = first.partition(" ")[0]
        fault = "other rows" if other_seed == str(seed) else f"seed={seed}, and another has seed={other_seed}"
        raise InputError(
            f"This rank's loader has {fault}, so their batches would not fit together. "
            "Give the loader and its split the same seed on all ranks, since it shares out the rows itself."
        )


def is_called_from(module: str) -> bool:
    """Some libraries show no other sign that they are about to treat a loader wrongly."""
    return module in sys.modules and any(
        frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
