"""What benchmarks/gpu.py does when a part goes wrong. CI also runs its real parts, as a rehearsal."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from bench.results.standard import load_runs
from support import ROOT

PARTS = """
import os, time

def delivered_values(rehearse):
    return []

known_costs = delivered_values

def main_job(rehearse):
    yield {"check": "before the error", "found": "1", "target": "2", "met": False}
    raise ValueError("it broke")

def kernel(rehearse):
    os.abort()

def direct_against_its_limits(rehearse):
    time.sleep(600)

def gpu_tests(rehearse):
    yield {"check": "the last", "found": "3", "target": "2", "met": True}
"""


def test_it_goes_on_after_an_error_a_crash_and_a_hang_and_a_rehearsal_gives_no_verdict():
    shutil.copy(ROOT / "benchmarks/gpu.py", ".")
    Path("gpu_parts.py").write_text(PARTS)
    code = "import gpu, sys; gpu.REHEARSAL_SECONDS = 30; sys.exit(gpu.main())"
    done = subprocess.run([sys.executable, "-c", code, "--rehearse"], capture_output=True, text=True)
    found = json.loads(Path("rehearsal.json").read_text())
    errors = [check.get("error") for check in found["checks"]]
    assert errors == [None, "ValueError: it broke", "its process crashed", "not done after 30 s", None]
    assert (done.returncode, found["gpu"]) == (1, None)
    assert "A rehearsal on the CPU" in done.stdout
    assert "| the last | 3 | 2 |  |" in done.stdout
    [run] = load_runs([Path()]).values()
    assert [check.found for check in run.checks] == ["1", *["failed to run"] * 3, "3"]
    assert "a rehearsal on the CPU" in run.problems()[0]

    Path("gpu.json").write_text(json.dumps(found | {"gpu": "Some GPU"}))
    table = subprocess.check_output([sys.executable, "gpu.py", "--table", "gpu.json"], text=True)
    assert all(
        row in table for row in ("Some GPU", "| before the error | 1 | 2 | **no** |", "| the last | 3 | 2 | yes |")
    )
