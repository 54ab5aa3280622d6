"""Does a job that is held to what `bench tune` printed keep its model busy, and stay within the memory?

The step sleeps, as the host does while a GPU works, and batches stay sparse, since a GPU would make them dense.
 The job is the script that the search printed, with that step,
under `taskset`. Its memory is the peak resident size, which counts the pages of mapped files too.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pbmc

from bench.allocation import allowed_cpus

BATCH, EPOCHS = 1024, 2
STEP = """
import time

def make_step(n_genes, n_classes, device, ms):
    return lambda batch: time.sleep(ms / 1000)
"""
JOB = """
import time
from pathlib import Path

from sleeping import make_step

{loader}
step, rows, started = make_step(0, 0, "cpu", {ms}), 0, time.perf_counter()
for epoch in range({epochs}):
    for batch in loader:
        step(batch)
        rows += len(batch.rows)
print(rows / (time.perf_counter() - started), *(line for line in open("/proc/self/status") if "VmHWM" in line))
"""


def output_of(*command, folder):
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def check(ms, folder):
    files = pbmc.copies(60)
    data = ["dataset=files", f"dataset.path={files}", f"genes={files / 'genes.txt'}", f"batch_size={BATCH}"]
    model = ["workload.model=sleeping.make_step", f"workload.model.ms={ms}"]
    search = [
        "loader=direct",
        "store=h5ad",
        "hardware=cpu",
        "output=native",
        "max_seconds=8",
        "tune.finalists=1",
        "repeats=2",
    ]
    printed = output_of(
        sys.executable, "-m", "bench", "tune", *data, *model, *search, "tune.budget_seconds=150", folder=folder
    )
    cpus, gigabytes = map(int, re.search(r"Ask for (\d+) CPUs? and (\d+) GB", printed).groups())
    limit = float(re.search(r"it takes ([\d,]+) samples/s", printed)[1].replace(",", ""))
    loader = printed.partition("In a training script:\n")[2].partition("for batch in loader:")[0]
    Path(folder, "job.py").write_text(JOB.format(loader=loader, ms=ms, epochs=EPOCHS))
    held_to = ",".join(map(str, allowed_cpus()[:cpus]))
    rate, _, kilobytes, _ = output_of("taskset", "-c", held_to, sys.executable, "job.py", folder=folder).split()
    print(printed, file=sys.stderr)
    print(
        f"A step of {ms} ms: asked for {cpus} CPUs and {gigabytes} GB. "
        f"The job reached {float(rate) / limit:.0%} of the limit, in {int(kilobytes) / 2**20:.2f} GB."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "sleeping.py").write_text(STEP)
        for step_ms in map(int, sys.argv[1:] or (45, 100)):
            check(step_ms, scratch)
