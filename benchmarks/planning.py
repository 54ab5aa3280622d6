"""How long a large grid takes to plan, and input past a limit to be refused, with the memory that each takes."""

import os
import subprocess
import sys
import tempfile
import time

COMMANDS = [
    "loader=annbatch,scdataset seed=range(0,500)",
    "loader=annbatch,scdataset seed=range(0,500) hardware=slurm_gpu",
    "seed=range(0,1000) batch_size=range(1,1001)",
    "seed=range(0,1000000000)",
    "repeats=1000000",
    "loader=annbatch batch_size=1000000000",
]


def main():
    with tempfile.TemporaryDirectory() as folder:
        for arguments in COMMANDS:
            command = [sys.executable, "-m", "bench", "dataset=tiny", *arguments.split(), "dry_run=true", "-m"]
            started = time.perf_counter()
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, exit_status = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
            print(f"{seconds:5.1f} s {usage.ru_maxrss // 1000:5} MB  exit {exit_status}  {arguments}")


if __name__ == "__main__":
    main()
