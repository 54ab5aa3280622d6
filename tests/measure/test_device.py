import numpy as np
import pytest
import scipy.sparse as sp
import torch

from bench.measure.device import open_device
from support import LOADERS, QUICK, counts

DEVICES = [
    ("cpu", False),
    pytest.param("cuda:0", True, marks=pytest.mark.gpu),
    pytest.param("cuda:0", False, marks=pytest.mark.gpu),
]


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
    "torch coo": lambda x: torch.from_numpy(x).to_sparse(),
}


@pytest.mark.parametrize(("name", "pinned"), DEVICES)
@pytest.mark.parametrize(("output", "layout"), [("dense", torch.strided), ("sparse", torch.sparse_csr)])
def test_any_array_becomes_float32_on_the_device_in_the_asked_layout(name, pinned, output, layout):
    device = open_device(name, output, pinned)
    for form, convert in FORMS.items():
        for x in (counts(), np.zeros((3, 2), np.float32)):
            tensor = device.arrange(device.transfer(convert(x)))
            assert (tensor.dtype, tensor.device, tensor.layout) == (torch.float32, torch.device(name), layout), form
            assert np.array_equal(tensor.to_dense().cpu(), x), form


@pytest.mark.parametrize(("name", "pinned"), DEVICES)
def test_what_is_there_already_passes_through(name, pinned):
    device = open_device(name, "native", pinned)
    for x in (torch.ones(2, 2, device=name), torch.ones(2, 2, device=name).to_sparse_csr()):
        assert device.arrange(device.transfer(x)) is x


@pytest.mark.gpu
def test_cupy_arrays_pass_through_without_a_copy():
    cupy = pytest.importorskip("cupy")
    from cupyx.scipy.sparse import csr_matrix

    device, x = open_device("cuda:0", "dense", True), cupy.asarray(counts())
    assert device.transfer(x).data_ptr() == x.data.ptr
    assert np.array_equal(device.arrange(device.transfer(csr_matrix(x))).cpu(), counts())


@pytest.mark.gpu
def test_marks_time_the_gpu_and_the_host_keeps_within_two_batches_of_it():
    device, x, marks = open_device("cuda:0", "dense", True), torch.ones(4096, 4096, device="cuda"), []
    for _ in range(6):
        x @ x
        marks.append(device.mark())
        device.keep_up(marks[-1])
    assert marks[-3].query()
    device.synchronize()
    assert (device.seconds_between(marks[:-1], marks[1:]) > 1e-4).all()


@pytest.mark.gpu
def test_every_loader_feeds_the_gpu(bench):
    loaders = "loader=" + ",".join(LOADERS)
    command = [*QUICK, loaders, "hardware=gpu", "hardware.transfer=pinned,sync", "workload.model=mlp", "-m"]
    for result in bench(*command).all_ok(2 * len(LOADERS)):
        assert (result["conditions"]["device"], result["conditions"]["layout"]) == ("cuda", "dense")
        assert result["metrics"]["peak_gpu_memory_mb"] > 0
