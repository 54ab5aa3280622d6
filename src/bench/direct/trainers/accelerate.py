"""Let Accelerate know of a pass, as its own loaders do, so that it ends an accumulation and gathers every row once.

Its loaders repeat rows to make the ranks' batches equally long, since `Accelerator.gather` takes nothing else. Ours
repeat none. So that method is wrapped, and behaves as before except in a step of ours whose lengths may differ.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import recursively_apply

from bench.direct.trainers import Pass


def ranks_for_one_model() -> int:
    """Those of tensor and context parallelism, which Accelerate numbers consecutively."""
    config = AcceleratorState._shared_state.get("parallelism_config")
    return 1 if config is None else int(config.tp_size * config.cp_size)


@contextmanager
def announced(own: Pass) -> Iterator[Pass]:
    if not GradientState._shared_state:  # No Accelerator has been made.
        yield own
        return
    _wrap_gather()
    state = GradientState()
    state._add_dataloader(own)
    try:
        yield own
    finally:
        if state.initialized:
            state._remove_dataloader(own)


@functools.cache
def _wrap_gather() -> None:
    gather = Accelerator.gather

    @functools.wraps(gather)
    def gather_any_lengths(accelerator: Any, tensor: Any) -> Any:
        current, plain = accelerator.gradient_state.active_dataloader, functools.partial(gather, accelerator)
        if not (isinstance(current, Pass) and current.is_uneven):
            return plain(tensor)
        return recursively_apply(functools.partial(_gather_padded, plain), tensor, error_on_other_type=True)

    Accelerator.gather = gather_any_lengths


def _gather_padded(gather: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor if tensor.ndim else tensor[None]
    lengths = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    padded = torch.cat([tensor, tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])])
    pieces = gather(padded).tensor_split(len(lengths))
    return torch.cat([piece[:length] for piece, length in zip(pieces, lengths, strict=True)])
