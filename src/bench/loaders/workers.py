"""What the adapters with torch worker processes share."""

from typing import Any

from bench.contracts import Request

_MOST_WORKERS = 8


def default_workers(request: Request, bytes_each: int) -> int:
    """One for each CPU, as far as half the memory holds them. On one CPU a worker would only add copies."""
    return 0 if request.cpus == 1 else min(request.cpus, _MOST_WORKERS, request.memory_bytes // 2 // bytes_each)


def data_loader(dataset: Any, num_workers: int | None, sampler: Any = None, **worker_options: Any) -> Any:
    """A DataLoader over a dataset that makes whole batches, with workers that outlive an epoch.

    It does not pin them: the harness's delivery does that for every loader alike.
    """
    from torch.utils.data import DataLoader

    options = {"num_workers": num_workers, "persistent_workers": True, **worker_options} if num_workers else {}
    return DataLoader(dataset, batch_size=None, sampler=sampler, collate_fn=_as_is, **options)


def _as_is(batch: Any) -> Any:
    """The default would turn row numbers into tensors, at the price of a shared-memory segment each."""
    return batch
