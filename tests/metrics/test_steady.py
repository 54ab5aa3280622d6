"""The estimator, on the timestamps of loaders whose true rate is 64 rows in 5 ms."""

import numpy as np
import pytest

from bench.metrics.record import time_trial
from support.records import in_batches, record

TRUE = 64 / 0.005
BURST = np.r_[0.32 - 63 * 1e-5, np.full(63, 1e-5)]


def timed(latencies, seconds=4.0, seed=0, **options):
    latencies = latencies * np.random.default_rng(seed).normal(1, 0.02, len(latencies))
    latencies = latencies[: np.searchsorted(np.cumsum(latencies), seconds) + 1]
    return time_trial([record([[np.arange(64)] * len(latencies)], latencies, **options)])


@pytest.mark.parametrize("phase", range(0, 64, 7))
@pytest.mark.parametrize(
    "latencies",
    [
        pytest.param(np.full(2000, 0.005), id="steady"),
        pytest.param(np.tile(BURST, 20), id="bursty"),
        pytest.param(np.r_[np.full(1500, 1e-5), np.full(2000, 0.005)], id="full queue"),
        pytest.param(np.r_[np.full(500, 1e-5), np.tile(BURST, 20)], id="full queue, then bursts"),
        pytest.param(np.tile(np.r_[0.4, np.full(127, 0.24 / 127)], 20), id="refill, then slicing"),
    ],
)
def test_the_rate_is_true_wherever_the_window_starts(latencies, phase):
    timing = timed(latencies[phase:], seed=phase)
    assert timing.metrics["samples_per_sec"] == pytest.approx(TRUE, rel=0.03)
    assert not timing.too_short


def test_a_slow_start_inside_the_window_is_not_mistaken_for_a_rhythm():
    timing = timed(np.r_[2.0, np.full(2000, 0.005)])
    assert timing.too_short


def test_short_last_batches_count_for_their_rows():
    epoch = in_batches(np.arange(3 * 64 + 8), 64)
    timing = time_trial([record([epoch[2:], epoch, epoch, epoch[:3]], np.full(13, 0.005))])
    assert (timing.basis, timing.cycles, timing.samples) == ("epochs", 2, 72 + 400 + 192)
    assert timing.metrics["samples_per_sec"] == pytest.approx(200 / 0.02)


def test_one_whole_epoch_is_timed_from_end_to_end():
    whole = record([in_batches(np.arange(256), 64)], [1.0, 0.1, 0.1, 0.8], finished=[0], starts_with_epoch=True)
    timing = time_trial([whole])
    assert (timing.metrics["samples_per_sec"], timing.too_short) == (pytest.approx(128), False)


def test_a_window_with_few_refills_or_inside_one_buffer_is_flagged():
    assert timed(np.tile(BURST, 20), seconds=0.7).too_short
    assert timed(BURST[1:], first_batch_seconds=0.32).too_short
