"""scDataset's automatic settings follow its authors' advice."""

from dataclasses import replace

import numpy as np
import pytest

from bench import Request, Stored
from bench.cells.job import TrainingJob
from support.loading import loader_named

ATLAS = Stored((), (10**7, 60_000), row_bytes=10_000)
REQUEST = Request(batch_size=64, cpus=4, memory_bytes=2**36)


def resolved(stored=ATLAS, settings=None, **request):
    return loader_named("scdataset", **settings or {}).resolve(stored, replace(REQUEST, **request))


@pytest.mark.parametrize(("batch_size", "factor"), [(16, 256), (64, 256), (256, 64), (1024, 16), (4096, 16)])
def test_a_fetch_has_16384_rows_in_16_to_256_batches(batch_size, factor):
    loader = resolved(batch_size=batch_size)
    assert (loader.fetch_factor, loader.prefetch_factor, loader.block_size) == (factor, factor + 1, 16)


def test_the_fetch_is_what_the_librarys_own_helper_suggests_for_a_batch_of_64():
    from scdataset.experimental import suggest_parameters

    theirs, ours = suggest_parameters(np.ones((10, 10)), batch_size=64, verbose=False), resolved()
    assert (ours.fetch_factor, ours.prefetch_factor) == (theirs["fetch_factor"], theirs["prefetch_factor"])


@pytest.mark.parametrize(("workers", "factor"), [(None, 9), (0, 9), (4, 2), (16, 1)])
def test_two_fetches_for_each_worker_fit_in_a_fifth_of_the_memory(workers, factor):
    assert resolved(settings={"num_workers": workers}, batch_size=4096, memory_bytes=4 * 10**9).fetch_factor == factor


@pytest.mark.parametrize(("n_batches", "ranks", "factor"), [(400, 1, 100), (400, 2, 50), (40, 1, 16), (10, 2, 5)])
def test_a_small_dataset_is_shared_between_the_ranks_and_workers(n_batches, ranks, factor):
    assert resolved(replace(ATLAS, shape=(64 * n_batches, 10)), world_size=ranks).fetch_factor == factor


def test_ranks_that_share_an_unknown_number_of_rows_get_small_fetches():
    assert resolved(job=TrainingJob(where={"kind": ("a",)}), world_size=2).fetch_factor == 16


def test_a_given_fetch_factor_is_kept():
    assert resolved(settings={"fetch_factor": 3}).fetch_factor == 3
