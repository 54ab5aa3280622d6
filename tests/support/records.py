"""Records of trials that never ran, with times and rows that a test chooses."""

import numpy as np

from bench.metrics.record import Record


def record(epochs_of_batches, latencies=None, *, finished=(), starts_with_epoch=False, first_batch_seconds=0.0):
    batches = [rows for epoch in epochs_of_batches for rows in epoch]
    sizes = np.array([len(rows) for rows in batches])
    latencies = np.ones(len(batches)) if latencies is None else np.asarray(latencies)
    nothing = np.empty(0, np.int64)
    return Record(
        epochs=np.repeat(np.arange(len(epochs_of_batches)), [len(epoch) for epoch in epochs_of_batches]),
        sizes=sizes,
        numbered=sizes,
        window_start=0,
        ends=np.cumsum(latencies),
        fetch=latencies,
        transfer=0 * latencies,
        densify=0 * latencies,
        step=0 * latencies,
        rows=np.concatenate(batches),
        labels=nothing,
        samples={},
        finished_epochs=np.array(finished, np.int64),
        starts_with_epoch=starts_with_epoch,
        layout="dense",
        first_batch_seconds=first_batch_seconds,
    )


def in_batches(rows, size):
    return np.split(rows, range(size, len(rows), size))
