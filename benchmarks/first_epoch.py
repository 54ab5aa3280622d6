"""`direct` on a whole node: the first epoch, CSC files, several ranks, many files, a bucket and `cache=`.

python benchmarks/first_epoch.py [ROUNDS [PART ...]]    the parts: keeping csc ranks opening many bucket cache gil

Each figure is taken in a fresh process that has compiled its loops on two small files, and the sides of a ratio take
turns. Its clock includes opening the files, unless it says otherwise. It needs 30 GB of disk, SeaweedFS's `weed` for
`bucket`, and py-spy for `gil`.
"""

import gc
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import psutil
import scipy.sparse as sp
from harness import pbmc, ratio

from bench.direct import Atlas, DirectLoader
from bench.direct.fill.shelves import Shelf
from bench.metrics.shuffle import Permutation, mixing

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["bench.direct.loader"])
COPIES = 24
warnings.filterwarnings("ignore", "Sparse CSR tensor support")  # Each fresh process would say it.


def files(folder, name, count, *, layout=sp.csr_matrix, compression="gzip", rows=None):
    """A folder of so many files with the counts of PBMC 8k, or with its first rows, as anndata writes them."""
    if not (folder := folder / name).exists():
        folder.mkdir()
        adata = anndata.read_h5ad(pbmc(COPIES) / "part0.h5ad")[:rows].copy()
        adata.X = layout(adata.X)
        adata.write_h5ad(folder / "0.h5ad", compression=compression)
        for number in range(1, count):
            shutil.copy(folder / "0.h5ad", folder / f"{number}.h5ad")
        os.sync()
    return folder


def compile_loops(folder):
    with tempfile.TemporaryDirectory() as cache:
        for small in folder.glob("small-*"):
            for atlas in Atlas(small), Atlas(small, cache=cache):
                list(DirectLoader(atlas, in_memory=False))
                list(DirectLoader(atlas, in_memory=True))


def fresh(folder, function):
    with ProcessPoolExecutor(1, PROCESSES, compile_loops, [folder]) as process:
        return process.submit(function).result()


def compare(name, folder, n_rounds, ours, theirs):
    rounds = [(fresh(folder, ours), fresh(folder, theirs)) for _ in range(n_rounds)]
    first, second = zip(*rounds, strict=True)
    medians = (f"{statistics.median(own):,.{0 if own[0] > 1000 else 2}f}" for own in (first, second))
    print(f"{name}: {ratio(first, second)}, from {' and '.join(medians)}", flush=True)


def evict(folder):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_epoch(paths, *, cold=False, cache=None, with_opening=True, **arguments):
    """Rows a second."""
    if cold:
        evict(paths)
    started = time.perf_counter()
    loader = DirectLoader(Atlas(paths, cache=cache), label="copy", **arguments)
    if not with_opening:
        started = time.perf_counter()
    return sum(len(batch.rows) for batch in loader) / (time.perf_counter() - started)


def by_anndata(folder):
    started = time.perf_counter()
    return sum(anndata.read_h5ad(path).X.tocsr().shape[0] for path in folder.iterdir()) / (
        time.perf_counter() - started
    )


def keeping(folder, n_rounds):
    plain = files(folder, "plain", COPIES, compression=None)
    regimes = {
        "uncompressed, in the page cache": partial(first_epoch, plain),
        "uncompressed, from the disk": partial(first_epoch, plain, cold=True),
        "uncompressed, past the page cache": partial(first_epoch, plain, cold=True, direct_io=True),
        "gzip": partial(first_epoch, pbmc(COPIES)),
    }
    for name, epoch in regimes.items():
        compare(f"The defaults over in_memory=False, {name}", folder, n_rounds, epoch, partial(epoch, in_memory=False))


def csc(folder, n_rounds):
    few, many = (files(folder, f"csc{count}", count, layout=sp.csc_matrix) for count in (COPIES, 10 * COPIES))
    compare("gzip CSC over anndata", folder, n_rounds, partial(first_epoch, few), partial(by_anndata, few))
    in_memory = partial(first_epoch, in_memory=True)  # Ten times the files take 9 GB.
    compare(
        "The time for a row, with ten times the files", folder, 1, partial(in_memory, few), partial(in_memory, many)
    )


def share_of_memory():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))


def of_a_rank(paths, rank, step):
    """The rows that it decodes in five epochs, and the memory that letting go of them frees. The ranks keep step."""
    counts, pack, loader = [], Shelf.pack, DirectLoader(paths, rank=rank, world_size=step.parties)
    Shelf.pack = lambda shelf, rows, *rest: counts.append(len(rows)) or pack(shelf, rows, *rest)
    for epoch in range(5):
        loader.set_epoch(epoch)
        for _ in loader:
            step.wait()
    gc.collect()  # The first collection copies pages that a forked process had shared.
    step.wait()
    with_rows = share_of_memory()
    step.wait()
    loader.host._kept.held = None
    gc.collect()
    step.wait()
    return sum(counts) / loader.shape[0], with_rows - share_of_memory()


def ranks(folder, n_rounds):
    def run(paths, count):
        with PROCESSES.Manager() as manager, ProcessPoolExecutor(count, PROCESSES) as processes:
            step = manager.Barrier(count)
            return np.sum(list(processes.map(of_a_rank, [paths] * count, range(count), [step] * count)), axis=0)

    for name, paths in {
        "gzip": pbmc(COPIES),
        "CSC": files(folder, f"csc{COPIES}", COPIES, layout=sp.csc_matrix),
    }.items():
        four, one = np.transpose([(run(paths, 4), run(paths, 1)) for _ in range(n_rounds)], (1, 2, 0))
        print(f"Four ranks on {name}: decodings {ratio(four[0], [1] * n_rounds)}, copies {ratio(four[1], one[1])}")


def seconds_to_open(paths, cache):
    started = time.perf_counter()
    DirectLoader(Atlas(paths, cache=cache), label="copy")
    return time.perf_counter() - started


def opening(folder, n_rounds):
    paths, cache = files(folder, "thousand", 1000, rows=50), folder / "cache"
    fresh(folder, partial(seconds_to_open, paths, cache))
    again, anew = (partial(seconds_to_open, paths, own) for own in (cache, None))
    compare("Seconds to open 1,000 files again, over those without a cache", folder, n_rounds, again, anew)


def to_first_batch(paths):
    process, started, peaks, done = psutil.Process(), time.perf_counter(), [], threading.Event()

    def watch():
        while not done.wait(0.02):
            peaks.append((process.memory_info().rss / 1e6, process.num_fds()))

    threading.Thread(target=watch).start()
    batches = iter(DirectLoader(paths, label="copy"))
    next(batches)
    done.set()
    return "{:.0f} s, {:,.0f} MB, {:.0f} handles".format(time.perf_counter() - started, *np.max(peaks, axis=0))


def many(folder, n_rounds):
    for name, layout in {"CSC": sp.csc_matrix, "CSR": sp.csr_matrix}.items():
        paths = files(folder, "many", 20_000, layout=layout, rows=20)
        print(f"The first batch of 20,000 {name} files: {fresh(folder, partial(to_first_batch, paths))}", flush=True)
        shutil.rmtree(paths)


def from_bucket(environment, **arguments):
    os.environ.update(environment, AWS_EC2_METADATA_DISABLED="true")
    return first_epoch("s3://atlas/plates/*.h5ad", **arguments)


def bucket(folder, n_rounds):
    from support.proxy import proxy_to
    from support.s3 import running_s3

    with (
        tempfile.TemporaryDirectory() as served,
        running_s3(Path(served), volume_mb=1024) as (environment, server),
        proxy_to(environment["AWS_ENDPOINT_URL"], delay_seconds=0.03) as proxy,
    ):
        server.put(f"{pbmc(COPIES)}/*.h5ad", "atlas/plates/")
        late = partial(from_bucket, environment | {"AWS_ENDPOINT_URL": proxy.endpoint})
        local = partial(first_epoch, pbmc(COPIES))
        for name, arguments in {"with opening": {}, "once they are open": {"with_opening": False}}.items():
            ours, theirs = partial(late, **arguments), partial(local, **arguments)
            compare(f"A bucket over local files, {name}", folder, n_rounds, ours, theirs)
        cached = partial(late, cache=folder / "cache")
        for job in "first", "second":
            proxy.n_requests = 0
            print(f"The {job} job with a cache: {fresh(folder, cached):,.0f}, in {proxy.n_requests:,} requests")


def with_little_memory(function):
    os.environ["SLURM_MEM_PER_NODE"] = "2000"
    return function()


def cache(folder, n_rounds):
    """The loader is told of 2 GB, and its rows take 4.7. Both sides then read past the page cache by themselves."""
    plates = partial(first_epoch, pbmc(5 * COPIES), cold=True)
    cached, streamed = (partial(with_little_memory, partial(plates, cache=own)) for own in (folder / "cache", None))
    compare("The first job with a cache, over gzip", folder, 1, cached, streamed)
    evict(folder / "cache")
    compare("A second job, over gzip", folder, n_rounds, cached, streamed)
    rows = [batch.rows for batch in DirectLoader(Atlas(pbmc(5 * COPIES), cache=folder / "cache"))]
    print(f"Its mixing: {mixing(rows, Permutation(sum(map(len, rows)))):.3f}")


def gil_held(paths, *, cache=None, anew=False, **arguments):
    """The share of 5 s in which py-spy finds the GIL held, over epochs after the first, or over first ones."""
    atlas = Atlas(paths, cache=cache)
    loader = DirectLoader(atlas, **arguments)
    for _ in loader:
        pass
    with tempfile.NamedTemporaryFile("r") as samples:
        options = f"record --gil --nonblocking --duration 5 --rate 200 --format raw --pid {os.getpid()}".split()
        spy = subprocess.Popen(["py-spy", *options, "--output", samples.name], stdout=subprocess.DEVNULL)
        started, n_rows = time.perf_counter(), 0
        while spy.poll() is None:
            n_rows += sum(len(batch.rows) for batch in (DirectLoader(atlas, **arguments) if anew else loader))
        share = sum(int(line.split()[-1]) for line in samples) / 1000
    return f"{share:.1%} at {n_rows / (time.perf_counter() - started):,.0f}"


def gil(folder, n_rounds):
    plates, by_column = pbmc(COPIES), files(folder, f"csc{COPIES}", COPIES, layout=sp.csc_matrix)
    routes = {
        "streaming gzip": partial(gil_held, plates, in_memory=False),
        "uncompressed": partial(gil_held, files(folder, "plain", COPIES, compression=None)),
        "CSC": partial(gil_held, by_column, anew=True),
        "kept in memory": partial(gil_held, plates),
        "the cache": partial(gil_held, plates, cache=folder / "cache", direct_io=True),
    }
    for name, measure in routes.items():
        print(f"The GIL is held, {name}: {fresh(folder, measure)}", flush=True)


def main(n_rounds=5, *names):
    parts = {part.__name__: part for part in (keeping, csc, ranks, opening, many, bucket, cache, gil)}
    pbmc(COPIES), pbmc(5 * COPIES)
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import network  # noqa: F401  It leaves this process and its children only loopback, so it comes after any download.

    with tempfile.TemporaryDirectory(dir=pbmc(COPIES).parent) as name:
        folder = Path(name)
        for layout, compression in (sp.csr_matrix, "gzip"), (sp.csr_matrix, None), (sp.csc_matrix, "gzip"):
            files(folder, f"small-{layout.__name__}-{compression}", 2, layout=layout, compression=compression, rows=200)
        for part in names or parts:
            parts[part](folder, int(n_rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
