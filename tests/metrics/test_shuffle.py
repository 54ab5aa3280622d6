import numpy as np
import pytest
import scipy.stats

from bench.metrics.shuffle import Permutation, shuffle_metrics
from support.records import in_batches, record


def blocks(n_obs, size, seed=0):
    return np.concatenate(np.random.default_rng(seed).permutation(np.arange(n_obs).reshape(-1, size)))


def metrics(*orders, batch_size=1024, labels=None):
    epochs = [in_batches(order, batch_size) for order in orders]
    return shuffle_metrics([record(epochs, finished=range(len(orders)))], Permutation(len(orders[0])), labels)


@pytest.mark.parametrize(
    ("n_obs", "batch_size"), [(3000, 1024), (6000, 1024), (50_000, 64), (1_000_000, 4096), (700, 16)]
)
def test_mixing_is_zero_in_file_order_and_one_for_a_permutation(n_obs, batch_size):
    assert metrics(np.arange(n_obs), batch_size=batch_size)["mixing"] < 0.1
    assert metrics(blocks(n_obs, 1), batch_size=batch_size)["mixing"] > 0.95


def test_mixing_falls_as_blocks_grow():
    mixing = [metrics(blocks(2**18, size))["mixing"] for size in (1, 4, 16, 64, 256, 1024)]
    assert (np.diff(mixing) < -0.05).all()


def test_shuffling_only_inside_a_batch_earns_nothing():
    order = np.concatenate([np.random.default_rng(0).permutation(rows) for rows in in_batches(np.arange(2**16), 1024)])
    assert metrics(order)["mixing"] < 0.1


def test_mixing_is_absent_where_order_cannot_matter():
    assert "mixing" not in metrics(np.arange(700))
    assert "mixing" not in metrics(np.arange(700), batch_size=1)


def test_label_entropy_agrees_with_scipy():
    labels, order = np.sort(np.random.default_rng(0).integers(-1, 14, 2**16)), blocks(2**16, 256)
    direct = np.mean([scipy.stats.entropy(np.bincount(labels[rows] + 1), base=2) for rows in in_batches(order, 1024)])
    found = metrics(order, labels=labels)
    assert found["label_entropy_bits"] == pytest.approx(direct)
    assert found["label_entropy_random_bits"] == pytest.approx(np.log2(15), abs=0.02)


def test_epoch_repeat_tells_the_same_batches_from_new_ones():
    first = blocks(2**14, 1)
    assert metrics(first, first[::-1])["epoch_repeat"] == pytest.approx(1)
    assert metrics(first, blocks(2**14, 1, seed=1))["epoch_repeat"] < 0.01
    assert "epoch_repeat" not in metrics(first)
