"""What the adapters share that run torch's worker processes, or drive TensorFlow."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp

from bench.contracts import Footprint, Request, Stored
from bench.datasets.cut import count_genes
from bench.loaders.rows import FLOAT32_BYTES

QUEUED_BATCHES = 2  # What each worker keeps ready in shared memory, by torch's default `prefetch_factor`.
_MOST_WORKERS = 8
type Framework = Literal["pytorch", "tensorflow"]


def default_workers(request: Request, bytes_each: int) -> int:
    """One worker for each CPU, or as many as fit in half the memory."""
    if request.cpus == 1:
        return 0  # A worker would only add copies.
    return min(request.cpus, _MOST_WORKERS, request.memory_bytes // 2 // bytes_each)


def with_default_workers[Adapter](loader: Adapter, stored: Stored, request: Request) -> Adapter:
    """Fill in `num_workers` unless it was given. A worker takes as much memory as the `footprint` with one says."""
    if loader.num_workers is not None:  # type: ignore[attr-defined]
        return loader
    with_one: Any = replace(loader, num_workers=1)  # type: ignore[type-var]
    workers = default_workers(request, with_one.footprint(stored, request).memory_bytes)
    return replace(loader, num_workers=workers)  # type: ignore[type-var]


def dense_footprint(workers: int, stored: Stored, request: Request) -> Footprint:
    """For a loader of dense rows. Each worker has two batches queued, and the rows of a third."""
    row_bytes = FLOAT32_BYTES * count_genes(request.job, stored.shape[1])
    batch_bytes = min(request.batch_size, stored.shape[0]) * row_bytes
    return Footprint(
        workers=workers,
        memory_bytes=max(2, (QUEUED_BATCHES + 1) * workers) * batch_bytes,
        shared_bytes=QUEUED_BATCHES * workers * batch_bytes,
        row_bytes=row_bytes,
    )


def data_loader(dataset: Any, num_workers: int | None, sampler: Any = None, **worker_options: Any) -> Any:
    """A DataLoader over a dataset that makes whole batches, with workers that outlive an epoch.

    It does not pin the batches: the harness's delivery does that for every loader alike.
    """
    from torch.utils.data import DataLoader

    options = worker_arguments(num_workers, **worker_options)
    return DataLoader(dataset, batch_size=None, sampler=sampler, collate_fn=_as_is, **options)


def worker_arguments(num_workers: int | None, **options: Any) -> dict[str, Any]:
    """A DataLoader's arguments for workers that outlive an epoch. Without workers, torch would refuse the others."""
    return {"num_workers": num_workers, "persistent_workers": True, **options} if num_workers else {}


def tensorflow_on_the_host() -> Any:
    """Import TensorFlow with the GPUs hidden from it.

    tf.data runs on the CPU. Left to itself, TensorFlow would take all of the GPU's memory from under torch.
    """
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    return tf


def from_tensorflow(tensor: Any) -> Any:
    """A dense tensor as NumPy. A sparse one has no DLPack form, so it becomes COO, with each item flattened."""
    if not hasattr(tensor, "dense_shape"):
        return tensor.numpy()
    n_rows, *item_shape = tensor.dense_shape.numpy()
    coordinates = tensor.indices.numpy().T
    rows, columns = coordinates[0], np.ravel_multi_index(coordinates[1:], item_shape)
    return sp.coo_matrix((tensor.values.numpy(), (rows, columns)), shape=(n_rows, np.prod(item_shape)))


def _as_is(batch: Any) -> Any:
    """Collate nothing. torch's default would turn row numbers into tensors, which cost a shared-memory segment each."""
    return batch
