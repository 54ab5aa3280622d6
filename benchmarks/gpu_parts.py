"""The parts of gpu.py. Each yields its checks one by one. A rehearsal takes the same steps on the CPU, briefly."""

import os
import statistics
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path
from xml.etree import ElementTree

import anndata
import numpy as np
import scipy.sparse as sp
import torch
from clock import in_trials, watch_microseconds, watched
from harness import measure

from bench.delivery.device import device_named
from bench.delivery.tensors import Csr, as_tensor
from bench.direct import DirectLoader


def check(name, found, target="", met=None):
    return {"check": name, "found": found, "target": target, "met": met}


def hardware(rehearse):
    return "hardware=cpu" if rehearse else "hardware=gpu"


def main_job(rehearse):
    """A sweep of annbatch's chunk size, without a model and with one. BENCH_GPU_FILES names real files to run it on."""
    files = os.environ.get("BENCH_GPU_FILES")
    data = ["dataset=files", f"dataset.path={Path(files).absolute()}"] if files else []
    if rehearse:
        data = ["dataset=tiny"]
    command = ["loader=annbatch", "loader.chunk_size=64,256", "-m", hardware(rehearse), *data]
    for result in measure(*command, "workload.model=null,vae", "repeats=1", f"max_seconds={0.5 if rehearse else 3}"):
        config, metrics = result["config"], result["metrics"]
        found = f"{metrics['samples_per_sec']:,.0f} rows/s"
        if model := config["workload"]["model"]:
            found += f", waiting {metrics['wait_share']:.0%}"
        name = f"annbatch on `{result['dataset']['name']}`, `chunk_size={config['loader']['chunk_size']}`"
        yield check(f"{name}, with the VAE" if model else name, found, "passes the audit", result["status"] == "ok")


def delivered_values(rehearse):
    """Every value of an epoch, read only after a slow step has let the loader run ahead as far as it can."""
    device = device_named("cpu" if rehearse else "cuda")
    rng = np.random.default_rng(0)
    counts = sp.random_array((4000, 20_000), density=0.05, format="csr", dtype=np.float32, rng=rng)
    counts.data = np.ceil(300 * counts.data)
    step = device.idle_step(0.005)
    with tempfile.TemporaryDirectory() as folder:
        anndata.AnnData(counts).write_h5ad(Path(folder, "a.h5ad"), compression="gzip")
        for dense in (True, False):
            seen = []
            for batch in DirectLoader(
                folder, 100, buffer_size=400, block_size=4, device=device.torch_device, dense=dense
            ):
                step()
                seen.append((batch.x.clone(), batch.rows))
            right = sum((x.to_dense().cpu().numpy() == counts[rows].toarray()).all(axis=1).sum() for x, rows in seen)
            name = f"rows from `DirectLoader(dense={dense})` that equal the file's"
            yield check(name, f"{right:,}", f"{counts.shape[0]:,}", bool(right == counts.shape[0]))


def known_costs(rehearse):
    """The timed loop and `watch`, with a loader and steps whose costs are known."""
    device = device_named("cpu" if rehearse else "cuda")
    held = torch.ones(1, device=device.torch_device)  # `watch` follows the GPU that holds memory.
    in_a_trial = in_trials(hardware(rehearse), f"max_seconds={0.5 if rehearse else 3}", "step_ms=8,32")
    for name, limit_error, points in chain(in_a_trial, watched(device, n_batches=5 if rehearse else 100)):
        found = f"limit {limit_error:+.1%}, waiting {points:+.1f} points"
        yield check(f"errors in {name}", found, "within 3", bool(abs(limit_error) <= 0.03 and abs(points) <= 3))
    cost = watch_microseconds(held, n_batches=5000)
    yield check("the cost of `watch` for a batch", f"{cost:.1f} µs", "under 20", cost < 20)


def kernel(rehearse):
    """A batch of Tahoe's width and density."""
    if rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    from bench.delivery.kernel import densify

    device, n_rows = device_named("cpu" if rehearse else "cuda"), 2 if rehearse else 4096
    rng = np.random.default_rng(0)
    matrix = sp.random_array((n_rows, 62_710), density=1440 / 62_710, format="csr", dtype=np.float32, rng=rng)
    matrix.data = np.ceil(20 * matrix.data)

    def on_device(index_type, value_type):
        parts = matrix.indptr.astype(np.int32), matrix.indices.astype(index_type), matrix.data.astype(value_type)
        return Csr(*(torch.from_numpy(part).to(device.torch_device) for part in parts), matrix.shape)

    def seconds(work):
        """Calls are queued back to back, so that the device does not wait for the host in between."""
        work()
        marks = [device.mark()]
        for _ in range(1 if rehearse else 20):
            work()
            marks.append(device.mark())
        device.synchronize()
        return statistics.median(map(device.seconds_between, marks, marks[1:]))

    wide, narrow = on_device(np.int32, np.float32), on_device(np.uint16, np.uint8)
    truth = torch.from_numpy(matrix.toarray()).to(device.torch_device)
    spare = torch.empty_like(truth)
    bandwidth = 2 * truth.nbytes / seconds(lambda: spare.copy_(truth))
    yield check("the device's memory bandwidth, read and written in a copy", f"{bandwidth / 1e9:,.0f} GB/s")
    for name, x, dtype in [
        ("float32 and int32 to float32", wide, torch.float32),
        ("uint8 and uint16 to float32", narrow, torch.float32),
        ("uint8 and uint16 to bfloat16", narrow, torch.bfloat16),
    ]:
        out = densify(x, dtype)
        if not torch.equal(out.float(), truth):
            raise ValueError(f"the kernel's values are wrong from {name}")
        taken = seconds(lambda x=x, dtype=dtype: densify(x, dtype))
        share = (out.nbytes + x.indices.nbytes + x.values.nbytes) / taken / bandwidth
        found = f"{share:.0%} ({n_rows / taken:,.0f} rows/s)"
        yield check(f"the kernel's share of that, {name}", found, "50%", share >= 0.5)

    ours = seconds(lambda: densify(wide, torch.float32))
    ratio = seconds(as_tensor(wide).to_dense) / ours
    yield check("the kernel against torch's `to_dense()`", f"{ratio:.2f} times", "over 1", ratio > 1)
    if not rehearse:
        from cupyx.cusparse import sparseToDense
        from cupyx.scipy.sparse import csr_matrix

        theirs = csr_matrix(sp.csr_matrix(matrix))  # CuPy works on the default stream too.
        # `toarray` adds up repeated columns as the kernel does. The call under it does not, and is CuPy's quickest.
        for name, work in {"toarray": theirs.toarray, "sparseToDense": lambda: sparseToDense(theirs)}.items():
            ratio = seconds(work) / ours
            yield check(f"the kernel against CuPy's `{name}()`", f"{ratio:.2f} times", "over 1", ratio > 1)


def direct_against_its_limits(rehearse):
    """Interleaved rounds on generated data of Tahoe's width and density, from the page cache."""
    common = ["-m", hardware(rehearse), "dataset=tahoe_like", "repeats=1", "page_cache=warm", "sweep=gpu"]
    if rehearse:
        common += ["dataset.n_obs=20000", "batch_size=1024", "max_seconds=1", "loader.preload_to_gpu=false"]
    rounds = [measure(*common) for _ in range(1 if rehearse else 3)]
    ours, theirs = ([results[index]["metrics"] for results in rounds] for index in (0, 1))

    def median(rounds, metric):
        return statistics.median(metrics[metric] for metrics in rounds)

    peer = "annbatch" if rehearse else "annbatch with `preload_to_gpu`"
    for name, rounds in {"`direct` on `h5ad_compact`": ours, peer: theirs}.items():
        phases = ", ".join(f"{phase} {median(rounds, f'{phase}_ms'):.2f}" for phase in ("fetch", "transfer", "densify"))
        yield check(name, f"{median(rounds, 'samples_per_sec'):,.0f} rows/s (ms a batch: {phases})")
    limits = ["copy"] if rehearse else ["copy", "bus"]
    for limit in limits:
        speed, rate = median(ours, f"host_{limit}_mb_per_sec") / 1000, median(ours, f"{limit}_limit_samples_per_sec")
        yield check(f"the {limit} limit for `direct`", f"{rate:,.0f} rows/s ({speed:.1f} GB/s)")
    shares = [m["samples_per_sec"] / min(m[f"{limit}_limit_samples_per_sec"] for limit in limits) for m in ours]
    ratios = [a["samples_per_sec"] / b["samples_per_sec"] for a, b in zip(ours, theirs, strict=True)]
    for name, values, target in [("the lower limit", shares, 0.7), ("annbatch", ratios, 5)]:
        found = f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"
        yield check(f"`direct` over {name}", found, f"{target}", statistics.median(values) >= target)


def gpu_tests(rehearse):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--junitxml={report}"]
        environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {})
        status = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, stdout=sys.stderr).returncode
        suite = ElementTree.parse(report).find("testsuite")
    total, failed, errors, skipped = (int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped"))
    passed = total - failed - errors - skipped
    found = f"{passed} passed, {failed + errors} failed, {skipped} skipped"
    yield check("`pytest -m gpu`", found, "none fails", status == 0 and passed > 0)
    if status not in (0, 1):
        raise RuntimeError(f"pytest could not run the tests (status {status})")
