import numpy as np
import pytest
import scipy.sparse as sp
import torch

from bench import Batch
from bench.delivery.choose import open_delivery
from support import QUICK, counts

DEVICES = [
    ("cpu", False),
    pytest.param("cuda:0", True, marks=pytest.mark.gpu),
    pytest.param("cuda:0", False, marks=pytest.mark.gpu),
]


def deliver(delivery, x):
    [batch] = delivery.deliver([Batch(x, np.arange(x.shape[0]))])
    return batch.x


def unsorted(x):
    matrix = sp.csr_matrix(x[:, ::-1])
    return sp.csr_matrix((matrix.data, x.shape[1] - 1 - matrix.indices, matrix.indptr), x.shape)


FORMS = {
    "numpy": lambda x: x,
    "uint16": lambda x: x.astype(np.uint16),
    "big-endian": lambda x: x.astype(">f8"),
    "reversed": lambda x: x[::-1].copy()[::-1],
    "csr": sp.csr_matrix,
    "csr uint16": lambda x: sp.csr_array(x.astype(np.uint16)),
    "csr unsorted": unsorted,
    "coo": sp.coo_matrix,
    "torch": torch.from_numpy,
    "torch csr": lambda x: torch.from_numpy(x).double().to_sparse_csr(),
    "torch csc": lambda x: torch.from_numpy(x).to_sparse_csc(),
    "torch columns": lambda x: torch.from_numpy(x.T.copy()).T,
    "torch coo": lambda x: torch.from_numpy(x).to_sparse(),
}


@pytest.mark.parametrize(("name", "pinned"), DEVICES)
@pytest.mark.parametrize(("output", "layout"), [("dense", torch.strided), ("sparse", torch.sparse_csr)])
def test_any_array_becomes_float32_on_the_device_in_the_asked_layout(name, pinned, output, layout):
    delivery = open_delivery(name, output, pinned=pinned)
    for form, convert in FORMS.items():
        for x in (counts(), np.zeros((3, 2), np.float32)):
            tensor = deliver(delivery, convert(x))
            assert (tensor.dtype, tensor.device, tensor.layout) == (torch.float32, torch.device(name), layout), form
            assert np.array_equal(tensor.to_dense().cpu(), x), form


@pytest.mark.parametrize(("name", "pinned"), DEVICES)
def test_what_is_there_already_passes_through(name, pinned):
    delivery = open_delivery(name, "native", pinned=pinned)
    for x in (torch.ones(2, 2, device=name), torch.ones(2, 2, device=name).to_sparse_csr()):
        assert deliver(delivery, x) is x


@pytest.mark.parametrize(("name", "pinned"), DEVICES)
@pytest.mark.parametrize("output", ["dense", "native"])
def test_a_scripts_default_device_changes_nothing(name, pinned, output):
    for form, convert in FORMS.items():
        given = convert(counts())
        with torch.device("meta" if name == "cpu" else name):
            tensor = deliver(open_delivery(name, output, pinned=pinned), given)
        assert tensor.device == torch.device(name), form
        assert np.array_equal(tensor.to_dense().cpu(), counts()), form


@pytest.mark.gpu
def test_cupy_arrays_pass_through_without_a_copy():
    cupy = pytest.importorskip("cupy")
    from cupyx.scipy.sparse import csr_matrix

    delivery, x = open_delivery("cuda:0", "dense"), cupy.asarray(counts())
    assert deliver(delivery, x).data_ptr() == x.data.ptr
    assert np.array_equal(deliver(delivery, csr_matrix(x)).cpu(), counts())


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [True, False])
def test_batches_are_right_behind_a_slow_step_and_the_host_keeps_within_two_of_the_gpu(pinned):
    delivery, x = open_delivery("cuda:0", "dense", pinned=pinned), counts(4000, 2000)
    step, seen, finished = delivery.device.idle_step(0.005), [], []
    for batch in delivery.deliver(Batch(sp.csr_matrix(x[rows]), rows) for rows in np.split(np.arange(4000), 40)):
        step()
        seen.append(batch.x.clone())
        finished.append(batch.times[-1])
        assert all(event.query() for event in finished[:-2])
    assert np.array_equal(torch.cat(seen).cpu(), x)
    assert delivery.finish.densifier == "triton"
    assert delivery.device.seconds_between(finished[0], finished[-1]) > 0.1


@pytest.mark.gpu
def test_every_loader_feeds_the_gpu(bench):
    from support.loading import LOADERS

    loaders = "loader=" + ",".join(LOADERS)
    command = [*QUICK, loaders, "hardware=gpu", "hardware.transfer=pinned,sync", "workload.model=mlp", "-m"]
    for result in bench(*command).all_ok(2 * len(LOADERS)):
        assert (result["conditions"]["device"], result["conditions"]["layout"]) == ("cuda", "dense")
        assert result["conditions"]["transfer"] in (result["config"]["hardware"]["transfer"], "loader")
        assert result["metrics"]["peak_gpu_memory_mb"] > 0
