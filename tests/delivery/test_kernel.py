"""The Triton kernel: on a GPU, and without one through Triton's interpreter and its compiler."""

import importlib.util
import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bench.delivery.finish import Finish
from bench.delivery.tensors import Csr
from support import need, need_module

pytestmark = pytest.mark.slow

triton, kernel = need_module("triton"), need_module("bench.delivery.kernel")

VALUES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "float16", "float32", "float64"]
WIDTHS = [1, 7, kernel.TILE_COLUMNS, kernel.TILE_COLUMNS + 1, 62_710, 65_536, 65_537, 70_001]
ORDERS = ["sorted", "unsorted", "repeated", "repeated and sorted"]


def make_rows(seed, lengths, n_vars, order, values):
    rng, repeats = np.random.default_rng(seed), "repeated" in order
    rows = []
    for length in lengths:
        # The first and last column are where a narrow index or a tile's edge would go wrong.
        pool = np.unique([0, n_vars - 1, *rng.integers(n_vars, size=length)])
        columns = (
            rng.choice(pool[rng.permutation(len(pool))[:5]], min(length, 40)) if repeats else rng.permutation(pool)
        )
        rows.append((np.sort(columns) if order.endswith(" sorted") or order == "sorted" else columns)[: 2 * length])
    indices = np.concatenate(rows)
    # Quarters and whole numbers of this size add up exactly in float32, in any order.
    numbers = rng.integers(-60_000, 60_000, len(indices)) // rng.choice([1, 500], len(indices))
    data = (numbers / 4 if values.startswith("float") else np.abs(numbers) if values[0] == "u" else numbers).astype(
        values
    )
    return data, indices, np.r_[0, np.cumsum([len(row) for row in rows])]


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    lengths=st.lists(st.sampled_from([0, 0, 1, 3, 30, kernel.VALUES_AT_ONCE + 300]), min_size=1, max_size=3),
    n_vars=st.sampled_from(WIDTHS),
    order=st.sampled_from(ORDERS),
    values=st.sampled_from(VALUES),
    index=st.sampled_from(["uint16", "int32", "int64"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
@example(
    seed=0, lengths=[0, 1400, 0], n_vars=65_536, order="sorted", values="uint16", index="uint16", dtype=torch.float32
)
@example(seed=0, lengths=[30, 0], n_vars=70_001, order="repeated", values="uint8", index="int32", dtype=torch.bfloat16)
def check_against_scipy(device, seed, lengths, n_vars, order, values, index, dtype):
    if order == "unsorted" and dtype == torch.bfloat16 and device == "cpu":
        lengths = [min(length, 30) for length in lengths]  # The interpreter would take a minute over a long one.
    data, indices, indptr = make_rows(seed, lengths, n_vars, order, values)
    shape = len(lengths), n_vars
    expected = torch.from_numpy(sp.csr_matrix((data.astype(np.float32), indices, indptr), shape).toarray())
    index = "int32" if index == "uint16" and n_vars > 2**16 else index
    parts = indptr.astype("int64" if index == "int64" else "int32"), indices.astype(index), data
    got = kernel.densify(Csr(*(torch.from_numpy(part).to(device) for part in parts), shape), dtype).cpu()
    if dtype == torch.bfloat16 and device == "cpu":  # The interpreter cuts bits off where a GPU rounds to the nearest.
        expected = (expected.view(torch.int32) & -(2**16)).view(torch.float32)
    assert got.dtype == dtype
    assert torch.equal(got, expected.to(dtype))


def check_that_damage_stays_inside_the_batch(device):
    """A buffer that was overwritten during its copy holds anything. The audit must live to tell."""
    indptr, indices = torch.tensor([-5, 2, 1, 10**6], device=device), torch.tensor([-1, 1, 4, 2], device=device)
    got = kernel.densify(Csr(indptr, indices, torch.ones(4, device=device), (3, 4)), torch.float32)
    assert got.tolist() == [[0, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 0]]


def test_it_equals_scipy_in_the_interpreter():
    """In a process of its own, since Triton reads the variable when it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "checked\n"), done.stderr


@pytest.mark.gpu
def test_it_equals_scipy_on_the_gpu():
    check_against_scipy("cuda")
    check_that_damage_stays_inside_the_batch("cuda")


def only_compiled(capability, monkeypatch, folder):
    """All of a real launch but the launch itself, for a GPU that is only named. Returns the list of kernels."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    monkeypatch.setattr(type(triton.runtime.driver), "active", driver)
    compiled, run = [], kernel.write_tile.run
    only_compile = lambda *given, **options: compiled.append(run(*given, **options | {"warmup": True}))  # noqa: E731
    monkeypatch.setattr(kernel.write_tile, "run", only_compile)
    return compiled


def test_after_the_warm_up_no_dtype_and_no_width_needs_another_kernel(monkeypatch, tmp_path):
    compiled = only_compiled(90, monkeypatch, tmp_path)
    kernel.compile_all(torch.device("cpu"), torch.float32)
    warmed = set(compiled)
    for *dtypes, width in itertools.product(["int32", "int64"], ["uint16", "int32", "int64"], VALUES, WIDTHS):
        parts = (np.array(part, dtype) for part, dtype in zip(([0, 1], [0], [1]), dtypes, strict=True))
        kernel.densify(Csr(*map(torch.from_numpy, parts), (1, width)), torch.float32)
    assert set(compiled) == warmed


@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_once_for_each_set_of_dtypes(capability, monkeypatch, tmp_path):
    compiled = only_compiled(capability, monkeypatch, tmp_path)
    for indices, values, dtype in [
        (torch.int32, torch.float32, torch.float32),
        (torch.uint16, torch.uint8, torch.float32),
        (torch.uint16, torch.uint16, torch.bfloat16),
        (torch.int64, torch.float64, torch.bfloat16),
        (torch.int32, torch.bool, torch.float32),
    ]:
        compiled.clear()
        for count, offset in [(1, 0), (16, 0), (17, 1)]:
            parts = torch.zeros(offset + count, dtype=indices)[offset:], torch.zeros(count, dtype=values)
            kernel.densify(Csr(torch.tensor([0, count], dtype=torch.int32), *parts, (1, 62_710)), dtype)
        first, *others = compiled
        assert others == [first, first]
        assert first.asm["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{capability}" in first.asm["ptx"]
        assert ("cvt.rn.bf16" in first.asm["ptx"]) == (dtype == torch.bfloat16)  # To the nearest.


def test_without_triton_torch_densifies_and_that_is_said(monkeypatch):
    monkeypatch.setitem(sys.modules, "bench.delivery.kernel", None)
    with pytest.warns(UserWarning, match="Triton does not work here"):
        finish = Finish(torch.device("cuda:0"), "dense", torch.bfloat16)
    repeated = Csr(torch.tensor([0, 3]), torch.tensor([1, 1, 1]), torch.tensor([256, 1, 1]), (1, 2))
    assert (finish.apply(repeated).tolist(), finish.densifier) == ([[0, 258]], "torch")


def test_after_tensorflow_triton_is_left_alone_since_importing_it_would_abort():
    need(importlib.util.find_spec("tensorflow"), "TensorFlow")
    code = "import tensorflow, torch; from bench.delivery.finish import Finish; Finish(torch.device('cuda:0'), 'dense')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, "import triton before tensorflow" in done.stderr) == (0, True), done.stderr


if __name__ == "__main__":
    check_against_scipy("cpu")
    check_that_damage_stays_inside_the_batch("cpu")
    print("checked")
